//! Running on the threads of the program's own OpenMP runtime, such as PyTorch's.
//!
//! Those spin for milliseconds after each parallel region, so workers of ours would have to fight them for the cores.
//! But a region waits for all of its threads, and spins even while one of them needs its core. So after two regions
//! in a row have had a late thread, calls go to our own workers for a while, which give way and are not
//! waited for.
//!
//! Only the main thread uses its team. Any other would start one of its own, and be no better off.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Mutex, Once, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, mem, process, ptr};

use crate::shares::SEAT;

/// `GOMP_parallel`, which Intel's and LLVM's runtimes have too.
type Parallel = unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
type Query = unsafe extern "C" fn() -> c_int;

/// A thread that starts later than this had no core. Waking one takes a tenth as long.
const LATE: Duration = Duration::from_millis(1);
/// Its team then rests so many times as long, which keeps the loss to a few percent, but no longer than this.
const REST_FACTOR: u32 = 50;
const LONGEST_REST: Duration = Duration::from_secs(1);

thread_local! {
    // SAFETY: it takes no argument.
    static IS_MAIN: bool = unsafe { libc::syscall(libc::SYS_gettid) } == libc::c_long::from(process::id() as i32);
    /// Whether we have had the team run since the last fork.
    static HAS_RUN: Cell<bool> = const { Cell::new(false) };
    /// Set if the last region had a late thread.
    static RESTS_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// The threads that a parallel region of the caller would have.
#[derive(Clone, Copy)]
pub(crate) struct Team {
    parallel: Parallel,
    own_number: Query,
}

impl Team {
    /// The caller's team, if it has exactly so many threads and is not resting.
    pub(crate) fn of_size(threads: usize) -> Option<Self> {
        static FOUND: [AtomicPtr<c_void>; 3] = [const { AtomicPtr::new(ptr::null_mut()) }; 3];
        IS_MAIN.with(|&is_main| is_main).then(pause_function)??;
        let parallel = find(c"GOMP_parallel", &FOUND[0])?;
        let queries = [find(c"omp_get_max_threads", &FOUND[1])?, find(c"omp_get_thread_num", &FOUND[2])?];
        // SAFETY: these are the functions' types in every runtime, and a query only reads a setting.
        let (team, size) = unsafe {
            let [size, own_number] = queries.map(|query| mem::transmute::<*mut c_void, Query>(query));
            (Self { parallel: mem::transmute::<*mut c_void, Parallel>(parallel), own_number }, size())
        };
        let is_rested = RESTS_UNTIL.get().is_none_or(|end| end <= Instant::now());
        (usize::try_from(size) == Ok(threads) && is_rested && !may_be_forked()).then_some(team)
    }

    /// Calls `work` on at most `count` of its threads.
    pub(crate) fn run(self, count: usize, work: &(dyn Fn() + Sync)) {
        unsafe extern "C" fn enter(body: *mut c_void) {
            // SAFETY: it is the `body` below, which outlives the region.
            unsafe { (*body.cast::<&(dyn Fn() + Sync)>())() }
        }
        let (panics, start, latest) = (Mutex::new(Vec::new()), Instant::now(), Mutex::new(Duration::ZERO));
        let mut body: &(dyn Fn() + Sync) = &|| {
            let delay = start.elapsed();
            if delay > LATE {
                *latest.lock().unwrap_or_else(PoisonError::into_inner) = delay;
            }
            // SAFETY: it only reads the thread's number.
            SEAT.set(unsafe { (self.own_number)() } as usize);
            if SEAT.get() < count
                && let Err(payload) = panic::catch_unwind(AssertUnwindSafe(work))
            {
                panics.lock().unwrap_or_else(PoisonError::into_inner).push(payload);
            }
        };
        static AT_FORK: Once = Once::new();
        // SAFETY: glibc forgets the handler if this library is unloaded.
        AT_FORK.call_once(|| _ = unsafe { libc::pthread_atfork(Some(end_team), None, None) });
        HAS_RUN.set(true);
        // The region has the whole team, since GNU's runtime ends the threads that a smaller one leaves out.
        // SAFETY: `body` never unwinds, and the call returns once every thread has left it.
        unsafe { (self.parallel)(enter, (&raw mut body).cast(), 0, 0) };
        let delay = latest.into_inner().unwrap_or_else(PoisonError::into_inner);
        let rest = RESTS_UNTIL.get().map_or(Duration::ZERO, |_| (delay * REST_FACTOR).min(LONGEST_REST));
        RESTS_UNTIL.set((delay > LATE).then(|| Instant::now() + rest));
        if let Some(payload) = panics.into_inner().unwrap_or_else(PoisonError::into_inner).into_iter().next() {
            panic::resume_unwind(payload);
        }
    }
}

/// `omp_pause_resource_all`, which ends the caller's team. The next region starts another.
fn pause_function() -> Option<*mut c_void> {
    static FOUND: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    find(c"omp_pause_resource_all", &FOUND)
}

/// Runs before a fork. A child's first region would wait for ever for threads that only our calls may have started.
extern "C" fn end_team() {
    const SOFT: c_int = 1;
    if let Some(pause) = HAS_RUN.replace(false).then(pause_function).flatten() {
        // SAFETY: that is its type, and within a region it only returns an error.
        unsafe { mem::transmute::<*mut c_void, unsafe extern "C" fn(c_int) -> c_int>(pause)(SOFT) };
    }
}

/// A function in the global scope, so not one of a runtime that some library keeps to itself. Finding it keeps its
/// library loaded.
fn find(name: &CStr, found: &AtomicPtr<c_void>) -> Option<*mut c_void> {
    if found.load(Relaxed).is_null() {
        // SAFETY: the name is a C string.
        found.store(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }, Relaxed);
    }
    Some(found.load(Relaxed)).filter(|function| !function.is_null())
}

/// In a forked child, GNU's runtime waits for ever for its parent's threads. Linux knows of a fork that came before
/// this library was loaded, too.
fn may_be_forked() -> bool {
    /// `PF_FORKNOEXEC`, among the flags in the ninth field.
    const FORKED: u64 = 0x40;
    /// The process that last asked, and its answer in the lowest bit.
    static KNOWN: AtomicU64 = AtomicU64::new(0);
    let (process, known) = (u64::from(process::id()), KNOWN.load(Relaxed));
    if known >> 1 == process {
        return known & 1 == 1;
    }
    let status = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let flags = status.rsplit_once(") ").and_then(|(_, rest)| rest.split(' ').nth(6)?.parse::<u64>().ok());
    // A sandbox that only imitates Linux gives no flags at all.
    let is_forked = flags.is_none_or(|flags| flags == 0 || flags & FORKED != 0);
    KNOWN.store(process << 1 | u64::from(is_forked), Relaxed);
    is_forked
}
