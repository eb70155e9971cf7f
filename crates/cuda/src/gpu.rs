//! One GPU: it plans calls, compiles the kernels that they name, and launches them.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;
use heedful_core::{Attention, DeviceView, Error, Result};

use crate::contexts::Contexts;
use crate::driver::{Function, Stop};
use crate::{Card, Driver, Plan, Step, Stream, Variant};

/// Scratch memory for one call, on the GPU. What it holds before and after does not matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workspace {
    /// A device pointer, with any alignment.
    pub address: u64,
    /// Its size.
    pub bytes: usize,
}

/// A GPU and the kernels compiled for it. It is cheap to clone, and may be shared by threads.
#[derive(Clone, Debug)]
pub struct Gpu {
    shared: Arc<Shared>,
    /// Where to find the caller's context. With none, all work is queued in the driver's own.
    pub(crate) contexts: Option<&'static Contexts>,
    pub(crate) stop: Option<Stop>,
}

/// Each variant has a lock of its own, so that compiling one does not hold up calls to the others.
type Slot = Arc<Mutex<Option<Arc<Function>>>>;

#[derive(Debug)]
struct Shared {
    driver: Box<dyn Driver>,
    kernels: Arc<Mutex<HashMap<Variant, Slot>>>,
}

impl Gpu {
    /// A new GPU of the architecture `arch`, emulated on the CPU. Any finding in a kernel is an error.
    #[cfg(feature = "emu")]
    pub fn emulated(arch: &str) -> Result<Self> {
        // So few that small problems already give each persistent CTA several tiles.
        Self::emulated_with(arch, 3)
    }

    /// Like [`emulated`](Self::emulated), with work planned for so many `multiprocessors`.
    #[cfg(feature = "emu")]
    #[doc(hidden)]
    pub fn emulated_with(arch: &str, multiprocessors: u32) -> Result<Self> {
        let driver = crate::driver::Emulated::new(arch, multiprocessors)?;
        driver.card().check_usable()?;
        Ok(Self::with_driver(driver))
    }

    pub(crate) fn with_driver(driver: impl Driver + 'static) -> Self {
        let shared = Arc::new(Shared { driver: Box::new(driver), kernels: Arc::default() });
        Self { shared, contexts: None, stop: None }
    }

    /// A GPU whose `driver` runs the very functions that ours does.
    pub(crate) fn with_same_kernels(&self, driver: impl Driver + 'static) -> Self {
        let shared = Arc::new(Shared { driver: Box::new(driver), kernels: self.shared.kernels.clone() });
        Self { shared, contexts: None, stop: None }
    }

    /// Whether the two are clones, so that the handles of one mean the same to the other.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// The hardware.
    pub fn card(&self) -> &Card {
        self.driver().card()
    }

    /// What runs the plans.
    pub fn driver(&self) -> &dyn Driver {
        &*self.shared.driver
    }

    /// Decides how to compute `attention` into `out` and, if given, the dense LSE at `lse`.
    pub fn plan(&self, attention: &Attention<DeviceView>, out: DeviceView, lse: Option<u64>) -> Result<Plan> {
        Plan::new(self.card(), attention, out, lse)
    }

    /// Queues `plan` on `stream`. If it needs a workspace and gets none, one is allocated in the stream's order.
    ///
    /// # Safety
    /// The stream must be live, and the plan's tensors and the workspace must be memory of the context that
    /// [`for_stream`](Self::for_stream) finds. Until the stream has passed the call they must stay allocated, and
    /// nothing else may write the inputs or use the outputs or the workspace.
    pub unsafe fn launch(&self, plan: &Plan, stream: Stream, workspace: Option<Workspace>) -> Result<()> {
        // SAFETY: the caller's promise.
        let gpu = unsafe { self.for_stream(stream) }?;
        let (driver, needed) = (gpu.driver(), plan.workspace_bytes());
        // SAFETY: the caller's promise; a plan touches only its tensors and `needed` bytes of workspace.
        unsafe {
            match workspace {
                Some(Workspace { bytes, .. }) if bytes < needed => {
                    Err(Error::WorkspaceTooSmall { given: bytes, needed })
                }
                Some(Workspace { address: 0, .. }) if needed > 0 => Err(Error::WorkspaceNull { needed }),
                Some(Workspace { address, .. }) => gpu.run(&plan.steps(address), stream),
                None if needed == 0 => gpu.run(&plan.steps(0), stream),
                None => {
                    let address = driver.allocate_on(needed, stream)?;
                    gpu.run(&plan.steps(address), stream).and(driver.free_on(address, stream))
                }
            }
        }
    }

    /// [`plan`](Self::plan), then [`launch`](Self::launch) with no workspace.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub unsafe fn forward(
        &self,
        attention: &Attention<DeviceView>,
        out: DeviceView,
        lse: Option<u64>,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue(stream, |card| Plan::new(card, attention, out, lse)) }
    }

    /// Makes a plan for the context of `stream`, and launches it with no workspace.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub unsafe fn queue(&self, stream: Stream, plan: impl FnOnce(&Card) -> Result<Plan>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let gpu = self.for_stream(stream)?;
            gpu.launch(&plan(gpu.card())?, stream, None)
        }
    }

    /// The kernel for `variant`, which the first call compiles.
    pub fn function(&self, variant: Variant) -> Result<Arc<Function>> {
        // SAFETY: there is no image.
        unsafe { self.function_from(variant, None) }
    }

    /// Like [`function`](Self::function), but a first call loads `image`, if given, in place of the variant's PTX.
    ///
    /// # Safety
    /// The image must be whole machine code, or PTX that ends in NUL. On hardware it must do what the variant does.
    pub unsafe fn function_from(&self, variant: Variant, image: Option<&[u8]>) -> Result<Arc<Function>> {
        let slot =
            self.shared.kernels.lock().unwrap_or_else(PoisonError::into_inner).entry(variant).or_default().clone();
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        match &*slot {
            Some(function) => Ok(function.clone()),
            // SAFETY: the caller's promise.
            None => Ok(slot.insert(Arc::new(unsafe { self.driver().load(&variant.module(), image) }?)).clone()),
        }
    }

    /// Queues `steps` in the driver's own context.
    pub(crate) unsafe fn run(&self, steps: &[Step], stream: Stream) -> Result<()> {
        // SAFETY: the promise of `launch`'s caller.
        steps.iter().try_for_each(|step| unsafe {
            match *step {
                Step::Fill { address, word, count } => self.driver().fill(address, word, count, stream),
                Step::Launch { variant, ctas, cluster, ref arguments, .. } => {
                    let function = self.function(variant)?;
                    self.driver().launch(&function, ctas, cluster, arguments, stream, self.stop.as_ref())
                }
            }
        })
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.card().device_name(), self.card())
    }
}
