//! Naming the fault of a call with many settings, by the fewest of them that still make it wrong.

use itertools::Itertools;

use super::failure;
use super::level::{Level, Lists};
use crate::Kind::{self, *};
use crate::checks::{bias, coverage, empty, explanation, lengths, likeness, lse, range, sinks, support, tiles};
use crate::crop::Crop;
use crate::exam::{Exam, Part, Seen};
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
    let those =
        |is_weak: bool| suspects.iter().filter(|it| (it.0 == Sign::Weak) == is_weak).map(|it| it.1).collect_vec();
    exam.suspect(&those(false), &those(true), !is_measured, &remark);
}

/// Reports a fault that one more experiment, or the result itself, puts beyond doubt.
fn has_signature(exam: &mut Exam<'_>, levels: &[Level], seen: &Seen) -> bool {
    let is_capped = levels.iter().any(|level| matches!(level, Level::Cap(_)));
    if is_capped && seen.shares.out > 1.0 && bias::caps_after_masking(exam, seen) {
    } else if levels.contains(&Level::Sinks) {
        sinks::report(exam, seen);
    } else if seen.shares.out <= 1.0 {
        lse::report(exam, seen);
    } else if let Some(cause) = explanation::empty_rows(seen) {
        cause.report(exam, seen);
    } else if let Some(cause) = empty::spoils_another(exam, seen) {
        cause.report(exam, seen);
    } else if seen.has_nan() && levels.contains(&Level::Indices(Lists::Late)) {
        exam.find(MaskedTileNan, &[], seen.describe(), seen);
    } else if let Some(cause) = likeness::of(exam, seen) {
        cause.report(exam, seen);
    }
    exam.has_just_failed()
}

fn name_by_symptom(exam: &mut Exam<'_>, levels: &[Level], seen: &Seen, sign: Sign, is_backward: bool) {
    let (call, shape) = (&seen.call, seen.call.shape());
    if is_backward {
        return explanation::explain(exam, seen);
    }
    if sign != Sign::Sure && (call.is_banded() || call.mask.is_some()) {
        let is_level = levels.iter().any(|level| matches!(level, Level::Tally | Level::Edges | Level::Ends));
        let level = if is_level { call.clone() } else { call.levelled(exam.tallying(shape).v) };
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
        _ => explanation::explain(exam, seen),
    }
    if let Some(said) = overflow(exam, levels, seen) {
        exam.suspect(&[IndexOverflow], &[StridesIgnored], true, &said);
    } else if let Some(said) = overflow_in_scores(seen) {
        exam.suspect(&[IndexOverflow], &[], false, &said);
    }
}

/// Says so if the queries are wrong from the tile on at which their rows of a mask or a bias pass a power of two.
fn overflow_in_scores(seen: &Seen) -> Option<String> {
    const TILE: usize = 128;
    let [.., queries, keys] = seen.call.bias.as_ref().or(seen.call.mask.as_ref())?.shape();
    let wrong = seen.wrong_rows(Part::Out).into_iter().map(|[_, query, _]| query).unique().collect_vec();
    let first =
        *wrong.iter().min().filter(|&&first| first > TILE && 2 * wrong.len() > queries.saturating_sub(first))?;
    let log = (first * keys).ilog2();
    (log >= 15 && (first - TILE) * keys < 1 << log)
        .then(|| format!("Row {first} of its scores starts past element 2^{log}."))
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
    let is_of_size = levels.len() > 1 && levels.iter().all(|level| level.is_size());
    let smaller = Crop { keys: 0..shape.kv_len.div_ceil(4), ..Crop::whole(shape) }.of(&seen.call);
    // What lies before the limit is still its own.
    (is_of_size
        && exam.passes(alone)
        && (name == "q" || exam.passes(smaller))
        && explanation::has_own_keys(exam, seen, first))
    .then(|| format!("Sequence {first} is right alone, and here its {name} reaches past element 2^{}.", limit.ilog2()))
}

/// The faults that it is a sign of, if a call is wrong with `level` and right without.
fn suspects(level: Level, is_backward: bool) -> Vec<(Sign, Kind)> {
    use Level::*;
    let (sign, kinds): (_, &[Kind]) = match level {
        Heap => (Sign::Sure, &[UninitialisedRead, OutputUnwritten]),
        Poison => (Sign::Sure, &[ReadsPastLength]),
        Layout(..) | Tables(_) | Tied => (Sign::Sure, &[StridesIgnored]),
        Backward(arrangement) if arrangement != Arrangement::Dense => (Sign::Sure, &[StridesIgnored]),
        Shift(shift) if is_backward && shift < 0.0 => (Sign::Strong, &[BwdTailUnmasked]),
        Shift(_) if is_backward => (Sign::Weak, &[NoMaxSubtraction]),
        Shift(shift) if shift > 0.0 => (Sign::Sure, &[NoMaxSubtraction]),
        Shift(_) => (Sign::Sure, &[MaxInitFinite, NoMaxSubtraction]),
        LargeValues => (Sign::Sure, &[AccumulatorLowPrecision]),
        Cliff(..) => (Sign::Weak, &[MaxNotRunning, NoRescale]),
        Blocks => (Sign::Weak, &[TileRangeShort, MaskedTileNan]),
        Fp8([false, false, false], _) => (Sign::Weak, &[WeightsUnderflow]),
        Fp8(..) | Records => (Sign::Strong, &[ScalesMisapplied]),
        Sinks if is_backward => (Sign::Strong, &[BwdOptionsDiffer, SinkWrong]),
        Cap(_) if is_backward => (Sign::Strong, &[BwdOptionsDiffer, CapWrong]),
        Alibi(_) if is_backward => (Sign::Strong, &[BwdOptionsDiffer, AlibiWrong]),
        Causal | OtherAnchor | Window(..) | LongWindow | Scale(_) | OtherScale | UnitScale | Mask(_) | Bias(_)
        | Chunks
            if is_backward =>
        {
            (Sign::Strong, &[BwdOptionsDiffer])
        }
        Stack([_, heads, kv_heads]) if heads != kv_heads && is_backward => (Sign::Weak, &[BwdHeadReduction]),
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
        Scale(_) | OtherScale | UnitScale => (Sign::Weak, &[ScaleFactor]),
        KeyLengths => (Sign::Weak, &[CacheMisread]),
        Knob(..) => (Sign::Weak, &[SplitMergeWrong]),
        Lengths(_) | Stack(_) | Widths(_) | Qv(_) | Causal | OtherAnchor | Window(..) | LongWindow | Lse | OtherFp8
        | Tally | Edges | Ends | Backward(_) | TheseLengths(_) | NegativeSinks => (Sign::Weak, &[]),
    };
    kinds.iter().map(|&kind| (sign, kind)).collect()
}
