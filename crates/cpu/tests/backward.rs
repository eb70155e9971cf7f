//! Threads that share a head in the backward pass, and so wait for each other. Whether results are right is tested in
//! `heedful`'s conformance suite.

#[expect(dead_code, reason = "the rest serves the tests of the forward pass")]
mod common;

use std::ops::ControlFlow::{Break, Continue};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use heedful_core::{Attention, Backward, Error, Gradients, Options, Output, Progress, Result, View, ViewMut};
use heedful_cpu::{Cpu, Isa};

use crate::common::{Case, threads};

/// One causal head with several chunks and blocks, whose queries also serve as the gradient of its output.
struct Trained {
    case: Case,
    options: Options,
    out: Vec<f32>,
    lse: Vec<f32>,
}

impl Trained {
    fn new(options: Options) -> Self {
        let case = Case::new(700, 900, 1, 72);
        let (mut out, mut lse) = (case.q.clone(), vec![0.0; case.q_shape[1]]);
        let (attention, view) = (attention(&case, options), ViewMut::new(&mut out, case.q_shape).unwrap());
        threads(1).forward(&attention, view, Some(&mut lse), Progress::NONE).unwrap();
        Self { case, options, out, lse }
    }

    fn bits(&self, cpu: &Cpu, progress: Progress<'_>) -> Result<Vec<u32>> {
        let (&Case { q_shape, kv_shape, .. }, attention) = (&self.case, attention(&self.case, self.options));
        let output = Output { out: View::new(&self.out, q_shape)?, lse: View::vector(&self.lse) };
        let mut all = [q_shape, kv_shape, kv_shape].map(|shape| (vec![f32::NAN; shape.iter().product()], shape));
        let [dq, dk, dv] = all.each_mut().map(|(data, shape)| ViewMut::new(data, *shape).unwrap());
        cpu.backward(&Backward::new(attention, output, *attention.q(), None)?, Gradients::new(dq, dk, dv), progress)?;
        let elements = all.into_iter().flat_map(|(data, _)| data);
        Ok(elements.inspect(|element| assert!(element.is_finite())).map(f32::to_bits).collect())
    }
}

fn attention(case: &Case, options: Options) -> Attention<View<'_>> {
    let (q, kv) = (View::new(&case.q, case.q_shape).unwrap(), View::new(&case.kv, case.kv_shape).unwrap());
    Attention::new(q, kv, kv, options.causal(true)).unwrap()
}

#[test]
fn bits_do_not_depend_on_timing() {
    for trained in [Options::new(), Options::new().window(150, None)].map(Trained::new) {
        let first = trained.bits(&threads(5), Progress::NONE);
        assert!(first.is_ok() && (0..4).all(|_| trained.bits(&threads(5), Progress::NONE) == first));
    }
}

#[test]
fn deterministic_bits_do_not_depend_on_the_thread_count() {
    let trained = Trained::new(Options::new().deterministic(true));
    let [alone, shared] = [1, 7].map(|count| trained.bits(&threads(count), Progress::NONE).unwrap());
    assert!(alone == shared);
}

#[test]
fn nans_from_an_earlier_call_do_not_linger() {
    let (trained, mut poisoned) = (Trained::new(Options::new().window(50, None)), Case::new(600, 200, 1, 200));
    poisoned.q.fill(f32::NAN);
    poisoned.kv.fill(f32::NAN);
    for cpu in Isa::ALL.into_iter().filter_map(|isa| threads(1).with_isa(isa).ok()) {
        let before = trained.bits(&cpu, Progress::NONE).unwrap();
        poisoned.forward(&cpu, &mut poisoned.q.clone(), Progress::NONE).unwrap();
        assert!(trained.bits(&cpu, Progress::NONE).unwrap() == before, "{cpu}");
    }
}

#[test]
fn progress_rises_in_steps_to_one() {
    let heard = Mutex::new(vec![0.0]);
    let watcher = |share| {
        heard.lock().unwrap().push(share);
        Continue(())
    };
    Trained::new(Options::new()).bits(&threads(1), Progress::new(&watcher)).unwrap();
    let heard = heard.into_inner().unwrap();
    assert!(heard.windows(2).all(|pair| (0.0..0.25).contains(&(pair[1] - pair[0]))), "{heard:?}");
    assert_eq!(heard.last(), Some(&1.0));
}

#[test]
fn a_chunk_that_stops_leaves_no_thread_waiting() {
    let (trained, cpu) = (Trained::new(Options::new()), threads(3));
    let before = trained.bits(&cpu, Progress::NONE).unwrap();
    for _ in 0..4 {
        assert_eq!(trained.bits(&cpu, Progress::new(&|_| Break(()))), Err(Error::Cancelled));
        let watcher = |_| panic::resume_unwind(Box::new("from the watcher"));
        let call = AssertUnwindSafe(|| trained.bits(&cpu, Progress::new(&watcher)));
        assert_eq!(panic::catch_unwind(call).unwrap_err().downcast_ref(), Some(&"from the watcher"));
    }
    assert!(trained.bits(&cpu, Progress::NONE).unwrap() == before);
}

/// The pool's other thread is kept busy, so the call's second job is still queued when the watcher gives way to it.
#[test]
fn a_watcher_may_run_the_calls_own_rayon_jobs() {
    let (trained, pool) =
        (Trained::new(Options::new()), rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap());
    let (barrier, jobs_run) = (std::sync::Barrier::new(2), AtomicUsize::new(0));
    let watcher = |_| {
        jobs_run.fetch_add(usize::from(rayon::yield_local() == Some(rayon::Yield::Executed)), Relaxed);
        Continue(())
    };
    let results = pool.broadcast(|thread| {
        barrier.wait();
        let bits = (thread.index() == 0).then(|| trained.bits(&Cpu::new(), Progress::new(&watcher)));
        barrier.wait();
        bits
    });
    assert!(jobs_run.into_inner() == 1 && results[0] == Some(trained.bits(&threads(2), Progress::NONE)));
}
