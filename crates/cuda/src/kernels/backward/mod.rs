//! What a backward kernel is on any chip: its parameters, its arithmetic, its workspace, and the kernels around it.
//!
//! ```text
//! S  = Q·Kᵀ       P  = exp(S − LSE)        dV += Pᵀ·dO
//! dP = dO·Vᵀ      dS = P ∘ (dP − delta)    dK += dSᵀ·Q      dQ += dS·K
//! ```
//!
//! The main kernel gives each CTA a tile of keys, whose dK and dV it keeps in registers. Every CTA has a share of dQ,
//! so those are added up in f32 in the [`DqAccumulator`]. [`preprocess`] clears that and writes each row's
//! [`RowStat`]s, [`coarse`] corrects them in rows with a large LSE, and [`postprocess`] rounds the accumulator into dQ.

mod blocks;
mod coarse;
pub(crate) mod exact;
mod job;
mod order;
mod params;
pub(crate) mod parts;
mod pieces;
pub(crate) mod postprocess;
pub(crate) mod preprocess;
mod row_sums;
mod scores;
pub(crate) mod sparse;
pub(crate) mod sum;
mod variant;
mod wide;

use std::fmt;

pub(crate) use blocks::QueryBlock;
pub use coarse::CoarseKernel;
use heedful_core::{DTypes, Problem, Result};
use heedful_ptx::instruction::{Float, Global, WARPGROUP_WARPS};
use heedful_ptx::tile::{Adder, WARP_ROWS, WARPGROUP_ROWS};
use heedful_ptx::{Val, arguments};
pub(crate) use job::BackwardJob;
pub(crate) use params::{BackwardOperands, BackwardParams};
pub(crate) use scores::BlockScores;
pub use variant::{Backward, GradientTiling};
pub use wide::{PatchTiling, WideTiling};

use super::dtypes;
use super::queue::count_tiles;
use super::sequences::{Batch, Side, Span};
use crate::plan::PlanBuilder;

/// Wider heads have [kernels of their own](wide).
pub(crate) const NARROW_WIDTH: u32 = 256;

/// The most warps that each sum a part of a tile's dQ.
pub(crate) const ADDING_WARPS: u32 = 2 * WARPGROUP_WARPS;

/// The channels of one product for dQᵀ, whose rows they are.
pub(crate) const DQ_CHANNELS: u32 = WARPGROUP_ROWS;

/// A backward kernel's blocks of queries, each of which has a tile of the dQ accumulator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QueryTiles {
    pub(crate) dtypes: DTypes<Float>,
    pub(crate) width: u32,
    pub(crate) v_width: u32,
    pub(crate) queries: u32,
    pub(crate) order: DqOrder,
    pub(crate) ragged: bool,
    pub(crate) dropout: bool,
}

/// How a tile of the dQ accumulator lies: as the registers of the warps that add to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum DqOrder {
    /// In two [shares](QueryTiles::share), each added in vectors by a warpgroup.
    Transposed,
    /// Likewise, but by couriers, of which the first to come stores its share. So nothing is cleared.
    Delivered,
    /// Each 16 queries in turn, [added atomically](heedful_ptx::tile::Accumulator::add_atomically).
    ByRegister,
    /// There is none, and a record has only statistics.
    None,
}

/// One of the row statistics: an array in each record, with a word for each query.
#[derive(Clone, Copy)]
pub(crate) enum RowStat {
    /// What is subtracted from the row's scores before they are scaled: its maximum if it is coarse, and else zero.
    RowMax,
    /// What is then added, in base 2, to give the logarithm of P: minus the LSE unless the row is coarse, and −∞
    /// if it sees nothing or does not exist.
    Offset,
    /// `dO·O − dLSE`.
    Delta,
    /// The row's two words for dropout.
    DropoutFirst,
    DropoutSecond,
    /// In f32 only, a factor on P that takes most of `Offset`'s place. A sum in the exponent would round P as coarsely
    /// as the LSE is rounded.
    Normaliser,
}

impl QueryTiles {
    /// With no more than its dQ depends on, so that one postprocess kernel serves many.
    pub(crate) fn of_dq(self) -> Self {
        Self { v_width: self.width, dropout: false, ..self }
    }

