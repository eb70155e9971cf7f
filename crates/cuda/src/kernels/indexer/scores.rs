//! The ranks of a tile of queries. Keys are the rows of each product and heads its columns, so that a thread sums most
//! of a score by itself. Only the product differs between Hopper and `mma.sync`.

use std::fmt;

use heedful_core::{DType, DeviceView, Extra, Indexer, Problem, Result};
use heedful_ptx::instruction::{Float, Global, Half, Shared};
use heedful_ptx::tile::{
    Accumulator, Element, FetchedTile, RowSource, Strips, TILE_ALIGNMENT, WARP_ROWS, WARPGROUP_ROWS,
};
use heedful_ptx::{Kernel, Module, Target, Val, Var, arguments};

use super::Tile;
use crate::kernels::copy::Strided;
use crate::kernels::dtypes::{self, float};
use crate::kernels::sequences::{KeyRun, PageTable, Span};
use crate::kernels::strided::{Rows, Table};
use crate::plan::{Access, PlanBuilder};
use crate::{Card, Family};

/// Narrower heads are padded with zeros.
const WIDTH: u32 = 128;

/// Heads are padded to one of these.
const HEADS: [u32; 3] = [8, 32, 64];

/// The warpgroups of a CTA and the columns of each: for decoding, for draft tokens, and for prefill.
const SHAPES: [(u32, u32); 3] = [(1, 64), (1, 128), (2, 128)];

const WARPGROUP_THREADS: u32 = 128;

/// The CTAs that a launch aims at for each multiprocessor, so that sequences of unequal lengths still fill the chip.
/// On an H100 that is two or three whole waves. Decoding is 16% slower with 4.
const CTAS_PER_MULTIPROCESSOR: usize = 6;

/// A kernel that scores keys for the indexer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IndexerKernel {
    pub(crate) family: Family,
    q: Float,
    k: Float,
    heads: u32,
    groups: u32,
    columns: u32,
}

arguments! {
    pub(super) struct Inputs => InputsInKernel {
        q: Rows,
        keys: Rows,
        pages: PageTable,
        k_scale: Table,
        weights: Strided,
        heads: i32,
    }
}

impl Inputs {
    pub(super) fn new(builder: &mut PlanBuilder<'_>, indexer: &Indexer<DeviceView>) -> Result<Self> {
        let attention = indexer.attention();
        Ok(Self {
            q: Rows::new(&builder.input(Access::Threads, attention.q())?),
            keys: Rows::new(&builder.input(Access::Threads, attention.k())?),
            pages: PageTable::of(attention),
            k_scale: Table::new(indexer.options().k_scale.as_ref()),
            weights: indexer.weights().into(),
            heads: attention.problem().heads() as i32,
        })
    }
}

impl IndexerKernel {
    /// Every one.
    pub fn all() -> impl Iterator<Item = Self> {
        let families = [Family::Hopper, Family::Ampere].into_iter();
        let typed = families.flat_map(|family| dtypes::all().map(move |dtypes| (family, dtypes.q, dtypes.k)));
        typed.flat_map(|(family, q, k)| {
            HEADS.into_iter().flat_map(move |heads| SHAPES.map(|shape| Self::new(family, [q, k], heads, shape)))
        })
    }

    pub(super) fn for_problem(card: &Card, problem: &Problem) -> Result<Self, String> {
        let (given, width) = (problem.heads(), problem.head_dim());
        let heads = HEADS.into_iter().find(|&heads| given <= heads as usize && width <= WIDTH as usize);
        let heads = heads.ok_or_else(|| {
            format!("the indexer has {given} heads of {width}, and its kernels take at most 64 of {WIDTH}")
        })?;
        let sharers = if problem.has(Extra::CuSeqlensQ) { problem.sequences().max(1) } else { 1 };
        let needed = problem.q_len().div_ceil(sharers) * heads as usize;
        let shape = SHAPES.into_iter().find(|&(groups, columns)| needed <= (groups * columns) as usize);
        Ok(Self::new(card.family, [problem.dtypes().q, problem.dtypes().k], heads, shape.unwrap_or(SHAPES[2])))
    }

