//! Sixteen lanes in each of 32 registers.

use std::arch::x86_64::*;

use heedful_core::{F8E4M3, F8E5M2, bf16, f16};

use super::fp8::{E4M3_STEP, F16_EXPONENT_TOP};
use super::{MAX_LANES, Simd, intrinsics, read, transpose_by_interleaving, write};
use crate::Isa;

#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        Isa::Avx512.is_available().then_some(Self(()))
    }
}

#[inline(always)]
fn first_bits(count: usize) -> __mmask64 {
    (1 << (count % 64)) - 1
}

impl Simd for Avx512 {
    type Vector = __m512;

    const REGISTERS: usize = 32;
    const PANEL_VECTORS: usize = 3;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512vl,avx512dq,avx512bw")]
        fn with_avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { with_avx512(body) }
    }

    #[inline(always)]
    fn read_first(self, from: &[u8]) -> __m512 {
        // SAFETY: `self` proves that the processor has the instruction, and the mask keeps it to the slice.
        unsafe { _mm512_castsi512_ps(_mm512_maskz_loadu_epi8(first_bits(from.len()), from.as_ptr().cast())) }
    }

    #[inline(always)]
    fn write_first(self, to: &mut [u8], vector: __m512) {
        // SAFETY: likewise.
        unsafe { _mm512_mask_storeu_epi8(to.as_mut_ptr().cast(), first_bits(to.len()), _mm512_castps_si512(vector)) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }

        fn if_less(a: __m512, b: __m512, then: __m512, otherwise: __m512) -> __m512 {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then)
        }

        fn shift_into_exponent(a: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)))
        }

        fn sum_each(vectors: [__m512; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            let quarters = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let halves = _mm256_add_ps(_mm512_castps512_ps256(quarters), _mm512_extractf32x8_ps::<1>(quarters));
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        }

        fn transpose(square: &mut [__m512; MAX_LANES]) {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            transpose_by_interleaving(
                square,
                #[inline(always)]
                |a, b| [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)],
            );
        }

        fn load_f16(from: &[f16]) -> __m512 { _mm512_cvtph_ps(read(from)) }

        fn load_bf16(from: &[bf16]) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(read(from))))
        }

        fn store_f16(to: &mut [f16], vector: __m512) {
            write(to, _mm512_cvtps_ph::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(vector));
        }

        fn store_bf16(to: &mut [bf16], vector: __m512) {
            let bits = _mm512_castps_si512(vector);
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let rounded = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
            let nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(vector, vector);
            let upper = _mm512_srli_epi32::<16>(_mm512_mask_blend_epi32(nan, rounded, _mm512_set1_epi32(-1)));
            write(to, _mm512_cvtepi32_epi16(upper));
        }

        fn pair(low: __m512, high: __m512) -> __m512 {
            let low = _mm512_add_epi32(_mm512_castps_si512(low), _mm512_set1_epi32(0x8000));
            let high = _mm512_add_epi32(_mm512_castps_si512(high), _mm512_set1_epi32(0x8000));
            _mm512_castsi512_ps(_mm512_mask_blend_epi16(0x5555_5555, high, _mm512_srli_epi32::<16>(low)))
        }

        fn load_e4m3(from: &[F8E4M3]) -> __m512 {
            let bits = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(read(from)));
            let next = _mm256_add_epi16(bits, _mm256_set1_epi16(E4M3_STEP));
            _mm512_cvtph_ps(_mm256_xor_si256(bits, _mm256_and_si256(next, _mm256_set1_epi16(F16_EXPONENT_TOP))))
        }

        fn load_e5m2(from: &[F8E5M2]) -> __m512 {
            _mm512_cvtph_ps(_mm256_slli_epi16::<8>(_mm256_cvtepu8_epi16(read(from))))
        }

        fn e4m3_to_f16(from: &[F8E4M3], to: &mut [f16]) {
            let bits = _mm512_slli_epi16::<7>(_mm512_cvtepi8_epi16(read(from)));
            let next = _mm512_add_epi16(bits, _mm512_set1_epi16(E4M3_STEP));
            write(to, _mm512_xor_si512(bits, _mm512_and_si512(next, _mm512_set1_epi16(F16_EXPONENT_TOP))));
        }

        fn load_bytes(from: &[u8]) -> __m512 { _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(read(from))) }

        fn prefetch(address: usize) { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address)) }
    }
}
