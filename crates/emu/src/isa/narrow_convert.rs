//! Blackwell's `cvt` of pairs, to and from floats of 4 and 6 bits and the scales that go with them.

use super::lanewise::Flow::Convert;
use super::lanewise::lanewise;
use crate::number::{self, Narrow, Rounding};
use crate::program::{Decoder, Run};
use crate::syntax::{Parsed, Type};

/// None is `ue8m0`.
fn named(name: &str) -> Option<Option<Narrow>> {
    Some(match name {
        "e2m1x2" => Some(Narrow::E2m1),
        "e2m3x2" => Some(Narrow::E2m3),
        "e3m2x2" => Some(Narrow::E3m2),
        "ue8m0x2" => None,
        _ => return None,
    })
}

pub(super) fn applies(d: &Decoder) -> bool {
    d.mnemonic().split('.').any(|name| named(name).is_some())
}

pub(super) fn decode(d: &mut Decoder) -> Parsed<Run> {
    d.require_exactly(100)?;
    let first_type =
        d.mnemonic().split('.').find_map(|name| named(name).map(|_| true).or(Type::named(name).map(|_| false)));
    let (narrow, wide) = (d.take_with(named).ok_or_else(|| d.unsupported())?, d.ty()?);
    let (rectifies, stays_finite) = (d.take("relu"), d.take("satfinite"));
    let rounds_up = d.one_of(&["rn", "rz", "rp"]) == Some("rp");
    let (packed, step) = if narrow == Some(Narrow::E2m1) { (Type::B8, 4) } else { (Type::B16, 8) };
    let (scalar, rectify) = (wide.scalar(), move |value: f32| if rectifies && value <= 0.0 { 0.0 } else { value });
    d.allows_wider = true;

    let widen = move |bits: u64| {
        let value = narrow.map_or(number::power_of_two(bits), |narrow| narrow.value(bits));
        number::round(scalar, rectify(value).into(), Rounding::Nearest)
    };
    let shrink = move |bits: u64| match (narrow, rectify(number::single(scalar, bits))) {
        (Some(narrow), value) => narrow.nearest(value),
        (None, value) => number::to_power_of_two(value, rounds_up, stays_finite),
    };
    match (first_type == Some(true), wide) {
        (true, Type::F32) => {
            lanewise(d, Convert, packed, [wide; 2], move |[high, low]| shrink(high) << step | shrink(low))
        }
        (true, Type::F16x2 | Type::Bf16x2) => {
            lanewise(d, Convert, packed, [wide], move |[pair]| shrink(pair >> 16) << step | shrink(pair & 0xffff))
        }
        (false, Type::F16x2 | Type::Bf16x2) => {
            lanewise(d, Convert, wide, [packed], move |[pair]| widen(pair >> step) << 16 | widen(pair))
        }
        _ => Err(d.unsupported()),
    }
}
