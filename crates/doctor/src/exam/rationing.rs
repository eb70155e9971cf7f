//! Calling a kernel that runs on an emulator: within a budget, and keeping what the emulator saw.

use std::collections::BTreeSet;
use std::time::Instant;

use super::{Exam, Known, Seen};
use crate::emulation::{Budget, Probes, Ration};
use crate::patient::Response;
use crate::report::Status;
use crate::{AttentionCall, Failure, Feature};

const OUT_OF_TIME: &str = "there was no time for it; raise --budget";
const TRAIL_LOST: &str = "time ran out while a wrong result was being traced; raise --budget";

/// All that a check with no finding can change of how later checks probe.
#[derive(Clone, PartialEq)]
pub(crate) struct Checkpoint {
    known: Known,
    features: BTreeSet<Feature>,
}

impl Exam<'_> {
    /// `None` if there is no time for the call.
    pub(super) fn call_in_time(&mut self, call: &AttentionCall) -> Option<Result<Response, Failure>> {
        if self.budget.as_mut().is_some_and(|budget| !budget.admits(call)) {
            self.current.obstacle = Some(OUT_OF_TIME.into());
            return None;
        }
        self.calls += 1;
        let (start, response) = (Instant::now(), self.patient.call(call));
        if let Some(trace) = self.patient.kernel.trace() {
            self.budget.iter_mut().for_each(|budget| budget.spend(call, start.elapsed(), trace.time));
            self.sightings.add(trace, call, response.is_ok());
        }
        Some(response)
    }

    pub(super) fn note_result(&mut self, seen: &Seen) {
        self.sightings.judge(seen.is_right());
        self.budget.iter_mut().filter(|_| !seen.is_right()).for_each(|budget| budget.pursue());
    }

    /// Those of the current check. They are counted only on an emulator.
    pub(crate) fn probes(&self) -> Probes {
        self.budget.as_ref().map(Budget::probes).unwrap_or_default()
    }

    pub(crate) fn checkpoint(&self) -> Checkpoint {
        Checkpoint { known: self.known.clone(), features: self.patient.features.clone() }
    }

    pub(crate) fn restore(&mut self, checkpoint: &Checkpoint) {
        Checkpoint { known: self.known, features: self.patient.features } = checkpoint.clone();
    }

    /// Runs a check within its `ration`.
    pub(crate) fn rationed(&mut self, ration: Ration, check: impl FnOnce(&mut Self) -> Status) -> Status {
        self.budget.iter_mut().for_each(|budget| budget.begin(ration));
        let status = check(self);
        let has_lost_the_trail = self.budget.as_ref().is_some_and(Budget::has_lost_the_trail);
        match status {
            Status::Failed(_) => status,
            _ if has_lost_the_trail && !self.has_findings() => Status::NotTestable(TRAIL_LOST.into()),
            Status::NotTestable(_) if self.probes().left_out > 0 => Status::NotTestable(OUT_OF_TIME.into()),
            _ => status,
        }
    }
}

impl Status {
    pub(crate) fn has_lost_the_trail(&self) -> bool {
        *self == Self::NotTestable(TRAIL_LOST.into())
    }
}
