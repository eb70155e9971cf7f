//! The budget, on a kernel that only claims to be slow. The time that it really takes is nothing beside the budget, so
//! what is left out follows from each probe's size alone.

use heedful_core::DType;

use super::*;
use crate::{Answer, AttentionCall, Failure, Feature, Greeting, Request, Tensor, Trace, reference};

const BUDGET: Duration = Duration::from_secs(1_000_000);
const HEAD_DIMS: [usize; 2] = [32, 8];

/// Its output is right. Its gradients, if it has any, are zeros.
#[derive(Default)]
struct Slow {
    /// The part of the budget that 256 queries on 256 keys take, at a head_dim of 32.
    cost: f64,
    has_backward: bool,
    /// Whether it refuses unequal lengths, which spares it the longest keys.
    is_square: bool,
    last: Duration,
}

impl Kernel for Slow {
    fn name(&self) -> String {
        "a slow kernel".into()
    }

    fn greet(&mut self) -> Result<Greeting, Error> {
        // As with PyTorch's autograd, the gradients come with the kind of array and are no parameter.
        let arrays = vec![("torch:cuda".into(), self.has_backward.then_some(Feature::Backward).into_iter().collect())];
        Ok(Greeting { arrays, ..Greeting::default() })
    }

    fn call(&mut self, request: &Request) -> Result<Answer, Failure> {
        let inputs = ["q", "k", "v"].map(|name| {
            let tensor = &request.tensors[name];
            Tensor::new(tensor.shape[..].try_into().unwrap(), request.buffers[tensor.buffer].values.clone()).unwrap()
        });
        let call = AttentionCall::new(DType::F32, inputs, request.options);
        let shape = call.shape();
        if !HEAD_DIMS.map(|dim| [dim; 2]).contains(&shape.widths()) {
            return Err(Failure::Refused("head_dim must be 8 or 32".into()));
        }
        if self.is_square && shape.q_len != shape.kv_len {
            return Err(Failure::Refused("the lengths must be equal".into()));
        }
        let tiles = shape.lengths(shape.q_len.next_multiple_of(64), shape.kv_len.next_multiple_of(64));
        self.last = BUDGET.mul_f64(self.cost * tiles.work() as f64 / (256.0 * 256.0 * 32.0));

        let mut answer = Answer::default();
        answer.results.insert("out".into(), reference(&call).out.values().into());
        if request.tensors.contains_key("dout") {
            let gradients = [("dq", call.q), ("dk", call.k), ("dv", call.v)];
            answer.results.extend(gradients.map(|(name, like)| (name.into(), vec![0.0; like.values().len()])));
        }
        Ok(answer)
    }

    fn trace(&mut self) -> Option<Trace> {
        Some(Trace { launches: 1, time: std::mem::take(&mut self.last), ..Trace::default() })
    }
}

fn examined(mut kernel: Slow, budget: Duration) -> Report {
    let settings = ExamSettings { budget: Some(budget), ..ExamSettings::default() };
    examine(&mut kernel, &settings, Progress::NONE).unwrap()
}

#[test]
fn a_kernel_whose_checks_pass_on_some_of_their_probes_is_inconclusive() {
    let report = examined(Slow { cost: 0.12, is_square: true, ..Slow::default() }, BUDGET);
    assert_eq!(report.verdict(), Verdict::Inconclusive, "{report}");
    assert!(report.notes.last().unwrap().contains("give --budget inf"), "{report}");
    let lacks_time = |check: &CheckResult| matches!(&check.status, Status::NotTestable(why) if why.contains("budget"));
    assert!(!report.checks.iter().any(lacks_time), "{report}");
}

#[test]
fn probes_beyond_a_checks_share_are_made_up_with_the_time_that_is_left() {
    let [limited, unlimited] =
        [BUDGET, Duration::MAX].map(|budget| examined(Slow { cost: 0.01, ..Slow::default() }, budget));
    assert_eq!(limited.verdict(), Verdict::Correct, "{limited}");
    assert_ne!(limited.setting, unlimited.setting, "no check was made twice");
    for part in ["verdict", "checks", "coverage"] {
        assert_eq!(limited.json()[part], unlimited.json()[part]);
    }
}

#[test]
fn a_backward_pass_that_the_first_round_has_no_time_for_is_not_taken_for_absent() {
    let report = examined(Slow { cost: 0.1, has_backward: true, ..Slow::default() }, BUDGET);
    let gradients = report.checks.iter().find(|check| check.name == "gradients").unwrap();
    assert!(matches!(gradients.status, Status::Failed(_)), "{report}");
}
