//! Tables that say of each cell of scores whether it shows some and whether it hides some, by the bits of a
//! [`Block`]: the caller's block mask, and those that our own kernels write.

use std::ops::Range;

use heedful_core::{BLOCKS_PER_WORD, Block, BlockSize, DeviceView, Result, Tensor};
use heedful_ptx::instruction::Global;
use heedful_ptx::{Val, arguments};

use super::{WINDOW, Window};
use crate::kernels::queue::count_tiles;
use crate::kernels::sequences::Span;
use crate::kernels::strided::{address, byte_strides};
use crate::plan::PlanBuilder;

pub(super) const SHOWS_SOME: u32 = Block::Full as u32;
pub(super) const HIDES_SOME: u32 = Block::Empty as u32;
pub(super) const PARTIAL: u32 = Block::Partial as u32;

/// Some scores of a sequence, whose indices are not negative. There is at least one.
#[derive(Clone)]
pub(crate) struct ScoreRegion<'k> {
    pub span: Span<'k>,
    pub heads: Range<Val<'k, i32>>,
    pub queries: Range<Val<'k, i32>>,
    pub keys: Range<Val<'k, i32>>,
}

impl<'k> ScoreRegion<'k> {
    /// Its first and its last score, counted within the sequence.
    pub(super) fn corners(&self) -> [[Val<'k, i32>; 4]; 2] {
        let Self { span, heads, queries, keys } = self;
        [
            [span.index, heads.start, queries.start, keys.start],
            [span.index, heads.end - 1, queries.end - 1, keys.end - 1],
        ]
    }

    /// The same, as a mask or a bias is indexed.
    pub(super) fn corners_in_tensors(&self) -> [[Val<'k, i32>; 4]; 2] {
        let Span { batch, first_row, first_slot, .. } = self.span;
        self.corners().map(|[_, head, query, key]| [batch, head, first_row + query, first_slot + key])
    }
}

/// The union of the states of the cells from one corner to the other. Lanes may have different corners, but as
/// many heads. Those that are done first repeat a cell, since only a warp whose lanes stay together can use its uniform registers.
fn union<'k>(
    [first, last]: [[Val<'k, i32>; 4]; 2],
    state: impl FnOnce([Val<'k, i32>; 4]) -> Val<'k, u32>,
) -> Val<'k, u32> {
    let k = first[0].kernel();
    let (seen, at) = (k.var(0u32), [1, 2, 3].map(|axis| k.var(first[axis])));
    let has_more = || {
        let [head, row, column] = at.each_ref().map(|index| index.get());
        seen.set(seen.get() | state([first[0], head, row, column.min(last[3])]));
        let ends_row = column.ge(last[3]).in_all_lanes();
        let ends_head = ends_row & row.ge(last[2]).in_all_lanes();
        at[2].set(ends_row.select(first[3], column + 1));
        at[1].set(ends_head.select(first[2], ends_row.select::<i32>((row + 1).min(last[2]), row)));
        at[0].set(ends_head.select(head + 1, head));
        at[0].get().le(last[1]).in_any_lane().uniform()
    };
    k.while_(has_more, || {});
    seen.get()
}

arguments! {
    /// A byte for each cell, in the workspace, along batch, heads, queries and keys.
    pub(super) struct Cells => CellsInKernel {
        pub first: Global,
        /// The highest index along each axis, which stands for all above it.
        pub last: [i32; 4],
        strides: [i32; 3],
        /// The base-2 logarithms of a cell's queries and keys.
        shifts: [i32; 2],
    }
}

impl Cells {
    /// For scores of this shape, which is not empty, in cells of `size`.
    pub(super) fn reserve(builder: &mut PlanBuilder<'_>, scores: [usize; 4], size: [usize; 2]) -> Result<Self> {
        let shape @ [_, heads, rows, columns] =
            [scores[0], scores[1], scores[2].div_ceil(size[0]), scores[3].div_ceil(size[1])];
        let count = count_tiles(builder.card, &shape)?;
        Ok(Self {
            first: Global(builder.reserve::<u8>(count as u128)?),
            last: shape.map(|size| size as i32 - 1),
            strides: [heads * rows * columns, rows * columns, columns].map(|stride| stride as i32),
            shifts: size.map(|size| size.ilog2() as i32),
        })
    }

    /// A table in which every cell is partial.
    pub(super) fn unknown() -> Self {
        Self { first: Global(0), last: [0; 4], strides: [0; 3], shifts: [0; 2] }
    }

    pub(super) fn count(&self) -> usize {
        self.last.iter().map(|&last| last as usize + 1).product()
    }
}

impl<'k> CellsInKernel<'k> {
    /// Writes the table, in a kernel whose CTAs have so many `warps`. A lane gives its `guess` for a cell's number, and
    /// where that is partial its whole warp must `settle` it. A warp's cells lie far apart, as partial ones come in runs.
    pub(super) fn fill(
        &self,
        warps: u32,
        guess: impl FnOnce(Val<'k, i32>) -> Val<'k, u32>,
        settle: impl FnOnce(Val<'k, i32>) -> Val<'k, u32>,
    ) {
        let (k, count) = (self.first.kernel(), (self.last[0] + 1) * self.strides[0]);
        let (own_warp, warps) = (k.cta() * warps as i32 + k.warp_index(), k.ctas() * warps as i32);
        k.for_(own_warp..count, warps * WINDOW, |first| {
            let (own, state, unsettled) = (first + Window::rank_of_lane(k) * warps, k.var(0u32), Window::new(k));
            state.set(own.lt(count).select::<u32>(guess(own.min(count - 1)), 0));
            unsettled.shown.set(state.get().eq(PARTIAL).in_which_lanes());
            k.while_(
                || unsettled.shows_some().uniform(),
                || {
                    let cell = first + unsettled.take().0 * warps;
                    state.set(cell.eq(own).select(settle(cell), state.get()));
                },
            );
            k.if_(own.lt(count), || self.at(own).store_bits(1, state.get()));
        });
    }

    /// The number of the cell of a score whose indices are not negative.
    pub(super) fn number_of(&self, score: [Val<'k, i32>; 4]) -> Val<'k, i32> {
        self.number(self.cell_of(score))
    }

    /// The first score of the cell with this number.
    pub(super) fn corner(&self, number: Val<'k, i32>) -> [Val<'k, i32>; 4] {
        let [per_batch, per_head, per_row] = self.strides;
        let (row, column) = (number % per_head / per_row, number % per_row);
        [number / per_batch, number % per_batch / per_head, row << self.shifts[0], column << self.shifts[1]]
    }

    pub(super) fn at(&self, number: Val<'k, i32>) -> Val<'k, Global> {
        self.first.offset(number.widen())
    }

    /// The state of the scores from one corner to the other.
    pub(super) fn look(&self, corners: [[Val<'k, i32>; 4]; 2]) -> Val<'k, u32> {
        let is_given = self.first.is_given();
        let seen = union(corners.map(|it| self.cell_of(it)), |cell| self.at(self.number(cell)).load_byte_if(is_given));
        is_given.select(seen, PARTIAL)
    }

    fn cell_of(&self, [batch, head, query, key]: [Val<'k, i32>; 4]) -> [Val<'k, i32>; 4] {
        let cell = [batch, head, query >> self.shifts[0], key >> self.shifts[1]];
        std::array::from_fn(|axis| cell[axis].min(self.last[axis]))
    }

    fn number(&self, cell: [Val<'k, i32>; 4]) -> Val<'k, i32> {
        (0..3).fold(cell[3], |number, axis| number + cell[axis] * self.strides[axis])
    }
}

arguments! {
    /// A block mask. If there is none, every block is partial.
    pub(super) struct BlockMask => BlockMaskInKernel {
        first: Global,
        last: [i32; 4],
        byte_strides: [i64; 4],
        /// The base-2 logarithms of a block's queries and keys.
        pub shifts: [i32; 2],
    }
}

impl BlockMask {
    pub(super) fn new(tensor: Option<&DeviceView>, size: BlockSize) -> Self {
        let last = |size: usize| (size - 1).min(i32::MAX as usize) as i32;
        Self {
            first: Global(tensor.map_or(0, Tensor::address)),
            last: tensor.map_or([0; 4], |tensor| tensor.layout().shape().map(last)),
            byte_strides: tensor.map(byte_strides).unwrap_or_default(),
            shifts: [size.queries(), size.keys()].map(|size| size.ilog2() as i32),
        }
    }

    pub(super) fn words(&self) -> usize {
        self.last.iter().map(|&last| last as usize + 1).product()
    }
}

impl<'k> BlockMaskInKernel<'k> {
    /// Its sequences and its heads.
    pub(super) fn planes(&self) -> [Val<'k, i64>; 2] {
        [0, 1].map(|axis| self.last[axis].widen() + 1)
    }

    pub(super) fn word(&self, index: [Val<'k, i32>; 4]) -> Val<'k, Global> {
        address(self.first, index, &self.byte_strides)
    }

    /// The state of the block of a score whose indices are not negative. Unless there is a `mask_mod` to ask, a partial
    /// block is full.
    pub(super) fn state_of(&self, score: [Val<'k, i32>; 4], asks: bool) -> Val<'k, u32> {
        self.state(self.block_of(score), asks)
    }

    /// The state of the scores from one corner to the other.
    pub(super) fn look(&self, corners: [[Val<'k, i32>; 4]; 2], asks: bool) -> Val<'k, u32> {
        union(corners.map(|corner| self.block_of(corner)), |block| self.state(block, asks))
    }

    fn block_of(&self, [sequence, head, query, key]: [Val<'k, i32>; 4]) -> [Val<'k, i32>; 4] {
        let [sequences, heads, rows, _] = self.last;
        [sequence.min(sequences), head.min(heads), (query >> self.shifts[0]).min(rows), key >> self.shifts[1]]
    }

    fn state(&self, [sequence, head, row, column]: [Val<'k, i32>; 4], asks: bool) -> Val<'k, u32> {
        let word = self.word([sequence, head, row, (column >> BLOCKS_PER_WORD.ilog2() as i32).min(self.last[3])]);
        let bits =
            word.load_if::<u32>(self.first.is_given(), u32::MAX) >> ((column & (BLOCKS_PER_WORD as i32 - 1)) * 2);
        (bits & SHOWS_SOME).ne(0).select(bits & if asks { PARTIAL } else { SHOWS_SOME }, HIDES_SOME)
    }
}
