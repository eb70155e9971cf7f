//! Element types.

use std::fmt;
use std::str::FromStr;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::{Error, Float, Fp8};

/// The element type of a tensor. Sums are always kept in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16: the upper half of an f32.
    BF16,
    /// For lengths and page numbers.
    I32,
    /// For masks: a byte, of which any but 0 is true.
    Bool,
    /// FP8 with 3 bits of mantissa, up to 448. It has no infinity, and is PyTorch's `float8_e4m3fn`.
    E4M3,
    /// FP8 with 2 bits of mantissa, up to 57,344: the upper half of an f16.
    E5M2,
}

impl DType {
    /// Bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::E4M3 | Self::E5M2 => 1,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
        }
    }

    /// The largest relative error of rounding a normal number to nearest.
    #[doc(hidden)]
    pub fn roundoff(self) -> f64 {
        let epsilon = match self {
            Self::F32 => f64::from(f32::EPSILON),
            Self::F16 => f16::EPSILON.to_f64(),
            Self::BF16 => bf16::EPSILON.to_f64(),
            Self::E4M3 => 0.125,
            Self::E5M2 => 0.25,
            Self::I32 | Self::Bool => 0.0,
        };
        epsilon / 2.0
    }

    /// The nearest number of this type. FP8 saturates.
    #[doc(hidden)]
    pub fn round(self, value: f64) -> f64 {
        match self {
            Self::F32 => f32::from_f64(value).into(),
            Self::F16 => <f16 as Element>::from_f64(value).into(),
            Self::BF16 => <bf16 as Element>::from_f64(value).into(),
            Self::E4M3 => F8E4M3::from_f64(value).to_f64(),
            Self::E5M2 => F8E5M2::from_f64(value).to_f64(),
            Self::I32 => (value as i32).into(),
            Self::Bool => (value != 0.0).into(),
        }
    }

    /// The largest absolute error of rounding a tiny number. Kernels flush f32 subnormals, and so those of bf16.
    #[doc(hidden)]
    pub fn underflow(self) -> f64 {
        match self {
            Self::F16 => f16::MIN_POSITIVE_SUBNORMAL.to_f64() / 2.0,
            Self::F32 | Self::BF16 => f64::from(f32::MIN_POSITIVE),
            Self::E4M3 => 2f64.powi(-10),
            Self::E5M2 => 2f64.powi(-17),
            Self::I32 | Self::Bool => 0.0,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::E4M3 => "e4m3",
            Self::E5M2 => "e5m2",
            Self::I32 => "i32",
            Self::Bool => "bool",
        })
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let mut dtypes = Float::ALL.map(Float::dtype).into_iter().chain(Fp8::ALL.map(Fp8::dtype));
        let unknown =
            || Error::UnknownName { what: "dtype", given: name.into(), known: "f32, f16, bf16, e4m3 or e5m2" };
        dtypes.find(|dtype| dtype.to_string() == name).ok_or_else(unknown)
    }
}

/// A Rust type that tensors can hold: an [`Element`], [`i32`] or [`bool`].
pub trait Scalar: Copy + Send + Sync + sealed::Sealed {
    /// This type, as a value.
    const DTYPE: DType;
}

/// A type that q, k and v may have: [`f32`], [`f16`](struct@f16), [`bf16`], [`F8E4M3`] or [`F8E5M2`]. Rounding to the
/// last two saturates, so that an infinity becomes the largest finite number.
pub trait Element: Scalar + bytemuck::Pod {
    /// Widens, exactly.
    fn to_f32(self) -> f32;

    /// Rounds to nearest, ties to even.
    fn from_f32(value: f32) -> Self;

