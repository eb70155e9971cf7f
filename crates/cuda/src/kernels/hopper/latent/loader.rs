//! The producer for keys that lie in runs: one warp, and TMA.

use heedful_core::{Attention, DeviceView, Result};
use heedful_ptx::instruction::{TensorMapRef, WARP_THREADS};
use heedful_ptx::{Kernel, Val, arguments};

use super::shares::Work;
use super::{HALF, KEYS, Latent, Pipelines, ROWS};
use crate::kernels::forward::Grid;
use crate::kernels::persistent::maps::{GqaMap, HeadMap};
use crate::kernels::persistent::pages::{self, KvCache};
use crate::plan::{Access, PlanBuilder};
use crate::{Step, Variant};

arguments! {
    /// Each has the left half first.
    struct Maps => MapsInKernel {
        q: [GqaMap; 2],
        k: [HeadMap; 2],
    }
}

#[derive(Clone, Copy)]
pub(super) struct TmaLoader<'k> {
    maps: MapsInKernel<'k>,
    cache: KvCache<'k>,
    is_balanced: bool,
}

/// A launch, with the arguments that [`TmaLoader::declare`] takes.
pub(super) fn launch(
    builder: &mut PlanBuilder<'_>,
    attention: &Attention<DeviceView>,
    grid: &Grid,
    (variant, ctas): (Variant, u32),
) -> Result<Step> {
    let q = GqaMap::new(&builder.input(Access::TmaGqa, attention.q())?, attention.problem(), &grid.schedule, ROWS);
    let ([k], pages) = pages::plan_for(builder, attention, [attention.k()], KEYS)?;
    let mut maps = Maps { q: [q; 2], k: [k; 2] };
    [&mut maps.q[1].map, &mut maps.k[1].map].into_iter().for_each(|map| map.skip_columns(HALF));
    Ok(Step::launch(variant, ctas, &maps).and(pages))
}

impl<'k> TmaLoader<'k> {
    pub(super) fn declare(k: &'k Kernel, kernel: &Latent) -> Self {
        let (maps, cache) = (k.argument::<Maps>("maps"), KvCache::declare(k, kernel.features.ragged));
        k.if_(k.thread().eq(WARP_THREADS as i32), || {
            [maps.k[0].map, maps.q[1].map, maps.q[0].map, maps.k[1].map].into_iter().for_each(|map| map.prefetch());
        });
        Self { maps, cache, is_balanced: kernel.tiling.balanced }
    }

    /// Blocks must start at multiples of this.
    pub(super) fn alignment(&self) -> Val<'k, i32> {
        self.cache.alignment()
    }

    /// It asks for the stages in the order in which they come free.
    pub(super) fn produce<'a>(&self, work: &Work<'a, 'k>, pipelines: Pipelines<'a, 'k>, warp: Val<'k, i32>) {
        let (k, MapsInKernel { q, k: keys }) = (warp.kernel(), self.maps);
        // A team reads its keys once, and the parts should stay in L2 until they are combined.
        let hinted = |map: TensorMapRef<'k>| if self.is_balanced { map.streamed() } else { map };
        // Where tiles are too long to be handed over, Q is read for each of their many parts.
        let of_queries =
            |map: TensorMapRef<'k>| work.handover().map_or(map, |it| map.streamed_if(it.signals.counts.is_given()));
        k.if_(warp.eq(0).uniform(), || {
            let [queries, left, right] = [pipelines.queries, pipelines.left, pipelines.right].map(|ring| ring.writer());
            let [k_left, k_right] = keys.map(|it| hinted(it.map));
            work.lead(pipelines, k.value(true), |job| {
                let [q_left, q_right] = q.map(|it| of_queries(it.map));
                let corner = || q[0].corner(&job, work.first_row(), ROWS);
                // Q has no room until the last tile's final S, and is needed right after it.
                if !self.is_balanced {
                    right.prefetch(q_right, &corner());
                    queries.prefetch(q_left, &corner());
                }
                let find = |key| self.cache.find(&keys[0], &job.span, job.tile.kv_head, key);
                let (blocks, opening) = (job.blocks(None), find(job.tile.last_key));
                opening.load(left.next(), k_left);
                right.next().load(q_right, &corner(), None);
                queries.next().load(q_left, &corner(), None);
                opening.load(right.next(), k_right);
                blocks.for_each_from(blocks.opening().next, |block| {
                    let pieces = find(block.key);
                    pieces.load(left.next(), k_left);
                    pieces.load(right.next(), k_right);
                });
            });
        });
    }
}
