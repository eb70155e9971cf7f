//! The arguments that every forward kernel takes, on the host and as it sees them.

use heedful_core::{Attention, DeviceView, Result};
use heedful_ptx::instruction::Float;
use heedful_ptx::{Kernel, Val, arguments};

use super::{Forward, ForwardTiling};
use crate::Step;
use crate::kernels::combine::{Splits, SplitsInKernel};
use crate::kernels::queue::Queue;
use crate::kernels::scales::{Scales, ScalesInKernel};
use crate::kernels::schedule::{Order, Schedule, TileShape};
use crate::kernels::scoring::{Dropout, DropoutInKernel, Scoring};
use crate::kernels::sequences::{Batch, Ragged, Sequence, Side};
use crate::kernels::softmax::{Softmax, SoftmaxParams};
use crate::kernels::strided::{RowOrder, Rows};
use crate::kernels::visibility::{Blocks, Visibility};
use crate::plan::PlanBuilder;

arguments! {
    /// What every variant takes.
    pub(crate) struct CommonParams => CommonParamsInKernel {
        pub out: Rows,
        pub order: RowOrder<i32>,
        pub schedule: Schedule<i32>,
        pub queue: Queue<i32>,
        pub softmax: SoftmaxParams,
    }
}

pub(crate) struct ForwardParams<'k> {
    pub common: CommonParamsInKernel<'k>,
    pub batch: Batch<'k>,
    pub scoring: Option<Scoring<'k>>,
    pub visibility: Visibility<'k>,
    pub dropout: Option<DropoutInKernel<'k>>,
    pub splits: Option<SplitsInKernel<'k>>,
    pub scales: Option<ScalesInKernel<'k>>,
    pub shape: TileShape,
    pub sinks: bool,
    /// See [`Features::invariant`](crate::Features::invariant).
    pub invariant: bool,
}

impl<'k> ForwardParams<'k> {
    /// For rows that have met no key.
    pub(crate) fn softmax(&self) -> Softmax<'k> {
        Softmax::new(self.common.queue.tiles.kernel(), self.common.softmax.scale).with_rows_apart(self.invariant)
    }

    /// How many tiles share each row's keys.
    pub(crate) fn split_count(&self) -> Val<'k, i32> {
        self.splits.map_or_else(|| self.common.queue.tiles.kernel().value(1), |splits| splits.count)
    }
}

/// What a family needs to know for its own part of a launch.
pub(crate) struct Grid {
    pub schedule: Schedule<i32>,
    pub queue: Queue<i32>,
    /// With their splits.
    pub tiles: u32,
    /// In a layout that a kernel can write.
    pub out: DeviceView,
}

impl<T: ForwardTiling> Forward<T> {
    fn blocks(&self) -> Blocks {
        Blocks { columns: Side::Keys, count: self.shape().keys, are_skipped: T::SKIPS_BLOCKS }
    }

    fn has_scales(&self) -> bool {
        matches!(self.dtypes.k, Float::Fp8(_))
    }

    /// Comes after the family's own arguments.
    pub(crate) fn declare<'k>(&self, k: &'k Kernel) -> ForwardParams<'k> {
        ForwardParams {
            common: k.argument::<CommonParams>("params"),
            batch: Batch::declare(k, self.features.ragged),
            scoring: Scoring::declare(k, self.features),
            visibility: Visibility::declare(k, self.features, self.blocks()),
            dropout: self.features.dropout.then(|| k.argument::<Dropout>("dropout")),
            splits: self.may_split().then(|| k.argument::<Splits>("splits")),
            scales: self.has_scales().then(|| k.argument::<Scales>("scales")),
            shape: self.shape(),
            sinks: self.sinks,
            invariant: self.features.invariant,
        }
    }

    /// Adds the steps of a call that has rows. `start` gives the launch, with the family's own arguments.
    pub(crate) fn plan_with(
        &self,
        builder: &mut PlanBuilder<'_>,
        attention: &Attention<DeviceView>,
        (out, lse): (&DeviceView, Option<u64>),
        order: Order,
        start: impl FnOnce(&mut PlanBuilder<'_>, Grid) -> Result<Step>,
    ) -> Result<()> {
        let (problem, out) = (attention.problem(), builder.output(out)?);
        let (schedule, queue) = Schedule::new(builder.card, problem, self.shape(), order)?;
        let softmax = SoftmaxParams::new(attention, lse);
        let common = CommonParams { out: Rows::new(&out), order: RowOrder::of(problem), schedule, queue, softmax };
        let splits =
            self.may_split().then(|| Splits::plan(builder, problem, order.splits, self.v_width)).transpose()?;
        let launch = start(builder, Grid { schedule, queue, tiles: queue.tiles as u32 * order.splits as u32, out })?
            .and(Some(common))
            .and(Some(Sequence::of(problem)))
            .and(Ragged::plan(builder, attention)?)
            .and_all(Scoring::plan(builder, attention)?)
            .and_all(Visibility::plan(builder, attention, self.features, self.blocks())?)
            .and_seeded(Dropout::of(attention))
            .and(splits)
            .and(self.has_scales().then(|| Scales::of(attention)));
        builder.push(launch);
        if let Some(combine) = splits.and_then(|splits| splits.step(problem, self.written(), softmax, common.out)) {
            builder.push(combine);
        }
        Ok(())
    }
}
