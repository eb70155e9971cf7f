//! Sizes of zero.

use super::explanation::Cause;
use super::lse;
use crate::exam::{Exam, Part, Seen, Step};
use crate::{AttentionCall, Feature, Kind};

pub(super) fn sequences(exam: &mut Exam<'_>) -> Step {
    let base = exam.sized(16, 64);
    let mut calls = Vec::from([base.keys(0), base.queries(0)].map(|shape| exam.ordinary(shape)));
    if exam.known.square_only {
        calls = vec![exam.ordinary(base.lengths(0, 0))];
    }
    if exam.can_use(Feature::Causal) {
        calls.extend(calls.clone().into_iter().map(AttentionCall::causal));
    }
    if exam.can_use(Feature::Lengths) {
        let call = exam.ordinary(exam.fit(exam.sized(1, 64).stacked([2, 2, 2])));
        let lengths = (0..call.shape().batch).map(|batch| batch * call.shape().kv_len).collect();
        calls.insert(0, call.with(|call| call.kv_lengths = Some(lengths)));
    }
    if exam.can_use(Feature::Lse) {
        calls.push(calls[0].clone().with(|call| call.wants_lse = true));
    }
    // Beside a long sequence, an empty one has only empty splits.
    if exam.can_use(Feature::Lengths) {
        let mut call = exam.ordinary(exam.fit(exam.sized(1, 1100).stacked([3, 2, 1])));
        call.kv_lengths = Some([1, 0, 1][..call.shape().batch].iter().map(|all| all * call.shape().kv_len).collect());
        calls.push(call.with(|call| call.wants_lse = exam.can_use(Feature::Lse)));
    }
    if exam.can_use(Feature::Backward) {
        calls.extend([base.keys(0), base.queries(0)].map(|shape| {
            let dout = exam.noise(shape.out());
            exam.ordinary(shape).with(|call| call.dout = Some(dout))
        }));
    }
    // A list of indices has an entry or more, and a kernel may load some key in place of −1.
    calls.retain(|call| exam.patient.habit.listing.is_none() || call.shape().kv_len > 0);
    for call in calls {
        // A hang costs a whole time limit, and one says enough.
        if exam.has_crashed() {
            break;
        }
        let seen = exam.observe(call).inspect(|seen| lse::note_empty_rows(exam, seen));
        if let Some(seen) = seen.filter(|seen| !seen.is_right()) {
            let filled = seen.call.kv_lengths.as_ref().map(|_| AttentionCall { kv_lengths: None, ..seen.call.clone() });
            if !exam.passes(filled.unwrap_or_else(|| exam.constant(base, 1.0))) {
                return Err(exam.hidden());
            }
            match seen.culprit() {
                Part::Lse => lse::report(exam, &seen),
                _ => match spoils_another(exam, &seen) {
                    Some(cause) => cause.report(exam, &seen),
                    None => exam.find(Kind::ZeroLength, &[Kind::EmptyRowNan], seen.describe(), &seen),
                },
            }
        }
    }
    Ok(())
}

/// If a sequence that has keys is wrong beside one that has none, and right once that has some too.
pub(super) fn spoils_another(exam: &mut Exam<'_>, seen: &Seen) -> Option<Cause> {
    let mut wrong = seen.wrong_rows(Part::Out).into_iter();
    let row @ [batch, ..] = wrong.find(|&row| seen.expected.lse(row).is_finite())?;
    let mut filled = seen.call.clone();
    let mut empty = filled.kv_lengths.iter_mut().flatten().filter(|length| **length == 0).peekable();
    empty.peek()?;
    empty.for_each(|length| *length = seen.call.shape().kv_len);
    exam.passes(filled).then(|| {
        let said = format!("Sequence {batch} has keys, and is right once the others have some too.");
        match seen.output.out.row(row).iter().all(|&value| value == 0.0) {
            true => Cause::new(Kind::ZeroLength, &[Kind::OutputOverwritten, Kind::OutputUnwritten], said),
            false => Cause::new(Kind::ZeroLength, &[Kind::SplitMergeWrong, Kind::BatchMisread], said),
        }
    })
}