    fn new(family: Family, dtypes: [DType; 2], heads: u32, shape: (u32, u32)) -> Self {
        let [q, k] = dtypes.map(float);
        // Tiles of f32 leave room for no more.
        let (groups, columns) = if q == Float::Single { SHAPES[0] } else { shape };
        // Each query costs registers.
        let columns = columns.min(8 * heads);
        let family = if family == Family::Hopper && q != Float::Single { family } else { Family::Ampere };
        Self { family, q, k, heads, groups, columns }
    }

    /// The queries in a tile.
    pub(super) fn queries(self) -> u32 {
        self.groups * self.columns / self.heads
    }

    /// The keys in a stage.
    pub(super) fn block(self) -> u32 {
        WARPGROUP_ROWS * if self.operands().bytes() == 1 { 2 } else { 1 }
    }

    /// The CTAs that share a tile. They take its blocks in turn, since only they know how many it has.
    pub(super) fn splits(self, card: &Card, tiles: usize, blocks: usize) -> usize {
        let ctas = card.multiprocessors as usize * CTAS_PER_MULTIPROCESSOR;
        (ctas / tiles).min(blocks / 2).max(1)
    }

    /// What is multiplied.
    fn operands(self) -> Float {
        if self.family == Family::Ampere && self.q.bytes() == 1 { Half::F16.into() } else { self.q }
    }

    fn stages(self) -> u32 {
        if self.family == Family::Hopper { 3 } else { 2 }
    }

    pub(crate) fn module(self) -> Module {
        let target = if self.family == Family::Hopper { Target::Sm90a } else { Target::Sm80 };
        let k = &Kernel::new(format!("heedful_{self}"), target, self.groups * WARPGROUP_THREADS);
        // One warpgroup's sums overlap another's products.
        k.fit_ctas(if self.family == Family::Hopper { 4 - self.groups } else { 1 });
        let (find, inputs, splits) = (Tile::declare(k), k.argument::<Inputs>("inputs"), k.argument::<i32>("splits"));
        let (block, stages, dtype) = (self.block() as i32, self.stages() as i32, self.operands());
        let q = FetchedTile::reserve(k, dtype, self.groups * self.columns, WIDTH).filled_from(self.q);
        let room = k.shared(self.stages() * FetchedTile::bytes(dtype, self.block(), WIDTH), TILE_ALIGNMENT);
        let keys = FetchedTile::of_cta(room, dtype, self.block(), WIDTH).filled_from(self.k);
        let scales = k.shared(self.stages() * self.block() * 4, 4);
        let stage = |nth| (keys.nth(nth), scales.offset(nth * (block * 4)));

        let tile = find(k.cta() / splits, k.value(self.queries() as i32));
        let (queries, first) = (tile.queries_left().min(self.queries() as i32), k.cta() % splits);
        let seen = tile.visible(queries.max(1) - 1);
        let blocks = ((seen - 1) >> block.ilog2() as i32) + 1;
        k.if_((queries.gt(0) & seen.gt(tile.strip.top) & first.lt(blocks)).uniform(), || {
            let (own, place) = (keys.row_to_gather(), [0; 2].map(|zero| k.var(zero)));
            let fetcher =
                Fetcher { inputs, span: tile.span, nth: k.var(first), step: splits, end: blocks, block, own, place };
            fetcher.look_up();
            q.gather(inputs.q.columns, |column| {
                let (query, head) = (column >> self.heads.ilog2() as i32, column & (self.heads as i32 - 1));
                let start = inputs.q.row([tile.span.batch, tile.span.first_row + tile.first_query + query, head]);
                RowSource { start, exists: query.lt(queries) & head.lt(inputs.heads) }
            });
            (0..stages - 1).for_each(|ahead| fetcher.fetch_next(stage(k.value(ahead))));
            let scorer = Scorer::new(self, &inputs, &tile, q);
            if dtype != self.q {
                k.wait_for_fetch_groups(self.stages() - 2);
                q.widen();
            }

            let [current, spent] = [0, stages - 1].map(|nth| k.var(nth));
            k.for_(first..blocks, splits, |nth| {
                let (keys, scales) = stage(current.get());
                k.wait_for_fetch_groups(self.stages() - 2);
                keys.widen();
                if self.family == Family::Hopper {
                    k.fence_async_proxy();
                }
                k.sync_cta();
                fetcher.fetch_next(stage(spent.get()));
                k.for_rolled(block, WARPGROUP_ROWS as i32, |first| scorer.rank(keys, scales, nth * block, first));
                spent.set(current.get());
                current.set(current.get().eq(stages - 1).select(0, current.get() + 1));
            });
        });
        k.finish()
    }
}

