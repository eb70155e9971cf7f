//! Watching and stopping long work.

use std::fmt;
use std::ops::ControlFlow;

use crate::{Error, Result};

/// Hears how far a call has come, from any of its threads, and may stop it.
#[derive(Clone, Copy, Default)]
pub struct Progress<'a>(Option<&'a (dyn Fn(f64) -> ControlFlow<()> + Sync)>);

impl<'a> Progress<'a> {
    /// Nobody is watching.
    pub const NONE: Self = Self(None);

    /// `watcher` receives the share of the work that is done, from 0 to 1, and breaks to cancel the call.
    pub fn new(watcher: &'a (dyn Fn(f64) -> ControlFlow<()> + Sync)) -> Self {
        Self(Some(watcher))
    }

    /// Tells the watcher that `done` of `total` steps are finished.
    #[doc(hidden)]
    #[inline]
    pub fn report(&self, done: usize, total: usize) -> Result<()> {
        match self.0 {
            Some(watcher) if watcher(done as f64 / total.max(1) as f64).is_break() => Err(Error::Cancelled),
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Progress<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").field("watched", &self.0.is_some()).finish()
    }
}
