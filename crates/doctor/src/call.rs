//! One invocation of a kernel, and what comes back.

use std::fmt;
use std::ops::Range;

use heedful_core::dense::{Head, Matrix};
use heedful_core::{Anchor, DType, Options};

use crate::words::count;
use crate::{Memory, Tensor};

/// The sizes of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Shape {
    pub batch: usize,
    pub q_len: usize,
    pub kv_len: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub v_head_dim: usize,
}

impl Shape {
    pub(crate) const fn one_head(q_len: usize, kv_len: usize, head_dim: usize) -> Self {
        Self { batch: 1, q_len, kv_len, heads: 1, kv_heads: 1, head_dim, v_head_dim: head_dim }
    }

    pub(crate) fn lengths(self, q_len: usize, kv_len: usize) -> Self {
        Self { q_len, kv_len, ..self }
    }

    pub(crate) fn queries(self, q_len: usize) -> Self {
        Self { q_len, ..self }
    }

    pub(crate) fn keys(self, kv_len: usize) -> Self {
        Self { kv_len, ..self }
    }

    pub(crate) fn channels(self, head_dim: usize) -> Self {
        Self { head_dim, v_head_dim: head_dim, ..self }
    }

    pub(crate) fn stacked(self, [batch, heads, kv_heads]: [usize; 3]) -> Self {
        Self { batch, heads, kv_heads, ..self }
    }

    pub(crate) fn q(self) -> [usize; 4] {
        [self.batch, self.q_len, self.heads, self.head_dim]
    }

    pub(crate) fn k(self) -> [usize; 4] {
        [self.batch, self.kv_len, self.kv_heads, self.head_dim]
    }

    pub(crate) fn v(self) -> [usize; 4] {
        [self.batch, self.kv_len, self.kv_heads, self.v_head_dim]
    }

    /// The output's shape.
    pub fn out(self) -> [usize; 4] {
        [self.batch, self.q_len, self.heads, self.v_head_dim]
    }

    /// The shape of the scores, and of a mask that broadcasts nothing.
    pub fn scores(self) -> [usize; 4] {
        [self.batch, self.heads, self.q_len, self.kv_len]
    }

    /// The log-sum-exp's shape.
    pub fn lse(self) -> [usize; 4] {
        [self.batch, self.heads, self.q_len, 1]
    }

    pub(crate) fn group_size(self) -> usize {
        self.heads / self.kv_heads.max(1)
    }

    /// Each sequence with each of its query heads.
    pub(crate) fn all_heads(self) -> impl Iterator<Item = (usize, usize)> + Clone {
        itertools::iproduct!(0..self.batch, 0..self.heads)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.batch != 1 {
            write!(f, "batch {}, ", self.batch)?;
        }
        if self.heads != self.kv_heads {
            write!(f, "{} heads on {}, ", self.heads, count(self.kv_heads, "KV head"))?;
        } else if self.heads != 1 {
            write!(f, "{} heads, ", self.heads)?;
        }
        write!(f, "{}, {}, head_dim {}", count(self.q_len, "query"), count(self.kv_len, "key"), self.head_dim)?;
        if self.v_head_dim != self.head_dim {
            write!(f, " ({} in V)", self.v_head_dim)?;
        }
        Ok(())
    }
}

/// Everything that a kernel is given.
#[derive(Clone, Debug)]
pub struct Call {
    /// What the tensors are passed as.
    pub dtype: DType,
    /// The queries.
    pub q: Tensor,
    /// The keys.
    pub k: Tensor,
    /// The values.
    pub v: Tensor,
    /// The scale, and the causal mask or window.
    pub options: Options,
    /// The soft cap.
    pub softcap: Option<f64>,
    /// ALiBi's slope for each query head.
    pub alibi: Option<Vec<f32>>,
    /// 1 where a key is visible and 0 where it is hidden. Axes of size 1 broadcast.
    pub mask: Option<Tensor>,
    /// Added to the scores. Axes of size 1 broadcast.
    pub bias: Option<Tensor>,
    /// How many keys each sequence has, where k and v are a cache with room for more.
    pub kv_lengths: Option<Vec<usize>>,
    /// Whether the log-sum-exp is asked for.
    pub wants_lse: bool,
    /// The output's gradient, where a backward pass is asked for.
    pub dout: Option<Tensor>,
    /// How the tensors lie in memory.
    pub memory: Memory,
}

impl Call {
    /// A call with no further options, on dense memory.
    pub fn new(dtype: DType, [q, k, v]: [Tensor; 3], options: Options) -> Self {
        let (softcap, alibi, mask, bias, kv_lengths, dout) = Default::default();
        let memory = Memory::default();
        Self { dtype, q, k, v, options, softcap, alibi, mask, bias, kv_lengths, wants_lse: false, dout, memory }
    }

    /// Its sizes.
    pub fn shape(&self) -> Shape {
        let ([batch, q_len, heads, head_dim], [_, kv_len, kv_heads, v_head_dim]) = (self.q.shape(), self.v.shape());
        Shape { batch, q_len, kv_len, heads, kv_heads, head_dim, v_head_dim }
    }

