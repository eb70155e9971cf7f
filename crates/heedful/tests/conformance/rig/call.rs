//! A case with its memory: what a subject runs, and what is verified afterwards.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fmt, slice};

use heedful::check::check_queries;
use heedful::{Attention, Error, Progress, View, ViewMut};
use itertools::Itertools;
use libtest_mimic::Failed;

use super::memory::{Memory, Region, Snapshot};
use super::placement::Arrangement;
use super::{Case, Outcome, Role, Verdict, watchdog};
use crate::subjects::Subject;

pub(crate) struct Call {
    pub case: Case,
    pub memory: Memory,
    /// q, k, v and the output.
    pub tensors: [Region; 4],
    pub lse: Option<Region>,
    /// The reference judges every this many queries.
    query_step: usize,
}

impl Call {
    pub(super) fn new(case: Case) -> Self {
        let Arrangement { tensors, lse, bytes } = Arrangement::of(&case);
        let call = Self { case, memory: Memory::new(bytes, case.poison, case.dtype), tensors, lse, query_step: 1 };
        // v goes first, so that where it lies within k, the keys decide the values.
        let roles = Role::INPUTS.into_iter().rev();
        roles.fold(call, |call, role| call.fill(role, |index| case.data.value(&case, role, index)))
    }

    /// Replaces an input with `value([batch, position, head, channel])`.
    pub(crate) fn fill(mut self, role: Role, value: impl Fn([usize; 4]) -> f32) -> Self {
        self.tensors[role as usize].for_each(|index, byte| self.memory.write(byte, self.case.dtype, value(index)));
        self
    }

    pub(crate) fn set(mut self, role: Role, index: [usize; 4], value: f32) -> Self {
        self.memory.write(self.tensors[role as usize].byte(index), self.case.dtype, value);
        self
    }

    /// Has the reference judge only as many queries as it can in some tens of milliseconds. All must still be written.
    pub(crate) fn sampled(mut self) -> Self {
        const AFFORDABLE_FLOPS: f64 = 3e7;
        let flops = self.attention().map_or(0.0, |attention| attention.problem().flops());
        // An odd step meets every position within a tile.
        self.query_step = (flops / AFFORDABLE_FLOPS) as usize | 1;
        self
    }

    /// Runs the call and verifies it: the outputs match the reference, and no other byte has changed.
    pub(crate) fn run(mut self, subject: &dyn Subject) -> Verdict<Outcome> {
        let before = self.forward(subject)?;
        self.compare_with_reference()?;
        self.collect(&before)
    }

    /// As [`run`](Self::run), but the values of the outputs are for the caller to judge.
    pub(crate) fn run_unjudged(mut self, subject: &dyn Subject) -> Verdict<Outcome> {
        let before = self.forward(subject)?;
        self.collect(&before)
    }

    /// Runs the queues at the same time, and leaves the values of their outputs, in order, for the caller to judge.
    pub(crate) fn run_together(mut queues: Vec<Vec<Self>>, subject: &dyn Subject) -> Verdict<Vec<Outcome>> {
        let before: Vec<_> = queues.iter().flatten().map(|call| call.memory.snapshot()).collect();
        let what = queues.iter().map(|queue| &queue[0]).join("\n  beside ");
        supervise(&what, subject, || subject.forward_together(&mut queues))?
            .map_err(|error| format!("{error}\n  in {what}"))?;
        queues.into_iter().flatten().zip(&before).map(|(call, before)| call.collect(before)).collect()
    }

    /// Runs a call that must be refused, as `expected` says, with nothing written.
    pub(crate) fn run_refused(mut self, subject: &dyn Subject, expected: fn(&Error) -> bool) -> Verdict {
        let before = self.memory.snapshot();
        match supervise(&self.to_string(), subject, || subject.forward(&mut self))? {
            Ok(()) => Err(self.failure("the call was not refused")),
            Err(error) if expected(&error) => self.verify_unchanged(&before),
            Err(error) => Err(self.failure(format_args!("refused for another reason: {error}"))),
        }
    }

