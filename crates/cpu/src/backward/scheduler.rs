//! Handing out chunks. A thread keeps to one job, where it waits for nobody, and joins others' only when none is left.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use heedful_core::Result;

use super::dq_accumulator::DqAccumulator;
use super::job::Job;

thread_local! {
    /// Whether a chunk is under way on this thread. Its watcher may wait in rayon, and be given more work meanwhile,
    /// which must not join a job: that could wait for the suspended chunk.
    static IS_IN_CHUNK: Cell<bool> = const { Cell::new(false) };
}

pub(super) struct Scheduler<Jobs, V>(Mutex<(Jobs, Vec<Arc<Started<V>>>)>);

struct Started<V> {
    job: Job,
    taken: AtomicUsize,
    dq_accumulator: DqAccumulator<V>,
}

impl<Jobs: Iterator<Item = Job>, V> Scheduler<Jobs, V> {
    pub(super) fn new(jobs: Jobs) -> Self {
        Self(Mutex::new((jobs, Vec::new())))
    }

    /// Runs chunks until none is left. They are taken in order, so any that one waits for is already running.
    pub(super) fn work(&self, mut run: impl FnMut(&Job, usize, &DqAccumulator<V>) -> Result<()>) -> Result<()> {
        while let Some(started) = self.next_job()? {
            let Started { job, taken, dq_accumulator } = &*started;
            while let chunk = taken.fetch_add(1, Relaxed)
                && chunk < job.chunks.count()
            {
                let mut running =
                    Running { dq_accumulator, is_finished: false, was_in_chunk: IS_IN_CHUNK.replace(true) };
                run(job, chunk, dq_accumulator)?;
                running.is_finished = true;
            }
        }
        Ok(())
    }

    fn next_job(&self) -> Result<Option<Arc<Started<V>>>> {
        let (waiting, started) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let left = |started: &Started<V>| started.job.chunks.count().saturating_sub(started.taken.load(Relaxed));
        started.retain(|started| left(started) > 0);
        let Some(job) = waiting.next() else {
            let keys_left = |started: &&Arc<Started<V>>| left(started) * started.job.chunks.length;
            return Ok(started.iter().max_by_key(keys_left).filter(|_| !IS_IN_CHUNK.get()).cloned());
        };
        let dq_accumulator = DqAccumulator::new(&job)?;
        started.push(Arc::new(Started { job, taken: AtomicUsize::new(0), dq_accumulator }));
        Ok(started.last().cloned())
    }
}

/// Frees the threads that wait for a chunk, if it fails or panics.
struct Running<'a, V> {
    dq_accumulator: &'a DqAccumulator<V>,
    is_finished: bool,
    was_in_chunk: bool,
}

impl<V> Drop for Running<'_, V> {
    fn drop(&mut self) {
        IS_IN_CHUNK.set(self.was_in_chunk);
        if !self.is_finished {
            self.dq_accumulator.abandon();
        }
    }
}
