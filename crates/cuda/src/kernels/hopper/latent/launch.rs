//! The kernel's launch.

use heedful_core::{Attention, DeviceView, Result};
use heedful_ptx::instruction::Global;

use super::shares::Balance;
use super::{Latent, ROWS, gather, loader, records};
use crate::kernels::indices::Indices;
use crate::kernels::parts::Parts;
use crate::kernels::records::aligned_copy;
use crate::kernels::softmax::SoftmaxParams;
use crate::kernels::strided::Rows;
use crate::plan::PlanBuilder;
use crate::{ForwardKernel, Order, Variant};

impl Latent {
    /// Adds the steps of a call that has rows.
    pub(crate) fn plan(
        self,
        builder: &mut PlanBuilder<'_>,
        attention: &Attention<DeviceView>,
        out: &DeviceView,
        lse: Option<u64>,
        order: Order,
    ) -> Result<()> {
        let attention = &with_aligned_records(builder, attention)?;
        let (problem, variant, mut combine) =
            (attention.problem(), Variant::Forward(ForwardKernel::Latent(self)), None);
        // Units are numbered as tiles are with no tail.
        let order =
            if self.tiling.balanced || self.features.indices { Order { tail_tiles: 0, ..order } } else { order };
        self.plan_with(builder, attention, (out, lse), order, |builder, grid| {
            let multiprocessors = builder.card.multiprocessors;
            let (mut ctas, mut counter, mut balance) = (multiprocessors.min(grid.tiles), None, None);
            if self.tiling.balanced {
                let packs = self.tiling.packs_in_unit(builder.card, grid.schedule.packs_per_kv_head as u32);
                let team = packs * self.tiling.row_tiles;
                ctas = (multiprocessors / team).max(1) * team;
                let parts = Parts::plan(builder, problem, [ctas, team, ROWS])?;
                let softmax = SoftmaxParams::new(attention, lse);
                combine = Some(parts.step(problem, self.dtypes.out, softmax, Rows::new(&grid.out)));
                balance = Some(Balance { units: (grid.tiles / packs) as i32, packs: packs as i32, parts });
            } else {
                counter = Some(Global(if order.on_demand && grid.tiles > ctas { builder.zeros(1)? } else { 0 }));
            }
            let launch = if self.tiling.gathers {
                gather::launch(builder, attention, (variant, ctas))?
            } else {
                loader::launch(builder, attention, &grid, (variant, ctas))?
            };
            Ok(launch.and(Indices::of(attention)).and(counter).and(balance))
        })?;
        combine.into_iter().for_each(|step| builder.push(step));
        Ok(())
    }
}

/// Other calls leave records that are not aligned to Ampere's kernel. A deterministic one must not, so it copies them.
fn with_aligned_records(
    builder: &mut PlanBuilder<'_>,
    attention: &Attention<DeviceView>,
) -> Result<Attention<DeviceView>> {
    let problem = attention.problem();
    if problem.record().is_none_or(|record| records::are_aligned(record, attention.k())) {
        return Ok(*attention);
    }
    let cache = aligned_copy(builder, attention.k())?;
    Attention::with_extras(*attention.q(), cache, cache, problem.options(), *attention.extras())
}
