//! Correctly rounded arithmetic in every mode, from the host's round-to-nearest doubles and their exact errors.

use super::{Rounding, round};
use crate::syntax::Type;

/// The nearest double to a result, and something with the sign of what that lacks.
#[derive(Clone, Copy)]
struct Inexact(f64, f64);

impl Inexact {
    /// `is_finite` says whether the true result is, even if the nearest double is not.
    fn round(self, ty: Type, rounding: Rounding, is_finite: bool) -> u64 {
        let Self(nearest, error) = self;
        let error = if nearest.is_infinite() && is_finite { -nearest } else { error };
        if error == 0.0 || error.is_nan() {
            return round(ty, nearest, rounding);
        }
        let moves = match rounding {
            // Rounding to odd first makes a second rounding to a narrower type exact.
            _ if ty != Type::F64 => nearest.to_bits() & 1 == 0,
            Rounding::Nearest | Rounding::Away => false,
            Rounding::Zero => nearest != 0.0 && (error < 0.0) == (nearest > 0.0),
            _ => rounding.grows(error < 0.0),
        };
        let neighbour = if error > 0.0 { nearest.next_up() } else { nearest.next_down() };
        round(ty, if moves { neighbour } else { nearest }, rounding)
    }
}

fn two_sum(a: f64, b: f64) -> Inexact {
    let sum = a + b;
    let b_part = sum - a;
    Inexact(sum, (a - (sum - b_part)) + (b - b_part))
}

pub(crate) fn add(ty: Type, a: f64, b: f64, rounding: Rounding) -> u64 {
    if rounding == Rounding::Down && a + b == 0.0 {
        return round(ty, -(-a - b), rounding);
    }
    two_sum(a, b).round(ty, rounding, a.is_finite() && b.is_finite())
}

/// The sign of a sum of products, exactly. Computed in doubles, the error of a tiny result would itself underflow.
/// It is only sought where it decides the rounding, and is zero elsewhere.
fn sign_of_sum(ty: Type, rounding: Rounding, products: &[(f64, f64)]) -> f64 {
    const DIGIT_BITS: usize = 16;
    let is_finite = products.iter().all(|(a, b)| a.is_finite() && b.is_finite());
    if ty != Type::F64 || rounding == Rounding::Nearest || !is_finite {
        return 0.0;
    }
    let split = |x: f64| {
        let (exponent, fraction) = (x.abs().to_bits() >> 52, x.to_bits() & ((1 << 52) - 1));
        (i128::from(fraction | u64::from(exponent != 0) << 52) * x.signum() as i128, exponent.max(1) as usize)
    };
    let mut digits = [0i128; 4096 / DIGIT_BITS];
    for ((a, a_exponent), (b, b_exponent)) in products.iter().map(|&(a, b)| (split(a), split(b))) {
        let exponent = a_exponent + b_exponent;
        digits[exponent / DIGIT_BITS] += (a * b) << (exponent % DIGIT_BITS);
    }
    let (top, has_remainder) = digits.into_iter().fold((0, false), |(carry, has_remainder), digit| {
        let sum = carry + digit;
        (sum >> DIGIT_BITS, has_remainder || sum % (1 << DIGIT_BITS) != 0)
    });
    if top == 0 { f64::from(has_remainder) } else { top.signum() as f64 }
}

pub(crate) fn multiply(ty: Type, a: f64, b: f64, rounding: Rounding) -> u64 {
    if ty != Type::F64 {
        return round(ty, a * b, rounding);
    }
    let error = sign_of_sum(ty, rounding, &[(a, b), (a * b, -1.0)]);
    Inexact(a * b, error).round(ty, rounding, a.is_finite() && b.is_finite())
}

pub(crate) fn fused(ty: Type, a: f64, b: f64, c: f64, rounding: Rounding) -> u64 {
    if ty != Type::F64 {
        return add(ty, a * b, c, rounding);
    }
    let nearest = a.mul_add(b, c);
    let error = sign_of_sum(ty, rounding, &[(a, b), (c, 1.0), (nearest, -1.0)]);
    if rounding == Rounding::Down && nearest == 0.0 && error == 0.0 {
        return round(ty, -(-a).mul_add(b, -c), rounding);
    }
    Inexact(nearest, error).round(ty, rounding, [a, b, c].iter().all(|x| x.is_finite()))
}

pub(crate) fn divide(ty: Type, a: f64, b: f64, rounding: Rounding) -> u64 {
    let quotient = a / b;
    let error = sign_of_sum(ty, rounding, &[(a, 1.0), (-quotient, b)]) * b.signum();
    Inexact(quotient, error).round(ty, rounding, a.is_finite() && b != 0.0)
}

pub(crate) fn square_root(ty: Type, a: f64, rounding: Rounding) -> u64 {
    let root = a.sqrt();
    Inexact(root, sign_of_sum(ty, rounding, &[(a, 1.0), (-root, root)])).round(ty, rounding, false)
}

pub(crate) fn from_integer(ty: Type, value: i128, rounding: Rounding) -> u64 {
    match i32::try_from(value) {
        Ok(small) => round(ty, small.into(), rounding),
        Err(_) => Inexact(value as f64, (value - value as f64 as i128) as f64).round(ty, rounding, true),
    }
}
