//! How a backward pass is cut. Only the length of the chunks, which orders the sums of dq, can vary with the batch.

use std::ops::Range;

use heedful_core::{Attention, Problem, Sequence, View};

use super::listed::ListedJob;
use super::scheduler::Ordered;
use super::streamed::STREAMED_KEYS;
use crate::block_mask::{Table, shown_pairs};
use crate::head::Head;
use crate::list::Lists;
use crate::plan::{Kernel, Machine, Parts, even_part, intersect};
use crate::product::MAX_STRIP;
use crate::shares::{MAX_SHARES, share_of};

// The constants below were chosen on Zen 4 with AVX-512, where a third more or less changes little.

/// The most f32 numbers in a chunk's keys, values and gradients, and in a block's rows. Together they stay in L2.
const CHUNK_FLOATS: usize = 96 << 10;
const BLOCK_FLOATS: usize = 36 << 10;
/// The bounds on a block's rows.
const SHORTEST_BLOCK: usize = 32;
const LONGEST_BLOCK: usize = 128;
/// Chunks shrink until each thread has this many. Under a causal mask the first takes twice as long as the mean.
pub(super) const CHUNKS_PER_THREAD: usize = 3;

/// Streamed keys of up to so many numbers are one chunk, since one tile then does the work of two passes.
const UNCUT_FLOATS: usize = 128 << 10;
/// Streamed heads share a job up to so many numbers in their keys.
pub(super) const SHORT_HEADS_FLOATS: usize = 16 << 10;
/// The multiply-adds that take as long as starting and finishing a head, on Zen 5.
const WORK_PER_HEAD: f64 = 3e4;

/// The multiply-adds of the five products.
pub(super) fn work_per_pair(problem: &Problem) -> usize {
    3 * problem.head_dim() + 2 * problem.v_head_dim()
}

/// The keys that any query of a sequence sees.
pub(super) fn seen_keys(sequence: &Sequence) -> Range<usize> {
    let last = sequence.rows.len().checked_sub(1);
    last.map_or(0..0, |last| sequence.band.keys(0).start..sequence.band.keys(last).end)
}

/// The queries that see any of `keys`.
#[inline]
pub(super) fn queries_seeing(sequence: &Sequence, keys: &Range<usize>) -> Range<usize> {
    let query = |key: usize, offset: i64| (key as i64 - offset).clamp(0, sequence.rows.len() as i64) as usize;
    let band = sequence.band.offsets();
    if keys.is_empty() { 0..0 } else { query(keys.start + 1, band.end)..query(keys.end, band.start) }
}

/// The rows that see any of `keys`.
#[inline]
pub(super) fn rows_seeing(head: &Head, keys: &Range<usize>) -> Range<usize> {
    head.rows_of(&queries_seeing(&head.sequence, keys))
}

/// How many streamed KV heads may share a tile, where a sequence has so many queries and keys.
fn heads_per_job(attention: &Attention<View<'_>>, queries: usize, keys: usize) -> usize {
    let problem = attention.problem();
    // Each head's rows must be evenly spaced among those of all, and its keys the same as the others'.
    if (queries > 1 && problem.group_size() > 1) || Table::of(attention).is_some() || Lists::of(attention).is_some() {
        return 1;
    }
    let by_rows = SHORTEST_BLOCK / (queries * problem.group_size()).max(1);
    (SHORT_HEADS_FLOATS / (keys * problem.head_dim()).max(1)).min(by_rows).min(problem.kv_heads()).max(1)
}

pub(super) struct Plan<'a> {
    pub attention: &'a Attention<View<'a>>,
    pub threads: usize,
    /// The visible pairs of all heads.
    pub pairs: f64,
    /// The keys in the widest panel, and the most panels in a chunk.
    pub panel_keys: usize,
    pub chunk_panels: usize,
    /// The most rows in a block, and in a streamed one.
    pub block_rows: usize,
    pub streamed_rows: usize,
    /// The most vectors in a streamed tile.
    pub streamed_tile: usize,
    /// The most keys of a job.
    pub longest: usize,
    /// Under a block mask, the keys of a chunk and the rows of a block, which keep within its own.
    aligned: Option<[usize; 2]>,
    lanes: usize,
}

