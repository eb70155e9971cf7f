//! How a problem is cut into tasks. A plan is plain data, and alone decides the bits of the result.
//!
//! The query heads that share a KV head are packed: that head's *rows* are its (query, head) pairs, queries outermost.
//! A *job* is some KV heads of one sequence against one split of the keys. Its rows are cut into *panels*, and a
//! [`Task`] is a run of one job's panels.

#[cfg(test)]
mod tests;

use std::ops::Range;

use heedful_core::{Band, Layout, Problem};

use crate::rows::RowIndex;
use crate::simd::Simd;
use crate::tiled::MAX_STRIP;

// The constants below were measured on Zen 3 with AVX2.

/// With fewer rows than this, or than a vector and a half, packing keys costs more than it saves.
const FEWEST_TILED_ROWS: usize = 16;
/// The bounds on the keys between two updates of the running softmax.
const SHORTEST_BLOCK: usize = 48;
const LONGEST_BLOCK: usize = 128;
/// The most f32 numbers in a block of keys and values, and in a task's queries and sums. Together they stay in L2.
const BLOCK_FLOATS: usize = 24 << 10;
const TASK_FLOATS: usize = 64 << 10;
/// The multiply-adds, about 20 µs of them, that are worth another thread.
const WORK_PER_THREAD: f64 = 1e6;
/// Fetching a key costs as much as using it for this many rows.
const ROWS_PER_FETCH: f64 = 8.0;
/// Keys are split until each thread has this many panels, so that all finish at about the same time.
const PANELS_PER_THREAD: usize = 4;
/// The most f32 numbers in the partial results of all splits.
const PARTIAL_FLOATS: usize = 2 << 20;
/// The streamed kernel takes adjacent heads together up to this many bytes for each key, and this many rows.
const STREAM_BYTES: usize = 16 << 10;
const STREAM_ROWS: usize = 64;
/// Its blocks of keys are long, since each starts new streams that the hardware must first detect.
const STREAM_BLOCK: usize = 512;

/// The fewest keys that repay a split's partial result, in the tiled and in the streamed kernel.
const TILED_SPLIT: usize = 256;
const STREAMED_SPLIT: usize = 32;

/// More than any machine has cores, so that an absurd thread count cannot exhaust the system's threads.
const MAX_THREADS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kernel {
    /// Rows along the lanes; bound by arithmetic.
    Tiled,
    /// Channels along the lanes, for a few rows; bound by memory.
    Streamed,
}

/// What planning needs to know of the processor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Machine {
    pub lanes: usize,
    pub panel_vectors: usize,
    pub threads: usize,
}

