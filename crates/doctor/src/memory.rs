//! How a call's tensors lie in memory, and in which form they are passed. None of it should change the result.

use serde::{Deserialize, Serialize};

use crate::fp8::Fp8;
use crate::{Order, Tensor};

/// Rows that follow a slice or surround a fenced tensor: as many as the widest tile reaches.
const SPARE_ROWS: usize = 256;

/// A kernel may have more, which are then left as they are.
pub(crate) const MOST_KNOBS: usize = 8;

/// The memory of q, k and v, and the form in which they and the mask reach the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub(crate) arrangements: [Arrangement; 3],
    /// What each buffer holds where its tensor does not lie.
    pub(crate) outside: [Filler; 3],
    /// What each byte of memory that the kernel allocates holds at first.
    pub(crate) heap: u8,
    /// Whether k and v are the very same array as q.
    pub(crate) shared: bool,
    pub(crate) pages: Option<Pages>,
    pub(crate) far: Option<Far>,
    pub(crate) dout: Arrangement,
    /// Of the mask, the bias, the slopes, the FP8 scales, the indices and the page table.
    pub(crate) tables: Arrangement,
    pub(crate) tie: Option<Tie>,
    pub(crate) packing: Option<Packing>,
    /// The mask is passed as each query's list of keys.
    pub(crate) listing: Option<Listing>,
    /// The mask confines each query to a run of so many keys, and only that number is passed.
    pub(crate) chunk: Option<usize>,
    pub(crate) fp8: Option<Fp8>,
    /// Whether each sequence's keys come after some slots that hold none.
    pub(crate) left_padded: bool,
    /// Whether the cache has its entries in another order than the batch.
    pub(crate) indexed: bool,
    pub(crate) append: Option<Append>,
    /// For each of the kernel's knobs, 0 to leave it, or 1 more than the index of a value.
    pub(crate) knobs: [u8; MOST_KNOBS],
    /// Whether the kernel applies the causal mask, the window, the scale and the soft cap without being told.
    pub(crate) built_in: [bool; 4],
    /// Whether the gradient of the sinks, or of the bias, is asked for too.
    pub(crate) differentiates_terms: bool,
}

impl Memory {
    /// This, in the forms that `habit` has wherever it has none of its own.
    pub(crate) fn or(self, habit: Self) -> Self {
        let (tie, packing) = (habit.tie.or(self.tie), self.packing.or(habit.packing));
        let (listing, fp8) = (self.listing.or(habit.listing), self.fp8.or(habit.fp8));
        let knobs = std::array::from_fn(|knob| self.knobs[knob].max(habit.knobs[knob]));
        let built_in = std::array::from_fn(|option| self.built_in[option] || habit.built_in[option]);
        Self { tie, packing, listing, fp8, knobs, built_in, pages: self.pages.or(habit.pages), ..self }
    }

    /// Whether K and V lie in a cache whose gradient would mean nothing.
    pub(crate) fn is_cache(self) -> bool {
        self.pages.is_some() || self.left_padded || self.indexed || self.append.is_some()
    }
}

/// MLA: the values are the first channels of the keys.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Tie {
    /// v is a view of k.
    View,
    /// There is no v.
    One,
    /// Nor has k an axis for its one head.
    Headless,
    /// FlashAttention's form: k has only its other channels, and the part of q that meets v is `qv`.
    Split,
}

impl Tie {
    /// Whether the kernel is given one tensor for both.
    pub(crate) fn is_one(self) -> bool {
        matches!(self, Self::One | Self::Headless)
    }
}

/// Varlen: sequences lie end to end, with no batch axis.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Packing {
    /// Each has all its queries.
    Even,
    /// Each has as many queries as keys, as far as it can.
    Matched,
    /// They have unequal numbers of queries.
    Ragged,
    /// Likewise, and every other one has a single query, as when a server decodes beside a prefill. The longest
    /// lengths are overstated.
    Mixed,
    /// As `Ragged`, and the second has none.
    Gappy,
    /// As `Ragged`, with each one's unused slots left in place.
    Roomy,
    /// There is one sequence, and there are no offsets.
    Alone,
}

/// How a mask becomes top-k indices. The default is each query's keys in rising order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Listing {
    pub axes: ListAxes,
    /// The lists' length is a multiple of this, unless it is 0.
    pub multiple: usize,
    /// The query heads are repeated up to a multiple of this, unless it is 0.
    pub heads: usize,
    pub shuffled: bool,
    /// Whether the −1 of a short list lie among its keys, and not after them.
    pub scattered: bool,
    /// Whether they lie before its keys, where there are then many.
    pub late: bool,
    /// Whether the lists' lengths are passed, with hidden keys listed beyond them.
    pub counted: bool,
}

