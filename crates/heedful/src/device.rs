//! Choosing where attention on host tensors runs.

mod backend;
mod unfused;

use std::fmt;
use std::num::NonZeroUsize;

use heedful_core::{
    Append, Appended, Attention, Backward, BlockMasking, Error, Gradients, Indexer, Merge, Problem, Progress, Result,
    View, ViewMut, reference,
};

use self::backend::Backend;

/// Something that computes attention on tensors in host memory. It is cheap to clone, and may be shared by threads.
///
/// A GPU copies the inputs in and the outputs back. For tensors that are already there, see the modules `cuda` and
/// `wgpu`.
#[derive(Clone, Debug)]
pub struct Device {
    backend: Backend,
    /// For `auto` on a machine with a GPU: what takes the problems that the GPU cannot.
    fallback: Option<Backend>,
}

impl Device {
    /// Opens `auto`, `cpu`, `cuda[:N]`, `wgpu[:N]`, `emu:ARCH` or `reference`. One that cannot be had is an error.
    ///
    /// `auto` is the first usable GPU for the problems that it has a kernel for, and otherwise the CPU. It prefers
    /// CUDA to wgpu, and never takes an adapter that is software.
    pub fn open(name: &str) -> Result<Self> {
        let numbered = name.split_once(':').and_then(|(family, ordinal)| Some((family, ordinal.parse().ok()?)));
        let backend = match (name, numbered) {
            ("auto", _) => match Backend::first_gpu()? {
                Some(backend) => return Ok(Self { backend, fallback: Backend::cpu().ok() }),
                None => Backend::cpu()?,
            },
            ("cpu", _) => Backend::cpu()?,
            ("cuda", _) => Backend::cuda(Some(0))?,
            (_, Some(("cuda", ordinal))) => Backend::cuda(Some(ordinal))?,
            ("wgpu", _) => Backend::wgpu(Some(0))?,
            (_, Some(("wgpu", ordinal))) => Backend::wgpu(Some(ordinal))?,
            ("reference", _) => Backend::Reference,
            _ if name.starts_with("emu:") => Backend::emulated(&name["emu:".len()..])?,
            _ => {
                return Err(Error::UnknownName {
                    what: "device",
                    given: name.into(),
                    known: "auto, cpu, cuda[:N], wgpu[:N], emu:ARCH or reference",
                });
            }
        };
        Ok(Self { backend, fallback: None })
    }

    /// Limits the CPU's kernels to `threads` threads, in place of all cores.
    #[must_use]
    pub fn with_threads(self, threads: NonZeroUsize) -> Self {
        Self {
            backend: self.backend.with_threads(threads),
            fallback: self.fallback.map(|cpu| cpu.with_threads(threads)),
        }
    }

    /// The device that `auto` takes for `problem`. Any other device returns itself.
    #[must_use]
    pub fn chosen_for(&self, problem: &Problem) -> Self {
        Self { backend: self.backend_for(problem).clone(), fallback: None }
    }

    /// The name that [`open`](Self::open) takes. `Display` adds a description of the hardware.
    pub fn name(&self) -> String {
        match &self.backend {
            _ if self.fallback.is_some() => "auto".into(),
            Backend::Reference => "reference".into(),
            #[cfg(feature = "cpu")]
            Backend::Cpu(_) => "cpu".into(),
            #[cfg(feature = "cuda")]
            Backend::Cuda(gpu) => gpu.card().device_name(),
            #[cfg(feature = "wgpu")]
            Backend::Wgpu(gpu) => gpu.device_name().into(),
        }
    }

    /// Computes attention into `out` and, if given, the LSE (natural log-sum-exp) into a dense `[batch, heads, q_len]`.
    pub fn forward(&self, attention: &Attention<View<'_>>, out: ViewMut<'_>, lse: Option<&mut [f32]>) -> Result<()> {
        self.forward_with_progress(attention, out, lse, Progress::NONE)
    }

    /// [`forward`](Self::forward), with a watcher that can cancel it.
    pub fn forward_with_progress(
        &self,
        attention: &Attention<View<'_>>,
        mut out: ViewMut<'_>,
        mut lse: Option<&mut [f32]>,
        progress: Progress<'_>,
    ) -> Result<()> {
        self.or_fallback(self.backend_for(attention.problem()), |backend| {
            backend.forward(attention, out.reborrow(), lse.as_deref_mut(), progress)
        })
    }

    /// Computes the gradients of a forward call: dQ, dK and dV.
    pub fn backward(&self, backward: &Backward<View<'_>>, gradients: Gradients<ViewMut<'_>>) -> Result<()> {
        self.backward_with_progress(backward, gradients, Progress::NONE)
    }

    /// [`backward`](Self::backward), with a watcher that can cancel it.
    pub fn backward_with_progress(
        &self,
        backward: &Backward<View<'_>>,
        mut gradients: Gradients<ViewMut<'_>>,
        progress: Progress<'_>,
    ) -> Result<()> {
        let first = self.backend_if(|backend| backend.supports_backward(backward.attention().problem()));
        self.or_fallback(first, |backend| backend.backward(backward, gradients.reborrow(), progress))
    }

