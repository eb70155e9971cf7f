//! The operations that a device must lower, and what each means.
//!
//! Integers are i32 and wrap. Floats are f32, and [`evaluate`](super::evaluate) has the error that each operation is
//! allowed.

#![expect(missing_docs, reason = "the names are the usual ones")]

use crate::Extra;

/// A node's place in its graph. Operands come before their users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub(super) u32);

impl Id {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    Bool,
    Int,
    Float,
}

/// What a kernel knows of a score. All but the first are integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    /// `scale · q·k`.
    Score,
    /// The sequence's number, which is the batch entry unless sequences are packed.
    Sequence,
    /// The query head.
    Head,
    /// Counted from the sequence's first.
    Query,
    /// Counted from the sequence's first, after any left padding.
    Key,
    /// The key at which the query stands, by the anchor.
    Position,
    /// The batch entry in q.
    Batch,
    /// The query's place along the length of q.
    Row,
    /// The key's slot.
    Slot,
}

/// A scalar that each call gives anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Argument {
    Softcap,
    /// The soft cap's reciprocal.
    OverSoftcap,
    OfScoreMod(u8),
    OfMaskMod(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    /// Of a bool.
    Not,
    /// Of an integer or a float, like `Abs`.
    Neg,
    Abs,
    Exp2,
    Log2,
    Sqrt,
    Tanh,
    Sin,
    Cos,
    Floor,
    /// Ties go to the even integer.
    Round,
    ToFloat,
    /// Towards zero. It saturates, and NaN gives 0.
    ToInt,
}

/// Both operands have the type of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Of floats.
    Div,
    /// Of integers, rounding down as Python does. A divisor of 0 gives 0.
    FloorDiv,
    /// Of integers, with the divisor's sign. A divisor of 0 gives 0.
    Mod,
    /// With a NaN, this and `Max` give either operand.
    Min,
    Max,
    /// Of bools or integers, like the next two.
    And,
    Or,
    Xor,
    /// A count outside `0..32` shifts every bit out, here and in `Shr`.
    Shl,
    /// It keeps the sign.
    Shr,
}

/// Of two integers or two floats. Only `Ne` holds for a NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Comparison {
    Lt,
    Le,
    Eq,
    Ne,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    Input(Input),
    /// The bits of an f32 or an i32, or 0 or 1.
    Constant(Type, u32),
    Argument(Type, Argument),
    /// An element of a tensor, at indices that [`resolve_index`] keeps inside it. Floats are widened.
    Load(Type, Extra, [Id; 4]),
    Unary(Unary, Id),
    Binary(Binary, Id, Id),
    Compare(Comparison, Id, Id),
    /// The second if the first holds, and else the third.
    Select(Id, Id, Id),
}

/// Where a load reads along an axis that is not empty. A negative index counts from the end, as in Python, and what is
/// still outside is clamped. So an axis of size 1 broadcasts.
#[inline]
pub fn resolve_index(index: i32, size: usize) -> usize {
    let (index, size) = (i64::from(index), size as i64);
    (if index < 0 { index + size } else { index }).clamp(0, size - 1) as usize
}

impl Node {
    pub fn operands(mut self) -> impl Iterator<Item = Id> {
        let (mut operands, mut count) = ([Id(0); 4], 0);
        self.for_each_operand(|&mut id| (operands[count], count) = (id, count + 1));
        operands.into_iter().take(count)
    }

    pub(super) fn for_each_operand(&mut self, visit: impl FnMut(&mut Id)) {
        match self {
            Self::Input(_) | Self::Constant(..) | Self::Argument(..) => {}
            Self::Load(_, _, indices) => indices.iter_mut().for_each(visit),
            Self::Unary(_, a) => [a].into_iter().for_each(visit),
            Self::Binary(_, a, b) | Self::Compare(_, a, b) => [a, b].into_iter().for_each(visit),
            Self::Select(condition, a, b) => [condition, a, b].into_iter().for_each(visit),
        }
    }
}

impl Binary {
    /// On integers, or on bools as 0 and 1.
    #[inline(always)]
    pub fn of_ints(self, a: i32, b: i32) -> i32 {
        let rounds_up = || a.wrapping_rem(b) != 0 && (a < 0) != (b < 0);
        match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Div => unreachable!("only floats are divided exactly"),
            Self::FloorDiv | Self::Mod if b == 0 => 0,
            Self::FloorDiv => a.wrapping_div(b) - i32::from(rounds_up()),
            Self::Mod => a.wrapping_rem(b) + if rounds_up() { b } else { 0 },
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
            Self::Shl => a.unbounded_shl(b.cast_unsigned()),
            Self::Shr => a.unbounded_shr(b.cast_unsigned()),
        }
    }
}

impl Comparison {
    #[inline(always)]
    pub fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        match self {
            Self::Lt => a < b,
            Self::Le => a <= b,
            Self::Eq => a == b,
            Self::Ne => a != b,
        }
    }
}
