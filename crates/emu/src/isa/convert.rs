//! `cvt`.

use super::float::saturate;
use super::lanewise::Flow::{Bits, Convert};
use super::lanewise::lanewise;
use crate::number::{self, Rounding, double, flush, round};
use crate::program::{Decoder, Run};
use crate::syntax::{Class, Parsed, Type};

pub(super) fn decode(d: &mut Decoder) -> Parsed<Run> {
    if d.take("pack") {
        return pack(d);
    }
    let (to, from) = (d.ty()?, d.ty()?);
    let is_number =
        |ty: Type| ty.is_float() || matches!(ty.class(), Class::Signed | Class::Unsigned) && !ty.is_packed();
    if !is_number(to) || !is_number(from) || (to.is_packed() || from.is_packed()) && to.is_float() != from.is_float() {
        return Err(d.unsupported());
    }
    d.allows_wider = true;
    let saturates = d.take("sat");
    if !to.is_float() && !from.is_float() {
        return match saturates {
            true => lanewise(d, Convert, to, [from], move |[a]| to.saturate(from.integer(a))),
            false => lanewise(d, Bits, to, [from], move |[a]| to.extend(from.extend(a))),
        };
    }
    let (flushes, rectifies, stays_finite) = (d.take("ftz"), d.take("relu"), d.take("satfinite"));
    let whole = d.take_with(|name| match name {
        "rni" => Some(f64::round_ties_even as fn(f64) -> f64),
        "rzi" => Some(f64::trunc),
        "rmi" => Some(f64::floor),
        "rpi" => Some(f64::ceil),
        _ => None,
    });
    let mode = d.take_with(Rounding::named).unwrap_or(Rounding::Nearest);
    let flushed = move |ty, bits| if flushes && ty == Type::F32 { flush(ty, bits) } else { bits };
    let (source, target) = (from.scalar(), to.scalar());
    let read = move |bits: u64| {
        let value = double(source, flushed(source, bits & source.mask()));
        whole.map_or(value, |whole| whole(value))
    };
    if !from.is_float() {
        let limit = move |number: i128| if saturates { number.clamp(0, 1) } else { number };
        return lanewise(d, Convert, to, [from], move |[a]| number::from_integer(to, limit(from.integer(a)), mode));
    }
    if !to.is_float() {
        let for_nan = if from == Type::F64 || to.bits() == 64 { 1 << (to.bits() - 1) } else { 0 };
        let convert = move |value: f64| if value.is_nan() { for_nan } else { to.saturate(value as i128) };
        return lanewise(d, Convert, to, [from], move |[a]| to.extend(convert(read(a))));
    }
    let limit = if stays_finite { number::largest(target) } else { f64::INFINITY };
    let convert = move |bits: u64| {
        let value = read(bits).clamp(-limit, limit);
        let value = if saturates {
            saturate(value)
        } else if rectifies && value <= 0.0 {
            0.0
        } else {
            value
        };
        flushed(target, round(target, value, mode))
    };
    match (to.is_packed(), from.is_packed()) {
        (false, false) => lanewise(d, Convert, to, [from], move |[a]| convert(a)),
        (true, false) => {
            lanewise(d, Convert, to, [from; 2], move |[high, low]| convert(high) << target.bits() | convert(low))
        }
        (true, true) => {
            lanewise(d, Convert, to, [from], move |[a]| convert(a >> source.bits()) << target.bits() | convert(a))
        }
        (false, true) => Err(d.unsupported()),
    }
}

fn pack(d: &mut Decoder) -> Parsed<Run> {
    let (to, _, _) = (d.ty()?, d.ty()?, d.take("sat"));
    let pair = move |[high, low]: [u64; 2]| {
        let narrow = |bits| to.saturate(Type::S32.integer(bits)) & to.mask();
        narrow(high) << to.bits() | narrow(low)
    };
    match to.bits() {
        16 => lanewise(d, Convert, Type::U16x2, [Type::S32; 2], pair),
        8 if d.take("b32") => {
            lanewise(d, Convert, Type::B32, [Type::S32; 3], move |[a, b, rest]| rest << 16 | pair([a, b]))
        }
        _ => Err(d.unsupported()),
    }
}
