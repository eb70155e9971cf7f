//! What lies between a tile's products, whichever kernel makes those: from S and dP to P and dS.
//!
//! Keys lie along the lanes. Every gradient is [`P_SCALE`] times too large, and lacks the scale or dropout's gain,
//! until it is written.

use std::ops::Range;

use super::operands::Operands;
use super::preprocess::RowStats;
use crate::head::Head;
use crate::interpreter::{Program, Sums};
use crate::scoring::{Inside, Scorer, Scoring, offset_by, unhidden};
use crate::simd::Simd;
use crate::softmax::{P_SCALE, Softmax};

/// A larger exponent would wrap round, where this one gives infinity. Only a false LSE leads there.
const LARGEST_EXPONENT: f32 = 88.0;

/// The program for the gradient of a tensor, and what it adds to.
pub(super) type TensorSums<'a> = (&'a Program, &'a Sums<'a>);

/// Each buffer is `[row][width]`.
pub(super) struct Tile<'a, S: Simd> {
    pub simd: S,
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
}

impl<S: Simd> Tile<'_, S> {
    /// Writes the offsets of some rows and keys, and says whether there are any, unless every key is hidden.
    pub(super) fn prepare(&mut self, head: &Head, place @ [rows, keys]: [&Range<usize>; 2]) -> Option<bool> {
        let Inside::Shown(program) = self.scorer.inside(head, 1, place) else { return None };
        if program.is_none() && head.sees_all(rows, keys) {
            return Some(false);
        }
        let width = keys.len().div_ceil(S::LANES);
        let offsets = &mut self.offsets[..rows.len() * width];
        self.scorer.write_offsets(program, head, place, offsets, width);
        (!unhidden(self.simd, offsets, width, keys).is_empty()).then_some(true)
    }

    /// From the products, S as the [softmax](Scoring::softmax) takes it, and dP, which lacks dropout's gain.
    pub(super) fn finish_scores(&mut self, head: &Head, place @ [rows, keys]: [&Range<usize>; 2], has_offsets: bool) {
        let (simd, scoring, width) = (self.simd, self.scoring, keys.len().div_ceil(S::LANES));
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
    }

    /// From those, P and dS, which it adds to the gradient of any `tensor`.
    pub(super) fn weigh(&mut self, operands: &Operands<'_, '_, '_, S>, tensor: Option<TensorSums<'_>>) {
        let (stats, width) = (&operands.block.stats[operands.first()..][..operands.rows.len()], operands.panel.width);
        self.simd.enter(
            #[inline(always)]
            || self.compute_p_and_ds(stats, width),
        );
        if let Some((program, sums)) = tensor {
            let site = operands.head.site(operands.place());
            self.scorer.interpreter.run(program, &site, &mut [self.kept, self.ds], width, Some(sums));
        }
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

    /// Takes P and dS back through dropout and the transform.
    pub(super) fn apply_slopes(&mut self, operands: &Operands<'_, '_, '_, S>) {
        let (simd, width, count) = (self.simd, operands.panel.width, operands.rows.len() * operands.panel.width);
        if let Some(dropper) = &self.scoring.dropper {
            dropper.drop_in_rows(simd, operands.head, operands.place(), self.p, width);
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
}
