//! The kernel, panels, blocks and splits for sequences of one size.

use std::ops::Range;

use heedful_core::{Attention, Layout, Problem, Sequence, Tensor, View};

use super::{Kernel, Machine, Parts, even_part};
use crate::block_mask::{Table, shown_pairs};
use crate::head::Head;
use crate::list::Lists;
use crate::meter::PAIRS_PER_ROW;
use crate::product::MAX_STRIP;

// The constants below were measured on Zen 3 with AVX2.

/// With fewer rows than this, or than a vector and a half, packing keys costs more than it saves.
const FEWEST_TILED_ROWS: usize = 16;
/// The bounds on the keys between two updates of the online softmax.
const SHORTEST_BLOCK: usize = 48;
const LONGEST_BLOCK: usize = 128;
/// That of a matrix unit, for which an update costs far more beside the products. It is for Sapphire Rapids.
const PAIRED_BLOCK: usize = 256;
/// Heads wider than this get blocks half as long, to bound each thread's memory.
const PAIRED_WIDTH: usize = 256;
/// The most f32 numbers in a block of keys and values, and in a task's Q and O. Together they stay in L2.
const BLOCK_FLOATS: usize = 24 << 10;
const TASK_FLOATS: usize = 64 << 10;
/// Fetching a key costs as much as using it for this many rows.
const ROWS_PER_FETCH: f64 = 8.0;
/// The multiply-adds that take as long as starting and finishing a head, and a row, on Zen 5.
const WORK_PER_HEAD: f64 = 2e4;
const WORK_PER_ROW: f64 = 1e3;
/// Keys are split until each thread has this many panels, so that all finish at about the same time.
const PANELS_PER_THREAD: usize = 4;
/// The most f32 numbers in the partial results of all splits.
const PARTIAL_FLOATS: usize = 2 << 20;
/// The streamed kernel takes adjacent heads together up to this many bytes for each key, and this many rows.
const STREAM_BYTES: usize = 16 << 10;
const STREAM_ROWS: usize = 64;
/// It takes any short heads together up to this many bytes of keys, so that they share the cost of a task.
const SHORT_HEADS_BYTES: usize = 32 << 10;
/// Its blocks of keys are long, since each starts new streams that the hardware must first detect.
const STREAM_BLOCK: usize = 512;

/// The fewest keys that repay a split's partial result, in the tiled and in the streamed kernel.
const TILED_SPLIT: usize = 256;
const STREAMED_SPLIT: usize = 32;
/// Nor is a panel split that has fewer multiply-adds than this.
const SPLIT_WORK: f64 = 2e5;

impl Kernel {
    /// That for a sequence with so many queries. A deterministic row meets the same one in every call.
    #[inline]
    pub(crate) fn for_queries(problem: &Problem, queries: usize, lanes: usize) -> Self {
        if problem.options().deterministic { Self::Tiled } else { Self::fastest(problem, queries, lanes) }
    }

    #[inline]
    pub(crate) fn fastest(problem: &Problem, queries: usize, lanes: usize) -> Self {
        if queries * problem.group_size() <= Self::most_streamed_rows(lanes) { Self::Streamed } else { Self::Tiled }
    }

