//! The kernel for many rows, as in prefill. A task packs each block of K and V, and runs its panels over it.

mod options;
mod paired;
mod panel;
mod sizes;
mod transfer;

use std::ops::Range;

use heedful_core::Result;

use self::panel::{Block, Panel, Step};
use self::sizes::ScratchSizes;
use crate::forward::ForwardParams;
use crate::meter::{PAIRS_PER_ROW, Tally};
use crate::pairs::DotUnit;
use crate::plan::{Task, intersect};
use crate::prefetch::{PrefetchQueue, Prefetcher};
use crate::product::strip;
use crate::queue::Queue;
use crate::rows::{AnySource, with_cache, with_typed};
use crate::scoring::Scorer;
use crate::scratch::Buffer;
use crate::simd::Simd;

/// The stages of a panel: it has seen no key, it holds a running result, or that has been written.
const FRESH: u8 = 0;
const RUNNING: u8 = 1;
const WRITTEN: u8 = 2;

/// Runs tasks until none is left.
pub(crate) fn run<S: Simd>(params: &ForwardParams<'_, S>, queue: &Queue<'_>, tally: &mut Tally<'_, '_>) -> Result<()> {
    let Some(first) = queue.take() else { return Ok(()) };
    let ScratchSizes { k_pitch, v_pitch, bytes } =
        ScratchSizes::new::<S>(params.attention.problem(), queue, params.unit.is_some(), params.scoring.has_options());
    Scorer::with_buffers(params.simd, params.scoring, bytes, |scorer, [tiles @ .., prefetches, stages]| {
        let [panels, k, v, scores, offsets, staging] = tiles.map(Buffer::typed);
        let (block, stages) = (Block { keys: 0..0, k, k_pitch, v, v_pitch }, stages.typed());
        let mut worker = Worker { params, queue, scorer, panels, stages, block, scores, offsets, staging };
        let (prefetches, mut next) = (prefetches.typed(), Some(first));
        while let Some(task) = next.or_else(|| queue.take()) {
            next = worker.run(&task, prefetches, tally)?;
        }
        Ok(())
    })
}

struct Worker<'a, S: Simd> {
    params: &'a ForwardParams<'a, S>,
    queue: &'a Queue<'a>,
    scorer: Scorer<'a, S>,
    panels: &'a mut [S::Vector],
    stages: &'a mut [u8],
    block: Block<'a, S>,
    scores: &'a mut [S::Vector],
    offsets: &'a mut [S::Vector],
    /// A vector of rows on their way into or out of a panel, or through a transform.
    staging: &'a mut [S::Vector],
}