    pub(crate) fn dq_bytes(&self) -> u32 {
        match self.order {
            DqOrder::Transposed | DqOrder::Delivered => ADDING_WARPS * Adder::bytes(self.share_columns()),
            DqOrder::ByRegister => self.queries / WARP_ROWS * Adder::bytes(self.width),
            DqOrder::None => 0,
        }
    }

    pub(crate) fn stat_offset(&self, stat: RowStat) -> u32 {
        let is_moved_up = matches!(stat, RowStat::Normaliser) && !self.dropout;
        (if is_moved_up { RowStat::DropoutFirst } else { stat }) as u32 * self.queries * 4
    }

    pub(crate) fn stat_bytes(&self) -> u32 {
        self.stat_offset(RowStat::Normaliser) + if self.has_normaliser() { self.queries * 4 } else { 0 }
    }

    fn is_wide(&self) -> bool {
        self.width > NARROW_WIDTH
    }

    pub(crate) fn has_normaliser(&self) -> bool {
        self.dtypes.v == Float::Single
    }

    /// A transposed dQ is in panels of 64 channels. Each of two warpgroups has so many whole ones and, if one is left, half
    /// of its queries.
    fn whole_panels(&self) -> u32 {
        self.width.div_ceil(DQ_CHANNELS) / 2
    }

    /// The columns of all the products of a warpgroup's [share](Self::share).
    pub(crate) fn share_columns(&self) -> u32 {
        self.width.div_ceil(DQ_CHANNELS) * self.queries / 2
    }

    /// The products that make a warpgroup's share of a transposed dQ: each one's panel, first query and number of those.
    pub(crate) fn share<'k>(&self, group: Val<'k, i32>) -> Vec<(Val<'k, i32>, Val<'k, i32>, u32)> {
        let (k, whole, half) = (group.kernel(), self.whole_panels() as i32, self.queries / 2);
        let last = (self.width.div_ceil(DQ_CHANNELS) % 2 == 1).then(|| (k.value(2 * whole), group * half as i32, half));
        (0..whole).map(|nth| (group * whole + nth, k.value(0), self.queries)).chain(last).collect()
    }

    /// Where in a tile's transposed dQ the 16 channels from `channel` of the 8 queries from `query` lie.
    fn dq_offset<'k>(&self, channel: u32, query: Val<'k, i32>) -> Val<'k, i32> {
        let (whole, panel, half) = (self.whole_panels(), channel / DQ_CHANNELS, self.queries / 2);
        let (group, nth, columns, column) = match panel < 2 * whole {
            true => (query.kernel().value((panel / whole) as i32), panel % whole, self.queries, query),
            false => (query / half as i32, whole, half, query % half as i32),
        };
        let in_share = nth * WARPGROUP_WARPS * self.queries + channel % DQ_CHANNELS / WARP_ROWS * columns;
        (group * (WARPGROUP_WARPS * self.share_columns()) as i32 + in_share as i32 + column) * Adder::bytes(1) as i32
    }
}

impl fmt::Display for QueryTiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { width, v_width, queries, .. }, dtype) = (self, dtypes::Name(self.dtypes));
        let flag = |is_set, name| if is_set { name } else { "" };
        write!(
            f,
            "{dtype}_d{width}_v{v_width}_{queries}{}{}{}",
            match self.order {
                DqOrder::Transposed => "_transposed",
                DqOrder::Delivered => "_delivered",
                DqOrder::ByRegister => "",
                DqOrder::None => "_stats",
            },
            flag(self.ragged, "_ragged"),
            flag(self.dropout, "_dropout")
        )
    }
}

arguments! {
    /// dQ in f32, in the workspace. Each `[batch entry, head, block of queries]` has a record there, which is a tile
    /// of dQ and its [`RowStat`]s.
    pub(crate) struct DqAccumulator => DqAccumulatorInKernel {
        pub records: i32,
        heads: i32,
        tiles_per_entry: i32,
        stats: Global,
        dq: Global,
        /// For each record, a counter for each part of its dQ that is added on its own.
        turns: Global,
        /// A word for each tile, by its number, that says whether it has a coarse row.
        flags: Global,
        /// How many have.
        coarse_tiles: Global,
        /// How many tiles of keys have been drawn.
        pub counter: Global,
    }
}

