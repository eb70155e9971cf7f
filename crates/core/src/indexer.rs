//! DeepSeek's indexer: which keys each query should attend to, validated.

use crate::expect::{Expect, apart};
use crate::{Anchor, Attention, DType, Error, Extra, Extras, MAX_LENGTH, Options, Result, Sequence, Tensor, View};

/// What an [`Indexer`] takes besides q, k and the weights.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct IndexerOptions<T> {
    /// The length of each query's list.
    pub top: usize,
    /// Whether a query sees only the keys that are complete at its position.
    pub causal: bool,
    /// Where queries stand, unless `q_start` says.
    pub anchor: Anchor,
    /// The tokens that each key is pooled from. Key `j` is complete at position `(j + 1) · compress_ratio − 1`.
    pub compress_ratio: usize,
    /// i32 `[sequences]` or `[1]`: the position of each sequence's first query, in tokens.
    pub q_start: Option<T>,
    /// f32, shaped like the first two axes of k, of which either may be 1: what each key's score is multiplied by.
    pub k_scale: Option<T>,
    /// Where the sequences lie: any of `cu_seqlens_q`, `cu_seqlens_k`, `kv_lengths`, `left_padding` and `page_table`.
    pub sequences: Extras<T>,
}

impl<T> IndexerOptions<T> {
    /// Selects so many of all keys.
    pub fn top(top: usize) -> Self {
        let (anchor, sequences) = (Anchor::default(), Extras::new());
        Self { top, causal: false, anchor, compress_ratio: 1, q_start: None, k_scale: None, sequences }
    }

    /// Sets [`causal`](field@Self::causal).
    #[must_use]
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Sets [`anchor`](field@Self::anchor).
    #[must_use]
    pub fn anchor(self, anchor: Anchor) -> Self {
        Self { anchor, ..self }
    }

    /// Sets [`compress_ratio`](field@Self::compress_ratio).
    #[must_use]
    pub fn compress_ratio(self, compress_ratio: usize) -> Self {
        Self { compress_ratio, ..self }
    }

    /// Sets [`q_start`](field@Self::q_start).
    #[must_use]
    pub fn q_start(self, q_start: impl Into<Option<T>>) -> Self {
        Self { q_start: q_start.into(), ..self }
    }

    /// Sets [`k_scale`](field@Self::k_scale).
    #[must_use]
    pub fn k_scale(self, k_scale: impl Into<Option<T>>) -> Self {
        Self { k_scale: k_scale.into(), ..self }
    }

    /// Sets [`sequences`](field@Self::sequences).
    #[must_use]
    pub fn sequences(self, sequences: Extras<T>) -> Self {
        Self { sequences, ..self }
    }

    fn check(&self) -> Result<()> {
        use Extra::{CuSeqlensK, CuSeqlensQ, KvLengths, LeftPadding, PageTable};
        let is_foreign = |extra: &Extra| ![CuSeqlensQ, CuSeqlensK, KvLengths, LeftPadding, PageTable].contains(extra);
        if let Some(extra) = self.sequences.iter().map(|(extra, _)| extra).find(is_foreign) {
            return Err(Error::Excludes { given: extra.name(), other: "the indexer's sequences" });
        }
        for (axis, given, least) in [("top", self.top, 0), ("compress_ratio", self.compress_ratio, 1)] {
            if !(least..=MAX_LENGTH).contains(&given) {
                return Err(Error::Limit { tensor: "the indexer", axis, given, least, most: MAX_LENGTH });
            }
        }
        match (self.causal, self.compress_ratio > 1, self.q_start.is_some()) {
            (false, true, _) => Err(Error::Needs { given: "compress_ratio", needed: "causal" }),
            (false, _, true) => Err(Error::Needs { given: "q_start", needed: "causal" }),
            (true, true, false) if self.anchor == Anchor::BottomRight => Err(Error::Needs {
                given: "compress_ratio",
                needed: "q_start (0 for a whole prompt), since pooled keys do not tell where the last token is",
            }),
            _ => Ok(()),
        }
    }
}

/// A selection of each query's best keys, as [`Extras::indices`] takes it.
///
/// The score of a key is `k_scale · Σ weight · relu(q · k)`, over the query's heads. Each list has the slots of the `top`
/// highest scores in rising order, and then −1. Of equal scores the lower slot wins, and a score with a term that is
/// not finite beats every number.
#[doc(alias("lightning indexer", "fp8_mqa_logits", "topk", "DSA"))]
#[derive(Clone, Copy, Debug)]
pub struct Indexer<T> {
    attention: Attention<T>,
    weights: T,
    options: IndexerOptions<T>,
}

