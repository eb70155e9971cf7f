//! One tile of one sequence: where its rows lie, and which blocks of keys it meets.

use heedful_ptx::Val;
use heedful_ptx::tile::{Accumulator, PerRow};

use super::ForwardParams;
use crate::kernels::combine::SplitsInKernel;

use crate::kernels::persistent::jobs::Job;
use crate::kernels::scales::HeadScales;
use crate::kernels::schedule::{KeySplits, TILE_FIELDS, Tile};
use crate::kernels::scoring::{RowCoords, ScoreCoords};
use crate::kernels::sequences::{Side, Span};
use crate::kernels::strided::Place;
use crate::kernels::visibility::ScoreRegion;

#[derive(Clone, Copy)]
pub(crate) struct ForwardJob<'a, 'k> {
    pub params: &'a ForwardParams<'k>,
    pub tile: Tile<Val<'k, i32>>,
    pub span: Span<'k>,
}

impl<'a, 'k> ForwardJob<'a, 'k> {
    /// Runs `body` on the job with this number, unless it has no rows. Its blocks start at multiples of `alignment`.
    pub(crate) fn find(
        params: &'a ForwardParams<'k>,
        index: Val<'k, i32>,
        alignment: Val<'k, i32>,
        body: impl FnOnce(Self),
    ) {
        let (job, has_rows) = Self::numbered(params, index, alignment);
        index.kernel().if_(has_rows.uniform(), || body(job));
    }

    /// The job with this number, which may differ between lanes, and whether it has rows.
    pub(crate) fn numbered(
        params: &'a ForwardParams<'k>,
        index: Val<'k, i32>,
        alignment: Val<'k, i32>,
    ) -> (Self, Val<'k, bool>) {
        let (k, ForwardParams { common, batch, shape, .. }) = (index.kernel(), params);
        let is_on_grid = params.visibility.skips() || params.invariant;
        let alignment = if is_on_grid { k.value(shape.keys as i32) } else { alignment };
        let splits = KeySplits { splits: params.split_count(), alignment };
        let (tile, span) = common.schedule.tile(&common.queue, index, *shape, splits, |entry, tile| {
            let (span, own_tile) = batch.find(Side::Queries, entry, tile, common.schedule.queries(*shape));
            (span.sequence, own_tile, span)
        });
        let job = Self { params, tile, span };
        (job, job.has_rows())
    }

    /// A ragged sequence may end before the tile.
    pub(crate) fn has_rows(&self) -> Val<'k, bool> {
        let query = self.tile.query;
        if self.params.batch.is_ragged() { query.lt(self.span.sequence.q_len) } else { query.kernel().value(true) }
    }

    /// The same, in words that the assembler knows to be equal in all lanes, and so keeps in uniform registers.
    pub(crate) fn made_uniform(self) -> Self {
        Self::from_words(self.params, &self.to_words().into_iter().map(|it| it.of_first_lane()).collect::<Vec<_>>())
    }

    /// The query of one of the tile's rows.
    pub(crate) fn query(&self, row: Val<'k, i32>) -> Val<'k, i32> {
        self.tile.query + self.params.common.schedule.unpack(row).0
    }

    /// Where one of the tile's rows lies.
    pub(crate) fn place(&self, row: Val<'k, i32>) -> Place<'k> {
        let (Self { tile, span, .. }, schedule) = (self, &self.params.common.schedule);
        let (query, member) = (self.query(row), schedule.unpack(row).1);
        Place {
            exists: query.ge(0) & query.lt(span.sequence.q_len) & member.lt(schedule.group_size - tile.member),
            index: [span.batch, span.first_row + query, self.first_head() + member],
        }
    }

    /// Where this thread's rows lie, in a warp that has those from `first_row`.
    pub(crate) fn places(&self, first_row: Val<'k, i32>) -> PerRow<Place<'k>> {
        Accumulator::rows_of_thread(first_row.kernel()).map(|row| self.place(first_row + row))
    }

    /// Loads the scales, if the kernel has FP8 tensors.
    pub(crate) fn scales(&self) -> Option<HeadScales<'k>> {
        let (index, batch) = ([self.span.index, self.tile.kv_head], &self.params.batch);
        self.params.scales.map(|scales| scales.load(index, batch.is_claimed(&self.span)))
    }

    /// Runs `whole` if the job has all its rows' keys, and else `split`.
    pub(crate) fn whole_or_split(&self, whole: impl FnOnce(), split: impl FnOnce(SplitsInKernel<'k>)) {
        match self.params.splits {
            Some(splits) => splits.count.kernel().if_(splits.count.eq(1).uniform(), whole).otherwise(|| split(splits)),
            None => whole(),
        }
    }

    /// Which scores this thread holds of the block at `key`.
    pub(super) fn coords(&self, first_row: Val<'k, i32>, key: Val<'k, i32>) -> ScoreCoords<'k> {
        if self.params.shape.one_head {
            return ScoreCoords::of_head(self.span, self.first_head(), Side::Keys, [self.tile.query + first_row, key]);
        }
        let key = key + Accumulator::first_column_of_thread(key.kernel());
        let row =
            |Place { index: [_, position, head], .. }| RowCoords { head, query: position - self.span.first_row, key };
        let rows = self.places(first_row).map(row);
        ScoreCoords { span: self.span, columns: Side::Keys, rows, one_head: false }
    }

    /// The whole tile's scores in the block at `key`.
    pub(super) fn region(&self, key: Val<'k, i32>) -> ScoreRegion<'k> {
        let (Self { tile, span, .. }, schedule) = (self, &self.params.common.schedule);
        let heads = (key.kernel().value(1i32) << schedule.pack_log2).min(schedule.group_size - tile.member);
        let queries = schedule.queries(self.params.shape).min(span.sequence.q_len - tile.query);
        ScoreRegion {
            span: *span,
            heads: self.first_head()..self.first_head() + heads,
            queries: tile.query.max(0)..tile.query + queries,
            keys: key..key + (span.sequence.kv_len - key).min(self.params.shape.keys as i32).max(1),
        }
    }

    pub(crate) fn first_head(&self) -> Val<'k, i32> {
        self.tile.kv_head * self.params.common.schedule.group_size + self.tile.member
    }
}

impl<'a, 'k> Job<'k> for ForwardJob<'a, 'k> {
    type Params = &'a ForwardParams<'k>;

    fn word_count(params: Self::Params) -> usize {
        TILE_FIELDS + params.batch.word_count()
    }

    fn to_words(self) -> Vec<Val<'k, i32>> {
        [self.tile.into_array().into(), self.params.batch.words(&self.span)].concat()
    }

    fn from_words(params: Self::Params, words: &[Val<'k, i32>]) -> Self {
        let (tile, span) = words.split_first_chunk().expect("a job has a tile");
        Self { params, tile: Tile::from_array(*tile), span: params.batch.span(span) }
    }
}
