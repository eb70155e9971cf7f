//! The kernel for many rows. A task packs each block of keys and values into f32, and runs all its panels over it.

mod panel;
mod prefetch;
mod product;
mod transfer;

use std::ops::Range;

use heedful_core::Result;

use self::panel::{Block, Panel, Step};
use self::prefetch::{ENTRY_BYTES, Prefetcher, Wishlist};
pub(crate) use self::product::MAX_STRIP;
use self::product::strip;
use crate::forward::Call;
use crate::meter::{PAIRS_PER_ROW, Tally};
use crate::plan::{Task, intersect};
use crate::scratch::{self, Buffer, CACHE_LINE};
use crate::simd::{Simd, Stored};

/// The most that is prefetched during one block. More would push the block itself out of Zen 3's L2.
const PREFETCH_BYTES: usize = 256 << 10;

/// Runs tasks until none is left.
pub(crate) fn run<S: Simd, T: Stored>(call: &Call<'_, S, T>, tally: &mut Tally<'_, '_>) -> Result<()> {
    let Call { plan, k, v, queue, .. } = *call;
    let [k_vectors, v_vectors] = [k, v].map(|source| source.width().div_ceil(S::LANES));
    // Not a power of two, which would put all of a value's vectors in one cache set.
    let v_pitch = plan.key_block + CACHE_LINE / size_of::<S::Vector>();
    let vectors = |count| count * size_of::<S::Vector>();
    let sizes = [
        vectors(plan.panels_per_task * Panel::<S>::room(&plan.problem)),
        vectors((plan.key_block + MAX_STRIP) * k_vectors),
        vectors(v_vectors * v_pitch),
        vectors((plan.key_block + MAX_STRIP) * S::PANEL_VECTORS),
        vectors(S::LANES * k_vectors.max(v_vectors)),
        PREFETCH_BYTES / ENTRY_BYTES * size_of::<usize>(),
    ];
    scratch::with_buffers(&scratch::TILES, sizes, |[tiles @ .., wishes]| {
        let [panels, k, v, scores, staged] = tiles.map(Buffer::typed);
        let block = Block { keys: 0..0, k, k_pitch: k_vectors, v, v_pitch };
        let mut worker = Worker { call, panels, block, scores, staged };
        let (wishes, mut next) = (wishes.typed(), None);
        while let Some(task) = next.or_else(|| queue.take()) {
            next = worker.run(&task, wishes, tally)?;
        }
        Ok(())
    })
}

struct Worker<'a, S: Simd, T> {
    call: &'a Call<'a, S, T>,
    panels: &'a mut [S::Vector],
    block: Block<'a, S>,
    scores: &'a mut [S::Vector],
    /// A vector of rows on their way into or out of a panel.
    staged: &'a mut [S::Vector],
}

