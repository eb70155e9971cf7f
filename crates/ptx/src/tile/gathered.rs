//! A warp's 16 rows of a tile for the tensor cores, which it fetches itself from rows that lie anywhere.

use std::ops::Range;

use heedful_layout::PIECE_BYTES;

use super::SharedTile;
use super::layout::ROW_BYTES;
use crate::Val;
use crate::instruction::{Global, Shared, WARP_THREADS};

/// Eight lanes share each row, so a warp moves four rows in each of this many turns.
pub const GATHER_TURNS: u32 = 4;

/// The rows of a [`SharedTile`] that one warp fills.
#[derive(Clone, Copy)]
pub struct GatheredRows<'k> {
    tile: SharedTile<'k>,
    first_row: Val<'k, i32>,
    lane: Val<'k, i32>,
}

impl<'k> SharedTile<'k> {
    /// Its 16 rows from `first_row`, a multiple of 16.
    #[track_caller]
    pub fn gathered_rows(self, first_row: Val<'k, i32>) -> GatheredRows<'k> {
        GatheredRows { tile: self, first_row, lane: first_row.kernel().lane() }
    }
}

impl<'k> GatheredRows<'k> {
    /// The same, with addresses that the assembler cannot work out ahead of a loop and keep in registers.
    #[must_use]
    #[track_caller]
    pub fn afresh(self) -> Self {
        Self { lane: self.lane.of_lane(self.lane) & (WARP_THREADS as i32 - 1), ..self }
    }

    /// Those that start so many `rows` further down: a multiple of 8.
    #[must_use]
    #[track_caller]
    pub fn below(self, rows: Val<'k, i32>) -> Self {
        Self { tile: self.tile.below_row(rows), ..self }
    }

    /// Which of the 16 this lane shares in a `turn`.
    #[track_caller]
    pub fn row(self, turn: u32) -> Val<'k, i32> {
        (self.lane >> 3) + (4 * turn) as i32
    }

    /// Which of the eight lanes of its row this is.
    #[track_caller]
    pub fn sharer(self) -> Val<'k, i32> {
        self.lane & 7
    }

    /// Where a `piece` of 16 bytes lies in this lane's [row](Self::row), counted from the start of `panel`.
    #[track_caller]
    pub fn place(self, turn: u32, panel: u32, piece: Val<'k, i32>) -> Val<'k, Shared> {
        let (row, panel_bytes) = (self.row(0), self.tile.layout.panel_bytes());
        let own = (self.first_row + row) * ROW_BYTES as i32
            + ((piece & 7) ^ row) * PIECE_BYTES as i32
            + (piece >> 3) * panel_bytes as i32;
        // Four rows on, the swizzle differs in one bit.
        let place = self.tile.start.offset(own).cast::<u32>() ^ (turn % 2 * 4 * PIECE_BYTES);
        place.cast::<Shared>().offset((4 * turn * ROW_BYTES + panel * panel_bytes) as i32)
    }

    /// Starts to fill some `panels`. Lane `r` gives the `start` of row `r`, or null for zeros. They take the `bytes` of it
    /// in that range, and zeros after those.
    #[track_caller]
    pub fn fetch(self, panels: Range<u32>, start: Val<'k, Global>, bytes: Range<Val<'k, i32>>) {
        let own_byte = bytes.start + self.sharer() * PIECE_BYTES as i32;
        for turn in 0..GATHER_TURNS {
            let start = start.in_lane(self.row(turn));
            let (from, bytes_left) = (start.offset(own_byte.widen()), start.is_given().select(bytes.end - own_byte, 0));
            for (byte, panel) in (0..).step_by(ROW_BYTES as usize).zip(panels.clone()) {
                self.place(turn, panel, self.sharer()).fetch_piece(from.offset(i64::from(byte)), bytes_left.le(byte));
            }
        }
    }
}
