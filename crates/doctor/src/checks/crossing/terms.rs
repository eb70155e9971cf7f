//! The gradients of the sinks and of the bias, where the kernel gives them.

use itertools::{Itertools, iproduct};

use super::level::Level;
use super::trial;
use crate::exam::{Exam, Step, Symptom, Untestable};
use crate::expected::score_gradients;
use crate::memory::{Arrangement, Packing};
use crate::patient::has_query;
use crate::words::{factor, number};
use crate::{AttentionCall, Feature, Kind, Tensor};

/// Of the gradient's RMS. That of a sink is a sum over all queries, which mostly cancels.
const ERROR: f64 = 0.1;

pub(in crate::checks) fn term_gradients(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Backward)?;
    exam.require(Feature::TermGradients)?;
    let mut outcome = Err(Untestable("the kernel gives neither".into()));
    let (offered, mut absent) = (Level::offered(exam), Vec::new());
    let those = |is_meant: fn(&Level) -> bool| offered.iter().copied().filter(is_meant).collect_vec();
    let others = those(|level| {
        use Level::*;
        matches!(
            level,
            Causal | LongWindow | OtherScale | Scale(_) | Cap(_) | Packed(Packing::Matched | Packing::Ragged)
        )
    });
    // The widths that are not whole tiles tend to have a path of their own.
    let odd = those(|level| matches!(level, Level::Widths([width, _]) if !width.is_power_of_two())).first().copied();
    let shape = exam.fit(exam.sized(70, 133).stacked([2, 6, 2]));
    let sizes = [Level::Lengths([shape.q_len, shape.kv_len]), Level::Stack([shape.batch, shape.heads, shape.kv_heads])];
    let trials = iproduct!(
        [None].into_iter().chain(others.into_iter().map(Some)),
        those(|level| matches!(level, Level::Sinks | Level::Bias(_)))
    );
    for (other, term) in trials {
        if absent.contains(&term) || other.is_some() && matches!(term, Level::Bias(varies) if varies != [true; 3]) {
            continue;
        }
        let more = [Some(term), other, other.and(odd), Some(Level::Backward(Arrangement::Dense))];
        let mut call = trial::call(exam, &sizes.into_iter().chain(more.into_iter().flatten()).collect_vec());
        call.memory.differentiates_terms = true;
        let seen = exam.tentatively(|exam| exam.glance(call)).filter(|seen| seen.is_right());
        let found = seen
            .zip(exam.dterm.take())
            .map(|(seen, given)| (exact(&exam.known.as_understood(&seen.call)), given, seen));
        let Some((exact, given, seen)) = found.filter(|(exact, given, _)| exact.len() == given.len()) else {
            absent.extend(other.is_none().then_some(term));
            continue;
        };
        outcome = Ok(());
        let given = given.into_iter().map(f64::from).collect_vec();
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let (size, along, own) = (dot(&exact, &exact), dot(&given, &exact), dot(&given, &given));
        let error = ((own - 2.0 * along + size).abs() / size).sqrt();
        if error <= ERROR {
            continue;
        }
        let is_scaled = along * along > 0.995 * own * size;
        let how = match is_scaled {
            true => format!("{} times what it should be", factor(along / size, &[(seen.call.scale(), "the scale")])),
            false => format!("off by {} of its size", number(error)),
        };
        let (name, mut kinds) = match term {
            Level::Sinks => ("sinks", vec![Kind::SinkWrong, Kind::BwdOptionsDiffer]),
            _ => ("bias", vec![Kind::BwdOptionsDiffer, Kind::BwdHeadReduction]),
        };
        kinds.splice(..0, is_scaled.then_some(Kind::BwdScale));
        kinds.splice(1..1, matches!(other, Some(Level::Packed(_))).then_some(Kind::VarlenMisread));
        let evidence = format!("For {}, dQ, dK and dV are right, and the gradient of the {name} is {how}.", seen.call);
        exam.find_as(kinds[0], &kinds[1..], evidence, Symptom::Elusive, &seen);
        break;
    }
    outcome
}

fn exact(call: &AttentionCall) -> Vec<f64> {
    let (shape, dout) = (call.shape(), call.dout.as_ref().expect("the call has a dout"));
    let sizes = call.bias.as_ref().map_or([1, shape.heads, 1, 1], Tensor::shape);
    let (queries, mut sums) = ((0..shape.q_len).collect_vec(), Tensor::filled(sizes, 0.0));
    for (batch, head) in shape.all_heads() {
        let (_, of_scores) = score_gradients(&call.head((batch, head), &queries), &dout.matrix(batch, head, &queries));
        for query in (0..shape.q_len).filter(|&query| has_query(call, batch, query)) {
            for (key, &ds) in of_scores.row(query).iter().enumerate() {
                // The gradients of all of a softmax's logits sum to zero, and the sink's is the remainder.
                let at = std::array::from_fn(|axis| [batch, head, query, key][axis].min(sizes[axis] - 1));
                sums[at] += if call.bias.is_some() { ds } else { -ds } as f32;
            }
        }
    }
    sums.values().iter().copied().map(f64::from).collect()
}
