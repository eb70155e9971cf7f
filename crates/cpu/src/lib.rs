//! Fused attention kernels for CPUs.

use std::fmt;
use std::num::NonZeroUsize;

use heedful_core::{Attention, Progress, Result, View, ViewMut};

/// The host's processor, and how much of it to use.
#[derive(Clone, Debug, Default)]
pub struct Cpu {
    threads: Option<NonZeroUsize>,
}

impl Cpu {
    /// All cores.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses at most `threads` threads.
    #[must_use]
    pub fn with_threads(self, threads: NonZeroUsize) -> Self {
        Self { threads: Some(threads) }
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
