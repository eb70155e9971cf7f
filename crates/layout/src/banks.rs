//! Bank conflicts in shared memory.

use std::collections::HashSet;

use crate::tile::GROUP_ROWS;
use crate::{PIECE_BYTES, Tile};

const BANKS: u32 = 32;
const WORD_BYTES: u32 = 4;
const LANES: u32 = 32;

/// The bank that holds a byte.
pub fn bank(byte: u32) -> u32 {
    byte / WORD_BYTES % BANKS
}

/// What a warp reads at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Each lane one element, side by side in a row.
    Row,
    /// Each lane one element, one above the other in a column.
    Column,
    /// One matrix of `ldmatrix` or `stmatrix`: 16 bytes from each of 8 rows.
    Ldmatrix,
}

impl Tile {
    /// How many passes the worst such access takes, where 1 is no conflict. `None` if the tile does not allow it.
    pub fn conflicts(&self, access: Access) -> Option<u32> {
        let ([rows, columns], piece) = (self.shape(), PIECE_BYTES / self.element().bytes());
        let (height, width) = match access {
            Access::Row => (1, LANES),
            Access::Column => (LANES, 1),
            Access::Ldmatrix if rows >= GROUP_ROWS && columns.is_multiple_of(piece) => (GROUP_ROWS, piece),
            Access::Ldmatrix => return None,
        };
        let passes = |top: u32, left: u32| {
            let in_row = |row| (left..columns.min(left + width)).map(move |column| self.byte(row, column));
            passes((top..rows.min(top + height)).flat_map(in_row))
        };
        let in_band = |top| (0..columns).step_by(width as usize).map(move |left| passes(top, left));
        (0..rows).step_by(height as usize).flat_map(in_band).max()
    }
}

/// A bank serves one word in each pass, to any number of lanes.
fn passes(bytes: impl Iterator<Item = u32>) -> u32 {
    let mut load = [0; BANKS as usize];
    let words: HashSet<_> = bytes.map(|byte| byte / WORD_BYTES).collect();
    words.into_iter().for_each(|word| load[(word % BANKS) as usize] += 1);
    load.into_iter().fold(0, u32::max)
}
