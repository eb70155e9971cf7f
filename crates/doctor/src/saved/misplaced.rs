//! Weights and results that a kernel has computed rightly, and takes from the wrong places.

use itertools::Itertools;
use ndarray::Array2;

use super::fault::{Fault, Operand, Unpacked};
use super::real::{Real, by_rows, max, row, rows_mut, scale};
use super::swizzle::PERIOD;

/// The element of the weights, or of an output of `channels`, that a fault puts in this one's place.
fn source(fault: Fault, at: (usize, usize), channels: usize) -> (usize, usize) {
    match fault {
        Fault::Fragment { map, .. } => map.source(at.0, at.1),
        Fault::Swizzled([Operand::Weights], how) => how.source(at, PERIOD),
        Fault::Swizzled([Operand::Out], how) => how.source(at, channels),
        _ => at,
    }
}

/// `query`, and those from which the faults move anything to it, in order.
pub(super) fn partners(query: usize, faults: &[Fault], channels: usize) -> Vec<usize> {
    faults.iter().chain(faults).fold(vec![query], |queries, &fault| {
        let columns = if matches!(fault, Fault::Swizzled([Operand::Out], _)) { channels } else { PERIOD };
        let sources = queries.iter().cartesian_product(0..columns).map(|(&i, j)| source(fault, (i, j), channels).0);
        sources.dedup().chain(queries.iter().copied()).sorted().dedup().collect()
    })
}

/// `queries` are those of its rows, in order.
pub(super) fn weights<T: Real>(weights: Array2<T>, queries: &[usize], fault: Fault) -> Array2<T> {
    match fault {
        Fault::Fragment { tile: Some(tile), .. } => {
            // A weight that has moved to another row keeps its own row's running maximum, and takes that row's sum.
            let raise = |top: &mut T, tile: &[T]| {
                *top = top.max(max(tile));
                Some(*top)
            };
            let tops = |index| row(&weights, index).chunks(tile).scan(T::min_positive_value(), raise).collect_vec();
            let tops = (0..weights.nrows()).map(tops).collect_vec();
            let mut scaled = weights.clone();
            by_tiles(&mut scaled, tile, |index, part| tops[index][part].recip());
            let mut moved = moved(&scaled, queries, PERIOD, fault);
            by_tiles(&mut moved, tile, |index, part| tops[index][part]);
            moved
        }
        Fault::Fragment { tile: None, .. } | Fault::Swizzled([Operand::Weights], _) => {
            moved(&weights, queries, PERIOD, fault)
        }
        Fault::Unpacked(how) => by_rows(weights.dim(), |index, read| {
            for (pair, &weight) in read.chunks_mut(2).zip(row(&weights, index)) {
                let half = |bits: u32| T::of(f32::from_bits(bits).into());
                let (bits, zero) = ((weight.wide() as f32).to_bits(), weight * T::zero());
                let halves = match how {
                    Unpacked::F32 => [half(bits << 16), half(bits & 0xffff_0000)],
                    Unpacked::InHighHalf => [zero, weight],
                    Unpacked::InLowHalf => [weight, zero],
                };
                pair.iter_mut().zip(halves).for_each(|(read, half)| *read = half);
            }
        }),
        _ => weights,
    }
}

/// Likewise, for all channels of the output.
pub(super) fn output<T: Real>(output: Array2<T>, queries: &[usize], fault: Fault) -> Array2<T> {
    match fault {
        Fault::Swizzled([Operand::Out], _) => moved(&output, queries, output.ncols().max(1), fault),
        _ => output,
    }
}

fn by_tiles<T: Real>(matrix: &mut Array2<T>, tile: usize, factor: impl Fn(usize, usize) -> T) {
    for (index, row) in rows_mut(matrix).enumerate() {
        row.chunks_mut(tile).enumerate().for_each(|(part, values)| scale(values, factor(index, part)));
    }
}

/// The map repeats after `period` columns. What it takes from beyond the matrix is zero.
fn moved<T: Real>(matrix: &Array2<T>, queries: &[usize], period: usize, fault: Fault) -> Array2<T> {
    by_rows(matrix.dim(), |index, read| {
        let sources = (0..period.min(read.len())).map(|column| {
            let (query, column) = source(fault, (queries[index], column), period);
            (queries.binary_search(&query).map_or(&[][..], |from| row(matrix, from)), column)
        });
        let sources = sources.collect_vec();
        for (tile, first) in read.chunks_mut(period).zip((0..).step_by(period)) {
            for (value, (from, column)) in tile.iter_mut().zip(&sources) {
                *value = from.get(first + column).copied().unwrap_or(T::zero());
            }
        }
    })
}
