//! A tile that is stored in shared memory with one swizzle, or none, and read with another.

use heedful_layout::Swizzle;
use itertools::{Itertools, iproduct};

/// Every map within tiles repeats after this many rows, and after as many keys of the weights.
pub(super) const PERIOD: usize = 128;

/// What is cut into the lines of memory that a swizzle permutes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Lines {
    /// Whole rows. Those of the weights are a tile of [`PERIOD`] keys.
    Rows,
    /// Rows, in panels of so many bytes.
    Panels(u32),
    /// Columns, likewise: the tile is stored transposed.
    Columns(u32),
    /// Rows, which each side takes to lie in panels as wide as its own swizzle, as TMA writes a tile of this height.
    OwnPanels(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Mismatch {
    stored: Swizzle,
    read: Swizzle,
    /// Of one element. A file's dtype need not be the one that the kernel held it in.
    bytes: u32,
    lines: Lines,
}

impl Mismatch {
    /// Each that differs on rows of `columns` elements, with the widest swizzles and then these `bytes` first.
    pub(super) fn all(columns: usize, bytes: u32) -> impl Iterator<Item = Self> {
        let pairs = Swizzle::ALL.into_iter().tuple_combinations::<(_, _)>();
        let pairs = pairs.sorted_by_key(|(narrow, wide)| (narrow.span(), std::cmp::Reverse(wide.span()))).collect_vec();
        iproduct!([bytes, 2, 4, 1].into_iter().unique().collect_vec(), pairs).flat_map(
            move |(bytes, (stored, read))| {
                let is_cut = |swizzle: Swizzle| swizzle != Swizzle::None && swizzle.span() < columns as u32 * bytes;
                let panels = [read, stored].into_iter().filter(|&swizzle| is_cut(swizzle));
                let alike = panels.map(|swizzle| Lines::Panels(swizzle.span())).chain([Lines::Columns(read.span())]);
                let alike = [Lines::Rows].into_iter().chain(alike).map(|lines| Self { stored, read, bytes, lines });
                let own = iproduct!([(stored, read), (read, stored)], [PERIOD, PERIOD / 2])
                    .filter(|_| is_cut(stored) || is_cut(read))
                    .map(|((stored, read), rows)| Self { stored, read, bytes, lines: Lines::OwnPanels(rows) });
                alike.chain(own).collect_vec()
            },
        )
    }

    /// Whether each element stays within its 128 bytes, and so within a few rows of its own.
    pub(super) fn is_local(self) -> bool {
        matches!(self.lines, Lines::Rows | Lines::Panels(_))
    }

    pub(super) fn bytes(self) -> u32 {
        self.bytes
    }

    /// The element that is read in place of this one, in rows of `columns`. It may lie in the tile's padding.
    pub(super) fn source(self, (row, column): (usize, usize), columns: usize) -> (usize, usize) {
        let elements = |span: u32| (span / self.bytes) as usize;
        let own = |swizzle: Swizzle| if swizzle == Swizzle::None { columns } else { elements(swizzle.span()) };
        let moved = |(row, column): (usize, usize), height: usize, [stored, read]: [usize; 2]| {
            let element = column / read * height * read + row % height * read + column % read;
            let element = (self.stored.apply(self.read.apply(element as u32 * self.bytes)) / self.bytes) as usize;
            let (panel, within) = (element / (height * stored), element % (height * stored));
            (row / height * height + within / stored, panel * stored + within % stored)
        };
        match self.lines {
            Lines::Rows => moved((row, column), PERIOD, [columns; 2]),
            Lines::Panels(span) => moved((row, column), PERIOD, [elements(span); 2]),
            Lines::OwnPanels(height) => moved((row, column), height, [own(self.stored), own(self.read)]),
            Lines::Columns(span) => {
                let (column, row) = moved((column, row), PERIOD, [elements(span); 2]);
                (row, column)
            }
        }
    }

    /// To follow "reads V".
    pub(super) fn describe(self) -> String {
        let Self { stored, read, bytes, lines } = self;
        let how = match (stored, read) {
            (Swizzle::None, _) => format!("with a {read}-byte swizzle that it was not stored with"),
            (_, Swizzle::None) => format!("without the {stored}-byte swizzle that it was stored with"),
            _ => format!("with a {read}-byte swizzle where it was stored with a {stored}-byte one"),
        };
        // A swizzle is its own inverse, so only the panels can tell the store from the read.
        let (either, lines) = match lines {
            Lines::Rows => (", or the reverse", "whole rows".into()),
            Lines::Panels(span) => (", or the reverse", format!("panels of {span} bytes")),
            Lines::Columns(span) => (", or the reverse", format!("transposed panels of {span} bytes")),
            Lines::OwnPanels(rows) => ("", format!("tiles of {rows} rows, with panels as wide as each swizzle")),
        };
        format!("{how}{either} ({}-bit elements, in {lines})", 8 * bytes)
    }
}

#[cfg(test)]
mod tests {
    use heedful_layout::{Arrangement, Element, Tile};

    use super::*;

    #[test]
    fn a_source_lies_where_the_reader_of_a_tile_looks() {
        for (element, bytes) in [(Element::F16, 2), (Element::F32, 4)] {
            for mismatch in Mismatch::all(128, bytes).filter(|mismatch| mismatch.bytes == bytes) {
                let Lines::OwnPanels(rows) = mismatch.lines else { continue };
                let tile = |swizzle| Tile::new([rows as u32, 128], element, Arrangement::Swizzled(swizzle)).unwrap();
                let (stored, read) = (tile(mismatch.stored), tile(mismatch.read));
                for (row, column) in iproduct!(0..rows, 0..128) {
                    let (from_row, from_column) = mismatch.source((row, column), 128);
                    let found = stored.byte(from_row as u32, from_column as u32);
                    assert_eq!(found, read.byte(row as u32, column as u32), "{mismatch:?}");
                }
            }
        }
    }
}
