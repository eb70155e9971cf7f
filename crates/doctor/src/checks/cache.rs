//! Decoding from a cache that has room for more keys than each sequence has, in one piece or in pages.

use itertools::{Itertools, iproduct};

use super::lengths::report_keys;
use super::masks::try_all;
use super::{explanation, likeness};
use crate::exam::{Axis, Exam, Seen, Step};
use crate::memory::{Filler, Pages};
use crate::patient::PAGE_SIZES;
use crate::words::span;
use crate::{AttentionCall, Feature, Kind, Tensor};

/// Each sequence's length, in a cache with room for `ROOM`.
const LENGTHS: [&[usize]; 5] = [&[37], &[256], &[5, 200, 70], &[300, 1], &[16, 64]];
const ROOM: usize = 512;

/// Equal scores, and `unused` in V beyond each sequence's length.
fn partly_filled(exam: &Exam<'_>, q_len: usize, lengths: &[usize], unused: f32) -> AttentionCall {
    let shape = exam.fit(exam.sized(q_len, ROOM).stacked([lengths.len(), 2, 1]));
    let fitted = lengths[..shape.batch]
        .iter()
        .map(|length| length.next_multiple_of(exam.known.multiple(Axis::Keys)).min(shape.kv_len));
    let mut call = exam.tallying(shape).with(|call| call.kv_lengths = Some(fitted.collect()));
    let lengths = call.kv_lengths.clone().unwrap_or_default();
    call.v.update(|[batch, key, ..], value| if key < lengths[batch] { value * (1 + batch) as f32 } else { unused });
    call
}

pub(super) fn lengths(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Lengths)?;
    for (q_len, lengths) in iproduct!([1, 4], LENGTHS) {
        let call = partly_filled(exam, q_len, lengths, Filler::Finite.value());
        let Some(seen) = exam.observe(call).filter(Seen::is_far_off) else { continue };
        if !exam.passes(AttentionCall { kv_lengths: None, ..seen.call.clone() }) {
            return Err(exam.hidden());
        }
        let kind = report_extent(exam, &seen);
        likeness::of(exam, &seen).into_iter().for_each(|cause| cause.corroborate(exam));
        exam.known.unusable.insert(Feature::Lengths, kind);
        return Ok(());
    }
    if exam.can_use(Feature::Causal) {
        let calls = [LENGTHS[0], LENGTHS[2]].map(|lengths| partly_filled(exam, 4, lengths, 0.0).causal());
        try_all(exam, calls)?;
    }
    poison(exam, None);
    if exam.can_use(Feature::Window) {
        poison_before_the_window(exam);
    }
    Ok(())
}

/// Names the fault of a call that takes other keys than its lengths say.
fn report_extent(exam: &mut Exam<'_>, seen: &Seen) -> Kind {
    let is_paged = exam.patient.is_always_paged() || seen.call.memory.pages.is_some();
    let beyond = exam.read_weights(&seen.call, 0).and_then(|weights| {
        (0..seen.call.shape().batch).find_map(|batch| {
            let (length, row) = (seen.call.kv_length(batch), weights.row([batch, 0, 0]));
            let slots = (length..row.len()).filter(|&slot| row[slot] > 0.0).collect_vec();
            (!slots.is_empty()).then_some((length, slots))
        })
    });
    let Some((length, slots)) = beyond else { return report_keys(exam, seen, true).unwrap_or(Kind::Unexplained) };
    let evidence = format!(
        "For {}, a sequence of {length} keys gives weight to {} too.",
        seen.call,
        span("slot", &slots, usize::MAX)
    );
    let also_fits = match is_paged {
        true => vec![Kind::PageTableWrong],
        false if length + slots.len() == seen.call.shape().kv_len => vec![Kind::MaskDropped],
        false => vec![],
    };
    exam.find(Kind::TailKeysUnmasked, &also_fits, evidence, seen);
    Kind::TailKeysUnmasked
}

/// NaN wherever the cache holds no key, in K and then in V.
fn poison(exam: &mut Exam<'_>, pages: Option<Pages>) {
    for (input, lengths) in iproduct!([2, 1], [LENGTHS[0], LENGTHS[2], LENGTHS[4]]) {
        let clean = partly_filled(exam, 1, lengths, 0.0).with(|call| call.memory.pages = pages);
        let (mut call, lengths) = (clean.clone(), clean.kv_lengths.clone().unwrap_or_default());
        call.inputs_mut()[input].update(|[batch, key, ..], value| if key < lengths[batch] { value } else { f32::NAN });
        call.memory.outside[input] = Filler::Nan;
        if let Some(seen) = exam.observe(call).filter(Seen::has_nan).filter(|_| exam.passes(clean)) {
            let name = ["Q", "K", "V"][input];
            let evidence = format!(
                "For {}, NaN in the unused part of the {name} cache reaches the output, while numbers there do not.",
                seen.call
            );
            exam.find(
                Kind::ReadsPastLength,
                if pages.is_some() { &[Kind::PageTableWrong] } else { &[] },
                evidence,
                &seen,
            );
            exam.known.confined.insert(Kind::ReadsPastLength);
            return;
        }
    }
}

