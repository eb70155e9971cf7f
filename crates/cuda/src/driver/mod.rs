//! The boundary between our plans and whatever runs them.

mod api;
mod cards;
mod context;
mod cu;
#[cfg(feature = "emu")]
mod emulated;
mod modules;
mod native;
mod pool;
mod tensor_map;

use std::borrow::Cow;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use heedful_core::Result;
use heedful_ptx::{Argument, Module};

use crate::Family;

pub(crate) use api::{Api, Handle};
pub(crate) use context::Context;
#[cfg(feature = "emu")]
pub(crate) use emulated::Emulated;
pub(crate) use native::Native;

/// A CUDA stream that somebody else owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(usize);

impl Stream {
    /// The legacy default stream.
    pub const DEFAULT: Self = Self(0);

    /// Wraps a `CUstream` or `cudaStream_t`.
    pub fn from_raw(stream: *mut c_void) -> Self {
        Self(stream.expose_provenance())
    }

    /// The `CUstream`.
    pub fn as_raw(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    /// Whether it stands for a stream of whichever context is current: the null, legacy or per-thread one.
    fn is_default(self) -> bool {
        self.0 <= cu::STREAM_PER_THREAD
    }
}

/// Set by another thread to end an emulated launch early. Hardware cannot be stopped.
pub type Stop = Arc<AtomicBool>;

/// What planning needs to know about a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    /// Its number, as in `cuda:N`.
    pub ordinal: usize,
    /// The architecture, as in `emu:ARCH`, if it is the emulator and not hardware.
    pub emulates: Option<&'static str>,
    /// The product's name.
    pub name: String,
    /// Major and minor.
    pub compute_capability: (u32, u32),
    /// Whose kernels it runs, where they take the call.
    pub family: Family,
    /// The streaming multiprocessors that work may use. A green context has fewer than its chip.
    pub multiprocessors: u32,
    /// What else a context limits. With none, the whole chip is planned for.
    pub share: Option<Share>,
    /// The size of its memory.
    pub memory_bytes: usize,
}

/// How a context's multiprocessors lie in their chip.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// How many the whole chip has.
    pub chip_multiprocessors: u32,
    /// How many can be scheduled together, as a cluster.
    pub largest_cluster: u32,
}

impl Card {
    /// Its name as a device: `cuda:N` or `emu:ARCH`.
    pub fn device_name(&self) -> String {
        self.emulates.map_or_else(|| format!("cuda:{}", self.ordinal), |arch| format!("emu:{arch}"))
    }

    /// What is left of it for a call that leaves `sm_margin` multiprocessors to other streams.
    pub(crate) fn less(&self, sm_margin: usize) -> Cow<'_, Self> {
        if sm_margin == 0 {
            return Cow::Borrowed(self);
        }
        let multiprocessors = (self.multiprocessors as usize).saturating_sub(sm_margin).max(1) as u32;
        Cow::Owned(Self { multiprocessors, ..self.clone() })
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.emulates.is_some() {
            return f.write_str("emulated on the CPU, with every check on");
        }
        let (major, minor) = self.compute_capability;
        write!(f, "{}, sm_{major}{minor}, {} GiB", self.name, self.memory_bytes >> 30)
    }
}

/// A kernel that a [`Driver`] has compiled.
#[derive(Clone, Debug)]
pub struct Function {
    /// The driver's name for it.
    pub handle: usize,
    /// Threads in a CTA.
    pub threads: u32,
    /// Bytes of dynamic shared memory.
    pub shared_bytes: u32,
    /// What the compiler said: spills and serialised products show here.
    pub log: String,
    starts_early: bool,
}

impl Function {
    fn new(handle: usize, module: &Module, log: String) -> Self {
        let Module { threads, shared_bytes, starts_early, .. } = *module;
        Self { handle, threads, shared_bytes, log, starts_early }
    }
}

/// One GPU and one context on it. Every method may be called from any thread.
///
/// # Safety
/// The `unsafe` methods need their streams, events and addresses to be live and of this context, any memory that
/// they touch to stay so until the stream has reached them, and an image to be whole.
#[expect(clippy::missing_safety_doc, reason = "the trait states it once for all its methods")]
pub trait Driver: fmt::Debug + Send + Sync {
    /// The GPU.
    fn card(&self) -> &Card;

    /// Compiles a kernel, or in its place `image`: machine code, or PTX that ends in NUL. It lasts as long as the driver.
    unsafe fn load(&self, module: &Module, image: Option<&[u8]>) -> Result<Function>;

    /// Queues a kernel on `ctas`, in clusters of `cluster`.
    unsafe fn launch(
        &self,
        function: &Function,
        ctas: u32,
        cluster: u32,
        arguments: &[Argument],
        stream: Stream,
        stop: Option<&Stop>,
    ) -> Result<()>;

    /// Queues setting `count` 32-bit words.
    unsafe fn fill(&self, address: u64, word: u32, count: usize, stream: Stream) -> Result<()>;

    /// Allocates at least one byte, aligned to 256.
    fn allocate(&self, bytes: usize) -> Result<u64>;

    /// Frees what [`allocate`](Self::allocate) gave, once the GPU is done with it.
    unsafe fn free(&self, address: u64) -> Result<()>;

    /// Allocates in a stream's order, without synchronising.
    unsafe fn allocate_on(&self, bytes: usize, stream: Stream) -> Result<u64>;

    /// Frees what [`allocate_on`](Self::allocate_on) gave, in a stream's order. With no pools, that waits.
    unsafe fn free_on(&self, address: u64, stream: Stream) -> Result<()>;

    /// Copies to the GPU, and waits until the bytes are there.
    unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<()>;

    /// Copies from the GPU, after the work in the default stream.
    unsafe fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()>;

    /// A new stream that does not wait for the default one.
    fn create_stream(&self) -> Result<Stream>;

    /// Destroys a stream, once its work is done.
    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()>;

    /// Waits for a stream's work.
    unsafe fn synchronize(&self, stream: Stream) -> Result<()>;

    /// Queues a new event, which notes when the stream reaches it.
    unsafe fn record_event(&self, stream: Stream) -> Result<usize>;

    /// Waits for the event `end`, and returns how long after `start` it came.
    unsafe fn time_between(&self, start: usize, end: usize) -> Result<Duration>;

    /// Destroys an event.
    unsafe fn destroy_event(&self, event: usize) -> Result<()>;
}
