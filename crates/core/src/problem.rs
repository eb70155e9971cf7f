//! The sizes and options of one call, validated.

use std::ops::{Range, RangeInclusive};

use crate::expect::{BATCH, Expect, HEAD_DIM, HEADS, LENGTH};
use crate::expr::mods::Closure;
use crate::expr::{Interned, Scores, ScoresKey};
use crate::{Anchor, DType, DTypes, Dropout, Error, Extra, Extras, Layout, Options, Precision, Record, Result};

/// The widest head on any device.
pub const MAX_HEAD_DIM: usize = 576;

/// The longest sequence, and the most batch entries or heads.
pub const MAX_LENGTH: usize = i32::MAX as usize;

/// Leaves room in an f32 for the factor log2(e) that kernels fold into the scale.
const MAX_SCALE: f64 = 1e38;

/// Both the cap and its reciprocal are normal numbers in f32.
const SOFTCAPS: RangeInclusive<f64> = 1e-30..=1e30;

/// What is to be computed, apart from where the tensors lie. A `Problem` that exists is valid.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Problem {
    dtypes: DTypes,
    batch: usize,
    q_len: usize,
    kv_len: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    v_head_dim: usize,
    sequences: usize,
    record: Option<Record>,
    listed_slots: Option<usize>,
    options: Options,
    extras: Extras<DType>,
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
        Self::with_extras(q, k, v, options, &Extras::new())
    }

    /// Like [`new`](Self::new), with the layouts of further tensors.
    pub fn with_extras(q: &Layout, k: &Layout, v: &Layout, options: Options, extras: &Extras<Layout>) -> Result<Self> {
        let dtypes = DTypes::of_inputs(q.dtype(), k.dtype(), v.dtype())?;
        if options.precision == Precision::EightBit && dtypes.k.size() != 2 {
            return Err(Error::Needs { given: "the precision 8bit", needed: "q, k and v in f16 or bf16" });
        }
        let record = Record::of(k);
        let channels = record.map(|record| channels_of_records(record, q, k, v, extras)).transpose()?;
        let (k, v) = channels.as_ref().map_or((k, v), |(k, v)| (k, v));
        let [q, k, v] = [Expect("q", q), Expect("k", k), Expect("v", v)];
        let (sequences, kv_len) = count_sequences(q, k, extras)?;
        q.matches(k, HEAD_DIM)?;
        [BATCH, LENGTH, HEADS].into_iter().try_for_each(|axis| k.matches(v, axis))?;
        [q, k, v].into_iter().try_for_each(|tensor| tensor.within_limits().map(drop))?;

        let ([batch, q_len, heads, head_dim], [.., kv_heads, v_head_dim]) = (q.1.shape(), v.1.shape());
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::HeadGroups { heads, kv_heads });
        }
        check_numbers(&options)?;
        let problem = Self {
            dtypes,
            batch,
            q_len,
            kv_len,
            heads,
            kv_heads,
            head_dim,
            v_head_dim,
            sequences,
            record,
            listed_slots: extras.get(Extra::Indices).map(|it| it.shape()[3].saturating_mul(options.index_block.get())),
            options,
            extras: extras.map(Layout::dtype),
        };
        extras.iter().try_for_each(|(extra, layout)| problem.check_extra(extra, layout))?;
        if options.index_block.get() > 1 && !problem.has(Extra::Indices) {
            return Err(Error::Needs { given: "index_block", needed: "indices" });
        }
        if options.unrounded && !problem.has(Extra::Indices) {
            return Err(Error::Needs { given: "unrounded", needed: "indices" });
        }
        options.score_mod.map_or(Ok(()), |it| it.0.check_given(Extra::ScoreTensor, extras))?;
        options.mask_mod.map_or(Ok(()), |it| it.0.check_given(Extra::MaskTensor, extras))?;
        // A broadcast q can be small while its result is not addressable.
        Layout::contiguous(DType::F32, problem.out_shape())?;
        Ok(problem)
    }

    /// The dtype that the forward pass writes.
    #[doc(hidden)]
    #[inline]
    pub fn written_dtype(&self) -> DType {
        if self.options.unrounded { DType::F32 } else { self.dtypes.out }
    }

    fn check_extra(&self, extra: Extra, layout: &Layout) -> Result<()> {
        const BROADCAST: &str = "[batch, heads, q_len, slots], of which any may be 1";
        let (tensor, sequences) = (Expect(extra.name(), layout), self.sequences);
        let scores = [self.batch, self.heads, self.q_len, self.kv_len];
        let (integers, floats) = (|| tensor.dtype(&[DType::I32]), || tensor.dtype(&[DType::F32]));
        match extra {
            Extra::CuSeqlensQ | Extra::CuSeqlensK => integers()?.shape(&[sequences + 1], "[sequences + 1]"),
            Extra::KvLengths | Extra::LeftPadding => integers()?.shape(&[sequences], "[sequences]"),
            Extra::PageTable => integers()?.shape(&[sequences, tensor.last_axis()], "[sequences, pages]"),
            Extra::Bias => tensor.dtype(&[DType::F32, self.dtypes.out])?.broadcasts_to(&scores, BROADCAST),
            Extra::Mask => tensor.dtype(&[DType::Bool])?.broadcasts_to(&scores, BROADCAST),
            Extra::AlibiSlopes if layout.shape()[2] == 1 => floats()?.shape(&[self.heads], "[heads]"),
            Extra::AlibiSlopes => floats()?.shape(&[sequences, self.heads], "[sequences, heads], or [heads]"),
            Extra::Sinks => floats()?.shape(&[self.heads], "[heads]"),
            Extra::Seed => integers()?.shape(&[2], "the low and the high half"),
            Extra::QScale => tensor.scale_of(self.dtypes.q, sequences, self.kv_heads),
            Extra::KScale => tensor.scale_of(self.dtypes.k, sequences, self.kv_heads),
            Extra::VScale => tensor.scale_of(self.dtypes.v, sequences, self.kv_heads),
            Extra::Indices => {
                self.check_beside_indices()?;
                let shape = [self.batch, self.q_len, self.kv_heads, tensor.last_axis()];
                let given = tensor.last_axis().saturating_mul(self.options.index_block.get());
                if given > MAX_LENGTH {
                    return Err(Error::Limit {
                        tensor: "indices",
                        axis: "slot count",
                        given,
                        least: 0,
                        most: MAX_LENGTH,
                    });
                }
                integers()?.broadcasts_to(&shape, "[batch, q_len, kv_heads, top], of which the first three may be 1")
            }
            Extra::BlockMask => {
                // Where tensors give the lengths, the longest sequence is not known here.
                let q_len = if self.has(Extra::CuSeqlensQ) { 0 } else { self.q_len };
                let kv_len = if self.has_own_key_lengths() { 0 } else { self.kv_len };
                let [.., rows, words] = layout.shape();
                let shape = [sequences.max(1), self.heads.max(1), rows, words];
                integers()?
                    .broadcasts_to(&shape, "[sequences, heads, blocks, words], of which the first two may be 1")?;
                return self.options.block_size.check_covers(layout, q_len, kv_len);
            }
            Extra::ScoreTensor(nth) => {
                return Closure::check_tensor(self.options.score_mod.map(|it| it.0), nth, tensor);
            }
            Extra::MaskTensor(nth) => return Closure::check_tensor(self.options.mask_mod.map(|it| it.0), nth, tensor),
        }
        .map(drop)
    }

    /// A list says all that these could about which keys a query sees, or they are about scores in their dense places.
    fn check_beside_indices(&self) -> Result<()> {
        let tensors =
            [Extra::Bias, Extra::Mask, Extra::AlibiSlopes, Extra::BlockMask].map(|it| (it.name(), self.has(it)));
        let options = [
            ("score_mod", self.options.score_mod.is_some()),
            ("mask_mod", self.options.mask_mod.is_some()),
            ("dropout", self.dropout().is_some()),
            ("the precision 8bit", self.options.precision == Precision::EightBit),
        ];
        let given = tensors.into_iter().chain(options).find(|&(_, is_given)| is_given);
        given.map_or(Ok(()), |(other, _)| Err(Error::Excludes { given: "indices", other }))
    }

    /// Refuses a call that has no gradient.
    #[doc(hidden)]
    pub fn check_differentiable(&self) -> Result<()> {
        match self.options.precision {
            _ if self.dtypes.k.fp8().is_some() => Err(Error::NoGradient { through: "FP8 tensors" }),
            Precision::EightBit => Err(Error::NoGradient { through: "the precision 8bit" }),
            Precision::Exact => Ok(()),
        }
    }

    /// The element type of q. [`dtypes`](Self::dtypes) has that of each operand.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtypes.q
    }

    getters! {
        /// The element types of q, k, v and the output.
        dtypes: DTypes,
        /// The batch size of q: the number of sequences, or 1 if they are packed (varlen).
        batch: usize,
        /// The number of sequences.
        sequences: usize,
        /// The length of q.
        q_len: usize,
        /// The slots for keys: the length of k, or that of a sequence's pages.
        kv_len: usize,
        /// Query heads.
        heads: usize,
        /// Key and value heads: fewer than the query heads under GQA, and one under MQA.
        kv_heads: usize,
        /// The width of a query and of a key.
        head_dim: usize,
        /// The width of a value and of an output row. Under MLA it is less than `head_dim`.
        v_head_dim: usize,
        /// The format of k and v, if they hold cache records.
        record: Option<Record>,
        /// How many slots each query's `indices` can name, if it has any.
        listed_slots: Option<usize>,
        /// The options, as given.
        options: Options,
    }

    /// Query heads for each KV head (GQA): head `h` uses KV head `h / group_size`.
    #[inline]
    pub fn group_size(&self) -> usize {
        self.heads / self.kv_heads.max(1)
    }

    /// The factor on `q·k`.
    #[inline]
    pub fn scale(&self) -> f64 {
        self.options.scale.unwrap_or_else(|| 1.0 / (self.head_dim as f64).sqrt())
    }

    /// Whether the call has this tensor.
    #[inline]
    pub fn has(&self, extra: Extra) -> bool {
        self.extras.get(extra).is_some()
    }

    /// The dtype of each further tensor.
    #[doc(hidden)]
    pub fn extras(&self) -> &Extras<DType> {
        &self.extras
    }

    /// Whether tensors say where each sequence's keys are.
    #[doc(hidden)]
    pub fn has_own_key_lengths(&self) -> bool {
        [Extra::CuSeqlensK, Extra::KvLengths, Extra::LeftPadding, Extra::PageTable].iter().any(|&extra| self.has(extra))
    }

    /// Whether it has no more than a scale, a causal mask and a window.
    #[doc(hidden)]
    pub fn is_plain(&self) -> bool {
        self.extras.iter().next().is_none() && ScoresKey::of(self) == ScoresKey::default() && self.dropout().is_none()
    }

    /// The graph of its score options, if it has any.
    #[doc(hidden)]
    pub fn scores(&self) -> Option<Interned<Scores>> {
        ScoresKey::of(self).scores()
    }

    /// Whether it has a `score_mod`, a `mask_mod` or a block mask.
    #[doc(hidden)]
    pub fn has_functions(&self) -> bool {
        self.options.score_mod.is_some() || self.options.mask_mod.is_some() || self.has(Extra::BlockMask)
    }

    /// Dropout, unless it is off. [`Extra::Seed`] is still to be added to its seed.
    #[doc(hidden)]
    pub fn dropout(&self) -> Option<Dropout> {
        (self.options.dropout > 0.0).then(|| Dropout::new(self.options.dropout, self.options.seed))
    }

    /// The keys that each query sees, where all sequences are as long as the tensors.
    #[doc(hidden)]
    pub fn band(&self) -> Band {
        self.band_of(self.q_len, self.kv_len)
    }

    /// The keys that each query sees in a sequence of these lengths.
    #[doc(hidden)]
    pub fn band_of(&self, q_len: usize, kv_len: usize) -> Band {
        let reach = |side: Option<usize>| side.unwrap_or(usize::MAX).min(q_len + kv_len) as i64;
        let (q_len, kv_len) = (q_len as i64, kv_len as i64);
        let position = match self.options.anchor {
            Anchor::BottomRight => kv_len - q_len,
            Anchor::TopLeft => 0,
        };
        let (left, right) = self.options.window;
        let right = if self.options.causal { Some(0) } else { right };
        let (start, end) = ((position - reach(left)).max(-q_len), (position + reach(right) + 1).min(kv_len));
        Band { start, end, position, kv_len }
    }

    /// The output's `[batch, q_len, heads, v_head_dim]`.
    pub fn out_shape(&self) -> [usize; 4] {
        [self.batch, self.q_len, self.heads, self.v_head_dim]
    }

    /// The shape of k's gradient. It is that of k, unless k is paged: then it is `[sequences, kv_len, kv_heads,
    /// head_dim]`, each sequence's slots apart, for the caller to add to their pages.
    pub fn dk_shape(&self) -> [usize; 4] {
        [if self.has(Extra::CuSeqlensK) { 1 } else { self.sequences }, self.kv_len, self.kv_heads, self.head_dim]
    }

    /// Likewise, for v.
    pub fn dv_shape(&self) -> [usize; 4] {
        [self.dk_shape()[0], self.kv_len, self.kv_heads, self.v_head_dim]
    }

    /// The LSE's `[batch, heads, q_len]`.
    pub fn lse_shape(&self) -> [usize; 3] {
        [self.batch, self.heads, self.q_len]
    }

    /// The number of output rows, which is the length of the log-sum-exp. With none there is nothing to run.
    pub fn rows(&self) -> usize {
        self.batch * self.heads * self.q_len
    }

    /// The floating-point operations of the two products, over the keys in the band. Where tensors give the sequences'
    /// lengths, it is an upper bound.
    pub fn flops(&self) -> f64 {
        let per_pair = 2 * (self.head_dim + self.v_head_dim);
        let is_varlen = self.has(Extra::CuSeqlensQ) || self.has_own_key_lengths();
        let pairs = if is_varlen { self.q_len as u64 * self.kv_len as u64 } else { self.band().pairs(self.q_len) };
        pairs as f64 * (self.batch * self.heads) as f64 * per_pair as f64
    }
}

