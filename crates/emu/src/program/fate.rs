//! What becomes of a loaded value, as far as the text shows. Some loads race by design, and this tells them apart.

use foldhash::{HashMap, HashSet};

use super::{Op, Pc, Program, Register, Source};
use crate::syntax::Instruction;

/// What an instruction does with the values that it reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// It is an atomic compare-and-swap.
    Swap,
    /// It passes them to a function.
    Argument,
    Other,
}

impl Purpose {
    pub(super) fn of(instruction: &Instruction) -> Self {
        let has = |stem| instruction.modifiers.iter().any(|modifier| modifier.starts_with(stem));
        match instruction.opcode {
            "atom" if has("cas") => Self::Swap,
            "st" if has("param") => Self::Argument,
            _ => Self::Other,
        }
    }
}

/// Where a value, and all that is computed from it in registers, ends up.
pub(super) struct Fate {
    reaches_swap: bool,
    reaches_call: bool,
    /// The predicate that guards every store and branch which it reaches, if one does.
    sole_guard: Option<Register>,
}

impl Op {
    fn guard_register(&self) -> Option<Register> {
        if let Some(Source::Register(register)) = self.guard { Some(register) } else { None }
    }
}

impl Program {
    /// Whether `load` is the first guess of a compare-and-swap loop, which puts right whatever `atomic` spoils.
    pub(crate) fn is_guess(&self, load: Pc, atomic: Pc) -> bool {
        let fate = self.fate(load);
        // In a debug build, the swap is in a function of its own.
        fate.reaches_swap || fate.reaches_call && self.ops[atomic as usize].purpose == Purpose::Swap
    }

    /// Whether `store` writes back to where `load` read, and threads that skip it have no use for what they loaded.
    pub(crate) fn is_update_in_place(&self, load: Pc, store: Pc) -> bool {
        let (reads, store) = (&self.ops[load as usize].reads, &self.ops[store as usize]);
        let shares_address = reads.iter().any(|register| register.ty.bits() == 64 && store.reads.contains(register));
        shares_address && store.guard_register().is_some_and(|guard| self.fate(load).sole_guard == Some(guard))
    }

    fn fate(&self, load: Pc) -> &Fate {
        self.ops[load as usize].fate.get_or_init(|| {
            let users = self.users(load);
            let reaches = |purpose| users.iter().any(|op| op.purpose == purpose);
            let mut guards = users.iter().filter(|op| op.writes.is_empty()).map(|op| op.guard_register());
            let sole_guard = guards.next().flatten().filter(|first| guards.all(|guard| guard == Some(*first)));
            Fate { reaches_swap: reaches(Purpose::Swap), reaches_call: reaches(Purpose::Argument), sole_guard }
        })
    }

    /// The instructions of its function that may read what `load` gave, or something computed from that.
    fn users(&self, load: Pc) -> Vec<&Op> {
        let starts = || self.functions.iter().filter_map(|function| function.start);
        let start = starts().filter(|&start| start <= load).max().unwrap_or(0) as usize;
        let end = starts().filter(|&start| start > load).min().map_or(self.ops.len(), |end| end as usize);
        let mut readers = HashMap::<u32, Vec<usize>>::default();
        for (pc, op) in self.ops.iter().enumerate().take(end).skip(start) {
            op.reads.iter().for_each(|register| readers.entry(register.index).or_default().push(pc));
        }
        let (mut found, mut pending) = (HashSet::default(), vec![load as usize]);
        while let Some(pc) = pending.pop() {
            let next = self.ops[pc].writes.iter().filter_map(|register| readers.remove(&register.index)).flatten();
            pending.extend(next.filter(|&user| found.insert(user)));
        }
        found.into_iter().map(|pc| &self.ops[pc]).collect()
    }
}
