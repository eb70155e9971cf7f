//! One thread's buffers, and its way through a chunk.

use std::ops::Range;

use heedful_core::Result;

use super::BackwardParams;
use super::accumulator::Accumulator;
use super::coarse::refine_in_passing;
use super::job::{Job, rows_seeing, work_per_pair};
use super::operands::{Block, Matrix, Operands, Panel};
use super::paired::{self, PairedBlock};
use super::preprocess::RowStats;
use super::streamed;
use super::tile::{TensorSums, Tile};
use super::tiled;
use crate::head::Head;
use crate::meter::Tally;
use crate::plan::intersect;
use crate::prefetch::{PREFETCH_QUEUE_BYTES, PrefetchQueue};
use crate::product::{MAX_STRIP, strip};
use crate::scoring::Scorer;
use crate::scratch::{self, Buffer, CACHE_LINE, try_with_capacity};
use crate::simd::{MAX_LANES, Simd};

pub(super) struct Worker<'a, S: Simd> {
    pub params: &'a BackwardParams<'a, S>,
    pub panels: &'a mut [S::Vector],
    pub block: Block<'a, S>,
    pub tile: Tile<'a, S>,
    /// A panel's keys on their way in or out, or a quad of streamed ones.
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
    let (rows, streamed_rows) = (plan.block_rows + MAX_STRIP, plan.streamed_rows);
    let tile = ((plan.block_rows + 2 * MAX_LANES) * S::PANEL_VECTORS).max(plan.streamed_tile);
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
        vectors(plan.panel_keys * k_vectors.max(v_vectors)),
        params.unit.map_or(0, |_| scratch::total(PairedBlock::<S>::sizes(params))),
        rows * size_of::<RowStats>(),
        PREFETCH_QUEUE_BYTES,
    ];
    Scorer::with_buffers(params.simd, &params.scoring, sizes, |scorer, [tiles @ .., paired, stats, prefetches]| {
        let [panels, q, scaled_q, dout, dq, p, ds, offsets, kept, staging] = tiles.map(Buffer::typed);
        let [q, dout, dq] =
            [(q, q_pitch), (dout, dout_pitch), (dq, k_vectors)].map(|(vectors, pitch)| Matrix { vectors, pitch });
        let block =
            Block { rows: 0..0, q, dout, dq, stats: stats.typed(), scaled_q, paired: PairedBlock::new(params, paired) };
        let (simd, scoring) = (params.simd, &params.scoring);
        let tile = Tile { simd, scoring, scorer, p, ds, offsets, kept, keeps_products: false };
        body(&mut Worker { params, panels, block, tile, staging, prefetches: prefetches.typed() })
    })
}

impl<'a, S: Simd> Worker<'a, S> {
    /// Writes a chunk's dk and dv, and adds its share to dq and to the gradient of any `tensor`.
    pub(super) fn run(
        &mut self,
        turn @ (job, _): (&Job, usize),
        accumulator: &Accumulator<S::Vector>,
        tensor: Option<TensorSums<'_>>,
        tally: &mut Tally<'_, '_>,
    ) -> Result<()> {
        if self.params.is_streamed(&job.head) {
            self.run_streamed(turn, accumulator, tensor, tally)
        } else {
            self.run_blocks(turn, accumulator, tensor, tally)
        }
    }

    /// It has one block, which sees every chunk.
    fn run_streamed(
        &mut self,
        (job, chunk): (&Job, usize),
        accumulator: &Accumulator<S::Vector>,
        tensor: Option<TensorSums<'_>>,
        tally: &mut Tally<'_, '_>,
    ) -> Result<()> {
        let (params, keys, rows) = (self.params, job.chunks.get(chunk), &job.blocks.whole);
        let (refines, is_last) = (params.refines_in_passing(job), keys.end == job.chunks.whole.end);
        params.load_block(&job.head, rows.clone(), &mut self.block);
        // SAFETY: each chunk goes to one thread.
        self.stream_block(&job.head, &keys, refines, tensor, |operands, weights| unsafe {
            streamed::write_keys(operands, weights);
        });
        let earlier = if chunk == 0 { Some(Vec::new()) } else { accumulator.take(0, chunk) };
        let Some(earlier) = earlier else { return Ok(()) };
        if let Some(sums) = self.add_dq(&job.head, rows, earlier, is_last)? {
            accumulator.advance(chunk, 0, Some((0, sums)));
        }
        tally.add(job.pairs(rows, &keys))
    }

