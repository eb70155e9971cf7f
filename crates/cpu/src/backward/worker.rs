//! One thread's buffers, and its way through a chunk.

use std::ops::Range;

use heedful_core::Result;

use super::BackwardParams;
use super::accumulator::Accumulator;
use super::job::{Job, work_per_pair};
use super::paired::PairedBlock;
use super::preprocess::RowStats;
use super::streamed::STREAMED_KEYS;
use super::tile::{Block, Matrix, Panel, Tile};
use crate::meter::Tally;
use crate::plan::{Kernel, intersect};
use crate::prefetch::{PREFETCH_QUEUE_BYTES, PrefetchQueue};
use crate::product::{MAX_STRIP, strip};
use crate::scoring::Scorer;
use crate::scratch::{self, Buffer, CACHE_LINE, try_with_capacity};
use crate::simd::{MAX_LANES, Simd};
use crate::streamed::QUAD;

pub(super) struct Worker<'a, S: Simd> {
    pub params: &'a BackwardParams<'a, S>,
    pub panels: &'a mut [S::Vector],
    pub block: Block<'a, S>,
    pub tile: Tile<'a, S>,
    /// A panel's keys on their way in or out.
    pub staging: &'a mut [S::Vector],
    prefetches: &'a mut [usize],
}

/// Lends `body` a worker.
pub(super) fn with<S: Simd>(
    params: &BackwardParams<'_, S>,
    body: impl FnOnce(&mut Worker<'_, S>) -> Result<()>,
) -> Result<()> {
    let (problem, plan) = (params.problem(), params.plan);
    let [k_vectors, v_vectors] = params.gradient_vectors();
    // Not a power of two, which would put all of a channel's elements in a few cache sets.
    let [q_pitch, dout_pitch] = [k_vectors, v_vectors].map(|vectors| vectors + CACHE_LINE / size_of::<S::Vector>());
    let (rows, streamed_rows) = (plan.block_rows + MAX_STRIP, Kernel::most_streamed_rows(S::LANES));
    let tile = ((plan.block_rows + 2 * MAX_LANES) * S::PANEL_VECTORS).max(streamed_rows * STREAMED_KEYS / S::LANES);
    let vectors = |count| count * size_of::<S::Vector>();
    let sizes = [
        vectors(plan.chunk_panels * plan.panel_keys / S::LANES * Panel::<S>::room(problem)),
        vectors(rows * q_pitch),
        vectors(streamed_rows * q_pitch),
        vectors(rows * dout_pitch),
        vectors(rows.max(2 * streamed_rows) * k_vectors),
        vectors(tile),
        vectors(tile),
        vectors(tile),
        vectors(tile),
        vectors(QUAD * k_vectors.max(v_vectors)),
        vectors(plan.panel_keys * k_vectors.max(v_vectors)),
        params.unit.map_or(0, |_| scratch::total(PairedBlock::<S>::sizes(params))),
        rows * size_of::<RowStats>(),
        PREFETCH_QUEUE_BYTES,
    ];
    Scorer::with_buffers(params.simd, &params.scoring, sizes, |scorer, [tiles @ .., paired, stats, prefetches]| {
        let [panels, q, scaled_q, dout, dq, p, ds, offsets, kept, quad, staging] = tiles.map(Buffer::typed);
        let [q, dout, dq] =
            [(q, q_pitch), (dout, dout_pitch), (dq, k_vectors)].map(|(vectors, pitch)| Matrix { vectors, pitch });
        let block =
            Block { rows: 0..0, q, dout, dq, stats: stats.typed(), scaled_q, paired: PairedBlock::new(params, paired) };
        let (simd, scoring) = (params.simd, &params.scoring);
        let tile =
            Tile { simd, params, problem, scoring, scorer, p, ds, offsets, kept, keeps_products: false, staging: quad };
        body(&mut Worker { params, panels, block, tile, staging, prefetches: prefetches.typed() })
    })
}

impl<S: Simd> Worker<'_, S> {
    /// Writes a chunk's dk and dv, and adds its share to dq.
    ///
    /// Blocks are taken last first. Under any band a later chunk then reaches a block no sooner than an earlier one
    /// that started with it, so threads that share a job hardly wait.
    pub(super) fn run(
        &mut self,
        job: &Job,
        chunk: usize,
        accumulator: &Accumulator<S::Vector>,
        tally: &mut Tally<'_, '_>,
    ) -> Result<()> {
        let (params, keys, blocks) = (self.params, job.chunks.get(chunk), job.blocks_seeing(chunk));
        // No later chunk reaches the blocks below this one, so it writes their dq, even where it has no share.
        let is_last = chunk + 1 == job.chunks.count();
        let passed = if is_last { blocks.end } else { job.blocks_seeing(chunk + 1).start };
        // One past the next block to visit, among those below `end`, or 0.
        let due = |shown: Option<usize>, end: usize| {
            shown.map_or(0, |block| block + 1).max(if end.min(passed) > blocks.start { end.min(passed) } else { 0 })
        };
        let mut shown = self.last_shown(job, &keys, blocks.clone());
        let mut end = due(shown, blocks.end);
        if !is_last && end < blocks.end {
            accumulator.advance(chunk, end, None);
        }
        let is_streamed = params.is_streamed(&job.head);
        // SAFETY: each chunk goes to one thread.
        let write_keys = |keys: Range<usize>, rows: &[S::Vector]| unsafe {
            params.write_keys(&job.head, job.head.slots_of(&keys), rows)
        };
        if is_streamed && shown.is_none() {
            write_keys(keys.clone(), &[]);
        }
        self.load_chunk(job, &keys);
        while let Some(block) = end.checked_sub(1) {
            let (rows, has_share) = (job.blocks.get(block), shown == Some(block));
            let vectors = rows.len() * self.block.dq.pitch;
            if has_share {
                shown = self.last_shown(job, &keys, blocks.start..block);
                params.load_block(&job.head, rows.clone(), &mut self.block);
                if is_streamed {
                    self.stream_block(job, &keys, write_keys);
                } else {
                    self.run_block(job, &keys, shown.map_or(0..0, |next| job.blocks.get(next)));
                }
            } else {
                bytemuck::fill_zeroes(&mut self.block.dq.vectors[..vectors]);
            }

            let is_first = chunk == job.chunks_seen_by(block).start;
            let earlier = if is_first { Some(Vec::new()) } else { accumulator.take(block, chunk) };
            let Some(mut earlier) = earlier else { return Ok(()) };
            let own = &self.block.dq.vectors[..vectors];
            add(params.simd, &mut earlier, own);
            let total = Some(earlier).filter(|sums| !sums.is_empty());
            let left = if block < passed {
                // SAFETY: only a block's last chunk writes it.
                unsafe { params.write_dq(&job.head, rows.clone(), total.as_deref().unwrap_or(own)) };
                None
            } else {
                Some((block, total.map_or_else(|| copy(own), Ok)?))
            };
            end = due(shown, block);
            if !is_last {
                accumulator.advance(chunk, end, left);
            }
            tally.add(if has_share { job.pairs(&rows, &keys) } else { 0 })?;
        }
        for panel in Panel::all(params, &job.head, keys, self.panels).filter(|_| !is_streamed) {
            // SAFETY: each chunk goes to one thread.
            unsafe { params.write_panel(&job.head, &panel, self.staging) };
        }
        Ok(())
    }

    /// The last of some blocks to which any of `keys` may be shown.
    pub(super) fn last_shown(&mut self, job: &Job, keys: &Range<usize>, blocks: Range<usize>) -> Option<usize> {
        let rows = |back: Range<usize>| job.blocks.span(blocks.end - back.end..blocks.end - back.start);
        let empty = self.tile.scorer.count_empty(blocks.len(), |back| job.head.region(1, [&rows(back), keys]));
        (empty < blocks.len()).then(|| blocks.end - 1 - empty)
    }

    pub(super) fn load_chunk(&mut self, job: &Job, keys: &Range<usize>) {
        if self.params.is_streamed(&job.head) {
            return;
        }
        for mut panel in Panel::all(self.params, &job.head, keys.clone(), self.panels) {
            self.params.load_panel(&job.head, &mut panel, self.staging);
        }
    }

    /// Runs the loaded block against the loaded `keys`, and meanwhile fetches the `next` rows.
    pub(super) fn run_block(&mut self, job: &Job, keys: &Range<usize>, next: Range<usize>) {
        let (params, head, mut prefetch_queue) = (self.params, &job.head, PrefetchQueue::new(self.prefetches));
        for source in [params.q, params.dout] {
            prefetch_queue.add(head.locate(next.clone()).map(|at| source.addresses(at)));
        }
        // About the number of products, each of which takes its share of the prefetches.
        let lines = 2 * self.block.rows.len() + work_per_pair(params.problem()) / 2;
        let per_panel = if params.unit.is_some() { 4 } else { lines / strip::<S>(S::PANEL_VECTORS) };
        let prefetcher = &mut prefetch_queue.spread_over(keys.len() * per_panel / params.plan.panel_keys);
        for mut panel in Panel::all(params, head, keys.clone(), self.panels) {
            let rows = intersect(&job.rows_seeing(&panel.keys), &self.block.rows);
            if !rows.is_empty() && self.tile.differentiate(head, &self.block, &rows, &panel, prefetcher) {
                self.tile.apply_slopes(head, &rows, &panel);
                self.tile.accumulate(&mut self.block, &rows, &mut panel, prefetcher);
            }
        }
        if params.unit.is_some() {
            self.block.unpair_dq(params);
        }
    }
}

pub(super) fn add<S: Simd>(simd: S, sums: &mut [S::Vector], more: &[S::Vector]) {
    simd.enter(
        #[inline(always)]
        || {
            for (sum, &more) in sums.iter_mut().zip(more) {
                *sum = simd.add(*sum, more);
            }
        },
    );
}

fn copy<V: Copy>(dq: &[V]) -> Result<Vec<V>> {
    let mut copy = try_with_capacity("the sums for dq", dq.len())?;
    copy.extend_from_slice(dq);
    Ok(copy)
}
