//! One panel of rows against one block of keys: scores, softmax and weighted sums.
//!
//! Everything here has a row in each lane, so the softmax never looks across a vector, and keys and values are only
//! ever broadcast.

use std::ops::Range;

use heedful_core::{Band, Problem};

use super::options::{self, Offsets};
use crate::head::Head;
use crate::pairs::{self, Claim};
use crate::plan::Task;
use crate::prefetch::Prefetcher;
use crate::product::{Scalars, product, strip, with_width};
use crate::scoring::Scoring;
use crate::simd::{Simd, lanes, lanes_mut};
use crate::softmax::NO_SCORE;

/// A block's keys and values in f32, or else as [`paired`](super::paired) has them.
pub(super) struct Block<'a, S: Simd> {
    pub keys: Range<usize>,
    /// `[key][channel]`, followed by a strip of zeros.
    pub k: &'a mut [S::Vector],
    pub k_pitch: usize,
    /// `[vector of channels][key]`.
    pub v: &'a mut [S::Vector],
    pub v_pitch: usize,
}

/// The state of `width` vectors of rows. Each field is `[..][width]`.
pub(super) struct Panel<'a, S: Simd> {
    pub width: usize,
    pub rows: Range<usize>,
    /// The queries, of which `positions` holds each lane's, counted from the first.
    pub queries: Range<usize>,
    pub positions: &'a mut [S::Vector],
    pub max: &'a mut [S::Vector],
    pub sum: &'a mut [S::Vector],
    /// These two have a line for each channel, rounded up to whole vectors of channels.
    pub q: &'a mut [S::Vector],
    pub out: &'a mut [S::Vector],
}

impl<'a, S: Simd> Panel<'a, S> {
    /// The vectors that the widest panel takes.
    pub(super) fn room(problem: &Problem) -> usize {
        Self::lines(problem).iter().sum::<usize>() * S::PANEL_VECTORS
    }

    fn lines(problem: &Problem) -> [usize; 5] {
        [1, 1, 1, problem.head_dim().next_multiple_of(S::LANES), problem.v_head_dim().next_multiple_of(S::LANES)]
    }

    /// Sees the job's panel number `index` in `memory`, whatever that holds.
    pub(super) fn new(problem: &Problem, task: &Task<'_>, index: usize, mut memory: &'a mut [S::Vector]) -> Self {
        let rows = task.cut.rows_of(&(index..index + 1));
        let width = rows.len().div_ceil(S::LANES);
        let queries = task.head.queries_of(&rows);
        let [positions, max, sum, q, out] = Self::lines(problem)
            .map(|lines| memory.split_off_mut(..lines * width).expect("there is room for the widest panel"));
        Self { width, rows, queries, positions, max, sum, q, out }
    }

    /// Gives it the result over no keys.
    pub(super) fn clear(&mut self) {
        self.clear_softmax();
        bytemuck::fill_zeroes(self.out);
    }

    fn clear_softmax(&mut self) {
        lanes_mut(self.max).fill(NO_SCORE);
        lanes_mut(self.sum).fill(0.0);
    }
}

/// What a panel needs besides its own state.
pub(super) struct Step<'a, 'list, S: Simd> {
    pub simd: S,
    pub unit: Option<&'a Claim>,
    pub scoring: &'a Scoring<'a>,
    pub head: &'a Head,
    pub head_dim: usize,
    pub v_head_dim: usize,
    pub block: &'a Block<'a, S>,
    /// Room for a panel's scores on the whole block and one more strip.
    pub scores: &'a mut [S::Vector],
    pub prefetcher: &'a mut Prefetcher<'list>,
}

impl<S: Simd> Step<'_, '_, S> {
    /// Adds `keys`, a part of the block, to the panel's running result, or starts that with its `first` keys.
    pub(super) fn attend(
        &mut self,
        panel: &mut Panel<'_, S>,
        keys: Range<usize>,
        offsets: Option<Offsets<'_, S>>,
        first: bool,
    ) {
        if first {
            panel.clear_softmax();
        }
        with_width!(S, panel.width, N => self.attend_at_width::<N>(panel, keys, offsets, first));
    }

