//! The arguments that every forward kernel takes, on the host and as it sees them.

use heedful_core::{Attention, DeviceView, Result};
use heedful_ptx::{Kernel, Val, arguments};

use super::{Forward, ForwardTiling};
use crate::Step;
use crate::kernels::combine::{Splits, SplitsInKernel};
use crate::kernels::queue::Queue;
use crate::kernels::schedule::{Order, Schedule, TileShape};
use crate::kernels::scoring::{Dropout, DropoutInKernel, Scoring, Terms};
use crate::kernels::sequences::{Batch, Ragged, Sequence};
use crate::kernels::softmax::Ending;
use crate::kernels::strided::{RowOrder, Rows};
use crate::plan::Draft;

arguments! {
    /// What every variant takes.
    pub(crate) struct Common => CommonInKernel {
        pub out: Rows,
        pub order: RowOrder<i32>,
        pub schedule: Schedule<i32>,
        pub queue: Queue<i32>,
        pub ending: Ending,
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Call<'k> {
    pub common: CommonInKernel<'k>,
    pub batch: Batch<'k>,
    pub scoring: Option<Scoring<'k>>,
    pub dropout: Option<DropoutInKernel<'k>>,
    pub splits: Option<SplitsInKernel<'k>>,
    pub shape: TileShape,
    pub sinks: bool,
}

impl<'k> Call<'k> {
    /// How many tiles share each row's keys.
    pub(crate) fn split_count(&self) -> Val<'k, i32> {
        self.splits.map_or_else(|| self.common.queue.tiles.kernel().value(1), |splits| splits.count)
    }
}

/// What a family needs to know for its own part of a launch.
pub(crate) struct Grid {
    pub schedule: Schedule<i32>,
    /// With their splits.
    pub tiles: u32,
    /// In a layout that a kernel can write.
    pub out: DeviceView,
}

impl<T: ForwardTiling> Forward<T> {
    /// Comes after the family's own arguments.
    pub(crate) fn declare<'k>(&self, k: &'k Kernel) -> Call<'k> {
        Call {
            common: k.argument::<Common>("call"),
            batch: Batch::declare(k, self.features.ragged),
            scoring: Scoring::declare(k, self.features),
            dropout: self.features.dropout.then(|| k.argument::<Dropout>("dropout")),
            splits: self.may_split().then(|| k.argument::<Splits>("splits")),
            shape: self.tiling.shape(),
            sinks: self.sinks,
        }
    }

    /// Adds the steps of a call that has rows. `start` gives the launch, with the family's own arguments.
    pub(crate) fn plan_with(
        &self,
        draft: &mut Draft<'_>,
        attention: &Attention<DeviceView>,
        (out, lse): (&DeviceView, Option<u64>),
        order: Order,
        start: impl FnOnce(&mut Draft<'_>, Grid) -> Result<Step>,
    ) -> Result<()> {
        let (problem, out) = (attention.problem(), draft.output(out)?);
        let (schedule, queue) = Schedule::new(draft.card, problem, self.tiling.shape(), order)?;
        let ending = Ending::new(attention, lse);
        let common = Common { out: Rows::new(&out), order: RowOrder::of(problem), schedule, queue, ending };
        let splits = self.may_split().then(|| Splits::plan(draft, problem, order.splits, self.v_width)).transpose()?;
        let launch = start(draft, Grid { schedule, tiles: queue.tiles as u32 * order.splits as u32, out })?
            .and(Some(common))
            .and(Some(Sequence::of(problem)))
            .and(Ragged::plan(draft, attention)?)
            .and(Terms::plan(draft, attention)?)
            .and(Dropout::of(attention))
            .and(splits);
        draft.push(launch);
        if let Some(combine) = splits.and_then(|splits| splits.step(problem, self.dtype.into(), ending, common.out)) {
            draft.push(combine);
        }
        Ok(())
    }
}
