//! The arguments by which a forward kernel reaches its inputs, on the host and as it sees them.

use heedful_core::{Attention, DeviceView, Result};
use heedful_ptx::instruction::{Global, WARP_THREADS};
use heedful_ptx::{Kernel, arguments};

use super::maps::{GqaMap, HeadMap, HeadMapInKernel};
use super::pages::{self, KvCache};
use super::producer::RingSizes;
use crate::kernels::dispatch::in_family;
use crate::kernels::forward::Grid;
use crate::kernels::scoring::bias;
use crate::plan::{Access, PlanBuilder};
use crate::{Features, ForwardKernel, ForwardTiling, Order, Step, Variant};

arguments! {
    pub(super) struct Maps => MapsInKernel {
        pub q: GqaMap,
        pub k: HeadMap,
        pub v: HeadMap,
        /// How many tiles have been drawn; null if tiles are dealt.
        pub counter: Global,
    }
}

#[derive(Clone, Copy)]
pub(crate) struct TmaInputs<'k> {
    pub(super) maps: MapsInKernel<'k>,
    pub(super) cache: KvCache<'k>,
    pub(super) bias: Option<HeadMapInKernel<'k>>,
}

impl<'k> TmaInputs<'k> {
    /// Comes before the kernel's other arguments.
    pub(crate) fn declare(k: &'k Kernel, features: Features) -> Self {
        let (maps, cache) = (k.argument::<Maps>("maps"), KvCache::declare(k, features.ragged));
        k.if_(k.thread().eq(WARP_THREADS as i32), || {
            [maps.k.map, maps.q.map, maps.v.map].into_iter().for_each(|map| map.prefetch())
        });
        Self { maps, cache, bias: features.tiled_bias.then(|| k.argument::<HeadMap>("bias")) }
    }
}

/// The launch of `kernel`, with the arguments that [`TmaInputs::declare`] takes.
pub(crate) fn launch(
    builder: &mut PlanBuilder<'_>,
    attention: &Attention<DeviceView>,
    (kernel, rings): (ForwardKernel, RingSizes),
    grid: &Grid,
    order: Order,
) -> Result<Step> {
    let ctas = builder.card.multiprocessors.min(grid.tiles);
    let q = builder.input(Access::TmaGqa, attention.q())?;
    let q = GqaMap::new(&q, attention.problem(), &grid.schedule, rings.query_rows);
    let ([k, v], pages) = pages::plan(builder, attention, rings.keys)?;
    let counter = Global(if order.on_demand && grid.tiles > ctas { builder.zeros(1)? } else { 0 });
    let bias_rows =
        in_family!(forward kernel, kernel => kernel.features.tiled_bias.then(|| kernel.tiling.shape().rows));
    let bias = bias_rows.and_then(|rows| bias::map(attention, rows));
    Ok(Step::launch(Variant::Forward(kernel), ctas, &Maps { q, k, v, counter }).and(pages).and(bias))
}
