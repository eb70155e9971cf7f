//! Whether every element of the output is stored. With a constant V, no other fault can leave an element out.

use itertools::Itertools;

use super::values;
use crate::exam::{Exam, Step};
use crate::expected::region;
use crate::tensor::indices;
use crate::{Kind, ProbeShape};

/// A byte whose repetition is a finite number, unlike any result, in each dtype.
pub(super) const MARK: u8 = 0x47;

pub(super) fn of_the_base(exam: &mut Exam<'_>) -> Step {
    if check(exam, exam.base) && exam.gaps(exam.base).is_some_and(|gaps| !gaps.contains(&false)) {
        exam.give_up("no part of the output is stored");
    } else if exam.has_just_found(Kind::OutputPermuted) {
        exam.give_up("channels of its output are overwritten");
    }
    Ok(())
}

/// Reports the elements that do not follow V at this shape, and says whether there are any.
pub(super) fn check(exam: &mut Exam<'_>, shape: ProbeShape) -> bool {
    let Some(gaps) = exam.gaps(shape).filter(|gaps| gaps.contains(&true)) else { return false };
    let missing = indices(shape.out()).zip(&gaps).filter(|(_, is_gap)| **is_gap).map(|(at, _)| at).collect_vec();
    let patched = std::mem::replace(&mut exam.known.leaves_gaps, false);
    let [plain, marked] =
        [0, MARK].map(|byte| exam.glance(exam.constant(shape, 1.0).with(|call| call.memory.heap = byte)));
    let probe = exam.ordinary(shape);
    let ordinary = exam.glance(probe);
    let row = [missing[0][0], missing[0][1], missing[0][2]];
    let misplaced = ordinary.as_ref().and_then(|seen| values::misplaced_channels(exam, &seen.call, row));
    exam.known.leaves_gaps = patched;
    let (Some(plain), Some(marked), Some(ordinary)) = (plain, marked, ordinary) else { return false };

    let held = plain.output.out[missing[0]];
    let is_marked = held == 0.0 && marked.output.out[missing[0]] > 7.0;
    // A result of NaN everywhere, one that comes and goes, and zeros that come of zero scores are other checks' business.
    let is_steady = missing.iter().all(|&at| plain.output.out[at] != 1.0)
        && (held != 0.0 || ordinary.output.out[missing[0]] == 0.0);
    if !is_marked && (missing.len() == gaps.len() && held.is_nan() || !is_steady) {
        return false;
    }
    let holding = match held {
        _ if is_marked => "whatever their memory held before".into(),
        0.0 => "zeros".into(),
        other => format!("values such as {other}"),
    };
    let place = region(shape.out(), "query", missing.iter().copied());
    let evidence = format!("For {shape}, with V all ones, these hold {holding}: {place}.");
    let first_channel = missing.iter().map(|at| at[3]).min().unwrap_or(0);
    let rows = gaps.len() / shape.v_head_dim;
    if let Some((cause, seen)) = misplaced {
        exam.find(cause.kind, &cause.also_fits, format!("{evidence} {}", cause.said), &seen);
    } else if first_channel > 0 && missing.len() == rows * (shape.v_head_dim - first_channel) {
        exam.find(Kind::HeadDimTruncated, &[Kind::OutputUnwritten], evidence, &plain);
    } else {
        exam.find(Kind::OutputUnwritten, &[], evidence, &plain);
    }
    exam.known.leaves_gaps = true;
    true
}
