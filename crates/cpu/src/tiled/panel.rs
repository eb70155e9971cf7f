//! One panel of rows against one block of keys: `S = Q·Kᵀ`, the online softmax, and `O = rescale · O + P·V`.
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
use crate::scoring::Scorer;
use crate::simd::{Simd, lanes, lanes_mut};
use crate::softmax::NO_SCORE;

/// The first block of short rows is summed in two halves if it has more keys than this.
const LONGEST_FIRST_SUM: usize = 64;

/// From so many keys on, later blocks dilute the rounding of the first.
const SHORT_ROW: usize = 176;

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
    pub row_max: &'a mut [S::Vector],
    pub row_sum: &'a mut [S::Vector],
    /// These two have a line for each channel, rounded up to whole vectors of channels.
    pub q: &'a mut [S::Vector],
    pub o: &'a mut [S::Vector],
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
        let [positions, row_max, row_sum, q, o] = Self::lines(problem)
            .map(|lines| memory.split_off_mut(..lines * width).expect("there is room for the widest panel"));
        Self { width, rows, queries, positions, row_max, row_sum, q, o }
    }

    /// Gives it the result over no keys.
    pub(super) fn clear(&mut self) {
        self.clear_softmax();
        bytemuck::fill_zeroes(self.o);
    }

    fn clear_softmax(&mut self) {
        lanes_mut(self.row_max).fill(NO_SCORE);
        lanes_mut(self.row_sum).fill(0.0);
    }
}

/// What a panel needs besides its own state.
pub(super) struct Step<'a, 'task, 'list, S: Simd> {
    pub simd: S,
    pub unit: Option<&'a Claim>,
    /// For products in pairs, whose queries would lose digits to it.
    pub product_scale: f32,
    /// The length of a block, under `deterministic`. The panel's other rows decide which of a block's keys a step takes,
    /// so no sum may then depend on where those start and end.
    pub fixed_block: Option<usize>,
    pub scorer: &'a mut Scorer<'task, S>,
    pub head: &'a Head,
    pub head_dim: usize,
    pub v_head_dim: usize,
    pub block: &'a Block<'a, S>,
    /// S and then P: room for a panel's on the whole block and one more strip.
    pub scores: &'a mut [S::Vector],
    pub staging: &'a mut [S::Vector],
    pub prefetcher: &'a mut Prefetcher<'list>,
}

