//! A graph's values for one score, in f64, each with a bound on how far an honest kernel's lies from it.
//!
//! This is the accuracy that each device's lowering owes. With `u` the roundoff of f32:
//!
//! | Operation | Error |
//! |---|---|
//! | `+`, `−`, `·`, conversion | `2u` relative, which allows fused and regrouped forms |
//! | `/`, `sqrt` | `8u` relative |
//! | `exp2` | `32u` relative |
//! | `log2`, `tanh` | `32u` relative and `8u` absolute |
//! | `sin`, `cos` | `16u · max(1, |x|)` absolute |
//!
//! Where a node [decides](Graph::decides), the first two rows are rounded correctly.

use super::{Binary, Graph, Id, Input, Node, Type, Unary, resolve_index};
use crate::{DType, Extras, Options, Tensor, View};

/// The error of a value that could be anything. It is finite, so that it can be multiplied by zero.
const UNKNOWN: f64 = 1e30;

/// An integer is exact in an f64, and a bool is 0 or 1. Those have an error only if a float's error may change them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Bounded {
    pub value: f64,
    pub error: f64,
}

impl Bounded {
    pub(crate) fn exact(value: impl Into<f64>) -> Self {
        Self { value: value.into(), error: 0.0 }
    }

    fn doubtful_if(value: impl Into<f64>, is_doubtful: bool) -> Self {
        Self { value: value.into(), error: if is_doubtful { UNKNOWN } else { 0.0 } }
    }

    /// A function that never falls.
    fn through(self, function: fn(f64) -> f64) -> Self {
        let Self { value: x, error } = self;
        let (value, [least, most]) = (function(x), [x - error, x + error].map(function));
        Self {
            value,
            error: if error == 0.0 {
                0.0
            } else if least.is_nan() {
                UNKNOWN
            } else {
                (most - value).max(value - least)
            },
        }
    }

    /// With these multiples of the roundoff, relative and absolute.
    fn rounded(self, relative: f64, absolute: f64) -> Self {
        let own = (relative * (self.value.abs() + self.error) + absolute) * DType::F32.roundoff();
        let flushed = (self.value.abs() + self.error).min(f32::MIN_POSITIVE.into());
        Self { error: self.error + own + flushed, ..self }
    }

    fn rounded_as(self, relative: f64, is_correctly: bool) -> Self {
        if is_correctly && self.error == 0.0 { Self::exact(self.value as f32) } else { self.rounded(relative, 0.0) }
    }

    /// What overflows f32 is infinite in a kernel, and has no error to speak of.
    fn within_f32(self) -> Self {
        let narrowed = self.value as f32;
        if narrowed.is_finite() { Self { error: self.error.min(UNKNOWN), ..self } } else { Self::exact(narrowed) }
    }
}

/// The values of the nodes that were asked for.
pub(crate) struct Values(Vec<Bounded>);

impl Values {
    /// `order` is from [`Graph::needed`].
    pub(crate) fn of(
        graph: &Graph,
        order: &[Id],
        options: &Options,
        extras: &Extras<View<'_>>,
        input: impl Fn(Input) -> Bounded,
    ) -> Self {
        let mut values = Self(vec![Bounded::default(); graph.ids().len()]);
        for &id in order {
            let (kind, decides) = (graph.type_of(id), graph.decides(id));
            values.0[id.index()] = match graph.node(id) {
                Node::Input(which) => input(which),
                Node::Constant(kind, bits) => from_bits(kind, bits),
                Node::Argument(kind, argument) => from_bits(kind, argument.bits(options)),
                Node::Load(_, tensor, indices) => values.load(extras.get(tensor).expect("it was validated"), indices),
                Node::Unary(op, a) => unary(op, kind, values.get(a), decides),
                Node::Binary(op, a, b) => binary(op, kind, values.get(a), values.get(b), decides),
                Node::Compare(comparison, a, b) => {
                    let (a, b) = (values.get(a), values.get(b));
                    let error = a.error + b.error;
                    let is_close = error > 0.0 && (a.value - b.value).abs() <= error;
                    Bounded::doubtful_if(comparison.holds(a.value, b.value), is_close)
                }
                Node::Select(condition, a, b) => select(values.get(condition), values.get(a), values.get(b)),
            }
            .within_f32();
        }
        values
    }

    pub(crate) fn get(&self, id: Id) -> Bounded {
        self.0[id.index()]
    }

