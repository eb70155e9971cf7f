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

pub(crate) fn multiply(ty: Type, a: f64, b: f64, rounding: Rounding) -> u64 {
    if ty != Type::F64 {
        return round(ty, a * b, rounding);
    }
    // The error of a tiny product would itself underflow.
    let scale = if (a * b).abs() < 1e-200 { 2f64.powi(600) } else { 1.0 };
    let (small, large) = if a.abs() < b.abs() { (a, b) } else { (b, a) };
    let error = (small * scale).mul_add(large, -(a * b * scale));
    Inexact(a * b, error).round(ty, rounding, a.is_finite() && b.is_finite())
}

pub(crate) fn fused(ty: Type, a: f64, b: f64, c: f64, rounding: Rounding) -> u64 {
    if ty != Type::F64 {
        return add(ty, a * b, c, rounding);
    }
    let (nearest, product) = (a.mul_add(b, c), a * b);
    if rounding == Rounding::Nearest {
        return round(ty, nearest, rounding);
    } else if rounding == Rounding::Down && nearest == 0.0 {
        return round(ty, -(-a).mul_add(b, -c), rounding);
    }
    // Boldo and Muller's exact error of a fused multiply-add.
    let Inexact(low, lowest) = two_sum(c, a.mul_add(b, -product));
    let Inexact(high, middle) = two_sum(product, low);
    Inexact(nearest, (high - nearest) + middle + lowest).round(ty, rounding, [a, b, c].iter().all(|x| x.is_finite()))
}

pub(crate) fn divide(ty: Type, a: f64, b: f64, rounding: Rounding) -> u64 {
    let quotient = a / b;
    let error = if ty == Type::F64 { (-quotient).mul_add(b, a) * b.signum() } else { 0.0 };
    Inexact(quotient, error).round(ty, rounding, a.is_finite() && b != 0.0)
}

pub(crate) fn square_root(ty: Type, a: f64, rounding: Rounding) -> u64 {
    let root = a.sqrt();
    Inexact(root, if ty == Type::F64 { (-root).mul_add(root, a) } else { 0.0 }).round(ty, rounding, false)
}

pub(crate) fn from_integer(ty: Type, value: i128, rounding: Rounding) -> u64 {
    match i32::try_from(value) {
        Ok(small) => round(ty, small.into(), rounding),
        Err(_) => Inexact(value as f64, (value - value as f64 as i128) as f64).round(ty, rounding, true),
    }
}
