//! A module, decoded once into operations that are ready to run.

mod body;
mod decoder;
mod detour;
mod excerpt;
mod fate;
mod lineage;
mod lines;
mod link;
mod operand;
mod scope;
mod shared;
mod source_map;

use std::sync::OnceLock;

pub(crate) use decoder::Decoder;
pub(crate) use excerpt::Excerpt;
use fate::{Fate, Purpose};
use lineage::Lineage;
pub(crate) use link::load;
pub(crate) use operand::{Address, Register, Slot, Source, Space};
use shared::SharedLayout;
use source_map::SourceMap;

use crate::check::loads::Role;
use crate::machine::{Exec, Step};
use crate::syntax::{Location, Span, Type};
use crate::{Allocation, Parameter, Site};

/// An index into [`Program::ops`].
pub(crate) type Pc = u32;

/// What an instruction does.
pub(crate) type Run = Box<dyn Fn(&mut Exec) -> Step + Send + Sync>;

/// Where each state space lies among generic addresses. An aperture, which PTX calls a window, is 2^32 bytes, as on
/// hardware.
pub(crate) mod aperture {
    pub(crate) const SHARED: u64 = 0x7f00_0000_0000;
    pub(crate) const LOCAL: u64 = 0x7f10_0000_0000;
    pub(crate) const PARAM: u64 = 0x7f20_0000_0000;
    /// A function's address is this plus its index.
    pub(crate) const CODE: u64 = 0x7f30_0000_0000;

    pub(crate) fn of(address: u64) -> u64 {
        address & !0xffff_ffff
    }
}

/// A shared address holds its CTA's rank in the cluster from this bit up.
pub(crate) const RANK_SHIFT: u32 = 24;

pub(crate) struct Program {
    pub ops: Vec<Op>,
    pub functions: Vec<Function>,
    pub entries: Vec<Entry>,
    pub variables: Vec<Allocation>,
    /// The addresses of those variables that are `.const`.
    pub constants: Vec<u64>,
    /// Whether any instruction is a [`Role::BulkLoad`].
    pub has_bulk_loads: bool,
    sources: SourceMap,
}

impl Program {
    pub(crate) fn site(&self, pc: Pc, label: String) -> Site {
        let op = &self.ops[pc as usize];
        self.sources.site(op.span, op.location, label)
    }
}

pub(crate) struct Op {
    pub guard: Option<Source>,
    pub run: Run,
    pub reads: Box<[Register]>,
    pub writes: Box<[Register]>,
    pub register_use: RegisterUse,
    /// Equal for the copies that unrolling made of one instruction, so that their findings count as one.
    pub likeness: u32,
    /// What it reads, besides its guard, can have an effect outside registers.
    pub is_sink: bool,
    pub role: Role,
    purpose: Purpose,
    /// The first and the last type among its modifiers: usually those of its result and of its inputs.
    pub types: [Option<Type>; 2],
    /// The register and the offset of its last address.
    pointer: Option<(Register, i64)>,
    /// Of a branch.
    pub target: Option<Pc>,
    /// Of what it loads, once a race has asked.
    fate: OnceLock<Fate>,
    span: Span,
    location: Option<Location>,
}

/// What an instruction does with its registers, as far as asynchronous products care.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RegisterUse {
    Uses,
    /// It only renames them, and the assembler will drop it.
    Renames,
    /// It is such a product, and makes its own checks.
    Lends,
}

#[derive(Default)]
pub(crate) struct Function {
    pub name: String,
    pub is_entry: bool,
    /// None if it is only declared.
    pub start: Option<Pc>,
    pub register_names: Vec<String>,
    /// Of its `.local` and `.param` variables.
    pub frame_bytes: u32,
    pub parameters: Vec<Slot>,
    pub results: Vec<Slot>,
    /// Once a store has asked.
    lineage: OnceLock<Lineage>,
}

pub(crate) struct Entry {
    pub name: String,
    pub function: u32,
    pub parameters: Vec<Parameter>,
    pub shared: SharedLayout,
    pub max_threads: u32,
    pub required_block: Option<[u32; 3]>,
    pub required_cluster: Option<[u32; 3]>,
}
