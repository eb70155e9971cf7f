//! What names mean inside a function.

use std::rc::Rc;

use foldhash::HashMap;

use super::{Pc, Register};
use crate::syntax::{Parsed, Rejection, Span, Storage, Type, Variable};

/// A warp keeps about 300 bytes for each.
const MAX_REGISTERS: usize = 1 << 18;
/// What a thread of a GPU may have.
const MAX_FRAME_BYTES: u64 = 512 << 10;

#[derive(Clone, Debug)]
pub(super) enum Symbol {
    /// A register that is given its indices when it is first used.
    Declared {
        ty: Type,
        components: u32,
    },
    /// The first component, and how many there are.
    Register(Register, u32),
    /// Something whose address is known: a global variable, or a kernel's parameter.
    Fixed {
        address: u64,
        element_bytes: u32,
    },
    Shared {
        index: u32,
        element_bytes: u32,
    },
    Frame {
        offset: u32,
        bytes: u32,
        element_bytes: u32,
    },
    Function(u32),
    Label(Pc),
    Targets(Rc<[String]>),
}

#[derive(Default)]
pub(super) struct Scope<'a> {
    pub symbols: HashMap<&'a str, Symbol>,
    /// `name<N>`.
    ranges: HashMap<&'a str, (u64, Symbol)>,
}

#[derive(Default)]
pub(super) struct Scopes<'a> {
    pub stack: Vec<Scope<'a>>,
    pub register_names: Vec<String>,
    pub frame_bytes: u32,
}

impl<'a> Scopes<'a> {
    pub(super) fn define(&mut self, name: &'a str, symbol: Symbol) {
        if let Some(scope) = self.stack.last_mut() {
            scope.symbols.insert(name, symbol);
        }
    }

    /// Declares a register, or a variable in the frame.
    pub(super) fn declare(&mut self, variable: &Variable<'a>) -> Parsed<()> {
        let Variable { name, span, ty, .. } = *variable;
        if variable.storage == Storage::Register {
            // A register of 128 bits is kept as a vector of its halves.
            let (ty, components) = if ty == Type::B128 { (Type::B64, 2) } else { (ty, variable.components as u32) };
            let symbol = Symbol::Declared { ty, components };
            match (variable.range, self.stack.last_mut()) {
                (Some(count), Some(scope)) => drop(scope.ranges.insert(name, (count, symbol))),
                _ => self.define(name, symbol),
            }
            return Ok(());
        }
        let offset = u64::from(self.frame_bytes).next_multiple_of(variable.alignment);
        if offset.saturating_add(variable.bytes()) > MAX_FRAME_BYTES {
            let message = format!("`{name}` takes a thread's local memory past its limit of {MAX_FRAME_BYTES} bytes");
            return Err(Rejection::invalid(span, message));
        }
        let (offset, bytes) = (offset as u32, variable.bytes() as u32);
        self.frame_bytes = offset + bytes;
        self.define(name, Symbol::Frame { offset, bytes, element_bytes: ty.bytes() as u32 });
        Ok(())
    }

    /// Never [`Symbol::Declared`].
    pub(super) fn find(&mut self, name: &'a str, span: Span) -> Parsed<Option<Symbol>> {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit()).len();
        for scope in self.stack.iter_mut().rev() {
            let in_range = |split: usize| {
                let (count, symbol) = scope.ranges.get(&name[..split])?;
                (name[split..].parse::<u64>().ok()? < *count).then_some(symbol)
            };
            let digits = stem.max(name.len().saturating_sub(10))..name.len();
            match scope.symbols.get(name).or_else(|| digits.into_iter().find_map(in_range)).cloned() {
                Some(Symbol::Declared { ty, components }) => {
                    if self.register_names.len() >= MAX_REGISTERS {
                        let message = format!("a function with more than {MAX_REGISTERS} registers is not modelled");
                        return Err(Rejection::unsupported(span, message));
                    }
                    let symbol = Symbol::Register(Register { index: self.register_names.len() as u32, ty }, components);
                    self.register_names.extend((0..components).map(|_| name.to_owned()));
                    scope.symbols.insert(name, symbol.clone());
                    return Ok(Some(symbol));
                }
                Some(symbol) => return Ok(Some(symbol)),
                None => {}
            }
        }
        Ok(None)
    }
}
