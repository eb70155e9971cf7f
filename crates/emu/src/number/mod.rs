//! Floating-point formats and rounding.

mod arithmetic;
mod narrow;

pub(crate) use arithmetic::{add, divide, from_integer, fused, multiply, square_root};
pub(crate) use narrow::{Narrow, power_of_two, to_power_of_two};

use crate::syntax::{Class, Number, Type};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rounding {
    /// Ties to even.
    Nearest,
    /// To the nearest, with ties away from zero.
    Away,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub(crate) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "rn" => Self::Nearest,
            "rna" => Self::Away,
            "rz" => Self::Zero,
            "rm" => Self::Down,
            "rp" => Self::Up,
            _ => return None,
        })
    }

    /// Whether it takes every inexact number of this sign away from zero.
    fn grows(self, is_negative: bool) -> bool {
        self == if is_negative { Self::Down } else { Self::Up }
    }
}

/// The widths of the exponent and of the fraction.
fn fields(ty: Type) -> (u32, u32) {
    match ty {
        Type::E4m3 => (4, 3),
        Type::E5m2 => (5, 2),
        Type::F16 => (5, 10),
        Type::Bf16 => (8, 7),
        Type::Tf32 => (8, 10),
        Type::F64 => (11, 52),
        _ => (8, 23),
    }
}

pub(crate) fn sign_bit(ty: Type) -> u64 {
    1 << (ty.bits() - 1)
}

/// The NaN that arithmetic gives.
pub(crate) fn nan(ty: Type) -> u64 {
    match ty {
        Type::F64 => 0xfff8 << 48,
        Type::Tf32 => 0x7fff_e000,
        _ => sign_bit(ty) - 1,
    }
}

/// The largest finite number.
pub(crate) fn largest(ty: Type) -> f64 {
    let (exponent, fraction) = fields(ty);
    match ty {
        Type::E4m3 => 448.0,
        _ => (2.0 - 0.5f64.powi(fraction as i32)) * 2f64.powi((1 << (exponent - 1)) - 1),
    }
}

