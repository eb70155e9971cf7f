//! The producer warps, which hand out tiles and load them by TMA.

use heedful_ptx::instruction::WARPGROUP_WARPS;
use heedful_ptx::pipeline::Ring;
use heedful_ptx::tile::{SharedTile, TileLayout, WARPGROUP_ROWS};
use heedful_ptx::{Kernel, Val};

use super::Forward;
use super::job::Job;
use super::launch::Call;
use crate::kernels::hopper::block::{Jobs, Source};
use crate::kernels::schedule::Shares;
use crate::kernels::sequences::Side;

/// What passes from the producer to the consumers.
#[derive(Clone, Copy)]
pub(super) struct Pipes<'k> {
    pub jobs: Jobs<'k>,
    /// Each 64 rows of a tile, dealt in turn.
    pub queries: Ring<'k>,
    /// A tile's blocks, from the last to the first.
    pub keys: Ring<'k>,
    pub values: Ring<'k>,
}

impl<'k> Pipes<'k> {
    pub(super) fn new(k: &'k Kernel, kernel: &Forward, call: &Call<'k>) -> Self {
        let tiling = kernel.tiling;
        let query_stages = tiling.query_stages * tiling.row_groups();
        let [queries, keys, values] = [
            (WARPGROUP_ROWS, kernel.width, query_stages),
            (tiling.keys, kernel.width, tiling.stages),
            (tiling.keys, kernel.v_width, tiling.stages),
        ]
        .map(|(rows, columns, count)| SharedTile::reserve(k, kernel.dtype, TileLayout::new(rows, columns), count));
        Self {
            queries: Ring::new(k, queries, query_stages, tiling.slices * WARPGROUP_WARPS),
            keys: Ring::new(k, keys, tiling.stages, tiling.consumer_warps()),
            values: Ring::new(k, values, tiling.stages, tiling.consumer_warps()),
            jobs: Jobs::new(k, Job::word_count(call), tiling.consumers),
        }
    }
}

/// The producer warpgroup. Values have a warp of their own, so that a wait for room in one ring never delays the other.
pub(super) fn produce<'k>(k: &'k Kernel, kernel: &Forward, call: &Call<'k>, pipes: Pipes<'k>, warp: Val<'k, i32>) {
    k.if_(warp.eq(0).uniform(), || lead(k, kernel, call, pipes));
    k.if_(warp.eq(1).uniform(), || {
        let values = pipes.values.writer();
        pipes.jobs.follow(|words| {
            let job @ Job { tile, span, .. } = Job::from_words(call, kernel.tiling.shape(), &words);
            job.for_each_block(tile.last_key, |block| {
                call.cache.load(&values, &call.common.v, &span, tile.kv_head, block.key)
            });
        });
    });
}

/// Draws tiles, announces them, and loads their queries and keys.
fn lead<'k>(k: &'k Kernel, kernel: &Forward, call: &Call<'k>, pipes: Pipes<'k>) {
    let (tiling, shape, common) = (kernel.tiling, kernel.tiling.shape(), &call.common);
    let (queries, keys) = (pipes.queries.writer(), pipes.keys.writer());
    let splits = call.splits.map_or(k.value(1), |splits| splits.count);
    let shares = Shares { splits, alignment: call.cache.alignment() };

    pipes.jobs.lead(Source::Own(common.counter), common.queue.tiles * splits, |index, announce| {
        let (tile, span) = common.schedule.tile(&common.queue, index, shape, shares, |entry, tile| {
            let (span, own_tile) = call.batch.find(Side::Queries, entry, tile, common.schedule.queries(shape));
            (span.sequence, own_tile, span)
        });
        let has_rows = if kernel.features.ragged { tile.query.lt(span.sequence.q_len) } else { k.value(true) };
        k.if_(has_rows.uniform(), || {
            let job = Job { call, shape, tile, span }.trimmed();
            announce(&job.words());
            let load_keys = |key| call.cache.load(&keys, &common.k, &span, tile.kv_head, key);
            let corners = || {
                (0..tiling.row_groups())
                    .map(|group| job.corner(&common.q, k.value((group * WARPGROUP_ROWS) as i32), WARPGROUP_ROWS))
            };
            if tiling.query_stages == 1 {
                // These have no room until the last tile's final product, and are needed right after it.
                corners().for_each(|corner| queries.prefetch(common.q.map, &corner));
            }
            load_keys(job.tile.last_key);
            corners().for_each(|corner| queries.next().load(common.q.map, &corner, None));
            job.for_each_block(job.opening_block().next, |block| load_keys(block.key));
        });
    });
}
