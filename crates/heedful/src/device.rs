//! Choosing where attention on host tensors runs.

mod stages;

use std::fmt;
use std::num::NonZeroUsize;

use heedful_core::{
    Append, Appended, Attention, Backward, Error, Gradients, Merge, Problem, Progress, Result, View, ViewMut, reference,
};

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

#[derive(Clone, Debug)]
enum Backend {
    Reference,
    #[cfg(feature = "cpu")]
    Cpu(heedful_cpu::Cpu),
    #[cfg(feature = "cuda")]
    Cuda(heedful_cuda::Gpu),
    #[cfg(feature = "wgpu")]
    Wgpu(heedful_wgpu::Gpu),
}

impl Device {
    /// Opens `auto`, `cpu`, `cuda[:N]`, `wgpu[:N]`, `emu:ARCH` or `reference`. One that cannot be had is an error.
    ///
    /// `auto` is the first usable GPU for the problems that it has a kernel for, and otherwise the CPU. It prefers
    /// CUDA to wgpu, and never takes an adapter that is software.
    pub fn open(name: &str) -> Result<Self> {
        let numbered = name.split_once(':').and_then(|(family, ordinal)| Some((family, ordinal.parse().ok()?)));
        let backend = match (name, numbered) {
            ("auto", _) => match Backend::cuda(None).or_else(|_| Backend::wgpu(None)) {
                Ok(backend) => return Ok(Self { backend, fallback: Backend::cpu().ok() }),
                Err(_) => Backend::cpu()?,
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

    /// Computes attention into `out` and, if given, the natural log-sum-exp into a dense `[batch, heads, q_len]`.
    pub fn forward(&self, attention: &Attention<View<'_>>, out: ViewMut<'_>, lse: Option<&mut [f32]>) -> Result<()> {
        self.forward_with_progress(attention, out, lse, Progress::NONE)
    }

    /// [`forward`](Self::forward), with a watcher that can cancel it.
    pub fn forward_with_progress(
        &self,
        attention: &Attention<View<'_>>,
        out: ViewMut<'_>,
        lse: Option<&mut [f32]>,
        progress: Progress<'_>,
    ) -> Result<()> {
        match self.backend_for(attention.problem()) {
            Backend::Reference => reference::forward(attention, out, lse, progress),
            #[cfg(feature = "cpu")]
            Backend::Cpu(cpu) => cpu.forward(attention, out, lse, progress),
            #[cfg(feature = "cuda")]
            Backend::Cuda(gpu) => {
                attention.check_outputs(&out, lse.as_deref())?;
                let mut staged = heedful_cuda::Staged::new(gpu, attention)?;
                progress.report(0, 1)?;
                staged.run(1)?;
                staged.read(out, lse)?;
                progress.report(1, 1)
            }
            #[cfg(feature = "wgpu")]
            Backend::Wgpu(gpu) => gpu.forward_staged(attention, out, lse, |plan| plan.run(progress)),
        }
    }

    /// Computes the gradients of a forward call.
    pub fn backward(&self, backward: &Backward<View<'_>>, gradients: Gradients<ViewMut<'_>>) -> Result<()> {
        self.backward_with_progress(backward, gradients, Progress::NONE)
    }

    /// [`backward`](Self::backward), with a watcher that can cancel it.
    pub fn backward_with_progress(
        &self,
        backward: &Backward<View<'_>>,
        gradients: Gradients<ViewMut<'_>>,
        progress: Progress<'_>,
    ) -> Result<()> {
        match self.backend_if(|backend| backend.supports_backward(backward.attention().problem())) {
            Backend::Reference => reference::backward(backward, gradients, progress),
            #[cfg(feature = "cpu")]
            Backend::Cpu(cpu) => cpu.backward(backward, gradients, progress),
            #[cfg(feature = "cuda")]
            Backend::Cuda(gpu) => {
                progress.report(0, 1)?;
                gpu.backward_staged(backward, &mut { gradients })?;
                progress.report(1, 1)
            }
            #[cfg(feature = "wgpu")]
            Backend::Wgpu(gpu) => gpu.backward_staged(backward, gradients, |plan| plan.run(progress)),
        }
    }

    /// Writes new keys and values into a cache, and rotates them and their queries.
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

    /// Merges results over different keys into `out` and, if given, their log-sum-exps into `lse`.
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

    /// For work that is only a pass over memory, which is not worth a copy to a GPU.
    fn nearest(&self) -> &Backend {
        self.fallback.as_ref().unwrap_or(&self.backend)
    }

    fn backend_for(&self, problem: &Problem) -> &Backend {
        self.backend_if(|backend| backend.supports(problem))
    }

    fn backend_if(&self, supports: impl Fn(&Backend) -> bool) -> &Backend {
        self.fallback.as_ref().filter(|_| !supports(&self.backend)).unwrap_or(&self.backend)
    }
}

#[cfg_attr(not(all(feature = "cpu", feature = "emu", feature = "wgpu")), allow(unused_variables))]
impl Backend {
    fn cpu() -> Result<Self> {
        #[cfg(feature = "cpu")]
        return Ok(Self::Cpu(heedful_cpu::Cpu::new()));
        #[cfg(not(feature = "cpu"))]
        Err(left_out("cpu"))
    }

    /// The GPU with this ordinal, or else the first that is usable.
    fn cuda(ordinal: Option<usize>) -> Result<Self> {
        #[cfg(feature = "cuda")]
        {
            let first_usable =
                || heedful_cuda::survey().ok()?.cards.iter().position(|card| card.check_usable().is_ok());
            heedful_cuda::Gpu::open(ordinal.or_else(first_usable).unwrap_or(0)).map(Self::Cuda)
        }
        #[cfg(not(feature = "cuda"))]
        Err(left_out("cuda"))
    }

    /// The adapter with this ordinal, or else the first that is hardware.
    fn wgpu(ordinal: Option<usize>) -> Result<Self> {
        #[cfg(feature = "wgpu")]
        return ordinal.map_or_else(heedful_wgpu::Gpu::open_hardware, heedful_wgpu::Gpu::open).map(Self::Wgpu);
        #[cfg(not(feature = "wgpu"))]
        Err(left_out("wgpu"))
    }

    fn emulated(arch: &str) -> Result<Self> {
        #[cfg(feature = "emu")]
        return heedful_cuda::Gpu::emulated(arch).map(Self::Cuda);
        #[cfg(not(feature = "emu"))]
        Err(left_out("emu"))
    }

    fn with_threads(self, threads: NonZeroUsize) -> Self {
        match self {
            #[cfg(feature = "cpu")]
            Self::Cpu(cpu) => Self::Cpu(cpu.with_threads(threads)),
            _ => self,
        }
    }

    fn supports(&self, problem: &Problem) -> bool {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.card().check_supports(problem).is_ok(),
            #[cfg(feature = "wgpu")]
            Self::Wgpu(gpu) => gpu.check_supports(problem).is_ok(),
            _ => true,
        }
    }

    fn supports_backward(&self, problem: &Problem) -> bool {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.card().check_supports_backward(problem).is_ok(),
            #[cfg(feature = "wgpu")]
            Self::Wgpu(gpu) => gpu.check_supports(problem).is_ok(),
            _ => true,
        }
    }
}

#[cfg(not(all(feature = "cpu", feature = "emu", feature = "wgpu")))]
fn left_out(device: &str) -> Error {
    Error::Unavailable { device: device.into(), reason: format!("heedful was built without its feature `{device}`") }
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

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reference => write!(f, "reference (f64)"),
            #[cfg(feature = "cpu")]
            Self::Cpu(cpu) => write!(f, "cpu ({cpu})"),
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.fmt(f),
            #[cfg(feature = "wgpu")]
            Self::Wgpu(gpu) => gpu.fmt(f),
        }
    }
}
