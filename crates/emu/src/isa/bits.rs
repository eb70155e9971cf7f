//! Logic, shifts and bit fields.

use super::lanewise::Flow::{Arithmetic, Bits, Compare};
use super::lanewise::lanewise;
use crate::program::{Decoder, Run};
use crate::syntax::Type::{self, B32, U32};
use crate::syntax::{Form, Number, Parsed};

/// The low `count` bits.
fn ones(count: u64) -> u64 {
    if count >= 64 { u64::MAX } else { (1 << count) - 1 }
}

pub(super) fn decode(d: &mut Decoder) -> Parsed<Run> {
    let ty = d.ty()?;
    let (bits, is_signed) = (u64::from(ty.bits()), ty.is_signed());
    match d.opcode() {
        "and" => lanewise(d, Bits, ty, [ty; 2], |[a, b]| a & b),
        "or" => lanewise(d, Bits, ty, [ty; 2], |[a, b]| a | b),
        "xor" => lanewise(d, Bits, ty, [ty; 2], |[a, b]| a ^ b),
        "not" => lanewise(d, Bits, ty, [ty], |[a]| !a),
        "cnot" => lanewise(d, Compare, ty, [ty], |[a]| (a == 0).into()),
        "lop3" => {
            let Some(&Form::Number(Number::Integer(table))) = d.peek(4) else {
                return Err(d.invalid("needs a constant table"));
            };
            let run = lanewise(d, Bits, ty, [ty; 3], move |inputs| {
                let term = |row: usize| {
                    (0..3).fold(u64::MAX, |term, i| term & if row >> (2 - i) & 1 == 1 { inputs[i] } else { !inputs[i] })
                };
                (0..8).filter(|row| table >> row & 1 == 1).fold(0, |result, row| result | term(row))
            });
            d.skip_operand();
            run
        }
        "shl" => lanewise(d, Bits, ty, [ty, U32], |[a, by]| a.unbounded_shl(by as u32)),
        "shr" if is_signed => {
            lanewise(d, Bits, ty, [ty, U32], move |[a, by]| (ty.extend(a) as i64 >> by.min(63)) as u64)
        }
        "shr" => lanewise(d, Bits, ty, [ty, U32], |[a, by]| a.unbounded_shr(by as u32)),
        "shf" => {
            let (is_left, limit) = (d.one_of(&["l", "r"]) == Some("l"), limit(d));
            lanewise(d, Bits, B32, [B32; 3], move |[low, high, by]| match is_left {
                true => (high << 32 | low) << limit(by) >> 32,
                false => (high << 32 | low) >> limit(by),
            })
        }
        "prmt" => permute(d),
        "popc" => lanewise(d, Arithmetic, U32, [ty], |[a]| a.count_ones().into()),
        "clz" => lanewise(d, Arithmetic, U32, [ty], move |[a]| u64::from((a & ty.mask()).leading_zeros()) + bits - 64),
        "brev" => lanewise(d, Arithmetic, ty, [ty], move |[a]| a.reverse_bits() >> (64 - bits)),
        "bfind" => {
            let gives_shift = d.take("shiftamt");
            lanewise(d, Arithmetic, U32, [ty], move |[a]| {
                let top = (if ty.integer(a) < 0 { !a } else { a } & ty.mask()).checked_ilog2().map(u64::from);
                top.map_or(u64::MAX, |top| if gives_shift { bits - 1 - top } else { top })
            })
        }
        "fns" => lanewise(d, Compare, B32, [B32; 3], |[mask, base, offset]| {
            let (offset, is_set) = (offset as i32, |bit: &u64| mask >> bit & 1 == 1);
            let skipped = (offset.unsigned_abs() as usize).saturating_sub(1);
            let found = match offset {
                _ if base > 31 => None,
                0 => Some(base).filter(is_set),
                1.. => (base..32).filter(is_set).nth(skipped),
                _ => (0..=base).rev().filter(is_set).nth(skipped),
            };
            found.unwrap_or(u64::MAX)
        }),
        "bfe" => lanewise(d, Bits, ty, [ty, U32, U32], move |[a, start, length]| {
            let (start, length) = (start & 0xff, length & 0xff);
            let kept = ones(length.min(bits.saturating_sub(start)));
            let is_negative = is_signed && length > 0 && a >> (start + length - 1).min(bits - 1) & 1 == 1;
            a.unbounded_shr(start as u32) & kept | if is_negative { !kept } else { 0 }
        }),
        "bfi" => lanewise(d, Bits, ty, [ty, ty, U32, U32], |[a, b, start, length]| {
            let field = ones(length & 0xff).unbounded_shl(start as u32 & 0xff);
            b & !field | a.unbounded_shl(start as u32 & 0xff) & field
        }),
        "szext" => {
            let limit = limit(d);
            lanewise(d, Bits, ty, [ty, U32], move |[a, width]| {
                let kept = ones(limit(width));
                if is_signed && a & (kept ^ kept >> 1) != 0 { a | !kept } else { a & kept }
            })
        }
        _ => {
            let limit = limit(d);
            lanewise(d, Arithmetic, B32, [U32; 2], move |[start, width]| ones(limit(width)) << limit(start))
        }
    }
}

/// What `.clamp` or `.wrap` makes of a count of bits.
fn limit(d: &mut Decoder) -> impl Fn(u64) -> u64 + use<> {
    let clamps = d.one_of(&["clamp", "wrap"]) == Some("clamp");
    move |count| if clamps { count.min(32) } else { count % 32 }
}

fn permute(d: &mut Decoder) -> Parsed<Run> {
    // Each mode is four selectors of the default mode.
    let mode = d.take_with(|name| match name {
        "f4e" => Some([0x3210, 0x4321, 0x5432, 0x6543]),
        "b4e" => Some([0x5670, 0x6701, 0x7012, 0x0123]),
        "rc8" => Some([0x0000, 0x1111, 0x2222, 0x3333]),
        "ecl" => Some([0x3210, 0x3211, 0x3222, 0x3333]),
        "ecr" => Some([0x0000, 0x1110, 0x2210, 0x3210]),
        "rc16" => Some([0x1010, 0x3232, 0x1010, 0x3232]),
        _ => None,
    });
    lanewise(d, Bits, B32, [Type::B32; 3], move |[a, b, selector]| {
        let (bytes, selector) =
            ((b << 32 | a).to_le_bytes(), mode.map_or(selector, |mode| mode[selector as usize % 4]));
        let pick = |nibble: u64| {
            if nibble & 8 == 0 { bytes[nibble as usize % 8] } else { (bytes[nibble as usize % 8] as i8 >> 7) as u8 }
        };
        u32::from_le_bytes([0, 4, 8, 12].map(|shift| pick(selector >> shift))).into()
    })
}
