//! The kernel's own arguments, on the host and as it sees them.

use heedful_core::{Attention, DeviceView, Result};
use heedful_ptx::{Kernel, arguments};

use super::Backward;
use crate::kernels::backward::BackwardOperands;
use crate::kernels::persistent::maps::{HeadMap, HeadMapInKernel};
use crate::kernels::persistent::pages::{self, KvCache};
use crate::kernels::scoring::bias;
use crate::plan::{Access, PlanBuilder};
use crate::{BackwardKernel, GradientTiling, Step, Variant};

arguments! {
    pub(super) struct Maps => MapsInKernel {
        pub q: HeadMap,
        pub k: HeadMap,
        pub v: HeadMap,
        pub dout: HeadMap,
    }
}

/// How the kernel reaches its inputs.
#[derive(Clone, Copy)]
pub(super) struct Tensors<'k> {
    pub maps: MapsInKernel<'k>,
    pub cache: KvCache<'k>,
    pub bias: Option<HeadMapInKernel<'k>>,
}

impl<'k> Tensors<'k> {
    pub(super) fn declare(k: &'k Kernel, kernel: &Backward) -> Self {
        Self {
            maps: k.argument::<Maps>("maps"),
            cache: KvCache::declare(k, kernel.features.ragged),
            bias: kernel.features.tiled_bias.then(|| k.argument::<HeadMap>("bias")),
        }
    }
}

impl Backward {
    /// Adds the steps of a call that has rows and slots.
    pub(crate) fn plan(
        self,
        builder: &mut PlanBuilder<'_>,
        attention: &Attention<DeviceView>,
        operands: &BackwardOperands,
    ) -> Result<()> {
        self.plan_with(builder, attention, operands, |builder, tiles| {
            let ([k, v], pages) = pages::plan(builder, attention, self.tiling.keys())?;
            let mut map = |tensor: &DeviceView| {
                builder
                    .input(Access::TmaHead, tensor)
                    .map(|it| HeadMap::new(&it, self.tiling.queries, self.features.ragged))
            };
            let maps = Maps { q: map(attention.q())?, k, v, dout: map(&operands.dout)? };
            let ctas = builder.card.multiprocessors.min(tiles);
            let bias = self.features.tiled_bias.then(|| bias::map(attention, self.tiling.queries)).flatten();
            Ok(Step::launch(Variant::Backward(BackwardKernel::Hopper(self)), ctas, &maps).and(pages).and(bias))
        })
    }
}
