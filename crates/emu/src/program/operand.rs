//! Decoded operands.

use crate::machine::Special;
use crate::syntax::Type;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Register {
    /// Among those of its function.
    pub index: u32,
    pub ty: Type,
}

/// Something that gives each lane a value.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Register(Register),
    Not(Register),
    Constant(u64),
    /// With its axis.
    Special(Special, u8),
    /// The address of one of the module's `.shared` variables, plus an offset.
    Shared(u32, i32),
    /// The address of this byte of the function's frame.
    Local(i64),
}

#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub space: Space,
    pub base: Source,
    pub offset: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Generic,
    Global,
    Const,
    /// `.shared::cta`.
    Shared,
    /// `.shared::cluster`.
    Cluster,
    Local,
    Param,
}

/// Where an argument or a result of a call is kept.
#[derive(Clone, Copy)]
pub(crate) enum Slot {
    Value(Source),
    Frame { offset: u32, bytes: u32 },
}
