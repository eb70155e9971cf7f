//! How a backward pass is cut. Only the length of the chunks, which orders the sums of dq, can vary with the batch.

use std::ops::Range;

use heedful_core::{Attention, Problem, Sequence, View};

use super::listed::ListedJob;
use super::scheduler::Ordered;
use crate::block_mask::{Table, shown_pairs};
use crate::head::Head;
use crate::list::Lists;
use crate::plan::{Kernel, Machine, Parts, even_part, intersect};
use crate::product::MAX_STRIP;

// The constants below were chosen on Zen 4 with AVX-512, where a third more or less changes little.

/// The most f32 numbers in a chunk's keys, values and gradients, and in a block's rows. Together they stay in L2.
const CHUNK_FLOATS: usize = 96 << 10;
const BLOCK_FLOATS: usize = 36 << 10;
/// The bounds on a block's rows.
const SHORTEST_BLOCK: usize = 32;
const LONGEST_BLOCK: usize = 128;
/// Chunks shrink until each thread has this many. Under a causal mask the first takes twice as long as the mean.
pub(super) const CHUNKS_PER_THREAD: usize = 3;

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

pub(super) struct Plan<'a> {
    pub attention: &'a Attention<View<'a>>,
    pub threads: usize,
    /// The visible pairs of all heads.
    pub pairs: f64,
    /// The keys in the widest panel, and the most panels in a chunk.
    pub panel_keys: usize,
    pub chunk_panels: usize,
    /// The most rows in a block.
    pub block_rows: usize,
    /// Under a block mask, the keys of a chunk and the rows of a block, which keep within its own.
    aligned: Option<[usize; 2]>,
    lanes: usize,
}

impl<'a> Plan<'a> {
    pub(super) fn new(attention: &'a Attention<View<'a>>, machine: Machine) -> Self {
        let (problem, panel_keys) = (attention.problem(), machine.lanes * machine.panel_vectors);
        let (mut pairs, mut longest) = (0.0, 0);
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
        Self {
            attention,
            threads: machine.threads_for(padded_pairs * (problem.kv_heads() * work_per_pair(problem)) as f64),
            pairs: pairs * problem.kv_heads() as f64,
            panel_keys,
            chunk_panels: most_panels.min(longest.div_ceil(panel_keys)).max(1),
            block_rows,
            aligned,
            lanes: machine.lanes,
        }
    }

    /// A sequence's keys may be cut at multiples of this, at little cost.
    pub(super) fn key_step(&self) -> usize {
        let panels = if self.attention.problem().options().deterministic { self.chunk_panels } else { 1 };
        self.aligned.map_or(panels * self.panel_keys, |[keys, _]| keys)
    }

    /// Those in which any query sees a key.
    pub(super) fn jobs(&self) -> impl Iterator<Item = Job> {
        let kv_heads = self.attention.problem().kv_heads();
        let firsts = self.attention.sequences().map(|sequence| self.job(seen_keys(&sequence), sequence));
        firsts
            .filter(|first| first.chunks.count() > 0)
            .flat_map(move |first| (0..kv_heads).map(move |index| first.of_head(index)))
    }

    /// Likewise, or under `indices` one for each query. Each holds all keys of its rows.
    pub(super) fn jobs_by_rows(&self) -> Box<dyn Iterator<Item = Job> + Send + '_> {
        match Lists::of(self.attention) {
            Some(lists) => Box::new(ListedJob::all(self, lists).flat_map(|job| job.by_query(self))),
            None => Box::new(self.jobs()),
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
        Job { head, chunks: Parts::of(keys, chunk_keys), blocks: Parts::of(rows, block_rows) }
    }
}

/// One KV head of one sequence.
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
    /// From the job of the first KV head, that of another.
    pub(super) fn of_head(&self, kv_head: usize) -> Self {
        Self { head: self.head.after(kv_head), ..self.clone() }
    }

    /// The rows that see any of `keys`.
    #[inline]
    pub(super) fn rows_seeing(&self, keys: &Range<usize>) -> Range<usize> {
        self.head.rows_of(&queries_seeing(&self.head.sequence, keys))
    }

    pub(super) fn blocks_seeing(&self, chunk: usize) -> Range<usize> {
        self.blocks.touching(&self.rows_seeing(&self.chunks.get(chunk)))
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
    use crate::backward::tile::Panel;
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
            let job = plan.jobs().next().unwrap();
            prop_assert!(job.chunks.length <= plan.chunk_panels * plan.panel_keys && job.blocks.length <= plan.block_rows);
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
        assert!(plan.threads == 16 && plan.jobs().next().unwrap().chunks.count() >= 32);
    }
}
