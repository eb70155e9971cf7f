//! The arguments by which a forward kernel reaches its inputs, on the host and as it sees them.

use heedful_core::{Attention, DeviceView, Result};
use heedful_ptx::instruction::{Global, TensorMapRef, WARP_THREADS};
use heedful_ptx::pipeline::Writer;
use heedful_ptx::{Kernel, Val, arguments};

use super::maps::{GqaMap, GqaMapInKernel, HeadMap, HeadMapInKernel};
use super::pages::{self, KvCache};
use super::producer::RingSizes;
use crate::kernels::dispatch::in_family;
use crate::kernels::forward::{ForwardJob, Grid};
use crate::kernels::scoring::bias;
use crate::plan::{Access, PlanBuilder};
use crate::{Features, ForwardKernel, ForwardTiling, Order, Step, Variant};

/// Where the producer finds a kernel's inputs.
pub(crate) trait Inputs<'k>: Copy {
    fn queries(&self) -> GqaMapInKernel<'k>;
    /// How many tiles have been drawn; null if tiles are dealt.
    fn counter(&self) -> Val<'k, Global>;
    /// Blocks must start at multiples of this.
    fn alignment(&self) -> Val<'k, i32>;
    /// Waits for room in `ring`, and starts to load the block at `key`.
    fn load_keys(&self, ring: &Writer<'k>, job: &ForwardJob<'_, 'k>, key: Val<'k, i32>);
    fn load_values(&self, ring: &Writer<'k>, job: &ForwardJob<'_, 'k>, key: Val<'k, i32>);

    fn bias(&self) -> Option<HeadMapInKernel<'k>> {
        None
    }
}

arguments! {
    pub(super) struct Maps => MapsInKernel {
        pub q: GqaMap,
        pub k: HeadMap,
        pub v: HeadMap,
        pub counter: Global,
    }
}

#[derive(Clone, Copy)]
pub(crate) struct TmaInputs<'k> {
    pub(super) maps: MapsInKernel<'k>,
    pub(super) cache: KvCache<'k>,
    pub(super) bias: Option<HeadMapInKernel<'k>>,
    widths: Option<[u32; 2]>,
}

impl<'k> TmaInputs<'k> {
    /// Comes before the kernel's other arguments.
    pub(crate) fn declare(k: &'k Kernel, features: Features) -> Self {
        let (maps, cache) = (k.argument::<Maps>("maps"), KvCache::declare(k, features.ragged));
        k.if_(k.thread().eq(WARP_THREADS as i32), || {
            [maps.k.map, maps.q.map, maps.v.map].into_iter().for_each(|map| map.prefetch())
        });
        Self { maps, cache, bias: features.tiled_bias.then(|| k.argument::<HeadMap>("bias")), widths: None }
    }

    /// For a cluster whose CTAs each have so many channels of queries and keys, and so many of values.
    pub(crate) fn cut(self, width: u32, v_width: u32) -> Self {
        Self { widths: Some([width, v_width]), ..self }
    }

    /// This CTA's channels of a `map` that has the first or the second of those widths.
    fn own(&self, map: TensorMapRef<'k>, side: usize) -> TensorMapRef<'k> {
        // The reduction keeps the assembler from holding each panel's column in a register, which would spill.
        let rank = || self.maps.counter.kernel().rank_in_cluster().cast::<u32>().in_any_lane().cast::<i32>();
        self.widths.map_or(map, |widths| map.starting_at(rank() * widths[side] as i32))
    }
}

impl<'k> Inputs<'k> for TmaInputs<'k> {
    fn queries(&self) -> GqaMapInKernel<'k> {
        let mut queries = self.maps.q;
        queries.map = self.own(queries.map, 0);
        queries
    }

    fn counter(&self) -> Val<'k, Global> {
        self.maps.counter
    }

    fn alignment(&self) -> Val<'k, i32> {
        self.cache.alignment()
    }

    fn load_keys(&self, ring: &Writer<'k>, job: &ForwardJob<'_, 'k>, key: Val<'k, i32>) {
        let mut keys = self.maps.k;
        keys.map = self.own(keys.map, 0);
        self.cache.load(ring, &keys, &job.span, job.tile.kv_head, key);
    }

    fn load_values(&self, ring: &Writer<'k>, job: &ForwardJob<'_, 'k>, key: Val<'k, i32>) {
        let mut values = self.maps.v;
        values.map = self.own(values.map, 1);
        self.cache.load(ring, &values, &job.span, job.tile.kv_head, key);
    }

    fn bias(&self) -> Option<HeadMapInKernel<'k>> {
        self.bias
    }
}

/// How many CTAs or clusters take the tiles of `grid`, and their [counter](Inputs::counter).
pub(crate) fn ctas(builder: &mut PlanBuilder<'_>, grid: &Grid, order: Order) -> Result<(u32, Global)> {
    let ctas = (builder.card.multiprocessors / order.cluster as u32).max(1).min(grid.tiles);
    Ok((ctas, Global(if order.on_demand && grid.tiles > ctas { builder.zeros(1)? } else { 0 })))
}

/// The launch of `kernel`, with the arguments that [`TmaInputs::declare`] takes.
pub(crate) fn launch(
    builder: &mut PlanBuilder<'_>,
    attention: &Attention<DeviceView>,
    (kernel, rings): (ForwardKernel, RingSizes),
    grid: &Grid,
    order: Order,
) -> Result<Step> {
    let q = builder.input(Access::TmaGqa, attention.q())?;
    let q = GqaMap::new(&q, attention.problem(), &grid.schedule, rings.query_rows);
    let ([k, v], pages) = pages::plan(builder, attention, rings.keys)?;
    let (ctas, counter) = ctas(builder, grid, order)?;
    let bias_rows =
        in_family!(forward kernel, kernel => kernel.features.tiled_bias.then(|| kernel.tiling.shape().rows));
    let bias = bias_rows.and_then(|rows| bias::map(attention, rows));
    Ok(Step::launch(Variant::Forward(kernel), ctas, &Maps { q, k, v, counter }).and(pages).and(bias))
}
