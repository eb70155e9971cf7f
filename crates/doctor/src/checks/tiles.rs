//! Whether the partial results of tiles and splits are put together with the right weights.
//!
//! A missing rescale shows only when the maximum rises in the order in which the tiles are taken. A wrong merge shows
//! whichever way the scores slope. Both leave the weights right within each piece.

use itertools::Itertools;
use num_integer::gcd;

use crate::exam::{Exam, Seen, Step};
use crate::words::number;
use crate::{Call, Kind, Shape};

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
        ["scores that rise", "scores that fall", "tiles of equal maximum and unequal sum", "equal scores"]
            [self as usize]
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
    let tiles = exam.base.kv_len;
    let shapes = [(16, 3), (1, 4), (4, 16), (1, 1), (16, 1)].map(|(q_len, times)| exam.sized(q_len, times * tiles));
    for (index, shape) in shapes.into_iter().unique().enumerate() {
        let mut failures = Vec::new();
        for (pattern, depth) in Pattern::ALL {
            let seen = exam.observe(probe(exam, shape, pattern, depth));
            failures.extend(seen.filter(|seen| seen.is_far_off() && !seen.has_nan()).map(|seen| (pattern, seen)));
        }
        let Some((pattern, seen)) = failures.first() else { continue };
        // Padding and missing keys are for the check of lengths.
        let Some(pieces) = pieces(exam, seen).filter(|pieces| *pattern != Pattern::Flat || pieces.sum > 0.99) else {
            continue;
        };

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
                format!("are right within each {size} keys, and off by {first}× in the first and {last}× in the last")
            }
            None => format!("are all off by {first}×"),
        };
        let (failed, sum) = (crate::words::list(failed.iter().map(|pattern| pattern.meaning())), number(pieces.sum));
        let evidence = format!(
            "For {shape} and {}, the weights {how}; they sum to {sum}. It is wrong only for {failed}.",
            pattern.meaning()
        );
        exam.find(kind, &also_fits, evidence, seen);
        exam.known.needs_level_tiles = true;
        break;
    }
    Ok(())
}

/// Each channel of the output adds up the weights of one run of keys.
fn probe(exam: &Exam<'_>, shape: Shape, pattern: Pattern, depth: f64) -> Call {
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

    let (mut size, mut steps, mut level) = (0, 0, ratios.first()?.1);
    for ((before, low), (key, ratio)) in ratios.iter().copied().tuple_windows() {
        if (ratio / low).ln().abs() > 0.04 {
            (size, steps, level) = (if key == before + 1 { gcd(size, key) } else { size }, steps + 1, ratio);
        } else if (ratio / level).ln().abs() > 0.15 {
            return None;
        }
    }
    let (first, last) = (ratios.first()?.1, ratios.last()?.1);
    (steps <= keys / 8).then(|| Pieces { size: (size > 0).then_some(size), first, last, sum: weights.iter().sum() })
}
