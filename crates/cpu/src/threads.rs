//! Whose threads a call runs on.

use std::num::NonZeroUsize;

use crate::pool;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Threads {
    /// The rayon pool that the caller is running in.
    Rayon,
    /// The caller and our own workers: this many in all, or one for each core.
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
        match self {
            _ if count <= 1 => work(),
            Self::Rayon => rayon::in_place_scope(|scope| {
                (1..count).for_each(|_| scope.spawn(|_| work()));
                work();
            }),
            Self::Own(_) => pool::run(count - 1, work),
        }
    }
}