    /// Blocks are taken last first. Under any band a later chunk then reaches a block no sooner than an earlier one
    /// that started with it, so threads that share a job hardly wait.
    fn run_blocks(
        &mut self,
        (job, chunk): (&Job, usize),
        accumulator: &Accumulator<S::Vector>,
        tensor: Option<TensorSums<'_>>,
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
        self.load_chunk(job, &keys);
        while let Some(block) = end.checked_sub(1) {
            let (rows, has_share) = (job.blocks.get(block), shown == Some(block));
            if has_share {
                shown = self.last_shown(job, &keys, blocks.start..block);
                params.load_block(&job.head, rows.clone(), &mut self.block);
                self.run_block(&job.head, &keys, shown.map_or(0..0, |next| job.blocks.get(next)), tensor);
            } else {
                bytemuck::fill_zeroes(&mut self.block.dq.vectors[..rows.len() * self.block.dq.pitch]);
            }

            let is_first = chunk == job.chunks_seen_by(block).start;
            let earlier = if is_first { Some(Vec::new()) } else { accumulator.take(block, chunk) };
            let Some(earlier) = earlier else { return Ok(()) };
            let left = self.add_dq(&job.head, &rows, earlier, block < passed)?;
            end = due(shown, block);
            if !is_last {
                accumulator.advance(chunk, end, left.map(|sums| (block, sums)));
            }
            tally.add(if has_share { job.pairs(&rows, &keys) } else { 0 })?;
        }
        for panel in Panel::all(params, &job.head, keys, self.panels) {
            // SAFETY: each chunk goes to one thread.
            unsafe { params.write_panel(&job.head, &panel) };
        }
        Ok(())
    }

    /// Adds the block's dq to that of any `earlier` chunks. The block's last chunk writes it, and others return it.
    fn add_dq(
        &self,
        head: &Head,
        rows: &Range<usize>,
        mut earlier: Vec<S::Vector>,
        is_last: bool,
    ) -> Result<Option<Vec<S::Vector>>> {
        let own = &self.block.dq.vectors[..rows.len() * self.block.dq.pitch];
        add(self.params.simd, &mut earlier, own);
        let total = Some(earlier).filter(|sums| !sums.is_empty());
        if !is_last {
            return total.map_or_else(|| copy(own), Ok).map(Some);
        }
        // SAFETY: a block has one last chunk.
        unsafe { self.params.write_dq(head, rows.clone(), total.as_deref().unwrap_or(own)) };
        Ok(None)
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
    pub(super) fn run_block(
        &mut self,
        head: &Head,
        keys: &Range<usize>,
        next: Range<usize>,
        tensor: Option<TensorSums<'_>>,
    ) {
        let params = self.params;
        self.for_tiles(head, keys, next, |tile, operands| {
            if operands.rows.is_empty() {
                return;
            }
            tile.weigh(operands, tensor);
            tile.apply_slopes(operands);
            match params.unit {
                Some(unit) => paired::accumulate(unit, operands, [tile.p, tile.ds]),
                None => tiled::accumulate(operands, [tile.p, tile.ds]),
            }
        });
        if params.unit.is_some() {
            self.block.unpair_dq(params);
        }
    }

    /// Likewise for few rows, whose [coarse](super::coarse) ones it `refines`. `take` gets each tile's P and dS.
    pub(super) fn stream_block(
        &mut self,
        head: &Head,
        keys: &Range<usize>,
        refines: bool,
        tensor: Option<TensorSums<'_>>,
        mut take: impl FnMut(&Operands<'_, '_, '_, S>, [&[S::Vector]; 2]),
    ) {
        self.for_tiles(head, keys, 0..0, |tile, operands| {
            if !operands.rows.is_empty() {
                if refines {
                    refine_in_passing(tile, operands);
                }
                tile.weigh(operands, tensor);
                tile.apply_slopes(operands);
                streamed::accumulate_dq(operands, tile.ds);
            }
            take(operands, [tile.p, tile.ds]);
        });
    }

    /// Shows `each` the S and dP of the loaded block with each panel of the loaded `keys`. A hidden tile has no rows.
    pub(super) fn for_tiles(
        &mut self,
        head: &Head,
        keys: &Range<usize>,
        next: Range<usize>,
        mut each: impl FnMut(&mut Tile<'a, S>, &mut Operands<'_, 'a, '_, S>),
    ) {
        let (Self { params, panels, block, tile, staging, prefetches }, mut products) = (self, 1);
        let mut prefetch_queue = PrefetchQueue::new(prefetches);
        if !next.is_empty() {
            for source in [params.q, params.dout] {
                prefetch_queue.add(head.locate(next.clone()).map(|at| source.addresses(at)));
            }
            // About the number of products, each of which takes its share of the prefetches.
            let lines = 2 * block.rows.len() + work_per_pair(params.problem()) / 2;
            let per_panel = if params.unit.is_some() { 4 } else { lines / strip::<S>(S::PANEL_VECTORS) };
            products = keys.len() * per_panel / params.plan.panel_keys;
        }
        let prefetcher = &mut prefetch_queue.spread_over(products);
        for panel in Panel::all(params, head, keys.clone(), panels) {
            let rows = intersect(&rows_seeing(head, &panel.keys), &block.rows);
            let has_offsets = if rows.is_empty() { None } else { tile.prepare(head, [&rows, &panel.keys]) };
            let operands = &mut Operands { params, head, block, rows, panel, staging, prefetcher };
            if let Some(has_offsets) = has_offsets {
                match params.unit {
                    _ if params.is_streamed(head) => streamed::score(operands, [tile.p, tile.ds]),
                    Some(unit) => paired::score(unit, operands, [tile.p, tile.ds]),
                    None => tiled::score(operands, [tile.p, tile.ds]),
                }
                tile.finish_scores(head, operands.place(), has_offsets);
            } else {
                operands.rows.end = operands.rows.start;
            }
            each(tile, operands);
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
