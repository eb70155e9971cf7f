//! The warps that hand out a forward pass's tiles, and load them.

use heedful_ptx::pipeline::{Ring, Swap};
use heedful_ptx::tile::{SharedTile, TileImage};
use heedful_ptx::{Kernel, Val};

use super::inputs::Inputs;
use super::jobs::{JobQueue, JobSource};
use crate::kernels::forward::{ForwardJob, ForwardParams};
use crate::kernels::visibility::WindowQueue;
use crate::{Forward, ForwardTiling};

/// The sizes of a kernel's [`Pipelines`], and how many warps read each.
#[derive(Clone, Copy)]
pub(crate) struct RingSizes {
    /// 2 if a pair of CTAs has half of a tile's rows each, and else 1.
    pub row_parts: u32,
    /// The rows of a stage of queries. A CTA's part of a tile takes a whole number of stages.
    pub query_rows: u32,
    pub query_stages: u32,
    pub query_readers: u32,
    /// The rows of a stage of keys or values.
    pub keys: u32,
    pub stages: u32,
    pub readers: u32,
    pub job_readers: u32,
}

/// The stages of a ring of values, and how many warps read each.
#[derive(Clone, Copy)]
pub(crate) struct ValueRing {
    pub shape: [u32; 2],
    /// Whether they are [dense images](TileImage::dense).
    pub is_dense: bool,
    pub stages: u32,
    pub readers: u32,
}

/// What passes from the producer to the consumers.
#[derive(Clone, Copy)]
pub(crate) struct Pipelines<'a, 'k> {
    pub jobs: JobQueue<'k, ForwardJob<'a, 'k>>,
    /// A tile's rows, from the top.
    pub queries: Ring<'k>,
    /// A tile's blocks, from the last to the first.
    pub keys: Ring<'k>,
    pub values: Ring<'k>,
    /// A block's bias, if it is tiled.
    pub bias: Option<Ring<'k>>,
    /// Which blocks to visit, if the kernel skips some.
    pub windows: Option<WindowQueue<'k>>,
    /// The number of each tile that is drawn, if a pair of CTAs shares it.
    pub draws: Option<Swap<'k>>,
    rings: RingSizes,
}

impl<'a, 'k> Pipelines<'a, 'k> {
    pub(crate) fn new<T: ForwardTiling>(
        k: &'k Kernel,
        kernel: &Forward<T>,
        rings: RingSizes,
        params: &'a ForwardParams<'k>,
    ) -> Self {
        let values = ValueRing {
            shape: [rings.keys, kernel.v_width],
            is_dense: false,
            stages: rings.stages,
            readers: rings.readers,
        };
        Self::with_values(k, kernel, rings, values, params)
    }

    /// For a kernel whose values do not pass as its keys do.
    pub(crate) fn with_values<T: ForwardTiling>(
        k: &'k Kernel,
        kernel: &Forward<T>,
        rings: RingSizes,
        value_ring: ValueRing,
        params: &'a ForwardParams<'k>,
    ) -> Self {
        let [queries, keys] = [
            (kernel.dtypes.q, rings.query_rows, kernel.width, rings.query_stages),
            (kernel.dtypes.k, rings.keys, kernel.width, rings.stages),
        ]
        .map(|(dtype, rows, columns, count)| SharedTile::reserve(k, dtype, rows, columns, count));
        let ValueRing { shape: [rows, columns], stages, .. } = value_ring;
        let values = if value_ring.is_dense {
            TileImage::dense(rows, columns).reserve(k, stages)
        } else {
            SharedTile::reserve(k, kernel.dtypes.v, rows, columns, stages)
        };
        let bias = kernel
            .features
            .tiled_bias
            .then(|| SharedTile::reserve(k, kernel.dtypes.q, params.shape.rows, rings.keys, rings.stages));
        let followers = rings.job_readers + if params.visibility.skips() { 2 } else { 1 };
        Self {
            queries: Ring::new(k, queries, rings.query_stages, rings.query_readers),
            keys: Ring::new(k, keys, rings.stages, rings.readers),
            values: Ring::new(k, values, value_ring.stages, value_ring.readers),
            jobs: JobQueue::new(k, params, followers),
            bias: bias.map(|bias| Ring::new(k, bias, rings.stages, rings.readers)),
            windows: params.visibility.skips().then(|| WindowQueue::new(k, followers)),
            draws: None,
            rings,
        }
    }
}

