//! Handing out work so that a thread gets the same part in every call, unless another is late.
//!
//! Its caches may still hold that part. A line that another core has written takes as long to fetch as one in memory,
//! which on Zen 5 cost a short call all that a second thread gained.

use std::array::from_fn;
use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Further threads have a share in common.
pub(crate) const MAX_SHARES: usize = 16;

thread_local! {
    /// This thread's number among those of a call, of which the caller's is 0. Only speed depends on it.
    pub(crate) static SEAT: Cell<usize> = const { Cell::new(0) };
}

/// In a cache line of its own.
#[repr(align(64))]
pub(crate) struct Padded<T>(pub T);

/// The numbers of so many shares, from this thread's own on.
pub(crate) fn own_first(count: usize) -> impl Iterator<Item = usize> {
    let own = if count > 1 { rayon::current_thread_index().unwrap_or_else(|| SEAT.get()) % count } else { 0 };
    (own..count).chain(0..own)
}

/// One of `count` nearly equal parts.
pub(crate) fn share_of(whole: &Range<usize>, index: usize, count: usize) -> Range<usize> {
    let (length, longer) = (whole.len() / count, whole.len() % count);
    let edge = |index: usize| whole.start + index * length + index.min(longer);
    edge(index)..edge(index + 1)
}

/// A range of items, of which a thread takes its own share first, and then what is left of the others'.
pub(crate) struct Shares {
    /// Each one's next item, and its end.
    left: [Padded<(AtomicUsize, usize)>; MAX_SHARES],
    count: usize,
    threads_each: usize,
}

impl Shares {
    /// With one share for each of the `threads`, if they are to keep `apart`.
    #[inline(always)]
    pub(crate) fn new(whole: Range<usize>, threads: usize, apart: bool) -> Self {
        let count = if apart { threads.clamp(1, MAX_SHARES) } else { 1 };
        let left = from_fn(|index| {
            let share = if index < count { share_of(&whole, index, count) } else { 0..0 };
            Padded((AtomicUsize::new(share.start), share.end))
        });
        Self { left, count, threads_each: threads.div_ceil(count) }
    }

    /// The next items. `length` is told what is left of a share and how many threads take from it, and may decline.
    pub(crate) fn take(&self, length: impl Fn(Range<usize>, usize) -> Option<usize>) -> Option<Range<usize>> {
        for (nth, index) in own_first(self.count).enumerate() {
            let (next, end) = &self.left[index].0;
            let mut start = next.load(Relaxed);
            while start < *end {
                let taken = start + length(start..*end, self.threads_each + usize::from(nth > 0))?.min(end - start);
                match next.compare_exchange_weak(start, taken, Relaxed, Relaxed) {
                    Ok(_) => return Some(start..taken),
                    Err(moved) => start = moved,
                }
            }
        }
        None
    }
}