    /// The element that a load reads in a tensor of this shape.
    pub(crate) fn element(&self, indices: [Id; 4], shape: [usize; 4]) -> [usize; 4] {
        std::array::from_fn(|axis| resolve_index(self.get(indices[axis]).value as i32, shape[axis]))
    }

    fn load(&self, tensor: &View<'_>, indices: [Id; 4]) -> Bounded {
        let value = tensor.get_exactly(self.element(indices, tensor.layout().shape()));
        Bounded::doubtful_if(value, indices.iter().any(|&index| self.get(index).error > 0.0))
    }
}

fn from_bits(kind: Type, bits: u32) -> Bounded {
    match kind {
        Type::Float => Bounded::exact(f32::from_bits(bits)),
        Type::Int | Type::Bool => Bounded::exact(bits.cast_signed()),
    }
}

fn select(condition: Bounded, a: Bounded, b: Bounded) -> Bounded {
    let (chosen, other) = if condition.value != 0.0 { (a, b) } else { (b, a) };
    let apart = (chosen.value - other.value).abs() + other.error;
    if condition.error == 0.0 { chosen } else { Bounded { error: chosen.error.max(apart.min(UNKNOWN)), ..chosen } }
}

fn unary(op: Unary, kind: Type, x: Bounded, decides: bool) -> Bounded {
    let with = |value: f64| Bounded { value, ..x };
    let wave = |value: f64| Bounded { value, error: x.error.min(2.0) }.rounded(0.0, 16.0 * x.value.abs().max(1.0));
    match op {
        Unary::Not => with(1.0 - x.value),
        Unary::Neg if kind == Type::Int => with((x.value as i32).wrapping_neg().into()),
        Unary::Abs if kind == Type::Int => with((x.value as i32).wrapping_abs().into()),
        Unary::Neg => with(-x.value),
        Unary::Abs => with(x.value.abs()),
        Unary::Exp2 => x.through(f64::exp2).rounded(32.0, 0.0),
        Unary::Log2 => x.through(f64::log2).rounded(32.0, 8.0),
        Unary::Sqrt => x.through(f64::sqrt).rounded_as(8.0, decides),
        Unary::Tanh => x.through(f64::tanh).rounded(32.0, 8.0),
        Unary::Sin => wave(x.value.sin()),
        Unary::Cos => wave(x.value.cos()),
        Unary::Floor => x.through(f64::floor),
        Unary::Round => x.through(f64::round_ties_even),
        Unary::ToFloat => x.rounded_as(2.0, decides || x.value.abs() <= f64::from(1 << f32::MANTISSA_DIGITS)),
        Unary::ToInt => x.through(|x| (x as i32).into()),
    }
}

fn binary(op: Binary, kind: Type, a: Bounded, b: Bounded, decides: bool) -> Bounded {
    if kind != Type::Float {
        return Bounded::doubtful_if(op.of_ints(a.value as i32, b.value as i32), a.error + b.error > 0.0);
    }
    // A fused form does not round an operand, and a regrouped one rounds another sum of the same terms.
    let sum = |value: f64| Bounded { value, error: a.error + b.error }.rounded_as(2.0, decides);
    let extreme = |pick: fn(f64, f64) -> f64| {
        let value = pick(a.value, b.value);
        let [least, most] = [-1.0, 1.0].map(|sign| pick(a.value + sign * a.error, b.value + sign * b.error));
        Bounded { value, error: (most - value).max(value - least) }
    };
    match op {
        Binary::Add => sum(a.value + b.value),
        Binary::Sub => sum(a.value - b.value),
        Binary::Mul => {
            let error = a.value.abs() * b.error + b.value.abs() * a.error + a.error * b.error;
            Bounded { value: a.value * b.value, error }.rounded_as(2.0, decides)
        }
        Binary::Div => {
            let (value, least) = (a.value / b.value, b.value.abs() - b.error);
            let error = if least > 0.0 { (a.error + value.abs() * b.error) / least } else { UNKNOWN };
            Bounded { value, error }.rounded_as(8.0, decides)
        }
        Binary::Min => extreme(f64::min),
        Binary::Max => extreme(f64::max),
        Binary::FloorDiv | Binary::Mod | Binary::And | Binary::Or | Binary::Xor | Binary::Shl | Binary::Shr => {
            unreachable!("{op:?} gives no float")
        }
    }
}