/// For types of at most 32 bits, where it is exact.
#[inline]
pub(crate) fn single(ty: Type, bits: u64) -> f32 {
    let half = |bits: u64| half::f16::from_bits(bits as u16).to_f32_const();
    match ty {
        Type::Bf16 => f32::from_bits((bits as u32) << 16),
        Type::F16 => half(bits),
        Type::Tf32 => f32::from_bits(bits as u32 & !0x1fff),
        Type::E5m2 => half(bits << 8),
        Type::E4m3 if bits & 0x7f == 0x7f => f32::NAN,
        Type::E4m3 => half((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.0,
        _ => f32::from_bits(bits as u32),
    }
}

#[inline]
pub(crate) fn double(ty: Type, bits: u64) -> f64 {
    if ty == Type::F64 { f64::from_bits(bits) } else { single(ty, bits).into() }
}

#[inline]
pub(crate) fn single_bits(value: f32) -> u64 {
    if value.is_nan() { 0x7fff_ffff } else { value.to_bits().into() }
}

/// Turns a subnormal number into a zero of its sign.
#[inline]
pub(crate) fn flush(ty: Type, bits: u64) -> u64 {
    let (_, fraction) = fields(ty);
    if (bits & (sign_bit(ty) - 1)) >> fraction == 0 { bits & sign_bit(ty) } else { bits }
}

/// The bits of `value` as a `ty`.
#[inline]
pub(crate) fn round(ty: Type, value: f64, rounding: Rounding) -> u64 {
    match ty {
        _ if value.is_nan() => nan(ty),
        Type::F64 => value.to_bits(),
        Type::F32 if rounding == Rounding::Nearest => (value as f32).to_bits().into(),
        _ => round_by_hand(ty, value, rounding),
    }
}

fn round_by_hand(ty: Type, value: f64, rounding: Rounding) -> u64 {
    let (exponent_bits, fraction_bits) = fields(ty);
    let (is_negative, magnitude) = (value.is_sign_negative(), value.abs().to_bits());
    let significand = magnitude & ((1 << 52) - 1) | u64::from(magnitude >> 52 != 0) << 52;
    let above_least = (magnitude >> 52) as i64 - 1023 - (2 - (1 << (exponent_bits - 1)));
    let dropped = (i64::from(52 - fraction_bits) - above_least.min(0)).min(63);
    let (kept, rest, half) = (significand >> dropped, significand & ((1 << dropped) - 1), 1 << (dropped - 1));
    let grows = match rounding {
        Rounding::Nearest => rest + (kept & 1) > half,
        Rounding::Away => rest >= half,
        _ => rest != 0 && rounding.grows(is_negative),
    };
    // The leading bit of `kept` adds one to the exponent, and so does a carry out of it.
    let bits = ((above_least.max(0) as u64) << fraction_bits) + kept + u64::from(grows);
    let infinity = if ty == Type::E4m3 { 0x7f } else { ((1 << exponent_bits) - 1) << fraction_bits };
    let overflows = matches!(rounding, Rounding::Nearest | Rounding::Away) || rounding.grows(is_negative);
    let bits = bits.min(if overflows || value.is_infinite() { infinity } else { infinity - 1 });
    bits << (ty.bits() - 1 - exponent_bits - fraction_bits) | (u64::from(is_negative) * sign_bit(ty))
}

/// The bits of a literal as a `ty`, if it can be one.
pub(crate) fn literal(number: Number, ty: Type) -> Option<u64> {
    let float = |value: f64| match (ty.class(), ty.bits()) {
        (Class::Float, _) if !ty.is_packed() => Some(round(ty, value, Rounding::Nearest)),
        (Class::Bits, 32) => Some(round(Type::F32, value, Rounding::Nearest)),
        (_, 64) => Some(value.to_bits()),
        _ => None,
    };
    match number {
        Number::Integer(value) if ty == Type::Pred => Some((value != 0).into()),
        Number::Integer(value) if matches!(ty, Type::F32 | Type::F64) => float(value as f64),
        Number::Integer(value) => Some(value as u64 & ty.mask()),
        Number::Single(bits) if ty.bits() == 32 => Some(bits.into()),
        Number::Single(bits) => float(f32::from_bits(bits).into()),
        Number::Double(value) => float(value),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn rounding_agrees_with_the_host(bits: u32) {
            let value = f32::from_bits(bits);
            prop_assume!(!value.is_nan());
            let rounded = |ty| round(ty, value.into(), Rounding::Nearest);
            prop_assert_eq!(rounded(Type::F16), half::f16::from_f32(value).to_bits().into());
            prop_assert_eq!(rounded(Type::Bf16), half::bf16::from_f32(value).to_bits().into());
            let wider = f64::from(value) * 1.000_000_1;
            prop_assert_eq!(round_by_hand(Type::F32, wider, Rounding::Nearest), (wider as f32).to_bits().into());
        }

        #[test]
        fn directed_roundings_are_adjacent_and_enclose_the_value(bits: u32) {
            let value = f64::from(f32::from_bits(bits));
            prop_assume!(value.is_finite());
            for ty in [Type::F16, Type::Bf16, Type::E5m2] {
                let [down, up, zero] = [Rounding::Down, Rounding::Up, Rounding::Zero].map(|mode| round(ty, value, mode));
                prop_assert!(double(ty, down) <= value && value <= double(ty, up) && down.abs_diff(up) <= 1);
                prop_assert_eq!(zero, down.min(up));
            }
        }
    }

    #[test]
    fn every_eight_bit_number_survives_a_round_trip() {
        for ty in [Type::E4m3, Type::E5m2] {
            for bits in (0..256).filter(|&bits| !double(ty, bits).is_nan()) {
                assert_eq!(round(ty, double(ty, bits), Rounding::Nearest), bits);
            }
        }
        assert_eq!((double(Type::E4m3, 0x7e), double(Type::E4m3, 1)), (448.0, 1.0 / 512.0));
        assert_eq!(largest(Type::E5m2), 57344.0);
    }
}
