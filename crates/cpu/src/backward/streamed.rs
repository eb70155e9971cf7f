//! A tile's five products for a few rows, where transposing the keys would take longer than multiplying them.
//!
//! Keys and values are read in place by the forward pass's [streamed kernel](crate::streamed), so both passes have the
//! same scores. All rows are one block, so a key's gradients are whole as soon as they are computed.

use std::ops::Range;

use super::operands::{Matrix, Operands};
use super::worker::add;
use crate::plan::Parts;
use crate::rows::{AnyTarget, Cache, with_typed};
use crate::simd::{Simd, keep_lanes, lanes, lanes_mut};
use crate::streamed::{MultiplyPv, MultiplyQk, Rows, Sweep};

/// The most keys in a panel, which are as many as the score options take at once.
pub(super) const STREAMED_KEYS: usize = 1024;

/// The sums over so many keys are taken apart, so that rounding errors do not pile up.
pub(super) const SUMMED_KEYS: usize = 256;

/// The most keys whose gradients are in the registers together.
const STRIP: usize = 8;

/// `S = Q·Kᵀ` and `dP = dO·Vᵀ`.
pub(super) fn score<S: Simd>(operands: &mut Operands<'_, '_, '_, S>, [s, dp]: [&mut [S::Vector]; 2]) {
    let (first, Operands { params, head, block, rows, panel, staging, .. }) = (operands.first(), operands);
    let sweep = Sweep { attention: params.attention, head, rows: Rows::of(head, rows.len()), keys: &panel.keys };
    // K comes last, to be in L2 for dQ.
    let products =
        [(&*block.dout.vectors, block.dout.pitch, params.v, dp), (&*block.scaled_q, block.q.pitch, params.k, s)];
    for (left, pitch, right, to) in products {
        // The lanes past the last key take part in what follows.
        (1..=rows.len()).for_each(|row| to[row * panel.width - 1] = params.simd.zero());
        let scores = (lanes_mut(to), panel.width * S::LANES);
        sweep.run(params.simd, Cache::Rows(right), staging, MultiplyQk { q: (&left[first * pitch..], pitch), scores });
    }
}

/// `dQ += dS·K`.
pub(super) fn accumulate_dq<S: Simd>(operands: &mut Operands<'_, '_, '_, S>, ds: &mut [S::Vector]) {
    let (first, Operands { params, head, block, rows, panel, staging, .. }) = (operands.first(), operands);
    let (simd, pitch, parts) = (params.simd, block.dq.pitch, Parts::of(panel.keys.clone(), SUMMED_KEYS));
    // A weight past the last key may be infinite, and would meet a zero.
    simd.enter(
        #[inline(always)]
        || {
            for row in 0..rows.len() {
                keep_lanes(simd, &mut ds[row * panel.width..][..panel.width], 0..panel.keys.len(), 0.0);
            }
        },
    );
    let (total, share) = block.dq.vectors.split_at_mut(block.rows.len() * pitch);
    let share = &mut share[..rows.len() * pitch];
    for part in 0..parts.count() {
        bytemuck::fill_zeroes(share);
        let sweep =
            Sweep { attention: params.attention, head, rows: Rows::of(head, rows.len()), keys: &parts.get(part) };
        let p = (&lanes(ds)[part * SUMMED_KEYS..], panel.width * S::LANES);
        sweep.run(simd, Cache::Rows(params.k), staging, MultiplyPv { o: (share, pitch), p });
        add(simd, &mut total[first * pitch..], share);
    }
}

/// Writes `dK = dSᵀ·Q` and `dV = Pᵀ·dO`.
///
/// # Safety
/// No other thread may be writing these keys of this head.
pub(super) unsafe fn write_keys<S: Simd>(operands: &Operands<'_, '_, '_, S>, [p, ds]: [&[S::Vector]; 2]) {
    let Operands { params, head, block, panel, .. } = operands;
    let (simd, first_slot) = (params.simd, head.slots_of(&panel.keys).start);
    for ((target, factor), (weights, right)) in params.key_targets().into_iter().zip([(ds, &block.q), (p, &block.dout)])
    {
        with_typed!(target, AnyTarget(target) => simd.enter(
            #[inline(always)]
            || for index in 0..head.joined {
                let rows = target.patch([head.sequence.kv_batch, first_slot, head.kv_head + index], panel.keys.len());
                key_gradients(
                    operands,
                    index,
                    (weights, right, rows.width().div_ceil(S::LANES)),
                    #[inline(always)]
                    // SAFETY: the caller's promise, and the outputs were checked to overlap nothing.
                    |keys, vector, sums| unsafe { rows.narrow_column(simd, keys, vector, sums, factor) },
                );
            },
        ));
    }
}

/// Likewise into a row for each key of the panel, which holds its dk and then its dv.
pub(super) fn unload_keys<S: Simd>(
    operands: &Operands<'_, '_, '_, S>,
    [p, ds]: [&[S::Vector]; 2],
    to: &mut [S::Vector],
) {
    let (Operands { params, block, .. }, [k_vectors, v_vectors]) = (operands, operands.params.gradient_vectors());
    for (first, side) in [(0, (ds, &block.q, k_vectors)), (k_vectors, (p, &block.dout, v_vectors))] {
        params.simd.enter(
            #[inline(always)]
            || {
                key_gradients(
                    operands,
                    0,
                    side,
                    #[inline(always)]
                    |keys, vector, sums| {
                        for (key, sum) in keys.zip(sums) {
                            to[key * (k_vectors + v_vectors) + first + vector] = sum;
                        }
                    },
                );
            },
        );
    }
}

/// `weightsᵀ·right` for one of the joined heads. Hands `take` a strip of keys and one of their `vectors` at a time.
#[inline(always)]
fn key_gradients<S: Simd>(
    operands: &Operands<'_, '_, '_, S>,
    head: usize,
    (weights, right, vectors): (&[S::Vector], &Matrix<'_, S::Vector>, usize),
    mut take: impl FnMut(Range<usize>, usize, [S::Vector; STRIP]),
) {
    let (simd, rows, keys) = (operands.params.simd, operands.rows.len(), operands.panel.keys.len());
    let (strip, line, pitch) = (STRIP.min(S::LANES), keys.next_multiple_of(S::LANES), right.pitch);
    let (weights, right) = (&lanes(weights)[..rows * line], &right.vectors[operands.first() * pitch..][..rows * pitch]);
    let own = Rows::of(operands.head, rows);
    assert!(vectors <= pitch && head < own.heads);
    for first in (0..keys).step_by(strip) {
        for vector in 0..vectors {
            let mut sums = [simd.zero(); STRIP];
            for row in (0..own.count).map(|nth| own.first(head) + nth * own.step) {
                // SAFETY: both were cut to whole rows, and a strip divides the lanes.
                let (weights, channels) = unsafe {
                    (
                        weights.get_unchecked(row * line + first..).get_unchecked(..strip),
                        *right.get_unchecked(row * pitch + vector),
                    )
                };
                for key in 0..strip {
                    sums[key] = simd.mul_add(simd.splat(weights[key]), channels, sums[key]);
                }
            }
            take(first..keys.min(first + strip), vector, sums);
        }
    }
}
