//! The kinds of device: how each is opened, and how it takes the two passes.

use std::fmt;
use std::num::NonZeroUsize;

use heedful_core::{
    Attention, Backward, BlockMasking, Gradients, Indexer, Problem, Progress, Result, View, ViewMut, reference,
};

#[derive(Clone, Debug)]
pub(super) enum Backend {
    Reference,
    #[cfg(feature = "cpu")]
    Cpu(heedful_cpu::Cpu),
    #[cfg(feature = "cuda")]
    Cuda(heedful_cuda::Gpu),
    #[cfg(feature = "wgpu")]
    Wgpu(heedful_wgpu::Gpu),
}

#[cfg_attr(not(all(feature = "cpu", feature = "emu", feature = "wgpu")), allow(unused_variables))]
impl Backend {
    pub(super) fn cpu() -> Result<Self> {
        #[cfg(feature = "cpu")]
        return Ok(Self::Cpu(heedful_cpu::Cpu::new()));
        #[cfg(not(feature = "cpu"))]
        Err(left_out("cpu"))
    }

    /// One that fails only because of the kernels that the environment asks for is not passed over in silence.
    pub(super) fn first_gpu() -> Result<Option<Self>> {
        let cuda = Self::cuda(None);
        #[cfg(feature = "cuda")]
        if heedful_cuda::Family::asked_for()?.is_some() && heedful_cuda::survey().is_ok_and(|it| !it.cards.is_empty()) {
            return cuda.map(Some);
        }
        Ok(cuda.or_else(|_| Self::wgpu(None)).ok())
    }

    /// The GPU with this ordinal, or else the first that is usable.
    pub(super) fn cuda(ordinal: Option<usize>) -> Result<Self> {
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
    pub(super) fn wgpu(ordinal: Option<usize>) -> Result<Self> {
        #[cfg(feature = "wgpu")]
        return ordinal.map_or_else(heedful_wgpu::Gpu::open_hardware, heedful_wgpu::Gpu::open).map(Self::Wgpu);
        #[cfg(not(feature = "wgpu"))]
        Err(left_out("wgpu"))
    }

    pub(super) fn emulated(arch: &str) -> Result<Self> {
        #[cfg(feature = "emu")]
        return heedful_cuda::Gpu::emulated(arch).map(Self::Cuda);
        #[cfg(not(feature = "emu"))]
        Err(left_out("emu"))
    }

    pub(super) fn with_threads(self, threads: NonZeroUsize) -> Self {
        match self {
            #[cfg(feature = "cpu")]
            Self::Cpu(cpu) => Self::Cpu(cpu.with_threads(threads)),
            Self::Reference => self,
            #[cfg(feature = "cuda")]
            Self::Cuda(_) => self,
            #[cfg(feature = "wgpu")]
            Self::Wgpu(_) => self,
        }
    }

    pub(super) fn forward(
        &self,
        attention: &Attention<View<'_>>,
        out: ViewMut<'_>,
        lse: Option<&mut [f32]>,
        progress: Progress<'_>,
    ) -> Result<()> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => {
                attention.check_outputs(&out, lse.as_deref())?;
                gpu.watched(progress, |gpu| {
                    let mut staged = heedful_cuda::Staged::new(gpu, attention)?;
                    staged.run(1)?;
                    staged.read(out, lse)
                })
            }
            _ if attention.problem().options().lse_of_keys => {
                Err(crate::Error::Unsupported { device: self.to_string(), reason: "only CUDA has lse_of_keys".into() })
            }
            Self::Reference => reference::forward(attention, out, lse, progress),
            #[cfg(feature = "cpu")]
            Self::Cpu(cpu) => cpu.forward(attention, out, lse, progress),
            #[cfg(feature = "wgpu")]
            Self::Wgpu(_) if attention.problem().options().unrounded => {
                Err(crate::Error::Unsupported { device: self.to_string(), reason: "it has no unrounded output".into() })
            }
            #[cfg(feature = "wgpu")]
            Self::Wgpu(gpu) => gpu.forward_staged(attention, out, lse, |plan| plan.run(progress)),
        }
    }

    pub(super) fn backward(
        &self,
        backward: &Backward<View<'_>>,
        gradients: Gradients<ViewMut<'_>>,
        progress: Progress<'_>,
    ) -> Result<()> {
        match self {
            Self::Reference => reference::backward(backward, gradients, progress),
            #[cfg(feature = "cpu")]
            Self::Cpu(cpu) => cpu.backward(backward, gradients, progress),
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.watched(progress, |gpu| gpu.backward_staged(backward, &mut { gradients })),
            #[cfg(feature = "wgpu")]
            Self::Wgpu(gpu) => gpu.backward_staged(backward, gradients, |plan| plan.run(progress)),
        }
    }

    pub(super) fn block_mask(
        &self,
        masking: &BlockMasking<View<'_>>,
        out: ViewMut<'_>,
        progress: Progress<'_>,
    ) -> Result<()> {
        match self {
            Self::Reference => reference::block_mask(masking, out, progress),
            #[cfg(feature = "cpu")]
            Self::Cpu(cpu) => cpu.block_mask(masking, out, progress),
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.watched(progress, |gpu| gpu.block_mask_staged(masking, out)),
            #[cfg(feature = "wgpu")]
            Self::Wgpu(gpu) => gpu.block_mask_staged(masking, out, progress),
        }
    }

    pub(super) fn indexer(&self, indexer: &Indexer<View<'_>>, out: ViewMut<'_>, progress: Progress<'_>) -> Result<()> {
        match self {
            Self::Reference => reference::indexer(indexer, out, progress),
            #[cfg(feature = "cpu")]
            Self::Cpu(cpu) => cpu.indexer(indexer, out, progress),
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.watched(progress, |gpu| gpu.indexer_staged(indexer, out)),
            #[cfg(feature = "wgpu")]
            Self::Wgpu(gpu) => gpu.indexer_staged(indexer, out, progress),
        }
    }

    pub(super) fn supports(&self, problem: &Problem) -> bool {
        match self {
            Self::Reference => true,
            #[cfg(feature = "cpu")]
            Self::Cpu(_) => true,
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.card().check_supports(problem).is_ok(),
            #[cfg(feature = "wgpu")]
            Self::Wgpu(gpu) => gpu.check_supports(problem).is_ok(),
        }
    }

    pub(super) fn supports_backward(&self, problem: &Problem) -> bool {
        match self {
            Self::Reference => true,
            #[cfg(feature = "cpu")]
            Self::Cpu(_) => true,
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.card().check_supports_backward(problem).is_ok(),
            #[cfg(feature = "wgpu")]
            Self::Wgpu(gpu) => gpu.check_supports(problem).is_ok(),
        }
    }
}

#[cfg(not(all(feature = "cpu", feature = "emu", feature = "wgpu")))]
fn left_out(device: &str) -> heedful_core::Error {
    heedful_core::Error::Unavailable {
        device: device.into(),
        reason: format!("heedful was built without its feature `{device}`"),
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