/// Walks through a CTA's blocks, some stages ahead of the products.
struct Fetcher<'k> {
    inputs: InputsInKernel<'k>,
    span: Span<'k>,
    /// The blocks that it takes.
    nth: Var<'k, i32>,
    step: Val<'k, i32>,
    end: Val<'k, i32>,
    block: i32,
    /// The row of each that this thread finds.
    own: Val<'k, i32>,
    /// Its page in the next block, and its row there. They are looked up a step ahead, so that no warp waits for them.
    place: [Var<'k, i32>; 2],
}

impl<'k> Fetcher<'k> {
    /// Starts to fill a stage, as one group. That is empty if no block is left.
    fn fetch_next(&self, (keys, scales): (FetchedTile<'k>, Val<'k, Shared>)) {
        let (k, InputsInKernel { keys: rows, pages, k_scale, .. }) = (self.own.kernel(), self.inputs);
        k.if_(self.nth.get().lt(self.end).uniform(), || {
            let KeyRun { batch, row, keys: count } =
                pages.run_in(&self.span, self.key(), || self.place.each_ref().map(|it| it.get()).into());
            keys.gather(rows.columns, |_| RowSource { start: rows.row([batch, row, k.value(0)]), exists: count.gt(0) });
            k.if_(k_scale.is_given() & keys.is_first_to_gather(), || {
                scales.offset(self.own * 4).fetch_word(k_scale.address([batch, row]), count.le(0));
            });
            self.nth.set(self.nth.get() + self.step);
            self.look_up();
        });
        k.commit_fetches();
    }

    fn look_up(&self) {
        let pages = self.inputs.pages;
        self.own.kernel().if_((pages.is_given() & self.nth.get().lt(self.end)).uniform(), || {
            let slot = pages.divide(self.span.first_slot + self.key());
            self.place[0].set(pages.page_of(&self.span, self.key(), slot));
            self.place[1].set(slot.1);
        });
    }

    fn key(&self) -> Val<'k, i32> {
        self.nth.get() * self.block + self.own
    }
}

/// What a thread keeps from block to block.
struct Scorer<'k> {
    kernel: IndexerKernel,
    q: FetchedTile<'k>,
    /// Its warpgroup's first column, and its warp's first row of a product.
    corner: [Val<'k, i32>; 2],
    /// Those of its columns.
    weights: Vec<Val<'k, f32>>,
    has_scales: Val<'k, bool>,
    /// A quad has four scores for each pair of queries, of which each lane finishes one. This is its key, in a product.
    own_key: Val<'k, i32>,
    /// Whether each of its queries exists, and its ranks.
    own_queries: Vec<(Val<'k, bool>, Val<'k, Global>)>,
}

