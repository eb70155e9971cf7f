//! Lengths that are no multiple of a tile.

use itertools::{Itertools, iproduct};

use super::contact::keep_to_tiles;
use super::coverage;
use super::explanation;
use crate::Kind;
use crate::exam::{Axis, Exam, Seen, Step};
use crate::words::{count, number, span};

/// Long ones first: where only a part of the keys is lost or added, the rest shows how.
const KEYS: [usize; 22] =
    [300, 261, 197, 133, 100, 70, 37, 21, 520, 1030, 257, 129, 65, 33, 17, 272, 80, 48, 63, 15, 5, 1];
const QUERIES: [usize; 16] = [300, 200, 129, 100, 65, 37, 17, 520, 272, 80, 48, 63, 15, 5, 2, 1];

pub(super) fn keys(exam: &mut Exam<'_>) -> Step {
    for (q_len, kv_len) in iproduct!([16, 1], KEYS) {
        let shape = exam.sized(q_len, kv_len);
        let Some(seen) = exam.observe(exam.tallying(shape)).filter(|seen| seen.shares.worst() > 2.0) else { continue };
        if has_empty_splits(exam, &seen) {
            break;
        }
        if let Some(kind) = report_keys(exam, &seen, q_len == 1) {
            let works = |exam: &mut Exam<'_>, keys: usize| exam.passes(exam.tallying(exam.sized(q_len, keys)));
            // With no length at which it works, later checks lose their controls and say so.
            return keep_to_tiles(exam, kind, Axis::Keys, works).map(drop).or(Ok(()));
        }
        break;
    }
    Ok(())
}

/// Reports it if NaN comes of having few keys, and not of where they end: then some split of them has none.
fn has_empty_splits(exam: &mut Exam<'_>, seen: &Seen) -> bool {
    let shape = seen.call.shape();
    if !seen.has_nan() || shape.kv_len >= 64 {
        return false;
    }
    let mut is_nan = |keys| exam.glance(exam.tallying(shape.keys(keys))).map(|seen| seen.has_nan());
    let Some(fewest) = (shape.kv_len + 1..=64).find(|&keys| is_nan(keys) == Some(false)) else { return false };
    if is_nan(1) != Some(true) || (fewest + 1..fewest + 4).any(|keys| is_nan(keys) != Some(false)) {
        return false;
    }
    let evidence = format!(
        "{} From {fewest} keys on it is finite, as when a split with no key gives NaN to the merge.",
        seen.describe()
    );
    exam.find(Kind::SplitMergeWrong, &[Kind::ZeroLength, Kind::MaskedTileNan], evidence, seen);
    exam.known.keep_above(Some(Kind::SplitMergeWrong), Axis::Keys, fewest);
    true
}

