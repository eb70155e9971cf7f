//! Tiles in shared memory that threads fill for themselves, without TMA.

use heedful_layout::{GROUP_ROWS, PIECE_BYTES, Tile};

use super::layout::{ROW_BYTES, layout};
use super::{Accumulator, Packed, SharedTile, TILE_ALIGNMENT};
use crate::instruction::{Float, Fp8, Global, Shared, WARP_THREADS, WARPGROUP_WARPS};
use crate::{Kernel, Val};

/// As many lanes fetch each row.
const PIECES_IN_ROW: u32 = ROW_BYTES / PIECE_BYTES;

const WARPGROUP_THREADS: u32 = WARPGROUP_WARPS * WARP_THREADS;

/// A matrix in shared memory that `cp.async` fills. It lies as a [`SharedTile`] does.
#[derive(Clone, Copy)]
pub struct FetchedTile<'k> {
    start: Val<'k, Shared>,
    layout: Tile,
    pub(super) dtype: Float,
    fillers: Fillers,
    /// The format of what fills it, if that must be [widened](Self::widen).
    narrow: Option<Fp8>,
}

/// The threads that fill a tile together.
#[derive(Clone, Copy)]
enum Fillers {
    Cta,
    Warpgroup,
    Warp,
}

impl<'k> SharedTile<'k> {
    /// The same tile, for one warpgroup to fill. The tensor cores see that after [`Kernel::fence_async_proxy`].
    pub fn fetched_by_warpgroup(self) -> FetchedTile<'k> {
        let Self { start, layout, dtype } = self;
        FetchedTile { start, layout, dtype, fillers: Fillers::Warpgroup, narrow: None }
    }
}

/// Where a row of a tile comes from.
#[derive(Clone, Copy)]
pub struct RowSource<'k> {
    /// A multiple of 16.
    pub start: Val<'k, Global>,
    /// If not, the row is zeros and nothing is read.
    pub exists: Val<'k, bool>,
}

impl<'k> FetchedTile<'k> {
    /// The room that one takes.
    pub fn bytes(dtype: Float, rows: u32, columns: u32) -> u32 {
        layout(dtype, rows, columns).bytes()
    }

    /// Reserves one, which the whole CTA fills.
    #[track_caller]
    pub fn reserve(kernel: &'k Kernel, dtype: Float, rows: u32, columns: u32) -> Self {
        let layout = layout(dtype, rows, columns);
        Self {
            start: kernel.shared(layout.bytes(), TILE_ALIGNMENT),
            layout,
            dtype,
            fillers: Fillers::Cta,
            narrow: None,
        }
    }

    /// One that the whole CTA fills, in room that starts at a multiple of [`TILE_ALIGNMENT`].
    pub fn of_cta(start: Val<'k, Shared>, dtype: Float, rows: u32, columns: u32) -> Self {
        Self { fillers: Fillers::Cta, ..Self::of_warp(start, dtype, rows, columns) }
    }

