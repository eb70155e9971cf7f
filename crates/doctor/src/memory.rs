//! How a call's tensors lie in memory. None of it should change the result.

use serde::{Deserialize, Serialize};

use crate::{Order, Tensor};

/// Rows that follow a slice or surround a fenced tensor: as many as the widest tile reaches.
const SPARE_ROWS: usize = 256;

/// The memory of q, k and v.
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
            Self::Sliced => parent[length] += SPARE_ROWS,
            Self::Spaced => parent[3] *= 2,
            Self::Dense | Self::Broadcast | Self::Fenced => {}
        }
        let mut strides = dense(parent);
        match self {
            Self::Transposed => strides.swap(1, 2),
            Self::Spaced => strides[3] = 2,
            Self::Broadcast => strides[0] = 0,
            _ => {}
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
        for ([sequence, key, head, channel], value) in cache.elements() {
            pool[[table[sequence][key / self.size], key % self.size, head, channel]] = value;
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
