//! What the steps of both passes share: their limits, their jobs, and the arguments that describe the call.

use heedful_core::{Attention, DType, Extra, Problem, Result, Tensor};

use super::Step;
use super::builder::PlanBuilder;
use super::step::reach;
use crate::kernel::KEYS;
use crate::{BufferView, Gpu, Kernel, KernelKind, Tiling};

/// Keeps a position plus the reach of a window within an i32.
const LONGEST: usize = (1 << 29) - 1;

/// With no more queries, a product in f32 is summed in short pieces, for a quarter more operations. One long sum rounds
/// over twice as much as a library's product with a vector does.
const FEW_QUERIES: usize = 8;

/// The largest `index_block` that a deterministic call walks in full over a shorter cache. Models have at most 128.
const LARGEST_INVARIANT_BLOCK: usize = 4096;

impl Gpu {
    /// Fails if a call on dense tensors of these sizes is past the adapter's limits.
    #[doc(hidden)]
    pub fn check_supports(&self, problem: &Problem) -> Result<()> {
        let dtypes = problem.dtypes();
        let tensors = [
            ("q", dtypes.q, [problem.batch(), problem.q_len(), problem.heads(), problem.head_dim()]),
            ("k", dtypes.k, problem.dk_shape()),
            ("v", dtypes.v, problem.dv_shape()),
            ("out", dtypes.out, problem.out_shape()),
        ];
        for (name, dtype, shape) in tensors {
            self.check_bytes(name, shape.into_iter().fold(dtype.size() as u128, |bytes, size| bytes * size as u128))?;
        }
        self.check_lengths(problem)
    }

    pub(super) fn check_lengths(&self, problem: &Problem) -> Result<()> {
        match problem.q_len().max(problem.kv_len()) {
            ..=LONGEST => Ok(()),
            length => Err(self.unsupported(format!("a length is {length}, and its kernels take at most {LONGEST}"))),
        }
    }
}

/// The inputs of a call, with q, k and v in a form that the kernels can read.
pub(super) struct AttentionInputs<'a> {
    attention: &'a Attention<BufferView>,
    qkv: [BufferView; 3],
}

/// How one kernel's work falls to workgroups.
pub(super) struct Jobs {
    tiling: Tiling,
    /// Of one batch entry and KV head.
    tiles: usize,
    slices: usize,
    pub splits: usize,
    pub count: usize,
    /// The most keys, or rows, that stream by one.
    pub streamed: usize,
    round_length: usize,
}

impl Jobs {
    /// Split-K: spreads what streams by each job over several.
    pub(super) fn split(&mut self, splits: usize) {
        (self.splits, self.count, self.streamed) = (splits, self.count * splits, self.streamed.div_ceil(splits));
    }

    /// The launches that it takes.
    pub(super) fn rounds(&self) -> usize {
        self.streamed.div_ceil(self.round_length).max(1)
    }

    /// What rounds hand on is f32.
    pub(super) fn dtype(&self) -> DType {
        if self.rounds() > 1 { DType::F32 } else { self.tiling.dtype.dtype() }
    }
}

impl<'a> AttentionInputs<'a> {
    pub(super) fn new(builder: &mut PlanBuilder<'_>, attention: &'a Attention<BufferView>) -> Result<Self> {
        let q = builder.readable(attention.q())?;
        let [k, v] = [attention.k(), attention.v()].map(|cache| {
            if attention.problem().record().is_some() { Ok(cache.clone()) } else { builder.readable(cache) }
        });
        let qkv = [q, k?, v?];
        Ok(Self { attention, qkv })
    }

    pub(super) fn problem(&self) -> &Problem {
        self.attention.problem()
    }

    /// The slots for which an entry of `indices` stands. More than there are would name no other, but they do
    /// move the next entries within their tiles.
    fn index_block(&self) -> usize {
        let options = self.problem().options();
        let least = if options.deterministic { LARGEST_INVARIANT_BLOCK } else { 1 };
        options.index_block.get().min(self.problem().kv_len().max(least))
    }

