//! The instructions for each operation of a graph, with the accuracy that [`heedful_core::expr`] asks for.

use heedful_core::expr::{Binary, Comparison, Type, Unary};
use heedful_ptx::instruction::Number;
use heedful_ptx::{Kernel, Val, arguments};

use super::tanh;
use crate::kernels::integer;

/// A node's value for one score.
#[derive(Clone, Copy)]
pub(super) enum Value<'k> {
    Bool(Val<'k, bool>),
    Int(Val<'k, i32>),
    Float(Val<'k, f32>),
}

impl<'k> Value<'k> {
    pub(super) fn from_bits(kind: Type, bits: Val<'k, u32>) -> Self {
        match kind {
            Type::Bool => Self::Bool(bits.ne(0)),
            Type::Int => Self::Int(bits.cast()),
            Type::Float => Self::Float(bits.cast()),
        }
    }

    pub(super) fn bool(self) -> Val<'k, bool> {
        if let Self::Bool(value) = self { value } else { unreachable!("the graph is typed") }
    }

    pub(super) fn int(self) -> Val<'k, i32> {
        if let Self::Int(value) = self { value } else { unreachable!("the graph is typed") }
    }

    pub(super) fn float(self) -> Val<'k, f32> {
        if let Self::Float(value) = self { value } else { unreachable!("the graph is typed") }
    }

    /// Where the node `decides`, it is rounded correctly.
    pub(super) fn unary(self, op: Unary, decides: bool) -> Self {
        match (op, self) {
            (Unary::Not, _) => Self::Bool(!self.bool()),
            (Unary::Neg, Self::Int(x)) => Self::Int(x * -1),
            (Unary::Abs, Self::Int(x)) => Self::Int(x.abs()),
            (Unary::Neg, _) => Self::Float(-self.float()),
            (Unary::Abs, _) => Self::Float(self.float().abs()),
            (Unary::Exp2, _) => Self::Float(self.float().exp2()),
            (Unary::Log2, _) => Self::Float(self.float().log2_gradual()),
            (Unary::Sqrt, _) if decides => Self::Float(self.float().sqrt()),
            (Unary::Sqrt, _) => Self::Float(self.float().fast_sqrt()),
            (Unary::Tanh, _) => Self::Float(tanh::of_one(self.float())),
            (Unary::Sin, _) => Self::Float(self.float().sin()),
            (Unary::Cos, _) => Self::Float(self.float().cos()),
            (Unary::Floor, _) => Self::Float(self.float().floor()),
            (Unary::Round, _) => Self::Float(self.float().round_ties_even()),
            (Unary::ToFloat, _) => Self::Float(self.int().to_f32()),
            (Unary::ToInt, _) => Self::Int(self.float().to_i32()),
        }
    }

    /// Likewise.
    pub(super) fn binary(self, op: Binary, other: Self, decides: bool) -> Self {
        match (op, self) {
            (Binary::And, Self::Bool(a)) => Self::Bool(a & other.bool()),
            (Binary::Or, Self::Bool(a)) => Self::Bool(a | other.bool()),
            (Binary::Xor, Self::Bool(a)) => Self::Bool(a ^ other.bool()),
            (Binary::Add, Self::Float(a)) => Self::Float(a + other.float()),
            (Binary::Sub, Self::Float(a)) => Self::Float(a - other.float()),
            (Binary::Mul, Self::Float(a)) => Self::Float(a * other.float()),
            (Binary::Min, Self::Float(a)) => Self::Float(a.min(other.float())),
            (Binary::Max, Self::Float(a)) => Self::Float(a.max(other.float())),
            (Binary::Div, _) if decides => Self::Float(self.float() / other.float()),
            (Binary::Div, _) => Self::Float(self.float().fast_div(other.float())),
            (Binary::Add, _) => Self::Int(self.int() + other.int()),
            (Binary::Sub, _) => Self::Int(self.int() - other.int()),
            (Binary::Mul, _) => Self::Int(self.int() * other.int()),
            (Binary::Min, _) => Self::Int(self.int().min(other.int())),
            (Binary::Max, _) => Self::Int(self.int().max(other.int())),
            (Binary::And, _) => Self::Int(self.int() & other.int()),
            (Binary::Or, _) => Self::Int(self.int() | other.int()),
            (Binary::Xor, _) => Self::Int(self.int() ^ other.int()),
            (Binary::Shl, _) => Self::Int(self.int() << other.int()),
            (Binary::Shr, _) => Self::Int(self.int() >> other.int()),
            (Binary::FloorDiv | Binary::Mod, _) => {
                Self::Int(quotient_or_rest(op, self.int(), other.int(), floor_div(self.int(), other.int())))
            }
        }
    }

    pub(super) fn compare(self, comparison: Comparison, other: Self) -> Self {
        fn holds<'k, T: Number>(comparison: Comparison, a: Val<'k, T>, b: Val<'k, T>) -> Val<'k, bool> {
            match comparison {
                Comparison::Lt => a.lt(b),
                Comparison::Le => a.le(b),
                Comparison::Eq => a.eq(b),
                Comparison::Ne => !a.eq(b),
            }
        }
        Self::Bool(match self {
            Self::Float(a) => holds(comparison, a, other.float()),
            Self::Int(_) | Self::Bool(_) => holds(comparison, self.int(), other.int()),
        })
    }

    pub(super) fn select(self, yes: Self, no: Self) -> Self {
        let holds = self.bool();
        match yes {
            Self::Bool(yes) => Self::Bool(holds & yes | !holds & no.bool()),
            Self::Int(yes) => Self::Int(holds.select(yes, no.int())),
            Self::Float(yes) => Self::Float(holds.select(yes, no.float())),
        }
    }
}

