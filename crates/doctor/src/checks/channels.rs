//! Whether every channel takes part, at each head_dim.

use itertools::{Itertools, iproduct};

use super::explanation;
use super::{coverage, scale, values};
use crate::exam::{Exam, Seen, Step};
use crate::{Kind, ProbeShape};

/// These come first. Every other multiple of 8 up to the widest follows.
const HEAD_DIMS: [usize; 17] = [128, 32, 16, 96, 80, 48, 40, 72, 256, 192, 160, 112, 24, 8, 64, 20, 33];
const WIDEST: usize = 576;
const NARROW: [[usize; 2]; 5] = [[64, 32], [192, 128], [32, 64], [576, 512], [96, 64]];
/// Each is tried for K with each other for V.
const UNEQUAL: [usize; 6] = [32, 64, 96, 128, 160, 256];

pub(super) fn of_the_base(exam: &mut Exam<'_>) -> Step {
    exam.known.live_channels = truncation(exam, exam.sized(16, exam.base.kv_len));
    Ok(())
}

pub(super) fn other_widths(exam: &mut Exam<'_>) -> Step {
    let base = exam.sized(16, 64);
    exam.tally.widths.insert(base.widths());
    let equal = HEAD_DIMS.into_iter().chain((8..=WIDEST).step_by(8)).chain([12, 100, 130]).map(|dim| [dim; 2]);
    let unequal = NARROW.into_iter().chain(iproduct!(UNEQUAL, UNEQUAL).map(Into::into));
    for widths in equal.chain(unequal).unique().filter(|&widths| widths != base.widths()) {
        let (shape, is_usual) = (base.with_widths(widths), widths[0] == widths[1] && HEAD_DIMS.contains(&widths[0]));
        // Past a fault of width, others are the same one again.
        if !is_usual && widths[0] == widths[1] && exam.has_just_failed() {
            exam.known.refused_widths.insert(widths);
            continue;
        }
        let probe = exam.ordinary(shape);
        let is_due = is_usual && !exam.patient.is_latent() && base.head_dim == base.v_head_dim;
        let Some(seen) = (if is_due { exam.observe(probe) } else { exam.tentatively(|exam| exam.observe(probe)) })
        else {
            exam.known.refused_widths.insert(widths);
            continue;
        };
        if seen.is_right() {
            exam.tally.widths.insert(widths);
        }
        if !is_usable(exam, shape, &seen) {
            match shape.head_dim == shape.v_head_dim {
                true => drop(exam.known.bad_head_dims.insert(shape.head_dim)),
                false => exam.known.no_narrow_values = true,
            }
        }
    }
    exam.known.bad_head_dims.retain(|dim| !base.widths().contains(dim));
    exam.known.no_narrow_values &= base.head_dim == base.v_head_dim;
    Ok(())
}

/// Reports what is wrong at this width, and says whether later checks can use it.
fn is_usable(exam: &mut Exam<'_>, shape: ProbeShape, seen: &Seen) -> bool {
    if !seen.is_right() {
        let is_cut = coverage::check(exam, shape) | truncation(exam, shape).is_some();
        if is_cut || values::check(exam, shape, false) {
            return false;
        }
    }
    if shape.head_dim == shape.v_head_dim || !seen.is_right() && !exam.known.scale_factors.contains_key(&shape.head_dim)
    {
        scale::check_default(exam, shape);
    }
    if seen.is_right() {
        return true;
    }
    let probe = exam.ordinary(shape);
    let Some(again) = exam.observe(probe).filter(|again| !again.is_right()) else { return true };
    explanation::explain(exam, &again);
    false
}

/// How many channels take part in the scores, if the first do and the rest do not.
fn truncation(exam: &mut Exam<'_>, shape: ProbeShape) -> Option<usize> {
    let mut through = |channel: usize| scale::measure(exam, shape, None, channel);
    let (_, seen) = through(shape.head_dim - 1).filter(|(ratio, _)| *ratio == 0.0)?;
    let mut is_live = |channel: usize| through(channel).is_some_and(|(ratio, _)| ratio > 0.0);
    let live = (0..shape.head_dim).collect::<Vec<_>>().partition_point(|&channel| is_live(channel));
    let is_prefix = live > 0 && [0, 1, live / 2].into_iter().all(|c| c >= live || is_live(c));
    if !is_prefix || [live + 1, (live + shape.head_dim) / 2].into_iter().any(|c| c < shape.head_dim && is_live(c)) {
        return None;
    }
    let evidence =
        format!("At head_dim {}, only the first {live} channels of q and k take part in the scores.", shape.head_dim);
    exam.find(Kind::HeadDimTruncated, &[], evidence, &seen);
    Some(live)
}
