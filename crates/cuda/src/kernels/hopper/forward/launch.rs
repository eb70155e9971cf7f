//! The kernel's own arguments, on the host and as it sees them.

use heedful_core::{Attention, DeviceView, Extra, Result};
use heedful_ptx::instruction::Global;
use heedful_ptx::tile::{WARP_ROWS, WARPGROUP_ROWS};
use heedful_ptx::{Kernel, arguments};

use super::Forward;
use crate::kernels::forward::Grid;
use crate::kernels::hopper::maps::{HeadMap, PackedMap};
use crate::kernels::hopper::pages::{self, Cache};
use crate::plan::{Draft, Role};
use crate::{ForwardKernel, Order, Step, Variant};

arguments! {
    pub(super) struct Maps => MapsInKernel {
        pub q: PackedMap,
        pub k: HeadMap,
        pub v: HeadMap,
        pub out: PackedMap,
        /// How many tiles have been drawn after each block's first; null if tiles are dealt.
        pub counter: Global,
    }
}

/// How the kernel reaches its tensors.
#[derive(Clone, Copy)]
pub(super) struct Tensors<'k> {
    pub maps: MapsInKernel<'k>,
    pub cache: Cache<'k>,
}

impl<'k> Tensors<'k> {
    pub(super) fn declare(k: &'k Kernel, kernel: &Forward) -> Self {
        Self { maps: k.argument::<Maps>("maps"), cache: Cache::declare(k, kernel.features.ragged) }
    }
}

impl Forward {
    /// Adds the steps of a call that has rows.
    pub(crate) fn plan(
        self,
        draft: &mut Draft<'_>,
        attention: &Attention<DeviceView>,
        out: &DeviceView,
        lse: Option<u64>,
        order: Order,
    ) -> Result<()> {
        self.plan_with(draft, attention, (out, lse), order, |draft, Grid { schedule, tiles, out }| {
            let (blocks, is_packed) =
                (draft.card.multiprocessors.min(tiles), attention.problem().has(Extra::CuSeqlensQ));
            let map = |tensor, rows| {
                PackedMap::new(tensor, schedule.group_size as u64, 1 << schedule.pack_log2, rows, is_packed)
            };
            let q = draft.input(Role::Queries, attention.q())?;
            let ([k, v], pages) = pages::plan(draft, attention, self.tiling.keys)?;
            let counter = Global(if order.on_demand && tiles > blocks { draft.zeros(1)? } else { 0 });
            let maps = Maps { q: map(&q, WARPGROUP_ROWS), k, v, out: map(&out, WARP_ROWS), counter };
            Ok(Step::launch(Variant::Forward(ForwardKernel::Hopper(self)), blocks, &maps).and(pages))
        })
    }
}
