//! The arguments that every backward kernel takes, on the host and as it sees them.

use heedful_core::{Attention, DeviceView, Extras, Result};
use heedful_ptx::{Kernel, Val, arguments};

use super::pieces::{Pieces, PiecesInKernel};
use super::preprocess::RowInputs;
use super::{Backward, CoarseKernel, DqAccumulator, GradientTiling, QueryTiles, order};
use crate::kernels::queue::Queue;
use crate::kernels::scoring::{Dropout, DropoutInKernel, Formula, Scoring, TensorGradients};
use crate::kernels::sequences::{Batch, Ragged, Sequence, Side};
use crate::kernels::strided::Rows;
use crate::kernels::visibility::{Blocks, Visibility};
use crate::plan::PlanBuilder;
use crate::{Family, Features, Step};

arguments! {
    /// What every variant takes.
    pub(crate) struct CommonParams => CommonParamsInKernel {
        pub dk: Rows,
        pub dv: Rows,
        pub dq_accum: DqAccumulator,
        /// A unit is one [part](super::parts) of one batch entry, and its first keys rank first.
        pub queue: Queue<i32>,
        /// The units that are taken together, by rank.
        pub band: i32,
        /// Tiles from this number on take their queries from first to last.
        pub first_rising: i32,
        pub parts_per_group: i32,
        pub parts_per_entry: i32,
        pub heads_per_part: i32,
        pub scale: f32,
        /// 1 if a tile takes all the blocks of one head before the next, and 0 if all the heads of one block.
        pub head_by_head: i32,
    }
}

pub(crate) struct BackwardParams<'k> {
    pub common: CommonParamsInKernel<'k>,
    pub batch: Batch<'k>,
    pub scoring: Option<Scoring<'k>>,
    pub visibility: Visibility<'k>,
    pub dropout: Option<DropoutInKernel<'k>>,
    pub gradients: Option<TensorGradients<'k>>,
    pub pieces: Option<PiecesInKernel<'k>>,
    pub tiles: QueryTiles,
    /// In a tile.
    pub keys: u32,
    pub ordered: bool,
    /// Whether any row of the call has a [`row_max`](super::RowStat::RowMax).
    pub has_coarse_rows: Val<'k, bool>,
}

/// What the kernel shares with those around it, in layouts that it can take.
pub(crate) struct BackwardOperands {
    pub dq_accum: DqAccumulator,
    pub given: RowInputs,
    pub ragged: Option<Ragged>,
    /// Threads can fetch it.
    pub dout: DeviceView,
    /// Of each group of heads. If there are several, dK and dV are their [room](super::parts::room).
    pub parts: usize,
    pub dq: DeviceView,
    pub dk: DeviceView,
    pub dv: DeviceView,
    /// Zeros, to which scores add the gradients of the bias and of score tensors.
    pub sums: Extras<DeviceView>,
}

impl<T: GradientTiling> Backward<T> {
    fn blocks(&self) -> Blocks {
        Blocks { columns: Side::Queries, count: self.tiling.queries(), are_skipped: true }
    }

    /// Whether it is persistent, and its tiles may be of one length and may be cut. Wider ones would spill.
    fn has_pieces(&self) -> bool {
        let is_persistent = T::FAMILY == Family::Hopper && !T::WRITES_DQ;
        is_persistent && self.width <= 128 && !self.ordered && !self.features.ragged && !self.features.skip_blocks()
    }

    /// The score options, if their tensors get gradients.
    fn learned(&self) -> Option<Formula> {
        self.features.scores.filter(|_| self.features.learns)
    }

    /// Comes after the family's own arguments.
    pub(crate) fn declare<'k>(&self, k: &'k Kernel) -> BackwardParams<'k> {
        let common = k.argument::<CommonParams>("params");
        BackwardParams {
            common,
            batch: Batch::declare(k, self.features.ragged),
            scoring: Scoring::declare(k, self.features),
            visibility: Visibility::declare(k, self.features, self.blocks()),
            dropout: self.features.dropout.then(|| k.argument::<Dropout>("dropout")),
            gradients: self.learned().map(|formula| TensorGradients::declare(k, formula, self.ordered)),
            pieces: self.has_pieces().then(|| k.argument::<Pieces>("pieces")),
            tiles: self.query_tiles(),
            keys: self.tiling.keys(),
            ordered: self.ordered,
            has_coarse_rows: common.dq_accum.coarse_tiles.load::<i32>().ne(0).in_any_lane(),
        }
    }

    /// Adds the steps of a call that has rows and slots. `start` takes the number of jobs, and gives the launch with
    /// the family's own arguments.
    pub(crate) fn plan_with(
        &self,
        builder: &mut PlanBuilder<'_>,
        attention: &Attention<DeviceView>,
        operands: &BackwardOperands,
        start: impl FnOnce(&mut PlanBuilder<'_>, u32) -> Result<Step>,
    ) -> Result<()> {
        let problem = attention.problem();
        let (entries, tiles_per_unit) = Side::Keys.cut(problem, self.tiling.keys());
        let is_even = !self.features.ragged
            && self.features.masks.is_none()
            && problem.band().keys(0) == problem.band().keys(problem.q_len() - 1);
        // Shorter than the forward pass's, since a unit's dQ accumulator fills much of L2.
        let tail_tiles = if is_even { 0 } else { builder.card.multiprocessors };
        let parts_per_entry = problem.kv_heads() * operands.parts;
        let (units, tiles) = (entries * parts_per_entry, self.query_tiles());
        let band =
            if self.tiling.has_couriers() { order::band(builder.card, problem, tiles, operands.parts) } else { 1 };
        let queue = Queue::new(builder.card, units, tiles_per_unit, tail_tiles as usize)?.in_bands(band as i32);

        let common = CommonParams {
            dk: Rows::new(&operands.dk),
            dv: Rows::new(&operands.dv),
            dq_accum: operands.dq_accum,
            queue,
            band: band as i32,
            first_rising: queue.tail().max(builder.card.multiprocessors as i32),
            parts_per_group: operands.parts as i32,
            parts_per_entry: parts_per_entry as i32,
            heads_per_part: (problem.group_size() / operands.parts) as i32,
            scale: problem.scale() as f32,
            head_by_head: order::goes_head_by_head(problem).into(),
        };
        let blocks = is_even.then(|| problem.q_len().div_ceil(tiles.queries as usize));
        let shape = [self.tiling.keys(), self.width + self.v_width];
        let pieces = self
            .has_pieces()
            .then(|| Pieces::plan(builder, queue.tiles, (blocks, common.heads_per_part as usize), shape))
            .transpose()?;
        CoarseKernel::new(tiles, Features::of(problem)).plan(builder, attention, operands)?;
        let launch = start(builder, pieces.map_or(queue.tiles, |pieces| pieces.jobs) as u32)?
            .and(Some(common))
            .and(Some(Sequence::of(problem)))
            .and(operands.ragged)
            .and_all(Scoring::plan(builder, attention)?)
            .and_all(Visibility::plan(builder, attention, self.features, self.blocks())?)
            .and_seeded(Dropout::of(attention))
            .and_all(
                self.learned().map(|formula| TensorGradients::arguments(formula, &operands.sums)).unwrap_or_default(),
            )
            .and(pieces);
        builder.push(launch);
        Ok(())
    }
}
