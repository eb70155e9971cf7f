//! A job that only passes over memory, judged by what all of that memory should hold afterwards.

use heedful::{Error, Record, Result};

use super::job::supervise;
use super::memory::{Memory, Values};
use super::{Job, Role, Verdict};
use crate::subjects::Subject;

pub(crate) struct Errand {
    pub job: Job,
    pub(super) description: String,
    /// Does to a job's memory what a device should.
    pub(super) model: fn(&mut Job) -> Result<()>,
    /// What the sums in f32 may lose, for each output that is computed. It may also round the other way. The others are
    /// copied, and keep their bits.
    pub(super) slack: Vec<(Role, f32)>,
}

impl Errand {
    pub(crate) fn entry(mut self, table: Role, [row, column]: [usize; 2], entry: i32) -> Self {
        self.job.memory.store(self.job.tensors[table].byte([0, 0, row, column]), entry);
        self
    }

    pub(crate) fn fill(mut self, role: Role, value: impl Fn([usize; 4]) -> f32) -> Self {
        self.job.memory.fill(&self.job.tensors[role], value);
        self
    }

    pub(crate) fn run(mut self, subject: &dyn Subject) -> Verdict {
        let before = self.job.memory.clone();
        (self.model)(&mut self.job)?;
        let expected = self.outputs()?;
        let modelled = self.job.memory.snapshot();
        self.job.memory.bytes_mut().copy_from_slice(before.bytes());
        self.attempt(subject)?.or_else(|error| self.failure(error))?;
        if self.job.tensors.get(Role::K).is_some_and(|cache| Record::of(&cache.layout).is_some()) {
            let change = self.job.memory.first_change(&modelled);
            return change.map_or(Ok(()), |byte| self.failure(format_args!("the word at byte {byte} is wrong")));
        }

        for (((role, region), given), expected) in self.job.outputs().into_iter().zip(self.outputs()?).zip(expected) {
            let slack = self.slack.iter().find(|slack| slack.0 == role).map(|slack| slack.1);
            let last_place = 2.0 * region.layout.dtype().roundoff() as f32;
            let is_fp8 = region.layout.dtype().fp8().is_some();
            let agrees = |given: f32, expected: f32| {
                let is_close = |slack| (given - expected).abs() <= last_place * expected.abs().min(f32::MAX) + slack;
                given.to_bits() == expected.to_bits()
                    || slack.is_some_and(is_close)
                    || is_computed_nan(given, expected)
                    || is_fp8 && given.is_nan() && expected.is_nan()
            };
            let mut pairs = given.elements().zip(expected.elements());
            if let Some(((index, given), (_, expected))) = pairs.find(|(given, expected)| !agrees(given.1, expected.1))
            {
                return self
                    .failure(format_args!("{role:?}{index:?} is outside tolerance: {given:?}, not {expected:?}"));
            }
            // The last place of FP8 is so coarse that f32's errors all but never move it.
            let moved = given.elements().zip(expected.elements()).filter(|(a, b)| (a.1 - b.1).abs() > 0.0).count();
            if is_fp8 && moved > 2 + region.layout.len() / 1000 {
                return self.failure(format_args!("{moved} elements of {role:?} are not rounded to the nearest"));
            }
        }
        self.verify_only_outputs_changed(before)
    }

    /// Runs a job that may do anything to its outputs, and nothing to any other byte.
    pub(crate) fn run_contained(self, subject: &dyn Subject) -> Verdict {
        self.run_judged(subject, |_| Ok(None))
    }

    /// Likewise, where a `judge` says what is wrong with the outputs.
    pub(super) fn run_judged(mut self, subject: &dyn Subject, judge: fn(&Job) -> Result<Option<String>>) -> Verdict {
        let before = self.job.memory.clone();
        self.attempt(subject)?.or_else(|error| self.failure(error))?;
        judge(&self.job)?.map_or(Ok(()), |fault| self.failure(fault))?;
        self.verify_only_outputs_changed(before)
    }

    /// Runs a job that must be refused, as `expected` says, with nothing written.
    pub(crate) fn run_refused(mut self, subject: &dyn Subject, expected: fn(&Error) -> bool) -> Verdict {
        let before = self.job.memory.clone();
        match self.attempt(subject)? {
            Ok(()) => self.failure("the call was not refused"),
            Err(error) if expected(&error) => self.verify_unchanged(&before),
            Err(error) => self.failure(format_args!("refused for another reason: {error}")),
        }
    }

    fn attempt(&mut self, subject: &dyn Subject) -> Verdict<Result<()>> {
        supervise(&self.description, subject, || subject.run(&mut self.job))
    }

    fn outputs(&self) -> Result<Vec<Values>> {
        self.job.outputs().into_iter().map(|(_, region)| self.job.memory.read(region)).collect()
    }

    fn verify_only_outputs_changed(&mut self, before: Memory) -> Verdict {
        for (_, region) in self.job.outputs() {
            self.job.memory.erase(&region);
        }
        self.verify_unchanged(&before)
    }

    fn verify_unchanged(&self, before: &Memory) -> Verdict {
        let change = self.job.memory.first_change(&before.snapshot());
        change.map_or(Ok(()), |byte| self.failure(format_args!("byte {byte} was written, and must not be")))
    }

    fn failure(&self, what: impl std::fmt::Display) -> Verdict {
        Err(format!("{what}\n  in {}; {}", self.description, self.job.tensors).into())
    }
}

/// Arithmetic gives a NaN whose payload is all zeros or all ones. Poison has neither, and must keep its bits.
fn is_computed_nan(given: f32, expected: f32) -> bool {
    [given, expected].iter().all(|value| value.is_nan() && matches!(value.to_bits() >> 16 & 0x3F, 0 | 0x3F))
}