impl<S: Simd> Step<'_, '_, '_, S> {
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
        let (simd, scoring) = (self.simd, self.scorer.scoring);
        let mut row_max = panel.row_max.as_chunks::<N>().0[0];
        let unit = if const { N <= pairs::PANEL_VECTORS } { self.unit } else { None };
        match unit {
            Some(unit) => simd.enter(
                #[inline(always)]
                || self.multiply_qk_in_pairs(unit, panel, &keys, &mut row_max),
            ),
            None => simd.enter(
                #[inline(always)]
                || self.multiply_qk(panel, &keys, &mut row_max),
            ),
        }
        if let Some(transform) = scoring.transform() {
            options::transform(self.scorer, transform, self.head, [&panel.rows, &keys], [self.scores, self.staging]);
        }
        if offsets.is_some() || !scoring.is_plain() {
            let (scores, earlier) = (&mut self.scores.as_chunks_mut().0[..keys.len()], panel.row_max.as_chunks().0[0]);
            row_max = simd.enter(
                #[inline(always)]
                || options::finish_scores(simd, scoring.factor_before_offset(), offsets, scores, earlier),
            );
        }
        let rescale = simd.enter(
            #[inline(always)]
            || match self.fixed_block {
                Some(_) => self.online_softmax::<N, true>(panel, keys.len(), row_max),
                None => self.online_softmax::<N, false>(panel, keys.len(), row_max),
            },
        );
        if let Some(dropper) = &scoring.dropper {
            dropper.drop_in_panel(simd, self.head, [&panel.rows, &keys], self.scores);
        }
        let rescale = (!first).then_some(&rescale);
        match unit {
            Some(unit) => simd.enter(
                #[inline(always)]
                || self.multiply_pv_in_pairs(unit, panel, &keys, rescale),
            ),
            None => simd.enter(
                #[inline(always)]
                || {
                    // Where one block is all of a row's keys, a single sum would round O three times as much as the
                    // unfused formula rounds delta, which the backward pass takes from O.
                    let (count, ones) = (keys.len(), [simd.splat(1.0); N]);
                    let may_be_all =
                        || scoring.has_options() || self.head.band().keys(panel.queries.start).len() < SHORT_ROW;
                    let middle = match self.fixed_block {
                        Some(block) if keys.start < block / 2 => count.min(block / 2 - keys.start),
                        None if first && count > LONGEST_FIRST_SUM && may_be_all() => count / 2,
                        _ => count,
                    };
                    for (part, rescale) in [(0..middle, rescale), (middle..count, Some(&ones))] {
                        if !part.is_empty() || part.start == 0 {
                            self.multiply_pv(panel, keys.start, part, rescale);
                        }
                    }
                },
            ),
        }
    }

    /// `S = Q·Kᵀ`, with -∞ where a key is hidden. Raises `row_max` to it.
    #[inline(always)]
    fn multiply_qk<const N: usize>(&mut self, panel: &Panel<'_, S>, keys: &Range<usize>, row_max: &mut [S::Vector; N]) {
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
                        row_max[index] = simd.max(row_max[index], line[index]);
                    }
                }
            } else {
                for (key, scores) in (first..keys.end).zip(scores) {
                    hide(simd, band, panel, key, scores);
                    for index in 0..N {
                        row_max[index] = simd.max(row_max[index], scores[index]);
                    }
                }
            }
        }
    }

    /// `P = exp(S − row_max)`, in place. Updates `row_max` and `row_sum`, and returns the factor on the earlier O.
    ///
    /// If `INTERLEAVED`, every fourth key has a sum of its own. Their total is the same from whichever key they start.
    #[inline(always)]
    fn online_softmax<const N: usize, const INTERLEAVED: bool>(
        &mut self,
        panel: &mut Panel<'_, S>,
        keys: usize,
        row_max: [S::Vector; N],
    ) -> [S::Vector; N] {
        let (simd, softmax) = (self.simd, self.scorer.scoring.softmax);
        let (quads, rest) = self.scores.as_chunks_mut::<N>().0[..keys].as_chunks_mut::<4>();
        let mut rescale = row_max;
        for index in 0..N {
            let mut sums = [simd.zero(); 4];
            for [a, b, c, d] in quads.iter_mut() {
                let p = softmax.probabilities(simd, [a[index], b[index], c[index], d[index]], row_max[index]);
                [a[index], b[index], c[index], d[index]] = p;
                if INTERLEAVED {
                    for nth in 0..4 {
                        sums[nth] = simd.add(sums[nth], p[nth]);
                    }
                } else {
                    sums[0] = simd.add(sums[0], simd.add(simd.add(p[0], p[1]), simd.add(p[2], p[3])));
                }
            }
            for (nth, scores) in rest.iter_mut().enumerate() {
                scores[index] = softmax.probability(simd, scores[index], row_max[index]);
                let sum = &mut sums[if INTERLEAVED { nth } else { 0 }];
                *sum = simd.add(*sum, scores[index]);
            }
            let block_sum =
                if INTERLEAVED { simd.add(simd.add(sums[0], sums[2]), simd.add(sums[1], sums[3])) } else { sums[0] };
            rescale[index] = softmax.rescale(simd, panel.row_max[index], row_max[index]);
            panel.row_sum[index] = simd.mul_add(panel.row_sum[index], rescale[index], block_sum);
            panel.row_max[index] = row_max[index];
        }
        rescale
    }

    /// `O = rescale · O + P·V`, for a `part` of the scores, whose keys begin at `start`. With no `rescale` it sets O.
    #[inline(always)]
    fn multiply_pv<const N: usize>(
        &mut self,
        panel: &mut Panel<'_, S>,
        start: usize,
        part: Range<usize>,
        rescale: Option<&[S::Vector; N]>,
    ) {
        let (simd, block, strip) = (self.simd, self.block, strip::<S>(N));
        let v = lanes(&block.v[start + part.start - block.keys.start..]);
        let p = &self.scores.as_chunks::<N>().0[part];
        let (o, padding) = panel.o.as_chunks_mut::<N>().0.split_at_mut(self.v_head_dim.next_multiple_of(strip));
        padding.fill([simd.zero(); N]);
        for (index, o) in o.chunks_exact_mut(strip).enumerate() {
            let (vector, lane) = (index * strip / S::LANES, index * strip % S::LANES);
            let v = Scalars { data: &v[vector * block.v_pitch * S::LANES + lane..], per_line: 1, per_step: S::LANES };
            let products = product(simd, v, p, self.prefetcher);
            let Some(rescale) = rescale else {
                o.copy_from_slice(&products[..strip]);
                continue;
            };
            for line in 0..strip {
                for index in 0..N {
                    o[line][index] = simd.mul_add(o[line][index], rescale[index], products[line][index]);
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