impl<'a> Plan<'a> {
    pub(super) fn new(attention: &'a Attention<View<'a>>, machine: Machine) -> Self {
        let (problem, panel_keys) = (attention.problem(), machine.lanes * machine.panel_vectors);
        let (mut pairs, mut longest, mut streamed_rows, mut streamed_tile) = (0.0, 0, 0, 0);
        // A tile takes as long as one of whole strips and vectors.
        let mut padded_pairs = 0.0;
        for sequence in attention.sequences() {
            let (rows, keys) = (sequence.rows.len() * problem.group_size(), seen_keys(&sequence).len());
            let (shown, loaded, most) = match Lists::of(attention) {
                Some(lists) => {
                    let listed = sequence.rows.len() as f64 * lists.most_keys(keys) as f64;
                    (listed, listed, lists.most_keys(usize::MAX))
                }
                None => (shown_pairs(attention, &sequence, 1) as f64, keys as f64, keys),
            };
            let queries = if Lists::of(attention).is_some() { 1 } else { sequence.rows.len() };
            if Kernel::for_queries(problem, queries, machine.lanes) == Kernel::Streamed {
                let rows = queries * problem.group_size() * heads_per_job(attention, queries, keys);
                streamed_rows = streamed_rows.max(rows);
                streamed_tile = streamed_tile.max(rows * most.min(STREAMED_KEYS).div_ceil(machine.lanes));
            }
            let own = shown * problem.group_size() as f64;
            (pairs, longest) = (pairs + own, longest.max(most));
            padded_pairs += own + (rows * machine.lanes) as f64 + loaded * MAX_STRIP as f64;
        }
        let [k_width, v_width] = machine.padded_widths(problem);
        let panel_floats = panel_keys * (3 * k_width + 2 * v_width);
        let block_floats = 2 * problem.head_dim() + problem.v_head_dim();
        let most_panels = (CHUNK_FLOATS / panel_floats).max(1);
        let block_rows = (BLOCK_FLOATS / block_floats / MAX_STRIP * MAX_STRIP).clamp(SHORTEST_BLOCK, LONGEST_BLOCK);
        let aligned = Table::of(attention).map(|Table { size, .. }| {
            let sides = [(most_panels * panel_keys, size.keys()), (block_rows, size.queries() * problem.group_size())];
            sides.map(|(most, period)| 1 << most.ilog2().min(period.trailing_zeros()))
        });
        let work = padded_pairs * (3 * k_width + 2 * v_width) as f64 + problem.sequences() as f64 * WORK_PER_HEAD;
        Self {
            attention,
            threads: machine.threads_for(work * problem.kv_heads() as f64),
            pairs: pairs * problem.kv_heads() as f64,
            panel_keys,
            chunk_panels: most_panels.min(longest.div_ceil(panel_keys)).max(1),
            block_rows,
            streamed_rows,
            streamed_tile,
            longest,
            aligned,
            lanes: machine.lanes,
        }
    }

    /// A sequence's keys may be cut at multiples of this, at little cost.
    pub(super) fn key_step(&self) -> usize {
        let panels = if self.attention.problem().options().deterministic { self.chunk_panels } else { 1 };
        self.aligned.map_or(panels * self.panel_keys, |[keys, _]| keys)
    }

    /// That of the first KV head of each sequence in which any query sees a key.
    pub(super) fn first_jobs(&self) -> impl Iterator<Item = Job> {
        let firsts = self.attention.sequences().map(|sequence| self.job(seen_keys(&sequence), sequence));
        firsts.filter(|first| !first.chunks.whole.is_empty())
    }

    /// Those of all heads, in a [share](crate::shares) for each thread.
    pub(super) fn shares(&self) -> impl Iterator<Item = impl Iterator<Item = Job>> {
        let (problem, count) = (self.attention.problem(), self.threads.min(MAX_SHARES));
        let kv_heads = problem.kv_heads();
        (0..count).map(move |index| {
            let own = share_of(&(0..problem.sequences() * kv_heads), index, count);
            (own.start / kv_heads..own.end.div_ceil(kv_heads)).flat_map(move |index| {
                let (sequence, first) = (self.attention.sequence(index), index * kv_heads);
                let heads = intersect(&own, &(first..first + kv_heads));
                self.jobs_of(self.job(seen_keys(&sequence), sequence), heads.start - first..heads.end - first)
            })
        })
    }

