//! The producer warps, which hand out tiles of keys, and load them and the queries that they meet.

use heedful_ptx::instruction::WARPGROUP_WARPS;
use heedful_ptx::pipeline::Ring;
use heedful_ptx::tile::{SharedTile, panel_columns};
use heedful_ptx::{Kernel, Val};

use super::Backward;
use super::courier::{Couriers, Labeller};
use super::launch::Tensors;
use super::tiling::CONSUMERS;
use crate::GradientTiling;
use crate::kernels::backward::{BackwardJob, BackwardParams};
use crate::kernels::persistent::jobs::{JobQueue, JobSource};
use crate::kernels::persistent::maps::Bound;
use crate::kernels::visibility::WindowQueue;

/// So that a consumer may write one block's dS before the last one's has been read.
const EXCHANGE_STAGES: u32 = 2;

const BIAS_STAGES: u32 = 2;

/// What a CTA may have, less its barriers and messages.
const SHARED_BYTES: u32 = (227 << 10) - 640;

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
    pub couriers: Option<Couriers<'k>>,
    /// A block's bias, if it is tiled.
    pub bias: Option<Ring<'k>>,
    /// Which blocks to visit, if the kernel skips some.
    pub windows: Option<WindowQueue<'k>>,
}

impl<'a, 'k> Pipelines<'a, 'k> {
    pub(super) fn new(k: &'k Kernel, kernel: &Backward, params: &'a BackwardParams<'k>) -> Self {
        let Backward { dtypes, width, v_width, tiling, .. } = *kernel;
        let (tiles, warps) = (kernel.query_tiles(), CONSUMERS * WARPGROUP_WARPS);
        let reserve = |dtype, rows, columns, count| SharedTile::reserve(k, dtype, rows, columns, count);
        let keys = reserve(dtypes.k, tiling.keys(), width, 1);
        let values = reserve(dtypes.v, tiling.keys(), v_width, 1);
        let ds = reserve(dtypes.q, tiling.queries, tiling.keys(), EXCHANGE_STAGES);
        let bias = kernel.features.tiled_bias.then(|| reserve(dtypes.q, tiling.queries, tiling.keys(), BIAS_STAGES));
        let outbox_bytes = if tiling.couriers { tiles.dq_bytes() } else { 0 };
        let (query_stages, dout_stages) = stages(kernel, SHARED_BYTES - k.shared_bytes() - outbox_bytes);
        let queries = reserve(dtypes.q, tiling.queries, width, query_stages);
        let douts = reserve(dtypes.out, tiling.queries, v_width, dout_stages);
        let followers = warps + if params.visibility.skips() { 3 } else { 1 };
        Self {
            couriers: tiling.couriers.then(|| Couriers::new(k, tiles)),
            keys: Ring::new(k, keys, 1, warps),
            values: Ring::new(k, values, 1, warps),
            queries: Ring::new(k, queries, query_stages, warps).with_sidecar(tiles.stat_bytes()),
            douts: Ring::new(k, douts, dout_stages, warps),
            ds: Ring::exchange(k, ds, EXCHANGE_STAGES, warps),
            jobs: JobQueue::new(k, params, followers),
            bias: bias.map(|bias| Ring::new(k, bias, BIAS_STAGES, warps)),
            // The warp that loads keys needs none.
            windows: params.visibility.skips().then(|| WindowQueue::new(k, followers - 1)),
        }
    }
}

/// The most stages of Q and of dO that fit in so many `bytes`. dO is held for less time, and so gives way first.
fn stages(kernel: &Backward, bytes: u32) -> (u32, u32) {
    let (Backward { dtypes, width, v_width, tiling, .. }, stats) = (kernel, kernel.query_tiles().stat_bytes());
    let [q, dout] =
        [width, v_width].map(|it| it.next_multiple_of(panel_columns(dtypes.q)) * tiling.queries * dtypes.q.bytes());
    let mut choices = (2..=tiling.stages).rev().flat_map(|stages| [(stages, stages), (stages, stages - 1)]);
    choices.find(|(queries, douts)| queries * (q + stats) + douts * dout <= bytes).unwrap_or((2, 1))
}

/// The producer warpgroup. Keys have a warp of their own, so that a tile's first queries need not wait for them.
/// In a kernel that skips blocks, the leading warp only scouts, and the last two load in its place. In others
/// those may be couriers.
pub(super) fn produce<'a, 'k>(
    params: &'a BackwardParams<'k>,
    tensors @ Tensors { maps, cache, .. }: &Tensors<'k>,
    pipelines: Pipelines<'a, 'k>,
    warp: Val<'k, i32>,
) {
    let (k, common) = (warp.kernel(), &params.common);
    let jobs = params.pieces.map_or(common.queue.tiles, |pieces| pieces.jobs);
    let lead = |work: &dyn Fn(BackwardJob<'a, 'k>)| {
        pipelines.jobs.lead(JobSource::InOrder(common.dq_accum.counter), jobs, |index, announce| {
            BackwardJob::find(params, index, |job| {
                announce(job);
                work(job);
            });
        });
    };
    k.if_(warp.eq(0).uniform(), || match pipelines.windows.map(WindowQueue::sender) {
        Some(send) => lead(&|job| send(&job.scan().expect("the kernel skips blocks"))),
        None => {
            let labeller = pipelines.couriers.map(|couriers| couriers.labeller(k));
            lead(&block_loader(k, tensors, pipelines, Loads::All, labeller.as_ref()));
            labeller.into_iter().for_each(Labeller::finish);
        }
    });
    k.if_(warp.eq(1).uniform(), || {
        // V is free first.
        let rings = [(pipelines.values.writer(), maps.v), (pipelines.keys.writer(), maps.k)];
        pipelines.jobs.follow(|job @ BackwardJob { span, key, .. }| {
            let kv_head = job.kv_head();
            // These have no room until the last tile's final products, and are needed right after them.
            rings.iter().for_each(|(ring, from)| cache.prefetch(ring, from, &span, kv_head, key));
            rings.iter().for_each(|(ring, from)| cache.load(ring, from, &span, kv_head, key));
        });
    });
    if let Some(couriers) = pipelines.couriers {
        k.if_(warp.ge(2).uniform(), || couriers.run(params, warp - 2));
    }
    if pipelines.windows.is_some() {
        // One warp has too few registers for the windows and both.
        for (own, loads) in [(2, Loads::Queries), (3, Loads::Others)] {
            k.if_(warp.eq(own).uniform(), || pipelines.jobs.follow(block_loader(k, tensors, pipelines, loads, None)));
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
fn block_loader<'a, 'b, 'k>(
    k: &'k Kernel,
    &Tensors { maps, bias, .. }: &Tensors<'k>,
    pipelines: Pipelines<'a, 'k>,
    loads: Loads,
    labeller: Option<&'b Labeller<'k>>,
) -> impl Fn(BackwardJob<'a, 'k>) + use<'a, 'b, 'k> {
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
            labeller.inspect(|labeller| labeller.announce(&job, block));
        });
    }
}
