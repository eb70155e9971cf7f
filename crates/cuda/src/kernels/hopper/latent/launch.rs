//! The kernel's launch.

use heedful_core::{Attention, DeviceView, Result};
use heedful_ptx::instruction::Global;

use super::handover::Signals;
use super::shares::Balance;
use super::tiling::{gains_by_handover, listed_blocks};
use super::units::Units;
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
        self.plan_with(builder, attention, (out, lse), order, |builder, grid| {
            let multiprocessors = builder.card.multiprocessors;
            let (mut ctas, mut counter, mut balance) = (multiprocessors.min(grid.tiles), None, None);
            let mut packs = grid.schedule.packs_per_kv_head as u32;
            if self.tiling.balanced {
                packs = self.tiling.packs_in_unit(builder.card, packs);
                let team = packs * self.tiling.row_tiles;
                ctas = (multiprocessors / team).max(1) * team;
                let parts = Parts::plan(builder, problem, [ctas, ROWS], -(team as i32))?;
                let hands_over =
                    gains_by_handover(problem, (grid.tiles * self.tiling.row_tiles) as usize, ctas as usize);
                let signals = Signals { counts: Global(if hands_over { builder.zeros(ctas as usize)? } else { 0 }) };
                let softmax = SoftmaxParams::new(attention, lse);
                combine = Some(parts.step(builder.card, problem, self.written(), softmax, Rows::new(&grid.out)));
                balance = Some(Balance::new(
                    [ctas / team, grid.tiles / packs].map(|it| it as usize),
                    listed_blocks(problem),
                    parts,
                    signals,
                ));
            } else {
                counter = Some(Global(if order.on_demand && grid.tiles > ctas { builder.zeros(1)? } else { 0 }));
            }
            let units = self.has_units().then(|| Units::new(&grid, packs));
            let launch = if self.tiling.gathers {
                gather::launch(builder, attention, (variant, ctas))?
            } else {
                loader::launch(builder, attention, &grid, (variant, ctas))?
            };
            Ok(launch.and(Indices::of(attention)).and(units).and(counter).and(balance))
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
