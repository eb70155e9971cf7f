//! The kernel's launch.

use heedful_core::{Attention, DeviceView, Result};
use heedful_ptx::tile::WARP_ROWS;

use super::Forward;
use crate::kernels::persistent::inputs;
use crate::kernels::persistent::maps::GqaMap;
use crate::plan::PlanBuilder;
use crate::{ForwardKernel, Order};

impl Forward {
    /// Adds the steps of a call that has rows.
    pub(crate) fn plan(
        self,
        builder: &mut PlanBuilder<'_>,
        attention: &Attention<DeviceView>,
        out: &DeviceView,
        lse: Option<u64>,
        order: Order,
    ) -> Result<()> {
        let order = Order { cluster: self.tiling.ctas() as usize, ..order };
        self.plan_with(builder, attention, (out, lse), order, |builder, grid| {
            let launch =
                inputs::launch(builder, attention, (ForwardKernel::Hopper(self), self.tiling.rings()), &grid, order)?;
            let launch = launch.in_clusters(builder.card, order.cluster)?;
            Ok(launch.and(Some(GqaMap::new(&grid.out, attention.problem(), &grid.schedule, WARP_ROWS))))
        })
    }
}
