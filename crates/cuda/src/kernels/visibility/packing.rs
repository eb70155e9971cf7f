//! Masks as bits, which a kernel packs before the main one.
//!
//! Most masks are the same for many heads, so each score is asked about once, where the main kernel would ask again for
//! each head. That kernel is then the same for every mask. A *cell* has 64 of its rows and 64 or 128 of its columns. Each
//! row has a word for each of the four lanes that share it, with a bit for each of the lane's elements by rank. Only
//! cells that turn out to be partial are read, and those that a block mask settles are not written.

use std::fmt;

use heedful_core::{Attention, DeviceView, Extra, Result, Tensor};
use heedful_ptx::instruction::{Global, WARP_THREADS};
use heedful_ptx::tile::{Accumulator, PerRow, WARP_ROWS};
use heedful_ptx::{Kernel, Module, Target, Val, arguments};

use super::cells::{BlockMask, Cells, PARTIAL, SHOWS_SOME};
use super::evaluator::{Evaluator, across_warp, state_of_words};
use super::varying_shape;
use crate::kernels::scoring::{Bindings, Formula, RowCoords, ScoreCoords};
use crate::kernels::sequences::{Batch, Sequence, Side};
use crate::kernels::strided::byte_strides;
use crate::plan::PlanBuilder;
use crate::{Step, Variant};

const CELL_ROWS: u32 = 64;
const WIDTHS: [u32; 2] = [64, 128];

/// Bits may always take this much, which is that of 23,000 tokens, and else as much as q or a boolean mask does.
const FREE_BYTES: usize = 64 << 20;

const WARPS: u32 = 4;
const CTAS_PER_MULTIPROCESSOR: u32 = 8;

/// How the bits lie for a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Packing {
    columns: Side,
    /// The columns of a cell.
    width: u32,
}

/// The kernel for some masks. With no formula there is only a block mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PackingKernel {
    formula: Option<Formula>,
    packing: Packing,
}

arguments! {
    pub(super) struct PackedMask => PackedMaskInKernel {
        pub cells: Cells,
        bits: Global,
        /// The rows and the columns that there are bits for. One row stands for all, and so does one cell's columns.
        lengths: [i32; 2],
        cell_bytes: u32,
    }
}

/// The scores that a call's masks tell apart, with 1 along the axes that they ignore.
fn shape(attention: &Attention<DeviceView>) -> [usize; 4] {
    let (problem, mut shape) = (attention.problem(), varying_shape(attention.problem()));
    let sizes = [problem.batch(), problem.heads(), problem.q_len(), problem.kv_len()];
    let moves = |extra, axis: usize| attention.extras().get(extra).is_some_and(|it| byte_strides(it)[axis] != 0);
    for axis in 0..4 {
        if moves(Extra::Mask, axis) || moves(Extra::BlockMask, axis) || axis == 3 && problem.has(Extra::BlockMask) {
            shape[axis] = sizes[axis];
        }
    }
    shape
}

/// Whether the masks of a call that is not ragged are packed: if the bits take little memory beside its tensors.
pub(crate) fn packs(attention: &Attention<DeviceView>) -> bool {
    let ([batch, heads, queries, keys], widest) = (shape(attention), WIDTHS[1] as usize);
    let bits = [batch, heads, queries.next_multiple_of(widest), keys.next_multiple_of(widest)];
    let bytes = |tensor: &DeviceView| tensor.layout().span().len().saturating_mul(tensor.layout().dtype().size());
    let given = attention.extras().get(Extra::Mask).into_iter().chain([attention.q()]).map(bytes);
    attention.problem().kv_len() > 0
        && bits.into_iter().fold(1, usize::saturating_mul) / 8 <= given.fold(FREE_BYTES, usize::max)
}

impl Packing {
    /// For a kernel whose blocks have so many columns.
    pub(super) fn new(columns: Side, count: u32) -> Self {
        Self { columns, width: count.max(WIDTHS[0]) }
    }

    fn word_bytes(self) -> u32 {
        self.width / 32
    }

    /// Adds the launch that packs a call's masks.
    pub(super) fn plan(self, builder: &mut PlanBuilder<'_>, attention: &Attention<DeviceView>) -> Result<PackedMask> {
        let (problem, shape @ [.., queries, keys]) = (attention.problem(), shape(attention));
        let size = self.columns.swap_if_queries([CELL_ROWS as usize, self.width as usize]);
        let cells = Cells::reserve(builder, shape, size)?;
        let [rows, columns] = self.columns.swap_if_queries([queries as i32, keys as i32]);
        let cell_bytes = CELL_ROWS.min(rows as u32) * self.width / 8;
        let bits = Global(builder.reserve::<u8>(cells.count() as u128 * u128::from(cell_bytes))?);
        let lengths = [rows, if columns == 1 { self.width as i32 } else { columns }];
        let packed = PackedMask { cells, bits, lengths, cell_bytes };

        let (formula, options) = (Formula::of_masks(problem), problem.options());
        let bindings = formula.map(|formula| Bindings::plan(builder, formula, &options, attention.extras()));
        let most = (builder.card.multiprocessors * CTAS_PER_MULTIPROCESSOR) as usize;
        let ctas = cells.count().div_ceil(WARPS as usize).min(most) as u32;
        let launch = Step::launch(Variant::PackMask(PackingKernel { formula, packing: self }), ctas, &packed)
            .and(Some(Sequence::of(problem)))
            .and(Some(BlockMask::new(attention.extras().get(Extra::BlockMask), options.block_size)))
            .and_all(bindings.transpose()?.unwrap_or_default());
        builder.push(launch);
        Ok(packed)
    }

