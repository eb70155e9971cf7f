//! Split-K where the GPU chooses the cuts, so that each row has its own number of parts.
//!
//! A CTA leaves at most two parts of tiles: one that follows another CTA's, and one that opens its tile. The parts of a
//! tile come from CTAs that are equally far apart.

use std::fmt;

use heedful_core::{Problem, Result};
use heedful_ptx::instruction::{Float, Global, WARP_THREADS};
use heedful_ptx::tile::Accumulator;
use heedful_ptx::{Kernel, Module, Target, Val, arguments};

use super::combine::{Splits, Spread};
use super::dtypes::{FLOATS, float};
use super::partial::Destination;
use super::softmax::{SoftmaxParams, SoftmaxStats};
use super::strided::Rows;
use crate::plan::PlanBuilder;
use crate::{Card, Step, Variant};

/// Each with the most rows that it is for. Few rows have many parts each, and of many rows most have one or two.
const SPREADS: [(usize, Spread); 3] = [
    (128, Spread::WIDEST),
    (1024, Spread { lanes: 32, quads: 1, loads_at_once: 8 }),
    (usize::MAX, Spread { lanes: 32, quads: 4, loads_at_once: 3 }),
];

const WARPS: u32 = 4;

/// About as many as a multiprocessor holds. Each further wave would add its own latency.
const RESIDENT_CTAS: u32 = 8;

/// The channels of a part.
const WIDTH: u32 = 512;

/// A row's record: the slot of its opening part, the number of its parts, its head, a spare word, and where it goes.
const RECORD_BYTES: i64 = 32;

/// The kernel that combines them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PartsKernel {
    dtype: Float,
    spread: Spread,
}

arguments! {
    pub(crate) struct Parts => PartsInKernel {
        splits: Splits,
        /// One for each row, so that the kernel that combines them need not divide.
        records: Global,
        tile_rows: i32,
        /// From the CTA of one part to that of the next.
        pub cta_step: i32,
    }
}

arguments! {
    struct CombineParams => CombineParamsInKernel {
        parts: Parts,
        rows: i32,
        columns: i32,
        softmax: SoftmaxParams,
    }
}

impl Parts {
    pub(crate) fn plan(
        builder: &mut PlanBuilder<'_>,
        problem: &Problem,
        [ctas, tile_rows]: [u32; 2],
        cta_step: i32,
    ) -> Result<Self> {
        Ok(Self {
            splits: Splits::reserve(builder, (2 * ctas * tile_rows).into(), WIDTH)?,
            records: Global(builder.reserve::<[u8; RECORD_BYTES as usize]>(problem.rows() as u128)?),
            tile_rows: tile_rows as i32,
            cta_step,
        })
    }

    /// The launch that combines them.
    pub(crate) fn step(self, card: &Card, problem: &Problem, dtype: Float, softmax: SoftmaxParams, out: Rows) -> Step {
        let (_, spread) = SPREADS.into_iter().find(|&(most, _)| problem.rows() <= most).expect("the last takes any");
        let params = CombineParams { parts: self, rows: problem.rows() as i32, columns: out.columns, softmax };
        // Where there are many rows, few were cut. So each warp looks at several.
        let most = (problem.rows() as u32 * (WIDTH / spread.channels())).div_ceil(WARPS);
        let ctas = most.min(RESIDENT_CTAS * card.multiprocessors).max(most.div_ceil(WARP_THREADS));
        Step::launch(Variant::CombineParts(PartsKernel { dtype, spread }), ctas, &params)
    }
}

