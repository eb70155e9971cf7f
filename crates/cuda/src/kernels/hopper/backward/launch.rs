//! The kernel's arguments, on the host and as it sees them.

use heedful_core::{Attention, DeviceView, Result};
use heedful_ptx::instruction::Global;
use heedful_ptx::{Kernel, arguments};

use super::Backward;
use crate::kernels::gradient::{ADDING_WARPS, Ledger};
use crate::kernels::hopper::maps::{HeadMap, Role};
use crate::kernels::hopper::pages::{self, Cache};
use crate::kernels::queue::Queue;
use crate::kernels::scoring::{Dropout, DropoutInKernel, PerScore, PerScoreInKernel, Scoring, Terms};
use crate::kernels::sequences::{Batch, Ragged, Sequence, Side};
use crate::kernels::strided::Rows;
use crate::plan::Draft;
use crate::{Step, Variant};

arguments! {
    /// What every variant takes.
    pub(super) struct Common => CommonInKernel {
        pub q: HeadMap,
        pub k: HeadMap,
        pub v: HeadMap,
        pub dout: HeadMap,
        pub dk: Rows,
        pub dv: Rows,
        pub ledger: Ledger,
        /// A unit is one KV head of one batch entry, and its first keys rank first.
        pub queue: Queue<i32>,
        pub kv_heads: i32,
        pub group_size: i32,
        pub scale: f32,
        /// How many tiles have been drawn.
        pub counter: Global,
        /// If the kernel is ordered, how many blocks have added to each warp's sums of each record.
        pub turns: Global,
    }
}

#[derive(Clone, Copy)]
pub(super) struct Call<'k> {
    pub common: CommonInKernel<'k>,
    pub batch: Batch<'k>,
    pub cache: Cache<'k>,
    pub scoring: Option<Scoring<'k>>,
    pub dropout: Option<DropoutInKernel<'k>>,
    pub dbias: Option<PerScoreInKernel<'k>>,
}

/// What the kernel shares with those around it, in layouts that it can take.
pub(crate) struct Operands {
    pub ledger: Ledger,
    pub ragged: Option<Ragged>,
    pub dout: DeviceView,
    pub dk: DeviceView,
    pub dv: DeviceView,
    /// Zeros, to add to.
    pub dbias: Option<DeviceView>,
}

impl Backward {
    /// In the order of [`plan`](Self::plan).
    pub(super) fn declare<'k>(&self, k: &'k Kernel) -> Call<'k> {
        Call {
            common: k.argument::<Common>("call"),
            batch: Batch::declare(k, self.features.ragged),
            cache: Cache::declare(k, self.features.ragged),
            scoring: Scoring::declare(k, self.features),
            dropout: self.features.dropout.then(|| k.argument::<Dropout>("dropout")),
            dbias: self.features.bias.map(|_| k.argument::<PerScore>("dbias")),
        }
    }

    /// Adds the steps of a call that has rows and slots.
    pub(crate) fn plan(
        self,
        draft: &mut Draft<'_>,
        attention: &Attention<DeviceView>,
        operands: &Operands,
    ) -> Result<()> {
        let (problem, multiprocessors) = (attention.problem(), draft.card.multiprocessors);
        let (entries, tiles_per_unit) = Side::Keys.cut(problem, self.tiling.keys());
        let is_even = !self.features.ragged && problem.band().keys(0) == problem.band().keys(problem.q_len() - 1);
        // Shorter than the forward pass's, since a unit's sums of dq fill much of L2.
        let tail_tiles = if is_even { 0 } else { multiprocessors };
        let queue = Queue::new(draft.card, entries * problem.kv_heads(), tiles_per_unit, tail_tiles as usize)?;

        let map = |tensor: &DeviceView| HeadMap::new(tensor, self.tiling.queries, self.features.ragged);
        let ([k, v], pages) = pages::plan(draft, attention, self.tiling.keys())?;
        let turns = operands.ledger.records as usize * ADDING_WARPS as usize;
        let common = Common {
            q: map(&draft.input(Role::Keys, attention.q())?),
            k,
            v,
            dout: map(&operands.dout),
            dk: Rows::new(&operands.dk),
            dv: Rows::new(&operands.dv),
            ledger: operands.ledger,
            queue,
            kv_heads: problem.kv_heads() as i32,
            group_size: problem.group_size() as i32,
            scale: problem.scale() as f32,
            counter: Global(draft.zeros(1)?),
            turns: Global(if self.ordered { draft.zeros(turns)? } else { 0 }),
        };
        let launch = Step::launch(Variant::HopperBackward(self), multiprocessors.min(queue.tiles as u32), &common)
            .and(Some(Sequence::of(problem)))
            .and(operands.ragged)
            .and(pages)
            .and(Terms::plan(draft, attention)?)
            .and(Dropout::of(attention))
            .and(self.features.bias.map(|_| PerScore::new(operands.dbias.as_ref())));
        draft.push(launch);
        Ok(())
    }
}
