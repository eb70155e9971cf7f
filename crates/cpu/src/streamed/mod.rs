//! The kernel for a few rows, as in decode, whose time goes into fetching keys and values. It reads them once and in
//! place, with channels along the lanes.

mod products;
mod sweep;

use std::ops::Range;

use heedful_core::Result;

pub(crate) use self::products::{MultiplyPv, MultiplyQk, QUAD};
pub(crate) use self::sweep::{Rows, Sweep};
use crate::forward::ForwardParams;
use crate::interpreter::Program;
use crate::meter::{PAIRS_PER_ROW, Tally};
use crate::plan::{Task, intersect};
use crate::queue::Queue;
use crate::rows::RowIndex;
use crate::scoring::{Inside, Scorer, offset_by, unhidden};
use crate::scratch::Buffer;
use crate::simd::{Simd, keep_lanes, lanes, lanes_mut};
use crate::softmax::{NO_SCORE, SoftmaxState};

/// Runs tasks until none is left.
pub(crate) fn run<S: Simd>(params: &ForwardParams<'_, S>, queue: &Queue<'_>, tally: &mut Tally<'_, '_>) -> Result<()> {
    let Some(first) = queue.take() else { return Ok(()) };
    let (rows, key_block) = (queue.most(|cut| cut.heads_per_job * cut.rows), queue.most(|cut| cut.key_block));
    let [k_vectors, v_vectors, pitch] = [params.k.width(), params.v.width(), key_block].map(|n| n.div_ceil(S::LANES));
    let per_row = [k_vectors, v_vectors, v_vectors, pitch, if params.scoring.has_options() { pitch } else { 0 }, 1, 1];
    let [q, o, block_o, scores, offsets, row_max, row_sum] = per_row.map(|vectors| rows * vectors);
    let vectors = [q, o, block_o, scores, offsets, row_max, row_sum, QUAD * k_vectors.max(v_vectors)];
    let bytes = vectors.map(|count| count * size_of::<S::Vector>());
    Scorer::with_buffers(params.simd, params.scoring, bytes, |scorer, buffers| {
        let [q, o, block_o, scores, offsets, row_max, row_sum, staging] = buffers.map(Buffer::typed);
        let mut worker = Worker {
            params,
            scorer,
            k_vectors,
            v_vectors,
            pitch,
            q,
            o,
            block_o,
            scores,
            offsets,
            row_max,
            row_sum,
            staging,
        };
        for task in [first].into_iter().chain(std::iter::from_fn(|| queue.take())) {
            params.simd.enter(
                #[inline(always)]
                || worker.run(&task, tally),
            )?;
        }
        Ok(())
    })
}

/// Each buffer but `staging` has a part for each row of each head of a task.
struct Worker<'a, S: Simd> {
    params: &'a ForwardParams<'a, S>,
    scorer: Scorer<'a, S>,
    k_vectors: usize,
    v_vectors: usize,
    /// The vectors in a row of `scores` and of `offsets`.
    pitch: usize,
    q: &'a mut [S::Vector],
    o: &'a mut [S::Vector],
    /// One block's share of `o`, summed apart so that rounding errors do not pile up over a long sequence.
    block_o: &'a mut [S::Vector],
    /// S, and then P.
    scores: &'a mut [S::Vector],
    offsets: &'a mut [S::Vector],
    /// The same in all lanes.
    row_max: &'a mut [S::Vector],
    /// Spread over the lanes.
    row_sum: &'a mut [S::Vector],
    /// Copies of keys or values that cannot be loaded in place.
    staging: &'a mut [S::Vector],
}

/// Shows `each` a task's rows: their places in the buffers, and in the tensors.
#[inline(always)]
fn for_rows(task: &Task<'_>, mut each: impl FnMut(usize, RowIndex)) {
    let (mut row, group_size) = (0, task.head.rows_of(&(0..1)).len());
    for index in 0..task.heads {
        for [batch, position, head] in task.head.locate(0..task.cut.rows) {
            each(row, [batch, position, head + index * group_size]);
            row += 1;
        }
    }
}