    /// Rounds to nearest, ties to even, once.
    fn from_f64(value: f64) -> Self;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! scalars {
    ($($type:ty: $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}

        impl Scalar for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

scalars!(f32: F32, f16: F16, bf16: BF16, F8E4M3: E4M3, F8E5M2: E5M2, i32: I32, bool: Bool);

impl Element for f32 {
    #[inline(always)]
    fn to_f32(self) -> f32 {
        self
    }

    #[inline(always)]
    fn from_f32(value: f32) -> Self {
        value
    }

    fn from_f64(value: f64) -> Self {
        value as f32
    }
}

macro_rules! half_element {
    ($type:ident) => {
        impl Element for $type {
            #[inline(always)]
            fn to_f32(self) -> f32 {
                $type::to_f32(self)
            }

            #[inline(always)]
            fn from_f32(value: f32) -> Self {
                $type::from_f32(value)
            }

            fn from_f64(value: f64) -> Self {
                $type::from_f32(round_to_odd(value))
            }
        }
    };
}

half_element!(f16);
half_element!(bf16);

macro_rules! fp8_element {
    ($type:ident) => {
        impl Element for $type {
            #[inline]
            fn to_f32(self) -> f32 {
                $type::to_f32(&self)
            }

            #[inline]
            fn from_f32(value: f32) -> Self {
                $type::from_f32(value)
            }

            fn from_f64(value: f64) -> Self {
                $type::from_f64(value)
            }
        }
    };
}

fp8_element!(F8E4M3);
fp8_element!(F8E5M2);

/// Narrows so that a second rounding cannot meet a false tie: an inexact result has its last bit set.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || !nearest.is_finite() {
        return nearest;
    }
    let truncated = nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs());
    f32::from_bits(truncated | 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks each byte against the format's definition, and rounding on both sides of each midpoint.
    fn check_fp8<T: Element>(mantissa_bits: i32, bias: i32, finite: u8) {
        let defined = |byte: u8| {
            let (exponent, fraction) = (i32::from(byte >> mantissa_bits), f64::from(byte) / 2f64.powi(mantissa_bits));
            (fraction.fract() + f64::from(exponent.min(1))) * 2f64.powi(exponent.max(1) - bias)
        };
        let widen = |byte: u8| f64::from(bytemuck::cast::<u8, T>(byte).to_f32());
        for (sign, bit) in [(1.0, 0), (-1.0, 0x80)] {
            let round = |value: f64| bytemuck::cast::<T, u8>(T::from_f64(sign * value)) ^ bit;
            for byte in 0..finite {
                let middle = defined(byte).midpoint(defined(byte + 1));
                assert_eq!(widen(byte | bit), sign * defined(byte));
                assert_eq!(
                    [middle.next_down(), middle, middle.next_up()].map(round),
                    [byte, byte + byte % 2, byte + 1]
                );
            }
            assert_eq!([defined(finite), 1e9, f64::INFINITY].map(round), [finite; 3]);
            assert!(widen(0x7f | bit).is_nan() && T::from_f64(sign * f64::NAN).to_f32().is_nan());
        }
        assert_eq!((T::DTYPE.underflow(), T::DTYPE.roundoff()), (defined(1) / 2.0, 2f64.powi(-mantissa_bits - 1)));
    }

    #[test]
    fn fp8_rounds_to_even_and_saturates() {
        check_fp8::<F8E4M3>(3, 7, 0x7e);
        check_fp8::<F8E5M2>(2, 15, 0x7b);
    }

    #[test]
    fn a_value_next_to_a_tie_rounds_once() {
        let nudge = 2f64.powi(-40);
        for sign in [1.0, -1.0] {
            let round_bf16 = |x: f64| <bf16 as Element>::from_f64(sign * x).to_f64() * sign;
            assert_eq!(round_bf16(1.0 + 2f64.powi(-8) + nudge), 1.0 + 2f64.powi(-7));
            assert_eq!(round_bf16(1.0 + 3.0 * 2f64.powi(-8) - nudge), 1.0 + 2f64.powi(-7));
            let round_f16 = |x: f64| <f16 as Element>::from_f64(sign * x).to_f64() * sign;
            assert_eq!(round_f16(1.0 + 2f64.powi(-11) + nudge), 1.0 + 2f64.powi(-10));
            assert_eq!(round_f16(1.0 + 2f64.powi(-11)), 1.0);
        }
    }
}
