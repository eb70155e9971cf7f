//! Whether the partial results of tiles and splits are put together with the right weights.
//!
//! A missing rescale shows only when the maximum rises in the order in which the tiles are taken. A wrong merge shows
//! whichever way the scores slope. Both leave the weights right within each piece.

use itertools::Itertools;
use num_integer::gcd;

use crate::exam::{Exam, Seen, Step};
use crate::words::{list, number};
use crate::{AttentionCall, Kind, ProbeShape};

const SHORTEST_PIECE: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pattern {
    Rising,
    Falling,
    /// Every tile has the same maximum, and the sums differ.
    Thinning,
    Flat,
}

impl Pattern {
    /// Kernels that rescale lazily take another path once the maximum has risen by 8 or so.
    const ALL: [(Self, f64); 6] = [
        (Self::Flat, 0.0),
        (Self::Rising, 6.0),
        (Self::Falling, 6.0),
        (Self::Rising, 40.0),
        (Self::Falling, 40.0),
        (Self::Thinning, 5.0),
    ];

    fn score(self, key: usize, keys: usize, depth: f64) -> f64 {
        let along = key as f64 / keys as f64;
        match self {
            Self::Rising => depth * (along - 1.0),
            Self::Falling => -depth * along,
            Self::Thinning if !key.is_multiple_of(8) => -depth * along,
            Self::Thinning | Self::Flat => 0.0,
        }
    }

    fn meaning(self) -> &'static str {
        ["scores that rise", "scores that fall", "tiles of one maximum", "equal scores"][self as usize]
    }
}

/// The kernel's weights over the right ones, where that is constant piece by piece.
struct Pieces {
    /// What every piece's length is a multiple of, if there are several.
    size: Option<usize>,
    first: f64,
    last: f64,
    sum: f64,
}

pub(super) fn rescaling(exam: &mut Exam<'_>) -> Step {
    if exam.known.needs_equal_scores {
        return Err(exam.hidden());
    }
    exam.unless_found(&[Kind::WeightsSaturate])?;
    let tiles = exam.base.kv_len;
    let shapes = [(16, 3), (1, 4), (4, 16), (1, 1), (16, 1)].map(|(q_len, times)| exam.sized(q_len, times * tiles));
    for (index, shape) in shapes.into_iter().unique().enumerate() {
        let seen =
            Pattern::ALL.map(|(pattern, depth)| Some((pattern, exam.observe(probe(exam, shape, pattern, depth))?)));
        let (failures, others): (Vec<_>, Vec<_>) =
            seen.into_iter().flatten().partition(|(_, seen)| seen.is_far_off() && !seen.has_nan());
        let Some((pattern, seen)) = failures.first() else { continue };
        // With equal scores, a merge either keeps the sum of the weights or counts each split as a whole. Any other sum
        // is for the check of lengths.
        let is_merged =
            |pieces: &Pieces| pieces.sum > 0.5 && (pieces.sum - pieces.sum.round()).abs() < 0.01 * pieces.sum;
        let Some(pieces) = pieces(exam, seen).filter(|pieces| *pattern != Pattern::Flat || is_merged(pieces)) else {
            continue;
        };

        // One factor on all weights says nothing of splits, unless those show once the scores slope.
        let is_one_factor = *pattern == Pattern::Flat && pieces.size.is_none();
        if is_one_factor
            && failures.get(1).and_then(|(_, seen)| self::pieces(exam, seen)).is_none_or(|sloped| sloped.size.is_none())
        {
            continue;
        }

        let failed = failures.iter().map(|(pattern, _)| *pattern).unique_by(|pattern| *pattern as usize).collect_vec();
        let is_normalised = (pieces.sum - 1.0).abs() < 0.03;
        let (kind, also_fits) = match failed[..] {
            [Pattern::Rising | Pattern::Falling] if !is_normalised => (Kind::NoRescale, vec![]),
            [Pattern::Rising | Pattern::Falling] => (Kind::NoRescale, vec![Kind::SplitMergeWrong]),
            _ if index > 0 || failed.contains(&Pattern::Flat) || failed.contains(&Pattern::Thinning) => {
                (Kind::SplitMergeWrong, vec![])
            }
            _ => (Kind::SplitMergeWrong, vec![Kind::NoRescale, Kind::MaxNotRunning]),
        };
        let (first, last) = (number(pieces.first), number(pieces.last));
        let how = match pieces.size {
            Some(size) => {
                let piece = if size >= SHORTEST_PIECE { format!("{size} keys") } else { "of a few pieces".into() };
                format!("are right within each {piece}, and off by {first}× in the first and {last}× in the last")
            }
            None => format!("are all off by {first}×"),
        };
        let controls = others.iter().filter(|(pattern, seen)| seen.is_right() && !failed.contains(pattern));
        let controls = match list(controls.map(|(pattern, _)| pattern.meaning()).unique()) {
            none if none.is_empty() => none,
            some => format!(" They are right for {some}."),
        };
        let (pattern, sum) = (pattern.meaning(), number(pieces.sum));
        let evidence = format!("For {shape} and {pattern}, the weights {how}; they sum to {sum}.{controls}");
        exam.find(kind, &also_fits, evidence, seen);
        exam.known.needs_level_tiles = true;
        break;
    }
    Ok(())
}

/// Each channel of the output adds up the weights of one run of keys.
fn probe(exam: &Exam<'_>, shape: ProbeShape, pattern: Pattern, depth: f64) -> AttentionCall {
    let call = exam.uniform(shape, |[_, key, _, channel]| f32::from(key * shape.v_head_dim / shape.kv_len == channel));
    exam.rescored(call, 0, |key| pattern.score(key, shape.kv_len, depth))
}

fn pieces(exam: &mut Exam<'_>, seen: &Seen) -> Option<Pieces> {
    let keys = seen.call.shape().kv_len;
    let errors = seen.expected.error_map(&seen.output.out);
    let query = errors.elements().max_by(|a, b| a.1.total_cmp(&b.1))?.0[1];
    let weights = exam.read_weights(&seen.call, 0)?;
    let weights = weights.row([0, 0, query]).iter().copied().map(f64::from).collect_vec();
    let exact = exam.known.as_understood(&seen.call).head((0, 0), &[query]).forward().weights;
    // Smaller weights lose their digits in f16.
    let ratios =
        (0..keys).filter(|&key| weights[key] > 1e-5).map(|key| (key, weights[key] / exact[(0, key)])).collect_vec();
    if (0..keys).any(|key| weights[key] == 0.0 && exact[(0, key)] > 0.5 / keys as f64)
        && seen.call.k.values().iter().all(|&k| k == 0.0)
    {
        return None;
    }

    let (mut size, mut start, mut level) = (0, 0, ratios.first()?.1);
    for ((before, low), (key, ratio)) in ratios.iter().copied().tuple_windows() {
        let is_step = (ratio / low).ln().abs() > 0.04;
        if is_step && key - start < SHORTEST_PIECE || !is_step && (ratio / level).ln().abs() > 0.15 {
            return None;
        } else if is_step {
            (size, start, level) = (if key == before + 1 { gcd(size, key) } else { size }, key, ratio);
        }
    }
    let (first, last) = (ratios.first()?.1, ratios.last()?.1);
    Some(Pieces { size: (size > 0).then_some(size), first, last, sum: weights.iter().sum() })
}
