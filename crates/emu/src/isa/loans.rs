//! The registers that asynchronous products have borrowed, and the fences that must come before.

use crate::check::clock::Time;
use crate::machine::Exec;
use crate::program::{Op, Pc, Register, RegisterUse};
use crate::{Kind, Severity};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Part {
    #[default]
    Operand,
    Accumulator {
        columns: u16,
    },
    /// A copy of an accumulator, which the assembler will make the same register.
    Alias,
}

#[derive(Clone, Copy, Default)]
struct Record {
    /// The last product that borrowed the register, and its instruction.
    product: (Time, Pc),
    part: Part,
    /// The last read and the last write by anything else.
    touches: [Touch; 2],
}

#[derive(Clone, Copy, Default)]
struct Touch {
    /// How many came before.
    fences: u32,
    pc: Pc,
    /// Where a branch since the last fence would have jumped, to pass over it.
    skipped_to: Option<Pc>,
}

/// One warp's.
#[derive(Default)]
pub(super) struct Loans {
    records: Vec<Record>,
    /// The last product that has been waited for.
    completed: Time,
    fences: u32,
    /// There has been a fence since the last commit.
    is_fenced: bool,
    /// The targets of the branches since the last fence that still lie ahead, with the innermost last.
    skips: Vec<Pc>,
}

impl Loans {
    pub(super) fn fence(&mut self) {
        (self.fences, self.is_fenced) = (self.fences.saturating_add(1), true);
        self.skips.clear();
    }

    pub(super) fn commit(&mut self) {
        self.is_fenced = false;
    }

    pub(super) fn complete(&mut self, time: Time) {
        self.completed = self.completed.max(time);
    }

    /// That of the instruction at `pc`, which may follow a branch to a `passed` target.
    fn touch(&mut self, pc: Pc, passed: Option<Pc>) -> Touch {
        while self.skips.pop_if(|target| *target <= pc).is_some() {}
        let outer = self.skips.last().copied().unwrap_or(Pc::MAX);
        self.skips.extend(passed.filter(|&target| self.is_fenced && pc < target && target < outer));
        Touch { fences: self.fences, pc, skipped_to: self.skips.last().copied() }
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.fences > 0
    }
}

fn record<'e>(x: &'e mut Exec, register: Register) -> &'e mut Record {
    let slot = x.slot(register);
    let records = &mut x.warp.units.loans.records;
    if records.len() <= slot {
        records.resize(slot + 1, Record::default());
    }
    &mut records[slot]
}

/// Checks an ordinary instruction's registers against the products in flight.
pub(super) fn watch(x: &mut Exec, op: &Op) {
    if op.register_use == RegisterUse::Lends {
        return;
    }
    // A branch that no lane takes is not watched, so it is found from the instruction after it.
    let passed = x.context.program.ops[..x.pc as usize].last().and_then(|before| before.target);
    let (completed, touch) = (x.warp.units.loans.completed, x.warp.units.loans.touch(x.pc, passed));
    let mut renamed = None;
    for &register in &op.reads {
        let record = record(x, register);
        record.touches[0] = touch;
        if record.product.0 > completed && record.part != Part::Operand {
            let product = record.product;
            match op.register_use {
                RegisterUse::Renames => renamed = Some(product),
                _ => report_use(x, register, product.1, "reads"),
            }
        }
    }
    for &register in &op.writes {
        let record = record(x, register);
        let (product, is_lent) = (record.product, record.product.0 > completed && record.part != Part::Alias);
        record.touches[1] = touch;
        match renamed {
            Some(_) if is_lent => {}
            Some(product) => (record.product, record.part) = (product, Part::Alias),
            None if is_lent => report_use(x, register, product.1, "writes"),
            None => record.product.0 = 0,
        }
    }
}

#[cold]
fn report_use(x: &mut Exec, register: Register, product: Pc, action: &str) {
    x.report_at(Kind::Race, Severity::Error, [product; 2], |x| {
        let label = format!("{} {action} `{}`", x.who(x.lanes), x.register_name(register));
        x.description("a register is used while a `wgmma` that has it may still be running", label)
            .site(product, "this product has not been waited for")
            .help("put `wgmma.commit_group` and `wgmma.wait_group` between the two")
    });
}

/// Lends registers to the product of this `time`.
pub(super) fn lend(x: &mut Exec, registers: &[Register], part: Part, time: Time) {
    let Loans { completed, fences, is_fenced, .. } = x.warp.units.loans;
    if fences == 0 {
        x.error(Kind::Race, |x| {
            x.description(
                "a warp's first `wgmma` has no `wgmma.fence` before it",
                format!("issued by {}", x.who(x.lanes)),
            )
        });
        x.warp.units.loans.fence();
    }
    for &register in registers {
        let pc = x.pc;
        let record = record(x, register);
        let old = std::mem::replace(record, Record { product: (time, pc), part, touches: Default::default() });
        let is_chained = old.part == part || old.part == Part::Alias && part != Part::Operand;
        if old.product.0 > completed && !is_chained {
            report_use(x, register, old.product.1, "lends another product");
        }
        // Compilers sink arithmetic and moves past a fence, and the assembler then puts in another. What lies under a
        // branch of its own was written there.
        let may_have_sunk = |touch: &Touch| is_fenced && touch.skipped_to.is_none_or(|target| target > pc);
        let touches = old.touches.into_iter().skip(usize::from(part == Part::Operand));
        if let Some(touch) = touches.rev().find(|touch| fences > 0 && touch.fences == fences && !may_have_sunk(touch)) {
            x.error(Kind::Race, |x| {
                x.description(
                    "a `wgmma` takes a register that was used since the last `wgmma.fence`",
                    format!("it takes `{}`", x.register_name(register)),
                )
                .site(touch.pc, "which was used here")
                .help("put `wgmma.fence` between the two")
            });
        }
    }
}
