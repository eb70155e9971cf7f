//! The kernel for many rows. A task transposes its queries into panels once, then packs each block of keys and values
//! into f32 and runs all its panels over it.

mod panel;
mod prefetch;
mod product;

use std::ops::Range;

use heedful_core::Result;

use self::panel::{Block, Panel, Step};
use self::prefetch::{ENTRY_BYTES, Prefetcher, Wishlist};
use self::product::{MAX_STRIP, strip};
use crate::forward::Call;
use crate::meter::{PAIRS_PER_ROW, Tally};
use crate::plan::{Plan, Task, intersect};
use crate::scratch;
use crate::simd::{MAX_LANES, Simd, Stored, lanes, lanes_mut};
use crate::softmax::{NO_SCORE, Summary};

/// The most that is prefetched during one block. More would push the block itself out of Zen 3's L2.
const PREFETCH_BYTES: usize = 256 << 10;

/// Runs tasks until none is left.
pub(crate) fn run<S: Simd, T: Stored>(call: &Call<'_, S, T>, tally: &mut Tally<'_, '_>) -> Result<()> {
    let (plan, sizes) = (call.plan, Sizes::new::<S>(call.plan));
    let vectors = [
        plan.panels_per_task * S::PANEL_VECTORS * sizes.state(),
        (plan.key_block + MAX_STRIP) * sizes.k_vectors,
        sizes.v_vectors * sizes.v_pitch,
        (plan.key_block + MAX_STRIP) * S::PANEL_VECTORS,
        S::LANES * sizes.k_vectors.max(sizes.v_vectors),
    ];
    let [states, k, v, scores, rows] = vectors.map(|count| count * size_of::<S::Vector>());
    let wishes = PREFETCH_BYTES / ENTRY_BYTES * size_of::<usize>();
    scratch::with_buffers(
        &scratch::TILES,
        [states, k, v, scores, rows, wishes],
        |[states, k, v, scores, rows, wishes]| {
            let [states, k, v, scores, rows] = [states, k, v, scores, rows].map(scratch::Buffer::typed);
            let mut worker = Worker { call, sizes, states, k, v, scores, rows };
            let (wishes, mut next) = (wishes.typed(), None);
            while let Some(task) = next.or_else(|| call.queue.take()) {
                next = worker.run(&task, wishes, tally)?;
            }
            Ok(())
        },
    )
}

/// Sizes in vectors.
#[derive(Clone, Copy)]
struct Sizes {
    /// Of a key and of a value, with channels along the lanes.
    k_vectors: usize,
    v_vectors: usize,
    /// From one vector of a packed value to its next. Not a power of two, which would put them all in one cache set.
    v_pitch: usize,
    /// Of a vector of rows' queries and weighted sums, with rows along the lanes.
    q: usize,
    out: usize,
}

impl Sizes {
    fn new<S: Simd>(plan: &Plan) -> Self {
        let (head_dim, v_head_dim) = (plan.problem.head_dim(), plan.problem.v_head_dim());
        Self {
            k_vectors: head_dim.div_ceil(S::LANES),
            v_vectors: v_head_dim.div_ceil(S::LANES),
            v_pitch: plan.key_block + scratch::CACHE_LINE / size_of::<S::Vector>(),
            q: head_dim,
            out: v_head_dim.next_multiple_of(strip::<S>(1)),
        }
    }

    /// All that a [`Panel`] holds for a vector of rows.
    fn state(self) -> usize {
        3 + self.q + self.out
    }

    /// A task's panels, each with its rows.
    #[inline(always)]
    fn panels<'a, S: Simd>(
        self,
        plan: &'a Plan,
        task: &Task,
        mut states: &'a mut [S::Vector],
    ) -> impl Iterator<Item = (Range<usize>, Panel<'a, S>)> + use<'a, S> {
        task.panels.clone().map(move |index| {
            let rows = plan.rows_of(&(index..index + 1));
            let width = rows.len().div_ceil(S::LANES);
            let [offsets, max, sum, q, out] = [1, 1, 1, self.q, self.out]
                .map(|size| states.split_off_mut(..size * width).expect("there is room for the largest task"));
            let queries = plan.query_of(rows.start)..plan.query_of(rows.end - 1) + 1;
            (rows, Panel { width, queries, offsets, max, sum, q, out })
        })
    }
}

