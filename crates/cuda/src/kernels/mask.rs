//! Hiding the keys outside each row's band.

use std::ops::Range;

use heedful_ptx::Val;
use heedful_ptx::tile::{Accumulator, PerRow, WARP_ROWS};

use super::schedule::{Schedule, Sequence, Tile};

/// What one warp's rows of a tile may see.
pub(crate) struct Mask<'k> {
    sequence: Sequence<Val<'k, i32>>,
    schedule: Schedule<Val<'k, i32>>,
    query: Val<'k, i32>,
    first_row: Val<'k, i32>,
    seen_by_all: Range<Val<'k, i32>>,
}

impl<'k> Mask<'k> {
    pub(crate) fn new(
        schedule: Schedule<Val<'k, i32>>,
        sequence: Sequence<Val<'k, i32>>,
        tile: &Tile<Val<'k, i32>>,
        first_row: Val<'k, i32>,
    ) -> Self {
        let [top, bottom] =
            [0, WARP_ROWS as i32 - 1].map(|row| sequence.keys(tile.query + schedule.unpack(first_row + row).0));
        Self { sequence, schedule, query: tile.query, first_row, seen_by_all: bottom.start..top.end }
    }

    /// Sets the hidden scores of the block at `key` to −∞. A block inside the band costs one branch.
    pub(crate) fn apply(&self, scores: &mut Accumulator<'k>, key: Val<'k, i32>) {
        let (k, columns) = (key.kernel(), scores.columns() as i32);
        let at_edge = key.lt(self.seen_by_all.start) | (self.seen_by_all.end - key).lt(columns);
        k.if_(at_edge.uniform(), || {
            // One bit for each element: the assembler moves seven bits into predicates with one instruction.
            let visible: PerRow<Vec<_>> = Accumulator::rows_of_thread(k).map(|row| {
                let keys = self.sequence.keys(self.query + self.schedule.unpack(self.first_row + row).0);
                let [start, end] = [keys.start, keys.end].map(|edge| Accumulator::rank_of_column((edge - key).max(0)));
                let bits_from = |rank: Val<'k, i32>| k.value(u32::MAX) << rank.max(0);
                (0..columns / 4).step_by(32).map(|first| bits_from(start - first) & !bits_from(end - first)).collect()
            });
            scores.update(|element, score| {
                let bit = visible[element.row][element.rank / 32] & 1 << (element.rank % 32);
                bit.ne(0).select(score, f32::NEG_INFINITY)
            });
        });
    }
}