    pub(crate) fn most_streamed_rows(lanes: usize) -> usize {
        FEWEST_TILED_ROWS.max(lanes * 3 / 2) - 1
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Cut {
    pub sequences: Range<usize>,
    pub q_len: usize,
    pub kernel: Kernel,
    /// A job's rows for each KV head.
    pub rows: usize,
    /// For each split: one, or under `indices` one for each query.
    pub jobs_per_head: usize,
    pub heads_per_job: usize,
    pub splits: usize,
    pub panels_per_job: usize,
    pub panels_per_task: usize,
    pub key_block: usize,
    /// The numbers of its panels among the plan's.
    pub panels: Range<usize>,
    /// How many of its own panels the work of all later cuts is worth.
    pub panels_worth_after: usize,
    /// Where its partial results start among the plan's.
    pub first_partial: usize,
    /// In multiply-adds, or what takes as long.
    pub(super) work: f64,
    /// The visible pairs of one query head.
    pairs: u64,
    lanes: usize,
    period: Period,
    /// The keys that any query sees.
    keys: Range<usize>,
    /// Where the first block starts.
    origin: usize,
}

/// The vectors of rows after which the widths of the panels repeat: all, or one block of a block mask.
#[derive(Clone, Copy, Debug)]
struct Period {
    vectors: usize,
    panels: usize,
}

impl Period {
    /// The vector at which a panel starts. In each period the first few are wider by one.
    #[inline]
    fn start(self, panel: usize) -> usize {
        let (narrow, wider, own) = (self.vectors / self.panels, self.vectors % self.panels, panel % self.panels);
        panel / self.panels * self.vectors + own * narrow + own.min(wider)
    }

    fn panels_in(self, vectors: usize) -> usize {
        let whole = vectors / self.vectors * self.panels;
        whole + (whole..).take_while(|&panel| self.start(panel) < vectors).count()
    }
}

impl Cut {
    /// Cuts `count` sequences from `first` on, which have rows, without splitting their keys.
    pub(super) fn new(attention: &Attention<View<'_>>, first: &Sequence, count: usize, machine: Machine) -> Self {
        let (problem, band, q_len) = (attention.problem(), first.band, first.rows.len());
        let seen = band.keys(0).start..band.keys(q_len - 1).end;
        let listed = Lists::of(attention).map(|lists| lists.most_keys(seen.len()));
        let (jobs_per_head, keys, pairs) = match listed {
            Some(keys) => (q_len, 0..keys, q_len as u64 * keys as u64),
            None => (1, seen, shown_pairs(attention, first, count)),
        };
        let queries = q_len / jobs_per_head;
        let rows = problem.group_size() * queries;
        let channels = problem.head_dim() + problem.v_head_dim();
        let fetches = ((keys.len() as f64).min(pairs as f64) + rows as f64) * jobs_per_head as f64;
        let work_per_channel = pairs as f64 * problem.group_size() as f64 + fetches * ROWS_PER_FETCH;
        let work_per_head = work_per_channel * machine.padded_widths(problem).iter().sum::<usize>() as f64
            + (WORK_PER_HEAD + rows as f64 * WORK_PER_ROW) * jobs_per_head as f64;

        let kernel = Kernel::for_queries(problem, queries, machine.lanes);
        // A deterministic row meets the same blocks in every call.
        let deterministic = problem.options().deterministic;
        // Tiles keep within the blocks of a block mask.
        let (vectors, table) = (rows.div_ceil(machine.lanes), Table::of(attention));
        let aligned = |longest: usize| table.map(|table| longest.next_power_of_two().min(table.size.keys()));
        let (heads_per_job, period, key_block) = match kernel {
            Kernel::Tiled => {
                let (longest, step) = if machine.has_pairs {
                    let width = problem.head_dim().max(problem.v_head_dim());
                    (if width > PAIRED_WIDTH { PAIRED_BLOCK / 2 } else { PAIRED_BLOCK }, 2 * machine.lanes)
                } else {
                    ((BLOCK_FLOATS / channels).clamp(SHORTEST_BLOCK, LONGEST_BLOCK), MAX_STRIP)
                };
                let queries = table.map_or(queries, |table| table.size.queries().min(queries));
                let vectors = (queries * problem.group_size()).div_ceil(machine.lanes);
                let part = if deterministic { longest } else { even_part(keys.len(), longest) };
                let key_block = aligned(longest).unwrap_or(part.next_multiple_of(step));
                (1, Period { vectors, panels: vectors.div_ceil(machine.panel_vectors) }, key_block)
            }
            Kernel::Streamed => {
                let are_alike = listed.is_none() && table.is_none_or(|table| !table.differs_by_head());
                let heads = if are_alike { streamed_heads(attention.k().layout(), rows, keys.len()) } else { 1 };
                (
                    heads,
                    Period { vectors, panels: 1 },
                    aligned(STREAM_BLOCK).unwrap_or(keys.len().clamp(1, STREAM_BLOCK)),
                )
            }
        };
        let panels_per_job = period.panels_in(vectors);
        let panel_floats = machine.panel_vectors * machine.lanes * machine.padded_widths(problem).iter().sum::<usize>();
        let most_panels = (TASK_FLOATS / panel_floats).max(1);
        let panels_per_task = match most_panels / period.panels {
            0 => even_part(period.panels, most_panels),
            periods => panels_per_job.min(periods * period.panels),
        };

        Self {
            sequences: first.index..first.index + count,
            q_len,
            kernel,
            rows,
            jobs_per_head,
            heads_per_job,
            splits: 1,
            panels_per_job,
            panels_per_task,
            key_block,
            panels: 0..count * problem.kv_heads().div_ceil(heads_per_job) * jobs_per_head * panels_per_job,
            panels_worth_after: 0,
            first_partial: 0,
            work: work_per_head * (count * problem.kv_heads()) as f64,
            pairs,
            lanes: machine.lanes,
            period,
            origin: if deterministic { 0 } else { keys.start },
            keys,
        }
    }

    /// Split-K: splits the keys if there are too few panels for this cut's `share` of the call's work.
    pub(super) fn split(&mut self, problem: &Problem, threads: usize, share: f64) {
        if threads == 1 || problem.options().deterministic {
            return;
        }
        let its_share = |whole: usize| (whole as f64 * share).ceil() as usize;
        let (panels, keys_per_row) =
            (its_share(threads * PANELS_PER_THREAD), (self.pairs / self.q_len as u64) as usize);
        let shortest = if self.kernel == Kernel::Tiled { TILED_SPLIT } else { STREAMED_SPLIT };
        let affordable = its_share(PARTIAL_FLOATS) / self.all_rows(problem) / (problem.v_head_dim() + 2 * self.lanes);
        let repaid = (keys_per_row / shortest).min((self.work_per_panel() / SPLIT_WORK).ceil() as usize);
        self.splits = panels.div_ceil(self.panels.len()).min(repaid).min(affordable).max(1);
        self.panels.end *= self.splits;
    }

    fn all_rows(&self, problem: &Problem) -> usize {
        self.sequences.len() * problem.kv_heads() * self.jobs_per_head * self.rows
    }

    /// The rows that have partial results: all or none.
    pub(crate) fn split_rows(&self, problem: &Problem) -> usize {
        if self.splits == 1 { 0 } else { self.all_rows(problem) }
    }

    /// Its work, as a [`Meter`](crate::meter::Meter) counts it.
    pub(crate) fn metered(&self, problem: &Problem) -> f64 {
        (self.pairs as f64 + self.q_len as f64 * PAIRS_PER_ROW as f64) * (self.sequences.len() * problem.heads()) as f64
    }

    pub(super) fn work_per_panel(&self) -> f64 {
        self.work / self.panels.len() as f64
    }

    /// Under a block mask, the splits of a job's first `head` share its blocks that are not empty.
    pub(super) fn keys_of_split(&self, split: usize, head: &Head, table: Option<Table<'_>>) -> Range<usize> {
        let edge = |split: usize| match table.filter(|_| self.splits > 1) {
            Some(table) => table.edge(&head.region(1, [&(0..self.rows), &self.keys]), split, self.splits),
            None => self.keys.start + (self.keys.len() as u64 * split as u64 / self.splits as u64) as usize,
        };
        edge(split)..edge(split + 1)
    }

    /// Which of a KV head's rows these panels hold.
    #[inline]
    pub(crate) fn rows_of(&self, panels: &Range<usize>) -> Range<usize> {
        let start = |panel: usize| self.period.start(panel) * self.lanes;
        start(panels.start)..start(panels.end).min(self.rows)
    }

    /// The blocks that hold some keys, of which the first may start before them. They lie at fixed places, so that a
    /// row's result does not depend on the task that it fell into.
    #[inline]
    pub(super) fn blocks(&self, keys: &Range<usize>) -> Parts {
        Parts::of(keys.start - (keys.start - self.origin) % self.key_block..keys.end, self.key_block)
    }
}

/// How many KV heads to stream together: adjacent ones so that memory is read in long runs, or else short ones.
fn streamed_heads(k: &Layout, rows: usize, keys: usize) -> usize {
    let ([_, _, kv_heads, head_dim], [_, per_key, per_head, _]) = (k.shape(), k.strides());
    let bytes =
        if per_head.unsigned_abs() < per_key.unsigned_abs() { STREAM_BYTES } else { SHORT_HEADS_BYTES / keys.max(1) };
    even_part(kv_heads, (bytes / (head_dim * k.dtype().size())).clamp(1, STREAM_ROWS / rows))
}
