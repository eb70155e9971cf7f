//! One GPU: it plans calls, compiles the kernels that they name, and launches them.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use heedful_core::{Attention, DeviceView, Error, Result};

use crate::driver::{Api, Function, Native};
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
pub struct Gpu(Arc<Shared>);

/// Each variant has a lock of its own, so that compiling one does not hold up calls to the others.
type Slot = Arc<Mutex<Option<Arc<Function>>>>;

#[derive(Debug)]
struct Shared {
    driver: Box<dyn Driver>,
    kernels: Mutex<HashMap<Variant, Slot>>,
}

impl Gpu {
    /// The GPU with this ordinal, in its primary context: the one that PyTorch, candle and the runtime API use.
    pub fn open(ordinal: usize) -> Result<Self> {
        static OPENED: Mutex<Vec<Gpu>> = Mutex::new(Vec::new());
        let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = opened.iter().find(|gpu| gpu.card().ordinal == ordinal) {
            return Ok(gpu.clone());
        }
        let api = Api::get()?;
        let cards = api.cards()?;
        let card = cards.get(ordinal).ok_or_else(|| Error::Unavailable {
            device: format!("cuda:{ordinal}"),
            reason: format!("GPUs are numbered from 0, and the driver sees {}", cards.len()),
        })?;
        card.check_usable()?;
        let context = api.primary_context(card)?;
        // SAFETY: a retained primary context lasts as long as the process.
        let gpu = Self::with_driver(unsafe { Native::new(api, card.clone(), context) });
        opened.push(gpu.clone());
        Ok(gpu)
    }

    /// The GPU of this thread's current context, in that context. Keep the result: it holds the compiled kernels.
    ///
    /// # Safety
    /// The context must outlive the result and its clones. One of those must outlive all the work that they queue and
    /// the graphs that capture it, since dropping the last unloads the kernels.
    pub unsafe fn in_current_context() -> Result<Self> {
        let api = Api::get()?;
        let (card, context) = api.current_context()?.ok_or_else(|| Error::Unavailable {
            device: "cuda".into(),
            reason: "this thread has no current context".into(),
        })?;
        card.check_usable()?;
        // SAFETY: the caller's promise.
        Ok(Self::with_driver(unsafe { Native::new(api, card, context) }))
    }

    /// A new GPU of the architecture `arch`, emulated on the CPU. Any finding in a kernel is an error.
    #[cfg(feature = "emu")]
    pub fn emulated(arch: &str) -> Result<Self> {
        // So few that small problems already give each persistent block several tiles.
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

    fn with_driver(driver: impl Driver + 'static) -> Self {
        Self(Arc::new(Shared { driver: Box::new(driver), kernels: Mutex::default() }))
    }

    /// The hardware.
    pub fn card(&self) -> &Card {
        self.driver().card()
    }

    /// What runs the plans.
    pub fn driver(&self) -> &dyn Driver {
        &*self.0.driver
    }

    /// Decides how to compute `attention` into `out` and, if given, the dense log-sum-exp at `lse`.
    pub fn plan(&self, attention: &Attention<DeviceView>, out: DeviceView, lse: Option<u64>) -> Result<Plan> {
        Plan::new(self.card(), attention, out, lse)
    }

    /// Queues `plan` on `stream`. If it needs a workspace and gets none, one is allocated in the stream's order.
    ///
    /// # Safety
    /// The stream, the plan's tensors and the workspace must belong to this GPU's context. Until the stream has passed
    /// the call they must stay allocated, and nothing else may write the inputs or use the outputs or the workspace.
    pub unsafe fn launch(&self, plan: &Plan, stream: Stream, workspace: Option<Workspace>) -> Result<()> {
        let (driver, needed) = (self.driver(), plan.workspace_bytes());
        // SAFETY: the caller's promise; a plan touches only its tensors and `needed` bytes of workspace.
        unsafe {
            match workspace {
                Some(Workspace { bytes, .. }) if bytes < needed => {
                    Err(Error::WorkspaceTooSmall { given: bytes, needed })
                }
                Some(Workspace { address: 0, .. }) if needed > 0 => Err(Error::WorkspaceNull { needed }),
                Some(Workspace { address, .. }) => self.run(&plan.steps(address), stream),
                None if needed == 0 => self.run(&plan.steps(0), stream),
                None => {
                    let address = driver.allocate_on(needed, stream)?;
                    self.run(&plan.steps(address), stream).and(driver.free_on(address, stream))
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
        unsafe { self.launch(&self.plan(attention, out, lse)?, stream, None) }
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
        let slot = self.0.kernels.lock().unwrap_or_else(PoisonError::into_inner).entry(variant).or_default().clone();
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        match &*slot {
            Some(function) => Ok(function.clone()),
            // SAFETY: the caller's promise.
            None => Ok(slot.insert(Arc::new(unsafe { self.driver().load(&variant.module(), image) }?)).clone()),
        }
    }

    pub(crate) unsafe fn run(&self, steps: &[Step], stream: Stream) -> Result<()> {
        // SAFETY: the promise of `launch`'s caller.
        steps.iter().try_for_each(|step| unsafe {
            match *step {
                Step::Fill { address, word, count } => self.driver().fill(address, word, count, stream),
                Step::Launch { variant, blocks, cluster, ref arguments } => {
                    self.driver().launch(&*self.function(variant)?, blocks, cluster, arguments, stream)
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
