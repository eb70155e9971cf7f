//! The sizes and options of one call, validated.

use std::ops::Range;

use crate::{Anchor, DType, Error, Layout, Options, Result};

/// The widest head on any device.
pub const MAX_HEAD_DIM: usize = 576;

/// The longest sequence, and the most batch entries or heads.
pub const MAX_LENGTH: usize = i32::MAX as usize;

/// Leaves room in an f32 for the factor log2(e) that kernels fold into the scale.
const MAX_SCALE: f64 = 1e38;

/// What is to be computed, apart from where the tensors lie. A `Problem` that exists is valid.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Problem {
    dtype: DType,
    batch: usize,
    q_len: usize,
    kv_len: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    v_head_dim: usize,
    options: Options,
}

macro_rules! getters {
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name(&self) -> $type {
            self.$name
        }
    )*};
}

impl Problem {
    /// Checks that `q`, `k` and `v` fit each other and the limits.
    pub fn new(q: &Layout, k: &Layout, v: &Layout, options: Options) -> Result<Self> {
        for (tensor, layout) in [("k", k), ("v", v)] {
            if layout.dtype() != q.dtype() {
                return Err(Error::DTypeMismatch { q: q.dtype(), tensor, given: layout.dtype() });
            }
        }
        let [q, k, v] = [("q", q), ("k", k), ("v", v)].map(|(name, layout)| Named { name, layout });
        q.matches(k, BATCH)?;
        q.matches(k, HEAD_DIM)?;
        [BATCH, LENGTH, HEADS].into_iter().try_for_each(|axis| k.matches(v, axis))?;
        [q, k, v].into_iter().try_for_each(Named::within_limits)?;

        let [batch, q_len, heads, head_dim] = q.layout.shape();
        let [_, kv_len, kv_heads, v_head_dim] = v.layout.shape();
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::HeadGroups { heads, kv_heads });
        }
        if let Some(scale) = options.scale.filter(|scale| scale.is_nan() || scale.abs() >= MAX_SCALE) {
            return Err(Error::Scale(scale));
        }
        let problem =
            Self { dtype: q.layout.dtype(), batch, q_len, kv_len, heads, kv_heads, head_dim, v_head_dim, options };
        // A broadcast q can be small while its result is not addressable.
        Layout::contiguous(DType::F32, problem.out_shape())?;
        Ok(problem)
    }

    getters! {
        /// The element type of q, k, v and the output.
        dtype: DType,
        /// The number of sequences.
        batch: usize,
        /// Queries in each sequence.
        q_len: usize,
        /// Keys in each sequence.
        kv_len: usize,
        /// Query heads.
        heads: usize,
        /// Key and value heads.
        kv_heads: usize,
        /// The width of a query and of a key.
        head_dim: usize,
        /// The width of a value and of an output row.
        v_head_dim: usize,
        /// The options, as given.
        options: Options,
    }

    /// Query heads for each KV head: head `h` uses KV head `h / group_size`.
    #[inline]
    pub fn group_size(&self) -> usize {
        self.heads / self.kv_heads.max(1)
    }

    /// The factor on `q·k`.
    pub fn scale(&self) -> f64 {
        self.options.scale.unwrap_or(1.0 / (self.head_dim as f64).sqrt())
    }

    /// The keys that each query sees.
    #[doc(hidden)]
    pub fn band(&self) -> Band {
        let (q_len, kv_len) = (self.q_len as i64, self.kv_len as i64);
        let position = match self.options.anchor {
            Anchor::BottomRight => kv_len - q_len,
            Anchor::TopLeft => 0,
        };
        let reach = |side: Option<usize>| side.unwrap_or(usize::MAX).min(self.q_len + self.kv_len) as i64;
        let (left, right) = self.options.window;
        let right = if self.options.causal { Some(0) } else { right };
        Band { start: (position - reach(left)).max(-q_len), end: (position + reach(right) + 1).min(kv_len), kv_len }
    }

    /// The output's `[batch, q_len, heads, v_head_dim]`.
    pub fn out_shape(&self) -> [usize; 4] {
        [self.batch, self.q_len, self.heads, self.v_head_dim]
    }

    /// The log-sum-exp's `[batch, heads, q_len]`.
    pub fn lse_shape(&self) -> [usize; 3] {
        [self.batch, self.heads, self.q_len]
    }

    /// The number of output rows, which is the length of the log-sum-exp. With none there is nothing to run.
    pub fn rows(&self) -> usize {
        self.batch * self.heads * self.q_len
    }

    /// The floating-point operations of the two products, over visible keys only.
    pub fn flops(&self) -> f64 {
        let per_pair = 2 * (self.head_dim + self.v_head_dim);
        self.band().pairs(self.q_len) as f64 * (self.batch * self.heads) as f64 * per_pair as f64
    }
}

/// Causal masks and windows as one shape: query `i` sees keys `i + start .. i + end`, as far as they exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Band {
    start: i64,
    end: i64,
    kv_len: i64,
}

impl Band {
    /// `start..end`, both within `-q_len..=kv_len`.
    pub fn offsets(&self) -> Range<i64> {
        self.start..self.end
    }

    /// The keys that `query` sees. Neither end ever falls as `query` rises.
    #[inline]
    pub fn keys(&self, query: usize) -> Range<usize> {
        let key = |offset: i64| (query as i64 + offset).clamp(0, self.kv_len) as usize;
        key(self.start)..key(self.end)
    }

    /// How many (query, key) pairs are visible to the first `queries` queries.
    pub fn pairs(&self, queries: usize) -> u64 {
        // The sum of `x.clamp(0, kv_len)` over all x below `n`.
        let kv_len = i128::from(self.kv_len);
        let clamped_sum = |n: i64| {
            let rising = i128::from(n).clamp(0, kv_len);
            rising * (rising - 1) / 2 + (i128::from(n) - kv_len).max(0) * kv_len
        };
        let edge = |offset: i64| clamped_sum(offset + queries as i64) - clamped_sum(offset);
        (edge(self.end) - edge(self.start)) as u64
    }
}

const AXES: [&str; 4] = ["batch size", "length", "head count", "head_dim"];
const BATCH: usize = 0;
const LENGTH: usize = 1;
const HEADS: usize = 2;
const HEAD_DIM: usize = 3;

#[derive(Clone, Copy)]
struct Named<'a> {
    name: &'static str,
    layout: &'a Layout,
}

impl Named<'_> {
    fn matches(self, other: Self, axis: usize) -> Result<()> {
        let (first_size, second_size) = (self.layout.shape()[axis], other.layout.shape()[axis]);
        if first_size == second_size {
            return Ok(());
        }
        Err(Error::SizeMismatch { axis: AXES[axis], first: self.name, first_size, second: other.name, second_size })
    }

    fn within_limits(self) -> Result<()> {
        for (axis, given) in self.layout.shape().into_iter().enumerate() {
            let (least, most) = if axis == HEAD_DIM { (1, MAX_HEAD_DIM) } else { (0, MAX_LENGTH) };
            if !(least..=most).contains(&given) {
                return Err(Error::Limit { tensor: self.name, axis: AXES[axis], given, least, most });
            }
        }
        Ok(())
    }
}
