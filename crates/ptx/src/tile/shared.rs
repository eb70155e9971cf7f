//! Tiles in shared memory, and their copies to and from tensors and registers.

use heedful_layout::{GROUP_ROWS, PIECE_BYTES, Tile};

use super::layout::{ROW_BYTES, layout};
use super::{Packed, TILE_ALIGNMENT, WARP_ROWS};
use crate::instruction::{Float, Mbarrier, Shared, TensorMapRef};
use crate::{Kernel, Val};

/// A matrix in shared memory, as TMA writes it and the tensor cores read it.
///
/// Copies name a box by its `corner` on all axes but the first, which is the tile's columns.
#[derive(Clone, Copy)]
pub struct SharedTile<'k> {
    pub(crate) start: Val<'k, Shared>,
    pub(crate) layout: Tile,
    pub(crate) dtype: Float,
}

impl<'k> SharedTile<'k> {
    /// Reserves `count` tiles in a row, and returns the first.
    #[track_caller]
    pub fn reserve(kernel: &'k Kernel, dtype: Float, rows: u32, columns: u32, count: u32) -> Self {
        let layout = layout(dtype, rows, columns);
        Self { start: kernel.shared(count * layout.bytes(), TILE_ALIGNMENT), layout, dtype }
    }

    /// The tile `index` places on, among those reserved together.
    #[track_caller]
    pub fn nth(self, index: Val<'k, i32>) -> Self {
        Self { start: self.start.offset(index * self.layout.bytes() as i32), ..self }
    }

    /// `count` rows from `first`. Both are multiples of 8.
    #[track_caller]
    pub fn rows(self, first: Val<'k, i32>, count: u32) -> Self {
        let layout = self.layout.part([count, self.layout.columns()]).expect("the rows are a part of the tile");
        Self { start: self.start.offset(first * layout.swizzle().span() as i32), layout, ..self }
    }

    /// The columns of each of its panels.
    pub fn panel_columns(self) -> u32 {
        self.layout.panel_columns()
    }

    /// `count` columns from the first of a panel.
    #[track_caller]
    pub fn columns(self, panel: Val<'k, i32>, count: u32) -> Self {
        let layout = self.layout.part([self.layout.rows(), count]).expect("the columns are a part of the tile");
        Self { start: self.start.offset(panel * self.layout.panel_bytes() as i32), layout, ..self }
    }

    /// Its panels, one below the other.
    pub fn stacked(self) -> Self {
        Self { layout: layout(self.dtype, self.layout.rows() * self.layout.panels(), self.panel_columns()), ..self }
    }

    /// Writes a warp's 16 `rows` as the columns from `16 · warp`.
    #[track_caller]
    pub fn write_transposed(self, warp: Val<'k, i32>, rows: &Packed<'k>) {
        assert_eq!(self.dtype, rows.dtype(), "the rows must have the tile's dtype");
        assert_eq!(self.layout.rows(), rows.columns(), "the tile must be as tall as the rows are long");
        let first = self.transposed_matrix_row(warp);
        for step in 0..rows.columns() / 16 {
            first.offset((16 * step * ROW_BYTES) as i32).store_matrices_transposed(rows.step(step as usize));
        }
    }

