//! Branches and loops that run on the GPU.

use std::ops::Range;

use super::{Number, Operand, Val};
use crate::kernel::{Kernel, Label, emit};

/// What a branch tests: any `Val<bool>`, or one that is promised to be [`uniform`](Val::uniform).
#[derive(Clone, Copy)]
pub struct Condition<'k> {
    holds: Val<'k, bool>,
    uniform: bool,
}

impl<'k> From<Val<'k, bool>> for Condition<'k> {
    fn from(holds: Val<'k, bool>) -> Self {
        Self { holds, uniform: false }
    }
}

impl<'k> Val<'k, bool> {
    /// Promises that all lanes of a warp agree, so that a branch needs no code to bring them together again.
    pub fn uniform(self) -> Condition<'k> {
        Condition { holds: self, uniform: true }
    }
}

impl Condition<'_> {
    #[track_caller]
    fn unless_go_to(self, label: Label) {
        emit!(self.holds.kernel(), "@!{} bra{} {label}", self.holds, if self.uniform { ".uni" } else { "" });
    }
}

/// The end of an [`if_`](Kernel::if_), which may go on with [`otherwise`](Self::otherwise).
pub struct If<'k> {
    kernel: &'k Kernel,
    end: Label,
}

impl If<'_> {
    /// Runs `body` in the threads where the condition did not hold.
    #[track_caller]
    pub fn otherwise(mut self, body: impl FnOnce()) {
        let start = std::mem::replace(&mut self.end, self.kernel.label());
        emit!(self.kernel, "bra {}", self.end);
        self.kernel.place(start);
        body();
    }
}

impl Drop for If<'_> {
    fn drop(&mut self) {
        self.kernel.place(self.end);
    }
}

/// The end of a [`block`](Kernel::block).
pub struct Exit(Label);

impl Exit {
    /// Leaves the block.
    #[track_caller]
    pub fn take(&self, kernel: &Kernel) {
        emit!(kernel, "bra.uni {}", self.0);
    }

    /// Leaves the block in the threads where `condition` holds.
    #[track_caller]
    pub fn take_if<'k>(&self, condition: impl Into<Condition<'k>>) {
        let condition = condition.into();
        Condition { holds: !condition.holds, ..condition }.unless_go_to(self.0);
    }
}

impl Kernel {
    /// Ends this thread.
    #[track_caller]
    pub fn exit(&self) {
        emit!(self, "exit");
    }

    /// Runs `body`, which may leave early.
    pub fn block(&self, body: impl FnOnce(&Exit)) {
        let end = Exit(self.label());
        body(&end);
        self.place(end.0);
    }

    /// Runs `body` in the threads where `condition` holds.
    #[track_caller]
    pub fn if_<'k>(&'k self, condition: impl Into<Condition<'k>>, body: impl FnOnce()) -> If<'k> {
        let end = self.label();
        condition.into().unless_go_to(end);
        body();
        If { kernel: self, end }
    }

    /// Runs `body` for as long as `condition` holds.
    #[track_caller]
    pub fn while_<'k, C: Into<Condition<'k>>>(&'k self, condition: impl FnOnce() -> C, body: impl FnOnce()) {
        self.while_let(|| (condition(), ()), |()| body());
    }

    /// Runs `body` for every `step`th number of `range`.
    #[track_caller]
    pub fn for_<'k, T: Number>(
        &'k self,
        range: Range<Val<'k, T>>,
        step: impl Operand<T>,
        body: impl FnOnce(Val<'k, T>),
    ) {
        let (counter, top, end) = (self.var(range.start), self.label(), self.label());
        self.place(top);
        let current = counter.get();
        Condition::from(current.lt(range.end)).unless_go_to(end);
        body(current);
        counter.set(current.binary::<T, T>(format_args!("add.{}", T::TYPE), step));
        emit!(self, "bra {top}");
        self.place(end);
    }

    /// Runs `body` for every `step`th number from 0 to below `end`, in a loop that the assembler must not unroll.
    #[track_caller]
    pub fn for_rolled<'k>(&'k self, end: i32, step: i32, body: impl FnOnce(Val<'k, i32>)) {
        let (counter, top) = (self.var(0), self.label());
        self.place(top);
        emit!(self, ".pragma \"nounroll\"");
        body(counter.get());
        counter.set(counter.get() + step);
        counter.get().ge(end).uniform().unless_go_to(top);
    }

    /// Like [`while_`](Self::while_), where the test also yields something for the body.
    #[track_caller]
    pub fn while_let<'k, C: Into<Condition<'k>>, T>(&'k self, next: impl FnOnce() -> (C, T), body: impl FnOnce(T)) {
        let (top, end) = (self.label(), self.label());
        self.place(top);
        let (condition, item) = next();
        condition.into().unless_go_to(end);
        body(item);
        emit!(self, "bra {top}");
        self.place(end);
    }
}