impl<'k> Scorer<'k> {
    fn new(kernel: IndexerKernel, inputs: &InputsInKernel<'k>, tile: &Tile<'k>, q: FetchedTile<'k>) -> Self {
        let (k, heads, per_group) = (tile.start.kernel(), kernel.heads as i32, (kernel.columns / kernel.heads) as i32);
        let (warp, lane, span) = (k.warp(), k.lane(), tile.span);
        let (first_query, first_head) = (warp.group * per_group, Accumulator::first_column_of_thread(k));
        let index = [k.value(0), span.batch, span.first_row + tile.first_query + first_query, first_head];
        let (first, [.., per_query, per_head]) =
            (inputs.weights.element(index.map(|at| at.widen())), inputs.weights.byte_strides);
        let (queries_left, heads_left) = (tile.queries_left() - first_query, inputs.heads - first_head);
        let weight = |element: Element| {
            let (query, head) = (element.column() / heads, element.column() % heads);
            let address = first.offset(per_query * i64::from(query)).offset(per_head * i64::from(head));
            address.load_if(queries_left.gt(query) & heads_left.gt(head), 0.0)
        };
        let own_query = |first: i32| {
            let in_group = (lane >> 1 & 1) + first;
            (in_group.lt(queries_left.min(per_group)), tile.ranks_of(first_query + in_group))
        };
        let first_row = warp.in_group * WARP_ROWS as i32;
        Self {
            kernel,
            q,
            corner: [warp.group * kernel.columns as i32, first_row],
            weights: Element::all(kernel.columns).filter(|element| element.row == 0).map(weight).collect(),
            has_scales: inputs.k_scale.is_given(),
            own_key: first_row + Accumulator::rows_of_thread(k)[0] + (lane & 1) * 8,
            own_queries: (0..per_group).step_by(2).map(own_query).collect(),
        }
    }

    /// Writes the ranks of the 64 keys from the `first` of the block at `key`.
    fn rank(&self, keys: FetchedTile<'k>, scales: Val<'k, Shared>, key: Val<'k, i32>, first: Val<'k, i32>) {
        let (k, IndexerKernel { family, heads, columns, .. }) = (key.kernel(), self.kernel);
        let [column, row] = self.corner;
        let products = if family == Family::Hopper {
            let q = self.q.shared().rows(column, columns);
            k.multiply(keys.shared().rows(first, WARPGROUP_ROWS), q.transposed()).wait()
        } else {
            let mut products = [Accumulator::zeros(k, columns)];
            // Unrolled, the products of f32 spill.
            let depth = if self.kernel.q == Float::Single { WIDTH / 4 } else { WIDTH };
            k.for_rolled(WIDTH as i32, depth as i32, |channel| {
                let keys = Strips::Shared(keys.at(row + first, channel), depth);
                Accumulator::add_products(&mut products, keys, self.q.at(column, channel).transposed());
            });
            let [products] = products;
            products
        };
        // Twice the scores. `x + |x|` is a ReLU that loses neither a NaN nor −∞, and runs beside the multiply-adds.
        let mut sums = vec![[k.value(0.0); 2]; 2 * self.own_queries.len()];
        for element in Element::all(columns) {
            let (product, sum) =
                (products.get(element), &mut sums[element.column() as usize / heads as usize][element.row]);
            *sum = (product + product.abs()).mul_add(self.weights[element.rank], *sum);
        }
        let scale = scales.offset((self.own_key + first) * 4).load_if(self.has_scales, 1.0f32);
        let key = key + self.own_key + first;
        for (&(exists, ranks), pair) in self.own_queries.iter().zip(sums.chunks(2)) {
            let score = share_out(2, [share_out(1, pair[0]), share_out(1, pair[1])]).mul_add(scale, 0.0);
            ranks.offset(key.widen() * 4).store_if(exists, rank_of(score));
        }
    }
}

/// Of two sums that two lanes both have a part of, gives the first to the lane that lacks `bit`, and the other the second.
fn share_out(bit: u32, [first, second]: [Val<'_, f32>; 2]) -> Val<'_, f32> {
    let is_second = (first.kernel().lane() & bit as i32).ne(0);
    is_second.select(second, first) + is_second.select(first, second).of_lane_xor(bit)
}

fn rank_of(score: Val<'_, f32>) -> Val<'_, u32> {
    let flipped = (score.cast::<i32>() >> 31 | i32::MIN).cast::<u32>();
    score.abs().lt(f32::INFINITY).select(score.cast::<u32>() ^ flipped, u32::MAX)
}

impl fmt::Display for IndexerKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { family, q, k, heads, groups, columns } = self;
        write!(f, "indexer_{family}_{q}_k{k}_h{heads}_{groups}x{columns}")
    }
}
