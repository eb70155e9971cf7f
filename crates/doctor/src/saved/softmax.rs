//! The weights that a faulty online softmax ends up giving one query's keys. Exponentials have the range of f32.

use heedful_core::dense::softmax;

use super::fault::{Merge, Softmax};

const HIDDEN: f64 = f64::NEG_INFINITY;

fn exp(x: f64) -> f64 {
    (x as f32).exp().into()
}

fn max(scores: &[f64]) -> f64 {
    scores.iter().copied().fold(HIDDEN, f64::max)
}

/// Turns `row` from scores into weights. `is_open` says that no mask hides the padding after the last key.
pub(super) fn apply(fault: Softmax, row: &mut [f64], is_open: bool) {
    let top = max(row);
    if top == HIDDEN {
        return row.fill(if matches!(fault, Softmax::EmptyNan | Softmax::MaskedTile { .. }) { f64::NAN } else { 0.0 });
    }
    let is_nan = match fault {
        Softmax::NoMax => return relative_to(0.0, row),
        Softmax::MaxInit(start) => return relative_to(top.max(start), row),
        Softmax::NoRescale { tile, of_output, of_sum } => return unrescaled(row, tile, of_output, of_sum),
        Softmax::Split { size, merge } => return merged(row, size, merge),
        Softmax::Tail { tile } => {
            let padding = if is_open { row.len().next_multiple_of(tile) - row.len() } else { 0 };
            let lse = softmax(row);
            let share = 1.0 / (1.0 + padding as f64 * (-lse).exp());
            return row.iter_mut().for_each(|weight| *weight *= share);
        }
        Softmax::TailRepeats { tile } => {
            let padding = if is_open { row.len().next_multiple_of(tile) - row.len() } else { 0 };
            row[row.len() - 1] += (1.0 + padding as f64).ln();
            false
        }
        Softmax::TileMax { tile } => {
            let maxima = row.chunks(tile).map(max).filter(|&max| max != HIDDEN);
            maxima
                .scan(HIDDEN, |highest, max| Some(exp(std::mem::replace(highest, highest.max(max)) - max)))
                .any(f64::is_infinite)
        }
        Softmax::MaskedTile { tile } => max(&row[..tile.min(row.len())]) == HIDDEN,
        Softmax::EmptyNan => false,
    };
    softmax(row);
    if is_nan {
        row.fill(f64::NAN);
    }
}

fn relative_to(offset: f64, row: &mut [f64]) {
    row.iter_mut().for_each(|score| *score = exp(*score - offset));
    let sum = f64::from(row.iter().sum::<f64>() as f32);
    row.iter_mut().for_each(|weight| *weight /= sum);
}

fn unrescaled(row: &mut [f64], tile: usize, of_output: bool, of_sum: bool) {
    let (top, mut running, mut sum) = (max(row), HIDDEN, 0.0);
    for scores in row.chunks_mut(tile) {
        running = running.max(max(scores));
        let term = |score: f64, is_stale: bool| {
            if score == HIDDEN { 0.0 } else { exp(score - if is_stale { running } else { top }) }
        };
        sum += scores.iter().map(|&score| term(score, of_sum)).sum::<f64>();
        scores.iter_mut().for_each(|score| *score = term(*score, of_output));
    }
    row.iter_mut().for_each(|weight| *weight /= sum);
}

fn merged(row: &mut [f64], size: usize, merge: Merge) {
    let (top, mut total) = (max(row), 0.0);
    for split in row.chunks_mut(size) {
        let (max, lse) = (max(split), softmax(split));
        let share = match merge {
            _ if max == HIDDEN => 0.0,
            Merge::Mean | Merge::Total => 1.0,
            Merge::BySum => exp(lse - max),
            Merge::ByMax => exp(max - top),
            Merge::InBase2 => (lse - top).exp2(),
        };
        split.iter_mut().for_each(|weight| *weight *= share);
        total += share;
    }
    if merge != Merge::Total {
        row.iter_mut().for_each(|weight| *weight /= total);
    }
}
