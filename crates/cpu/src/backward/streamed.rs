//! The products for a few rows, where transposing the keys would take longer than multiplying them.
//!
//! Keys and values are read in place by the forward pass's [streamed kernel](crate::streamed), so both passes have the
//! same scores. All rows are one block, so a key's gradients are whole as soon as they are computed.

use std::ops::Range;

use super::coarse::refine_in_passing;
use super::job::Job;
use super::tile::{Block, Panel, Tile};
use super::worker::{Worker, add};
use crate::head::Head;
use crate::plan::intersect;
use crate::prefetch::PrefetchQueue;
use crate::rows::Cache;
use crate::simd::{MAX_LANES, Simd, keep_lanes, lanes, lanes_mut};
use crate::streamed::{MultiplyPv, MultiplyQk, Sweep};

/// The keys of a panel, which stay in L2 from the first product to the last. No other size has been timed.
pub(super) const STREAMED_KEYS: usize = 256;

impl<S: Simd> Worker<'_, S> {
    /// Runs the loaded block against `keys`. Hands `take` a few keys at a time, with a row of dk and dv for each.
    pub(super) fn stream_block(
        &mut self,
        job: &Job,
        keys: &Range<usize>,
        mut take: impl FnMut(Range<usize>, &[S::Vector]),
    ) {
        let (Self { params, block, tile, staging, .. }, head) = (self, &job.head);
        let prefetcher = &mut PrefetchQueue::new(&mut []).spread_over(1);
        for panel in Panel::all(params, head, keys.clone(), &mut []) {
            let mut rows = intersect(&job.rows_seeing(&panel.keys), &block.rows);
            if !rows.is_empty() && tile.score(head, block, &rows, &panel, prefetcher) {
                if params.refines_in_passing(job) {
                    refine_in_passing(tile, head, block, [&rows, &panel.keys]);
                }
                tile.weigh(block, &rows, &panel);
                tile.apply_slopes(head, &rows, &panel);
                tile.stream_dq(head, block, &rows, &panel);
            } else {
                rows.end = rows.start;
            }
            for first in panel.keys.clone().step_by(S::LANES) {
                let keys = first..panel.keys.end.min(first + S::LANES);
                params.simd.enter(
                    #[inline(always)]
                    || tile.key_gradients(block, &rows, &panel, &keys, staging),
                );
                take(keys, staging);
            }
        }
    }
}

impl<S: Simd> Tile<'_, S> {
    /// `S = Q·Kᵀ` and `dP = dO·Vᵀ`.
    pub(super) fn stream_scores(
        &mut self,
        head: &Head,
        block: &Block<'_, S>,
        rows: &Range<usize>,
        panel: &Panel<'_, S>,
    ) {
        let (params, first, width) = (self.params, rows.start - block.rows.start, panel.width);
        let sweep = Sweep { attention: params.attention, head, heads: 1, rows: rows.len(), keys: &panel.keys };
        let products = [
            (&*block.scaled_q, block.q.pitch, params.k, &mut *self.p),
            (&*block.dout.vectors, block.dout.pitch, params.v, &mut *self.ds),
        ];
        for (left, pitch, right, to) in products {
            // The lanes past the last key take part in what follows.
            to.chunks_exact_mut(width).take(rows.len()).for_each(|row| row[width - 1] = self.simd.zero());
            let product = MultiplyQk { q: (&left[first * pitch..], pitch), scores: (lanes_mut(to), width * S::LANES) };
            sweep.run(self.simd, Cache::Rows(right), self.staging, product);
        }
    }

    /// `dQ += dS·K`, of which a panel's share is summed apart so that rounding errors do not pile up.
    fn stream_dq(&mut self, head: &Head, block: &mut Block<'_, S>, rows: &Range<usize>, panel: &Panel<'_, S>) {
        let (params, pitch, line) = (self.params, block.dq.pitch, panel.width * S::LANES);
        // A weight past the last key may be infinite, and would meet a zero.
        self.simd.enter(
            #[inline(always)]
            || {
                for ds in self.ds.chunks_exact_mut(panel.width).take(rows.len()) {
                    keep_lanes(self.simd, ds, 0..panel.keys.len(), 0.0);
                }
            },
        );
        let (total, share) = block.dq.vectors.split_at_mut(block.rows.len() * pitch);
        let share = &mut share[..rows.len() * pitch];
        bytemuck::fill_zeroes(share);
        let sweep = Sweep { attention: params.attention, head, heads: 1, rows: rows.len(), keys: &panel.keys };
        sweep.run(
            self.simd,
            Cache::Rows(params.k),
            self.staging,
            MultiplyPv { o: (share, pitch), p: (lanes(self.ds), line) },
        );
        add(self.simd, &mut total[(rows.start - block.rows.start) * pitch..], share);
    }

    /// `dK = dSᵀ·Q` and `dV = Pᵀ·dO` for up to a vector of keys.
    #[inline(always)]
    fn key_gradients(
        &self,
        block: &Block<'_, S>,
        rows: &Range<usize>,
        panel: &Panel<'_, S>,
        keys: &Range<usize>,
        to: &mut [S::Vector],
    ) {
        let (simd, [k_vectors, v_vectors]) = (self.simd, self.params.gradient_vectors());
        let (pitch, column) = (k_vectors + v_vectors, (keys.start - panel.keys.start) / S::LANES);
        let sides = [(&*self.ds, &block.q, 0..k_vectors), (&*self.p, &block.dout, k_vectors..pitch)];
        for (weights, right, places) in sides {
            let right_rows = &right.vectors[(rows.start - block.rows.start) * right.pitch..];
            for (vector, place) in places.enumerate() {
                let mut sums = [simd.zero(); MAX_LANES];
                for row in 0..rows.len() {
                    let at = row * panel.width + column;
                    let (weights, channels) = (lanes(&weights[at..=at]), right_rows[row * right.pitch + vector]);
                    for key in 0..S::LANES {
                        sums[key] = simd.mul_add(simd.splat(weights[key]), channels, sums[key]);
                    }
                }
                let to = &mut to[place..][..=(S::LANES - 1) * pitch];
                for key in 0..S::LANES {
                    to[key * pitch] = sums[key];
                }
            }
        }
    }
}