    /// Whether it needs more than the scale, causal mask and window of [`Options`].
    pub fn has_extras(&self) -> bool {
        let changes_scores = self.softcap.is_some() || self.alibi.is_some() || self.bias.is_some();
        changes_scores || self.mask.is_some() || self.kv_lengths.is_some()
    }

    /// The factor on `q·k`.
    pub fn scale(&self) -> f64 {
        self.options.scale.unwrap_or(1.0 / (self.shape().head_dim as f64).sqrt())
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub(crate) fn causal(self) -> Self {
        self.with(|call| call.options.causal = true)
    }

    pub(crate) fn inputs_mut(&mut self) -> [&mut Tensor; 3] {
        [&mut self.q, &mut self.k, &mut self.v]
    }

    pub(crate) fn kv_length(&self, batch: usize) -> usize {
        self.kv_lengths.as_ref().map_or(self.shape().kv_len, |lengths| lengths[batch])
    }

    /// Where `query` stands among the keys.
    pub(crate) fn position(&self, batch: usize, query: usize) -> i64 {
        match self.options.anchor {
            Anchor::TopLeft => query as i64,
            Anchor::BottomRight => (query + self.kv_length(batch)) as i64 - self.shape().q_len as i64,
        }
    }

    /// The keys that the causal mask and the window leave to `query`, with their two edges moved outwards by `slack`.
    pub(crate) fn band(&self, batch: usize, query: usize, slack: [i64; 2]) -> Range<usize> {
        let (position, length) = (self.position(batch, query), self.kv_length(batch) as i64);
        let (left, right) = self.options.window;
        let reach = |side: usize| side.min(i32::MAX as usize) as i64;
        let right = if self.options.causal { Some(0) } else { right };
        let start = left.map_or(0, |left| position - reach(left) - slack[0]).clamp(0, length);
        let end = right.map_or(length, |right| position + reach(right) + 1 + slack[1]).clamp(start, length);
        start as usize..end as usize
    }

    /// What is added to the scores of some queries, with −∞ for each hidden key.
    pub(crate) fn score_bias(&self, (batch, head): (usize, usize), queries: &[usize], slack: [i64; 2]) -> Matrix {
        let mut bias = Matrix::zeros(queries.len(), self.shape().kv_len).map(|_| f64::NEG_INFINITY);
        let slope = self.alibi.as_ref().map_or(0.0, |slopes| f64::from(slopes[head]));
        for (row, &query) in queries.iter().enumerate() {
            let (position, row) = (self.position(batch, query), bias.row_mut(row));
            for key in self.band(batch, query, slack) {
                let at = [batch, head, query, key];
                if self.mask.as_ref().is_none_or(|mask| mask.broadcast(at) != 0.0) {
                    let given = self.bias.as_ref().map_or(0.0, |bias| bias.broadcast(at));
                    row[key] = f64::from(given) - slope * (position - key as i64).abs() as f64;
                }
            }
        }
        bias
    }

    /// Some queries of one head, for the reference.
    pub(crate) fn head(&self, (batch, head): (usize, usize), queries: &[usize]) -> Head {
        let [k, v] = self.keys_and_values(batch, head / self.shape().group_size());
        let (q, bias) = (self.q.matrix(batch, head, queries), self.score_bias((batch, head), queries, [0, 0]));
        Head { q, k, v, scale: self.scale(), softcap: self.softcap, bias }
    }

    /// One KV head. The unused part of a cache reads as zeros, whatever it holds.
    pub(crate) fn keys_and_values(&self, batch: usize, kv_head: usize) -> [Matrix; 2] {
        let keys: Vec<_> = (0..self.shape().kv_len).collect();
        [&self.k, &self.v].map(|tensor| {
            let mut matrix = tensor.matrix(batch, kv_head, &keys);
            keys[self.kv_length(batch)..].iter().for_each(|&unused| matrix.row_mut(unused).fill(0.0));
            matrix
        })
    }
}

/// Its sizes and options, but not its data.
impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = |side: Option<usize>| side.map_or(-1, |keys| keys as i128);
        let (left, right) = self.options.window;
        let options = [
            self.options.causal.then(|| "causal".into()),
            left.or(right).map(|_| format!("window ({}, {})", side(left), side(right))),
            self.options.scale.map(|scale| format!("scale {}", scale as f32)),
            self.softcap.map(|cap| format!("soft cap {cap}")),
            self.alibi.as_ref().map(|_| "ALiBi".into()),
            self.mask.as_ref().map(|mask| format!("a boolean mask {:?}", mask.shape())),
            self.bias.as_ref().map(|bias| format!("a bias {:?}", bias.shape())),
            self.kv_lengths.as_ref().map(|lengths| format!("{lengths:?} keys in use")),
            self.memory.pages.map(|pages| format!("pages of {}", pages.size)),
        ];
        write!(f, "{}", self.shape())?;
        options.into_iter().flatten().try_for_each(|option: String| write!(f, ", {option}"))
    }
}

/// What a kernel gave.
#[derive(Clone, Debug)]
pub struct Output {
    /// The output.
    pub out: Tensor,
    /// The log-sum-exp, as `[batch, heads, q_len, 1]`.
    pub lse: Option<Tensor>,
    /// The gradients of q, k and v.
    pub gradients: Option<[Tensor; 3]>,
}
