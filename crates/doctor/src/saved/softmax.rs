//! The weights that a faulty online softmax ends up giving one query's keys. Exponentials have the range of f32.

use super::fault::{Fp8Format, Merge, Softmax};
use super::real::{Real, max, scale, softmax, sum};

fn exp<T: Real>(x: T) -> T {
    T::of((x.wide() as f32).exp().into())
}

/// Turns `row` from scores into weights. `is_open` says that no mask hides the padding after the last key.
pub(super) fn apply<T: Real>(fault: Softmax, row: &mut [T], is_open: bool) {
    let top = max(row);
    if top == T::HIDDEN {
        let is_nan = matches!(fault, Softmax::EmptyNan | Softmax::MaskedTile { .. });
        return row.fill(if is_nan { T::nan() } else { T::zero() });
    }
    let keys = row.len();
    let padding = |tile: usize| T::of(if is_open { keys.next_multiple_of(tile) - keys } else { 0 } as f64);
    let is_nan = match fault {
        Softmax::NoMax => return relative_to(T::zero(), row),
        Softmax::MaxInit(start) => return relative_to(top.max(T::of(start)), row),
        Softmax::NoRescale { tile, of_output, of_sum } => return unrescaled(row, tile, of_output, of_sum),
        Softmax::Split { size, merge } => return merged(row, size, merge),
        Softmax::Underflow { format, tile, is_reversed: false, is_sum_cast } => {
            return cast(row.chunks_mut(tile), top, format, is_sum_cast);
        }
        Softmax::Underflow { format, tile, is_reversed: true, is_sum_cast } => {
            return cast(row.chunks_mut(tile).rev(), top, format, is_sum_cast);
        }
        Softmax::Tail { tile } => {
            let lse = softmax(row);
            return scale(row, (T::one() + (padding(tile).ln() - lse).exp()).recip());
        }
        Softmax::TailRepeats { tile } => {
            row[keys - 1] += padding(tile).ln_1p();
            false
        }
        Softmax::TileMax { tile } => {
            let maxima = row.chunks(tile).map(max).filter(|&max| max != T::HIDDEN);
            maxima
                .scan(T::HIDDEN, |highest, max| Some(exp(std::mem::replace(highest, highest.max(max)) - max)))
                .any(T::is_infinite)
        }
        Softmax::MaskedTile { tile } => max(&row[..tile.min(keys)]) == T::HIDDEN,
        Softmax::EmptyNan => false,
    };
    softmax(row);
    if is_nan {
        row.fill(T::nan());
    }
}

fn relative_to<T: Real>(offset: T, row: &mut [T]) {
    row.iter_mut().for_each(|score| *score = exp(*score - offset));
    let sum = T::of((sum(row).wide() as f32).into());
    row.iter_mut().for_each(|weight| *weight /= sum);
}

fn unrescaled<T: Real>(row: &mut [T], tile: usize, of_output: bool, of_sum: bool) {
    let (top, mut running, mut total) = (max(row), T::HIDDEN, T::zero());
    for scores in row.chunks_mut(tile) {
        running = running.max(max(scores));
        scores
            .iter_mut()
            .for_each(|score| *score = if *score == T::HIDDEN { T::zero() } else { exp(*score - running) });
        let correction = |is_stale: bool| if is_stale { T::one() } else { exp(running - top) };
        total += sum(scores) * correction(of_sum);
        scale(scores, correction(of_output));
    }
    scale(row, total.recip());
}

fn cast<'a, T: Real>(tiles: impl Iterator<Item = &'a mut [T]>, top: T, format: Fp8Format, is_sum_cast: bool) {
    let (bits, least) = format.widths();
    let (least, shift) = (2f32.powi(least), 2f32.powi(23 - bits));
    // A sum with a far larger power of two keeps only the bits that the format has.
    let round = |weight: f32| {
        let large = f32::from_bits(weight.to_bits() & 0x7f80_0000).max(least) * shift;
        weight + large - large
    };
    let (mut running, mut total, mut done) = (T::HIDDEN, T::zero(), Vec::new());
    for tile in tiles {
        running = running.max(max(tile));
        tile.iter_mut().for_each(|score| *score = if *score == T::HIDDEN { T::zero() } else { exp(*score - running) });
        let (exact, correction) = (sum(tile), exp(running - top));
        tile.iter_mut().for_each(|weight| *weight = T::of(round(weight.wide() as f32).into()));
        total += correction * if is_sum_cast { sum(tile) } else { exact };
        done.push((tile, correction));
    }
    done.into_iter().for_each(|(tile, correction)| scale(tile, correction / total));
}

fn merged<T: Real>(row: &mut [T], size: usize, merge: Merge) {
    let (top, mut total) = (max(row), T::zero());
    for split in row.chunks_mut(size) {
        let (max, lse) = (max(split), softmax(split));
        let share = match merge {
            _ if max == T::HIDDEN => T::zero(),
            Merge::Mean | Merge::Total => T::one(),
            Merge::BySum => exp(lse - max),
            Merge::ByMax => exp(max - top),
            Merge::InBase2 => (lse - top).exp2(),
        };
        scale(split, share);
        total += share;
    }
    if merge != Merge::Total {
        scale(row, total.recip());
    }
}
