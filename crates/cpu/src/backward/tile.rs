//! One block of rows against one panel of keys.
//!
//! Keys lie along the lanes and rows are broadcast, so four of the five products need only the keys transposed, once
//! for each chunk. The fifth, for dq, has channels along the lanes. Every gradient here is [`P_SCALE`] times too
//! large, and lacks the scale or dropout's gain, until it is written.

use std::ops::Range;

use heedful_core::Problem;

use super::BackwardParams;
use super::paired::PairedBlock;
use super::preprocess::RowStats;
use super::streamed::STREAMED_KEYS;
use crate::head::Head;
use crate::prefetch::Prefetcher;
use crate::product::{Scalars, product, strip, with_width};
use crate::scoring::{Inside, Scorer, Scoring, offset_by, unhidden};
use crate::simd::{Simd, lanes};
use crate::softmax::{P_SCALE, Softmax};

/// A larger exponent would wrap round, where this one gives infinity. Only a false LSE leads there.
const LARGEST_EXPONENT: f32 = 88.0;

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

/// What lies between the products. Each buffer is `[row][width]`.
pub(super) struct Tile<'a, S: Simd> {
    pub simd: S,
    pub params: &'a BackwardParams<'a, S>,
    pub problem: &'a Problem,
    pub scoring: &'a Scoring<'a>,
    pub scorer: Scorer<'a, S>,
    /// S, and then P.
    pub p: &'a mut [S::Vector],
    /// dP, and then dS.
    pub ds: &'a mut [S::Vector],
    pub offsets: &'a mut [S::Vector],
    /// The transform's slopes, or the products, if it `keeps_products` for the gradient of a tensor.
    pub kept: &'a mut [S::Vector],
    pub keeps_products: bool,
    /// Room for a quad of streamed keys.
    pub staging: &'a mut [S::Vector],
}

