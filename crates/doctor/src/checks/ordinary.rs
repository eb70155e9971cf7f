//! Random calls, for whatever no other check looks for.

use super::explanation;
use crate::exam::{Exam, Step};
use crate::{AttentionCall, Feature, Kind, Tensor};

const CALLS: usize = 40;

pub(super) fn sweep(exam: &mut Exam<'_>) -> Step {
    let base = exam.base;
    let squares = [base, base.lengths(64, 64), base.lengths(128, 128).channels(128), base.lengths(32, 32).channels(32)];
    let large =
        [base.lengths(1040, 200), base.lengths(2, 5000), base.lengths(200, 300).channels(128).stacked([2, 4, 2])];
    let mut calls: Vec<_> = squares.into_iter().chain(large).map(|shape| exam.ordinary(exam.fit(shape))).collect();
    calls.extend((0..CALLS).map(|_| random_call(exam)));
    for call in calls {
        if let Some(seen) = exam.observe(call).filter(|seen| !seen.is_right()) {
            let level = seen.call.levelled(exam.tallying(seen.call.shape()).v);
            let is_of_mask = level.is_banded() && exam.unless_spoilt().is_ok() && level.bias.is_none();
            match is_of_mask.then(|| exam.observe(level)).flatten().filter(|level| level.shares.out > 2.0) {
                Some(level) if super::support::report(exam, &level) => {}
                _ => explanation::explain(exam, &seen),
            }
            break;
        }
    }
    Ok(())
}

fn random_call(exam: &mut Exam<'_>) -> AttentionCall {
    let (q_len, kv_len) =
        (exam.choose(&[1, 2, 7, 16, 31, 64, 65, 96, 130]), exam.choose(&[1, 3, 16, 47, 64, 97, 128, 191, 257, 400]));
    let stack = exam.choose(&[[1, 1, 1], [1, 1, 1], [2, 2, 2], [1, 4, 1], [1, 6, 2], [3, 2, 1]]);
    let head_dim = exam.choose(&[exam.base.head_dim, exam.base.head_dim, 32, 128, 96]);
    // A kernel that is known to fail on rows with no key is given none.
    let avoids_empty_rows =
        [Kind::EmptyRowNan, Kind::MaskedTileNan, Kind::MaskFiniteSentinel].iter().any(|&kind| exam.found(kind));
    let shape = exam.fit(
        exam.base
            .lengths(if avoids_empty_rows { q_len.min(kv_len) } else { q_len }, kv_len)
            .channels(head_dim)
            .stacked(stack),
    );
    let mut call = exam.ordinary(shape);

    let mut tries = |feature: Feature, odds: usize| exam.can_use(feature) && exam.choose(&[0, 1, 2, 3, 4, 5]) < odds;
    let [causal, window, scale, softcap, lse, bias] = [
        (Feature::Causal, 3),
        (Feature::Window, 2),
        (Feature::Scale, 2),
        (Feature::Softcap, 1),
        (Feature::Lse, 2),
        (Feature::Bias, 2),
    ]
    .map(|(feature, odds)| tries(feature, odds));
    let is_level = exam.known.needs_level_tiles;
    call.options.causal = causal && !is_level;
    if window && !avoids_empty_rows && !is_level {
        call.options.window = (Some(exam.choose(&[0, 5, 40, 130])), exam.choose(&[None, Some(0), Some(11)]));
    }
    call.options.scale = scale.then(|| exam.known.scale(&call) * exam.choose(&[0.5, 0.75, 1.25]));
    call.options.softcap = softcap.then_some(4.0);
    call.wants_lse = lse;
    if bias && !call.options.causal && !is_level {
        call.bias = Some(exam.noise(shape.scores()));
    }
    if exam.known.needs_equal_scores {
        call.q = Tensor::filled(shape.q(), 0.0);
    }
    call
}