impl<S: Simd> Worker<'_, S> {
    #[inline(always)]
    fn run(&mut self, task: &Task<'_>, tally: &mut Tally<'_, '_>) -> Result<()> {
        let ForwardParams { simd, q, ref output, .. } = *self.params;
        let rows = task.heads * task.cut.rows;
        for_rows(
            task,
            #[inline(always)]
            |row, at| q.widen(simd, at, &mut self.q[row * self.k_vectors..][..self.k_vectors]),
        );
        for (index, queries) in self.q.chunks_mut(task.cut.rows * self.k_vectors).take(task.heads).enumerate() {
            let factor = simd.splat(self.params.query_factor(&task.head.after(index)));
            for channels in queries {
                *channels = simd.mul(*channels, factor);
            }
        }
        self.row_max[..rows].fill(simd.splat(NO_SCORE));
        self.row_sum[..rows].fill(simd.zero());
        self.o[..rows * self.v_vectors].fill(simd.zero());

        let mut start = task.keys.start;
        while let Some(keys) = task.next_block(&mut self.scorer, start) {
            start = keys.end;
            self.attend(task, &keys);
            tally.add(rows * keys.len())?;
        }

        for_rows(
            task,
            #[inline(always)]
            |row, at| {
                let state = SoftmaxState {
                    row_max: lanes(&self.row_max[row..])[0],
                    row_sum: simd.sum_each([self.row_sum[row]; 4])[0],
                };
                // SAFETY: the queue gives each split of each row to one task.
                unsafe { output.write(simd, task, at, &self.o[row * self.v_vectors..][..self.v_vectors], state) };
            },
        );
        tally.add(rows * PAIRS_PER_ROW / task.cut.splits)
    }

    /// Adds a block of keys to the running results.
    #[inline(always)]
    fn attend(&mut self, task: &Task<'_>, block: &Range<usize>) {
        let ForwardParams { simd, attention, scoring, k, v, .. } = *self.params;
        let (rows, per_head, pitch) = (0..task.cut.rows, task.cut.rows * self.pitch, self.pitch * S::LANES);
        let Inside::Shown(program) = self.scorer.inside(&task.head, task.heads, [&rows, block]) else { return };
        let keys = program.map_or(block.clone(), |program| self.write_offsets(program, task, block));
        if keys.is_empty() {
            return;
        }
        // S = Q·Kᵀ
        let sweep = Sweep { attention, head: &task.head, rows: Rows::by_head(task.heads, rows.len()), keys: &keys };
        sweep.run(
            simd,
            k,
            self.staging,
            MultiplyQk { q: (self.q, self.k_vectors), scores: (lanes_mut(self.scores), pitch) },
        );
        if let Some(transform) = scoring.transform() {
            for (index, scores) in self.scores.chunks_mut(per_head).take(task.heads).enumerate() {
                let site = task.head.after(index).site([&rows, &keys]);
                self.scorer.interpreter.run(&transform.alone, &site, &mut [scores], self.pitch, None);
            }
        }
        for_rows(
            task,
            #[inline(always)]
            |row, at| {
                if program.is_some() {
                    self.add_offsets(row, (keys.start - block.start) / S::LANES, keys.len());
                }
                let visible = intersect(&task.head.keys_at(at), &keys);
                self.online_softmax(row, keys.len(), visible.start - keys.start..visible.end - keys.start);
            },
        );
        if let Some(dropper) = &scoring.dropper {
            for (index, p) in self.scores.chunks_mut(per_head).take(task.heads).enumerate() {
                dropper.drop_in_rows(simd, &task.head.after(index), [&rows, &keys], p, self.pitch);
            }
        }
        // O += P·V
        let o = &mut self.block_o[..task.heads * rows.len() * self.v_vectors];
        o.fill(simd.zero());
        sweep.run(simd, v, self.staging, MultiplyPv { o: (o, self.v_vectors), p: (lanes(self.scores), pitch) });
        for (total, &part) in self.o.iter_mut().zip(&*o) {
            *total = simd.add(*total, part);
        }
    }

    /// Fills `offsets`, and returns the part of the block that has to be read.
    #[inline(always)]
    fn write_offsets(&mut self, program: &Program, task: &Task<'_>, block: &Range<usize>) -> Range<usize> {
        let per_head = task.cut.rows * self.pitch;
        let offsets = &mut self.offsets[..task.heads * per_head];
        // The rows of one query are in the same order by head as in joined heads.
        let together = if task.head.sequence.rows.len() == 1 { task.heads } else { 1 };
        for (index, offsets) in offsets.chunks_mut(together * per_head).enumerate() {
            let (head, rows) = (task.head.after(index).joined(together), 0..together * task.cut.rows);
            self.scorer.write_offsets(Some(program), &head, [&rows, block], offsets, self.pitch);
        }
        unhidden(self.params.simd, offsets, self.pitch, block)
    }

    /// Adds a row's offsets, which start at the vector `first`.
    #[inline(always)]
    fn add_offsets(&mut self, row: usize, first: usize, keys: usize) {
        let ForwardParams { simd, scoring, .. } = *self.params;
        let (factor, offsets) = (simd.splat(scoring.factor_before_offset()), &self.offsets[row * self.pitch + first..]);
        for (score, &offset) in self.scores[row * self.pitch..][..keys.div_ceil(S::LANES)].iter_mut().zip(offsets) {
            *score = offset_by(simd, simd.mul(*score, factor), offset);
        }
    }

    /// `P = exp(S − row_max)` for one row and a block of `keys`, in place. Rescales its O to the new `row_max`.
    #[inline(always)]
    fn online_softmax(&mut self, row: usize, keys: usize, visible: Range<usize>) {
        let (simd, softmax) = (self.params.simd, self.params.scoring.softmax);
        let scores = &mut self.scores[row * self.pitch..][..keys.div_ceil(S::LANES)];
        keep_lanes(simd, scores, visible, f32::NEG_INFINITY);

        let mut row_max = self.row_max[row];
        for &scores in &*scores {
            row_max = simd.max(row_max, scores);
        }
        let row_max = simd.splat(simd.largest(row_max));
        let rescale = softmax.rescale(simd, self.row_max[row], row_max);

        let mut block_sum = simd.zero();
        for scores in scores {
            *scores = softmax.probability(simd, *scores, row_max);
            block_sum = simd.add(block_sum, *scores);
        }
        (self.row_max[row], self.row_sum[row]) = (row_max, simd.mul_add(self.row_sum[row], rescale, block_sum));
        for o in &mut self.o[row * self.v_vectors..][..self.v_vectors] {
            *o = simd.mul(*o, rescale);
        }
    }
}
