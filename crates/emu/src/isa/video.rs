//! The video instructions that work on the two halves or the four bytes of a word.

use super::lanewise::{Flow::Arithmetic, lanewise};
use crate::program::{Decoder, Run};
use crate::syntax::{Form, Parsed, Type};

/// Selectors that rearrange the parts are not modelled.
pub(super) fn decode(d: &mut Decoder) -> Parsed<Run> {
    let (name, count) = d.opcode().split_at(d.opcode().len() - 1);
    let operation: fn(i128, i128) -> i128 = match name {
        "vadd" => |a, b| a + b,
        "vsub" => |a, b| a - b,
        "vavrg" => |a, b| (a + b + i128::from(a + b >= 0)) >> 1,
        "vabsdiff" => |a, b| (a - b).abs(),
        "vmin" => i128::min,
        _ => i128::max,
    };
    let [unsigned, signed] = if count == "4" { [Type::U8, Type::S8] } else { [Type::U16, Type::S16] };
    let mut part = || d.ty().map(|ty| if ty.is_signed() { signed } else { unsigned });
    let (result, left, right) = (part()?, part()?, part()?);
    let (saturates, sums) = (d.take("sat"), d.take("add"));
    if (0..4).any(|operand| matches!(d.peek(operand), Some(Form::Name { component: Some(_), .. }))) {
        return Err(d.unsupported());
    }
    lanewise(d, Arithmetic, Type::B32, [Type::B32; 3], move |[a, b, c]| {
        (0..32).step_by(result.bits() as usize).fold(if sums { c } else { 0 }, |word, shift| {
            let exact = operation(left.integer(a >> shift), right.integer(b >> shift));
            let bits = if saturates { result.saturate(exact) } else { exact as u64 };
            if sums { word.wrapping_add(bits) } else { word | (bits & result.mask()) << shift }
        })
    })
}