    /// Reads the 16 columns from `16 · warp` as a warp's rows.
    #[track_caller]
    pub fn read_transposed(self, warp: Val<'k, i32>) -> Packed<'k> {
        let (first, mut pairs) = (self.transposed_matrix_row(warp), Vec::new());
        for step in 0..self.layout.rows() / 16 {
            pairs.extend(first.offset((16 * step * ROW_BYTES) as i32).load_matrices_transposed());
        }
        Packed::from_pairs(Packed::format(self.dtype), &pairs)
    }

    /// The row of an 8 × 8 matrix that this lane names to move the first square of the columns from `16 · warp`.
    #[track_caller]
    fn transposed_matrix_row(self, warp: Val<'k, i32>) -> Val<'k, Shared> {
        let lane = self.start.kernel().lane();
        let (row, piece) = ((lane & 7) + (lane >> 4) * 8, (warp & 3) * 2 + ((lane >> 3) & 1));
        let panel = self.start.offset((warp >> 2) * self.layout.panel_bytes() as i32);
        panel.offset(row * ROW_BYTES as i32 + (piece ^ (lane & 7)) * PIECE_BYTES as i32)
    }

    /// Reads the first `columns` columns of this warp's 16 rows, from `first_row`.
    #[track_caller]
    pub fn read(self, first_row: Val<'k, i32>, columns: u32) -> Packed<'k> {
        let mut pairs = Vec::new();
        for address in self.matrix_rows(first_row, columns) {
            pairs.extend(address.load_matrices());
        }
        Packed::from_pairs(Packed::format(self.dtype), &pairs)
    }

    /// Writes a warp's 16 `rows`, from `first_row`.
    #[track_caller]
    pub fn write(self, first_row: Val<'k, i32>, rows: &Packed<'k>) {
        assert_eq!(self.dtype, rows.dtype(), "the rows must have the tile's dtype");
        for (step, address) in self.matrix_rows(first_row, rows.columns()).into_iter().enumerate() {
            address.store_matrices(rows.step(step));
        }
    }

    /// Sends a warp's `rows` through this tile, which is that warp's alone, to the box of `map` at `corner`.
    ///
    /// It returns while the copy is under way. Call [`drain`](Self::drain) before the CTA ends.
    #[track_caller]
    pub fn send(self, rows: &Packed<'k>, map: TensorMapRef<'k>, corner: &[Val<'k, i32>]) {
        assert_eq!(self.layout, layout(rows.dtype(), WARP_ROWS, rows.columns()), "the tile must fit one warp's rows");
        let k = self.start.kernel();
        self.drain();
        self.write(k.value(0), rows);
        k.fence_async_proxy();
        k.sync_warp();
        k.one_lane(|| {
            for (corner, panel) in self.boxes(map, corner) {
                map.store_box(&corner, panel);
            }
            k.commit_stores();
        });
    }

    /// Waits until the last [`send`](Self::send) is done with this tile.
    #[track_caller]
    pub fn drain(self) {
        let k = self.start.kernel();
        k.wait_until_stores_have_read();
        k.sync_warp();
    }

    /// Starts to bring into L2 what a load of this tile from `corner` would read. One thread calls it.
    #[track_caller]
    pub(crate) fn prefetch(self, map: TensorMapRef<'k>, corner: &[Val<'k, i32>]) {
        for (corner, _) in self.boxes(map, corner) {
            map.prefetch_box(&corner);
        }
    }

    /// Starts to fill this tile, or as many rows as a box has. The bytes count towards `done`. One thread calls it.
    #[track_caller]
    pub(crate) fn load(self, map: TensorMapRef<'k>, corner: &[Val<'k, i32>], done: Mbarrier<'k>) {
        for (corner, panel) in self.boxes(map, corner) {
            map.load_box(&corner, panel, done);
        }
    }

    /// The rows from `first` on, which may start anywhere: only copies may use the result.
    #[track_caller]
    pub(crate) fn below_row(self, first: Val<'k, i32>) -> Self {
        Self { start: self.start.offset(first * ROW_BYTES as i32), ..self }
    }

    /// Each panel's whole corner, and its address.
    #[track_caller]
    fn boxes(self, map: TensorMapRef<'k>, corner: &[Val<'k, i32>]) -> Vec<(Vec<Val<'k, i32>>, Val<'k, Shared>)> {
        let mut boxes = Vec::new();
        for column in (0..self.layout.columns()).step_by(self.panel_columns() as usize) {
            let own = self.start.kernel().value(column as i32);
            let corner = [&[if let Some(first) = map.first_column { own + first } else { own }], corner].concat();
            boxes.push((corner, self.start.offset(self.layout.byte(0, column) as i32)));
        }
        boxes
    }

    /// For each 16 × 16 square of a warp's rows, the row of an 8 × 8 matrix that this lane names to move the square.
    #[track_caller]
    fn matrix_rows(self, first_row: Val<'k, i32>, columns: u32) -> Vec<Val<'k, Shared>> {
        let lane = self.start.kernel().lane();
        let row = self.start.offset((first_row + (lane & 15)) * ROW_BYTES as i32);
        let swizzled_half = ((lane >> 4) ^ (lane & (GROUP_ROWS as i32 - 1))) * PIECE_BYTES as i32;
        let mut addresses = Vec::new();
        for column in (0..columns).step_by(16) {
            let (panel, in_row) = (column / self.panel_columns(), self.layout.byte(0, column % self.panel_columns()));
            addresses
                .push(row.offset(swizzled_half ^ in_row as i32).offset((panel * self.layout.panel_bytes()) as i32));
        }
        addresses
    }
}
