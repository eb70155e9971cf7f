//! How a forward pass is cut into tiles.
//!
//! A tile's rows are packed for GQA (PackGQA): they run over a few query heads of one KV head first, and over queries
//! second, so that a short query still fills a tile and a mask's edge crosses few of its keys. One such pack of heads
//! of one batch entry is a unit of the [`Queue`]. Its last queries come first, since under a causal mask they have most
//! work.

use std::ops::Range;

use heedful_core::{Extra, Problem, Result};
use heedful_ptx::arguments;
use heedful_ptx::tile::WARP_ROWS;

use super::Features;
use super::integer::Integer;
use super::queue::{Queue, TAIL_TILES_PER_CTA, count_tiles};
use super::sequences::{Sequence, Side};
use crate::Card;

/// A pack never spans two warpgroups.
const MAX_PACK_LOG2: u32 = 6;

/// What starting and ending a tile costs, and what combining splits does, in the time of as many keys.
const TILE_COST_KEYS: usize = 128;
const COMBINE_COST_KEYS: usize = 128;

/// Where the host cannot see the lengths, one sequence may have most of the keys. Splits then even the work out, down
/// to this size and up to this many tiles for each CTA.
pub(crate) const RAGGED_SPLIT_KEYS: usize = 2048;
pub(crate) const RAGGED_TILES_PER_CTA: usize = 4;

/// From this much work for each multiprocessor, about 0.2 ms on an H100, clearing a counter (1.4 µs) costs under 1%.
const LONG_FLOPS: f64 = 1e9;

/// The choices about order that are made for each call and need no other kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order {
    /// The least number of tiles in the tail.
    pub tail_tiles: usize,
    /// Whether a CTA takes its next tile from a shared counter. That evens out tiles of unequal work, and CTAs
    /// that start late, at the price of clearing the counter; without it, tiles are dealt round the CTAs. The
    /// decoding kernel, whose CTAs each have one tile, ranks the sequences by their lengths.
    pub on_demand: bool,
    /// Split-K: how many tiles share each row's keys.
    pub splits: usize,
    /// How many CTAs share each of those tiles. Only the decoding kernel reads it, and takes 1 to 8.
    pub cluster: usize,
}

impl Order {
    /// The best known for `problem`.
    pub(crate) fn new(card: &Card, problem: &Problem, shape: TileShape, may_split: bool) -> Self {
        let (band, features) = (problem.band(), Features::of(problem));
        let uneven =
            features.ragged || features.skip_blocks() || band.keys(0) != band.keys(problem.q_len().saturating_sub(1));
        let splits_keys = may_split && !problem.options().deterministic;
        Self {
            tail_tiles: if uneven { (TAIL_TILES_PER_CTA * shape.resident * card.multiprocessors) as usize } else { 0 },
            on_demand: uneven || is_long(card, problem),
            splits: if splits_keys { splits(card, problem, shape) } else { 1 },
            cluster: 1,
        }
    }
}

/// Whether even tiles are worth drawing. Dealt ones take twice as long if another stream holds any multiprocessor.
fn is_long(card: &Card, problem: &Problem) -> bool {
    problem.flops() >= LONG_FLOPS * f64::from(card.multiprocessors)
}

/// The number of splits with which the last CTA ends soonest.
fn splits(card: &Card, problem: &Problem, shape: TileShape) -> usize {
    let (ctas, tiles) =
        ((shape.resident * card.multiprocessors) as usize, GqaPacking::new(problem, shape).tiles(problem).max(1));
    let keys = most_keys(problem, shape);
    let time = |splits: usize| {
        let share = keys.div_ceil(splits).next_multiple_of(shape.keys as usize);
        (tiles * splits).div_ceil(ctas) * (share + TILE_COST_KEYS) + if splits > 1 { COMBINE_COST_KEYS } else { 0 }
    };
    let most = (RAGGED_TILES_PER_CTA * ctas / tiles).clamp(1, card.multiprocessors as usize);
    let are_uneven = problem.has_own_key_lengths() && !problem.has(Extra::Indices);
    let least = if are_uneven { (keys / RAGGED_SPLIT_KEYS).clamp(1, most) } else { 1 };
    (least..=most).min_by_key(|&splits| time(splits)).unwrap_or(1)
}

