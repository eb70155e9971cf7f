//! One panel of rows against one block of keys: scores, softmax and weighted sums.
//!
//! Everything here has a row in each lane, so the softmax never looks across a vector, and keys and values are only
//! ever broadcast.

use std::ops::Range;

use heedful_core::Band;

use super::prefetch::Prefetcher;
use super::product::{Scalars, product, strip};
use crate::simd::{Simd, lanes};
use crate::softmax::Softmax;

/// A block's keys and values in f32.
pub(super) struct Block<'a, S: Simd> {
    pub keys: Range<usize>,
    /// `[key][channel]`, followed by a strip of anything.
    pub k: &'a [S::Vector],
    pub k_pitch: usize,
    /// `[vector of channels][key]`.
    pub v: &'a [S::Vector],
    pub v_pitch: usize,
}

/// The state of `width` vectors of rows. Each field is `[..][width]`.
pub(super) struct Panel<'a, S: Simd> {
    pub width: usize,
    /// The query positions, of which `offsets` holds each lane's, counted from the first.
    pub queries: Range<usize>,
    pub offsets: &'a mut [S::Vector],
    pub max: &'a mut [S::Vector],
    pub sum: &'a mut [S::Vector],
    pub q: &'a mut [S::Vector],
    pub out: &'a mut [S::Vector],
}

/// What a panel needs besides its own state.
pub(super) struct Step<'a, 'list, S: Simd> {
    pub simd: S,
    pub softmax: Softmax,
    pub band: Band,
    pub block: &'a Block<'a, S>,
    /// Room for a panel's scores on the whole block and one more strip.
    pub scores: &'a mut [S::Vector],
    pub prefetcher: &'a mut Prefetcher<'list>,
}

impl<S: Simd> Step<'_, '_, S> {
    /// Adds `keys`, a part of the block, to the panel's running result.
    pub(super) fn attend(&mut self, panel: Panel<'_, S>, keys: Range<usize>) {
        match panel.width {
            1 => self.attend_at_width::<1>(panel, keys),
            2 => self.attend_at_width::<2>(panel, keys),
            3 if const { S::PANEL_VECTORS >= 3 } => self.attend_at_width::<3>(panel, keys),
            4 if const { S::PANEL_VECTORS >= 4 } => self.attend_at_width::<4>(panel, keys),
            5 if const { S::PANEL_VECTORS >= 5 } => self.attend_at_width::<5>(panel, keys),
            width => unreachable!("no plan has panels of {width} vectors"),
        }
    }

    fn attend_at_width<const N: usize>(&mut self, mut panel: Panel<'_, S>, keys: Range<usize>) {
        let simd = self.simd;
        let mut max = panel.max.as_chunks::<N>().0[0];
        simd.enter(
            #[inline(always)]
            || self.score(&panel, &keys, &mut max),
        );
        let correction = simd.enter(
            #[inline(always)]
            || self.weigh(&mut panel, keys.len(), max),
        );
        simd.enter(
            #[inline(always)]
            || self.add_values(&mut panel, &keys, &correction),
        );
    }

    /// Fills `scores`, with -∞ where a key is hidden, and raises `max` to them.
    #[inline(always)]
    fn score<const N: usize>(&mut self, panel: &Panel<'_, S>, keys: &Range<usize>, max: &mut [S::Vector; N]) {
        let (simd, block, strip) = (self.simd, self.block, strip::<S>(N));
        let (k, per_line) = (lanes(block.k), block.k_pitch * S::LANES);
        let (q, scores) = (panel.q.as_chunks::<N>().0, self.scores.as_chunks_mut::<N>().0);
        let seen_by_all =
            self.band.keys(panel.queries.end - 1).start..self.band.keys(panel.queries.start).end.min(keys.end);

        for (first, scores) in keys.clone().step_by(strip).zip(scores.chunks_exact_mut(strip)) {
            let k = Scalars { data: &k[(first - block.keys.start) * per_line..], per_line, per_step: 1 };
            let products = product(simd, k, q, self.prefetcher);
            scores.copy_from_slice(&products[..strip]);
            if seen_by_all.start <= first && first + strip <= seen_by_all.end {
                for index in 0..N {
                    for line in &products[..strip] {
                        max[index] = simd.max(max[index], line[index]);
                    }
                }
            } else {
                for (key, scores) in (first..keys.end).zip(scores) {
                    hide(simd, self.band, panel, key, scores);
                    for index in 0..N {
                        max[index] = simd.max(max[index], scores[index]);
                    }
                }
            }
        }
    }

    /// Turns scores into weights and moves the panel to the new `max`. Returns the factor for its earlier sums.
    #[inline(always)]
    fn weigh<const N: usize>(&mut self, panel: &mut Panel<'_, S>, keys: usize, max: [S::Vector; N]) -> [S::Vector; N] {
        let (simd, softmax) = (self.simd, self.softmax);
        let mut sum = [simd.zero(); N];
        for scores in &mut self.scores.as_chunks_mut::<N>().0[..keys] {
            for index in 0..N {
                scores[index] = softmax.weight(simd, scores[index], max[index]);
                sum[index] = simd.add(sum[index], scores[index]);
            }
        }
        let mut correction = max;
        for index in 0..N {
            correction[index] = softmax.correction(simd, panel.max[index], max[index]);
            panel.sum[index] = simd.mul_add(panel.sum[index], correction[index], sum[index]);
            panel.max[index] = max[index];
        }
        correction
    }

    #[inline(always)]
    fn add_values<const N: usize>(
        &mut self,
        panel: &mut Panel<'_, S>,
        keys: &Range<usize>,
        correction: &[S::Vector; N],
    ) {
        let (simd, block, strip) = (self.simd, self.block, strip::<S>(N));
        let weights = &self.scores.as_chunks::<N>().0[..keys.len()];
        let v = lanes(&block.v[keys.start - block.keys.start..]);
        for (index, out) in panel.out.as_chunks_mut::<N>().0.chunks_exact_mut(strip).enumerate() {
            let (vector, lane) = (index * strip / S::LANES, index * strip % S::LANES);
            let v = Scalars { data: &v[vector * block.v_pitch * S::LANES + lane..], per_line: 1, per_step: S::LANES };
            let products = product(simd, v, weights, self.prefetcher);
            for line in 0..strip {
                for index in 0..N {
                    out[line][index] = simd.mul_add(out[line][index], correction[index], products[line][index]);
                }
            }
        }
    }
}

/// Sets the scores of the rows that do not see `key` to -∞, whatever they were.
#[inline(always)]
fn hide<S: Simd, const N: usize>(simd: S, band: Band, panel: &Panel<'_, S>, key: usize, scores: &mut [S::Vector; N]) {
    // The rows that see it have offsets in `after + 1 ..= last`. Bounds too large for an f32 are far from any offset.
    let distance = key as i64 - panel.queries.start as i64;
    let after = simd.splat((distance - band.offsets().end) as f32);
    let last = simd.splat((distance - band.offsets().start) as f32);
    let hidden = simd.splat(f32::NEG_INFINITY);
    for (score, &offset) in scores.iter_mut().zip(&panel.offsets[..N]) {
        *score = simd.if_less(last, offset, hidden, simd.if_less(after, offset, *score, hidden));
    }
}
