//! Floating-point arithmetic, plain and packed.

use super::lanewise::{Flow::Arithmetic, by_halves, lanewise};
use crate::number::{self, Rounding, double, flush, round, sign_bit, single, single_bits};
use crate::program::{Decoder, Run};
use crate::syntax::{Parsed, Type};

/// What is done to operands and results around the arithmetic.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Trim {
    flushes: bool,
    saturates: bool,
    rectifies: bool,
}

pub(super) fn decode(d: &mut Decoder) -> Parsed<Run> {
    let packed = d.ty()?;
    if packed == Type::F32 && d.peek_type().is_some() {
        return mixed(d);
    }
    let ty = packed.scalar();
    if !matches!(ty, Type::F16 | Type::Bf16 | Type::F32 | Type::F64) {
        return Err(d.unsupported());
    }
    let trim = Trim { flushes: d.take("ftz"), saturates: d.take("sat"), rectifies: d.take("relu") };
    let mode = d.take_with(Rounding::named).unwrap_or(Rounding::Nearest);
    let is_approximate = d.one_of(&["approx", "full"]) == Some("approx");
    let works_on_high_word = is_approximate && ty == Type::F64 && trim.flushes;
    let is_plain = packed == Type::F32 && mode == Rounding::Nearest && trim == Trim::default();
    let (f, value) = (|bits| single(Type::F32, bits), move |bits| double(ty, bits));
    // Approximate instructions are given the nearest result, which is within each one's stated error.
    let approximate = |d: &mut Decoder, function: fn(f64) -> f64| {
        general(d, packed, trim, move |[a]| round(ty, function(value(a)), Rounding::Nearest))
    };
    match d.opcode() {
        "add" if is_plain => lanewise(d, Arithmetic, ty, [ty; 2], move |[a, b]| single_bits(f(a) + f(b))),
        "sub" if is_plain => lanewise(d, Arithmetic, ty, [ty; 2], move |[a, b]| single_bits(f(a) - f(b))),
        "mul" if is_plain => lanewise(d, Arithmetic, ty, [ty; 2], move |[a, b]| single_bits(f(a) * f(b))),
        "fma" | "mad" if is_plain => {
            lanewise(d, Arithmetic, ty, [ty; 3], move |[a, b, c]| single_bits(f(a).mul_add(f(b), f(c))))
        }
        "add" => general(d, packed, trim, move |[a, b]| number::add(ty, value(a), value(b), mode)),
        "sub" => general(d, packed, trim, move |[a, b]| number::add(ty, value(a), -value(b), mode)),
        "mul" => general(d, packed, trim, move |[a, b]| number::multiply(ty, value(a), value(b), mode)),
        "fma" | "mad" => {
            general(d, packed, trim, move |[a, b, c]| number::fused(ty, value(a), value(b), value(c), mode))
        }
        "div" => general(d, packed, trim, move |[a, b]| {
            // The approximation multiplies by a reciprocal, which is flushed if it is subnormal.
            let vanishes = is_approximate && value(b).abs() > 2f64.powi(126);
            number::divide(ty, value(a), if vanishes { value(b) * f64::INFINITY } else { value(b) }, mode)
        }),
        "rcp" if works_on_high_word => on_high_word(d, f64::recip),
        "rsqrt" if works_on_high_word => on_high_word(d, |a| a.sqrt().recip()),
        "rcp" => general(d, packed, trim, move |[a]| number::divide(ty, 1.0, value(a), mode)),
        "sqrt" => general(d, packed, trim, move |[a]| number::square_root(ty, value(a), mode)),
        "rsqrt" => approximate(d, |a| a.sqrt().recip()),
        "sin" => approximate(d, f64::sin),
        "cos" => approximate(d, f64::cos),
        "lg2" => approximate(d, f64::log2),
        "ex2" => approximate(d, f64::exp2),
        "tanh" => approximate(d, f64::tanh),
        "abs" => general(d, packed, trim, move |[a]| a & !sign_bit(ty)),
        "neg" => general(d, packed, trim, move |[a]| a ^ sign_bit(ty)),
        "copysign" => general(d, packed, trim, move |[a, b]| a & sign_bit(ty) | b & !sign_bit(ty)),
        opcode => {
            let (is_max, keeps_nan, xors_signs) = (opcode == "max", d.take("NaN"), d.take("xorsign"));
            let kept = if d.take("abs") { !sign_bit(ty) } else { u64::MAX };
            let choose = move |a: u64, b: u64| extreme(ty, a & kept, b & kept, is_max, keeps_nan);
            if d.operands_left() == 4 {
                return general(d, packed, trim, move |[a, b, c]| choose(choose(a, b), c));
            }
            general(d, packed, trim, move |[a, b]| match choose(a, b) {
                chosen if xors_signs && chosen != number::nan(ty) => chosen | (a ^ b) & sign_bit(ty),
                chosen => chosen,
            })
        }
    }
}

