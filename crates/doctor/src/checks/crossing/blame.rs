//! Naming the fault of a call with many settings, by the fewest of them that still make it wrong.

use itertools::Itertools;

use super::failure;
use super::level::{Level, Lists};
use crate::Kind::{self, *};
use crate::checks::{backward, bias, coverage, lengths, likeness, lse, range, sinks, support, tiles};
use crate::crop::Crop;
use crate::exam::{Exam, Seen};
use crate::memory::{Arrangement, Packing};
use crate::patient::RECORDS;
use crate::words::list;

/// How much it says of a fault that it takes some level to show.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Sign {
    /// The same numbers are right in other memory, or near zero.
    Sure,
    /// The level has code of its own, which no other has.
    Strong,
    /// It may only choose the path on which the fault lies.
    Weak,
}

pub(super) fn report(exam: &mut Exam<'_>, mut levels: Vec<Level>, mut seen: Seen) {
    // Sizes go first, which makes the other trials cheap.
    levels.sort_by_key(|level| !level.is_size());
    for _ in 0..2 {
        for level in levels.clone() {
            let replaced = |by: Option<Level>| {
                levels.iter().filter_map(|&it| if it == level { by } else { Some(it) }).collect_vec()
            };
            let mut fewer = [None].into_iter().chain(level.milder().into_iter().map(Some)).map(replaced);
            if let Some(found) = fewer.find_map(|fewer| failure(exam, &fewer).map(|seen| (fewer, seen))) {
                (levels, seen) = found;
            }
        }
    }
    if exam.has_just_failed() {
        return;
    }
    let is_backward = seen.shares.out <= 1.0 && seen.shares.lse <= 1.0;
    // Some kernels take indices only into the FP8 cache, which no trial can then take away.
    let implied = (seen.call.memory.fp8 == Some(RECORDS)).then_some(&Level::Records);
    let suspects = levels
        .iter()
        .chain(implied)
        .flat_map(|&level| suspects(level, is_backward))
        .sorted_by_key(|it| it.0)
        .collect_vec();
    let sign = suspects.first().map_or(Sign::Weak, |it| it.0);
    let is_measured = sign != Sign::Sure && !is_backward && has_signature(exam, &levels, &seen);
    if !is_measured {
        name_by_symptom(exam, &levels, &seen, sign, is_backward);
    }
    let said = levels.iter().map(|&level| match level {
        Level::Knob(knob, value) => {
            let (name, values) = &exam.patient.knobs[knob];
            format!("{name}={}", values[usize::from(value) - 1])
        }
        _ => level.to_string(),
    });
    let remark = if levels.is_empty() { String::new() } else { format!("It takes {} to show.", list(said)) };
    exam.suspect(&suspects.iter().map(|it| it.1).collect_vec(), !is_measured && sign != Sign::Weak, &remark);
}

/// Reports a fault that one more experiment, or the result itself, puts beyond doubt.
fn has_signature(exam: &mut Exam<'_>, levels: &[Level], seen: &Seen) -> bool {
    let errors = seen.expected.error_map(&seen.output.out);
    let mut wrong = errors.elements().filter(|&(_, share)| share > 1.0).map(|([b, i, h, _], _)| [b, i, h]).dedup();
    let is_empty = |row| seen.expected.output.out.row(row).iter().all(|&value| value == 0.0);
    let is_capped = levels.iter().any(|level| matches!(level, Level::Cap(_)));
    if is_capped && seen.shares.out > 1.0 && bias::caps_after_masking(exam, seen) {
    } else if levels.contains(&Level::Sinks) {
        sinks::report(exam, seen);
    } else if lse::is_lost_in_empty_rows(seen) {
        lse::report_empty_rows(exam, seen);
    } else if seen.shares.out <= 1.0 {
        exam.find(LseWrong, &[LseBase], seen.describe(), seen);
    } else if wrong.all(is_empty) {
        exam.find(EmptyRowNan, &[MaskedTileNan], format!("{} Those queries see no key.", seen.describe()), seen);
    } else if seen.has_nan() && levels.contains(&Level::Indices(Lists::Late)) {
        exam.find(MaskedTileNan, &[], seen.describe(), seen);
    } else if let Some((kind, said)) = likeness::of(exam, seen) {
        exam.find(kind, &[], seen.describe() + &said, seen);
    }
    exam.has_just_failed()
}

fn name_by_symptom(exam: &mut Exam<'_>, levels: &[Level], seen: &Seen, sign: Sign, is_backward: bool) {
    let (call, shape) = (&seen.call, seen.call.shape());
    if is_backward {
        if let Some(channels) = backward::channels_read(exam, seen) {
            let said = format!("The gradients are right if dout is zero past its first {channels} channels.");
            return exam.find(HeadDimTruncated, &[], format!("{} {said}", seen.describe()), seen);
        }
        let (otherwise, said) =
            likeness::of(exam, seen).map_or((Unexplained, String::new()), |it| (BwdOptionsDiffer, it.1));
        let mut wrong = (0..3).filter(|&input| seen.shares.gradients[input] > 2.0);
        let kind = if wrong.all(|input| backward::ratio(seen, input).is_some()) { BwdScale } else { otherwise };
        return exam.find(kind, &[], format!("The forward pass is right. {}{said}", seen.describe()), seen);
    }
    if sign != Sign::Sure && (call.is_banded() || call.mask.is_some()) {
        let level = if levels.contains(&Level::Edges) { call.clone() } else { call.levelled(exam.tallying(shape).v) };
        if let Some(level) = exam.observe(level).filter(|level| level.shares.out > 2.0) {
            support::report(exam, &level);
        }
    }
    if sign == Sign::Weak && call.memory.knobs.iter().any(|&knob| knob > 0) {
        // With the knob held there, the checks of tiles and splits tell more.
        let habit = std::mem::replace(&mut exam.patient.habit.knobs, call.memory.knobs);
        for check in [tiles::rescaling, lengths::keys, range::cliffs] {
            _ = exam.has_just_failed() || check(exam).is_ok();
        }
        exam.patient.habit.knobs = habit;
    }
    if exam.has_just_failed() || levels.iter().all(|level| level.is_size()) && coverage::check(exam, shape) {
        return;
    }
    match sign {
        Sign::Sure => exam.find(Unexplained, &[], seen.describe(), seen),
        _ => exam.explain(seen),
    }
    if let Some(said) = exam.has_just_found(Unexplained).then(|| overflow(exam, levels, seen)).flatten() {
        exam.suspect(&[IndexOverflow, StridesIgnored], false, &said);
    }
}

