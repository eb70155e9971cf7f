//! Adding up the threads' progress for the caller's watcher, and stopping them all when one fails or is cancelled.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, TryLockError};

use heedful_core::{Error, Progress, Result};

/// Work is counted in visible (row, key) pairs, and reading and writing a row counts as this many.
pub(crate) const PAIRS_PER_ROW: usize = 16;

/// Multiply-adds between one thread's reports: from 0.3 ms in the tiled kernel to tens of ms on gathered keys.
const REPORT_EVERY: usize = 1 << 24;

/// The resolution of a report.
const STEPS: usize = 1 << 30;

pub(crate) struct Meter<'a> {
    /// Locked while the watcher runs, so that it never hears progress go back.
    progress: Mutex<Progress<'a>>,
    pairs_per_report: usize,
    total: f64,
    done: AtomicU64,
    failure: OnceLock<Error>,
}

impl<'a> Meter<'a> {
    /// For `total` pairs, each of this many multiply-adds.
    pub(crate) fn new(total: f64, work_per_pair: usize, progress: Progress<'a>) -> Self {
        Self {
            progress: Mutex::new(progress),
            pairs_per_report: REPORT_EVERY / work_per_pair.max(64),
            total,
            done: AtomicU64::new(0),
            failure: OnceLock::new(),
        }
    }

    /// Runs one thread's share of the work. If that fails, the other threads stop at their next [`Tally::add`].
    pub(crate) fn watch(&self, work: impl FnOnce(&mut Tally<'_, 'a>) -> Result<()>) {
        if let Err(error) = work(&mut Tally { meter: self, pairs: 0 }) {
            self.fail(error);
        }
    }

    /// The first failure of any thread.
    pub(crate) fn status(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn report(&self, pairs: usize) -> Result<()> {
        self.done.fetch_add(pairs as u64, Relaxed);
        let progress = match self.progress.try_lock() {
            Ok(progress) => progress,
            Err(TryLockError::WouldBlock) => return Ok(()),
            // The watcher has panicked, and that panic is on its way to the caller.
            Err(TryLockError::Poisoned(_)) => return Err(Error::Cancelled),
        };
        self.status()?;
        // Counts are estimates at the mask's edge, so only the end of the call reports that all is done.
        let steps = (self.done.load(Relaxed) as f64 / self.total * STEPS as f64) as usize;
        progress.report(steps.min(STEPS - 1), STEPS).inspect_err(|error| self.fail(error.clone()))
    }

    fn fail(&self, error: Error) {
        self.failure.get_or_init(|| error);
    }
}

/// One thread's work since its last report.
pub(crate) struct Tally<'a, 'watcher> {
    meter: &'a Meter<'watcher>,
    pairs: usize,
}

impl Tally<'_, '_> {
    /// Counts finished work; an error means stop.
    #[inline]
    pub(crate) fn add(&mut self, pairs: usize) -> Result<()> {
        self.pairs += pairs;
        if self.pairs >= self.meter.pairs_per_report {
            self.meter.report(std::mem::take(&mut self.pairs))?;
        }
        self.meter.status()
    }
}