/// `op` is a division or a remainder.
pub(super) fn quotient_or_rest<'k>(
    op: Binary,
    a: Val<'k, i32>,
    b: Val<'k, i32>,
    quotient: Val<'k, i32>,
) -> Val<'k, i32> {
    if op == Binary::Mod { b.eq(0).select(0, a - quotient * b) } else { quotient }
}

/// By a divisor that the host does not know. The instruction is undefined for 0, and may overflow for −1.
fn floor_div<'k>(a: Val<'k, i32>, b: Val<'k, i32>) -> Val<'k, i32> {
    let is_special = b.eq(0) | b.eq(-1);
    let divisor = is_special.select::<i32>(1, b);
    let truncated = a / divisor;
    let rounds_up = (truncated * divisor).ne(a) & (a ^ divisor).lt(0);
    is_special.select(a * b, truncated - rounds_up.select::<i32>(1, 0))
}

arguments! {
    /// A divisor of any sign.
    pub(super) struct Divisor => DivisorInKernel {
        sign: i32,
        magnitude: integer::Divisor,
    }
}

impl Divisor {
    pub(super) fn new(divisor: i32) -> Self {
        Self { sign: divisor.signum(), magnitude: integer::Divisor::new(divisor.unsigned_abs().max(1)) }
    }

    pub(super) fn constant(self, k: &Kernel) -> DivisorInKernel<'_> {
        DivisorInKernel { sign: k.value(self.sign), magnitude: self.magnitude.constant(k) }
    }
}

impl<'k> DivisorInKernel<'k> {
    /// Rounds down. Below zero that is the complement of the complement's quotient.
    pub(super) fn divide(&self, dividend: Val<'k, i32>) -> Val<'k, i32> {
        let signed = dividend * self.sign;
        // The negative of the lowest number wraps, and stands for 2³¹.
        let complement = (signed.lt(0) & signed.ne(self.sign & i32::MIN)).select::<i32>(-1, 0);
        self.magnitude.quotient(signed ^ complement) ^ complement
    }
}
