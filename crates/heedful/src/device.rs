//! Choosing where attention on host tensors runs.

use std::fmt;
use std::num::NonZeroUsize;

use heedful_core::{Attention, Error, Problem, Progress, Result, View, ViewMut, reference};

/// Something that computes attention on tensors in host memory. It is cheap to clone, and may be shared by threads.
#[derive(Clone, Debug)]
pub struct Device(Backend);

#[derive(Clone, Debug)]
enum Backend {
    Reference,
    #[cfg(feature = "cpu")]
    Cpu(heedful_cpu::Cpu),
}

impl Device {
    /// Opens `auto`, `cpu`, `cuda`, `cuda:N` or `reference`. A device that cannot be had is an error, never another.
    pub fn open(name: &str) -> Result<Self> {
        match name {
            "reference" => Ok(Self(Backend::Reference)),
            #[cfg(feature = "cpu")]
            "auto" | "cpu" => Ok(Self(Backend::Cpu(heedful_cpu::Cpu::new()))),
            _ => Err(Error::UnknownName {
                what: "device",
                given: name.into(),
                known: "auto, cpu, cuda[:N] or reference",
            }),
        }
    }

    /// Limits work on the CPU to `threads` threads, in place of all cores.
    #[must_use]
    pub fn with_threads(self, threads: NonZeroUsize) -> Self {
        match self.0 {
            #[cfg(feature = "cpu")]
            Backend::Cpu(cpu) => Self(Backend::Cpu(cpu.with_threads(threads))),
            other => Self(other),
        }
    }

    /// The device that `auto` takes for `problem`. Any other device returns itself.
    #[must_use]
    pub fn chosen_for(&self, _problem: &Problem) -> Self {
        self.clone()
    }

    /// The name that [`open`](Self::open) takes. `Display` adds a description of the hardware.
    pub fn name(&self) -> String {
        match &self.0 {
            Backend::Reference => "reference".into(),
            #[cfg(feature = "cpu")]
            Backend::Cpu(_) => "cpu".into(),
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
        match &self.0 {
            Backend::Reference => reference::forward(attention, out, lse, progress),
            #[cfg(feature = "cpu")]
            Backend::Cpu(cpu) => cpu.forward(attention, out, lse, progress),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Backend::Reference => write!(f, "reference (f64)"),
            #[cfg(feature = "cpu")]
            Backend::Cpu(cpu) => write!(f, "cpu ({cpu})"),
        }
    }
}