/// No contract forbids this, since a tile that the window cuts is loaded whole. It matters to a server that frees slots.
fn poison_before_the_window(exam: &mut Exam<'_>) {
    const LEFT: usize = 70;
    let clean = partly_filled(exam, 1, &[300], 0.0).with(|call| call.options.window = (Some(LEFT), Some(0)));
    let first = exam.known.as_understood(&clean).band(0).keys(0).start;
    let mut call = clean.clone();
    call.v.update(|[_, key, ..], value| if key < first { f32::NAN } else { value });
    let is_reached =
        exam.tentatively(|exam| exam.measure(call)).is_some_and(|out| out.values().iter().any(|it| it.is_nan()));
    if is_reached && exam.passes(clean) {
        exam.notes.push(
            "NaN in the V cache before the window reaches the output, as the contract allows. If you free or reuse \
             those slots, keep them finite, or mask the loads of V."
                .into(),
        );
    }
}

pub(super) fn pages(exam: &mut Exam<'_>) -> Step {
    exam.require(Feature::Pages)?;
    let mut taken = None;
    // The last two are no multiple of a tile: one is smaller, and the other larger.
    for (size, shuffled) in iproduct!(PAGE_SIZES.into_iter().chain([48, 192]), [false, true]) {
        let pages = Pages { size, shuffled };
        let full = exam.ordinary(exam.fit(exam.sized(1, 4 * size.max(32)).stacked([2, 2, 1])));
        let mut calls = vec![full];
        if exam.can_use(Feature::Lengths) {
            calls.extend(LENGTHS.map(|lengths| partly_filled(exam, 1, lengths, Filler::Finite.value())));
        }
        for unpaged in calls {
            let call = unpaged
                .clone()
                .with(|call| (call.memory.pages, call.memory.outside) = (Some(pages), [Filler::Finite; 3]));
            // A kernel may have one page size built in.
            let is_first = unpaged.kv_lengths.is_none() && !shuffled;
            let Some(seen) = (if is_first { exam.tentatively(|exam| exam.observe(call)) } else { exam.observe(call) })
            else {
                break;
            };
            taken.get_or_insert(Pages { shuffled: true, ..pages });
            if seen.is_far_off() && exam.passes(unpaged) {
                report_pages(exam, &seen, pages);
                return Ok(());
            }
        }
    }
    if taken.is_some() && exam.can_use(Feature::Lengths) && !exam.found(Kind::ReadsPastLength) {
        poison(exam, taken);
    }
    Ok(())
}

fn report_pages(exam: &mut Exam<'_>, seen: &Seen, pages: Pages) {
    let shape = seen.call.shape();
    let equal = AttentionCall { q: Tensor::filled(shape.q(), 0.0), ..seen.call.clone() };
    let clean = equal.with(|call| call.memory.outside = [Filler::Zero; 3]);
    let lost = exam.read_weights(&clean, 0).and_then(|weights| {
        (0..shape.batch).find_map(|batch| {
            let keys = (0..clean.kv_length(batch)).filter(|&key| weights[[batch, 0, 0, key]] == 0.0).collect_vec();
            (!keys.is_empty()).then(|| {
                format!(" No weight goes to {} of sequence {batch}.", span("key", &keys, clean.kv_length(batch)))
            })
        })
    });
    let control =
        if pages.shuffled { "With the pages in order it is right." } else { "It is right with other pages, or none." };
    let also_fits = match (&seen.call.kv_lengths, &lost) {
        (Some(_), None) => vec![Kind::TailKeysUnmasked],
        (Some(_), Some(_)) if !pages.shuffled => vec![Kind::TileRangeShort],
        _ => vec![],
    };
    let cause = explanation::cause(exam, seen);
    exam.find(
        Kind::PageTableWrong,
        &also_fits,
        format!("{} {control}{}", seen.describe(), lost.unwrap_or_default()),
        seen,
    );
    cause.into_iter().for_each(|cause| cause.corroborate(exam));
    exam.known.unusable.insert(Feature::Pages, Kind::PageTableWrong);
}
