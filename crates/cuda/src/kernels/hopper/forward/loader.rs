//! The producer warps, which hand out tiles and load them by TMA.

use heedful_ptx::instruction::WARPGROUP_WARPS;
use heedful_ptx::pipeline::Ring;
use heedful_ptx::tile::{SharedTile, TileLayout, WARPGROUP_ROWS};
use heedful_ptx::{Kernel, Val};

use super::Forward;
use super::launch::Tensors;
use crate::kernels::forward::{Call, Job};
use crate::kernels::hopper::block::{Jobs, Source};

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
pub(super) fn produce<'k>(
    kernel: &Forward,
    call: &Call<'k>,
    tensors: &Tensors<'k>,
    pipes: Pipes<'k>,
    warp: Val<'k, i32>,
) {
    let k = warp.kernel();
    k.if_(warp.eq(0).uniform(), || lead(k, kernel, call, tensors, pipes));
    k.if_(warp.eq(1).uniform(), || {
        let values = pipes.values.writer();
        pipes.jobs.follow(|words| {
            let job @ Job { tile, span, .. } = Job::from_words(call, &words);
            job.for_each_block(tile.last_key, |block| {
                tensors.cache.load(&values, &tensors.maps.v, &span, tile.kv_head, block.key)
            });
        });
    });
}

/// Draws tiles, announces them, and loads their queries and keys.
fn lead<'k>(k: &'k Kernel, kernel: &Forward, call: &Call<'k>, Tensors { maps, cache }: &Tensors<'k>, pipes: Pipes<'k>) {
    let (tiling, queries, keys) = (kernel.tiling, pipes.queries.writer(), pipes.keys.writer());
    pipes.jobs.lead(Source::Own(maps.counter), call.common.queue.tiles * call.split_count(), |index, announce| {
        Job::find(call, index, cache.alignment(), |job| {
            announce(&job.words());
            let load_keys = |key| cache.load(&keys, &maps.k, &job.span, job.tile.kv_head, key);
            let corner = |group: u32| maps.q.corner(&job, k.value((group * WARPGROUP_ROWS) as i32), WARPGROUP_ROWS);
            let corners = || (0..tiling.row_groups()).map(corner);
            if tiling.query_stages == 1 {
                // These have no room until the last tile's final product, and are needed right after it.
                corners().for_each(|corner| queries.prefetch(maps.q.map, &corner));
            }
            load_keys(job.tile.last_key);
            corners().for_each(|corner| queries.next().load(maps.q.map, &corner, None));
            job.for_each_block(job.opening_block().next, |block| load_keys(block.key));
        });
    });
}