/// The producer warpgroup. Values have a warp of their own, so that a wait for room in one ring never delays the other.
/// In a kernel that skips blocks, the leading warp only scouts, and a third loads in its place.
pub(crate) fn produce<'a, 'k>(
    params: &'a ForwardParams<'k>,
    inputs: &impl Inputs<'k>,
    pipelines: Pipelines<'a, 'k>,
    warp: Val<'k, i32>,
) {
    let k = warp.kernel();
    let lead = |work: &dyn Fn(ForwardJob<'a, 'k>)| {
        let tiles = params.common.queue.tiles * params.split_count();
        let counter = inputs.counter();
        let source = pipelines.draws.map_or(JobSource::CounterIfGiven(counter), |it| JobSource::InPairs(counter, it));
        pipelines.jobs.lead(source, tiles, |index, announce| {
            ForwardJob::find(params, index, inputs.alignment(), |mut job| {
                if pipelines.rings.row_parts > 1 {
                    job.tile.query = job.query(k.rank_in_cluster() * (params.shape.rows / 2) as i32);
                }
                announce(job);
                work(job);
            });
        });
    };
    k.if_(warp.eq(0).uniform(), || {
        match pipelines.windows.map(WindowQueue::sender) {
            Some(send) => lead(&|job| send(&job.scan().expect("the kernel skips blocks"))),
            None => lead(&key_loader(k, inputs, pipelines)),
        }
        if pipelines.draws.is_some() {
            // What the other warps need is then not kept through this warp's loop, where it would spill.
            k.exit();
        }
    });
    k.if_(warp.eq(1).uniform(), || {
        let (values, windows) = (pipelines.values.writer(), pipelines.windows.map(WindowQueue::receiver));
        pipelines.jobs.follow(|job| {
            job.blocks(windows.as_deref()).for_each(|block| inputs.load_values(&values, &job, block.key));
        });
    });
    if pipelines.windows.is_some() {
        k.if_(warp.eq(2).uniform(), || pipelines.jobs.follow(key_loader(k, inputs, pipelines)));
    }
}

/// What loads a job's queries, keys and bias.
fn key_loader<'a, 'k, I: Inputs<'k>>(
    k: &'k Kernel,
    &inputs: &I,
    pipelines: Pipelines<'a, 'k>,
) -> impl Fn(ForwardJob<'a, 'k>) + use<'a, 'k, I> {
    let (queries, keys) = (pipelines.queries.writer(), pipelines.keys.writer());
    let (bias, windows) =
        (pipelines.bias.map(|ring| ring.writer()).zip(inputs.bias()), pipelines.windows.map(WindowQueue::receiver));
    let RingSizes { row_parts, query_rows, query_stages, .. } = pipelines.rings;
    move |job| {
        let stages_per_tile = job.params.shape.rows / row_parts / query_rows;
        let load_keys = |key| inputs.load_keys(&keys, &job, key);
        let finish_block = |key| {
            pipelines.windows.iter().for_each(|windows| windows.loaded.advance());
            if let Some((ring, from)) = &bias {
                ring.next().load_from(
                    key,
                    from.map,
                    &from.corner([job.span.batch, job.tile.query, job.first_head()], None),
                );
            }
        };
        let corner = |stage: u32| inputs.queries().corner(&job, k.value((stage * query_rows) as i32), query_rows);
        let corners = |first| (first..stages_per_tile).map(corner);
        // These have no room until the last tile's final product, and are needed right after it.
        corners(query_stages - stages_per_tile).for_each(|corner| queries.prefetch(inputs.queries().map, &corner));
        let blocks = job.blocks(windows.as_deref());
        load_keys(blocks.opening_key);
        corners(0).for_each(|corner| queries.next().load(inputs.queries().map, &corner, None));
        finish_block(blocks.opening_key);
        blocks.for_each_from(blocks.opening().next, |block| {
            load_keys(block.key);
            finish_block(block.key);
        });
    }
}
