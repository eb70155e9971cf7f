//! Handing out one kernel's panels to threads, in runs that shrink as the work runs out.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::plan::{Cut, Kernel, Plan, Task};

pub(crate) struct Queue<'a> {
    plan: &'a Plan<'a>,
    /// The kernel's cuts, whose panels follow each other.
    pub cuts: &'a [Cut],
    next: AtomicUsize,
}

impl<'a> Queue<'a> {
    pub(crate) fn new(plan: &'a Plan<'a>, kernel: Kernel) -> Self {
        let cuts = plan.cuts_for(kernel);
        Self { plan, cuts, next: AtomicUsize::new(cuts.first().map_or(0, |cut| cut.panels.start)) }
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
        let mut start = self.next.load(Relaxed);
        loop {
            let cut = self.cuts.get(self.cuts.partition_point(|cut| cut.panels.end <= start))?;
            let left = cut.panels.end - start + cut.panels_worth_after;
            if left <= reserve {
                return None;
            }
            // Long runs share the cost of packing keys; short ones at the end let the threads finish together.
            let left_in_job = cut.panels_per_job - (start - cut.panels.start) % cut.panels_per_job;
            let end = start + left.div_ceil(2 * self.plan.threads - 1).min(cut.panels_per_task).min(left_in_job);
            match self.next.compare_exchange_weak(start, end, Relaxed, Relaxed) {
                Ok(_) => return Some(self.plan.task(cut, start..end)),
                Err(moved) => start = moved,
            }
        }
    }
}