impl<S: Simd, T: Stored> Worker<'_, S, T> {
    /// Runs a task, and returns the next if it took one early.
    fn run(&mut self, task: &Task, wishes: &mut [usize], tally: &mut Tally<'_, '_>) -> Result<Option<Task>> {
        let Call { simd, plan, queue, v, .. } = *self.call;
        let width = plan.rows_of(&task.panels).len().div_ceil(S::LANES) / task.panels.len();
        let mut next = None;
        let mut blocks = plan.blocks(&task.keys).peekable();
        while let Some(keys) = blocks.next() {
            let products = task.panels.len() * (keys.len() + v.width()) / strip::<S>(width);
            simd.enter(
                #[inline(always)]
                || self.pack(task, keys),
            );
            let mut wishlist = Wishlist::new(wishes);
            if let Some(keys) = blocks.peek() {
                self.wish_for_block(&mut wishlist, task, keys.clone());
            } else {
                next = queue.take_early();
                self.wish_for_handover(&mut wishlist, task, next.as_ref());
            }
            tally.add(self.attend(task, &mut wishlist.spread_over(products)))?;
        }
        self.write_empty_panels(task);
        tally.add(plan.rows_of(&task.panels).len() * PAIRS_PER_ROW / plan.splits)?;
        Ok(next)
    }

    #[inline(always)]
    fn pack(&mut self, task: &Task, keys: Range<usize>) {
        let Call { simd, k, v, .. } = *self.call;
        let (batch, head) = (task.batch, task.kv_heads.start);
        for (key, to) in keys.clone().zip(self.block.k.chunks_exact_mut(self.block.k_pitch)) {
            k.widen(simd, [batch, key, head], to, 1);
        }
        // A strip may run past the last key. Its scores there are ignored, but stale subnormals would make it slow.
        self.block.k[keys.len() * self.block.k_pitch..][..MAX_STRIP * self.block.k_pitch].fill(simd.zero());
        let (packed, pitch) = (&mut *self.block.v, self.block.v_pitch);
        for (index, key) in keys.clone().enumerate() {
            v.widen(simd, [batch, key, head], &mut packed[index..], pitch);
        }
        self.block.keys = keys;
    }

    /// Runs each panel over what it sees of the packed block. Returns about how many pairs were visible.
    ///
    /// A panel is loaded just before its first keys and written just after its last, while it is in L1.
    fn attend(&mut self, task: &Task, prefetcher: &mut Prefetcher<'_>) -> usize {
        let (call @ &Call { simd, plan, softmax, .. }, block) = (self.call, &self.block);
        let (band, head_dim, v_head_dim) = (plan.band, call.k.width(), call.v.width());
        let mut step = Step { simd, softmax, band, head_dim, v_head_dim, block, scores: self.scores, prefetcher };
        // With one block no panel outlives its turn, so all use the same memory.
        let spacing = if block.keys == task.keys { 0 } else { Panel::<S>::room(&plan.problem) };
        let mut pairs = 0;
        for (place, index) in task.panels.clone().enumerate() {
            let mut panel = Panel::new(plan, index, &mut self.panels[place * spacing..]);
            let all_keys = intersect(&plan.keys_of(&panel.rows), &task.keys);
            let keys = intersect(&all_keys, &block.keys);
            if keys.is_empty() {
                continue;
            }
            let (first, last) = (keys.start == all_keys.start, keys.end == all_keys.end);
            if first {
                simd.enter(
                    #[inline(always)]
                    || transfer::load_queries(call, task, &mut panel, self.staged),
                );
            }
            step.attend(&mut panel, keys, first);
            if last {
                write_rows(call, task, &panel, self.staged);
            }
            let middle = panel.queries.start.midpoint(panel.queries.end);
            pairs += panel.rows.len() * intersect(&plan.band.keys(middle), &block.keys).len();
        }
        pairs
    }

    /// Writes the panels that see none of the task's keys.
    fn write_empty_panels(&mut self, task: &Task) {
        let plan = self.call.plan;
        for index in task.panels.clone() {
            if intersect(&plan.keys_of(&plan.rows_of(&(index..index + 1))), &task.keys).is_empty() {
                let mut panel = Panel::new(plan, index, self.panels);
                panel.clear_softmax();
                bytemuck::fill_zeroes(panel.out);
                write_rows(self.call, task, &panel, self.staged);
            }
        }
    }

    fn wish_for_block(&self, wishlist: &mut Wishlist<'_>, task: &Task, keys: Range<usize>) {
        for source in [self.call.k, self.call.v] {
            wishlist.add(keys.clone().map(|key| source.addresses([task.batch, key, task.kv_heads.start])));
        }
    }

    /// What is needed from the last block of `task` to the first of `next`, in that order.
    fn wish_for_handover(&self, wishlist: &mut Wishlist<'_>, task: &Task, next: Option<&Task>) {
        let Call { plan, q, ref output, .. } = *self.call;
        let rows = |task: &Task| plan.locate(task.batch, task.kv_heads.start, plan.rows_of(&task.panels));
        wishlist.add(rows(task).map(|at| output.addresses(at)));
        if let Some(next) = next {
            plan.blocks(&next.keys).take(1).for_each(|keys| self.wish_for_block(wishlist, next, keys));
            wishlist.add(rows(next).map(|at| q.addresses(at)));
        }
    }
}

fn write_rows<S: Simd, T: Stored>(call: &Call<'_, S, T>, task: &Task, panel: &Panel<'_, S>, staged: &mut [S::Vector]) {
    call.simd.enter(
        #[inline(always)]
        || transfer::write_rows(call, task, panel, staged),
    );
}
