//! The kernel's arguments, on the host and as it sees them.

use heedful_core::{Attention, DeviceView, Extra, Result};
use heedful_ptx::instruction::Global;
use heedful_ptx::tile::{WARP_ROWS, WARPGROUP_ROWS};
use heedful_ptx::{Kernel, arguments};

use super::Forward;
use crate::kernels::combine::{Splits, SplitsInKernel};
use crate::kernels::hopper::maps::{HeadMap, PackedMap, Role};
use crate::kernels::hopper::pages::{self, Cache};
use crate::kernels::queue::Queue;
use crate::kernels::schedule::{Order, Schedule};
use crate::kernels::scoring::{Dropout, DropoutInKernel, Scoring, Terms};
use crate::kernels::sequences::{Batch, Ragged, Sequence};
use crate::kernels::softmax::Ending;
use crate::kernels::strided::{RowOrder, Rows};
use crate::plan::Draft;
use crate::{Step, Variant};

arguments! {
    /// What every variant takes.
    pub(super) struct Common => CommonInKernel {
        pub q: PackedMap,
        pub k: HeadMap,
        pub v: HeadMap,
        pub out_map: PackedMap,
        pub out: Rows,
        pub order: RowOrder<i32>,
        pub schedule: Schedule<i32>,
        pub queue: Queue<i32>,
        pub ending: Ending,
        /// How many tiles have been drawn after each block's first; null if tiles are dealt.
        pub counter: Global,
    }
}

#[derive(Clone, Copy)]
pub(super) struct Call<'k> {
    pub common: CommonInKernel<'k>,
    pub batch: Batch<'k>,
    pub cache: Cache<'k>,
    pub scoring: Option<Scoring<'k>>,
    pub dropout: Option<DropoutInKernel<'k>>,
    pub splits: Option<SplitsInKernel<'k>>,
}

impl Forward {
    /// In the order of [`plan`](Self::plan).
    pub(super) fn declare<'k>(&self, k: &'k Kernel) -> Call<'k> {
        Call {
            common: k.argument::<Common>("call"),
            batch: Batch::declare(k, self.features.ragged),
            cache: Cache::declare(k, self.features.ragged),
            scoring: Scoring::declare(k, self.features),
            dropout: self.features.dropout.then(|| k.argument::<Dropout>("dropout")),
            splits: self.may_split().then(|| k.argument::<Splits>("splits")),
        }
    }

    /// Adds the steps of a call that has rows.
    pub(crate) fn plan(
        self,
        draft: &mut Draft<'_>,
        attention: &Attention<DeviceView>,
        out: &DeviceView,
        lse: Option<u64>,
        order: Order,
    ) -> Result<()> {
        let problem = attention.problem();
        let (schedule, queue) = Schedule::new(draft.card, problem, self.tiling.shape(), order)?;
        let tiles = queue.tiles as u32 * order.splits as u32;
        let blocks = draft.card.multiprocessors.min(tiles);

        let q = draft.input(Role::Queries, attention.q())?;
        let ([k, v], pages) = pages::plan(draft, attention, self.tiling.keys)?;
        let out = draft.output(out)?;
        let map = |tensor, rows| {
            PackedMap::new(
                tensor,
                schedule.group_size as u64,
                1 << schedule.pack_log2,
                rows,
                problem.has(Extra::CuSeqlensQ),
            )
        };
        let common = Common {
            q: map(&q, WARPGROUP_ROWS),
            k,
            v,
            out_map: map(&out, WARP_ROWS),
            out: Rows::new(&out),
            order: RowOrder::of(problem),
            schedule,
            queue,
            ending: Ending::new(attention, lse),
            counter: Global(if order.on_demand && tiles > blocks { draft.zeros(1)? } else { 0 }),
        };
        let splits = self.may_split().then(|| Splits::plan(draft, problem, order.splits, self.v_width)).transpose()?;
        let launch = Step::launch(Variant::HopperForward(self), blocks, &common)
            .and(Some(Sequence::of(problem)))
            .and(Ragged::plan(draft, attention)?)
            .and(pages)
            .and(Terms::plan(draft, attention)?)
            .and(Dropout::of(attention))
            .and(splits);
        draft.push(launch);
        if let Some(combine) = splits.and_then(|splits| splits.step(problem, self.dtype, common.ending, common.out)) {
            draft.push(combine);
        }
        Ok(())
    }
}
