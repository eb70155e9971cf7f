//! Handing out turns. A thread keeps to one job, where it waits for nobody, and joins others' only when none is left.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use heedful_core::Result;

use super::accumulator::Accumulator;
use crate::shares::{Padded, own_first};

thread_local! {
    /// Whether a turn is under way on this thread. Its watcher may wait in rayon, and be given more work meanwhile,
    /// which must not join a job: that could wait for the suspended turn.
    static IS_IN_TURN: Cell<bool> = const { Cell::new(false) };
}

/// A job whose turns add to shared sums in order. They are chunks of keys that add to the dq of blocks of rows, or
/// [queries](super::listed) that add to the dk and dv of stripes of slots.
pub(super) trait Ordered {
    fn turns(&self) -> usize;

    fn sums(&self) -> usize;

    /// A turn adds only to the sums below this one.
    fn reach(&self, turn: usize) -> usize;

    /// In keys.
    fn work_per_turn(&self) -> usize;
}

pub(super) struct Scheduler<Jobs, Job, V> {
    /// In [shares](crate::shares).
    waiting: Vec<Padded<Mutex<Jobs>>>,
    started: Mutex<Vec<Arc<Started<Job, V>>>>,
}

struct Started<Job, V> {
    job: Job,
    taken: AtomicUsize,
    accumulator: Accumulator<V>,
}

enum Next<Job, V> {
    /// With one turn, no other thread can join it.
    Alone(Started<Job, V>),
    Shared(Arc<Started<Job, V>>),
}

impl<Jobs: Iterator<Item = Job>, Job: Ordered, V> Scheduler<Jobs, Job, V> {
    pub(super) fn new(shares: impl IntoIterator<Item = Jobs>) -> Self {
        let waiting = shares.into_iter().map(|jobs| Padded(Mutex::new(jobs))).collect();
        Self { waiting, started: Mutex::new(Vec::new()) }
    }

    /// Runs turns until none is left. They are taken in order, so any that one waits for is already running.
    pub(super) fn work(&self, mut run: impl FnMut(&Job, usize, &Accumulator<V>) -> Result<()>) -> Result<()> {
        while let Some(next) = self.next_job()? {
            let Started { job, taken, accumulator } = match &next {
                Next::Alone(started) => started,
                Next::Shared(started) => &**started,
            };
            while let turn = taken.fetch_add(1, Relaxed)
                && turn < job.turns()
            {
                let mut running = Running { accumulator, is_finished: false, was_in_turn: IS_IN_TURN.replace(true) };
                run(job, turn, accumulator)?;
                running.is_finished = true;
            }
        }
        Ok(())
    }

    fn next_job(&self) -> Result<Option<Next<Job, V>>> {
        let left = |started: &Started<Job, V>| started.job.turns().saturating_sub(started.taken.load(Relaxed));
        let unfinished = || {
            let mut started = self.started.lock().unwrap_or_else(PoisonError::into_inner);
            started.retain(|started| left(started) > 0);
            started
        };
        for share in own_first(self.waiting.len()) {
            // It stays locked until the job is listed, or another thread could find nothing to join.
            let mut waiting = self.waiting[share].0.lock().unwrap_or_else(PoisonError::into_inner);
            let Some(job) = waiting.next() else { continue };
            let next = Started { accumulator: Accumulator::new(&job)?, job, taken: AtomicUsize::new(0) };
            if next.job.turns() == 1 {
                return Ok(Some(Next::Alone(next)));
            }
            let next = Arc::new(next);
            unfinished().push(Arc::clone(&next));
            return Ok(Some(Next::Shared(next)));
        }
        let keys_left = |started: &&Arc<Started<Job, V>>| left(started) * started.job.work_per_turn();
        Ok(unfinished().iter().max_by_key(keys_left).filter(|_| !IS_IN_TURN.get()).cloned().map(Next::Shared))
    }
}

/// Frees the threads that wait for a turn, if it fails or panics.
struct Running<'a, V> {
    accumulator: &'a Accumulator<V>,
    is_finished: bool,
    was_in_turn: bool,
}

impl<V> Drop for Running<'_, V> {
    fn drop(&mut self) {
        IS_IN_TURN.set(self.was_in_turn);
        if !self.is_finished {
            self.accumulator.abandon();
        }
    }
}
