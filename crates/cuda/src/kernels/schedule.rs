//! How a problem is cut into tiles, and the order in which persistent blocks take them.
//!
//! A tile's rows are *packed*: they run over a few query heads of one KV head first, and over queries second, so that
//! a short query still fills a tile and a mask's edge crosses few of its keys. One such pack of heads of one sequence
//! is a *unit*.
//!
//! Units are taken one after another, so that the blocks at work share few keys and find them in L2. Within a unit the
//! last queries come first, since under a causal mask they have the most work. The final few units, the *tail*, are
//! taken together in that order, so that the kernel ends on its shortest tiles and all blocks finish at once.

use std::ops::Range;

use heedful_core::Problem;
use heedful_ptx::arguments;
use heedful_ptx::tile::WARP_ROWS;

use super::integer::Integer;
use crate::Card;

/// A pack never spans two warpgroups.
const MAX_PACK_LOG2: u32 = 6;

/// Measured on an H100 by `examples/tune`: fewer leave blocks idle at the end, and more spill out of L2.
const TAIL_TILES_PER_BLOCK: u32 = 2;

/// The choices about order that are made for each call and need no other kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order {
    /// The least number of tiles in the tail.
    pub tail_tiles: usize,
    /// Whether a block takes its next tile from a shared counter. That evens out tiles of unequal work, at the price
    /// of clearing the counter; without it, tiles are dealt round the blocks.
    pub on_demand: bool,
}

impl Order {
    /// The best known for `problem`.
    pub fn for_problem(card: &Card, problem: &Problem) -> Self {
        let band = problem.band();
        let uneven = band.keys(0) != band.keys(problem.q_len().saturating_sub(1));
        Self {
            tail_tiles: if uneven { (TAIL_TILES_PER_BLOCK * card.multiprocessors) as usize } else { 0 },
            on_demand: uneven,
        }
    }
}

/// The size of a tile.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TileShape {
    pub rows: u32,
    /// Keys in one block: one step of the main loop.
    pub keys: u32,
}

arguments! {
    /// One sequence's lengths, and its [`Band`](heedful_core::Band).
    pub(crate) struct Sequence<I> {
        pub q_len: I,
        pub kv_len: I,
        band_start: I,
        band_end: I,
    }
}

arguments! {
    /// All that it takes to turn a tile's number into its [`Tile`].
    pub(crate) struct Schedule<I> {
        pub tiles: I,
        /// Tiles along the longest sequence.
        query_tiles: I,
        /// The first query of the last of them.
        last_query: I,
        units_before_tail: I,
tail_units: I,
        packs_per_kv_head: I,
        pub pack_log2: I,
        pub kv_heads: I,
        pub group_size: I,
    }
}

/// Some queries of some heads, and the blocks of keys that one block of threads is to take them through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tile<I> {
    pub batch: I,
    pub kv_head: I,
    /// The first head, counted within the KV head's group.
    pub member: I,
    /// The first query. It may be negative, but no warp has rows on both sides of zero.
    pub query: I,
    /// Which share of these rows' keys this is.
    pub split: I,
    /// Where the first block starts.
    pub first_key: I,
    /// Where the last block starts. Rows that see no key still get one block, all hidden.
    pub last_key: I,
}

impl Sequence<i32> {
    pub(crate) fn of(problem: &Problem) -> Self {
        let band = problem.band().offsets();
        Self {
            q_len: problem.q_len() as i32,
            kv_len: problem.kv_len() as i32,
            band_start: band.start as i32,
            band_end: band.end as i32,
        }
    }
}

impl<I: Integer> Sequence<I> {
    /// The keys that `query` sees; outside the sequence, those of the nearest query. No step overflows.
    pub(crate) fn keys(&self, query: I) -> Range<I> {
        let zero = query.constant(0);
        let query = query.at_most(self.q_len - query.constant(1)).at_least(zero);
        let key = |band: I| (query + band.at_most(self.kv_len - query)).at_least(zero);
        key(self.band_start)..key(self.band_end)
    }
}

