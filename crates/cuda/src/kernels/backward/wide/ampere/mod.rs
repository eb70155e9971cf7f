//! The kernel for `mma.sync`, whose CTAs each take a tile of keys.
//!
//! The products for dK and dV are put off: a CTA leaves the P and dS of many blocks in its [`scratch`] memory, and then
//! multiplies them out a slice of channels at a time.

mod scratch;
mod stream;
mod tile;

use heedful_core::{Attention, DTypes, DeviceView, Result};
use heedful_ptx::instruction::{Float, WARP_THREADS};
use heedful_ptx::tile::{FetchedTile, WARP_ROWS, WARPGROUP_ROWS};
use heedful_ptx::{Kernel, Module, Target};
use scratch::Scratch;
use stream::Stream;
use tile::Cta;

use crate::kernels::backward::{Backward, BackwardJob, BackwardOperands, GradientTiling};
use crate::kernels::fetch::{self, Inputs};
use crate::kernels::strided::Rows;
use crate::plan::{PIECE_BYTES, PlanBuilder};
use crate::{BackwardKernel, Family, Features, Variant};

/// The choices that change the speed of the wide backward kernel on `mma.sync`, and not what it computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WideTiling {
    /// Queries in a block.
    pub queries: u32,
}

impl GradientTiling for WideTiling {
    const FAMILY: Family = Family::Ampere;
    const WIDTHS: &[(u32, u32)] = super::WIDTHS.split_at(1).1;

    /// The largest that fit in registers and in shared memory.
    fn fastest(_: DTypes<Float>, _: u32, _: Features) -> Self {
        Self { queries: 64 }
    }

    fn keys(&self) -> u32 {
        WARPGROUP_ROWS
    }

    fn queries(&self) -> u32 {
        self.queries
    }
}

impl Backward<WideTiling> {
    /// Adds the steps of a call that has rows and slots.
    pub(crate) fn plan(
        self,
        builder: &mut PlanBuilder<'_>,
        attention: &Attention<DeviceView>,
        operands: &BackwardOperands,
    ) -> Result<()> {
        self.plan_with(builder, attention, operands, |builder, tiles| {
            let ctas = tiles.min(builder.card.multiprocessors * 2);
            let heads = attention.problem().group_size() / operands.parts;
            let blocks = heads * attention.problem().q_len().div_ceil(self.tiling.queries as usize);
            let scratch = Scratch::plan(builder, (self.query_tiles(), self.tiling.keys()), ctas, blocks)?;
            let launch = fetch::launch(builder, attention, Variant::Backward(BackwardKernel::WideAmpere(self)), ctas)?;
            Ok(launch.and(Some(Rows::new(&operands.dout))).and(Some(scratch)))
        })
    }

    pub(crate) fn module(&self) -> Module {
        let (keys, queries) = (self.tiling.keys(), self.tiling.queries);
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm80, keys / WARP_ROWS * WARP_THREADS);
        let (inputs, dout) = (Inputs::declare(k, self.features), k.argument::<Rows>("dout"));
        let (scratch, params) = (k.argument::<Scratch>("scratch"), &self.declare(k));
        k.fit_ctas(1);
        let cta = Cta {
            inputs,
            dout,
            stream: Stream::reserve(k, self.dtypes.q, keys),
            ds: FetchedTile::reserve(k, self.dtypes.q, keys, queries),
            stats: k.shared(params.tiles.stat_bytes(), PIECE_BYTES as u32),
            scratch: scratch.of_cta(params),
        };
        // Tiles are drawn in order, so an ordered CTA waits only for some that have started.
        let drawn = k.shared(4, 4);
        let draw = || {
            k.sync_cta();
            k.if_(k.thread().eq(0), || drawn.store(params.common.dq_accum.counter.fetch_add(1)));
            k.sync_cta();
            let index = drawn.load::<i32>().of_first_lane();
            (index.lt(params.common.queue.tiles).uniform(), index)
        };
        k.while_let(draw, |index| BackwardJob::find(params, index, |job| cta.run(job)));
        k.finish()
    }
}
