//! Products whose operands go through shared memory a step at a time.

use heedful_ptx::instruction::{Float, Shared};
use heedful_ptx::tile::{Accumulator, FetchedTile, Strips, TILE_ALIGNMENT, panel_columns};
use heedful_ptx::{Kernel, Val, Var};

/// Two stages that all threads fill and read.
#[derive(Clone, Copy)]
pub(super) struct Stream<'k> {
    start: Val<'k, Shared>,
    dtype: Float,
    stage_bytes: u32,
}

/// The steps of one loop, each of which has tiles of these `[rows, columns]`.
pub(super) struct Steps<'a, 'k, const N: usize> {
    stream: Stream<'k>,
    shapes: [[u32; 2]; N],
    count: Val<'k, i32>,
    fetch: Box<Fetch<'a, 'k, N>>,
    /// The one to compute.
    step: Var<'k, i32>,
}

type Fetch<'a, 'k, const N: usize> = dyn Fn(Val<'k, i32>, [FetchedTile<'k>; N]) + 'a;

/// `acc += left · right`. The left operand is a warp's 16 rows, and the right one as many columns as `acc` has.
pub(super) struct Product<'a, 'k> {
    pub acc: &'a mut Accumulator<'k>,
    pub left: Operand<'k>,
    pub right: Operand<'k>,
    pub depth: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Operand<'k> {
    /// A tile, from this row on the left, or from this column on the right.
    Plain(FetchedTile<'k>, Val<'k, i32>),
    /// Likewise, its transpose.
    Transposed(FetchedTile<'k>, Val<'k, i32>),
}

impl<'k> Stream<'k> {
    /// A stage has room for four panels of so many `rows`.
    pub(super) fn reserve(k: &'k Kernel, dtype: Float, rows: u32) -> Self {
        let stage_bytes = 4 * FetchedTile::bytes(dtype, rows, panel_columns(dtype));
        Self { start: k.shared(2 * stage_bytes, TILE_ALIGNMENT), dtype, stage_bytes }
    }

    /// Waits until all are done with the last loop, and starts to `fetch` the first of `count` steps.
    pub(super) fn start<'a, const N: usize>(
        self,
        shapes: [[u32; 2]; N],
        count: Val<'k, i32>,
        fetch: impl Fn(Val<'k, i32>, [FetchedTile<'k>; N]) + 'a,
    ) -> Steps<'a, 'k, N> {
        let k = count.kernel();
        let steps = Steps { stream: self, shapes, count, fetch: Box::new(fetch), step: k.var(0) };
        k.sync_cta();
        steps.fetch(k.value(0));
        steps
    }
}

impl<'k, const N: usize> Steps<'_, 'k, N> {
    /// Runs `body` on each step and its tiles. It must [`multiply`](Self::multiply) once.
    pub(super) fn for_each(&self, body: impl FnOnce(Val<'k, i32>, [FetchedTile<'k>; N])) {
        let k = self.count.kernel();
        k.while_(
            || self.step.get().lt(self.count).uniform(),
            || {
                let step = self.step.get();
                k.wait_for_fetch_groups(0);
                k.sync_cta();
                body(step, self.tiles(step));
                self.step.set(step + 1);
            },
        );
    }

    /// Computes this step's products, and meanwhile refills the stage of the step before.
    pub(super) fn multiply<const M: usize>(&self, products: [Product<'_, 'k>; M]) {
        let zero = self.count.kernel().value(0);
        self.fetch(self.step.get() + 1);
        for Product { acc, left, right, depth } in products {
            let left = match left {
                Operand::Plain(tile, row) => tile.at(row, zero),
                Operand::Transposed(tile, row) => tile.at(zero, row).transposed(),
            };
            let right = match right {
                Operand::Plain(tile, column) => tile.at(zero, column),
                // These are S and dP, which must have the bits of their transposes in the coarse kernel.
                Operand::Transposed(tile, column) => tile.at(column, zero).transposed().leading(),
            };
            Accumulator::add_products(std::slice::from_mut(acc), Strips::Shared(left, depth), right);
        }
    }

    fn fetch(&self, step: Val<'k, i32>) {
        let k = step.kernel();
        k.if_(step.lt(self.count).uniform(), || (self.fetch)(step, self.tiles(step)));
        k.commit_fetches();
    }

    fn tiles(&self, step: Val<'k, i32>) -> [FetchedTile<'k>; N] {
        let Stream { start, dtype, stage_bytes } = self.stream;
        let (stage, mut used) = (start.offset((step & 1) * stage_bytes as i32), 0);
        self.shapes.map(|[rows, columns]| {
            let tile = FetchedTile::of_cta(stage.offset(used as i32), dtype, rows, columns);
            used += FetchedTile::bytes(dtype, rows, columns);
            assert!(used <= stage_bytes, "the tiles must fit a stage");
            tile
        })
    }
}