impl<'a, S: Simd> Worker<'a, S> {
    /// Runs a task, and returns the next if it took one early.
    fn run(
        &mut self,
        task: &Task<'_>,
        prefetches: &mut [usize],
        tally: &mut Tally<'_, '_>,
    ) -> Result<Option<Task<'a>>> {
        let width = task.rows().len().div_ceil(S::LANES) / task.panels.len();
        let mut next = None;
        self.stages.fill(FRESH);
        let mut following = task.next_block(&mut self.scorer, task.keys.start);
        while let Some(keys) = following {
            following = task.next_block(&mut self.scorer, keys.end);
            let products = task.panels.len() * (keys.len() + self.params.v.width()) / strip::<S>(width);
            let mut prefetch_queue = PrefetchQueue::new(prefetches);
            if let Some(keys) = &following {
                self.prefetch_block(&mut prefetch_queue, task, keys.clone());
            } else {
                next = self.queue.take_early();
                self.prefetch_handover(&mut prefetch_queue, task, next.as_ref());
            }
            tally.add(self.attend(task, keys, &mut prefetch_queue.spread_over(products)))?;
        }
        self.write_remaining_panels(task);
        tally.add(task.rows().len() * PAIRS_PER_ROW / task.cut.splits)?;
        Ok(next)
    }

    /// Runs each panel over what it sees of a block of keys. Returns about how many pairs were in the band.
    ///
    /// A panel is loaded just before its first keys and written just after its last, while it is in L1. The block is
    /// packed when a panel first needs it, which under a mask may be never.
    fn attend(&mut self, task: &Task<'_>, block_keys: Range<usize>, prefetcher: &mut Prefetcher<'_>) -> usize {
        let (params @ &ForwardParams { simd, attention, .. }, head) = (self.params, &task.head);
        // With one block no panel outlives its turn, so all use the same memory.
        let spacing = if block_keys == task.keys { 0 } else { Panel::<S>::room(attention.problem()) };
        let unit = params.unit.map(DotUnit::claim);
        let product_scale = params.product_scale(head) as f32;
        let (mut pairs, mut is_packed) = (0, false);
        for (place, index) in task.panels.clone().enumerate() {
            let mut panel = Panel::new(attention.problem(), task, index, &mut self.panels[place * spacing..]);
            let all_keys = intersect(&head.keys_of(&panel.rows), &task.keys);
            let keys = intersect(&all_keys, &block_keys);
            if keys.is_empty() {
                continue;
            }
            let (stage, last) = (&mut self.stages[place], keys.end == all_keys.end);
            let (keys, offsets) = options::visible(&mut self.scorer, head, [&panel.rows, &keys], self.offsets);
            let first = *stage == FRESH;
            if keys.is_empty() && first {
                continue;
            }
            *stage = if last { WRITTEN } else { RUNNING };
            if !keys.is_empty() && !is_packed {
                simd.enter(
                    #[inline(always)]
                    || {
                        if params.unit.is_some() {
                            paired::pack(params, task, block_keys.clone(), &mut self.block, self.staging);
                        } else {
                            transfer::pack(params, task, block_keys.clone(), &mut self.block);
                        }
                    },
                );
                is_packed = true;
            }
            if first {
                simd.enter(
                    #[inline(always)]
                    || transfer::load_queries(params, task, &mut panel, self.staging),
                );
            }
            if !keys.is_empty() {
                let (head_dim, v_head_dim, block) = (params.k.width(), params.v.width(), &self.block);
                let (unit, scorer, scores, staging) =
                    (unit.as_ref(), &mut self.scorer, &mut *self.scores, &mut *self.staging);
                let mut step = Step {
                    simd,
                    unit,
                    product_scale,
                    fixed_block: attention.problem().options().deterministic.then_some(task.cut.key_block),
                    scorer,
                    head,
                    head_dim,
                    v_head_dim,
                    block,
                    scores,
                    staging,
                    prefetcher,
                };
                step.attend(&mut panel, keys, offsets, first);
            }
            if last {
                write_rows(params, task, &panel, self.staging);
            }
            let middle = panel.queries.start.midpoint(panel.queries.end);
            pairs += panel.rows.len() * intersect(&head.band().keys(middle), &block_keys).len();
        }
        pairs
    }

    /// Writes the panels that saw no key, or whose last block was skipped.
    fn write_remaining_panels(&mut self, task: &Task<'_>) {
        let problem = self.params.attention.problem();
        for (place, index) in task.panels.clone().enumerate().filter(|&(place, _)| self.stages[place] != WRITTEN) {
            let mut panel = Panel::new(problem, task, index, &mut self.panels[place * Panel::<S>::room(problem)..]);
            if self.stages[place] == FRESH {
                panel.clear();
            }
            write_rows(self.params, task, &panel, self.staging);
        }
    }

    fn prefetch_block(&self, prefetch_queue: &mut PrefetchQueue<'_>, task: &Task<'_>, keys: Range<usize>) {
        let ForwardParams { attention, k, v, .. } = *self.params;
        for cache in [k, v] {
            let places = task.head.places(attention, keys.clone());
            with_cache!(cache, cache => prefetch_queue.add(places.map(|at| cache.addresses(at))));
        }
    }

    /// What is needed from the last block of `task` to the first of `next`, in that order.
    fn prefetch_handover(&mut self, prefetch_queue: &mut PrefetchQueue<'_>, task: &Task<'_>, next: Option<&Task<'_>>) {
        let ForwardParams { q, ref output, .. } = *self.params;
        prefetch_queue.add(task.head.locate(task.rows()).map(|at| output.addresses(task, at)));
        if let Some(next) = next {
            if let Some(keys) = next.next_block(&mut self.scorer, next.keys.start) {
                self.prefetch_block(prefetch_queue, next, keys);
            }
            with_typed!(q, AnySource(q) => prefetch_queue.add(next.head.locate(next.rows()).map(|at| q.addresses(at))));
        }
    }
}

fn write_rows<S: Simd>(
    params: &ForwardParams<'_, S>,
    task: &Task<'_>,
    panel: &Panel<'_, S>,
    staging: &mut [S::Vector],
) {
    params.simd.enter(
        #[inline(always)]
        || transfer::write_rows(params, task, panel, staging),
    );
}
