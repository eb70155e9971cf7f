//! A problem with its data.

use std::num::NonZeroUsize;

use heedful_core::{Attention, Options, Progress, Result, View, ViewMut};
use heedful_cpu::Cpu;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

pub(crate) fn threads(count: usize) -> Cpu {
    Cpu::new().with_threads(NonZeroUsize::new(count).unwrap())
}

/// Causal attention of one sequence, whose values are its keys.
pub(crate) struct Case {
    pub q: Vec<f32>,
    pub kv: Vec<f32>,
    pub q_shape: [usize; 4],
    pub kv_shape: [usize; 4],
}

impl Case {
    pub(crate) fn new(q_len: usize, kv_len: usize, heads: usize, head_dim: usize) -> Self {
        let mut rng = SmallRng::seed_from_u64(0);
        let mut random = |length| (0..length * heads * head_dim).map(|_| rng.random_range(-2.0..2.0)).collect();
        let [q_shape, kv_shape] = [q_len, kv_len].map(|length| [1, length, heads, head_dim]);
        Self { q: random(q_len), kv: random(kv_len), q_shape, kv_shape }
    }

    /// Work for several threads: in the tiled kernel, whole and split, and in the streamed one.
    pub(crate) fn one_of_each_kind() -> [Self; 3] {
        [Self::new(301, 301, 3, 40), Self::new(50, 1501, 1, 36), Self::new(1, 3001, 3, 68)]
    }

    pub(crate) fn forward(&self, cpu: &Cpu, out: &mut [f32], progress: Progress<'_>) -> Result<()> {
        let (q, kv) = (View::new(&self.q, self.q_shape)?, View::new(&self.kv, self.kv_shape)?);
        let attention = Attention::new(q, kv, kv, Options::new().causal(true))?;
        cpu.forward(&attention, ViewMut::new(out, self.q_shape)?, None, progress)
    }

    pub(crate) fn bits(&self, cpu: &Cpu) -> Vec<u32> {
        let mut out = vec![f32::NAN; self.q.len()];
        self.forward(cpu, &mut out, Progress::NONE).unwrap();
        assert!(out.iter().all(|element| element.is_finite()));
        out.into_iter().map(f32::to_bits).collect()
    }
}