/// Causal masks and windows as one shape: query `i` sees keys `i + start .. i + end`, as far as they exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Band {
    start: i64,
    end: i64,
    position: i64,
    kv_len: i64,
}

impl Band {
    /// That of one query that sees all of so many keys.
    #[doc(hidden)]
    pub fn of_list(keys: usize) -> Self {
        Self { start: -1, end: keys as i64, position: 0, kv_len: keys as i64 }
    }

    /// `start..end`, both within `-q_len..=kv_len`.
    pub fn offsets(&self) -> Range<i64> {
        self.start..self.end
    }

    /// The key at which the first query stands.
    pub fn position(&self) -> i64 {
        self.position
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

/// The shapes of the keys and the values that records hold.
fn channels_of_records(
    record: Record,
    q: &Layout,
    k: &Layout,
    v: &Layout,
    extras: &Extras<Layout>,
) -> Result<(Layout, Layout)> {
    Expect("q", q).dtype(&[DType::BF16])?;
    if let Some(scale) = [Extra::KScale, Extra::VScale].into_iter().find(|&scale| extras.get(scale).is_some()) {
        return Err(Error::Excludes { given: scale.name(), other: "cache records, which hold their scales" });
    }
    Ok((record.channels(Expect("k", k), record.head_dim())?, record.channels(Expect("v", v), Record::V_HEAD_DIM)?))
}

/// The number of sequences, and of slots for keys, from the batch axes of q and k and what replaces them.
fn count_sequences(q: Expect<'_>, k: Expect<'_>, extras: &Extras<Layout>) -> Result<(usize, usize)> {
    let packed = |Expect(name, layout): Expect<'_>, starts: &Layout| {
        let [_, length, heads, width] = layout.shape();
        Expect(name, layout).shape(&[1, length, heads, width], "packed sequences are one batch entry")?;
        Ok(starts.shape()[3].saturating_sub(1))
    };
    let [starts_q, starts_k, table] = [Extra::CuSeqlensQ, Extra::CuSeqlensK, Extra::PageTable].map(|it| extras.get(it));
    let sequences = starts_q.map_or(Ok(q.1.shape()[BATCH]), |starts| packed(q, starts))?;
    let [_, length, heads, width] = k.1.shape();
    let slots = match (starts_k, table) {
        (Some(_), Some(_)) => Err(Error::Needs { given: "page_table", needed: "kv_lengths in place of cu_seqlens_k" })?,
        (Some(starts), None) => packed(k, starts).map(|_| length)?,
        (None, Some(table)) => table.shape()[3].saturating_mul(length),
        (None, None) if starts_q.is_none() => q.matches(k, BATCH).map(|()| length)?,
        (None, None) => {
            k.shape(&[sequences, length, heads, width], "a batch entry for each sequence, or else give cu_seqlens_k")?;
            length
        }
    };
    let too_many = |tensor, axis, given| Err(Error::Limit { tensor, axis, given, least: 0, most: MAX_LENGTH });
    match (starts_q, table) {
        (Some(_), _) if sequences > MAX_LENGTH => too_many("cu_seqlens_q", "sequence count", sequences),
        (_, Some(_)) if slots > MAX_LENGTH => too_many("page_table", "slot count", slots),
        _ => Ok((sequences, slots)),
    }
}

fn check_numbers(options: &Options) -> Result<()> {
    match *options {
        Options { scale: Some(scale), .. } if scale.is_nan() || scale.abs() >= MAX_SCALE => Err(Error::Scale(scale)),
        Options { softcap: Some(cap), .. } if !SOFTCAPS.contains(&cap) => Err(Error::Softcap(cap)),
        Options { dropout, .. } if !(0.0..=1.0).contains(&dropout) => Err(Error::Dropout(dropout)),
        _ => Ok(()),
    }
}
