//! A forked child, as in Python's `multiprocessing`. The test has a process to itself, so that no other holds a lock.
#![cfg(unix)]

mod common;

use std::ops::ControlFlow::Continue;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use heedful_core::{Progress, bf16};

use crate::common::{Case, threads};

#[test]
fn a_forked_child_gets_workers_of_its_own() {
    let (cases, cpu) = (Case::one_of_each_kind().map(|case| case.rounded::<bf16>()), threads(2));
    let in_parent = cases.each_ref().map(|case| case.bits(&cpu));
    let in_child = || {
        assert!(cases.each_ref().map(|case| case.bits(&cpu)) == in_parent);
        let (case, caller, helped) = (Case::new(1000, 1000, 4, 64), thread::current().id(), AtomicBool::new(false));
        let watcher = |_| {
            helped.fetch_or(thread::current().id() != caller, Relaxed);
            Continue(())
        };
        while !helped.load(Relaxed) {
            case.forward(&cpu, &mut case.q.clone(), Progress::new(&watcher)).unwrap();
        }
    };

    let mut status = -1;
    // SAFETY: the child never returns into the test harness, and its alarm ends it if it hangs or gets no help.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(120);
            libc::_exit(panic::catch_unwind(AssertUnwindSafe(in_child)).is_err().into());
        }
        assert!(child > 0 && libc::waitpid(child, &raw mut status, 0) == child);
    }
    assert_eq!(status, 0);
}
