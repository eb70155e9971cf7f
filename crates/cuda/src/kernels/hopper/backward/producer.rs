//! The producer warps, which hand out tiles of keys, and load them and the queries that they meet.

use heedful_ptx::instruction::WARPGROUP_WARPS;
use heedful_ptx::pipeline::Ring;
use heedful_ptx::tile::{Adder, SharedTile, WARPGROUP_ROWS};
use heedful_ptx::{Kernel, Val};

use super::Backward;
use super::launch::Tensors;
use super::tiling::CONSUMERS;
use crate::GradientTiling;
use crate::kernels::backward::{BackwardJob, BackwardParams};
use crate::kernels::persistent::jobs::{JobQueue, JobSource};
use crate::kernels::persistent::maps::Bound;
use crate::kernels::visibility::WindowQueue;

/// So that a warpgroup may write one block's dS while the other still reads the last one's.
const EXCHANGE_STAGES: u32 = 2;

/// What passes between the warps.
#[derive(Clone, Copy)]
pub(super) struct Pipelines<'a, 'k> {
    pub jobs: JobQueue<'k, BackwardJob<'a, 'k>>,
    pub keys: Ring<'k>,
    pub values: Ring<'k>,
    /// With their statistics.
    pub queries: Ring<'k>,
    pub douts: Ring<'k>,
    /// A block's dS, a row for each query and a panel for each consumer.
    pub ds: Ring<'k>,
    pub adder: Adder<'k>,
    /// A block's bias, if it is tiled.
    pub bias: Option<Ring<'k>>,
    /// Which blocks to visit, if the kernel skips some.
    pub windows: Option<WindowQueue<'k>>,
}

impl<'a, 'k> Pipelines<'a, 'k> {
    pub(super) fn new(k: &'k Kernel, kernel: &Backward, params: &'a BackwardParams<'k>) -> Self {
        let (tiling, tiles, warps) = (kernel.tiling, kernel.query_tiles(), CONSUMERS * WARPGROUP_WARPS);
        let [keys, values, queries, douts, ds] = [
            (kernel.dtypes.k, tiling.keys(), kernel.width, 1),
            (kernel.dtypes.v, tiling.keys(), kernel.v_width, 1),
            (kernel.dtypes.q, tiling.queries, kernel.width, tiling.stages),
            (kernel.dtypes.out, tiling.queries, kernel.v_width, tiling.stages),
            (kernel.dtypes.q, tiling.queries, CONSUMERS * WARPGROUP_ROWS, EXCHANGE_STAGES),
        ]
        .map(|(dtype, rows, columns, count)| SharedTile::reserve(k, dtype, rows, columns, count));
        let bias = kernel
            .features
            .tiled_bias
            .then(|| SharedTile::reserve(k, kernel.dtypes.q, tiling.queries, tiling.keys(), tiling.stages));
        let followers = warps + if params.visibility.skips() { 3 } else { 1 };
        Self {
            adder: Adder::reserve(k, tiles.share().0 * tiles.share().1, warps),
            keys: Ring::new(k, keys, 1, warps),
            values: Ring::new(k, values, 1, warps),
            queries: Ring::new(k, queries, tiling.stages, warps).with_sidecar(tiles.stat_bytes()),
            douts: Ring::new(k, douts, tiling.stages, warps),
            ds: Ring::exchange(k, ds, EXCHANGE_STAGES, warps),
            jobs: JobQueue::new(k, params, followers),
            bias: bias.map(|bias| Ring::new(k, bias, tiling.stages, warps)),
            // The warp that loads keys needs none.
            windows: params.visibility.skips().then(|| WindowQueue::new(k, followers - 1)),
        }
    }
}

/// The producer warpgroup. Keys have a warp of their own, so that a tile's first queries need not wait for them.
/// In a kernel that skips blocks, the leading warp only scouts, and the last two load in its place.
pub(super) fn produce<'a, 'k>(
    params: &'a BackwardParams<'k>,
    tensors @ Tensors { maps, cache, .. }: &Tensors<'k>,
    pipelines: Pipelines<'a, 'k>,
    warp: Val<'k, i32>,
) {
    let (k, common) = (warp.kernel(), &params.common);
    let lead = |work: &dyn Fn(BackwardJob<'a, 'k>)| {
        pipelines.jobs.lead(JobSource::InOrder(common.dq_accum.counter), common.queue.tiles, |index, announce| {
            BackwardJob::find(params, index, |job| {
                announce(job);
                work(job);
            });
        });
    };
    k.if_(warp.eq(0).uniform(), || match pipelines.windows.map(WindowQueue::sender) {
        Some(send) => lead(&|job| send(&job.scan().expect("the kernel skips blocks"))),
        None => lead(&block_loader(k, tensors, pipelines, Loads::All)),
    });
    k.if_(warp.eq(1).uniform(), || {
        let rings = [(pipelines.keys.writer(), maps.k), (pipelines.values.writer(), maps.v)];
        pipelines.jobs.follow(|job @ BackwardJob { span, key, .. }| {
            let kv_head = job.kv_head();
            // These have no room until the last tile's final product, and are needed right after it.
            rings.iter().for_each(|(ring, from)| cache.prefetch(ring, from, &span, kv_head, key));
            rings.iter().for_each(|(ring, from)| cache.load(ring, from, &span, kv_head, key));
        });
    });
    if pipelines.windows.is_some() {
        // One warp has too few registers for the windows and both.
        for (own, loads) in [(2, Loads::Queries), (3, Loads::Others)] {
            k.if_(warp.eq(own).uniform(), || pipelines.jobs.follow(block_loader(k, tensors, pipelines, loads)));
        }
    }
}

/// What a warp loads for each block of queries.
#[derive(Clone, Copy, PartialEq)]
enum Loads {
    /// Q and the row statistics.
    Queries,
    /// dO and the bias.
    Others,
    All,
}

/// What loads a job's blocks of queries.
fn block_loader<'a, 'k>(
    k: &'k Kernel,
    &Tensors { maps, bias, .. }: &Tensors<'k>,
    pipelines: Pipelines<'a, 'k>,
    loads: Loads,
) -> impl Fn(BackwardJob<'a, 'k>) + use<'a, 'k> {
    let (queries, douts) = (pipelines.queries.writer(), pipelines.douts.writer());
    let (bias, windows) =
        (pipelines.bias.map(|ring| ring.writer()).zip(bias), pipelines.windows.map(WindowQueue::receiver));
    move |job @ BackwardJob { params, span, .. }| {
        job.for_each_block(windows.as_deref(), |block| {
            let first = [span.batch, span.first_row + block.query, block.head];
            let bound = Bound { rows: k.value(params.tiles.queries as i32), wanted: span.sequence.q_len - block.query };
            let bound = params.batch.is_ragged().then_some(bound);
            if loads != Loads::Others {
                let stats = params.common.dq_accum.stats(params.tiles, block.record);
                queries.next().load(maps.q.map, &maps.q.corner(first, bound), Some(stats));
            }
            if loads != Loads::Queries {
                pipelines.windows.iter().for_each(|windows| windows.loaded.advance());
                douts.next().load(maps.dout.map, &maps.dout.corner(first, bound), None);
                if let Some((ring, from)) = &bias {
                    ring.next().load_from(job.key, from.map, &from.corner(first, None));
                }
            }
        });
    }
}
