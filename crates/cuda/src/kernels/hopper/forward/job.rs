//! One tile of one sequence: where its rows lie, and which blocks of keys it meets.

use heedful_ptx::Val;
use heedful_ptx::instruction::WARP_THREADS;
use heedful_ptx::tile::{Accumulator, PerRow};

use super::launch::Call;
use crate::kernels::hopper::maps::{Bound, PackedMapInKernel};
use crate::kernels::schedule::{TILE_FIELDS, Tile, TileShape};
use crate::kernels::scoring::{Patch, PatchRow, Window};
use crate::kernels::sequences::{Side, Span};
use crate::kernels::strided::Place;

#[derive(Clone, Copy)]
pub(super) struct Job<'a, 'k> {
    pub call: &'a Call<'k>,
    pub shape: TileShape,
    pub tile: Tile<Val<'k, i32>>,
    pub span: Span<'k>,
}

/// A block of keys.
#[derive(Clone, Copy)]
pub(super) struct Block<'k> {
    pub key: Val<'k, i32>,
    /// Where the one that is met after it starts; below the tile's first key if there is none.
    pub next: Val<'k, i32>,
}

impl<'a, 'k> Job<'a, 'k> {
    pub(super) fn word_count(call: &Call<'k>) -> usize {
        TILE_FIELDS + call.batch.word_count()
    }

    /// As a message to other warps.
    pub(super) fn words(&self) -> Vec<Val<'k, i32>> {
        [self.tile.into_array().into(), self.call.batch.words(&self.span)].concat()
    }

    pub(super) fn from_words(call: &'a Call<'k>, shape: TileShape, words: &[Val<'k, i32>]) -> Self {
        let (tile, span) = words.split_first_chunk().expect("a job has a tile");
        Self { call, shape, tile: Tile::from_array(*tile), span: call.batch.span(span) }
    }

    /// The query of one of the tile's rows.
    pub(super) fn query(&self, row: Val<'k, i32>) -> Val<'k, i32> {
        self.tile.query + self.call.common.schedule.unpack(row).0
    }

    /// The corner of the box at `first_row`, in a map whose boxes have `rows`.
    pub(super) fn corner(&self, map: &PackedMapInKernel<'k>, first_row: Val<'k, i32>, rows: u32) -> [Val<'k, i32>; 4] {
        let (Self { tile, span, .. }, schedule) = (self, &self.call.common.schedule);
        let (query, member) = (self.query(first_row), tile.member + schedule.unpack(first_row).1);
        let Some(is_packed) = self.call.batch.is_packed(Side::Queries) else {
            return [member, query, tile.kv_head, span.batch];
        };
        let queries = (query.kernel().value(rows as i32) >> schedule.pack_log2).max(1);
        let bound = Bound { rows: queries, wanted: span.sequence.q_len - query };
        let [row, low, high] = map.slide.corner([span.batch, span.first_row + query, tile.kv_head], bound);
        [member, is_packed.select(row, query), is_packed.select(low, tile.kv_head), is_packed.select(high, span.batch)]
    }

    /// Where this thread's rows lie, in a warp that has those from `first_row`.
    pub(super) fn places(&self, first_row: Val<'k, i32>) -> PerRow<Place<'k>> {
        let (Self { tile, span, .. }, schedule) = (self, &self.call.common.schedule);
        Accumulator::rows_of_thread(first_row.kernel()).map(|row| {
            let (query, member) = (self.query(first_row + row), schedule.unpack(first_row + row).1);
            Place {
                exists: query.ge(0) & query.lt(span.sequence.q_len) & member.lt(schedule.group_size - tile.member),
                index: [span.batch, span.first_row + query, self.first_head() + member],
            }
        })
    }

    /// Which scores this thread holds of the block at `key`.
    pub(super) fn patch(&self, first_row: Val<'k, i32>, key: Val<'k, i32>) -> Patch<'k> {
        let key = key + Accumulator::first_column_of_thread(key.kernel());
        let row = |Place { exists, index: [_, position, head] }| PatchRow {
            exists,
            head,
            query: position - self.span.first_row,
            key,
        };
        Patch { span: self.span, columns: Side::Keys, rows: self.places(first_row).map(row) }
    }

    /// The whole tile's scores in the block at `key`.
    pub(super) fn window(&self, key: Val<'k, i32>) -> Window<'k> {
        let (Self { tile, span, .. }, schedule) = (self, &self.call.common.schedule);
        let heads = (key.kernel().value(1i32) << schedule.pack_log2).min(schedule.group_size - tile.member);
        let end = tile.query + schedule.queries(self.shape).min(span.sequence.q_len - tile.query);
        let keys = key.ge(tile.first_key).select((span.sequence.kv_len - key).min(self.shape.keys as i32), 0);
        Window {
            batch: span.batch,
            heads: self.first_head()..self.first_head() + heads,
            rows: span.first_row + tile.query.max(0)..span.first_row + end,
            slots: span.first_slot + key..span.first_slot + key + keys,
        }
    }

    /// The same job, ending on a block that is not wholly hidden, if it has one.
    pub(super) fn trimmed(mut self) -> Self {
        self.tile.last_key = self.seek(self.tile.last_key).max(self.tile.first_key);
        self
    }

    /// The block that is met first, which is the last.
    pub(super) fn opening_block(&self) -> Block<'k> {
        self.block(self.tile.last_key)
    }

    /// Runs `body` on the block at `key` and on those before it, but for those that are wholly hidden.
    pub(super) fn for_each_block(&self, key: Val<'k, i32>, body: impl FnOnce(Block<'k>)) {
        let (k, key) = (key.kernel(), key.kernel().var(key));
        k.while_(
            || key.get().ge(self.tile.first_key).uniform(),
            || {
                let block = self.block(key.get());
                body(block);
                key.set(block.next);
            },
        );
    }

    fn block(&self, key: Val<'k, i32>) -> Block<'k> {
        Block { key, next: self.seek(key - self.shape.keys as i32) }
    }

    /// The last block, from the one at `key` down, that the bias and the mask do not hide. A warp tries 32 at once.
    fn seek(&self, key: Val<'k, i32>) -> Val<'k, i32> {
        let Some(scoring) = self.call.scoring.filter(|scoring| scoring.may_hide()) else { return key };
        let (k, keys, lanes) = (key.kernel(), self.shape.keys as i32, WARP_THREADS as i32);
        let (key, skipped) = (k.var(key), k.var(lanes));
        k.while_(
            || (skipped.get().eq(lanes) & key.get().ge(self.tile.first_key)).uniform(),
            || {
                let own = key.get() - (k.value(lanes - 1) - k.lane()) * keys;
                skipped.set(scoring.shows_some(&self.window(own)).in_which_lanes().leading_zeros());
                key.set(key.get() - skipped.get() * keys);
            },
        );
        key.get()
    }

    fn first_head(&self) -> Val<'k, i32> {
        self.tile.kv_head * self.call.common.schedule.group_size + self.tile.member
    }
}
