//! The indexer. Queries go by in strips: one kernel ranks a strip's keys, and another lists the best.

use heedful_core::{DType, Extra, Indexer, Result};

use super::builder::PlanBuilder;
use super::{Plan, Step};
use crate::kernel::THREADS;
use crate::{BufferView, Gpu, Kernel};

/// The ranks of a strip, unless one query has more.
const STRIP_RANKS: usize = 8 << 20;

impl Plan {
    /// Plans [`Gpu::indexer`].
    pub fn indexer(gpu: &Gpu, indexer: &Indexer<BufferView>, out: &BufferView) -> Result<Self> {
        indexer.check_output(out)?;
        let (attention, options, mut builder) = (indexer.attention(), indexer.options(), PlanBuilder::new(gpu));
        let problem = attention.problem();
        gpu.check_lengths(problem)?;
        let (slots, channels) = (problem.kv_len(), problem.heads() * problem.head_dim());
        // One workgroup goes through all of these.
        let (longest, most) = (slots.max(options.top).max(channels), 4 * gpu.profile().round_elements);
        if longest > most {
            let reason =
                format!("the indexer has {longest} keys or channels for a query, and its kernels take at most {most}");
            return Err(gpu.unsupported(reason));
        }
        if indexer.shape().contains(&0) {
            return builder.finish();
        }

        // A tile is one query, and is numbered as `tile_at` in `attention/sequences.wgsl` does.
        let tiles = problem.q_len() + if problem.has(Extra::CuSeqlensQ) { problem.sequences() + 1 } else { 0 };
        let (all, blocks) = (problem.batch() * tiles, slots.div_ceil(THREADS));
        let strip = (STRIP_RANKS / slots.max(1)).clamp(1, all);
        let ranks = gpu.zeros("the indexer's scores", DType::I32, [1, 1, strip, slots])?;
        let (q, k) = (builder.readable(attention.q())?, builder.readable(attention.k())?);
        for first in (0..all).step_by(strip) {
            let count = strip.min(all - first);
            let scores = Step::new(Kernel::Indexer, count * blocks, (4 * THREADS * channels) as f64);
            for step in [scores, Step::by_element(Kernel::TopK, count * THREADS, 5 * blocks + 1)] {
                let step = step.quads("q", &q).quads("k", &k).extras(attention.extras()).band(problem);
                builder.push(
                    step.tensor("weights", indexer.weights())
                        .tensor("k_scale", options.k_scale.as_ref())
                        .tensor("q_start", options.q_start.as_ref())
                        .tensor("ranks", &ranks)
                        .tensor("out", out)
                        .count("sequences", problem.sequences())
                        .count("slots", slots)
                        .count("group_size", 1)
                        .count("tiles", tiles)
                        .count("round", 0)
                        .count("round_length", slots)
                        .count("strip_start", first)
                        .count("top", options.top)
                        .count("compress_ratio", if options.causal { options.compress_ratio } else { 0 }),
                );
            }
        }
        builder.finish()
    }
}
