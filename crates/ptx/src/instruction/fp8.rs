//! The 8-bit float formats, and conversions to and from them.

use std::fmt;

use super::{Half, List, Operand, Val};
use crate::Target;
use crate::kernel::emit;

/// The 8-bit float formats. They live in fours, in a `u32` whose low byte comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fp8 {
    /// Up to 448. It has no infinity, and its NaN has all bits but the sign set.
    E4M3,
    /// The upper half of an f16.
    E5M2,
}

impl Fp8 {
    /// Rounds four floats to nearest, into one word. It saturates, infinities too, and keeps a NaN.
    #[track_caller]
    pub fn pack(self, values: [Val<'_, f32>; 4]) -> Val<'_, u32> {
        let k = values[0].kernel();
        if !converts(k.target()) {
            let [a, b, c, d] = values.map(|value| self.round(value));
            return a.permute(b, 0x40).permute(c.permute(d, 0x40), 0x5410);
        }
        // The instruction takes the high byte first.
        let halves: [Val<'_, u16>; 2] =
            [0, 2].map(|at| values[at + 1].binary(format_args!("cvt.rn.satfinite.{self}x2.f32"), values[at]));
        k.compute("mov.b32", List(&halves))
    }

    /// The two pairs of `half` that a word stands for, exactly.
    #[track_caller]
    pub fn widen(self, half: Half, word: Val<'_, u32>) -> [Val<'_, u32>; 2] {
        self.widen_bytes(half, word, [[0, 1], [2, 3]])
    }

    /// Likewise, with the even bytes in the first pair and the odd ones in the second.
    #[track_caller]
    pub fn widen_alternately(self, half: Half, word: Val<'_, u32>) -> [Val<'_, u32>; 2] {
        self.widen_bytes(half, word, [[0, 2], [1, 3]])
    }

    #[track_caller]
    fn widen_bytes(self, half: Half, word: Val<'_, u32>, pairs: [[u16; 2]; 2]) -> [Val<'_, u32>; 2] {
        let (k, [[a, b], [c, d]]) = (word.kernel(), pairs);
        match (self, half) {
            (Self::E4M3, _) if !converts(k.target()) => {
                pairs.map(|[low, high]| widen_e4m3(half, word.permute(0, 0x8080 | (0x1100 * high + 0x11 * low))))
            }
            // No instruction goes straight to bf16. The way through f32 keeps NaN, infinities and subnormals.
            (_, Half::BF16) => {
                let singles = self.widen(Half::F16, word).map(|pair| Half::F16.unpack(pair).map(|it| it.cast::<u32>()));
                pairs
                    .map(|pair| pair.map(|at| singles.as_flattened()[usize::from(at)]))
                    .map(|[low, high]| low.permute(high, 0x7632))
            }
            (Self::E5M2, Half::F16) => pairs.map(|[low, high]| word.permute(0, high << 12 | low << 4 | 0x404)),
            (Self::E4M3, Half::F16) => {
                let halves = [k.register::<u16>(), k.register()];
                let word = if b == 1 { word } else { word.permute(0, d << 12 | c << 8 | b << 4 | a) };
                emit!(k, "mov.b32 {}, {word}", List(&halves));
                halves.map(|pair| k.compute("cvt.rn.f16x2.e4m3x2", pair))
            }
        }
    }

    /// What [`pack`](Self::pack) does to one float, in the low byte.
    #[track_caller]
    fn round(self, value: Val<'_, f32>) -> Val<'_, u32> {
        let (mantissa_bits, bias, largest) = match self {
            Self::E4M3 => (3, 7, 448.0),
            Self::E5M2 => (2, 15, 57344.0),
        };
        let (dropped, least_exponent) = (23 - mantissa_bits, (128u32 - bias) << 23);
        let magnitude = value.abs().min(largest);
        let exponent = (magnitude.cast::<u32>() & 0x7f80_0000).max(least_exponent);
        // Adding a float whose last place is the result's rounds it, and leaves its significand in the low bits.
        let significand = (magnitude + (exponent + ((dropped as u32) << 23)).cast::<f32>()).cast::<u32>();
        let code = significand + ((exponent - least_exponent) >> dropped);
        value.is_nan().select(0x7f, code | (value.cast::<u32>() >> 24 & 0x80))
    }
}

impl Half {
    /// The products of two pairs, rounded to nearest, on any chip.
    #[track_caller]
    pub fn scale<'k>(self, pair: Val<'k, u32>, factors: Val<'k, u32>) -> Val<'k, u32> {
        let (k, negative_zeros) = (pair.kernel(), pair.kernel().value(0x8000_8000u32));
        k.compute(format_args!("fma.rn.{self}x2"), format_args!("{pair}, {factors}, {negative_zeros}"))
    }
}

/// Whether the chips have instructions that convert FP8.
fn converts(target: Target) -> bool {
    target != Target::Sm80
}

/// From two bytes whose signs are extended to 16 bits.
#[track_caller]
fn widen_e4m3(half: Half, bytes: Val<'_, u32>) -> Val<'_, u32> {
    // The second factor makes the NaN overflow, but not 448.
    let (unbias, overflow) = match half {
        Half::F16 => (0x5c00, 0x5870),
        Half::BF16 => (0x7b80, 0x7b0e),
    };
    let negative_zero = bytes.kernel().value(both(0x8000));
    let value = multiply_add(half, shift_e4m3(half, bytes), unbias, negative_zero);
    multiply_add(half, multiply_add(half, value, overflow, negative_zero), 0, value)
}

/// The pair of `half` with the bits of two e4m3 `bytes`, whose signs are extended to 16 bits. It is too small by 2⁸ in f16
/// and by 2¹²⁰ in bf16, and a NaN stands for 480.
#[track_caller]
pub fn shift_e4m3(half: Half, bytes: Val<'_, u32>) -> Val<'_, u32> {
    let shift = match half {
        Half::F16 => 7,
        Half::BF16 => 4,
    };
    bytes << shift & both(0x8000 | 0x7f << shift)
}

/// Whether any byte of `words` is e4m3's NaN: the only one whose sign is changed by adding 1.
#[track_caller]
pub fn has_e4m3_nan<'k>(words: &[Val<'k, u32>]) -> Val<'k, bool> {
    let changed = words.iter().map(|&word| (word + 0x0101_0101) ^ word).reduce(|a, b| a | b);
    (changed.expect("there is a word") & 0x8080_8080).ne(0)
}

/// Of pairs, with the same `factor` for both.
#[track_caller]
fn multiply_add<'k>(half: Half, pair: Val<'k, u32>, factor: u32, addend: Val<'k, u32>) -> Val<'k, u32> {
    let k = pair.kernel();
    k.compute(format_args!("fma.rn.{half}x2"), format_args!("{pair}, {}, {addend}", k.value(both(factor))))
}

fn both(bits: u32) -> u32 {
    bits * 0x1_0001
}

impl Val<'_, u32> {
    /// Four of the bytes 0 to 3 of this and 4 to 7 of `other`, which the hexadecimal digits of `bytes` name from the
    /// right. Adding 8 to a digit fills its byte with that one's sign.
    #[track_caller]
    pub fn permute(self, other: impl Operand<u32>, bytes: u16) -> Self {
        self.kernel().compute("prmt.b32", format_args!("{self}, {}, {bytes:#x}", other.text()))
    }

    /// Like [`permute`](Self::permute), where each lane names its own `bytes`.
    #[track_caller]
    pub fn permute_by(self, other: Self, bytes: Self) -> Self {
        self.kernel().compute("prmt.b32", format_args!("{self}, {other}, {bytes}"))
    }
}

impl fmt::Display for Fp8 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::E4M3 => "e4m3",
            Self::E5M2 => "e5m2",
        })
    }
}