    /// Those of its threads that there is a chunk for.
    pub(super) fn busy_threads(&self) -> usize {
        let problem = self.attention.problem();
        if self.threads <= problem.sequences() * problem.kv_heads() {
            return self.threads;
        }
        self.first_jobs().map(|job| job.chunks.count() * problem.kv_heads()).sum::<usize>().min(self.threads)
    }

    /// From the job of a sequence's `first` KV head, those of some heads. Short streamed ones are joined.
    pub(super) fn jobs_of(&self, first: Job, kv_heads: Range<usize>) -> impl Iterator<Item = Job> + use<> {
        let (queries, keys) = (first.head.sequence.rows.len(), first.chunks.whole.len());
        let is_streamed = Kernel::for_queries(self.attention.problem(), queries, self.lanes) == Kernel::Streamed;
        let most =
            if is_streamed && keys <= first.chunks.length { heads_per_job(self.attention, queries, keys) } else { 1 };
        let end = if keys == 0 { kv_heads.start } else { kv_heads.end };
        (kv_heads.start..end).step_by(most).map(move |kv_head| first.of_heads(kv_head..end.min(kv_head + most)))
    }

    /// One for each head, or under `indices` for each query. Each holds all keys of its rows.
    pub(super) fn jobs_by_rows(&self) -> Box<dyn Iterator<Item = Job> + Send + '_> {
        let kv_heads = self.attention.problem().kv_heads();
        match Lists::of(self.attention) {
            Some(lists) => Box::new(ListedJob::all(self, lists).flat_map(|job| job.by_query(self))),
            None => Box::new(
                self.first_jobs().flat_map(move |job| (0..kv_heads).map(move |index| job.of_heads(index..index + 1))),
            ),
        }
    }

    /// The job of one query that lists its keys.
    pub(super) fn job_of_list(&self, head: Head) -> Job {
        let (keys, rows) = (0..head.list().len(), head.rows_of(&(0..1)));
        let block_rows = even_part(rows.len(), self.block_rows).next_multiple_of(MAX_STRIP);
        Job { head, chunks: Parts::of(keys, self.chunk_panels * self.panel_keys), blocks: Parts::of(rows, block_rows) }
    }

    /// The job of a sequence's first KV head, for some of the keys that it sees.
    pub(super) fn job(&self, keys: Range<usize>, sequence: Sequence) -> Job {
        let problem = self.attention.problem();
        let pairs = sequence.band.pairs(sequence.rows.len()) as f64 * problem.group_size() as f64;
        let wanted = (self.threads * CHUNKS_PER_THREAD) as f64 * pairs / self.pairs;
        let chunks = if problem.options().deterministic || self.threads == 1 { 1 } else { wanted.ceil() as usize };
        let panels = keys.len().div_ceil(self.panel_keys);
        let chunk_keys = even_part(panels, self.chunk_panels.min(panels / chunks.max(1)).max(1)) * self.panel_keys;

        let head = Head::new(problem, sequence, 0);
        let rows = head.rows_of(&queries_seeing(&head.sequence, &keys));
        let block_rows = even_part(rows.len(), self.block_rows).next_multiple_of(MAX_STRIP);
        let [chunk_keys, aligned_rows] = self.aligned.unwrap_or([chunk_keys, block_rows]);
        let is_streamed = Kernel::for_queries(problem, head.sequence.rows.len(), self.lanes) == Kernel::Streamed;
        let block_rows = if is_streamed { block_rows } else { aligned_rows };
        let is_uncut = is_streamed && keys.len() <= STREAMED_KEYS.min(UNCUT_FLOATS / problem.head_dim());
        let chunk_keys = if is_uncut && self.aligned.is_none() { keys.len().max(1) } else { chunk_keys };
        Job { head, chunks: Parts::of(keys, chunk_keys), blocks: Parts::of(rows, block_rows) }
    }
}

/// One KV head of one sequence, or [a few](Head::joined) that are one tile.
#[derive(Clone, Debug)]
pub(super) struct Job {
    pub head: Head,
    /// Of the keys that a row sees.
    pub chunks: Parts,
    /// Of the rows that see a key.
    pub blocks: Parts,
}

impl Ordered for Job {
    fn turns(&self) -> usize {
        self.chunks.count()
    }

    fn sums(&self) -> usize {
        self.blocks.count()
    }

    fn reach(&self, chunk: usize) -> usize {
        self.blocks_seeing(chunk).end
    }

