//! Split-K: what each split leaves in the workspace, and the kernel that makes one result of them.

use heedful_core::{Problem, Result};
use heedful_ptx::instruction::{Float, Global, WARP_THREADS};
use heedful_ptx::tile::{Accumulator, PerRow};
use heedful_ptx::{Kernel, Module, Target, Val, arguments};

use super::partial::{Destination, Partial};
use super::softmax::{SoftmaxParams, SoftmaxParamsInKernel, SoftmaxStats};
use super::strided::{RowOrder, Rows, store_quad};
use crate::plan::PlanBuilder;
use crate::{Step, Variant};

const WARPS: u32 = 4;

/// How warps share the work. Each takes some channels of one row, and its groups of lanes share the splits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Spread {
    /// In a group.
    pub lanes: u32,
    /// How many times four channels a lane has.
    pub quads: u32,
    /// Splits that a lane loads before it uses any, since the kernel is all latency.
    pub loads_at_once: i32,
}

impl Spread {
    /// For few rows with many splits.
    pub(super) const WIDEST: Self = Self { lanes: 8, quads: 1, loads_at_once: 8 };

    /// Those of a warp.
    pub(super) const fn channels(self) -> u32 {
        4 * self.lanes * self.quads
    }
}

const CHANNELS: u32 = Spread::WIDEST.channels();

arguments! {
    pub(crate) struct Splits => SplitsInKernel {
        pub count: i32,
        /// f32 `[row, split, width]`.
        o: Global,
        /// A [`SoftmaxStats`] for each `[row, split]`.
        stats: Global,
        width: i32,
    }
}

arguments! {
    struct CombineParams => CombineParamsInKernel {
        splits: Splits,
        rows: i64,
        order: RowOrder<i32>,
        softmax: SoftmaxParams,
        out: Rows,
    }
}

impl Splits {
    /// For a kernel whose rows of O have `width`.
    pub(crate) fn plan(builder: &mut PlanBuilder<'_>, problem: &Problem, count: usize, width: u32) -> Result<Self> {
        let slots = if count > 1 { problem.rows() as u128 * count as u128 } else { 0 };
        Ok(Self { count: count as i32, ..Self::reserve(builder, slots, width)? })
    }

    /// Room for so many `slots`, which the caller numbers.
    pub(super) fn reserve(builder: &mut PlanBuilder<'_>, slots: u128, width: u32) -> Result<Self> {
        let (width, mut places) = (width.next_multiple_of(CHANNELS), [0; 2]);
        if slots > 0 {
            places = [builder.reserve::<f32>(slots * u128::from(width))?, builder.reserve::<[f32; 2]>(slots)?];
        }
        Ok(Self { count: 0, o: Global(places[0]), stats: Global(places[1]), width: width as i32 })
    }

    /// The launch that follows the splits', unless there is only one.
    pub(crate) fn step(self, problem: &Problem, dtype: Float, softmax: SoftmaxParams, out: Rows) -> Option<Step> {
        let params =
            CombineParams { splits: self, rows: problem.rows() as i64, order: RowOrder::of(problem), softmax, out };
        let warps = problem.rows() * (out.columns as usize).div_ceil(CHANNELS as usize);
        (self.count > 1).then(|| Step::launch(Variant::Combine(dtype), warps.div_ceil(WARPS as usize) as u32, &params))
    }
}