    /// Makes a block mask, which calls with the same function and lengths can share.
    pub fn block_mask(&self, masking: &BlockMasking<View<'_>>, out: ViewMut<'_>) -> Result<()> {
        self.block_mask_with_progress(masking, out, Progress::NONE)
    }

    /// [`block_mask`](Self::block_mask), with a watcher that can cancel it.
    pub fn block_mask_with_progress(
        &self,
        masking: &BlockMasking<View<'_>>,
        mut out: ViewMut<'_>,
        progress: Progress<'_>,
    ) -> Result<()> {
        self.or_fallback(&self.backend, |backend| backend.block_mask(masking, out.reborrow(), progress))
    }

    /// Lists each query's best keys, in an i32 tensor of [`Indexer::shape`].
    pub fn indexer(&self, indexer: &Indexer<View<'_>>, out: ViewMut<'_>) -> Result<()> {
        self.indexer_with_progress(indexer, out, Progress::NONE)
    }

    /// [`indexer`](Self::indexer), with a watcher that can cancel it.
    pub fn indexer_with_progress(
        &self,
        indexer: &Indexer<View<'_>>,
        mut out: ViewMut<'_>,
        progress: Progress<'_>,
    ) -> Result<()> {
        self.or_fallback(&self.backend, |backend| backend.indexer(indexer, out.reborrow(), progress))
    }

    /// Writes new keys and values into a KV cache, and applies RoPE to the keys and their queries.
    pub fn append(&self, append: &Append<View<'_>>, outputs: Appended<ViewMut<'_>>) -> Result<()> {
        match self.nearest() {
            Backend::Reference => reference::append(append, outputs),
            #[cfg(feature = "cpu")]
            Backend::Cpu(cpu) => cpu.append(append, outputs),
            #[cfg(feature = "cuda")]
            Backend::Cuda(gpu) => gpu.append_staged(append, outputs),
            #[cfg(feature = "wgpu")]
            Backend::Wgpu(gpu) => gpu.append_staged(append, outputs),
        }
    }

    /// Merges results over different keys into `out` and, if given, their LSEs into `lse`.
    pub fn merge(&self, merge: &Merge<'_, View<'_>>, out: ViewMut<'_>, lse: Option<&mut [f32]>) -> Result<()> {
        match self.nearest() {
            Backend::Reference => reference::merge(merge, out, lse),
            #[cfg(feature = "cpu")]
            Backend::Cpu(cpu) => cpu.merge(merge, out, lse),
            #[cfg(feature = "cuda")]
            Backend::Cuda(gpu) => gpu.merge_staged(merge, out, lse),
            #[cfg(feature = "wgpu")]
            Backend::Wgpu(gpu) => gpu.merge_staged(merge, out, lse),
        }
    }

    /// For Python: lets `progress` cancel calls that take no watcher, which are long only on the emulator.
    #[doc(hidden)]
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn watched(&self, progress: Progress<'_>, work: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Backend::Cuda(gpu) = &self.backend {
            return gpu.watched(progress, |gpu| work(&Self { backend: Backend::Cuda(gpu.clone()), ..self.clone() }));
        }
        work(self)
    }

    /// For work that is only a pass over memory, which is not worth a copy to a GPU.
    fn nearest(&self) -> &Backend {
        self.fallback.as_ref().unwrap_or(&self.backend)
    }

    /// Some limits show only in the tensors, such as the size of a pool of pages. A refused call has written nothing.
    fn or_fallback(&self, first: &Backend, mut call: impl FnMut(&Backend) -> Result<()>) -> Result<()> {
        match (call(first), &self.fallback) {
            (Err(Error::Unsupported { .. }), Some(fallback)) => call(fallback),
            (result, _) => result,
        }
    }

    fn backend_for(&self, problem: &Problem) -> &Backend {
        self.backend_if(|backend| backend.supports(problem))
    }

    fn backend_if(&self, supports: impl Fn(&Backend) -> bool) -> &Backend {
        self.fallback.as_ref().filter(|_| !supports(&self.backend)).unwrap_or(&self.backend)
    }
}

/// For the tests, which choose the instruction set. It is not part of the stable interface.
#[doc(hidden)]
#[cfg(feature = "cpu")]
impl From<heedful_cpu::Cpu> for Device {
    fn from(cpu: heedful_cpu::Cpu) -> Self {
        Self { backend: Backend::Cpu(cpu), fallback: None }
    }
}

/// Copies host tensors to the caller's own wgpu device and back.
#[cfg(feature = "wgpu")]
impl From<heedful_wgpu::Gpu> for Device {
    fn from(gpu: heedful_wgpu::Gpu) -> Self {
        Self { backend: Backend::Wgpu(gpu), fallback: None }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.fallback {
            Some(fallback) => write!(f, "{}, else {fallback}", self.backend),
            None => self.backend.fmt(f),
        }
    }
}