    /// Lends the tensors, where they lie, to a device that reads host memory.
    pub(crate) fn on_host(
        &mut self,
        forward: impl FnOnce(&Attention<View<'_>>, ViewMut<'_>, Option<&mut [f32]>) -> heedful::Result<()>,
    ) -> heedful::Result<()> {
        let base = self.memory.bytes_mut().as_mut_ptr();
        let [q, k, v, out] = self.tensors;
        // SAFETY: every region lies within `self.memory`, which stays borrowed, and the log-sum-exp overlaps no other.
        unsafe {
            let view = |region: Region| View::from_raw_parts(base.wrapping_add(region.first), region.layout);
            let attention = Attention::new(view(q)?, view(k)?, view(v)?, self.case.options)?;
            let lse = self.lse.map(|lse| slice::from_raw_parts_mut(base.add(lse.first).cast(), lse.layout.len()));
            forward(&attention, ViewMut::from_raw_parts(base.wrapping_add(out.first), out.layout)?, lse)
        }
    }

    fn forward(&mut self, subject: &dyn Subject) -> Verdict<Snapshot> {
        let before = self.memory.snapshot();
        supervise(&self.to_string(), subject, || subject.forward(self))?.map_err(|error| self.failure(error))?;
        Ok(before)
    }

    fn compare_with_reference(&self) -> Verdict {
        let Case { q_len, seed, .. } = self.case;
        let sample = (seed as usize % self.query_step..q_len.saturating_sub(1)).step_by(self.query_step);
        let queries = sample.chain(q_len.checked_sub(1));
        let report = check_queries(&self.attention()?, self.view(Role::Out)?, self.lse(), queries, Progress::NONE)?;
        if report.passed() { Ok(()) } else { Err(self.failure(report)) }
    }

    /// Takes the outputs out, which must leave the memory as it was.
    fn collect(mut self, before: &Snapshot) -> Verdict<Outcome> {
        let out = self.tensors[Role::Out as usize];
        let outcome = Outcome::new(self.to_string(), self.view(Role::Out)?, self.lse().unwrap_or_default());
        for (name, region) in [("out", out)].into_iter().chain(self.lse.map(|lse| ("lse", lse))) {
            if let Some(index) = self.memory.erase(&region) {
                return Err(self.failure(format_args!("{name}{index:?} was never written")));
            }
        }
        self.verify_unchanged(before).map(|()| outcome)
    }

    fn verify_unchanged(&self, before: &Snapshot) -> Verdict {
        match self.memory.first_change(before) {
            Some(byte) => Err(self.failure(format_args!("byte {byte} was written, and must not be"))),
            None => Ok(()),
        }
    }

    fn attention(&self) -> heedful::Result<Attention<View<'_>>> {
        Attention::new(self.view(Role::Q)?, self.view(Role::K)?, self.view(Role::V)?, self.case.options)
    }

    fn view(&self, role: Role) -> heedful::Result<View<'_>> {
        let Region { first, layout } = self.tensors[role as usize];
        // SAFETY: the region lies within `self.memory`, which the view borrows.
        unsafe { View::from_raw_parts(self.memory.bytes().as_ptr().wrapping_add(first), layout) }
    }

    fn lse(&self) -> Option<&[f32]> {
        self.lse.map(|lse| bytemuck::cast_slice(&self.memory.bytes()[lse.first..][..4 * lse.layout.len()]))
    }

    fn failure(&self, what: impl fmt::Display) -> Failed {
        format!("{what}\n  in {self}").into()
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [q, k, v, out] = &self.tensors;
        write!(f, "{}; q {q}; k {k}; v {v}; out {out}", self.case)?;
        self.lse.map_or(Ok(()), |lse| write!(f, "; lse at byte {}", lse.first))
    }
}

/// Makes a panic or a hang name the call that caused it.
fn supervise<T>(what: &str, subject: &dyn Subject, work: impl FnOnce() -> T) -> Verdict<T> {
    watchdog::watch(what, subject.limits().patience, || catch_unwind(AssertUnwindSafe(work)))
        .map_err(|_| format!("the device panicked\n  in {what}").into())
}
