//! Eight lanes in each of 16 registers.

use std::arch::asm;
use std::arch::x86_64::*;

use heedful_core::{F8E4M3, F8E5M2, bf16, f16};

use super::fp8::{E4M3_STEP, F16_EXPONENT_TOP};
use super::{MAX_LANES, Simd, intrinsics, read, write};
use crate::Isa;

// SAFETY: both are 32 bytes, for which any bits are valid.
const LANE_NUMBERS: __m256i = unsafe { std::mem::transmute([0i32, 1, 2, 3, 4, 5, 6, 7]) };

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        Isa::Avx2.is_available().then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type Vector = __m256;

    const REGISTERS: usize = 16;
    const PANEL_VECTORS: usize = 3;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { with_avx2(body) }
    }

    #[inline(always)]
    fn pin(self, vector: __m256) -> __m256 {
        #[inline]
        #[target_feature(enable = "avx")]
        fn in_register(mut vector: __m256) -> __m256 {
            // SAFETY: there is no instruction.
            unsafe { asm!("/* {} */", inout(ymm_reg) vector, options(nostack, preserves_flags)) };
            vector
        }
        // SAFETY: `self` proves that the processor has AVX.
        unsafe { in_register(vector) }
    }

    /// Masks go by whole lanes, so the bytes of a last one are put together by hand.
    #[inline(always)]
    fn read_first(self, from: &[u8]) -> __m256 {
        let (words, rest) = from.as_chunks::<4>();
        // SAFETY: `self` proves that the processor has these instructions, and the mask keeps the load to the slice.
        unsafe {
            let count = _mm256_set1_epi32(words.len() as i32);
            let whole = _mm256_maskload_ps(from.as_ptr().cast(), _mm256_cmpgt_epi32(count, LANE_NUMBERS));
            if rest.is_empty() {
                return whole;
            }
            let last = _mm256_set1_epi32(rest.iter().rfold(0, |word, &byte| word << 8 | i32::from(byte)));
            _mm256_or_ps(whole, _mm256_castsi256_ps(_mm256_and_si256(last, _mm256_cmpeq_epi32(count, LANE_NUMBERS))))
        }
    }

    #[inline(always)]
    fn write_first(self, to: &mut [u8], vector: __m256) {
        let (words, rest) = to.as_chunks_mut::<4>();
        // SAFETY: likewise.
        let last = unsafe {
            let count = _mm256_set1_epi32(words.len() as i32);
            _mm256_maskstore_ps(words.as_mut_ptr().cast(), _mm256_cmpgt_epi32(count, LANE_NUMBERS), vector);
            _mm256_cvtss_f32(_mm256_permutevar8x32_ps(vector, count))
        };
        rest.iter_mut().zip(last.to_le_bytes()).for_each(|(to, byte)| *to = byte);
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }

        fn if_less(a: __m256, b: __m256, then: __m256, otherwise: __m256) -> __m256 {
            _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b))
        }

        fn shift_into_exponent(a: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)))
        }

        fn sum_each(vectors: [__m256; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let halves = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        }

        fn transpose(square: &mut [__m256; MAX_LANES]) {
            // Interleaving stays within 128-bit halves: two rounds transpose the quarters, and then two change places.
            for _ in 0..2 {
                let before = *square;
                for (to, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
                    square[to] = _mm256_unpacklo_ps(before[from], before[from + 2]);
                    square[to + 1] = _mm256_unpackhi_ps(before[from], before[from + 2]);
                }
            }
            for row in 0..4 {
                let (upper, lower) = (square[row], square[row + 4]);
                square[row] = _mm256_permute2f128_ps::<0x20>(upper, lower);
                square[row + 4] = _mm256_permute2f128_ps::<0x31>(upper, lower);
            }
        }

        fn load_f16(from: &[f16]) -> __m256 { _mm256_cvtph_ps(read(from)) }

        fn load_bf16(from: &[bf16]) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(read(from))))
        }

        fn store_f16(to: &mut [f16], vector: __m256) {
            write(to, _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector));
        }

        fn store_bf16(to: &mut [bf16], vector: __m256) {
            let bits = _mm256_castps_si256(vector);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
            let nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(vector, vector));
            let upper = _mm256_srli_epi32::<16>(_mm256_or_si256(rounded, nan));
            write(to, _mm_packus_epi32(_mm256_castsi256_si128(upper), _mm256_extracti128_si256::<1>(upper)));
        }

        fn load_e4m3(from: &[F8E4M3]) -> __m256 {
            let bits = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read(from))));
            let flip = _mm_and_si128(_mm_add_epi16(bits, _mm_set1_epi16(E4M3_STEP)), _mm_set1_epi16(F16_EXPONENT_TOP));
            _mm256_cvtph_ps(_mm_xor_si128(bits, flip))
        }

        fn load_e5m2(from: &[F8E5M2]) -> __m256 {
            _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_cvtsi64_si128(read(from))))
        }

        fn e4m3_to_f16(from: &[F8E4M3], to: &mut [f16]) {
            let bits = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(read(from)));
            let next = _mm256_add_epi16(bits, _mm256_set1_epi16(E4M3_STEP));
            write(to, _mm256_xor_si256(bits, _mm256_and_si256(next, _mm256_set1_epi16(F16_EXPONENT_TOP))));
        }

        fn load_bytes(from: &[u8]) -> __m256 { _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read(from)))) }

        fn prefetch(address: usize) { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address)) }
    }
}
