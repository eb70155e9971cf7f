//! The order in which CTAs take tiles.
//!
//! Tiles come in *units*, within which they read the same data and are ranked from the most work to the least. Units
//! are taken one after another, so that the CTAs at work find that data in L2. The final few, the *tail*, are taken
//! together by rank, so that the kernel ends on its shortest tiles and all CTAs finish at once.

use heedful_core::{Error, Result};
use heedful_ptx::arguments;

use super::integer::Integer;
use crate::Card;

/// Measured on an H100 by `examples/tune`: fewer leave CTAs idle at the end, and more spill out of L2.
pub(crate) const TAIL_TILES_PER_CTA: u32 = 2;

arguments! {
    pub(crate) struct Queue<I> {
        pub tiles: I,
        pub tiles_per_unit: I,
        units_before_tail: I,
        tail_units: I,
    }
}

impl Queue<i32> {
    /// The tail has at least `tail_tiles`. Neither size may be zero.
    pub(crate) fn new(card: &Card, units: usize, tiles_per_unit: usize, tail_tiles: usize) -> Result<Self> {
        let tail_units = tail_tiles.div_ceil(tiles_per_unit).min(units);
        Ok(Self {
            tiles: count_tiles(card, &[units, tiles_per_unit])?,
            tiles_per_unit: tiles_per_unit as i32,
            units_before_tail: (units - tail_units) as i32,
            tail_units: tail_units as i32,
        })
    }

    /// The same with a longer tail, before which the units make whole bands of so many.
    pub(crate) fn in_bands(self, band: i32) -> Self {
        let rest = self.units_before_tail % band;
        Self { units_before_tail: self.units_before_tail - rest, tail_units: self.tail_units + rest, ..self }
    }
}

/// The product of `factors`. Each CTA draws one number past the last tile, so there is room above it.
pub(crate) fn count_tiles(card: &Card, factors: &[usize]) -> Result<i32> {
    let product = factors.iter().fold(1usize, |product, &factor| product.saturating_mul(factor));
    (product < 1 << 30).then_some(product as i32).ok_or_else(|| Error::Unsupported {
        device: card.device_name(),
        reason: "the problem has more than 2^30 tiles; split the batch".into(),
    })
}

impl<I: Integer> Queue<I> {
    /// The number of the tail's first tile.
    pub(crate) fn tail(&self) -> I {
        self.units_before_tail * self.tiles_per_unit
    }

    /// The unit of the tile that is taken as number `index`, and its rank. Within a unit, ranks are taken in order.
    pub(crate) fn unit_and_rank(&self, index: I) -> (I, I) {
        let tail = self.tail();
        let before_tail = |before: I, within: I| index.if_below(tail, before, within);
        let (slow, fast) = before_tail(index, index - tail).div_rem(before_tail(self.tiles_per_unit, self.tail_units));
        (before_tail(slow, self.units_before_tail + fast), before_tail(fast, slow))
    }

    /// Likewise, where each `band` of units is taken together by rank, as the tail is.
    pub(crate) fn unit_and_rank_in_bands(&self, index: I, band: I) -> (I, I) {
        let tail = self.tail();
        let before_tail = |before: I, within: I| index.if_below(tail, before, within);
        let first_unit = before_tail(index / (band * self.tiles_per_unit) * band, self.units_before_tail);
        let (rank, unit) = (index - first_unit * self.tiles_per_unit).div_rem(before_tail(band, self.tail_units));
        (first_unit + unit, rank)
    }
}