impl<S: Simd> Tile<'_, S> {
    /// Computes P and dS for some of a block's rows, unless every key is hidden from them.
    pub(super) fn differentiate(
        &mut self,
        head: &Head,
        block: &Block<'_, S>,
        rows: &Range<usize>,
        panel: &Panel<'_, S>,
        prefetcher: &mut Prefetcher<'_>,
    ) -> bool {
        let is_seen = self.score(head, block, rows, panel, prefetcher);
        if is_seen {
            self.weigh(block, rows, panel);
        }
        is_seen
    }

    /// The part of that which follows [`score`](Self::score).
    pub(super) fn weigh(&mut self, block: &Block<'_, S>, rows: &Range<usize>, panel: &Panel<'_, S>) {
        self.simd.enter(
            #[inline(always)]
            || self.compute_p_and_ds(&block.stats[rows.start - block.rows.start..][..rows.len()], panel.width),
        );
    }

    /// The part before, which gives S, as the [softmax](Scoring::softmax) takes it, and dP, which lacks dropout's gain.
    pub(super) fn score(
        &mut self,
        head: &Head,
        block: &Block<'_, S>,
        rows: &Range<usize>,
        panel: &Panel<'_, S>,
        prefetcher: &mut Prefetcher<'_>,
    ) -> bool {
        let Self { simd, problem, scoring, .. } = *self;
        let (width, place) = (panel.width, [rows, &panel.keys]);
        let Inside::Shown(program) = self.scorer.inside(head, 1, place) else { return false };
        let has_offsets = program.is_some() || !head.sees_all(rows, &panel.keys);
        if has_offsets {
            let offsets = &mut self.offsets[..rows.len() * width];
            self.scorer.write_offsets(program, head, place, offsets, width);
            if unhidden(simd, offsets, width, &panel.keys).is_empty() {
                return false;
            }
        }
        let first = rows.start - block.rows.start;
        // S = Q·Kᵀ and dP = dO·Vᵀ
        if self.params.is_streamed(head) {
            self.stream_scores(head, block, rows, panel);
        } else if let Some(unit) = self.params.unit {
            self.score_in_pairs(unit, block, rows, panel, prefetcher);
        } else {
            let products = [
                (&block.q, &panel.k[..problem.head_dim() * width], &mut *self.p),
                (&block.dout, &panel.v[..problem.v_head_dim() * width], &mut *self.ds),
            ];
            for (left, right, to) in products {
                let to = Destination { vectors: to, lines: rows.len(), pitch: width, adds: false };
                multiply::<S, false>(
                    simd,
                    &left.vectors[first * left.pitch..],
                    left.pitch,
                    right,
                    width,
                    to,
                    prefetcher,
                );
            }
        }
        if let Some(dropper) = &scoring.dropper {
            dropper.drop_in_rows(simd, head, place, self.ds, width);
        }
        let count = rows.len() * width;
        if self.keeps_products {
            self.kept[..count].copy_from_slice(&self.p[..count]);
        }
        if let Some(transform) = scoring.transform() {
            let program = transform.with_slope.as_ref().filter(|_| !self.keeps_products).unwrap_or(&transform.alone);
            self.scorer.interpreter.run(program, &head.site(place), &mut [self.p, self.kept], width, None);
        }
        if has_offsets {
            simd.enter(
                #[inline(always)]
                || self.add_offsets(count),
            );
        }
        true
    }

    /// To the first `count` vectors.
    #[inline(always)]
    fn add_offsets(&mut self, count: usize) {
        let (simd, factor) = (self.simd, self.simd.splat(self.scoring.factor_before_offset()));
        for (score, &offset) in self.p[..count].iter_mut().zip(&*self.offsets) {
            *score = offset_by(simd, simd.mul(*score, factor), offset);
        }
    }

    /// `P = exp(S − LSE)` and `dS = P ∘ (dP − delta)`, both in place.
    #[inline(always)]
    fn compute_p_and_ds(&mut self, stats: &[RowStats], width: usize) {
        let (simd, count, softmax) = (self.simd, stats.len() * width, Softmax::new(1.0));
        let (p, ds) = (&mut self.p[..count], &mut self.ds[..count]);
        let factor = simd.splat(if self.scoring.is_plain() { self.scoring.product_factor } else { 1.0 });
        let (gain, largest) = (simd.splat(self.scoring.gain), simd.splat(LARGEST_EXPONENT));
        let rows = p.chunks_exact_mut(width).zip(ds.chunks_exact_mut(width));
        for ((scores, dp), row) in rows.zip(stats) {
            let (base, offset, minus_delta) = (simd.splat(row.base), simd.splat(row.offset), simd.splat(-row.delta));
            for (score, dp) in scores.iter_mut().zip(dp) {
                *score = simd.min(largest, simd.mul_add(simd.sub(*score, base), factor, offset));
                *dp = simd.mul_add(*dp, gain, minus_delta);
            }
        }
        let ((quads, rest), (dquads, drest)) = (p.as_chunks_mut::<4>(), ds.as_chunks_mut::<4>());
        for (quad, dquad) in quads.iter_mut().zip(dquads) {
            *quad = softmax.probabilities(simd, *quad, simd.zero());
            for index in 0..4 {
                dquad[index] = simd.mul(dquad[index], quad[index]);
            }
        }
        for (p, ds) in rest.iter_mut().zip(drest) {
            *p = softmax.probability(simd, *p, simd.zero());
            *ds = simd.mul(*ds, *p);
        }
        for (index, row) in stats.iter().enumerate().filter(|(_, row)| row.normaliser != 1.0) {
            let (normaliser, least) =
                (simd.splat(row.normaliser), simd.splat(P_SCALE * f32::MIN_POSITIVE / row.normaliser));
            for (p, ds) in p[index * width..][..width].iter_mut().zip(&mut ds[index * width..]) {
                // Subnormal weights would take the products a hundred times as long.
                let factor = simd.if_less(*p, least, simd.zero(), normaliser);
                (*p, *ds) = (simd.mul(*p, factor), simd.mul(*ds, factor));
            }
        }
    }

    /// Takes what [`differentiate`](Self::differentiate) has found back through dropout and the transform.
    pub(super) fn apply_slopes(&mut self, head: &Head, rows: &Range<usize>, panel: &Panel<'_, S>) {
        let (simd, count) = (self.simd, rows.len() * panel.width);
        if let Some(dropper) = &self.scoring.dropper {
            dropper.drop_in_rows(simd, head, [rows, &panel.keys], self.p, panel.width);
        }
        if self.scoring.transform().is_some_and(|transform| transform.with_slope.is_some()) {
            simd.enter(
                #[inline(always)]
                || {
                    for (ds, &slope) in self.ds[..count].iter_mut().zip(&*self.kept) {
                        // A hidden score's slope may be anything.
                        *ds = simd.product_or(*ds, slope, simd.zero());
                    }
                },
            );
        }
    }

    /// Then adds it to the panel's dk and dv, and the block's dq.
    pub(super) fn accumulate(
        &mut self,
        block: &mut Block<'_, S>,
        rows: &Range<usize>,
        panel: &mut Panel<'_, S>,
        prefetcher: &mut Prefetcher<'_>,
    ) {
        if let Some(unit) = self.params.unit {
            return self.accumulate_in_pairs(unit, block, rows, panel, prefetcher);
        }
        let (simd, width, first) = (self.simd, panel.width, rows.start - block.rows.start);
        let count = rows.len() * width;
        // dV += Pᵀ·dO and dK += dSᵀ·Q
        let products = [
            (&block.dout, &self.p[..count], &mut *panel.dv, self.problem.v_head_dim()),
            (&block.q, &self.ds[..count], &mut *panel.dk, self.problem.head_dim()),
        ];
        for (left, right, to, lines) in products {
            let to = Destination { vectors: to, lines, pitch: width, adds: true };
            multiply::<S, true>(simd, &left.vectors[first * left.pitch..], left.pitch, right, width, to, prefetcher);
        }
        // dQ += dS·K
        for group in groups::<S>(self.problem.head_dim()) {
            let k = &panel.k_rows[group.start * panel.keys.len()..group.end * panel.keys.len()];
            let Matrix { vectors, pitch } = &mut block.dq;
            let to = Destination {
                vectors: &mut vectors[first * *pitch + group.start..],
                lines: rows.len(),
                pitch: *pitch,
                adds: true,
            };
            multiply::<S, false>(simd, self.ds, width, k, group.len(), to, prefetcher);
        }
    }
}

