//! The functions that processors have no vector instruction for. Each passes NaN on.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E, TAU};

use crate::simd::{Simd, lanewise};
use crate::softmax::{EXP2, ROUNDER};

/// A minimax fit of `tanh(x) / x` on [0, 9.2] by a quotient of polynomials in x², highest power first. Its relative
/// error is 3e-8.
const NUMERATOR: [f32; 5] = [1.306_790_8e-8, 2.040_719e-5, 0.003_483_561, 0.133_709_9, 1.0];
const DENOMINATOR: [f32; 5] = [7.660_65e-7, 0.000_326_579_1, 0.025_831_498, 0.467_043_07, 1.0];

/// Here the fit has safely passed 1, so that a saturated score is exactly the cap, and has no gradient.
const SATURATED: f32 = 11.0;

/// The Taylor series of `sin(x) / x` and of `atanh(x) / x`, in x².
const SINE: [f32; 6] = [-1.0 / 39_916_800.0, 1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0];
const ATANH: [f32; 5] = [1.0 / 9.0, 1.0 / 7.0, 1.0 / 5.0, 1.0 / 3.0, 1.0];

const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;

#[inline(always)]
pub(super) fn tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let x = within(simd, x, SATURATED);
    let square = simd.mul(x, x);
    let ratio = simd.div(polynomial(simd, NUMERATOR, square), polynomial(simd, DENOMINATOR, square));
    within(simd, simd.mul(x, ratio), 1.0)
}

/// What would be subnormal is zero.
#[inline(always)]
pub(super) fn exp2<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // The exponent field cannot hold 128, so a large power is halved at first.
    let excess = simd.if_less(x, simd.splat(64.0), simd.zero(), simd.splat(1.0));
    let rest = simd.min(simd.splat(127.0), simd.max(simd.splat(-126.0), simd.sub(x, excess)));
    let whole = simd.add(rest, simd.splat(ROUNDER));
    let fraction = simd.sub(rest, simd.sub(whole, simd.splat(ROUNDER)));
    let power = simd.mul(polynomial(simd, EXP2, fraction), simd.shift_into_exponent(whole));
    simd.if_less(x, simd.splat(-126.0), simd.zero(), simd.mul(power, simd.add(excess, simd.splat(1.0))))
}

#[inline(always)]
pub(super) fn log2<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let (one, smallest) = (simd.splat(1.0), simd.splat(f32::MIN_POSITIVE));
    let normal = simd.if_less(x, smallest, simd.mul(x, simd.splat((1 << FRACTION_BITS) as f32)), x);
    // It is `mantissa · 2^exponent`, with the mantissa between √½ and √2.
    let exponent_of = |bits: i32| bits.wrapping_sub(FRAC_1_SQRT_2.to_bits().cast_signed()) >> FRACTION_BITS;
    let exponent = lanewise(simd, [normal], |[bits]| exponent_of(bits) as f32);
    let exponent = simd.if_less(x, smallest, simd.sub(exponent, simd.splat(FRACTION_BITS as f32)), exponent);
    let mantissa = lanewise(simd, [normal], |[bits]: [i32; 1]| bits.wrapping_sub(exponent_of(bits) << FRACTION_BITS));
    let t = simd.div(simd.sub(mantissa, one), simd.add(mantissa, one));
    let log = simd.mul_add(simd.mul(t, simd.splat(2.0 * LOG2_E)), polynomial(simd, ATANH, simd.mul(t, t)), exponent);
    let of_positive = simd.if_less(x, simd.splat(f32::INFINITY), log, x);
    let of_others = lanewise(simd, [x], |[x]: [f32; 1]| if x == 0.0 { f32::NEG_INFINITY } else { f32::NAN });
    simd.if_less(simd.zero(), x, of_positive, of_others)
}

#[inline(always)]
pub(super) fn sin<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let turns = turns(simd, x);
    let below_a_quarter = simd.min(simd.sub(simd.splat(0.5), turns), turns);
    sine_of_turns(simd, simd.max(simd.sub(simd.splat(-0.5), turns), below_a_quarter))
}

#[inline(always)]
pub(super) fn cos<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    sine_of_turns(simd, simd.sub(simd.splat(0.25), simd.abs(turns(simd, x))))
}

/// An angle as at most half a turn, either way.
#[inline(always)]
fn turns<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let turns = simd.mul(x, simd.splat(1.0 / TAU));
    simd.sub(turns, round(simd, turns))
}

/// Of at most a quarter.
#[inline(always)]
fn sine_of_turns<S: Simd>(simd: S, turns: S::Vector) -> S::Vector {
    let x = simd.mul(turns, simd.splat(TAU));
    within(simd, simd.mul(x, polynomial(simd, SINE, simd.mul(x, x))), 1.0)
}

#[inline(always)]
pub(super) fn round<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    lanewise(simd, [x], |[x]: [f32; 1]| x.round_ties_even())
}

/// `x as i32`, which the compiler makes no vectors of.
#[inline(always)]
pub(super) fn to_int(x: f32) -> i32 {
    let fits = x.abs() < -(i32::MIN as f32);
    // SAFETY: it is finite and in range.
    let truncated = unsafe { if fits { x } else { 0.0 }.to_int_unchecked::<i32>() };
    let saturated = if x > 0.0 { i32::MAX } else { 0 } | if x < 0.0 { i32::MIN } else { 0 };
    if fits { truncated } else { saturated }
}

/// In f64, where the quotient of two i32 is never rounded to an integer that it is not.
#[inline(always)]
pub(super) fn floor_div(a: i32, b: i32) -> i32 {
    /// Adding this leaves an integer in the lowest bits.
    const SHIFTER: f64 = (3u64 << 51) as f64;
    let quotient = ((f64::from(a) / f64::from(b)).floor() + SHIFTER).to_bits() as i32;
    quotient & -i32::from(b != 0)
}

#[inline(always)]
pub(super) fn modulo(a: i32, b: i32) -> i32 {
    a.wrapping_sub(floor_div(a, b).wrapping_mul(b)) & -i32::from(b != 0)
}

#[inline(always)]
fn within<S: Simd>(simd: S, x: S::Vector, limit: f32) -> S::Vector {
    simd.min(simd.splat(limit), simd.max(simd.splat(-limit), x))
}

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, coefficients: [f32; N], x: S::Vector) -> S::Vector {
    let mut sum = simd.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = simd.mul_add(sum, x, simd.splat(coefficient));
    }
    sum
}
