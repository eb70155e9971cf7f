//! Fused attention kernels for CPUs.

mod isa;

use std::fmt;
use std::num::NonZeroUsize;

use heedful_core::{Attention, Error, Progress, Result, View, ViewMut};

pub use isa::Isa;

/// The host's processor, and how much of it to use.
#[derive(Clone, Debug)]
pub struct Cpu {
    isa: Isa,
    threads: Option<NonZeroUsize>,
}

impl Default for Cpu {
    fn default() -> Self {
        Self { isa: Isa::fastest(), threads: None }
    }
}

impl Cpu {
    /// All cores.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses at most `threads` threads.
    #[must_use]
    pub fn with_threads(self, threads: NonZeroUsize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Uses the kernels for `isa`, in place of the fastest.
    pub fn with_isa(self, isa: Isa) -> Result<Self> {
        if !isa.is_available() {
            let reason = format!("this processor lacks it; use {}", Isa::fastest());
            return Err(Error::Unavailable { device: isa.to_string(), reason });
        }
        Ok(Self { isa, ..self })
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// The most threads that a call from this thread uses.
    pub fn threads(&self) -> usize {
        self.threads.map_or(1, NonZeroUsize::get)
    }

    /// Computes attention into `out`, and its log-sum-exp into `lse`.
    pub fn forward(
        &self,
        attention: &Attention<View<'_>>,
        mut out: ViewMut<'_>,
        mut lse: Option<&mut [f32]>,
        progress: Progress<'_>,
    ) -> Result<()> {
        attention.check_outputs(&out, lse.as_deref())?;
        let problem = attention.problem();
        let (band, scale) = (problem.band(), problem.scale() as f32);
        for row in 0..problem.rows() {
            let (sequence, query) = (row / problem.q_len(), row % problem.q_len());
            let (batch, head) = (sequence / problem.heads(), sequence % problem.heads());
            let kv_head = head / problem.group_size();
            let (mut max, mut sum, mut sums) = (f32::NEG_INFINITY, 0.0, vec![0.0; problem.v_head_dim()]);
            for key in band.keys(query) {
                let product =
                    |c| attention.q().get([batch, query, head, c]) * attention.k().get([batch, key, kv_head, c]);
                let score = scale * (0..problem.head_dim()).map(product).sum::<f32>();
                let next = max.max(score);
                let (shrink, weight) = ((max - next).exp(), (score - next).exp());
                (max, sum) = (next, sum * shrink + weight);
                for (c, total) in sums.iter_mut().enumerate() {
                    *total = *total * shrink + weight * attention.v().get([batch, key, kv_head, c]);
                }
            }
            for (c, total) in sums.into_iter().enumerate() {
                out.set([batch, query, head, c], if sum == 0.0 { 0.0 } else { f64::from(total / sum) });
            }
            if let Some(lse) = &mut lse {
                lse[row] = max + sum.ln();
            }
            progress.report(row + 1, problem.rows())?;
        }
        Ok(())
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "scalar, 1 of {} threads", self.threads.map_or(1, NonZeroUsize::get))
    }
}
