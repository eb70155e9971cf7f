//! The threads that help a caller.
//!
//! A call on many cores can be over in less time than a sleeping thread takes to wake. So, unlike rayon's, these
//! workers stay awake for a moment after each call, and a caller never waits for one that has not started.

use std::any::Any;
use std::num::NonZeroUsize;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{hint, iter, process, ptr};

/// How long a waiting thread polls before it sleeps: longer than a Python caller takes between two calls.
const POLL_FOR: Duration = Duration::from_micros(500);

/// A worker's mailbox holds one of these, or a job that is on offer.
const IDLE: *mut Job<'static> = ptr::null_mut();
const BUSY: *mut Job<'static> = ptr::without_provenance_mut(1);

/// The cores that this process may use.
pub(crate) fn cores() -> usize {
    Pool::current().cores
}

/// Calls `work` on this thread, and on up to `helpers` others that are free to start before it returns.
pub(crate) fn run(helpers: usize, work: &(dyn Fn() + Sync)) {
    let pool = Pool::current();
    let job = Job { work, caller: thread::current(), helpers: AtomicUsize::new(0), panic: Mutex::new(None) };
    let offer = Offer { pool, job: &job };
    // Concurrent calls share one set of workers, so that together they do not swamp the machine.
    let candidates = pool.workers_or_new().take(helpers.max(pool.cores - 1));
    candidates.filter(|worker| offer.make(worker)).take(helpers).for_each(|worker| worker.thread.unpark());
    work();
    drop(offer);
    if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        panic::resume_unwind(payload);
    }
}

struct Pool {
    process: u32,
    cores: usize,
    first: OnceLock<Box<Worker>>,
    growing: Mutex<()>,
}

struct Worker {
    mailbox: Arc<Mailbox>,
    thread: Thread,
    next: OnceLock<Box<Worker>>,
}

/// Polled by its worker, so it has a pair of cache lines to itself.
#[repr(align(128))]
struct Mailbox(AtomicPtr<Job<'static>>);

struct Job<'a> {
    work: &'a (dyn Fn() + Sync),
    caller: Thread,
    /// The workers that have this job on offer or are running it.
    helpers: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Pool {
    /// A forked child has none of its parent's threads, and perhaps their locks, so it starts a pool of its own.
    fn current() -> &'static Self {
        static CURRENT: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());
        let process = process::id();
        loop {
            let seen = CURRENT.load(Acquire);
            // SAFETY: only leaked pools are ever stored.
            if let Some(pool) = unsafe { seen.as_ref() }.filter(|pool| pool.process == process) {
                return pool;
            }
            let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
            let pool = Box::new(Self { process, cores, first: OnceLock::new(), growing: Mutex::new(()) });
            // Losing this race leaks a few bytes and no thread.
            let _ = CURRENT.compare_exchange(seen, Box::into_raw(pool), Release, Relaxed);
        }
    }

    fn workers(&self) -> impl Iterator<Item = &Worker> {
        iter::successors(self.first.get(), |worker| worker.next.get()).map(Box::as_ref)
    }

    /// The workers, then new ones for as long as the system grants threads.
    fn workers_or_new(&self) -> impl Iterator<Item = &Worker> {
        let mut link = &self.first;
        iter::from_fn(move || {
            if link.get().is_none() {
                let _growing = self.growing.lock();
                if link.get().is_none() {
                    link.set(Worker::spawn()?).ok()?;
                }
            }
            let worker = link.get()?;
            link = &worker.next;
            Some(&**worker)
        })
    }
}

impl Worker {
    fn spawn() -> Option<Box<Self>> {
        let mailbox = Arc::new(Mailbox(AtomicPtr::new(IDLE)));
        let served = Arc::clone(&mailbox);
        let handle = thread::Builder::new().name("heedful".into()).spawn(move || served.serve()).ok()?;
        Some(Box::new(Self { mailbox, thread: handle.thread().clone(), next: OnceLock::new() }))
    }
}

impl Mailbox {
    fn serve(&self) {
        loop {
            wait_until(|| self.0.load(Relaxed) != IDLE);
            let Ok(job) = self.0.fetch_update(Acquire, Relaxed, |job| (job != IDLE).then_some(BUSY)) else { continue };
            // SAFETY: the offer was not withdrawn, so the caller keeps the job alive until it is counted off below.
            let Job { work, caller, helpers, panic } = unsafe { &*job };
            if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(work)) {
                *panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
            }
            let caller = caller.clone();
            self.0.store(IDLE, Release);
            if helpers.fetch_sub(1, AcqRel) == 1 {
                caller.unpark();
            }
        }
    }
}

/// Lends a job to workers. Dropping it, in a panic too, returns only when none of them can reach the job.
struct Offer<'a> {
    pool: &'a Pool,
    job: &'a Job<'a>,
}

impl Offer<'_> {
    fn pointer(&self) -> *mut Job<'static> {
        ptr::from_ref(self.job).cast_mut().cast()
    }

    /// Puts the job in the worker's mailbox, unless another call has that worker.
    fn make(&self, worker: &Worker) -> bool {
        self.job.helpers.fetch_add(1, Relaxed);
        let made = worker.mailbox.0.compare_exchange(IDLE, self.pointer(), Release, Relaxed).is_ok();
        if !made {
            self.job.helpers.fetch_sub(1, Relaxed);
        }
        made
    }
}

impl Drop for Offer<'_> {
    fn drop(&mut self) {
        for Worker { mailbox, .. } in self.pool.workers() {
            let unread = mailbox.0.load(Relaxed) == self.pointer();
            if unread && mailbox.0.compare_exchange(self.pointer(), IDLE, Relaxed, Relaxed).is_ok() {
                self.job.helpers.fetch_sub(1, Relaxed);
            }
        }
        wait_until(|| self.job.helpers.load(Acquire) == 0);
    }
}

/// Polls, giving way to any thread that wants this core, and then sleeps until unparked.
fn wait_until(ready: impl Fn() -> bool) {
    let start = Instant::now();
    loop {
        for _ in 0..256 {
            if ready() {
                return;
            }
            hint::spin_loop();
        }
        if start.elapsed() < POLL_FOR { thread::yield_now() } else { thread::park() }
    }
}