impl Machine {
    pub(crate) fn of<S: Simd>(threads: usize) -> Self {
        Self { lanes: S::LANES, panel_vectors: S::PANEL_VECTORS, threads }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub problem: Problem,
    pub band: Band,
    pub kernel: Kernel,
    pub threads: usize,
    /// Rows for each KV head.
    pub rows: usize,
    pub heads_per_job: usize,
    pub splits: usize,
    pub panels_per_job: usize,
    pub panels_per_task: usize,
    pub key_block: usize,
    group_size: usize,
    lanes: usize,
    /// Panels have this many vectors, and the first `wider_panels` have one more.
    narrow_panel: usize,
    wider_panels: usize,
    /// The keys that any query sees.
    keys: Range<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Task {
    pub batch: usize,
    pub kv_heads: Range<usize>,
    pub split: usize,
    pub panels: Range<usize>,
    /// The keys of the split that any of these rows sees.
    pub keys: Range<usize>,
}

impl Plan {
    /// Plans a problem that has at least one row, and whose keys lie as in `k`.
    pub(crate) fn new(problem: &Problem, k: &Layout, machine: Machine) -> Self {
        let (band, group_size) = (problem.band(), problem.group_size());
        let rows = group_size * problem.q_len();
        let keys = band.keys(0).start..band.keys(problem.q_len() - 1).end;
        let channels = problem.head_dim() + problem.v_head_dim();

        let fetches = (problem.batch() * problem.kv_heads()) as f64 * keys.len() as f64 + problem.rows() as f64;
        let work = problem.flops() / 2.0 + fetches * ROWS_PER_FETCH * channels as f64;
        let threads = ((work / WORK_PER_THREAD) as usize).clamp(1, machine.threads.min(MAX_THREADS));

        let kernel = if rows < FEWEST_TILED_ROWS.max(machine.lanes * 3 / 2) { Kernel::Streamed } else { Kernel::Tiled };
        let vectors = rows.div_ceil(machine.lanes);
        let (heads_per_job, panels_per_job, key_block, shortest_split) = match kernel {
            Kernel::Tiled => {
                let longest = (BLOCK_FLOATS / channels).clamp(SHORTEST_BLOCK, LONGEST_BLOCK);
                (
                    1,
                    vectors.div_ceil(machine.panel_vectors),
                    even_part(keys.len(), longest).next_multiple_of(MAX_STRIP),
                    TILED_SPLIT,
                )
            }
            Kernel::Streamed => (adjacent_heads(k, rows), 1, keys.len().clamp(1, STREAM_BLOCK), STREAMED_SPLIT),
        };
        let panel_floats = machine.panel_vectors * machine.lanes * channels;

        let panels = problem.batch() * problem.kv_heads().div_ceil(heads_per_job) * panels_per_job;
        let wanted = if threads == 1 { 1 } else { (threads * PANELS_PER_THREAD).div_ceil(panels) };
        let keys_per_row = (band.pairs(problem.q_len()) / problem.q_len() as u64) as usize;
        let affordable = PARTIAL_FLOATS / problem.rows() / (problem.v_head_dim() + 2 * machine.lanes);
        let splits = wanted.min(keys_per_row / shortest_split).min(affordable).max(1);

        Self {
            problem: *problem,
            band,
            kernel,
            threads: threads.min(panels * splits),
            rows,
            heads_per_job,
            splits,
            panels_per_job,
            panels_per_task: even_part(panels_per_job, (TASK_FLOATS / panel_floats).max(1)),
            key_block,
            group_size,
            lanes: machine.lanes,
            narrow_panel: vectors / panels_per_job,
            wider_panels: vectors % panels_per_job,
            keys,
        }
    }

    /// The panels of all jobs.
    pub(crate) fn panels(&self) -> usize {
        self.problem.batch() * self.head_runs() * self.splits * self.panels_per_job
    }

    fn head_runs(&self) -> usize {
        self.problem.kv_heads().div_ceil(self.heads_per_job)
    }

    /// The task for a run of all jobs' panels that lies within one job. A job's last panels come first, since under a
    /// causal mask they take longest.
    pub(crate) fn task(&self, run: Range<usize>) -> Task {
        let (job, taken) = (run.start / self.panels_per_job, run.start % self.panels_per_job);
        let panels = self.panels_per_job - taken - run.len()..self.panels_per_job - taken;
        let (heads, split) = (job / self.splits, job % self.splits);
        let (batch, first_head) = (heads / self.head_runs(), heads % self.head_runs() * self.heads_per_job);
        let kv_heads = first_head..(first_head + self.heads_per_job).min(self.problem.kv_heads());

        let edge =
            |split: usize| self.keys.start + (self.keys.len() as u64 * split as u64 / self.splits as u64) as usize;
        let keys = intersect(&self.keys_of(&self.rows_of(&panels)), &(edge(split)..edge(split + 1)));
        Task { batch, kv_heads, split, panels, keys }
    }

    /// Which of a KV head's rows these panels hold.
    #[inline]
    pub(crate) fn rows_of(&self, panels: &Range<usize>) -> Range<usize> {
        let start = |panel: usize| (panel * self.narrow_panel + panel.min(self.wider_panels)) * self.lanes;
        start(panels.start)..start(panels.end).min(self.rows)
    }

    #[inline]
    pub(crate) fn query_of(&self, row: usize) -> usize {
        row / self.group_size
    }

    /// The keys that any of these rows sees.
    #[inline]
    pub(crate) fn keys_of(&self, rows: &Range<usize>) -> Range<usize> {
        self.band.keys(self.query_of(rows.start)).start..self.band.keys(self.query_of(rows.end - 1)).end
    }

    /// Where some rows of a KV head are in the queries and the output.
    #[inline]
    pub(crate) fn locate(&self, batch: usize, kv_head: usize, rows: Range<usize>) -> impl Iterator<Item = RowIndex> {
        let group_size = self.group_size;
        let (mut query, mut member) = (rows.start / group_size, rows.start % group_size);
        rows.map(move |_| {
            let at = [batch, query, kv_head * group_size + member];
            (query, member) = if member + 1 == group_size { (query + 1, 0) } else { (query, member + 1) };
            at
        })
    }

    /// Cuts keys into blocks at fixed places, so that a row's result does not depend on the task that it fell into.
    #[inline]
    pub(crate) fn blocks(&self, keys: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let (origin, length, mut rest) = (self.keys.start, self.key_block, keys.clone());
        std::iter::from_fn(move || {
            let start = (!rest.is_empty()).then_some(rest.start)?;
            rest.start = (start + length - (start - origin) % length).min(rest.end);
            Some(start..rest.start)
        })
    }
}

/// The part of `a` that is in `b`. Even when it is empty, it lies within `b`.
#[inline]
pub(crate) fn intersect(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.clamp(b.start, b.end);
    start..a.end.clamp(start, b.end)
}

/// The size, at least 1, that cuts `total` into the fewest nearly equal parts of at most `most`.
fn even_part(total: usize, most: usize) -> usize {
    total.div_ceil(total.div_ceil(most).max(1)).max(1)
}

/// How many KV heads to stream together so that memory is read in long runs.
fn adjacent_heads(k: &Layout, rows: usize) -> usize {
    let ([_, _, kv_heads, head_dim], [_, per_key, per_head, _]) = (k.shape(), k.strides());
    if per_head.unsigned_abs() >= per_key.unsigned_abs() {
        return 1;
    }
    even_part(kv_heads, (STREAM_BYTES / (head_dim * k.dtype().size())).min(STREAM_ROWS / rows))
}