/// A bound on the keys that a tile meets.
pub(crate) fn most_keys(problem: &Problem, shape: TileShape) -> usize {
    let band = problem.band().offsets();
    problem
        .listed_slots()
        .unwrap_or(problem.kv_len().min((band.end - band.start).max(0) as usize + shape.rows as usize))
}

/// The size of a tile.
#[derive(Clone, Copy, Debug)]
pub struct TileShape {
    /// Pairs of a query and a head.
    pub rows: u32,
    /// Keys in one block: one step of the main loop.
    pub keys: u32,
    /// How many tiles a multiprocessor works on at once.
    pub resident: u32,
    /// Whether its rows must be of one head.
    pub one_head: bool,
}

/// How rows are packed into tiles.
#[derive(Clone, Copy)]
pub(crate) struct GqaPacking {
    pack_log2: u32,
    packs_per_kv_head: usize,
    entries: usize,
    tiles_per_unit: usize,
}

impl GqaPacking {
    /// The one with the fewest tiles.
    pub(crate) fn new(problem: &Problem, shape: TileShape) -> Self {
        let cut = |pack_log2: u32| {
            let (entries, tiles_per_unit) = Side::Queries.cut(problem, shape.rows >> pack_log2);
            Self {
                pack_log2,
                packs_per_kv_head: problem.group_size().div_ceil(1 << pack_log2),
                entries,
                tiles_per_unit,
            }
        };
        // Each query has keys of its own.
        if problem.has(Extra::Indices) {
            return cut(shape.rows.ilog2());
        }
        let heads = if shape.one_head { 1 } else { problem.group_size() };
        let widest = heads.next_power_of_two().ilog2().min(MAX_PACK_LOG2).min(shape.rows.trailing_zeros());
        let cuts = (0..=widest).rev().map(cut);
        cuts.min_by_key(|cut| cut.packs_per_kv_head * cut.tiles_per_unit).expect("there is at least one")
    }

    /// Tiles that have rows, or for varlen sequences about as many.
    pub(crate) fn tiles(&self, problem: &Problem) -> usize {
        let unused = if problem.has(Extra::CuSeqlensQ) { 1 } else { 0 };
        self.units(problem).saturating_mul(self.tiles_per_unit - unused)
    }

    /// In a tile of the `shape` that it was made for.
    pub(crate) fn queries(&self, shape: TileShape) -> u32 {
        shape.rows >> self.pack_log2
    }

    fn units(&self, problem: &Problem) -> usize {
        self.entries * problem.kv_heads() * self.packs_per_kv_head
    }
}

arguments! {
    /// All that it takes, beside the [`Queue`], to turn a tile's number into its [`Tile`].
    pub(crate) struct Schedule<I> {
        /// How far a sequence's first tile starts before its first query.
        overhang: I,
        pub packs_per_kv_head: I,
        pub pack_log2: I,
        pub kv_heads: I,
        pub group_size: I,
    }
}

/// Some queries of some heads of a sequence, and the blocks of keys that one CTA is to take them through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tile<I> {
    pub kv_head: I,
    /// The first head, counted within the KV head's group.
    pub member: I,
    /// The first query. It may be negative, but no warp has rows on both sides of zero.
    pub query: I,
    /// Which split of these rows' keys this is.
    pub split: I,
    /// Where the first block starts.
    pub first_key: I,
    /// Where the last block starts. Rows that see no key still get one block, all hidden.
    pub last_key: I,
}

/// How a tile's keys are cut.
#[derive(Clone, Copy)]
pub(crate) struct KeySplits<I> {
    pub splits: I,
    /// Blocks start at multiples of this.
    pub alignment: I,
}