impl DqAccumulator {
    pub(crate) fn plan(builder: &mut PlanBuilder<'_>, problem: &Problem, tiles: QueryTiles) -> Result<Self> {
        let (entries, tiles_per_entry) = Side::Queries.cut(problem, tiles.queries);
        let records = count_tiles(builder.card, &[entries, problem.heads(), tiles_per_entry])?;
        let mut reserve = |bytes: u32| builder.reserve::<u8>(records as u128 * u128::from(bytes)).map(Global);
        let (stats, dq, turns) = (reserve(tiles.stat_bytes())?, reserve(tiles.dq_bytes())?, reserve(4 * ADDING_WARPS)?);
        let (heads, tiles_per_entry, flags) = (problem.heads() as i32, tiles_per_entry as i32, reserve(4)?);
        let (coarse_tiles, counter) = (Global(builder.reserve::<u32>(1)?), Global(builder.reserve::<u32>(1)?));
        Ok(Self { records, heads, tiles_per_entry, stats, dq, turns, flags, coarse_tiles, counter })
    }
}

/// The tile of queries that a CTA of [`preprocess`], [`coarse`] or [`postprocess`] has.
#[derive(Clone, Copy)]
struct OwnTile<'k> {
    span: Span<'k>,
    head: Val<'k, i32>,
    first_query: Val<'k, i32>,
    record: Val<'k, i32>,
}

impl<'k> DqAccumulatorInKernel<'k> {
    /// `tile` is counted within the batch entry.
    pub(crate) fn record(&self, entry: Val<'k, i32>, head: Val<'k, i32>, tile: Val<'k, i32>) -> Val<'k, i32> {
        (entry * self.heads + head) * self.tiles_per_entry + tile
    }

    pub(crate) fn stats(&self, tiles: QueryTiles, record: Val<'k, i32>) -> Val<'k, Global> {
        self.stats.offset(record.cast::<u32>().mul_wide(tiles.stat_bytes()))
    }

    pub(crate) fn tile(&self, tiles: QueryTiles, record: Val<'k, i32>) -> Val<'k, Global> {
        self.dq.offset(record.cast::<u32>().mul_wide(tiles.dq_bytes()))
    }

    /// Where a warpgroup's [share](QueryTiles::share) of that lies.
    pub(crate) fn share(&self, tiles: QueryTiles, record: Val<'k, i32>, group: Val<'k, i32>) -> Val<'k, Global> {
        self.dq.offset((record * 2 + group).cast::<u32>().mul_wide(tiles.dq_bytes() / 2))
    }

    /// The counter of one `part` of a record's dQ.
    pub(crate) fn turn(&self, record: Val<'k, i32>, part: Val<'k, i32>) -> Val<'k, Global> {
        self.turns.offset(record.cast::<u32>().mul_wide(4 * ADDING_WARPS)).offset(part.cast::<u32>().mul_wide(4))
    }

    /// The number of the tile that a CTA of the kernels around the main one has. They run against the main one's order,
    /// so that each starts on what the kernel before it has left in L2.
    fn number_of_cta(&self) -> Val<'k, i32> {
        self.records - 1 - self.records.kernel().cta()
    }

    /// Where one of the statistics of a record's `row` lies.
    fn stat(&self, tiles: QueryTiles, record: Val<'k, i32>, stat: RowStat, row: Val<'k, i32>) -> Val<'k, Global> {
        self.stats(tiles, record).offset((row * 4 + tiles.stat_offset(stat) as i32).widen())
    }

    /// Runs `body` unless the tile with this number has no rows. Neighbours have neighbouring heads, as in memory.
    fn with_tile(&self, number: Val<'k, i32>, tiles: QueryTiles, batch: &Batch<'k>, body: impl FnOnce(OwnTile<'k>)) {
        let (k, head, rest) = (number.kernel(), number % self.heads, number / self.heads);
        let (tile, entry) = (rest % self.tiles_per_entry, rest / self.tiles_per_entry);
        let (span, own_tile) = batch.find_together(Side::Queries, entry, tile, k.value(tiles.queries as i32));
        let first_query = own_tile * tiles.queries as i32;
        let record = self.record(entry, head, tile);
        k.if_(first_query.lt(span.sequence.q_len).uniform(), || body(OwnTile { span, head, first_query, record }));
    }
}
