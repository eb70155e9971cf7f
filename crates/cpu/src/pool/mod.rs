//! The threads that help a caller.
//!
//! A call on many cores can be over in less time than a sleeping thread takes to wake. So, unlike rayon's, these
//! workers stay awake for a moment after each call, and a caller never waits for one that has not started.

mod handoff;
mod sync;

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock};
use std::{iter, process, ptr, thread};

use heedful_affinity::Affinity;

use self::handoff::{Mailbox, Worker};
use crate::shares::SEAT;

/// The cores that this process may use.
pub(crate) fn cores() -> usize {
    Pool::current().cores
}

/// Calls `work` on this thread, and on up to `helpers` others that are free to start before it returns.
pub(crate) fn run(helpers: usize, work: &(dyn Fn() + Sync)) {
    let pool = Pool::current();
    // Concurrent calls share one set of workers, so that together they do not swamp the machine.
    handoff::run(pool.workers().take(helpers.max(pool.cores - 1)), helpers, work);
}

struct Pool {
    process: u32,
    cores: usize,
    first: OnceLock<Box<Link>>,
    growing: Mutex<()>,
}

struct Link {
    worker: Worker,
    next: OnceLock<Box<Link>>,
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
            let cores = heedful_affinity::cores().get();
            let pool = Box::new(Self { process, cores, first: OnceLock::new(), growing: Mutex::new(()) });
            // Losing this race leaks a few bytes and no thread.
            let _ = CURRENT.compare_exchange(seen, Box::into_raw(pool), Release, Relaxed);
        }
    }

    /// The workers, then new ones for as long as the system grants threads.
    fn workers(&self) -> impl Iterator<Item = &Worker> + Clone {
        let (mut place, mut seat) = (&self.first, 0);
        iter::from_fn(move || {
            seat += 1;
            if place.get().is_none() {
                let _growing = self.growing.lock();
                if place.get().is_none() {
                    place.set(Box::new(Link { worker: spawn(seat)?, next: OnceLock::new() })).ok()?;
                }
            }
            let link = place.get()?;
            place = &link.next;
            Some(&link.worker)
        })
    }
}

fn spawn(seat: usize) -> Option<Worker> {
    let (mailbox, affinity) = (Arc::new(Mailbox::new()), Affinity::for_new_threads());
    let served = Arc::clone(&mailbox);
    let serve = move || {
        affinity.apply();
        SEAT.set(seat);
        loop {
            sync::wait_until(|| served.has_offer());
            served.take_offer();
        }
    };
    let handle = thread::Builder::new().name("heedful".into()).spawn::<_, ()>(serve).ok()?;
    Some(Worker { mailbox, thread: handle.thread().clone() })
}
