//! Whose threads a call runs on.

use std::iter;
use std::num::NonZeroUsize;
use std::ops::Range;

use crate::float_mode::FloatMode;
use crate::pool;
use crate::shares::Shares;

/// More than any machine has cores, so that an absurd thread count cannot exhaust the system's threads.
pub(crate) const MAX_THREADS: usize = 1024;

/// The elements that a thread moves at a time in a pass over memory: a few µs of work on Zen 3.
const PART_ELEMENTS: usize = 16 << 10;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Threads {
    /// The rayon pool that the caller is running in.
    Rayon,
    /// The caller and our own workers: this many in all, or one for each core. An OpenMP team of this many stands in.
    Own(Option<NonZeroUsize>),
}

impl Threads {
    pub(crate) fn for_this_caller(limit: Option<NonZeroUsize>) -> Self {
        if limit.is_none() && rayon::current_thread_index().is_some() { Self::Rayon } else { Self::Own(limit) }
    }

    pub(crate) fn count(self) -> usize {
        match self {
            Self::Rayon => rayon::current_num_threads(),
            Self::Own(limit) => limit.map_or_else(pool::cores, NonZeroUsize::get),
        }
    }

    /// Calls `work` on this thread and on others, at most `count` times in all. Any one call must be able to do it all.
    pub(crate) fn run(self, count: usize, work: &(dyn Fn() + Sync)) {
        if count <= 1 {
            return work();
        }
        let mode = FloatMode::current();
        let work = &|| mode.during(work);
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        if let Self::Own(Some(limit)) = self
            && let Some(team) = crate::openmp::Team::of_size(limit.get())
        {
            return team.run(count, work);
        }
        match self {
            Self::Rayon => rayon::in_place_scope(|scope| {
                (1..count).for_each(|_| scope.spawn(|_| work()));
                work();
            }),
            Self::Own(_) => pool::run(count - 1, work),
        }
    }

    /// Calls `work` once on each part of `0..count`, where one item reads and writes about this many `elements`.
    pub(crate) fn share(self, count: usize, elements: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        let per_part = PART_ELEMENTS.div_ceil(elements.max(1));
        if count <= per_part {
            return if count > 0 {
                work(0..count)
            };
        }
        let threads = count.div_ceil(per_part).min(self.count()).min(MAX_THREADS);
        let shares = Shares::new(0..count, threads, true);
        self.run(threads, &|| iter::from_fn(|| shares.take(|_, _| Some(per_part))).for_each(work));
    }
}
