//! Attention on tensors in host memory, without the GIL and with an ear for Ctrl-C.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, panic, ptr, slice, thread};

use heedful::{Attention, Device, Options, Progress, View, ViewMut};
use pyo3::prelude::*;
use rayon::ThreadPoolBuilder;

use crate::call::Tensors;
use crate::error::OrRaise;

/// Below this much work for each thread, a call ends within about a second even without vector units. Above it, the
/// fastest core needs tens of milliseconds, beside which starting a thread is nothing.
const BRIEF_FLOPS: f64 = 1e10;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

static CORES: LazyLock<NonZeroUsize> = LazyLock::new(|| thread::available_parallelism().unwrap_or(NonZeroUsize::MIN));

/// # Safety
/// `tensors` must describe host memory that stays valid, and that nothing else writes, until this returns.
pub(crate) unsafe fn forward(
    py: Python<'_>,
    tensors: &Tensors,
    options: Options,
    device_name: &str,
    threads: Option<NonZeroUsize>,
) -> PyResult<()> {
    // Work goes where the tensors live, so `auto` does not copy them to a GPU as the command's does.
    let device_name = if device_name == "auto" { "cpu" } else { device_name };
    let device = Device::open(device_name).or_raise()?;
    let device = match threads {
        Some(threads) => device.with_threads(threads),
        None => device,
    };

    let pointer = |address: u64| ptr::with_exposed_provenance_mut::<u8>(address as usize);
    // SAFETY: the caller's promise.
    let [q, k, v] = tensors.inputs.map(|(address, layout)| unsafe { View::from_raw_parts(pointer(address), layout) });
    let attention = Attention::new(q.or_raise()?, k.or_raise()?, v.or_raise()?, options).or_raise()?;
    // SAFETY: the caller's promise; the device reports an overlap with an input before it writes.
    let out = unsafe { ViewMut::from_raw_parts(pointer(tensors.out.0), tensors.out.1) }.or_raise()?;
    let rows = attention.problem().rows();
    // SAFETY: a new array of `rows` floats, which nothing else has seen. An empty one may have no address.
    let lse = tensors.lse.filter(|_| rows > 0).map(|at| unsafe { slice::from_raw_parts_mut(pointer(at).cast(), rows) });

    let sharers = threads.map_or(*CORES, |threads| threads.min(*CORES));
    match device_name {
        "cpu" if attention.problem().flops() < BRIEF_FLOPS * sharers.get() as f64 => {
            py.detach(|| device.forward(&attention, out, lse)).or_raise()
        }
        // It works in the caller's rayon pool. The global one has its own size, and no threads after a fork.
        "reference" => {
            let pool = ThreadPoolBuilder::new().num_threads(sharers.get()).build().map_err(io::Error::other)?;
            interruptible(py, |progress| pool.install(|| device.forward_with_progress(&attention, out, lse, progress)))
        }
        _ => interruptible(py, |progress| device.forward_with_progress(&attention, out, lse, progress)),
    }
}

/// Runs `work` on a new thread, which leaves this one free for Python's signal handlers: they run on the main thread
/// alone, and need the GIL, for which no kernel should wait. A handler that raises cancels the work.
fn interruptible(py: Python<'_>, work: impl FnOnce(Progress<'_>) -> heedful::Result<()> + Send) -> PyResult<()> {
    let cancelled = AtomicBool::new(false);
    let watcher =
        |_| if cancelled.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    py.detach(|| {
        thread::scope(|scope| {
            let (running, ended) = mpsc::channel::<()>();
            let worker = thread::Builder::new().name("heedful".into()).spawn_scoped(scope, || {
                let _running = running;
                work(Progress::new(&watcher))
            })?;
            while ended.recv_timeout(SIGNAL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                // An interpreter that is shutting down cannot be attached to, and handles no more signals.
                if let Some(Err(raised)) = Python::try_attach(|py| py.check_signals()) {
                    cancelled.store(true, Ordering::Relaxed);
                    return Err(raised);
                }
            }
            worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload)).or_raise()
        })
    })
}
