//! Handing out one kernel's panels to threads, in runs that shrink as the work runs out.

use crate::plan::{Cut, Kernel, Plan, Task};
use crate::shares::Shares;

pub(crate) struct Queue<'a> {
    plan: &'a Plan<'a>,
    /// The kernel's cuts, whose panels follow each other.
    pub cuts: &'a [Cut],
    panels: Shares,
}

impl<'a> Queue<'a> {
    #[inline(always)]
    pub(crate) fn new(plan: &'a Plan<'a>, kernel: Kernel) -> Self {
        let cuts = plan.cuts_for(kernel);
        let panels = cuts.first().zip(cuts.last()).map_or(0..0, |(first, last)| first.panels.start..last.panels.end);
        // Threads that work through a long head together share its keys in L3, and unlike sequences go longest first.
        let keep_apart = matches!(plan.cuts(), [cut] if cut.panels_per_job <= cut.panels_per_task);
        Self { plan, cuts, panels: Shares::new(panels, plan.threads, keep_apart && !cuts.is_empty()) }
    }

    /// The most that any task needs of something.
    pub(crate) fn most(&self, need: impl Fn(&Cut) -> usize) -> usize {
        self.cuts.iter().map(need).max().unwrap_or(0)
    }

    pub(crate) fn take(&self) -> Option<Task<'a>> {
        self.take_leaving(0)
    }

    /// A task for a thread that is still busy and wants to prefetch, unless an idle thread may need it.
    pub(crate) fn take_early(&self) -> Option<Task<'a>> {
        self.take_leaving(2 * (self.plan.threads - 1))
    }

    fn take_leaving(&self, reserve: usize) -> Option<Task<'a>> {
        let cut_at = |panel: usize| &self.cuts[self.cuts.partition_point(|cut| cut.panels.end <= panel)];
        let run = self.panels.take(|rest, threads| {
            let cut = cut_at(rest.start);
            let left = cut.panels.end.min(rest.end) - rest.start + cut.panels_worth_after;
            // Long runs share the cost of packing keys; short ones at the end let the threads finish together.
            let left_in_job = cut.panels_per_job - (rest.start - cut.panels.start) % cut.panels_per_job;
            (left > reserve).then(|| left.div_ceil(2 * threads - 1).min(cut.panels_per_task).min(left_in_job))
        })?;
        Some(self.plan.task(cut_at(run.start), run))
    }
}