    /// Where this thread's word of a row lies.
    fn word<'k>(self, packed: &PackedMaskInKernel<'k>, cell: Val<'k, i32>, row: Val<'k, i32>) -> Val<'k, Global> {
        let word = (row & (CELL_ROWS as i32 - 1)) * 4 + (row.kernel().lane() & 3);
        packed.bits.offset(cell.cast::<u32>().mul_wide(packed.cell_bytes) + (word * self.word_bytes() as i32).widen())
    }

    /// Starts to load the state of each row's cell, and its word. That means nothing unless the cell is partial.
    pub(super) fn load<'k>(
        self,
        packed: &PackedMaskInKernel<'k>,
        coords: &ScoreCoords<'k>,
    ) -> PerRow<[Val<'k, u32>; 2]> {
        coords.rows.map(|RowCoords { head, query, key }| {
            let [row, column] = self.columns.swap_if_queries([query, key]);
            let row = row.min(packed.lengths[0] - 1).max(0);
            let [query, key] = self.columns.swap_if_queries([row, column]);
            let cell = packed.cells.number_of([coords.span.batch, head, query, key]);
            [packed.cells.at(cell).load_bits(1), self.word(packed, cell, row).load_bits(self.word_bytes())]
        })
    }

    /// How far to shift a word for a block of `count` columns from `column`.
    pub(super) fn shift(self, column: Val<'_, i32>, count: u32) -> Option<Val<'_, i32>> {
        (count < self.width).then(|| (column & (self.width - count) as i32) >> 2)
    }
}

impl PackingKernel {
    pub(crate) fn all(formula: Option<Formula>) -> impl Iterator<Item = Self> {
        let packings = [Side::Queries, Side::Keys].map(|columns| WIDTHS.map(|width| Packing { columns, width }));
        packings.into_iter().flatten().map(move |packing| Self { formula, packing })
    }

    /// Each lane looks a cell up in the block mask, and the warp then packs those that are not settled.
    pub(crate) fn module(self) -> Module {
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm80, WARPS * WARP_THREADS);
        let (packed, batch) = (k.argument::<PackedMask>("packed"), Batch::declare(k, false));
        let blocks = k.argument::<BlockMask>("blocks");
        let bindings = self.formula.map(|formula| Bindings::declare(k, "mask", formula));
        let (evaluator, cells, Packing { columns, width }) =
            (Evaluator { bindings, blocks: Some(blocks) }, packed.cells, self.packing);
        let has_mask = evaluator.scores().is_some_and(|scores| scores.mask.is_some());
        // A cell's first score, its first row and column, and how many of those it has.
        let locate = |cell| {
            let first @ [_, _, query, key] = cells.corner(cell);
            let start = columns.swap_if_queries([query, key]);
            (first, start, [0, 1].map(|axis| (packed.lengths[axis] - start[axis]).min([CELL_ROWS, width][axis] as i32)))
        };
        let pack = |cell| {
            let ([entry, head, ..], [top, left], [rows, count]) = locate(cell);
            let state = k.var(0u32);
            k.for_(k.value(0)..rows, WARP_ROWS as i32, |row| {
                let coords = ScoreCoords::of_head(batch.span(&[entry]), head, columns, [top + row, left]);
                let words = evaluator.words(coords, width);
                for (word, own) in words.into_iter().zip(Accumulator::rows_of_thread(k)) {
                    let address = self.packing.word(&packed, cell, row + own);
                    k.if_((row + own).lt(rows), || address.store_bits(self.packing.word_bytes(), word));
                }
                state.set(state.get() | state_of_words(words, [rows - row, count]));
            });
            across_warp(state.get())
        };

        let look_up = |cell| {
            let (first @ [entry, head, query, key], _, counts) = locate(cell);
            let [queries, keys] = columns.swap_if_queries(counts);
            let last = [entry, head, query + (queries - 1), key + (keys - 1)];
            let state = blocks.look([first, last], evaluator.has_mask_mod());
            if has_mask { state.eq(SHOWS_SOME).select(PARTIAL, state) } else { state }
        };
        cells.fill(WARPS, look_up, pack);
        k.finish()
    }
}

impl fmt::Display for PackingKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Packing { columns, width } = self.packing;
        write!(f, "pack_{width}_{}", if columns == Side::Keys { "keys" } else { "queries" })?;
        self.formula.map_or(Ok(()), |formula| formula.fmt(f))
    }
}
