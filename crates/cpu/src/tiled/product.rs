//! The one matrix product, held in registers, that makes both scores and weighted sums.

use super::prefetch::{Prefetcher, fetch};
use crate::simd::Simd;

pub(super) const MAX_STRIP: usize = 8;

/// Steps between two prefetches.
const UNROLL: usize = 4;

/// How many keys or channels one product covers for a panel of `vectors`. It divides the lanes.
pub(super) const fn strip<S: Simd>(vectors: usize) -> usize {
    let operands = vectors + 1;
    if S::LANES >= MAX_STRIP && MAX_STRIP * vectors + operands <= S::REGISTERS { MAX_STRIP } else { MAX_STRIP / 2 }
}

/// A matrix whose element `(line, step)` is `data[line * per_line + step * per_step]`.
#[derive(Clone, Copy)]
pub(super) struct Scalars<'a> {
    pub data: &'a [f32],
    pub per_line: usize,
    pub per_step: usize,
}

/// For each of the first [`strip`] lines, the sum over steps of `scalars[line, step] * panel[step]`.
#[inline(always)]
pub(super) fn product<S: Simd, const N: usize>(
    simd: S,
    scalars: Scalars<'_>,
    panel: &[[S::Vector; N]],
    prefetcher: &mut Prefetcher<'_>,
) -> [[S::Vector; N]; MAX_STRIP] {
    let Scalars { data, per_line, per_step } = scalars;
    assert!((strip::<S>(N) - 1) * per_line + panel.len().saturating_sub(1) * per_step < data.len());

    let mut sums = [[simd.zero(); N]; MAX_STRIP];
    let mut column = data.as_ptr();
    let (unrolled, rest) = panel.as_chunks::<UNROLL>();
    let mut wishes = prefetcher.share(unrolled.len()).iter();
    for steps in unrolled {
        if let Some(&entry) = wishes.next() {
            fetch(simd, entry);
        }
        for vectors in steps {
            // SAFETY: the assertion covers every line of every step.
            unsafe { accumulate(simd, &mut sums, column, per_line, *vectors) };
            column = column.wrapping_add(per_step);
        }
    }
    for vectors in rest {
        // SAFETY: as above.
        unsafe { accumulate(simd, &mut sums, column, per_line, *vectors) };
        column = column.wrapping_add(per_step);
    }
    sums
}

/// # Safety
/// `column` must point at [`strip`] numbers that are `per_line` apart.
#[inline(always)]
unsafe fn accumulate<S: Simd, const N: usize>(
    simd: S,
    sums: &mut [[S::Vector; N]; MAX_STRIP],
    column: *const f32,
    per_line: usize,
    vectors: [S::Vector; N],
) {
    for (line, sums) in sums[..strip::<S>(N)].iter_mut().enumerate() {
        // SAFETY: the line is below the strip's height.
        let scalar = simd.splat(unsafe { *column.add(line * per_line) });
        for index in 0..N {
            sums[index] = simd.pin(simd.mul_add(vectors[index], scalar, sums[index]));
        }
    }
}
