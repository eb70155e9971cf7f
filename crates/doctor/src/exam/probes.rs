//! The inputs that checks are made of.
//!
//! Every number in them has at most 8 significant bits, so a kernel that narrows its inputs to f16, bf16 or tf32 loses
//! nothing. Channel 0 of q and k carries a pattern of scores, and channel 1 a shift of them all.

use heedful_core::DType;
use rand::{RngExt, SeedableRng};

use super::Exam;
use crate::{AttentionCall, ProbeShape, Tensor};

const PATTERN: usize = 0;
const SHIFT: usize = 1;

/// No kernel's tile is narrower, so scores that repeat this often are alike in every tile.
const LEVEL_PERIOD: usize = 8;

fn to_bf16(value: f64) -> f32 {
    DType::BF16.round(value) as f32
}

impl Exam<'_> {
    /// The shape nearest to `shape` that steers clear of known faults and limits.
    pub(crate) fn fit(&self, shape: ProbeShape) -> ProbeShape {
        self.known.fit(shape, self.base)
    }

    /// One head of the base shape's width, with about these lengths.
    pub(crate) fn sized(&self, q_len: usize, kv_len: usize) -> ProbeShape {
        self.fit(self.base.lengths(q_len, kv_len))
    }

    /// Equal scores, so that each query takes the mean of the values that it sees.
    pub(crate) fn uniform(&self, shape: ProbeShape, value: impl FnMut([usize; 4]) -> f32) -> AttentionCall {
        let tensors =
            [Tensor::filled(shape.q(), 0.0), Tensor::filled(shape.k(), 0.0), Tensor::from_fn(shape.v(), value)];
        AttentionCall::new(self.dtype, tensors, self.plain_options())
    }

    pub(crate) fn constant(&self, shape: ProbeShape, value: f32) -> AttentionCall {
        self.uniform(shape, |_| value)
    }

    /// Equal scores, and V a stack of identities of differing heights: one call that shows any one key's absence.
    pub(crate) fn tallying(&self, shape: ProbeShape) -> AttentionCall {
        let dim = shape.v_head_dim;
        self.uniform(shape, |[_, key, _, channel]| if key % dim == channel { (1 + key / dim % 3) as f32 } else { 0.0 })
    }

    /// Each query gives each key the score `score(key)`. V is as in [`tallying`](Self::tallying).
    pub(crate) fn patterned(&self, shape: ProbeShape, score: impl Fn(usize) -> f64) -> AttentionCall {
        self.rescored(self.tallying(shape), PATTERN, score)
    }

    /// Lets `channel` of q and k add `score(key)` to each query's scores.
    pub(crate) fn rescored(
        &self,
        mut call: AttentionCall,
        channel: usize,
        score: impl Fn(usize) -> f64,
    ) -> AttentionCall {
        const QUERY: f32 = 4.0;
        let per_score = 1.0 / (f64::from(QUERY) * self.known.scale(&call));
        call.q.update(|at, value| if at[3] == channel { QUERY } else { value });
        call.k.update(|at, value| if at[3] == channel { to_bf16(score(at[1]) * per_score) } else { value });
        call
    }

    /// Lowers each key's score by about `step` times `steps(key)`, through that many channels. All its numbers are
    /// powers of two, so that no format rounds them.
    pub(crate) fn stepped(&self, mut call: AttentionCall, step: f64, steps: impl Fn(usize) -> usize) -> AttentionCall {
        let size = (step / self.known.scale(&call)).abs().log2().round().exp2() as f32;
        let channels = (0..call.shape().kv_len).map(&steps).max().unwrap_or(0);
        call.q.update(|at, _| size * f32::from(at[3] < channels));
        call.k.update(|at, _| if at[3] < steps(at[1]) { -1.0 } else { 0.0 });
        call
    }

    /// Adds `shift` to the scores of the keys that `is_shifted`, to 8 significant bits.
    pub(crate) fn shifted(
        &self,
        mut call: AttentionCall,
        shift: f64,
        is_shifted: impl Fn(usize) -> bool,
    ) -> AttentionCall {
        let product = (shift / self.known.scale(&call)).abs();
        let query = (product.log2() / 2.0).ceil().exp2().max(1.0);
        let key = to_bf16((product / query).copysign(shift));
        call.q.update(|at, value| if at[3] == SHIFT { query as f32 } else { value });
        call.k.update(|at, value| if at[3] == SHIFT { key * f32::from(is_shifted(at[1])) } else { value });
        call
    }

    /// Random inputs, whose scores vary enough that a few keys make up most of each result.
    pub(crate) fn ordinary(&mut self, shape: ProbeShape) -> AttentionCall {
        let (mut q, mut k, v) = (self.noise(shape.q()), self.noise(shape.k()), self.noise(shape.v()));
        let factor =
            self.known.scale_factors.get(&shape.head_dim).map_or(1.0, |factor| factor.abs().log2().round().exp2());
        let live = self.known.live_channels.filter(|_| shape.head_dim == self.base.head_dim).unwrap_or(usize::MAX);
        let gain = if self.known.needs_equal_scores { 0.0 } else { 2.0 / factor.clamp(1.0 / 64.0, 64.0) as f32 };
        q.update(|at, value| if at[3] < live { gain * value } else { 0.0 });
        if self.known.needs_level_tiles {
            k = Tensor::from_fn(shape.k(), |[batch, key, head, channel]| k[[batch, key % LEVEL_PERIOD, head, channel]]);
        }
        let call = AttentionCall::new(self.dtype, [q, k, v], self.plain_options());
        if self.patient.is_latent() && shape.v_head_dim <= shape.head_dim {
            call.with(AttentionCall::tie)
        } else {
            call
        }
    }

    /// Nearly normal numbers, in sixteenths.
    pub(crate) fn noise(&mut self, shape: [usize; 4]) -> Tensor {
        Tensor::from_fn(shape, |_| {
            let bytes = self.random.random::<u32>().to_le_bytes();
            (bytes.iter().map(|byte| i32::from(byte % 28)).sum::<i32>() - 54) as f32 / 16.0
        })
    }

    /// Makes the random numbers that follow those of any other time that it had this seed.
    pub(crate) fn reseed(&mut self, seed: u64) {
        self.random = SeedableRng::seed_from_u64(seed);
    }

    pub(crate) fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.random_range(0..choices.len())]
    }

    /// The weights that the kernel uses in `call`, as `[batch, heads, queries, keys]`, read out through slices of the
    /// identity that are turned by `roll` channels. A row that is NaN for any slice is NaN throughout.
    pub(crate) fn read_weights(&mut self, call: &AttentionCall, roll: usize) -> Option<Tensor> {
        let (shape, dim) = (call.shape(), call.shape().v_head_dim);
        // It takes a call for each slice.
        if shape.kv_len.div_ceil(dim) * call.v.values().len() > 1 << 28 {
            return None;
        }
        let mut slices = Vec::new();
        for slice in 0..shape.kv_len.div_ceil(dim) {
            let v =
                Tensor::from_fn(shape.v(), |[_, key, _, c]| f32::from(key / dim == slice && (key + roll) % dim == c));
            slices.push(self.measure(AttentionCall { v, wants_lse: false, dout: None, ..call.clone() })?);
        }
        let is_nan = |b, i, h| slices.iter().any(|out| out.row([b, i, h]).iter().all(|value| !value.is_finite()));
        let spoilt = Tensor::from_fn(shape.lse(), |[b, h, i, _]| if is_nan(b, i, h) { f32::NAN } else { 0.0 });
        let weight =
            |[b, h, i, key]: [usize; 4]| slices[key / dim][[b, i, h, (key + roll) % dim]] + spoilt[[b, h, i, 0]];
        Some(Tensor::from_fn(shape.scores(), weight))
    }
}
