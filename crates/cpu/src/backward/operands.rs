//! What a tile's products read and add to: a block of rows, and a panel of keys.

use std::ops::Range;

use heedful_core::Problem;

use super::BackwardParams;
use super::paired::PairedBlock;
use super::preprocess::RowStats;
use super::streamed::STREAMED_KEYS;
use crate::head::Head;
use crate::prefetch::Prefetcher;
use crate::simd::Simd;

/// Those of one tile.
pub(super) struct Operands<'t, 'a, 'list, S: Simd> {
    pub params: &'a BackwardParams<'a, S>,
    pub head: &'t Head,
    pub block: &'t mut Block<'a, S>,
    /// Those of the block that see a key of the panel.
    pub rows: Range<usize>,
    pub panel: Panel<'t, S>,
    /// Room for the keys of a panel, or for a quad of streamed ones.
    pub staging: &'t mut [S::Vector],
    pub prefetcher: &'t mut Prefetcher<'list>,
}

impl<S: Simd> Operands<'_, '_, '_, S> {
    /// The place of its first row in the block.
    #[inline(always)]
    pub(super) fn first(&self) -> usize {
        self.rows.start - self.block.rows.start
    }

    #[inline(always)]
    pub(super) fn place(&self) -> [&Range<usize>; 2] {
        [&self.rows, &self.panel.keys]
    }
}

/// Rows in f32, `pitch` vectors apart, followed by room for a strip.
pub(super) struct Matrix<'a, V> {
    pub vectors: &'a mut [V],
    pub pitch: usize,
}

/// A block's rows.
pub(super) struct Block<'a, S: Simd> {
    pub rows: Range<usize>,
    pub q: Matrix<'a, S::Vector>,
    pub dout: Matrix<'a, S::Vector>,
    /// The chunk's share.
    pub dq: Matrix<'a, S::Vector>,
    pub stats: &'a mut [RowStats],
    /// For [few rows](super::streamed), q times its part of the scale, with the same pitch.
    pub scaled_q: &'a mut [S::Vector],
    pub paired: PairedBlock<'a, S>,
}

/// The state of `width` vectors of keys. That of [streamed](super::streamed) ones is only their place.
pub(super) struct Panel<'a, S: Simd> {
    pub keys: Range<usize>,
    pub width: usize,
    /// These four are `[channel][width]`, rounded up to whole vectors of channels.
    pub k: &'a mut [S::Vector],
    pub v: &'a mut [S::Vector],
    pub dk: &'a mut [S::Vector],
    pub dv: &'a mut [S::Vector],
    /// For each of the [`groups`] of vectors of channels, `[key][vector]`.
    /// With a unit, this and the first two are in [pairs](super::paired).
    pub k_rows: &'a mut [S::Vector],
}

impl<'a, S: Simd> Panel<'a, S> {
    /// The vectors that one vector of keys takes.
    pub(super) fn room(problem: &Problem) -> usize {
        Self::lines(problem).iter().sum()
    }

    fn lines(problem: &Problem) -> [usize; 5] {
        let [k, v] = [problem.head_dim(), problem.v_head_dim()].map(|width| width.next_multiple_of(S::LANES));
        [k, v, k, v, k]
    }

    /// Sees a chunk's panels in `memory`, whatever that holds.
    pub(super) fn all(
        params: &BackwardParams<'_, S>,
        head: &Head,
        chunk: Range<usize>,
        mut memory: &'a mut [S::Vector],
    ) -> impl Iterator<Item = Self> + use<'a, S> {
        let (lines, widest) = if params.is_streamed(head) {
            ([0; 5], STREAMED_KEYS)
        } else {
            (Self::lines(params.problem()), params.plan.panel_keys)
        };
        groups_of(chunk.len().div_ceil(S::LANES), widest / S::LANES).map(move |vectors| {
            let keys = chunk.start + vectors.start * S::LANES..chunk.end.min(chunk.start + vectors.end * S::LANES);
            let width = vectors.len();
            let [k, v, dk, dv, k_rows] =
                lines.map(|lines| memory.split_off_mut(..lines * width).expect("there is room for the longest chunk"));
            Self { keys, width, k, v, dk, dv, k_rows }
        })
    }
}

/// Cuts the vectors that hold `elements` into the fewest groups that fit the registers.
#[inline(always)]
pub(super) fn groups<S: Simd>(elements: usize) -> impl Iterator<Item = Range<usize>> + Clone + use<S> {
    groups_of(elements.div_ceil(S::LANES), S::PANEL_VECTORS)
}

/// The last two share what is left evenly, since a narrow group makes a slow product.
#[inline(always)]
pub(super) fn groups_of(vectors: usize, widest: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let mut rest = 0..vectors;
    std::iter::from_fn(move || {
        let width = match rest.len() {
            0 => return None,
            left if left <= widest => left,
            left if left <= 2 * widest => left.div_ceil(2),
            _ => widest,
        };
        rest.start += width;
        Some(rest.start - width..rest.start)
    })
}
