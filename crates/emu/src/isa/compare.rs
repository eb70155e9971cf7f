//! Comparison and selection.

use std::cmp::Ordering;

use super::lanewise::Flow::{Bits, Compare};
use super::lanewise::{by_halves, lanewise, sources, spread};
use crate::number::{self, Rounding, double};
use crate::program::{Decoder, Run, Source};
use crate::syntax::{Parsed, Type};

/// The outcomes of a comparison, as bits of the set that makes it true.
const LESS: u8 = 1;
const EQUAL: u8 = 2;
const GREATER: u8 = 4;
const UNORDERED: u8 = 8;

pub(super) fn decode(d: &mut Decoder) -> Parsed<Run> {
    match d.opcode() {
        "selp" => {
            let ty = d.ty()?;
            lanewise(d, Bits, ty, [ty, ty, Type::Pred], |[a, b, condition]| if condition != 0 { a } else { b })
        }
        "slct" => {
            let (ty, of, flushes) = (d.ty()?, d.ty()?, d.take("ftz"));
            let holds = holds(of, EQUAL | GREATER, flushes);
            lanewise(d, Bits, ty, [ty, ty, of], move |[a, b, c]| if holds(c, 0) { a } else { b })
        }
        "testp" => test(d),
        _ => set(d),
    }
}

fn holds(ty: Type, outcomes: u8, flushes: bool) -> impl Fn(u64, u64) -> bool + Copy + use<> {
    let (is_float, bias) = (ty.is_float(), if ty.is_signed() { number::sign_bit(ty) } else { 0 });
    move |a, b| {
        let value = |bits| double(ty, if flushes { number::flush(ty, bits) } else { bits });
        let outcome = match if is_float { value(a).partial_cmp(&value(b)) } else { Some((a ^ bias).cmp(&(b ^ bias))) } {
            Some(Ordering::Less) => LESS,
            Some(Ordering::Equal) => EQUAL,
            Some(Ordering::Greater) => GREATER,
            None => UNORDERED,
        };
        outcomes & outcome != 0
    }
}

fn outcomes(name: &str) -> Option<u8> {
    let (stem, extra) = name.strip_suffix('u').map_or((name, 0), |stem| (stem, UNORDERED));
    let ordered = match stem {
        "eq" => EQUAL,
        "ne" => LESS | GREATER,
        "lt" | "lo" => LESS,
        "le" | "ls" => LESS | EQUAL,
        "gt" | "hi" => GREATER,
        "ge" | "hs" => GREATER | EQUAL,
        "num" => LESS | EQUAL | GREATER,
        "nan" => UNORDERED,
        _ => return None,
    };
    Some(ordered | extra)
}

/// `set` and `setp`.
fn set(d: &mut Decoder) -> Parsed<Run> {
    let result = if d.opcode() == "set" { d.ty()? } else { Type::Pred };
    let (ty, outcomes) = (d.ty()?, d.take_with(outcomes).ok_or_else(|| d.invalid("needs a comparison"))?);
    let holds = holds(ty.scalar(), outcomes, d.take("ftz"));
    let joiner = d.one_of(&["and", "or", "xor"]);
    // Indexed by the comparison's result and the predicate.
    let table = match joiner {
        Some("or") => 0b1110,
        Some("xor") => 0b0110,
        _ => 0b1000,
    };
    let join = move |holds: bool, predicate: u64| table >> (2 * u64::from(holds) + (predicate & 1)) & 1;
    let [first, second] = d.destination_pair(result)?;
    let [a, b] = sources(d, [ty; 2])?;
    let inputs = [a, b, if joiner.is_some() { d.source(Type::Pred)? } else { Source::Constant(1) }];
    if result != Type::Pred {
        let truth = if result.is_float() { number::round(result.scalar(), 1.0, Rounding::Nearest) } else { u64::MAX };
        let function = move |[a, b, c]: [u64; 3]| by_halves(ty, [a, b], |[a, b]| truth * join(holds(a, b), c));
        return Ok(spread(Compare, result, vec![(first, 0)], inputs, function));
    }
    Ok(match (ty.is_packed(), second) {
        (false, None) => spread(Compare, result, vec![(first, 0)], inputs, move |[a, b, c]| join(holds(a, b), c)),
        (is_packed, _) => spread(Compare, result, vec![(first, 0), (second, 1)], inputs, move |[a, b, c]| {
            let (bits, mask) = (ty.scalar().bits(), ty.scalar().mask());
            let low = holds(a & mask, b & mask);
            join(low, c) | join(if is_packed { holds(a >> bits, b >> bits) } else { !low }, c) << 8
        }),
    })
}

fn test(d: &mut Decoder) -> Parsed<Run> {
    let ty = d.ty()?;
    let test = d.take_with::<fn(f64, bool) -> bool>(|name| match name {
        "finite" => Some(|value, _| value.is_finite()),
        "infinite" => Some(|value, _| value.is_infinite()),
        "number" => Some(|value, _| !value.is_nan()),
        "notanumber" => Some(|value, _| value.is_nan()),
        "normal" => Some(|value, is_subnormal| value.is_finite() && !is_subnormal),
        "subnormal" => Some(|_, is_subnormal| is_subnormal),
        _ => None,
    });
    let test = test.ok_or_else(|| d.unsupported())?;
    lanewise(d, Compare, Type::Pred, [ty], move |[a]| test(double(ty, a), number::flush(ty, a) != a).into())
}