impl Schedule<i32> {
    /// Cuts up a problem that has rows. Each tile of the queue stands for all its splits.
    pub(crate) fn new(card: &Card, problem: &Problem, shape: TileShape, order: Order) -> Result<(Self, Queue<i32>)> {
        let cut = GqaPacking::new(problem, shape);
        let queue = Queue::new(card, cut.units(problem), cut.tiles_per_unit, order.tail_tiles.div_ceil(order.splits))?;
        count_tiles(card, &[queue.tiles as usize, order.splits])?;

        // Tiles end with the queries, so the one that is not full comes first, where a causal mask leaves least to do.
        let covered = cut.tiles_per_unit * (shape.rows >> cut.pack_log2) as usize;
        let overhang = covered.saturating_sub(problem.q_len().next_multiple_of(WARP_ROWS as usize));
        let schedule = Self {
            overhang: if problem.has(Extra::CuSeqlensQ) { 0 } else { overhang as i32 },
            packs_per_kv_head: cut.packs_per_kv_head as i32,
            pack_log2: cut.pack_log2 as i32,
            kv_heads: problem.kv_heads() as i32,
            group_size: problem.group_size() as i32,
        };
        Ok((schedule, queue))
    }
}

impl<I: Integer> Schedule<I> {
    /// Tile number `index`. `find` takes a batch entry and a tile of it, and gives the sequence, which of its own tiles
    /// that is, and anything else that the caller wants back. A tile past a sequence's end has no row that exists.
    pub(crate) fn tile<T>(
        &self,
        queue: &Queue<I>,
        index: I,
        shape: TileShape,
        KeySplits { splits, alignment }: KeySplits<I>,
        find: impl FnOnce(I, I) -> (Sequence<I>, I, T),
    ) -> (Tile<I>, T) {
        let [zero, one, block_keys] = [0, 1, shape.keys as i32].map(|value| index.constant(value));
        let (index, split) = index.div_rem(splits);
        let (unit, rank) = queue.unit_and_rank(index);
        let (kv_index, pack) = unit.div_rem(self.packs_per_kv_head);
        let (entry, kv_head) = kv_index.div_rem(self.kv_heads);
        let (sequence, own_tile, found) = find(entry, queue.tiles_per_unit - one - rank);

        let (query, Range { start, end }) = self.reach(&sequence, own_tile, shape);
        let start = start - start % alignment;
        let blocks = (end - start - one).at_least(zero) / block_keys + one;

        // Splits differ by at most a block. One that is left with none stands at `end`, where all keys are hidden.
        let (share, longer) = blocks.div_rem(splits);
        let blocks_before = |split: I| share * split + split.at_most(longer);
        let key_of = |block: I| block.if_below(blocks, start + block.at_most(blocks - one) * block_keys, end);
        let first_key = key_of(blocks_before(split));
        let last_key = key_of(blocks_before(split + one) - one).at_least(first_key);
        (Tile { kv_head, member: pack << self.pack_log2, query, split, first_key, last_key }, found)
    }

    /// The first query of one of a sequence's tiles, and the keys that its queries see.
    pub(crate) fn reach(&self, sequence: &Sequence<I>, tile: I, shape: TileShape) -> (I, Range<I>) {
        let (queries, one) = (self.queries(shape), tile.constant(1));
        let query = tile * queries - self.overhang;
        let last_query = query.at_most(tile.constant(i32::MAX) - queries + one) + (queries - one);
        (query, sequence.keys(query).start..sequence.keys(last_query).end)
    }

    /// Queries in a tile.
    pub(crate) fn queries(&self, shape: TileShape) -> I {
        self.pack_log2.constant(shape.rows as i32) >> self.pack_log2
    }

    /// Where a tile's row lies: how many queries past the tile's first, and how many heads.
    pub(crate) fn unpack(&self, row: I) -> (I, I) {
        let one = row.constant(1);
        (row >> self.pack_log2, row & ((one << self.pack_log2) - one))
    }
}

pub(crate) const TILE_FIELDS: usize = 6;

impl<I> Tile<I> {
    pub(crate) fn into_array(self) -> [I; TILE_FIELDS] {
        [self.kv_head, self.member, self.query, self.split, self.first_key, self.last_key]
    }

    pub(crate) fn from_array([kv_head, member, query, split, first_key, last_key]: [I; TILE_FIELDS]) -> Self {
        Self { kv_head, member, query, split, first_key, last_key }
    }
}

#[cfg(test)]
mod tests;