impl<'k> PartsInKernel<'k> {
    /// Records this CTA's part of one of a thread's rows, which is `row` of its tile and goes `to` there, and gives the
    /// place for its O. `count` is 0 for a part that follows another, and else the number of parts.
    pub(crate) fn leave(
        &self,
        row: Val<'k, i32>,
        to: Destination<'k>,
        count: Val<'k, i32>,
        stats: SoftmaxStats<'k>,
    ) -> Val<'k, Global> {
        let (k, zero) = (row.kernel(), row.kernel().value(0));
        let slot = self.slot(k.cta(), count.min(1), row);
        // Two of the row's lanes fill a whole sector, which L2 then need not fetch.
        let (half, [low, high]) = (k.lane() & 3, to.row.words().map(|it| it.cast()));
        let words = [(slot, low), (count, high), (to.head.unwrap_or(zero), zero), (zero, zero)];
        let record = self.records.offset(to.number * RECORD_BYTES + (half * 16).widen());
        record
            .store_vector_if(to.exists & half.lt(2) & count.gt(0), words.map(|(a, b)| half.eq(0).select::<i32>(a, b)));
        self.splits.write_stats(slot.widen(), to.exists & Accumulator::leads_row(k) & count.ne(1), stats);
        self.splits.o_at(slot.widen(), zero)
    }

    /// The room for the O of a CTA's part that follows another.
    pub(crate) fn following_o(&self, cta: Val<'k, i32>) -> Val<'k, Global> {
        let zero = cta.kernel().value(0);
        self.splits.o_at(self.slot(cta, zero, zero).widen(), zero)
    }

    /// Loads the statistics of a `row` of that part, if it `exists`.
    pub(crate) fn following_stats(
        &self,
        cta: Val<'k, i32>,
        row: Val<'k, i32>,
        exists: Val<'k, bool>,
    ) -> SoftmaxStats<'k> {
        SoftmaxStats::load_if(exists, self.splits.stats_at(self.slot(cta, cta.kernel().value(0), row).widen()))
    }

    fn slot(&self, cta: Val<'k, i32>, opens: Val<'k, i32>, row: Val<'k, i32>) -> Val<'k, i32> {
        (cta * 2 + opens) * self.tile_rows + row
    }
}

impl PartsKernel {
    /// Every one.
    pub fn all() -> impl Iterator<Item = Self> {
        FLOATS.map(float).into_iter().flat_map(|dtype| SPREADS.map(|(_, spread)| Self { dtype, spread }))
    }

    pub(super) fn module(self) -> Module {
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm90a, WARPS * WARP_THREADS);
        let CombineParamsInKernel { parts, rows, columns, softmax } = k.argument::<CombineParams>("params");
        let (warp, warps) = (k.cta() * WARPS as i32 + k.warp_index(), k.ctas() * WARPS as i32);
        let channels = self.spread.channels();
        let place = |nth: Val<'_, i32>| {
            let number = warp + warps * nth;
            (number >> (WIDTH / channels).ilog2() as i32, (number * channels as i32) & (WIDTH as i32 - 1))
        };
        k.wait_for_previous_kernel();
        let (row, _) = place(k.lane());
        let record = parts.records.offset(row.widen() * RECORD_BYTES);
        let [opening, count, head, _] = record.load_vector_if::<4>(row.lt(rows)).map(|it| it.cast::<i32>());
        let start = Val::from_words(record.offset(16).load_vector_if(row.lt(rows)));
        let cut = k.var(count.gt(1).in_which_lanes());
        k.while_(
            || cut.get().ne(0).uniform(),
            || {
                let nth = k.value(31) - cut.get().leading_zeros();
                cut.set(cut.get() ^ k.value(1u32) << nth);
                let ([opening, count, head], start) =
                    ([opening, count, head].map(|it| it.of_lane(nth)), start.in_lane(nth));
                let (row, column) = place(nth);
                let slot = |part: Val<'_, i32>| {
                    (opening + (part * 2 * parts.cta_step - part.min(1)) * parts.tile_rows).widen()
                };
                let to =
                    Destination { number: row.widen(), head: Some(head), row: start, column, exists: k.value(true) };
                parts.splits.combine((self.dtype, self.spread), &softmax, count, slot, (to, columns));
            },
        );
        k.finish()
    }
}

impl fmt::Display for PartsKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "combine_parts_{}_by_{}", self.dtype, self.spread.channels())
    }
}