    /// The same tile, for Hopper's products. They see what threads have written after [`Kernel::fence_async_proxy`].
    pub fn shared(self) -> SharedTile<'k> {
        SharedTile { start: self.start, layout: self.layout, dtype: self.dtype }
    }

    /// One that a single warp fills, in room that starts at a multiple of [`TILE_ALIGNMENT`].
    pub fn of_warp(start: Val<'k, Shared>, dtype: Float, rows: u32, columns: u32) -> Self {
        Self { start, layout: layout(dtype, rows, columns), dtype, fillers: Fillers::Warp, narrow: None }
    }

    /// The tile `index` places on, among those of its size that were reserved in a row.
    #[must_use]
    #[track_caller]
    pub fn nth(self, index: Val<'k, i32>) -> Self {
        Self { start: self.start.offset(index * self.layout.bytes() as i32), ..self }
    }

    /// A tile of as many rows, and no more bytes, in the same room.
    #[must_use]
    pub fn reused(self, dtype: Float, columns: u32) -> Self {
        let layout = layout(dtype, self.layout.rows(), columns);
        assert!(layout.bytes() <= self.layout.bytes(), "the tile has no room for {columns} columns of {dtype}");
        Self { layout, dtype, ..self }
    }

    /// The same tile, filled from rows of `dtype`: its own, or FP8 if it has 16 bits.
    #[must_use]
    pub fn filled_from(self, dtype: Float) -> Self {
        match dtype {
            Float::Fp8(fp8) if dtype != self.dtype => Self { narrow: Some(fp8), ..self },
            Float::Fp8(_) | Float::Half(_) | Float::Single => Self { narrow: None, ..self },
        }
    }

    /// Widens in place what this thread has fetched and waited for, if that is FP8. Each piece has arrived in one half
    /// of its own place, so this takes neither room nor a barrier.
    #[track_caller]
    pub fn widen(self) {
        let Some(fp8) = self.narrow else { return };
        let ((own_row, rows_at_once), half) = (self.deal_rows(), Packed::format(self.dtype));
        let mut pieces = Vec::new();
        for down in (0..self.layout.rows()).step_by(rows_at_once as usize) {
            pieces.extend(self.own_pieces(own_row, down));
        }
        // The assembler moves no load past a store, so several come first.
        for pieces in pieces.chunks(4) {
            let words = Vec::from_iter(pieces.iter().map(|&piece| Self::landing(piece).load_vector::<u32, 2>()));
            for (piece, words) in pieces.iter().zip(words) {
                let [[a, b], [c, d]] = words.map(|word| fp8.widen(half, word));
                piece.store_vector([a, b, c, d]);
            }
        }
    }

    /// Starts to fill it from `count` rows that lie `stride` bytes apart. Of each the
    /// pieces of 16 bytes that start within `columns` are read, and the rest is zeros.
    #[track_caller]
    pub fn fetch(self, columns: Val<'k, i32>, first: Val<'k, Global>, stride: Val<'k, i64>, count: Val<'k, i32>) {
        let (own_row, rows_at_once) = self.deal_rows();
        // Each address comes from the last, or the assembler would keep all their offsets in registers.
        let (mut start, left) = (first.offset(own_row.widen() * stride), count - own_row);
        for down in (0..self.layout.rows()).step_by(rows_at_once as usize) {
            self.fetch_row(own_row, down, columns, RowSource { start, exists: left.gt(down as i32) });
            start = start.offset(stride * i64::from(rows_at_once));
        }
    }

    /// Like [`fetch`](Self::fetch), for rows that lie anywhere. Of the lanes that share rows, each finds one's
    /// `source`.
    #[track_caller]
    pub fn gather(self, columns: Val<'k, i32>, source: impl Fn(Val<'k, i32>) -> RowSource<'k>) {
        self.gather_after(0, columns, source);
    }

    /// Like [`gather`](Self::gather), leaving out so many of each row's `columns`, a multiple of 16.
    #[track_caller]
    pub fn gather_after(self, skipped: u32, columns: Val<'k, i32>, source: impl Fn(Val<'k, i32>) -> RowSource<'k>) {
        let ((own_row, rows_at_once), rows) = (self.deal_rows(), self.layout.rows());
        let first_sharer = columns.kernel().lane() & -(PIECES_IN_ROW as i32);
        for first_row in (0..rows).step_by((PIECES_IN_ROW * rows_at_once) as usize) {
            let found = source(self.row_to_find(first_row));
            let found = found.exists.select(found.start, Global(0));
            for (turn, row) in (0..PIECES_IN_ROW as i32).zip((first_row..rows).step_by(rows_at_once as usize)) {
                let start = found.in_lane(first_sharer + turn);
                let (mut source, mut columns) = (RowSource { start, exists: start.is_given() }, columns);
                if skipped > 0 {
                    source.start =
                        start.offset(i64::from(skipped * self.narrow.map_or(self.dtype, Float::Fp8).bytes()));
                    columns = columns - skipped as i32;
                }
                self.fetch_row(own_row, row, columns, source);
            }
        }
    }

    /// The row whose source [`gather`](Self::gather) asks of this thread, in a tile so short that it asks once.
    #[track_caller]
    pub fn row_to_gather(self) -> Val<'k, i32> {
        assert!(self.layout.rows() <= PIECES_IN_ROW * self.deal_rows().1, "{:?} is too tall", self.layout);
        self.row_to_find(0)
    }

    /// Whether no earlier thread has the same [`row_to_gather`](Self::row_to_gather).
    #[track_caller]
    pub fn is_first_to_gather(self) -> Val<'k, bool> {
        self.own_piece().lt((self.layout.rows() / self.deal_rows().1) as i32)
    }

    /// In a tile of one row for every eight threads: this thread's row, which piece of each panel it fills, and where
    /// those lie.
    #[track_caller]
    pub fn own_row(self) -> (Val<'k, i32>, Val<'k, i32>, Vec<Val<'k, Shared>>) {
        let (row, rows_at_once) = self.deal_rows();
        assert_eq!(self.layout.rows(), rows_at_once, "a thread has several rows");
        (row, self.own_piece(), self.own_pieces(row, 0))
    }

    /// Rounds and writes a warp's 16 `rows`, from `first_row`.
    #[track_caller]
    pub fn write(self, first_row: Val<'k, i32>, rows: &Accumulator<'k>) {
        let (k, size) = (first_row.kernel(), self.dtype.bytes() as i32);
        let (row, byte) =
            (first_row + Accumulator::rows_of_thread(k)[0], Accumulator::first_column_of_thread(k) * size);
        self.write_from(row, byte, rows);
    }

    /// Like [`write`](Self::write), to the columns from `first_column`.
    #[track_caller]
    pub fn write_at(self, first_row: Val<'k, i32>, first_column: Val<'k, i32>, rows: &Accumulator<'k>) {
        let k = first_row.kernel();
        let byte = (first_column + Accumulator::first_column_of_thread(k)) * self.dtype.bytes() as i32;
        self.write_from(first_row + Accumulator::rows_of_thread(k)[0], byte, rows);
    }

    /// This thread's first element goes to a `byte` of a `row`.
    #[track_caller]
    fn write_from(self, row: Val<'k, i32>, byte: Val<'k, i32>, rows: &Accumulator<'k>) {
        let size = self.dtype.bytes() as i32;
        for (eighth, values) in (0..).zip(rows.registers().chunks(4)) {
            let upper = self.place(row, byte + 8 * eighth * size);
            for (place, pair) in [upper, self.further(upper, GROUP_ROWS, 0)].into_iter().zip(values.chunks(2)) {
                match self.dtype {
                    Float::Fp8(_) => panic!("no result is rounded to FP8"),
                    Float::Half(half) => place.store(half.pack(pair[0], pair[1])),
                    Float::Single => place.store_vector([pair[0], pair[1]]),
                }
            }
        }
    }

    pub(super) fn shape(self) -> [u32; 2] {
        [self.layout.rows(), self.layout.columns()]
    }

    pub(super) fn kernel(self) -> &'k Kernel {
        self.start.kernel()
    }

    /// Where a byte of a row lies.
    #[track_caller]
    pub(super) fn place(self, row: Val<'k, i32>, byte: Val<'k, i32>) -> Val<'k, Shared> {
        let swizzle = (row & (GROUP_ROWS as i32 - 1)) * PIECE_BYTES as i32;
        let panel = (byte >> ROW_BYTES.ilog2() as i32) * self.layout.panel_bytes() as i32;
        self.start.offset(row * ROW_BYTES as i32 + ((byte & (ROW_BYTES as i32 - 1)) ^ swizzle) + panel)
    }

    /// Whole turns of the swizzle and whole panels on from `place`: a constant, which an access adds for free.
    #[track_caller]
    pub(super) fn further(self, place: Val<'k, Shared>, rows: u32, bytes: u32) -> Val<'k, Shared> {
        debug_assert!(rows.is_multiple_of(GROUP_ROWS) && bytes.is_multiple_of(ROW_BYTES));
        place.offset(self.layout.byte(rows, bytes / self.dtype.bytes()) as i32)
    }

    /// This thread's first row, and how far apart its rows are.
    #[track_caller]
    fn deal_rows(self) -> (Val<'k, i32>, u32) {
        let (k, layout) = (self.start.kernel(), self.layout);
        let (thread, threads) = match self.fillers {
            Fillers::Cta => (k.thread(), k.threads()),
            Fillers::Warpgroup => (k.thread() & (WARPGROUP_THREADS as i32 - 1), WARPGROUP_THREADS),
            Fillers::Warp => (k.lane(), WARP_THREADS),
        };
        let rows_at_once = threads / PIECES_IN_ROW;
        assert!(layout.rows().is_multiple_of(rows_at_once), "{threads} threads cannot share {layout:?}");
        (thread >> PIECES_IN_ROW.ilog2() as i32, rows_at_once)
    }

    #[track_caller]
    fn row_to_find(self, first_row: u32) -> Val<'k, i32> {
        let ((own_row, rows_at_once), lane) = (self.deal_rows(), self.start.kernel().lane());
        let turn = lane & (PIECES_IN_ROW as i32 - 1);
        (own_row + turn * rows_at_once as i32 + first_row as i32).min(self.layout.rows() as i32 - 1)
    }

    #[track_caller]
    fn fetch_row(self, own_row: Val<'k, i32>, down: u32, columns: Val<'k, i32>, source: RowSource<'k>) {
        let size = self.narrow.map_or(self.dtype, Float::Fp8).bytes();
        let piece_bytes = PIECE_BYTES / self.dtype.bytes() * size;
        let own_byte = self.own_piece() * piece_bytes as i32;
        let (from, bytes_left) = (source.start.offset(own_byte.widen()), columns * size as i32 - own_byte);
        for (byte, to) in (0..).step_by((PIECES_IN_ROW * piece_bytes) as usize).zip(self.own_pieces(own_row, down)) {
            let (from, absent) = (from.offset(i64::from(byte)), !source.exists | bytes_left.le(byte));
            match self.narrow {
                Some(_) => Self::landing(to).fetch_half_piece(from, absent),
                None => to.fetch_piece(from, absent),
            }
        }
    }

    /// Which piece of a panel's row this thread fills.
    #[track_caller]
    fn own_piece(self) -> Val<'k, i32> {
        self.kernel().thread() & (PIECES_IN_ROW as i32 - 1)
    }

    /// Its place in each panel, `down` rows below its first.
    #[track_caller]
    fn own_pieces(self, own_row: Val<'k, i32>, down: u32) -> Vec<Val<'k, Shared>> {
        let first = self.place(own_row + (down % GROUP_ROWS) as i32, self.own_piece() * PIECE_BYTES as i32);
        (0..self.layout.panels())
            .map(|panel| self.further(first, down - down % GROUP_ROWS, panel * ROW_BYTES))
            .collect()
    }

    /// The half of a piece in which its FP8 arrives. Adjacent rows use different halves, and so different banks.
    #[track_caller]
    fn landing(piece: Val<'k, Shared>) -> Val<'k, Shared> {
        piece.offset(piece.kernel().thread() & PIECES_IN_ROW as i32)
    }
}