impl Listing {
    /// Each query gathers its own keys, for each head, so that many cost too much.
    pub(crate) fn most_queries(self) -> usize {
        if self.heads > 0 { 4 } else { 64 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ListAxes {
    /// `[batch, q_len, kv_heads, top]`.
    #[default]
    QueriesFirst,
    /// `[batch, kv_heads, q_len, top]`.
    HeadsFirst,
    /// `[batch, q_len, top]`.
    Shared,
}

/// The last keys of each sequence, one for each query, are passed apart for the kernel to store.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Append {
    Plain,
    /// With RoPE still to be applied, to pairs of neighbouring channels.
    Interleaved,
    /// Likewise, to pairs of a channel from each half.
    Halves,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Filler {
    #[default]
    Zero,
    Finite,
    Nan,
}

impl Filler {
    pub(crate) fn value(self) -> f32 {
        [0.0, 3.0, f32::NAN][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Arrangement {
    #[default]
    Dense,
    Transposed,
    Padded,
    Sliced,
    Spaced,
    /// All sequences must be equal.
    Broadcast,
    Fenced,
    /// All elements must be equal.
    Expanded,
}

/// Where a tensor's elements lie in a buffer of `len`.
pub(crate) struct Placement {
    pub strides: [usize; 4],
    pub offset: usize,
    pub len: usize,
}

impl Arrangement {
    pub(crate) fn meaning(self) -> &'static str {
        match self {
            Self::Dense => "dense",
            Self::Transposed => "a transposed view",
            Self::Padded => "a view with a gap after each row",
            Self::Sliced => "the start of a longer sequence",
            Self::Spaced => "every other channel of a wider tensor",
            Self::Broadcast => "broadcast over the batch",
            Self::Fenced => "at an offset in its storage",
            Self::Expanded => "one number with strides of 0",
        }
    }

    /// `shape` has its axes in `order`. Rows stay aligned to 16 bytes where they were, as GPU kernels may demand.
    pub(crate) fn place(self, shape: [usize; 4], order: Order) -> Placement {
        let dense = |[_, b, c, d]: [usize; 4]| [b * c * d, c * d, d, 1];
        let length = if order == Order::Blhd { 1 } else { 2 };
        let mut parent = shape;
        match self {
            Self::Transposed => parent.swap(1, 2),
            Self::Padded => parent[3] += 16,
            // A pool of short pages would grow a hundredfold.
            Self::Sliced => parent[length] += if shape[0] > 8 { 2 } else { SPARE_ROWS },
            Self::Spaced => parent[3] *= 2,
            Self::Dense | Self::Broadcast | Self::Fenced | Self::Expanded => {}
        }
        let mut strides = dense(parent);
        match self {
            Self::Transposed => strides.swap(1, 2),
            Self::Spaced => strides[3] = 2,
            Self::Broadcast => strides[0] = 0,
            Self::Expanded => strides = [0; 4],
            Self::Dense | Self::Padded | Self::Sliced | Self::Fenced => {}
        }
        let offset = if self == Self::Fenced { SPARE_ROWS * strides[length] } else { 0 };
        Placement { strides, offset, len: parent.iter().product::<usize>() + 2 * offset }
    }
}

/// K and V as a pool of pages.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pages {
    pub size: usize,
    pub shuffled: bool,
}

impl Pages {
    /// The pool's page for each of a sequence's, and one more that no sequence uses. Shuffled, no two of a sequence's
    /// pages are neighbours, and the first of the pool is unused.
    pub(crate) fn table(self, batch: usize, kv_len: usize) -> Vec<Vec<usize>> {
        let (each, total) = (kv_len.div_ceil(self.size), batch * kv_len.div_ceil(self.size));
        let place = |page: usize| match self.shuffled {
            true => 1 + 2 * (total - 1 - page % each * batch - page / each),
            false => page,
        };
        let unused = if self.shuffled { 2 * total } else { total };
        (0..batch)
            .map(|sequence| (0..each).map(|page| place(sequence * each + page)).chain([unused]).collect())
            .collect()
    }

    pub(crate) fn pool(self, cache: &Tensor, outside: f32) -> Tensor {
        let [batch, kv_len, heads, dim] = cache.shape();
        let table = self.table(batch, kv_len);
        let pages = table.iter().flatten().max().map_or(1, |last| last + 1);
        let mut pool = Tensor::filled([pages, self.size, heads, dim], outside);
        for ([sequence, key, head], row) in cache.rows() {
            pool.row_mut([table[sequence][key / self.size], key % self.size, head]).copy_from_slice(row);
        }
        pool
    }
}

/// One axis of one input is given an enormous stride, in memory that is reserved but hardly touched.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Far {
    pub input: usize,
    /// In the order `[batch, length, heads]`.
    pub axis: usize,
    pub stride: u64,
}