/// Where a product goes: `lines` lines that lie `pitch` vectors apart.
struct Destination<'a, V> {
    vectors: &'a mut [V],
    lines: usize,
    pitch: usize,
    /// Whether it is added to what they hold.
    adds: bool,
}

/// Multiplies `left`, whose rows lie `pitch` vectors apart, or else its transpose, with the `[step][width]` of `right`.
fn multiply<S: Simd, const TRANSPOSED: bool>(
    simd: S,
    left: &[S::Vector],
    pitch: usize,
    right: &[S::Vector],
    width: usize,
    to: Destination<'_, S::Vector>,
    prefetcher: &mut Prefetcher<'_>,
) {
    with_width!(S, width, N => simd.enter(
        #[inline(always)]
        || multiply_at_width::<S, TRANSPOSED, N>(simd, lanes(left), pitch * S::LANES, right.as_chunks().0, to, prefetcher),
    ));
}

#[inline(always)]
fn multiply_at_width<S: Simd, const TRANSPOSED: bool, const N: usize>(
    simd: S,
    left: &[f32],
    pitch: usize,
    right: &[[S::Vector; N]],
    to: Destination<'_, S::Vector>,
    prefetcher: &mut Prefetcher<'_>,
) {
    let (per_line, per_step) = if TRANSPOSED { (1, pitch) } else { (pitch, 1) };
    for first in (0..to.lines).step_by(strip::<S>(N)) {
        let products =
            product(simd, Scalars { data: &left[first * per_line..], per_line, per_step }, right, prefetcher);
        for line in 0..strip::<S>(N) {
            if first + line < to.lines {
                let sums = &mut to.vectors[(first + line) * to.pitch..][..N];
                for index in 0..N {
                    sums[index] =
                        if to.adds { simd.add(sums[index], products[line][index]) } else { products[line][index] };
                }
            }
        }
    }
}
