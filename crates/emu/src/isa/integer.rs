//! Integer arithmetic.

use super::lanewise::{Flow::Arithmetic, by_halves, lanewise, sources, spread};
use super::run_through;
use crate::check::taint::Value;
use crate::program::{Decoder, Run, Source};
use crate::syntax::{Class, Parsed, Type};

pub(super) fn decode(d: &mut Decoder) -> Parsed<Run> {
    let (opcode, ty) = (d.opcode(), d.ty()?);
    if !matches!(ty.class(), Class::Signed | Class::Unsigned)
        || ty.is_packed() && !["add", "min", "max"].contains(&opcode)
    {
        return Err(d.unsupported());
    }
    let sets_carry = ["add", "sub", "mad", "addc", "subc", "madc"].contains(&opcode) && d.take("cc");
    if sets_carry || opcode.ends_with('c') {
        return with_carry(d, ty, sets_carry);
    }
    let scalar = ty.scalar();
    let number = move |bits| scalar.integer(bits);
    match opcode {
        "add" if d.take("sat") => {
            lanewise(d, Arithmetic, ty, [ty; 2], move |[a, b]| ty.saturate(number(a) + number(b)))
        }
        "sub" if d.take("sat") => {
            lanewise(d, Arithmetic, ty, [ty; 2], move |[a, b]| ty.saturate(number(a) - number(b)))
        }
        "add" if ty.is_packed() => lanewise(d, Arithmetic, ty, [ty; 2], move |v| by_halves(ty, v, |[a, b]| a + b)),
        "add" => lanewise(d, Arithmetic, ty, [ty; 2], |[a, b]| a.wrapping_add(b)),
        "sub" => lanewise(d, Arithmetic, ty, [ty; 2], |[a, b]| a.wrapping_sub(b)),
        "neg" => lanewise(d, Arithmetic, ty, [ty], |[a]| a.wrapping_neg()),
        "abs" => lanewise(d, Arithmetic, ty, [ty], move |[a]| number(a).unsigned_abs() as u64),
        // The specification leaves division by zero to the machine, which gives all ones.
        "div" | "rem" => {
            let divide = if opcode == "div" { i128::checked_div } else { i128::checked_rem };
            lanewise(d, Arithmetic, ty, [ty; 2], move |[a, b]| divide(number(a), number(b)).unwrap_or(-1) as u64)
        }
        "min" | "max" => {
            let (is_min, floor) = (opcode == "min", if d.take("relu") { 0 } else { i128::MIN });
            let choose = move |[a, b]: [u64; 2]| {
                (if is_min { number(a).min(number(b)) } else { number(a).max(number(b)) }).max(floor) as u64
            };
            lanewise(d, Arithmetic, ty, [ty; 2], move |inputs| by_halves(ty, inputs, choose))
        }
        "sad" => {
            lanewise(d, Arithmetic, ty, [ty; 3], move |[a, b, c]| c.wrapping_add(number(a).abs_diff(number(b)) as u64))
        }
        "dp4a" | "dp2a" => dot_product(d, ty),
        _ => product(d, ty),
    }
}

fn high_half(ty: Type, a: u64, b: u64) -> u64 {
    (ty.integer(a).wrapping_mul(ty.integer(b)) >> ty.bits()) as u64
}

/// `mul`, `mad` and their 24-bit forms.
fn product(d: &mut Decoder, ty: Type) -> Parsed<Run> {
    let part = d.one_of(&["lo", "hi", "wide"]).ok_or_else(|| d.invalid("needs `.lo`, `.hi` or `.wide`"))?;
    let result = if part == "wide" { Type::of_bits(2 * ty.bits()).ok_or_else(|| d.unsupported())? } else { ty };
    let (is_narrow, saturates) = (d.opcode().ends_with("24"), d.take("sat"));
    let destination = d.destination(result)?;
    let [a, b] = sources(d, [ty; 2])?;
    let addend = if d.opcode().starts_with("mad") { d.source(result)? } else { Source::Constant(0) };
    let (destinations, inputs) = (vec![(destination, 0)], [a, b, addend]);
    let add = move |product: u64, c: u64| match saturates {
        true => ty.saturate(ty.integer(product) + ty.integer(c)),
        false => product.wrapping_add(c),
    };
    Ok(match part {
        _ if is_narrow => {
            let (low_24, shift) = (move |a: u64| ty.integer(a << 8) >> 8, if part == "hi" { 16 } else { 0 });
            spread(Arithmetic, result, destinations, inputs, move |[a, b, c]| {
                add(((low_24(a) * low_24(b)) >> shift) as u64, c)
            })
        }
        "hi" => spread(Arithmetic, result, destinations, inputs, move |[a, b, c]| add(high_half(ty, a, b), c)),
        _ => {
            let (spare, is_signed) = (64 - ty.bits(), ty.is_signed());
            let extend = move |a: u64| if is_signed { ((a << spare) as i64 >> spare) as u64 } else { a };
            spread(Arithmetic, result, destinations, inputs, move |[a, b, c]| {
                extend(a).wrapping_mul(extend(b)).wrapping_add(c)
            })
        }
    })
}

fn dot_product(d: &mut Decoder, left: Type) -> Parsed<Run> {
    let right = d.ty()?;
    let (count, first) =
        if d.opcode() == "dp4a" { (4, 0) } else { (2, if d.one_of(&["lo", "hi"]) == Some("hi") { 2 } else { 0 }) };
    let part = |word: u64, index: u32, bits: u32, ty: Type| {
        let top = word >> (index * bits) << (64 - bits);
        if ty.is_signed() { top as i64 >> (64 - bits) } else { (top >> (64 - bits)) as i64 }
    };
    lanewise(d, Arithmetic, Type::B32, [Type::B32; 3], move |[a, b, c]| {
        (0..count)
            .fold(c, |sum, i| sum.wrapping_add_signed(part(a, i, 32 / count, left) * part(b, first + i, 8, right)))
    })
}

/// The instructions that read or write the carry flag.
fn with_carry(d: &mut Decoder, ty: Type, sets_carry: bool) -> Parsed<Run> {
    let (reads_carry, subtracts, multiplies) =
        (d.opcode().ends_with('c'), d.opcode().starts_with("sub"), d.opcode().starts_with("mad"));
    let is_high = multiplies && d.one_of(&["lo", "hi"]) == Some("hi");
    let destination = d.destination(ty)?;
    let a = d.source(ty)?;
    let factor = if multiplies { d.source(ty)? } else { Source::Constant(1) };
    let inputs = [a, factor, d.source(ty)?];
    run_through(move |x| {
        let [a, factor, b] = inputs.map(|source| x.get(source));
        let mut result = Value::default();
        for lane in x.each_lane() {
            let (a, factor) = (a.bits[lane], factor.bits[lane]);
            let left = i128::from(if is_high { high_half(ty, a, factor) } else { a.wrapping_mul(factor) } & ty.mask());
            let right = i128::from(b.bits[lane]) + i128::from(reads_carry && x.warp.units.carry >> lane & 1 == 1);
            let exact = if subtracts { left - right } else { left + right };
            result.bits[lane] = exact as u64;
            if sets_carry {
                x.warp.units.carry = x.warp.units.carry & !(1 << lane) | u32::from(exact >> ty.bits() != 0) << lane;
            }
        }
        for input in [&a, &factor, &b] {
            result.taint.derive(input.taint.lanes, &input.taint, x.lanes);
        }
        x.set(destination, &result);
    })
}