/// The coarse approximations of `.f64`, which read and write only its high 32 bits.
fn on_high_word(d: &mut Decoder, function: fn(f64) -> f64) -> Parsed<Run> {
    const HIGH: u64 = u64::MAX << 32;
    lanewise(d, Arithmetic, Type::F64, [Type::F64], move |[a]| {
        match function(f64::from_bits(flush(Type::F64, a & HIGH))) {
            result if result.is_nan() => HIGH >> 1 & HIGH,
            result => flush(Type::F64, (result.to_bits() + (1 << 31)) & HIGH),
        }
    })
}

/// Blackwell's arithmetic in f32 on 16-bit operands, but for the last.
fn mixed(d: &mut Decoder) -> Parsed<Run> {
    d.require(100)?;
    let (half, saturates, ty) = (d.ty()?, d.take("sat"), Type::F32);
    let mode = d.take_with(Rounding::named).unwrap_or(Rounding::Nearest);
    let trimmed = move |bits| if saturates { round(ty, saturate(double(ty, bits)), mode) } else { bits };
    match (d.opcode(), half) {
        (opcode @ ("add" | "sub"), Type::F16 | Type::Bf16) => {
            let sign = if opcode == "add" { 1.0 } else { -1.0 };
            lanewise(d, Arithmetic, ty, [half, ty], move |[a, c]| {
                trimmed(number::add(ty, double(half, a), sign * double(ty, c), mode))
            })
        }
        ("fma", Type::F16 | Type::Bf16) => lanewise(d, Arithmetic, ty, [half, half, ty], move |[a, b, c]| {
            trimmed(number::fused(ty, double(half, a), double(half, b), double(ty, c), mode))
        }),
        _ => Err(d.unsupported()),
    }
}

/// The greater or the lesser, where −0 is less than +0.
#[inline]
pub(super) fn extreme(ty: Type, a: u64, b: u64, is_max: bool, keeps_nan: bool) -> u64 {
    let (x, y) = (double(ty, a), double(ty, b));
    match (x.is_nan(), y.is_nan()) {
        (false, false) if x.total_cmp(&y).is_gt() == is_max => a,
        (false, false) => b,
        (false, true) if !keeps_nan => a,
        (true, false) if !keeps_nan => b,
        _ => number::nan(ty),
    }
}

fn general<const N: usize>(
    d: &mut Decoder,
    packed: Type,
    trim: Trim,
    function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Parsed<Run> {
    let ty = packed.scalar();
    if !packed.is_packed() && trim == Trim::default() {
        return lanewise(d, Arithmetic, ty, [ty; N], function);
    }
    let flushed = move |bits| if trim.flushes { flush(ty, bits) } else { bits };
    let trimmed = move |inputs: [u64; N]| {
        let result = flushed(function(inputs.map(flushed)));
        match trim {
            Trim { saturates: true, .. } => round(ty, saturate(double(ty, result)), Rounding::Nearest),
            Trim { rectifies: true, .. } if double(ty, result) <= 0.0 => 0,
            _ => result,
        }
    };
    lanewise(d, Arithmetic, packed, [packed; N], move |inputs| by_halves(packed, inputs, &trimmed))
}

/// Clamps to [0, 1], with NaN as 0.
pub(super) fn saturate(value: f64) -> f64 {
    if value > 0.0 { value.min(1.0) } else { 0.0 }
}
