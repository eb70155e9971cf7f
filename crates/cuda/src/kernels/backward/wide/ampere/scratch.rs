//! A CTA's own part of the workspace: the P and dS of the blocks that wait, and dK and dV of those before them.

use heedful_core::Result;
use heedful_ptx::instruction::{Float, Global, Shared};
use heedful_ptx::tile::{Accumulator, Adder, FetchedTile, WARP_ROWS};
use heedful_ptx::{Val, arguments};

use crate::kernels::backward::{BackwardParams, QueryBlock, QueryTiles};
use crate::plan::PlanBuilder;

/// The most blocks that wait. Each time that they are multiplied out, dK and dV are read and written.
pub(super) const BLOCKS: i32 = 16;

arguments! {
    pub(super) struct Scratch => ScratchInKernel {
        /// `[CTA, block, gradient, key, query]`.
        scores: Global,
        cta_bytes: i64,
        /// Null if no tile has more blocks than can wait.
        sums: Global,
    }
}

/// The gradient that a matrix of scores is for: dS for dK, and P for dV.
#[derive(Clone, Copy)]
pub(super) enum Gradient {
    Keys,
    Values,
}

#[derive(Clone, Copy)]
pub(super) struct OwnScratch<'k> {
    tiles: QueryTiles,
    keys: u32,
    scores: Val<'k, Global>,
    sums: Val<'k, Global>,
    /// The head and the first query of each block.
    blocks: Val<'k, Shared>,
}

impl Scratch {
    /// For tiles of so many `keys`, which meet at most so many `blocks`.
    pub(super) fn plan(
        builder: &mut PlanBuilder<'_>,
        (tiles, keys): (QueryTiles, u32),
        ctas: u32,
        blocks: usize,
    ) -> Result<Self> {
        let cta_bytes = blocks.min(BLOCKS as usize) as u32 * 2 * keys * tiles.queries * tiles.dtypes.q.bytes();
        let scores = builder.reserve::<u8>(u128::from(ctas) * u128::from(cta_bytes))?;
        let floats = u128::from(ctas) * u128::from(keys * (tiles.width + tiles.v_width));
        let sums = if blocks > BLOCKS as usize { builder.reserve::<f32>(floats)? } else { 0 };
        Ok(Self { scores: Global(scores), cta_bytes: cta_bytes.into(), sums: Global(sums) })
    }
}

impl<'k> ScratchInKernel<'k> {
    pub(super) fn of_cta(self, params: &BackwardParams<'k>) -> OwnScratch<'k> {
        let (k, tiles, keys) = (self.cta_bytes.kernel(), params.tiles, params.keys);
        OwnScratch {
            tiles,
            keys,
            scores: self.scores.offset(k.cta().widen() * self.cta_bytes),
            sums: self.sums,
            blocks: k.shared(8 * BLOCKS as u32, 8),
        }
    }
}

impl<'k> OwnScratch<'k> {
    /// Says which block the `nth` is.
    pub(super) fn note(&self, nth: Val<'k, i32>, block: QueryBlock<'k>) {
        self.blocks.offset(nth * 8).store_vector_if(nth.kernel().thread().eq(0), [block.head, block.query]);
    }

    /// Its head and its first query.
    pub(super) fn block(&self, nth: Val<'k, i32>) -> [Val<'k, i32>; 2] {
        self.blocks.offset(nth * 8).load_vector()
    }

    /// Rounds and writes a warp's `scores` in the `nth` block.
    pub(super) fn write(
        &self,
        nth: Val<'k, i32>,
        gradient: Gradient,
        first_row: Val<'k, i32>,
        scores: &Accumulator<'k>,
    ) {
        let (k, first) = (nth.kernel(), self.matrix(nth, gradient));
        let rows =
            Accumulator::rows_of_thread(k).map(|row| first.offset(((first_row + row) * self.row_bytes()).widen()));
        let (wanted, columns) = ([k.value(true); 2], k.value(self.tiles.queries as i32));
        match self.tiles.dtypes.q {
            Float::Fp8(_) => unreachable!("there is no gradient through FP8"),
            half @ Float::Half(_) => scores.pack(half).store(rows, wanted, columns),
            Float::Single => scores.store(rows, wanted, columns),
        }
    }

    /// Starts to fill `tile` with the `nth` block's scores from a `query` on.
    pub(super) fn fetch(&self, tile: FetchedTile<'k>, nth: Val<'k, i32>, gradient: Gradient, query: Val<'k, i32>) {
        let k = nth.kernel();
        let first = self.matrix(nth, gradient).offset((query * self.tiles.dtypes.q.bytes() as i32).widen());
        let [columns, rows] = [self.tiles.queries, self.keys].map(|count| k.value(count as i32));
        tile.fetch(columns, first, k.value(i64::from(self.row_bytes())), rows);
    }

    /// Where this warp keeps a `gradient`'s channels from `column` on.
    pub(super) fn sums(&self, gradient: Gradient, column: Val<'k, i32>) -> Val<'k, Global> {
        let (k, QueryTiles { width, v_width, .. }) = (column.kernel(), self.tiles);
        let warp = k.cta() * (self.keys / WARP_ROWS) as i32 + k.warp_index();
        let columns = warp * (width + v_width) as i32 + column + gradient as i32 * width as i32;
        self.sums.offset(columns.widen() * i64::from(Adder::bytes(1)))
    }

    fn matrix(&self, nth: Val<'k, i32>, gradient: Gradient) -> Val<'k, Global> {
        self.scores.offset(((nth * 2 + gradient as i32) * (self.keys as i32 * self.row_bytes())).widen())
    }

    fn row_bytes(&self) -> i32 {
        (self.tiles.queries * self.tiles.dtypes.q.bytes()) as i32
    }
}
