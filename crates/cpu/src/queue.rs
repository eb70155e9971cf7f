//! Handing out a plan's panels to threads, in runs that shrink as the work runs out.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::plan::{Plan, Task};

pub(crate) struct Queue<'a> {
    plan: &'a Plan,
    panels: usize,
    taken: AtomicUsize,
}

impl<'a> Queue<'a> {
    pub(crate) fn new(plan: &'a Plan) -> Self {
        Self { plan, panels: plan.panels(), taken: AtomicUsize::new(0) }
    }

    pub(crate) fn take(&self) -> Option<Task> {
        self.take_leaving(0)
    }

    /// A task for a thread that is still busy and wants to prefetch, unless an idle thread may need it.
    pub(crate) fn take_early(&self) -> Option<Task> {
        self.take_leaving(2 * (self.plan.threads - 1))
    }

    fn take_leaving(&self, reserve: usize) -> Option<Task> {
        let end = |start| start + self.run_length(start);
        let start =
            self.taken.fetch_update(Relaxed, Relaxed, |start| (self.panels - start > reserve).then(|| end(start)));
        start.ok().map(|start| self.plan.task(start..end(start)))
    }

    /// Long runs share the cost of packing keys; short ones at the end let the threads finish together.
    fn run_length(&self, start: usize) -> usize {
        let Plan { threads, panels_per_job, panels_per_task, .. } = *self.plan;
        let share = (self.panels - start).div_ceil(2 * threads - 1);
        share.min(panels_per_task).min(panels_per_job - start % panels_per_job)
    }
}