/// Names the fault, if a tile's edge is to blame for the weights that equal scores get.
pub(super) fn report_keys(exam: &mut Exam<'_>, seen: &Seen, is_decode_only: bool) -> Option<Kind> {
    let errors = seen.expected.error_map(&seen.output.out);
    let [batch, query, head, _] = errors.elements().max_by(|a, b| a.1.total_cmp(&b.1))?.0;
    let weights = exam.read_weights(&seen.call, 0)?;
    let (call, length) = (&seen.call, seen.call.kv_length(batch));
    let is_missing = |query: usize| weights.row([batch, head, query]).iter().map(|&weight| weight == 0.0);
    let is_alike_for_all = is_missing(0).eq(is_missing(call.shape().q_len - 1));
    let (weights, beyond) = weights.row([batch, head, query]).split_at(length);
    let missing = weights.iter().positions(|&weight| weight == 0.0).collect_vec();
    let (sum, lightest) = (weights.iter().sum::<f32>(), weights.iter().copied().fold(f32::INFINITY, f32::min));
    let heavy = weights.iter().positions(|&weight| weight > 1.05 * lightest).collect_vec();
    let is_paged = exam.patient.is_always_paged() || call.memory.pages.is_some();
    let mut also_fits = if is_paged { vec![Kind::PageTableWrong] } else { vec![] };

    let is_run = |keys: &[usize]| keys.last().is_some_and(|last| last - keys[0] + 1 == keys.len());
    let padded = f64::from(1.0 / lightest).round();
    // Weights that fade away have not been left out.
    let (faintest, heaviest) = weights.iter().filter(|&&it| it > 0.0).minmax().into_option().unwrap_or((&1.0, &1.0));
    let is_cut = is_run(&missing) && missing.len() < length && *heaviest < 256.0 * faintest;
    let (kind, evidence) = if is_cut && is_alike_for_all {
        also_fits.extend((is_decode_only || !missing[0].is_multiple_of(8)).then_some(Kind::SplitMergeWrong));
        (Kind::TileRangeShort, format!("For {call}, no weight goes to {}.", span("key", &missing, length)))
    } else if missing.is_empty() && heavy.is_empty() && sum < 0.97 && exam.passes(exam.tallying(exam.fit(exam.base))) {
        let extra = beyond.iter().positions(|&weight| weight > 0.0).map(|slot| length + slot).collect_vec();
        let others = match extra.len() {
            0 => format!("as if there were {}", count(padded as usize, "key")),
            _ => format!("and so does each of {}", span("slot", &extra, usize::MAX)),
        };
        also_fits.extend((extra.is_empty() && !(padded as usize).is_multiple_of(8)).then_some(Kind::NormaliserWrong));
        (Kind::TailKeysUnmasked, format!("For {call} and equal scores, each key weighs 1/{padded}, {others}."))
    } else if missing.is_empty() && is_repetition(weights, &heavy, lightest) && !exam.found(Kind::SplitMergeWrong) {
        let (keys, times) = (span("key", &heavy, length), number((weights[heavy[0]] / lightest).into()));
        also_fits.push(Kind::SplitMergeWrong);
        (
            Kind::TailKeysUnmasked,
            format!("For {call} and equal scores, the padding repeats {keys}, for {times} times the weight."),
        )
    } else if missing.is_empty() && is_run(&heavy) && (sum - 1.0).abs() < 0.03 {
        let (keys, times) = (span("key", &heavy, length), number((weights[heavy[0]] / lightest).into()));
        (
            Kind::SplitMergeWrong,
            format!("For {call} and equal scores, the weight of {keys} is {times} times that of the others."),
        )
    } else {
        let probe = exam.ordinary(call.shape());
        let rich = (call.kv_lengths.is_none() && !call.has_extras()).then(|| exam.observe(probe)).flatten();
        explanation::explain(exam, rich.as_ref().filter(|rich| rich.is_far_off()).unwrap_or(seen));
        return None;
    };
    exam.find(kind, &also_fits, evidence, seen);
    Some(kind)
}

/// Whether some keys count a whole number of times, and so many that they fill whole tiles.
fn is_repetition(weights: &[f32], heavy: &[usize], lightest: f32) -> bool {
    let is_whole = |times: f32| (times - times.round()).abs() < 0.01 * times + 0.02;
    let filled = weights.iter().map(|weight| (weight / lightest).round() as usize).sum::<usize>();
    !heavy.is_empty()
        && heavy.iter().all(|&key| is_whole(weights[key] / lightest))
        && filled.is_multiple_of(8)
        && filled < weights.len() + 256
}

pub(super) fn queries(exam: &mut Exam<'_>) -> Step {
    let kv_len = exam.sized(1, 64).kv_len;
    let resized =
        |exam: &Exam<'_>, q_len: usize| exam.sized(q_len, if exam.known.square_only { q_len } else { kv_len });
    for shape in QUERIES.map(|q_len| resized(exam, q_len)).into_iter().unique() {
        let probe = exam.ordinary(shape);
        let Some(seen) = exam.glance(probe.clone()).filter(|seen| !seen.is_right()) else { continue };
        if coverage::check(exam, shape) {
            continue;
        }
        if let Some(seen) = exam.observe(seen.call).filter(|seen| !seen.is_right()) {
            explanation::explain(exam, &seen);
            let works = |exam: &mut Exam<'_>, q_len: usize| {
                let probe = exam.ordinary(resized(exam, q_len));
                exam.passes(probe)
            };
            return keep_to_tiles(exam, Kind::Unexplained, Axis::Queries, works).map(drop).or(Ok(()));
        }
    }
    Ok(())
}
