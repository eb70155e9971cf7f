//! A problem with its data.

use std::num::NonZeroUsize;

use heedful_core::{Attention, Element, Options, Progress, Result, View, ViewMut};
use heedful_cpu::Cpu;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

pub(crate) fn threads(count: usize) -> Cpu {
    Cpu::new().with_threads(NonZeroUsize::new(count).unwrap())
}

/// Causal attention of one sequence, whose values are its keys.
pub(crate) struct Case<T = f32> {
    pub q: Vec<T>,
    pub kv: Vec<T>,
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

    pub(crate) fn rounded<T: Element>(&self) -> Case<T> {
        let [q, kv] = [&self.q, &self.kv].map(|values| values.iter().copied().map(T::from_f32).collect());
        Case { q, kv, q_shape: self.q_shape, kv_shape: self.kv_shape }
    }
}

impl<T: Element> Case<T> {
    pub(crate) fn forward(&self, cpu: &Cpu, out: &mut [T], progress: Progress<'_>) -> Result<()> {
        let (q, kv) = (View::new(&self.q, self.q_shape)?, View::new(&self.kv, self.kv_shape)?);
        let attention = Attention::new(q, kv, kv, Options::new().causal(true))?;
        cpu.forward(&attention, ViewMut::new(out, self.q_shape)?, None, progress)
    }

    pub(crate) fn bits(&self, cpu: &Cpu) -> Vec<u32> {
        let mut out = vec![T::from_f32(f32::NAN); self.q.len()];
        self.forward(cpu, &mut out, Progress::NONE).unwrap();
        out.into_iter().map(T::to_f32).inspect(|element| assert!(element.is_finite())).map(f32::to_bits).collect()
    }
}