impl<'k> SplitsInKernel<'k> {
    /// Which slot of the workspace a row's split has.
    pub(crate) fn slot(&self, row: Val<'k, i64>, split: Val<'k, i32>) -> Val<'k, i64> {
        row * self.count.widen() + split.widen()
    }

    pub(crate) fn write_stats(&self, slot: Val<'k, i64>, wanted: Val<'k, bool>, stats: SoftmaxStats<'k>) {
        self.stats_at(slot).store_vector_if(wanted, [stats.row_max, stats.row_sum]);
    }

    pub(super) fn stats_at(&self, slot: Val<'k, i64>) -> Val<'k, Global> {
        self.stats.offset(slot * 8)
    }

    /// Writes a warp's O, as the channels from `column`.
    pub(crate) fn write_o(
        &self,
        slots: PerRow<Val<'k, i64>>,
        wanted: PerRow<Val<'k, bool>>,
        column: Val<'k, i32>,
        o: &Accumulator<'k>,
    ) {
        o.store(slots.map(|slot| self.o_at(slot, column)), wanted, column.kernel().value(o.columns() as i32));
    }

    /// Writes the channels from `column`, and with the first ones the statistics.
    pub(crate) fn write_partial(
        &self,
        at: Val<'k, i64>,
        wanted: Val<'k, bool>,
        column: Val<'k, i32>,
        partial: Partial<'k>,
    ) {
        self.o_at(at, column).store_vector_if(wanted, partial.o);
        self.write_stats(at, wanted & column.eq(0), partial.stats);
    }

    pub(super) fn o_at(&self, slot: Val<'k, i64>, column: Val<'k, i32>) -> Val<'k, Global> {
        self.o.offset((slot * self.width.widen() + column.widen()) * 4)
    }

    /// Joins the `count` splits of a row, each of which has its `slot`, and writes this warp's channels of it. Those
    /// start at the column of `to`, and end no later than the row's `columns`.
    pub(super) fn combine(
        &self,
        (dtype, spread): (Float, Spread),
        softmax: &SoftmaxParamsInKernel<'k>,
        count: Val<'k, i32>,
        slot: impl Fn(Val<'k, i32>) -> Val<'k, i64>,
        (to, columns): (Destination<'k>, Val<'k, i32>),
    ) {
        let k = count.kernel();
        let (group, groups) = (k.lane() >> spread.lanes.ilog2() as i32, (WARP_THREADS / spread.lanes) as i32);
        let first_column = to.column + (k.lane() & (spread.lanes as i32 - 1)) * 4;
        let quads = || (0..spread.quads as usize).map(|quad| (quad, (4 * spread.lanes * quad as u32) as i32));
        let start = |_| [f32::NEG_INFINITY, 0.0, 0.0, 0.0, 0.0, 0.0].map(|initial| k.var(initial));
        let states: Vec<_> = quads().map(start).collect();
        // All quads use the first one's statistics, so the assembler works on those only once.
        let own = |quad: usize| Partial::from_array(states[quad].each_ref().map(|word| word.get()));
        let current = |quad| Partial { stats: own(0).stats, ..own(quad) };
        k.for_(k.value(0)..count, groups * spread.loads_at_once, |first| {
            let mut partials: Vec<_> = quads().map(|(quad, _)| vec![current(quad)]).collect();
            for (turn, split) in (0..spread.loads_at_once).map(|turn| (turn as usize, first + turn * groups + group)) {
                let (slot, exists) = (slot(split), split.lt(count) & first_column.lt(columns));
                for (quad, column) in quads() {
                    let o = self.o_at(slot, first_column).offset(4 * i64::from(column));
                    let loaded = Partial::load_if(exists, self.stats_at(slot), o);
                    let stats = partials[0].get(turn + 1).map_or(loaded.stats, |first| first.stats);
                    partials[quad].push(Partial { stats, ..loaded });
                }
            }
            for (state, partials) in states.iter().zip(&partials) {
                state
                    .iter()
                    .zip(Partial::join(partials, softmax).into_array())
                    .for_each(|(word, value)| word.set(value));
            }
        });
        let across_groups = |own: Partial<'k>, bit: u32| {
            Partial::join(&[own, Partial::from_array(own.into_array().map(|word| word.of_lane_xor(1 << bit)))], softmax)
        };
        let wholes: Vec<_> = quads()
            .map(|(quad, _)| (spread.lanes.ilog2()..WARP_THREADS.ilog2()).fold(current(quad), across_groups))
            .collect();
        let exists = |column: Val<'k, i32>| group.eq(0) & column.lt(columns);
        let factor =
            wholes[0].finish(softmax, dtype, Destination { column: first_column, exists: exists(first_column), ..to });
        for (quad, column) in quads().skip(1).map(|(quad, column)| (quad, first_column + column)) {
            store_quad(dtype, to.row, column, wholes[quad].o.map(|o| o * factor), exists(column));
        }
    }
}

pub(super) fn module(dtype: Float) -> Module {
    let k = &Kernel::new(format!("heedful_combine_{dtype}"), Target::Sm80, WARPS * WARP_THREADS);
    let CombineParamsInKernel { splits, rows, order, softmax, out } = k.argument::<CombineParams>("params");
    let warp = k.cta().widen() * i64::from(WARPS) + (k.thread() / WARP_THREADS as i32).widen();
    let warps_per_row = ((out.columns + (CHANNELS as i32 - 1)) / CHANNELS as i32).widen();
    let (row, column) = (warp / warps_per_row, (warp % warps_per_row).narrow() * CHANNELS as i32);

    k.if_(row.lt(rows).uniform(), || {
        let (matrix, position) = (row / order.q_len.widen(), (row % order.q_len.widen()).narrow());
        let [batch, head] = [matrix / order.heads.widen(), matrix % order.heads.widen()].map(|index| index.narrow());
        let start = out.row([batch, position, head]);
        let to = Destination { number: row, head: Some(head), row: start, column, exists: k.value(true) };
        splits.combine(
            (dtype, Spread::WIDEST),
            &softmax,
            splits.count,
            |split| splits.slot(row, split),
            (to, out.columns),
        );
    });
    k.finish()
}
