//! Laying f32 vectors out as a unit takes them.

use heedful_core::bf16;

use super::Lines;
use crate::simd::{MAX_LANES, Simd};

/// Turns the first `count` lines into pairs of lines, in place, and pads those with zeros to a multiple of the lanes.
#[inline(always)]
pub(crate) fn pair_lines<S: Simd, const N: usize>(simd: S, lines: &mut [[S::Vector; N]], count: usize) {
    for nth in 0..count / 2 {
        let [low, high] = lines.as_chunks().0[nth];
        for index in 0..N {
            lines[nth][index] = simd.pair(low[index], high[index]);
        }
    }
    if count % 2 == 1 {
        for index in 0..N {
            lines[count / 2][index] = simd.pair(lines[count - 1][index], simd.zero());
        }
    }
    lines[count.div_ceil(2)..pair_count::<S>(count)].fill([simd.zero(); N]);
}

/// The pairs that so many lines make, with their padding.
#[inline(always)]
pub(crate) fn pair_count<S: Simd>(lines: usize) -> usize {
    lines.div_ceil(2).next_multiple_of(S::LANES)
}

/// Lines of `pitch` vectors, from their element `first` on.
#[inline(always)]
pub(crate) fn lines<S: Simd>(vectors: &[S::Vector], pitch: usize, first: usize) -> Lines<'_> {
    Lines { data: &bytemuck::cast_slice::<_, bf16>(vectors)[first..], pitch: pitch * 2 * S::LANES }
}

/// Transposes one vector of channels from each of twice as many rows as there are lanes, into one vector of bf16 for
/// each channel, `pitch` vectors apart.
#[inline(always)]
pub(crate) fn transpose_in_pairs<S: Simd>(
    simd: S,
    row: impl Fn(usize) -> S::Vector,
    to: &mut [S::Vector],
    pitch: usize,
) {
    let mut square = [simd.zero(); MAX_LANES];
    for lane in 0..S::LANES {
        square[lane] = simd.pair(row(2 * lane), row(2 * lane + 1));
    }
    simd.transpose(&mut square);
    for lane in 0..S::LANES {
        to[lane * pitch] = square[lane];
    }
}

/// Rounds a row into `to`, and fills the rest of that with zeros.
#[inline(always)]
pub(crate) fn round_line<S: Simd>(simd: S, row: &[S::Vector], to: &mut [S::Vector]) {
    for (index, to) in bytemuck::cast_slice_mut(to).chunks_exact_mut(S::LANES).enumerate() {
        simd.store_bf16(to, row.get(index).copied().unwrap_or(simd.zero()));
    }
}
