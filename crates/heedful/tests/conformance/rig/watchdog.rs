//! Ends the run when a call hangs, since neither a thread nor a GPU kernel can be stopped, and says which call it was.

use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{process, thread};

use libtest_mimic::Failed;

/// The harness prints failures at the end, which a hang never reaches.
static FAILURES: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub(crate) fn remember(test: &str, failure: &Failed) {
    FAILURES.lock().unwrap().push(format!("{test} failed: {}", failure.message().unwrap_or_default()));
}

pub(crate) fn watch<T>(what: &str, patience: Duration, work: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let (_running, finished) = mpsc::channel::<()>();
        scope.spawn(move || {
            if finished.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
                eprintln!("\nno answer after {patience:?}: {what}");
                // Calls that are stuck on the same device get a moment to name themselves.
                thread::sleep(Duration::from_secs(2));
                FAILURES.lock().unwrap().drain(..).for_each(|failure| eprintln!("{failure}"));
                process::exit(101);
            }
        });
        work()
    })
}
