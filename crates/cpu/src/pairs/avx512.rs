//! `vdpbf16ps`: a vector of pairs times one pair.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::Product;

/// The lines whose sums are in registers at once.
const STRIP: usize = 8;

/// # Safety
/// The processor must have AVX-512 BF16, and the operands must be as `Claim::multiply` asserts.
#[target_feature(enable = "avx512f,avx512bf16")]
pub(super) unsafe fn multiply<const N: usize>(Product { left, right, sums, adds }: Product<'_>) {
    let right = bytemuck::cast_slice::<_, __m512>(right).as_chunks::<N>().0;
    let sums = bytemuck::cast_slice_mut::<_, __m512>(sums).as_chunks_mut::<N>().0;
    for (nth, strip) in sums.as_chunks_mut::<STRIP>().0.iter_mut().enumerate() {
        let first = left.data[nth * STRIP * left.pitch..].as_ptr();
        let mut held = if adds { *strip } else { [[_mm512_setzero_ps(); N]; STRIP] };
        for (step, pairs) in right.iter().enumerate() {
            for (line, sums) in held.iter_mut().enumerate() {
                // SAFETY: the pair is inside `left`, and any bits are a vector of bf16.
                unsafe {
                    let pair = first.add(line * left.pitch + 2 * step).cast::<i32>().read_unaligned();
                    let pair = transmute::<__m512i, __m512bh>(_mm512_set1_epi32(pair));
                    for index in 0..N {
                        sums[index] = _mm512_dpbf16_ps(sums[index], transmute::<__m512, __m512bh>(pairs[index]), pair);
                    }
                }
            }
        }
        *strip = held;
    }
}