    /// Counts as `tile_at` in `attention/sequences.wgsl` does.
    pub(super) fn jobs(&self, gpu: &Gpu, kind: KernelKind) -> Jobs {
        let problem = self.problem();
        let (tiling, group) = (gpu.profile().tiling(kind, problem), problem.group_size());
        let round_length = gpu.profile().round_length(problem);
        // Rounds that lie at fixed places may start that far before a tile's keys.
        let is_invariant = kind == KernelKind::Forward && problem.options().deterministic;
        let band = reach(problem).iter().sum::<usize>() + KEYS + if is_invariant { round_length } else { 0 };
        let (starts, length, size, streamed) = if kind.is_by_key() {
            (Extra::CuSeqlensK, problem.kv_len(), KEYS, problem.q_len().min(band) * group)
        } else {
            (Extra::CuSeqlensQ, problem.q_len() * group, tiling.rows, problem.kv_len().min(band))
        };
        let (entries, tiles, streamed) = match self.attention.extras().get(Extra::Indices) {
            Some(lists) => {
                let tiles = problem.q_len() * group.div_ceil(tiling.rows);
                (problem.batch(), tiles, lists.layout().shape()[3] * self.index_block())
            }
            None if problem.has(starts) => (1, length / size + problem.sequences() + 1, streamed),
            None => (problem.sequences(), length.div_ceil(size), streamed),
        };
        let slices = kind.width(problem).div_ceil(tiling.slice);
        let count = [entries, tiles, problem.kv_heads(), slices].into_iter().fold(1, usize::saturating_mul);
        Jobs { tiling, tiles, slices, splits: 1, count, streamed, round_length }
    }

    /// A step with all arguments that the kernels of both passes have.
    pub(super) fn step(&self, jobs: &Jobs, round: usize) -> Step {
        let (problem, [q, k, v]) = (self.problem(), &self.qkv);
        let channels = problem.head_dim() + problem.v_head_dim() + jobs.tiling.slice;
        // A small tile is no faster than half a large one.
        let held = if jobs.tiling.kind.is_by_key() { KEYS } else { jobs.tiling.rows.max(KEYS / 2) };
        let scores = jobs.tiling.variant.scores;
        let per_score = (2 * channels) as f64 + problem.scores().map_or(0.0, |own| Step::flops_per_score(&own));
        let flops = per_score * held as f64 * jobs.streamed.clamp(KEYS, jobs.round_length) as f64;
        let dropout = problem.dropout();
        let seed = dropout.map_or(0, |dropout| dropout.seed);

        let step = Step::new(Kernel::Attention(jobs.tiling), jobs.count, flops).quads("q", q);
        let with_cache = |step: Step, (name, cache)| {
            if problem.record().is_some() { step.tensor(name, cache) } else { step.quads(name, cache) }
        };
        [("k", k), ("v", v)]
            .into_iter()
            .fold(step, with_cache)
            .band(problem)
            .count("index_block", self.index_block())
            .count("sequences", problem.sequences())
            .count("slots", problem.kv_len())
            .count("group_size", problem.group_size())
            .count("sums_by_quads", usize::from(problem.q_len() <= FEW_QUERIES && !problem.options().deterministic))
            .count("tiles", jobs.tiles)
            .count("slices", jobs.slices)
            .count("splits", jobs.splits)
            .count("round", round)
            .count("round_length", jobs.round_length)
            .functions(scores.as_deref(), &problem.options())
            .extras(self.attention.extras())
            .float("scale", problem.scale())
            .float("dropout_gain", dropout.map_or(1.0, |dropout| dropout.gain))
            .bits("dropout_threshold", dropout.map_or(0, |dropout| dropout.threshold))
            .bits("seed_low", seed as u32)
            .bits("seed_high", (seed >> 32) as u32)
    }
}
