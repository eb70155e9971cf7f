//! One invocation of a kernel, and what comes back.

use std::fmt;

use heedful_core::dense::{Head, Matrix};
use heedful_core::{Band, DType, Options};

use crate::band::{SlackBand, band};
use crate::fp8::Storage;
use crate::memory::{Append, Arrangement, Packing, Tie};
use crate::words::window_sides;
use crate::{Feature, Memory, ProbeShape, Tensor};

/// Everything that a kernel is given.
#[derive(Clone, Debug)]
pub struct AttentionCall {
    /// What the tensors are passed as.
    pub dtype: DType,
    /// The queries.
    pub q: Tensor,
    /// The keys.
    pub k: Tensor,
    /// The values.
    pub v: Tensor,
    /// Which weights dropout keeps is the kernel's own choice, so the reference keeps them all.
    pub options: Options,
    /// ALiBi's slope for each query head, or for each head of each sequence in turn.
    pub alibi: Option<Vec<f32>>,
    /// The sink's logit for each query head.
    pub sinks: Option<Vec<f32>>,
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

impl AttentionCall {
    /// A call with no further options, on dense memory.
    pub fn new(dtype: DType, [q, k, v]: [Tensor; 3], options: Options) -> Self {
        let (alibi, sinks, mask, bias, kv_lengths, dout) = Default::default();
        let memory = Memory::default();
        Self { dtype, q, k, v, options, alibi, sinks, mask, bias, kv_lengths, wants_lse: false, dout, memory }
    }

    /// Its sizes.
    pub(crate) fn shape(&self) -> ProbeShape {
        let ([batch, q_len, heads, head_dim], [_, kv_len, kv_heads, v_head_dim]) = (self.q.shape(), self.v.shape());
        ProbeShape { batch, q_len, kv_len, heads, kv_heads, head_dim, v_head_dim }
    }

    /// What a kernel must take to be given this call.
    pub(crate) fn needs(&self) -> impl Iterator<Item = Feature> {
        use Arrangement::Dense;
        let Memory { listing, chunk, packing, append, fp8, tie, built_in, .. } = self.memory;
        let is_scaled = |input: usize| fp8.is_some_and(|fp8| fp8.varied[input]);
        let needs = [
            (self.options.causal && !built_in[0], Feature::Causal),
            (self.options.window != (None, None) && !built_in[1], Feature::Window),
            (self.options.scale.is_some() && !built_in[2], Feature::Scale),
            (self.options.softcap.is_some() && !built_in[3], Feature::Softcap),
            (self.options.dropout > 0.0, Feature::Dropout),
            (self.alibi.is_some(), Feature::Alibi),
            (self.has_batch_slopes(), Feature::BatchSlopes),
            (self.sinks.is_some(), Feature::Sinks),
            (self.mask.is_some() && listing.is_none() && chunk.is_none(), Feature::Mask),
            (listing.is_some(), Feature::Indices),
            (listing.is_some_and(|listing| listing.counted), Feature::IndexCounts),
            (chunk.is_some(), Feature::Chunk),
            (self.bias.is_some(), Feature::Bias),
            (self.kv_lengths.is_some(), Feature::Lengths),
            (self.wants_lse, Feature::Lse),
            (self.dout.is_some(), Feature::Backward),
            (self.memory.pages.is_some(), Feature::Pages),
            (packing.is_some_and(|packing| packing != Packing::Alone), Feature::Varlen),
            (self.memory.left_padded, Feature::LeftPadding),
            (self.memory.indexed, Feature::CacheIndex),
            (append.is_some(), Feature::Append),
            (append.is_some_and(|append| append != Append::Plain), Feature::Rotary),
            (tie == Some(Tie::Split), Feature::Qv),
            (is_scaled(0), Feature::QScale),
            (is_scaled(1), Feature::KScale),
            (is_scaled(2), Feature::VScale),
            (fp8.is_some_and(|fp8| fp8.storage == Storage::Records), Feature::Records),
            (fp8.is_some_and(|fp8| fp8.stores(1)), Feature::Fp8),
            (self.memory.differentiates_terms, Feature::TermGradients),
            (self.memory.far.is_some(), Feature::Far),
            (self.memory.arrangements != [Dense; 3], Feature::Strides),
            ([self.memory.dout, self.memory.tables] != [Dense; 2] || tie == Some(Tie::View), Feature::AllStrides),
        ];
        needs.into_iter().filter_map(|(is_needed, feature)| is_needed.then_some(feature))
    }

    /// Whether its scores depend on more than a scale, a causal mask and a sliding window.
    pub(crate) fn has_extras(&self) -> bool {
        self.options.softcap.is_some() || self.needs().any(Feature::changes_scores)
    }

    /// Whether it has a causal mask or a sliding window.
    pub(crate) fn is_banded(&self) -> bool {
        self.options.causal || self.options.window != (None, None)
    }