struct Worker<'a, S: Simd, T> {
    call: &'a Call<'a, S, T>,
    sizes: Sizes,
    states: &'a mut [S::Vector],
    k: &'a mut [S::Vector],
    v: &'a mut [S::Vector],
    scores: &'a mut [S::Vector],
    /// A vector of rows with channels along the lanes, on their way into or out of a panel.
    rows: &'a mut [S::Vector],
}

impl<S: Simd, T: Stored> Worker<'_, S, T> {
    /// Runs a task, and returns the next if it took one early.
    fn run(&mut self, task: &Task, wishes: &mut [usize], tally: &mut Tally<'_, '_>) -> Result<Option<Task>> {
        let Call { simd, plan, queue, .. } = *self.call;
        let mut next = None;
        simd.enter(
            #[inline(always)]
            || self.load_queries(task),
        );
        let mut blocks = plan.blocks(&task.keys).peekable();
        while let Some(keys) = blocks.next() {
            simd.enter(
                #[inline(always)]
                || self.pack(task, keys.clone()),
            );
            let mut wishlist = Wishlist::new(wishes);
            if let Some(keys) = blocks.peek() {
                self.wish_for_block(&mut wishlist, task, keys.clone());
            } else {
                next = queue.take_early();
                self.wish_for_handover(&mut wishlist, task, next.as_ref());
            }
            let products = task.panels.len() * (keys.len() + self.sizes.out) / strip::<S>(S::PANEL_VECTORS);
            tally.add(self.attend(task, keys, &mut wishlist.spread_over(products)))?;
        }
        simd.enter(
            #[inline(always)]
            || self.write_rows(task),
        );
        tally.add(plan.rows_of(&task.panels).len() * PAIRS_PER_ROW / plan.splits)?;
        Ok(next)
    }

    /// Starts the task's panels. Lanes past the last row get queries of zeros, and their results are never read.
    #[inline(always)]
    fn load_queries(&mut self, task: &Task) {
        let Call { simd, plan, softmax, q, .. } = *self.call;
        let (vectors, factor) = (self.sizes.k_vectors, simd.splat(softmax.query_factor));
        for (rows, panel) in self.sizes.panels::<S>(plan, task, self.states) {
            panel.max.fill(simd.splat(NO_SCORE));
            panel.sum.fill(simd.zero());
            panel.out.fill(simd.zero());
            let mut rows = plan.locate(task.batch, task.kv_heads.start, rows);
            for column in 0..panel.width {
                let offsets = lanes_mut(&mut panel.offsets[column..=column]);
                for (offset, row) in offsets.iter_mut().zip(self.rows.chunks_exact_mut(vectors)) {
                    if let Some(at @ [_, query, _]) = rows.next() {
                        *offset = (query - panel.queries.start) as u8 as f32;
                        q.widen(simd, at, row, 1);
                    } else {
                        *offset = 0.0;
                        row.fill(simd.zero());
                    }
                }
                for (vector, channels) in panel.q.chunks_mut(S::LANES * panel.width).enumerate() {
                    let mut square = [simd.zero(); MAX_LANES];
                    for lane in 0..S::LANES {
                        square[lane] = simd.mul(self.rows[lane * vectors + vector], factor);
                    }
                    simd.transpose(&mut square);
                    for lane in 0..S::LANES {
                        if let Some(channel) = channels.get_mut(lane * panel.width + column) {
                            *channel = square[lane];
                        }
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn pack(&mut self, task: &Task, keys: Range<usize>) {
        let (Call { simd, k, v, .. }, sizes) = (self.call, self.sizes);
        let (simd, k, v, batch, head) = (*simd, *k, *v, task.batch, task.kv_heads.start);
        for (key, to) in keys.clone().zip(self.k.chunks_exact_mut(sizes.k_vectors)) {
            k.widen(simd, [batch, key, head], to, 1);
        }
        let packed = &mut *self.v;
        for (index, key) in keys.enumerate() {
            v.widen(simd, [batch, key, head], &mut packed[index..], sizes.v_pitch);
        }
    }

    /// Runs each panel over what it sees of the packed block. Returns about how many pairs were visible.
    fn attend(&mut self, task: &Task, keys: Range<usize>, prefetcher: &mut Prefetcher<'_>) -> usize {
        let (Call { simd, plan, softmax, .. }, sizes) = (self.call, self.sizes);
        let block = &Block { keys, k: self.k, k_pitch: sizes.k_vectors, v: self.v, v_pitch: sizes.v_pitch };
        let mut step = Step { simd: *simd, softmax: *softmax, band: plan.band, block, scores: self.scores, prefetcher };
        let mut pairs = 0;
        for (rows, panel) in sizes.panels(plan, task, self.states) {
            let middle = panel.queries.start.midpoint(panel.queries.end);
            pairs += rows.len() * intersect(&plan.band.keys(middle), &block.keys).len();
            let keys = intersect(&plan.keys_of(&rows), &block.keys);
            if !keys.is_empty() {
                step.attend(panel, keys);
            }
        }
        pairs
    }

    #[inline(always)]
    fn write_rows(&mut self, task: &Task) {
        let Call { simd, plan, ref output, .. } = *self.call;
        let vectors = self.sizes.v_vectors;
        for (rows, panel) in self.sizes.panels::<S>(plan, task, self.states) {
            let mut rows = plan.locate(task.batch, task.kv_heads.start, rows);
            for column in 0..panel.width {
                for (vector, channels) in panel.out.chunks(S::LANES * panel.width).enumerate() {
                    let mut square = [simd.zero(); MAX_LANES];
                    for lane in 0..S::LANES {
                        if let Some(channel) = channels.get(lane * panel.width + column) {
                            square[lane] = *channel;
                        }
                    }
                    simd.transpose(&mut square);
                    for lane in 0..S::LANES {
                        self.rows[lane * vectors + vector] = square[lane];
                    }
                }
                let (max, sum) = (lanes(&panel.max[column..=column]), lanes(&panel.sum[column..=column]));
                for (lane, at) in (0..S::LANES).zip(&mut rows) {
                    let (sums, summary) =
                        (&self.rows[lane * vectors..][..vectors], Summary { max: max[lane], sum: sum[lane] });
                    // SAFETY: the queue gives each split of each row to one task.
                    unsafe { output.write(simd, at, task.split, sums, summary) };
                }
            }
        }
    }

    fn wish_for_block(&self, wishlist: &mut Wishlist<'_>, task: &Task, keys: Range<usize>) {
        for source in [self.call.k, self.call.v] {
            keys.clone().for_each(|key| wishlist.add(source.addresses([task.batch, key, task.kv_heads.start])));
        }
    }

    /// What comes between the last block of `task` and the first of `next`.
    fn wish_for_handover(&self, wishlist: &mut Wishlist<'_>, task: &Task, next: Option<&Task>) {
        let Call { plan, q, ref output, .. } = *self.call;
        let rows = |task: &Task| plan.locate(task.batch, task.kv_heads.start, plan.rows_of(&task.panels));
        if let Some(next) = next {
            rows(next).for_each(|at| wishlist.add(q.addresses(at)));
            plan.blocks(&next.keys).take(1).for_each(|keys| self.wish_for_block(wishlist, next, keys));
        }
        rows(task).for_each(|at| wishlist.add(output.addresses(at)));
    }
}