    fn attend_at_width<const N: usize>(
        &mut self,
        panel: &mut Panel<'_, S>,
        keys: Range<usize>,
        offsets: Option<Offsets<'_, S>>,
        first: bool,
    ) {
        let (simd, scoring) = (self.simd, self.scoring);
        let mut max = panel.max.as_chunks::<N>().0[0];
        let unit = if const { N <= pairs::PANEL_VECTORS } { self.unit } else { None };
        match unit {
            Some(unit) => simd.enter(
                #[inline(always)]
                || self.score_in_pairs(unit, panel, &keys, &mut max),
            ),
            None => simd.enter(
                #[inline(always)]
                || self.score(panel, &keys, &mut max),
            ),
        }
        if !scoring.is_plain() {
            max.copy_from_slice(panel.max);
            options::rescore(simd, scoring, offsets, &mut self.scores[..keys.len() * N], &mut max);
        }
        let correction = simd.enter(
            #[inline(always)]
            || self.weigh(panel, keys.len(), max),
        );
        if let Some(dropper) = &scoring.dropper {
            dropper.drop_in_panel(simd, self.head, [&panel.rows, &keys], self.scores);
        }
        let correction = (!first).then_some(&correction);
        match unit {
            Some(unit) => simd.enter(
                #[inline(always)]
                || self.add_values_in_pairs(unit, panel, &keys, correction),
            ),
            None => simd.enter(
                #[inline(always)]
                || self.add_values(panel, &keys, correction),
            ),
        }
    }

    /// Fills `scores`, with -∞ where a key is hidden, and raises `max` to them.
    #[inline(always)]
    fn score<const N: usize>(&mut self, panel: &Panel<'_, S>, keys: &Range<usize>, max: &mut [S::Vector; N]) {
        let (simd, block, strip) = (self.simd, self.block, strip::<S>(N));
        let (k, per_line) = (lanes(block.k), block.k_pitch * S::LANES);
        let (q, scores) = (&panel.q.as_chunks::<N>().0[..self.head_dim], self.scores.as_chunks_mut::<N>().0);
        let band = self.head.band();
        let seen_by_all = band.keys(panel.queries.end - 1).start..band.keys(panel.queries.start).end.min(keys.end);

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
                    hide(simd, band, panel, key, scores);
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
        let (simd, softmax) = (self.simd, self.scoring.softmax);
        let (quads, rest) = self.scores.as_chunks_mut::<N>().0[..keys].as_chunks_mut::<4>();
        let mut correction = max;
        for index in 0..N {
            let mut sum = simd.zero();
            for [a, b, c, d] in quads.iter_mut() {
                let weights = softmax.weights(simd, [a[index], b[index], c[index], d[index]], max[index]);
                [a[index], b[index], c[index], d[index]] = weights;
                sum = simd.add(sum, simd.add(simd.add(weights[0], weights[1]), simd.add(weights[2], weights[3])));
            }
            for scores in rest.iter_mut() {
                scores[index] = softmax.weight(simd, scores[index], max[index]);
                sum = simd.add(sum, scores[index]);
            }
            correction[index] = softmax.correction(simd, panel.max[index], max[index]);
            panel.sum[index] = simd.mul_add(panel.sum[index], correction[index], sum);
            panel.max[index] = max[index];
        }
        correction
    }

    /// Adds the weighted values to the corrected earlier sums, if there are any.
    #[inline(always)]
    fn add_values<const N: usize>(
        &mut self,
        panel: &mut Panel<'_, S>,
        keys: &Range<usize>,
        correction: Option<&[S::Vector; N]>,
    ) {
        let (simd, block, strip) = (self.simd, self.block, strip::<S>(N));
        let weights = &self.scores.as_chunks::<N>().0[..keys.len()];
        let v = lanes(&block.v[keys.start - block.keys.start..]);
        let (out, padding) = panel.out.as_chunks_mut::<N>().0.split_at_mut(self.v_head_dim.next_multiple_of(strip));
        padding.fill([simd.zero(); N]);
        for (index, out) in out.chunks_exact_mut(strip).enumerate() {
            let (vector, lane) = (index * strip / S::LANES, index * strip % S::LANES);
            let v = Scalars { data: &v[vector * block.v_pitch * S::LANES + lane..], per_line: 1, per_step: S::LANES };
            let products = product(simd, v, weights, self.prefetcher);
            let Some(correction) = correction else {
                out.copy_from_slice(&products[..strip]);
                continue;
            };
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
pub(super) fn hide<S: Simd, const N: usize>(
    simd: S,
    band: Band,
    panel: &Panel<'_, S>,
    key: usize,
    scores: &mut [S::Vector; N],
) {
    // The rows that see it have positions in `after + 1 ..= last`. Bounds too large for an f32 are far from any.
    let distance = key as i64 - panel.queries.start as i64;
    let after = simd.splat((distance - band.offsets().end) as f32);
    let last = simd.splat((distance - band.offsets().start) as f32);
    let hidden = simd.splat(f32::NEG_INFINITY);
    for (score, &position) in scores.iter_mut().zip(&panel.positions[..N]) {
        *score = simd.if_less(last, position, hidden, simd.if_less(after, position, *score, hidden));
    }
}
