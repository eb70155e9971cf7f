//! Calls in a program that has an OpenMP runtime in its global scope, as PyTorch does. It has a process to itself.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(dead_code, reason = "the other tests use the rest")]
mod common;

use libtest_mimic::{Arguments, Completion, Trial};

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn a_call_of_the_teams_size_runs_on_it() -> Completion {
    use std::ffi::{c_int, c_void};
    use std::mem::transmute;
    use std::ops::ControlFlow::Continue;
    use std::panic::{self, AssertUnwindSafe};
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    use std::thread;
    use std::time::Duration;

    use heedful_core::Progress;
    use heedful_cpu::Cpu;

    use crate::common::{Case, threads};

    let case = Case::new(1000, 1000, 4, 64);
    let on_own_workers = case.bits(&threads(3));
    // SAFETY: the library's initialiser reads the environment, which nothing changes, and these are OpenMP's types.
    let (set_size, level) = unsafe {
        let library = libc::dlopen(c"libgomp.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
        if library.is_null() {
            return Completion::ignored_with("libgomp is not installed");
        }
        let [set_size, level] = [c"omp_set_num_threads", c"omp_get_level"].map(|it| libc::dlsym(library, it.as_ptr()));
        (
            transmute::<*mut c_void, extern "C" fn(c_int)>(set_size),
            transmute::<*mut c_void, extern "C" fn() -> c_int>(level),
        )
    };
    set_size(3);
    let runs_on_team = |cpu: &Cpu| {
        let was_inside = AtomicBool::new(false);
        let watcher = |_| {
            was_inside.fetch_or(level() > 0, Relaxed);
            Continue(())
        };
        let mut out = case.q.clone();
        case.forward(cpu, &mut out, Progress::new(&watcher)).unwrap();
        assert!(cpu.threads() != 3 || out.iter().map(|it| it.to_bits()).eq(on_own_workers.iter().copied()));
        was_inside.into_inner()
    };
    assert_eq!([threads(2), Cpu::new(), threads(3)].each_ref().map(runs_on_team), [false, false, true]);
    assert!(!thread::scope(|scope| scope.spawn(|| (set_size(3), runs_on_team(&threads(3))).1).join().unwrap()));

    // A team that came late is left alone for up to a second.
    let rest = || thread::sleep(Duration::from_millis(1100));
    rest();
    let watcher = |_| panic::resume_unwind(Box::new(level()));
    let call = AssertUnwindSafe(|| case.forward(&threads(3), &mut case.q.clone(), Progress::new(&watcher)));
    assert_eq!(panic::catch_unwind(call).unwrap_err().downcast_ref(), Some(&1));
    rest();

    let mut status = -1;
    // SAFETY: the child never returns into the test harness, and its alarm ends it if it waits for its parent's team.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(120);
            libc::_exit(panic::catch_unwind(AssertUnwindSafe(|| runs_on_team(&threads(3)))).unwrap_or(true).into());
        }
        assert!(child > 0 && libc::waitpid(child, &raw mut status, 0) == child);
    }
    assert_eq!(status, 0);
    Completion::Completed
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn a_call_of_the_teams_size_runs_on_it() -> Completion {
    Completion::ignored_with("a team is used only on Linux with glibc")
}

fn main() {
    let test = || Ok(a_call_of_the_teams_size_runs_on_it());
    let trial = Trial::ignorable_test("a_call_of_the_teams_size_runs_on_it", test);
    // That keeps it on the main thread.
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, vec![trial]).exit();
}
