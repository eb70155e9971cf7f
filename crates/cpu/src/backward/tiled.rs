//! A tile's five products in f32, for many rows.
//!
//! Keys lie along the lanes and rows are broadcast, so four of them need only the keys transposed, once for each chunk.
//! The fifth, for dq, has channels along the lanes.

use super::operands::{Matrix, Operands, groups};
use crate::prefetch::Prefetcher;
use crate::product::{Scalars, product, strip, with_width};
use crate::simd::{Simd, lanes};

/// `S = Q·Kᵀ` and `dP = dO·Vᵀ`.
pub(super) fn score<S: Simd>(operands: &mut Operands<'_, '_, '_, S>, [s, dp]: [&mut [S::Vector]; 2]) {
    let (first, Operands { params, block, rows, panel, prefetcher, .. }) = (operands.first(), operands);
    let (problem, width) = (params.problem(), panel.width);
    let products = [
        (&block.q, &panel.k[..problem.head_dim() * width], s),
        (&block.dout, &panel.v[..problem.v_head_dim() * width], dp),
    ];
    for (Matrix { vectors, pitch }, right, to) in products {
        let to = Destination { vectors: to, lines: rows.len(), pitch: width, adds: false };
        multiply::<S, false>(params.simd, &vectors[first * pitch..], *pitch, right, width, to, prefetcher);
    }
}

/// `dV += Pᵀ·dO`, `dK += dSᵀ·Q` and `dQ += dS·K`.
pub(super) fn accumulate<S: Simd>(operands: &mut Operands<'_, '_, '_, S>, [p, ds]: [&[S::Vector]; 2]) {
    let (first, Operands { params, block, rows, panel, prefetcher, .. }) = (operands.first(), operands);
    let (simd, problem, width, count) = (params.simd, params.problem(), panel.width, rows.len() * panel.width);
    let products = [
        (&block.dout, &p[..count], &mut *panel.dv, problem.v_head_dim()),
        (&block.q, &ds[..count], &mut *panel.dk, problem.head_dim()),
    ];
    for (Matrix { vectors, pitch }, right, to, lines) in products {
        let to = Destination { vectors: to, lines, pitch: width, adds: true };
        multiply::<S, true>(simd, &vectors[first * pitch..], *pitch, right, width, to, prefetcher);
    }
    for group in groups::<S>(problem.head_dim()) {
        let k = &panel.k_rows[group.start * panel.keys.len()..group.end * panel.keys.len()];
        let Matrix { vectors, pitch } = &mut block.dq;
        let vectors = &mut vectors[first * *pitch + group.start..];
        let to = Destination { vectors, lines: rows.len(), pitch: *pitch, adds: true };
        multiply::<S, false>(simd, ds, width, k, group.len(), to, prefetcher);
    }
}

/// Where a product goes: `lines` lines that lie `pitch` vectors apart.
struct Destination<'a, V> {
    vectors: &'a mut [V],
    lines: usize,
    pitch: usize,
    /// Whether it is added to what they hold.
    adds: bool,
}

/// Multiplies `left`, whose rows lie `pitch` vectors apart, or else its transpose, with the `[step][width]` of `right`.
fn multiply<S: Simd, const TRANSPOSED: bool>(
    simd: S,
    left: &[S::Vector],
    pitch: usize,
    right: &[S::Vector],
    width: usize,
    to: Destination<'_, S::Vector>,
    prefetcher: &mut Prefetcher<'_>,
) {
    let (left, pitch) = (lanes(left), pitch * S::LANES);
    with_width!(S, width, N => simd.enter(
        #[inline(always)]
        || multiply_at_width::<S, TRANSPOSED, N>(simd, left, pitch, right.as_chunks().0, to, prefetcher),
    ));
}

#[inline(always)]
fn multiply_at_width<S: Simd, const TRANSPOSED: bool, const N: usize>(
    simd: S,
    left: &[f32],
    pitch: usize,
    right: &[[S::Vector; N]],
    to: Destination<'_, S::Vector>,
    prefetcher: &mut Prefetcher<'_>,
) {
    let (per_line, per_step) = if TRANSPOSED { (1, pitch) } else { (pitch, 1) };
    for first in (0..to.lines).step_by(strip::<S>(N)) {
        let products =
            product(simd, Scalars { data: &left[first * per_line..], per_line, per_step }, right, prefetcher);
        for line in 0..strip::<S>(N) {
            if first + line < to.lines {
                let sums = &mut to.vectors[(first + line) * to.pitch..][..N];
                for index in 0..N {
                    sums[index] =
                        if to.adds { simd.add(sums[index], products[line][index]) } else { products[line][index] };
                }
            }
        }
    }
}
