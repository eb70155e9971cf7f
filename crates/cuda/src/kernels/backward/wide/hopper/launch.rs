//! The kernel's own arguments, on the host and as it sees them.

use heedful_core::{Attention, DeviceView, Layout, Result};
use heedful_ptx::instruction::Global;
use heedful_ptx::pipeline::Tally;
use heedful_ptx::tile::{Adder, WARP_ROWS};
use heedful_ptx::{Kernel, Val, arguments};

use super::patches::Patches;
use super::task::{Gradient, Matrix, Sum};
use super::{BLOCK, CONSUMER_WARPS, PatchTiling, SQUARE};
use crate::kernels::backward::{Backward, BackwardOperands, BackwardParams, QueryTiles};
use crate::kernels::persistent::maps::HeadMap;
use crate::kernels::persistent::pages::{self, KvCache};
use crate::kernels::strided::{Rows, RowsInKernel};
use crate::plan::{Access, PlanBuilder};
use crate::{BackwardKernel, Features, Step, Variant};

/// Where masks may hide most blocks, drawing each alone would take longer than computing the rest.
const MASKED_TILES_PER_ITEM: i32 = 4;

arguments! {
    pub(super) struct Own => OwnInKernel {
        pub q: HeadMap,
        pub k: HeadMap,
        pub v: HeadMap,
        pub dout: HeadMap,
        /// P and dS, as `[matrix, key, half of the queries, query]`.
        pub scores: HeadMap,
        /// The same, in boxes of one warp's results.
        pub new_scores: HeadMap,
        pub patches: Patches,
        /// The tiles of keys whose scores with a block of queries are drawn as one item of work.
        pub tiles_per_item: i32,
        pub tally: Global,
        dq: Rows,
        /// For each [`Gradient`], its sums that wait for a later patch.
        sums: [Global; 3],
    }
}

pub(super) struct Operands<'k> {
    pub own: OwnInKernel<'k>,
    pub cache: KvCache<'k>,
}

impl<'k> Operands<'k> {
    pub(super) fn declare(k: &'k Kernel, features: Features) -> Self {
        Self { own: k.argument::<Own>("own"), cache: KvCache::declare(k, features.ragged) }
    }

    pub(super) fn gradient(&self, params: &BackwardParams<'k>, gradient: Gradient) -> RowsInKernel<'k> {
        [params.common.dv, params.common.dk, self.own.dq][gradient as usize]
    }

    /// The squares across a `gradient`'s channels.
    pub(super) fn depth(&self, params: &BackwardParams<'k>, gradient: Gradient) -> Val<'k, i32> {
        (self.gradient(params, gradient).columns + (SQUARE as i32 - 1)) >> SQUARE.ilog2() as i32
    }

    /// Where a task's sums wait, at the `place` that is its `from` or its `to`. Each warp's lie together.
    pub(super) fn sums(
        &self,
        tiles: QueryTiles,
        gradient: Gradient,
        sum: Sum<'k>,
        place: Val<'k, i32>,
    ) -> Val<'k, Global> {
        let columns = place.widen() * i64::from(gradient.width(tiles)) + sum.column.widen();
        self.own.sums[gradient as usize].offset(columns * i64::from(CONSUMER_WARPS * Adder::bytes(1)))
    }
}

impl Backward<PatchTiling> {
    /// Adds the steps of a call that has rows and slots.
    pub(crate) fn plan(
        self,
        builder: &mut PlanBuilder<'_>,
        attention: &Attention<DeviceView>,
        operands: &BackwardOperands,
    ) -> Result<()> {
        self.plan_with(builder, attention, operands, |builder, _| {
            let (problem, tiles) = (attention.problem(), self.query_tiles());
            let (patches, waiting_blocks) = Patches::new(builder.card, problem);
            let ([k, v], pages) = pages::plan(builder, attention, SQUARE)?;
            let mut map = |tensor: &DeviceView| {
                builder.input(Access::TmaHead, tensor).map(|it| HeadMap::new(&it, SQUARE, self.features.ragged))
            };
            let (q, dout) = (map(attention.q())?, map(&operands.dout)?);

            let (matrices, side) = (2 * patches.slots as usize * Matrix::COUNT, BLOCK as usize);
            let room = builder.reserve::<u16>((matrices * side * side) as u128)?;
            let scores = |rows: u32, columns: u32| -> Result<_> {
                let shape = [matrices, side, (BLOCK / columns) as usize, columns as usize];
                Ok(HeadMap::new(&DeviceView::new(room, Layout::contiguous(problem.dtype(), shape)?)?, rows, false))
            };
            let mut sums = [Global(0); 3];
            for gradient in Gradient::ALL {
                let count = if gradient == Gradient::Queries { waiting_blocks } else { patches.waiting_tiles as u128 };
                sums[gradient as usize].0 =
                    builder.reserve::<f32>(count * u128::from(BLOCK * gradient.width(tiles)))?;
            }
            let own = Own {
                q,
                k,
                v,
                dout,
                scores: scores(SQUARE, SQUARE)?,
                new_scores: scores(WARP_ROWS, self.tiling.queries)?,
                patches,
                tiles_per_item: if self.features.masks.is_some() { MASKED_TILES_PER_ITEM } else { 1 },
                tally: Global(builder.zeros(Tally::WORDS)?),
                dq: Rows::new(&operands.dq),
                sums,
            };
            let variant = Variant::Backward(BackwardKernel::WideHopper(self));
            Ok(Step::launch(variant, builder.card.multiprocessors, &own).and(pages))
        })
    }
}
