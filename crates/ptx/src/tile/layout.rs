//! Where a tile's elements lie in shared memory.

/// Columns of a panel: 128 bytes of each row, the span of the swizzle and the width of a TMA box.
pub const PANEL_COLUMNS: u32 = 64;

pub(super) const ELEMENT_BYTES: u32 = 2;
pub(super) const ROW_BYTES: u32 = PANEL_COLUMNS * ELEMENT_BYTES;

/// The swizzle moves pieces of this size, and repeats after [`SWIZZLE_ROWS`].
pub(super) const PIECE_BYTES: u32 = 16;
pub(super) const SWIZZLE_ROWS: u32 = 8;

/// A matrix of 16-bit elements as TMA writes it and the tensor cores read it.
///
/// It is a run of panels, each holding 64 columns of all rows. Within a panel, the eight 16-byte pieces of row `r` are
/// permuted by `xor` with `r % 8`, so that a column of pieces touches every bank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TileLayout {
    rows: u32,
    columns: u32,
    /// More than `rows` in a part of a taller tile.
    rows_in_panel: u32,
}

impl TileLayout {
    /// The swizzle is a function of the address, so a tile starts where its pattern does.
    pub const ALIGNMENT: u32 = SWIZZLE_ROWS * ROW_BYTES;

    /// # Panics
    /// Unless both sizes are multiples of 16, the depth of a product.
    pub fn new(rows: u32, columns: u32) -> Self {
        assert!(rows.is_multiple_of(16) && columns.is_multiple_of(16), "a tile of {rows} × {columns} is ragged");
        Self { rows, columns, rows_in_panel: rows }
    }

    /// A part that starts at a multiple of 8 rows and at a panel.
    pub(super) fn part(self, rows: u32, columns: u32) -> Self {
        assert!(rows.is_multiple_of(SWIZZLE_ROWS) && rows <= self.rows, "{rows} rows are no part of {self:?}");
        Self { rows, columns, ..self }
    }

    /// Its height.
    pub fn rows(self) -> u32 {
        self.rows
    }

    /// Its width.
    pub fn columns(self) -> u32 {
        self.columns
    }

    /// Its size. The last panel takes its whole room, however few of its columns are used.
    pub fn bytes(self) -> u32 {
        self.panels() * self.panel_bytes()
    }

    pub(crate) fn panels(self) -> u32 {
        self.columns.div_ceil(PANEL_COLUMNS)
    }

    pub(crate) fn panel_bytes(self) -> u32 {
        self.rows_in_panel * ROW_BYTES
    }

    /// The byte at which an element lies.
    pub fn offset(self, row: u32, column: u32) -> u32 {
        let in_row = (column % PANEL_COLUMNS * ELEMENT_BYTES) ^ (row % SWIZZLE_ROWS * PIECE_BYTES);
        column / PANEL_COLUMNS * self.panel_bytes() + row * ROW_BYTES + in_row
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn layouts() -> impl Iterator<Item = TileLayout> {
        [16, 64, 80, 176].into_iter().flat_map(|rows| [16, 64, 80, 256].map(|columns| TileLayout::new(rows, columns)))
    }

    #[test]
    fn every_element_has_a_place_of_its_own() {
        for layout in layouts() {
            let mut places = HashSet::new();
            for (row, column) in (0..layout.rows).flat_map(|row| (0..layout.columns).map(move |column| (row, column))) {
                let place = layout.offset(row, column);
                assert!(place < layout.bytes() && places.insert(place), "{layout:?} at ({row}, {column})");
            }
        }
    }

    #[test]
    fn an_eight_by_eight_matrix_meets_no_bank_twice() {
        for layout in layouts() {
            for column in (0..layout.columns).step_by(8) {
                let banks: HashSet<_> = (8..16).map(|row| layout.offset(row, column) % 128 / PIECE_BYTES).collect();
                assert_eq!(banks.len(), 8, "{layout:?} at column {column}");
            }
        }
    }

    #[test]
    fn the_swizzle_xors_address_bits_7_to_9_into_bits_4_to_6() {
        let layout = TileLayout::new(64, 64);
        for plain in (0..layout.bytes()).step_by(2) {
            assert_eq!(layout.offset(plain / 128, plain % 128 / 2), plain ^ (plain >> 3 & 0x70));
        }
    }
}