impl<T: Tensor + Clone> Indexer<T> {
    /// Takes q and k as attention does, with one head in k, and f32 weights of `[1, batch, q_len, heads]`.
    pub fn new(q: T, k: T, weights: T, options: IndexerOptions<T>) -> Result<Self> {
        options.check()?;
        let ([batch, q_len, heads, _], [entries, slots, _, width]) = (q.layout().shape(), k.layout().shape());
        Expect("k", k.layout()).within_limits()?.shape(&[entries, slots, 1, width], "all heads share one key")?;
        if heads == 0 {
            return Err(Error::Limit { tensor: "q", axis: "head count", given: 0, least: 1, most: MAX_LENGTH });
        }
        let anchored = Options::new().anchor(options.anchor);
        let attention = Attention::with_extras(q, k.clone(), k, anchored, options.sequences.clone())?;
        Expect("weights", weights.layout())
            .dtype(&[DType::F32])?
            .shape(&[batch, q_len, heads], "q's, less head_dim")?;
        if let Some(scale) = &options.k_scale {
            let scale = Expect("k_scale", scale.layout()).dtype(&[DType::F32])?;
            scale.broadcasts_to(&[entries, slots], "the first two axes of k, of which either may be 1")?;
        }
        if let Some(start) = &options.q_start {
            let start = Expect("q_start", start.layout()).dtype(&[DType::I32])?;
            start.broadcasts_to(&[attention.problem().sequences()], "[sequences], or [1]")?;
        }
        Ok(Self { attention, weights, options })
    }

    /// The `[batch, q_len, 1, top]` of the result, which is i32.
    pub fn shape(&self) -> [usize; 4] {
        [self.attention.problem().batch(), self.attention.problem().q_len(), 1, self.options.top]
    }

    /// The attention of q over all of k, which says where their sequences lie.
    #[doc(hidden)]
    pub fn attention(&self) -> &Attention<T> {
        &self.attention
    }

    /// The weight of each query's heads.
    pub fn weights(&self) -> &T {
        &self.weights
    }

    /// The options, as given.
    pub fn options(&self) -> &IndexerOptions<T> {
        &self.options
    }

    /// The same call on tensors of another kind.
    #[doc(hidden)]
    pub fn try_map<U: Tensor + Clone>(
        &self,
        mut convert: impl FnMut(&'static str, &T) -> Result<U>,
    ) -> Result<Indexer<U>> {
        let IndexerOptions { top, causal, anchor, compress_ratio, ref q_start, ref k_scale, ref sequences } =
            self.options;
        let q_start = q_start.as_ref().map(|tensor| convert("q_start", tensor)).transpose()?;
        let k_scale = k_scale.as_ref().map(|tensor| convert("k_scale", tensor)).transpose()?;
        let sequences = sequences.try_map(|extra, tensor| convert(extra.name(), tensor))?;
        let options = IndexerOptions { top, causal, anchor, compress_ratio, q_start, k_scale, sequences };
        let (q, k) = (convert("q", self.attention.q())?, convert("k", self.attention.k())?);
        Indexer::new(q, k, convert("weights", &self.weights)?, options)
    }

    /// Checks that the output fits and overlaps nothing. Every device does this before it writes.
    #[doc(hidden)]
    pub fn check_output(&self, out: &impl Tensor) -> Result<()> {
        self.check_lists(out)?;
        let IndexerOptions { q_start, k_scale, .. } = &self.options;
        let own = [("weights", Some(&self.weights)), ("q_start", q_start.as_ref()), ("k_scale", k_scale.as_ref())];
        let own = own.into_iter().filter_map(|(name, tensor)| Some((name, tensor?.place())));
        apart([("out", out.place())].into_iter(), self.attention.named_inputs().chain(own))
    }

    pub(crate) fn check_lists(&self, out: &impl Tensor) -> Result<()> {
        Expect("out", out.layout()).dtype(&[DType::I32])?.shape(&self.shape(), "[batch, q_len, 1, top]").map(drop)
    }
}

impl Indexer<View<'_>> {
    /// How many of a sequence's first keys its `query`th query sees.
    #[doc(hidden)]
    pub fn visible(&self, sequence: &Sequence, query: usize) -> usize {
        let IndexerOptions { causal, compress_ratio, q_start, .. } = &self.options;
        if !causal || sequence.slots.is_empty() {
            return sequence.slots.len();
        }
        let start = q_start.map_or(sequence.band.position(), |start| start.index([0, 0, 0, sequence.index]).into());
        ((start + query as i64 + 1).clamp(0, MAX_LENGTH as i64) as usize / compress_ratio).min(sequence.slots.len())
    }

    /// The first two indices in k of a sequence's key, and its scale.
    #[doc(hidden)]
    #[inline]
    pub fn key(&self, sequence: &Sequence, key: usize) -> ([usize; 2], f32) {
        let at @ [entry, row] = self.attention.locate(sequence, sequence.slots.start + key).expect("it was checked");
        (at, self.options.k_scale.map_or(1.0, |scale| scale.broadcast([0, 0, entry, row])))
    }
}