    fn work_per_turn(&self) -> usize {
        self.chunks.length
    }
}

impl Job {
    /// From the job of the first KV head, that of others.
    pub(super) fn of_heads(&self, kv_heads: Range<usize>) -> Self {
        let (count, Parts { whole, length }) = (kv_heads.len(), &self.blocks);
        let blocks = Parts::of(whole.start * count..whole.end * count, length * count);
        Self { head: self.head.after(kv_heads.start).joined(count), chunks: self.chunks.clone(), blocks }
    }

    pub(super) fn blocks_seeing(&self, chunk: usize) -> Range<usize> {
        self.blocks.touching(&rows_seeing(&self.head, &self.chunks.get(chunk)))
    }

    pub(super) fn chunks_seen_by(&self, block: usize) -> Range<usize> {
        self.chunks.touching(&self.head.keys_of(&self.blocks.get(block)))
    }

    /// About how many pairs of these rows and keys are visible.
    pub(super) fn pairs(&self, rows: &Range<usize>, keys: &Range<usize>) -> usize {
        let queries = self.head.queries_of(rows);
        rows.len() * intersect(&self.head.band().keys(queries.start.midpoint(queries.end)), keys).len()
    }
}

#[cfg(test)]
mod tests {
    use heedful_core::{Anchor, Options};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::backward::operands::Panel;
    use crate::simd::portable::Portable;

    fn attention([q_len, kv_len, heads, head_dim]: [usize; 4], options: Options) -> Attention<View<'static>> {
        let [q, k] = [[1, q_len, heads, head_dim], [1, kv_len, 1, head_dim]]
            .map(|shape| View::strided(&[0.0f32], shape, [0; 4], 0).unwrap());
        Attention::new(q, k, k, options).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

        /// Otherwise a thread would wait for a share of dq that no chunk makes.
        #[test]
        fn chunks_and_blocks_agree_on_where_they_meet(
            sizes in [1..700usize, 1..700usize, 1..4usize, 1..577usize],
            (left, right) in (prop::option::of(0..300usize), prop::option::of(0..300usize)),
            anchor in prop::sample::select(vec![Anchor::TopLeft, Anchor::BottomRight]),
            (lanes, threads) in (prop::sample::select(vec![4, 16]), 1..70usize),
        ) {
            let attention = attention(sizes, Options::new().window(left, right).anchor(anchor));
            let plan = Plan::new(&attention, Machine { lanes, panel_vectors: 3, threads, has_pairs: false });
            let job = plan.first_jobs().next().unwrap();
            let room = if plan.streamed_rows > 0 { STREAMED_KEYS } else { 0 }.max(plan.chunk_panels * plan.panel_keys);
            prop_assert!(job.chunks.length <= room && job.blocks.length <= plan.block_rows);
            let keys_of = |row| job.head.keys_of(&(row..row + 1));
            prop_assert!((0..sizes[0] * sizes[2]).filter(|&row| !keys_of(row).is_empty()).eq(job.blocks.whole.clone()));
            for (chunk, block) in (0..job.chunks.count()).flat_map(|chunk| (0..job.blocks.count()).map(move |block| (chunk, block))) {
                let meet = job.blocks.get(block).any(|row| !intersect(&keys_of(row), &job.chunks.get(chunk)).is_empty());
                prop_assert_eq!(job.blocks_seeing(chunk).contains(&block), meet);
                prop_assert_eq!(job.chunks_seen_by(block).contains(&chunk), meet);
            }
        }
    }

    #[test]
    fn a_chunk_keeps_to_its_budget_at_any_width() {
        for head_dim in 1..=576 {
            let attention = attention([128 << 10, 128 << 10, 1, head_dim], Options::new());
            let plan = Plan::new(&attention, Machine::of::<Portable>(1));
            let floats = plan.chunk_panels * plan.panel_keys * Panel::<Portable>::room(attention.problem());
            assert!(floats <= CHUNK_FLOATS, "{floats} numbers for {head_dim} channels");
        }
    }

    #[test]
    fn one_head_has_chunks_for_every_thread() {
        let attention = attention([2048, 2048, 4, 64], Options::new().causal(true));
        let plan = Plan::new(&attention, Machine { lanes: 16, panel_vectors: 3, threads: 16, has_pairs: false });
        assert!(plan.threads == 16 && plan.first_jobs().next().unwrap().chunks.count() >= 32);
    }
}