    /// The same call with equal scores and this V.
    pub(crate) fn levelled(&self, v: Tensor) -> Self {
        let mut call = Self { q: Tensor::filled(self.q.shape(), 0.0), v, dout: None, wants_lse: false, ..self.clone() };
        if call.memory.tie.is_some() {
            call.k.update(|at, value| if at[3] < self.v.shape()[3] { call.v[at] } else { value });
        }
        call
    }

    /// All of it but its numbers.
    pub(crate) fn form(&self) -> String {
        format!("{self} {} {} {:?}", self.wants_lse, self.dout.is_some(), self.memory)
    }

    /// The factor on `q·k`.
    pub fn scale(&self) -> f64 {
        self.options.scale.unwrap_or_else(|| self.shape().default_scale())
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

    /// Makes the values the first channels of the keys, as in MLA.
    pub(crate) fn tie(&mut self) {
        self.v = Tensor::from_fn(self.v.shape(), |at| self.k[at]);
    }

    pub(crate) fn is_tied(&self) -> bool {
        self.v.shape()[3] <= self.k.shape()[3]
            && self.v.elements().all(|(at, value)| value.to_bits() == self.k[at].to_bits())
    }

    /// The mask that confines each query to its own run of `size` keys.
    pub(crate) fn chunks(&self, size: usize) -> Tensor {
        let ProbeShape { batch, q_len, kv_len, .. } = self.shape();
        let positions: Vec<_> = (0..batch).map(|batch| self.band(batch).position()).collect();
        Tensor::from_fn([batch, 1, q_len, kv_len], |[batch, _, query, key]| {
            f32::from((positions[batch] + query as i64).div_euclid(size as i64) == (key / size) as i64)
        })
    }

    pub(crate) fn kv_length(&self, batch: usize) -> usize {
        self.kv_lengths.as_ref().map_or(self.shape().kv_len, |lengths| lengths[batch])
    }

    pub(crate) fn slope(&self, batch: usize, head: usize) -> Option<f32> {
        self.alibi.as_ref().map(|slopes| slopes[(batch * self.shape().heads + head) % slopes.len()])
    }

    pub(crate) fn has_batch_slopes(&self) -> bool {
        self.alibi.as_ref().is_some_and(|slopes| slopes.len() > self.shape().heads)
    }

    /// The keys that the causal mask and the sliding window leave to each query of a sequence.
    pub(crate) fn band(&self, batch: usize) -> Band {
        band(self.options, self.shape().q_len, self.kv_length(batch))
    }

    /// What is added to the scores of some queries, with −∞ for each hidden key. `slack` is [`SlackBand`]'s.
    pub(crate) fn score_bias(&self, (batch, head): (usize, usize), queries: &[usize], slack: [i64; 2]) -> Matrix {
        let mut bias = Matrix::zeros(queries.len(), self.shape().kv_len).map(|_| f64::NEG_INFINITY);
        let slope = self.slope(batch, head).map_or(0.0, f64::from);
        let band = SlackBand::new(self.options, self.shape().q_len, self.kv_length(batch), slack);
        for (row, &query) in queries.iter().enumerate() {
            let (position, row) = (band.position(query), bias.row_mut(row));
            for key in band.keys(query) {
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
        let sink = self.sinks.as_ref().map(|sinks| sinks[head].into());
        Head { q, k, v, scale: self.scale(), softcap: self.options.softcap, bias, sink }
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
impl fmt::Display for AttentionCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (memory, said) = (self.memory, |is_so: bool, text: &str| is_so.then(|| text.into()));
        let mask = |mask: &Tensor| match (memory.listing, memory.chunk) {
            (Some(_), _) => "top-k indices".into(),
            (_, Some(size)) => format!("chunks of {size}"),
            _ => format!("a boolean mask {:?}", mask.shape()),
        };
        let options = [
            said(self.options.causal, "causal"),
            window_sides(self.options).map(|[left, right]| format!("window ({left}, {right})")),
            self.options.scale.map(|scale| format!("scale {}", scale as f32)),
            self.options.softcap.map(|cap| format!("soft cap {cap}")),
            (self.options.dropout > 0.0).then(|| format!("dropout {}", self.options.dropout)),
            said(
                self.alibi.is_some(),
                if self.has_batch_slopes() { "ALiBi with slopes [batch, heads]" } else { "ALiBi" },
            ),
            said(self.sinks.is_some(), "sinks"),
            self.mask.as_ref().map(mask),
            self.bias.as_ref().map(|bias| format!("a bias {:?}", bias.shape())),
            self.kv_lengths.as_ref().map(|lengths| format!("{lengths:?} keys in use")),
            memory.pages.map(|pages| format!("pages of {}", pages.size)),
            said(memory.packing.is_some_and(|packing| packing != Packing::Alone), "varlen"),
            said(memory.left_padded, "left padding"),
            said(memory.indexed, "cache entries out of order"),
            said(memory.append.is_some(), "new keys to store"),
            said(memory.tie.is_some(), "V within K"),
            said(memory.fp8.is_some(), "FP8"),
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