impl Schedule<i32> {
    /// Cuts up a problem that has rows and keys. `None` if it has too many tiles to number.
    pub(crate) fn new(problem: &Problem, shape: TileShape, splits: usize, tail_tiles: usize) -> Option<Self> {
        let cut = |pack_log2: u32| {
            (
                problem.group_size().div_ceil(1 << pack_log2),
                problem.q_len().div_ceil((shape.rows >> pack_log2) as usize),
            )
        };
        let widest = problem.group_size().next_power_of_two().ilog2().min(MAX_PACK_LOG2);
        let pack_log2 = (0..=widest).rev().min_by_key(|&pack_log2| cut(pack_log2).0 * cut(pack_log2).1)?;
        let (packs_per_kv_head, query_tiles) = cut(pack_log2);

        // Tiles end with the queries, so the one that is not full comes first, where a causal mask leaves least to do.
        let queries = i64::from(shape.rows >> pack_log2);
        let last_query = (problem.q_len().next_multiple_of(WARP_ROWS as usize) as i64 - queries)
            .min((query_tiles as i64 - 1) * queries);

        let units = problem.batch() * problem.kv_heads() * packs_per_kv_head;
        let tail_units = tail_tiles.div_ceil(query_tiles * splits).min(units);
        // Each block draws one number past the last tile, so leave room above it.
        let tiles = (units * query_tiles).checked_mul(splits).filter(|&tiles| tiles < 1 << 30)?;
        Some(Self {
            tiles: tiles as i32,
            query_tiles: query_tiles as i32,
            last_query: last_query as i32,
            units_before_tail: (units - tail_units) as i32,
            tail_units: tail_units as i32,
            packs_per_kv_head: packs_per_kv_head as i32,
            pack_log2: pack_log2 as i32,
            kv_heads: problem.kv_heads() as i32,
            group_size: problem.group_size() as i32,
        })
    }
}

impl<I: Integer> Schedule<I> {
    /// Tile number `index`, where each row's keys are cut into `splits` shares and `sequence` gives a batch entry's
    /// lengths. A tile past the end of a short sequence has no row that exists.
    pub(crate) fn tile(
        &self,
        index: I,
        shape: TileShape,
        splits: I,
        sequence: impl FnOnce(I) -> Sequence<I>,
    ) -> Tile<I> {
        let [zero, one, rows, block_keys] =
            [0, 1, shape.rows as i32, shape.keys as i32].map(|value| index.constant(value));
        let (index, split) = index.div_rem(splits);
        let tail = self.units_before_tail * self.query_tiles;
        let before_tail = |before: I, within: I| index.if_below(tail, before, within);
        let (slow, fast) = before_tail(index, index - tail).div_rem(before_tail(self.query_tiles, self.tail_units));
        let (unit, rank) = (before_tail(slow, self.units_before_tail + fast), before_tail(fast, slow));
        let (kv_index, pack) = unit.div_rem(self.packs_per_kv_head);
        let (batch, kv_head) = kv_index.div_rem(self.kv_heads);

        let queries = rows >> self.pack_log2;
        let query = self.last_query - rank * queries;
        let sequence = sequence(batch);
        let (start, end) = (sequence.keys(query).start, sequence.keys(query + (queries - one)).end);
        let blocks = (end - start - one).at_least(zero) / block_keys + one;

        // Shares differ by at most a block. One that is left with none stands at `end`, where all keys are hidden.
        let (share, longer) = blocks.div_rem(splits);
        let blocks_before = |split: I| share * split + split.at_most(longer);
        let key_of = |block: I| block.if_below(blocks, start + block.at_most(blocks - one) * block_keys, end);
        let first_key = key_of(blocks_before(split));
        let last_key = key_of(blocks_before(split + one) - one).at_least(first_key);
        Tile { batch, kv_head, member: pack << self.pack_log2, query, split, first_key, last_key }
    }

    /// Where a tile's row lies: how many queries past the tile's first, and how many heads.
    pub(crate) fn unpack(&self, row: I) -> (I, I) {
        let one = row.constant(1);
        (row >> self.pack_log2, row & ((one << self.pack_log2) - one))
    }
}

pub(crate) const TILE_FIELDS: usize = 7;

impl<I> Tile<I> {
    pub(crate) fn into_array(self) -> [I; TILE_FIELDS] {
        [self.batch, self.kv_head, self.member, self.query, self.split, self.first_key, self.last_key]
    }

    pub(crate) fn from_array([batch, kv_head, member, query, split, first_key, last_key]: [I; TILE_FIELDS]) -> Self {
        Self { batch, kv_head, member, query, split, first_key, last_key }
    }
}

#[cfg(test)]
mod tests;