/// Says so if it takes sheer size to show, and spoils the sequences from the one that spans a power of two onwards.
fn overflow(exam: &mut Exam<'_>, levels: &[Level], seen: &Seen) -> Option<String> {
    let (shape, errors) = (seen.call.shape(), seen.expected.error_map(&seen.output.out));
    let wrong = errors.elements().filter(|&(_, share)| share > 1.0).map(|(at, _)| at[0]).dedup().collect_vec();
    let first = *wrong.first().filter(|&&first| first > 0 && first + wrong.len() == shape.batch)?;
    let (name, limit) =
        [("k", shape.k()), ("v", shape.v()), ("q", shape.q())].into_iter().find_map(|(name, sizes)| {
            let each = sizes[1..].iter().product::<usize>();
            let limit = (first * each).next_power_of_two();
            (limit >= 1 << 15 && limit < (first + 1) * each).then_some((name, limit))
        })?;
    let alone = Crop { batch: first..first + 1, ..Crop::whole(shape) }.of(&seen.call);
    (levels.len() > 1 && levels.iter().all(|level| level.is_size()) && exam.passes(alone)).then(|| {
        format!("Sequence {first} is right alone, and here its {name} reaches past element 2^{}.", limit.ilog2())
    })
}

/// The faults that it is a sign of, if a call is wrong with `level` and right without.
fn suspects(level: Level, is_backward: bool) -> Vec<(Sign, Kind)> {
    use Level::*;
    let (sign, kinds): (_, &[Kind]) = match level {
        Heap => (Sign::Sure, &[UninitialisedRead, OutputUnwritten]),
        Poison => (Sign::Sure, &[ReadsPastLength]),
        Layout(..) | Tables(_) | Tied => (Sign::Sure, &[StridesIgnored]),
        Backward(arrangement) if arrangement != Arrangement::Dense => (Sign::Sure, &[StridesIgnored]),
        Shift(shift) if shift > 0.0 => (Sign::Sure, &[NoMaxSubtraction]),
        Shift(_) => (Sign::Sure, &[MaxInitFinite, NoMaxSubtraction]),
        Fp8([false, false, false], _) => (Sign::Weak, &[WeightsUnderflow]),
        Fp8(..) | Records => (Sign::Strong, &[ScalesMisapplied]),
        Sinks if is_backward => (Sign::Strong, &[BwdOptionsDiffer, SinkWrong]),
        Cap(_) if is_backward => (Sign::Strong, &[BwdOptionsDiffer, CapWrong]),
        Alibi(_) if is_backward => (Sign::Strong, &[BwdOptionsDiffer, AlibiWrong]),
        Causal | OtherAnchor | Window(..) | LongWindow | Scale(_) | OtherScale | Mask(_) | Bias(_) | Chunks
            if is_backward =>
        {
            (Sign::Strong, &[BwdOptionsDiffer])
        }
        Stack([_, heads, kv_heads]) if heads != kv_heads => {
            (Sign::Weak, if is_backward { &[BwdHeadReduction] } else { &[GqaHeadMap] })
        }
        Lengths(_) | KeyLengths if is_backward => (Sign::Weak, &[BwdTailUnmasked]),
        Sinks => (Sign::Strong, &[SinkWrong]),
        Cap(_) => (Sign::Strong, &[CapWrong]),
        Alibi(_) => (Sign::Strong, &[AlibiWrong]),
        Append(_) => (Sign::Strong, &[AppendWrong]),
        Indices(_) => (Sign::Strong, &[IndicesMisread]),
        LeftPadding | Entries => (Sign::Strong, &[CacheMisread]),
        Pages(_) => (Sign::Strong, &[PageTableWrong]),
        Packed(Packing::Gappy) => (Sign::Strong, &[VarlenMisread, ZeroLength]),
        Packed(_) => (Sign::Strong, &[VarlenMisread]),
        Mask(_) | Bias(_) | Chunks => (Sign::Weak, &[MaskMisread]),
        Scale(_) | OtherScale => (Sign::Weak, &[ScaleFactor]),
        KeyLengths => (Sign::Weak, &[CacheMisread]),
        Knob(..) => (Sign::Weak, &[SplitMergeWrong]),
        Lengths(_) | Stack(_) | Widths(_) | Qv(_) | Causal | OtherAnchor | Window(..) | LongWindow | Lse | OtherFp8
        | Edges | Backward(_) => (Sign::Weak, &[]),
    };
    kinds.iter().map(|&kind| (sign, kind)).collect()
}
