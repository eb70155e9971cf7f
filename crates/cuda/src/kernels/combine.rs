//! Keys split over blocks: what each split leaves in the workspace, and the kernel that makes one result of them.

use heedful_core::{Problem, Result};
use heedful_ptx::instruction::{Float, Global, WARP_THREADS};
use heedful_ptx::tile::{Accumulator, PerRow};
use heedful_ptx::{Kernel, Module, Target, Val, arguments};

use super::share::{Destination, Share};
use super::softmax::{Ending, Total};
use super::strided::{RowOrder, Rows};
use crate::plan::Draft;
use crate::{Step, Variant};

const WARPS: u32 = 4;

/// A warp takes this many channels of one row, four in each of eight lanes. Its four groups of lanes share the splits.
const CHANNELS: u32 = 32;
const GROUPS: i32 = 4;

/// Splits that a lane loads before it uses any, since the kernel is all latency.
const LOADS_AT_ONCE: i32 = 8;

arguments! {
    pub(crate) struct Splits => SplitsInKernel {
        pub count: i32,
        /// f32 `[row, split, width]`.
        sums: Global,
        /// A [`Total`] for each `[row, split]`.
        totals: Global,
        width: i32,
    }
}

arguments! {
    struct Call => CallInKernel {
        splits: Splits,
        rows: i64,
        order: RowOrder<i32>,
        ending: Ending,
        out: Rows,
    }
}

impl Splits {
    /// For a kernel whose rows of sums have `width`.
    pub(crate) fn plan(draft: &mut Draft<'_>, problem: &Problem, count: usize, width: u32) -> Result<Self> {
        let (width, mut places) = (width.next_multiple_of(CHANNELS), [0; 2]);
        if count > 1 {
            let shares = problem.rows() as u128 * count as u128;
            places = [draft.reserve::<f32>(shares * u128::from(width))?, draft.reserve::<[f32; 2]>(shares)?];
        }
        Ok(Self { count: count as i32, sums: Global(places[0]), totals: Global(places[1]), width: width as i32 })
    }

    /// The launch that follows the splits', unless there is only one.
    pub(crate) fn step(self, problem: &Problem, dtype: Float, ending: Ending, out: Rows) -> Option<Step> {
        let call = Call { splits: self, rows: problem.rows() as i64, order: RowOrder::of(problem), ending, out };
        let warps = problem.rows() * (out.columns as usize).div_ceil(CHANNELS as usize);
        (self.count > 1).then(|| Step::launch(Variant::Combine(dtype), warps.div_ceil(WARPS as usize) as u32, &call))
    }
}

impl<'k> SplitsInKernel<'k> {
    /// Which share of the workspace a row's split has.
    pub(crate) fn share(&self, row: Val<'k, i64>, split: Val<'k, i32>) -> Val<'k, i64> {
        row * self.count.widen() + split.widen()
    }

    pub(crate) fn write_total(&self, share: Val<'k, i64>, wanted: Val<'k, bool>, total: Total<'k>) {
        self.totals.offset(share * 8).store_vector_if(wanted, [total.base, total.sum]);
    }

    /// Writes a warp's sums, as the channels from `column`.
    pub(crate) fn write_sums(
        &self,
        shares: PerRow<Val<'k, i64>>,
        wanted: PerRow<Val<'k, bool>>,
        column: Val<'k, i32>,
        sums: &Accumulator<'k>,
    ) {
        sums.store(
            shares.map(|share| self.sums_at(share, column)),
            wanted,
            column.kernel().value(sums.columns() as i32),
        );
    }

    /// Writes the channels from `column`, and with the first ones the total.
    pub(crate) fn write_share(&self, at: Val<'k, i64>, wanted: Val<'k, bool>, column: Val<'k, i32>, share: Share<'k>) {
        self.sums_at(at, column).store_vector_if(wanted, share.sums);
        self.write_total(at, wanted & column.eq(0), share.total);
    }

    fn sums_at(&self, share: Val<'k, i64>, column: Val<'k, i32>) -> Val<'k, Global> {
        self.sums.offset((share * self.width.widen() + column.widen()) * 4)
    }
}

pub(super) fn module(dtype: Float) -> Module {
    let k = &Kernel::new(format!("heedful_combine_{dtype}"), Target::Sm80, WARPS * WARP_THREADS);
    let CallInKernel { splits, rows, order, ending, out } = k.argument::<Call>("call");
    let warp = k.block().widen() * i64::from(WARPS) + (k.thread() / WARP_THREADS as i32).widen();
    let warps_per_row = ((out.columns + (CHANNELS as i32 - 1)) / CHANNELS as i32).widen();
    let (row, group) = (warp / warps_per_row, k.lane() >> 3);
    let column = (warp % warps_per_row).narrow() * CHANNELS as i32 + (k.lane() & 7) * 4;

    k.if_(row.lt(rows).uniform(), || {
        let state = [f32::NEG_INFINITY, 0.0, 0.0, 0.0, 0.0, 0.0].map(|initial| k.var(initial));
        let current = || Share::from_array(state.each_ref().map(|word| word.get()));
        k.for_(k.value(0)..splits.count, GROUPS * LOADS_AT_ONCE, |first| {
            let load = |turn: i32| {
                let split = first + turn * GROUPS + group;
                let (share, exists) = (splits.share(row, split), split.lt(splits.count) & column.lt(out.columns));
                Share::load_if(exists, splits.totals.offset(share * 8), splits.sums_at(share, column))
            };
            let shares: Vec<_> = [current()].into_iter().chain((0..LOADS_AT_ONCE).map(load)).collect();
            state.iter().zip(Share::join(&shares, &ending).into_array()).for_each(|(word, value)| word.set(value));
        });
        let whole = [8, 16].into_iter().fold(current(), |own, lanes| {
            Share::join(&[own, Share::from_array(own.into_array().map(|word| word.of_lane_xor(lanes)))], &ending)
        });

        let (matrix, position) = (row / order.q_len.widen(), (row % order.q_len.widen()).narrow());
        let [batch, head] = [matrix / order.heads.widen(), matrix % order.heads.widen()].map(|index| index.narrow());
        let (start, exists) = (out.row([batch, position, head]), group.eq(0) & column.lt(out.columns));
        whole.finish(&ending, dtype, Destination { number: row, head: Some(head), row: start, column, exists });
    });
    k.finish()
}
