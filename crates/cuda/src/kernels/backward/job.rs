//! One tile of one sequence's keys.

use heedful_ptx::Val;
use heedful_ptx::instruction::Float;
use heedful_ptx::tile::{Accumulator, PerRow, Ticket, WARP_ROWS};

use super::blocks::quotient;
use super::{BackwardParams, DqOrder, QueryBlock};
use crate::kernels::mask::Mask;
use crate::kernels::persistent::jobs::Job;
use crate::kernels::scoring::ScoreCoords;
use crate::kernels::sequences::{Side, Span};
use crate::kernels::strided::Place;
use crate::kernels::visibility::ScoreRegion;

#[derive(Clone, Copy)]
pub(crate) struct BackwardJob<'a, 'k> {
    pub params: &'a BackwardParams<'k>,
    /// Of its batch entry's heads: the group of one KV head, or a [part](super::parts) of that.
    pub(super) part: Val<'k, i32>,
    /// The first.
    pub key: Val<'k, i32>,
    pub span: Span<'k>,
    /// −1 to take the last queries first, and 1 to take them last. CTAs that meet the same queries at the same time
    /// find them in L2. Most start at about the same time, but those of the tail end so.
    pub(super) direction: Val<'k, i32>,
    /// Its number among the [pieces](super::pieces), if the kernel has those.
    pub(super) piece: Option<Val<'k, i32>>,
}

impl<'a, 'k> BackwardJob<'a, 'k> {
    /// Runs `body` on the job with this number, unless it has no keys.
    pub(crate) fn find(params: &'a BackwardParams<'k>, index: Val<'k, i32>, body: impl FnOnce(Self)) {
        let (k, common, keys) = (index.kernel(), &params.common, params.keys as i32);
        let (tile, piece) = params.pieces.map(|pieces| pieces.find(index)).unzip();
        let index = tile.unwrap_or(index);
        let (unit, rank) = match params.tiles.order {
            DqOrder::Delivered => common.queue.unit_and_rank_in_bands(index, common.band),
            DqOrder::Transposed | DqOrder::ByRegister | DqOrder::None => common.queue.unit_and_rank(index),
        };
        let (span, own_tile) =
            params.batch.find_together(Side::Keys, unit / common.parts_per_entry, rank, k.value(keys));
        // The order of an ordered kernel's sums must not depend on the batch.
        let direction = if params.ordered { k.value(-1) } else { index.ge(common.first_rising).select(1, -1) };
        let job = Self { params, part: unit % common.parts_per_entry, key: own_tile * keys, span, direction, piece };
        k.if_(job.key.lt(span.sequence.kv_len).uniform(), || body(job));
    }

    /// The tile at `key` of a whole group of heads, for a kernel that finds its blocks in its own way.
    pub(super) fn at(params: &'a BackwardParams<'k>, span: Span<'k>, kv_head: Val<'k, i32>, key: Val<'k, i32>) -> Self {
        Self { params, part: kv_head, key, span, direction: key.kernel().value(1), piece: None }
    }

    pub(crate) fn kv_head(&self) -> Val<'k, i32> {
        self.part / self.params.common.parts_per_group
    }

    /// When `warp` may add to a block's dQ, if the kernel is ordered: after the CTAs that have earlier keys.
    pub(crate) fn ticket(&self, block: QueryBlock<'k>, warp: Val<'k, i32>) -> Option<Ticket<'k>> {
        let counter = || self.params.common.dq_accum.turn(block.record, warp);
        self.tiles_ahead(block).map(|ahead| Ticket { counter: counter(), ahead })
    }

    /// How many of the tiles that a block sees have earlier keys, if the kernel is ordered.
    pub(crate) fn tiles_ahead(&self, block: QueryBlock<'k>) -> Option<Val<'k, i32>> {
        let tile = |key| quotient(key, self.params.keys);
        self.params.ordered.then(|| tile(self.key) - tile(self.span.sequence.keys(block.query).start))
    }

    /// Which queries see the 16 keys from `first_row`.
    pub(crate) fn mask(&self, first_row: Val<'k, i32>) -> Mask<'k, 'k> {
        let first = self.key + first_row;
        Mask::new(self.span.sequence.transposed(), move |row| first + row).hiding_overhang()
    }

    /// Like [`store`](Self::store), for all channels, in a kernel whose job may be a piece of a tile.
    pub(crate) fn finish(&self, warp: Val<'k, i32>, dk: &mut Accumulator<'k>, dv: &mut Accumulator<'k>) {
        let (k, pieces) = (warp.kernel(), self.params.pieces.zip(self.piece));
        let has_whole = pieces.map(|(pieces, piece)| pieces.join(piece, (warp, self.params.keys), [dk, dv]));
        let has_whole = has_whole.unwrap_or_else(|| k.value(true));
        k.if_(has_whole.uniform(), || self.store(warp * WARP_ROWS as i32, k.value(0), dk, dv));
    }

    /// Scales and writes the gradients of the 16 keys from `first_row`: a warp's `slice` of their channels.
    pub(crate) fn store(
        &self,
        first_row: Val<'k, i32>,
        slice: Val<'k, i32>,
        dk: &mut Accumulator<'k>,
        dv: &mut Accumulator<'k>,
    ) {
        let BackwardParams { common, dropout, .. } = self.params;
        dk.scale_rows([common.scale; 2]);
        if let Some(dropout) = dropout {
            dv.scale_rows([dropout.gain; 2]);
        }
        self.in_formats(|[k_dtype, v_dtype]| {
            for (rows, dtype, gradient) in [(common.dk, k_dtype, &*dk), (common.dv, v_dtype, &*dv)] {
                rows.store(dtype, gradient, self.places(first_row), slice * gradient.columns() as i32);
            }
        });
    }

    /// Like [`store`](Self::store), for the channels of dK from `column` on.
    pub(super) fn store_dk(&self, first_row: Val<'k, i32>, column: Val<'k, i32>, dk: &mut Accumulator<'k>) {
        dk.scale_rows([self.params.common.scale; 2]);
        self.in_formats(|[dtype, _]| self.params.common.dk.store(dtype, dk, self.places(first_row), column));
    }

    /// Likewise, for dV.
    pub(super) fn store_dv(&self, first_row: Val<'k, i32>, column: Val<'k, i32>, dv: &mut Accumulator<'k>) {
        self.params.dropout.inspect(|dropout| dv.scale_rows([dropout.gain; 2]));
        self.in_formats(|[_, dtype]| self.params.common.dv.store(dtype, dv, self.places(first_row), column));
    }

    /// Runs `store` with the formats in which dK and dV are written.
    fn in_formats(&self, store: impl Fn([Float; 2])) {
        let BackwardParams { common, tiles, .. } = self.params;
        let (of_whole, of_part) = ([tiles.dtypes.k, tiles.dtypes.v], [Float::Single; 2]);
        if self.params.ordered || of_whole == of_part {
            return store(of_whole);
        }
        let is_whole = common.parts_per_group.eq(1).uniform();
        self.key.kernel().if_(is_whole, || store(of_whole)).otherwise(|| store(of_part));
    }

    /// Where this thread's keys lie in dK and dV, in a warp that has the tile's from `first_row`.
    pub(super) fn places(&self, first_row: Val<'k, i32>) -> PerRow<Place<'k>> {
        Accumulator::rows_of_thread(first_row.kernel()).map(|row| Place {
            exists: (first_row + row).lt(self.keys()),
            index: [self.span.kv_batch, self.span.first_slot + self.key + first_row + row, self.part],
        })
    }

    /// Which scores this thread holds in a block.
    pub(super) fn coords(&self, first_row: Val<'k, i32>, block: QueryBlock<'k>) -> ScoreCoords<'k> {
        ScoreCoords::of_head(self.span, block.head, Side::Queries, [self.key + first_row, block.query])
    }

    /// The whole tile's scores in the block of a head's queries from `query`.
    pub(super) fn region(&self, head: Val<'k, i32>, query: Val<'k, i32>) -> ScoreRegion<'k> {
        let queries = (self.span.sequence.q_len - query).min(self.params.tiles.queries as i32);
        ScoreRegion {
            span: self.span,
            heads: head..head + 1,
            queries: query..query + queries,
            keys: self.key..self.key + self.keys(),
        }
    }

    /// How many of the tile's keys exist.
    pub(super) fn keys(&self) -> Val<'k, i32> {
        (self.span.sequence.kv_len - self.key).min(self.params.keys as i32)
    }
}

impl<'a, 'k> Job<'k> for BackwardJob<'a, 'k> {
    type Params = &'a BackwardParams<'k>;

    fn word_count(params: Self::Params) -> usize {
        3 + usize::from(params.pieces.is_some()) + params.batch.word_count()
    }

    fn to_words(self) -> Vec<Val<'k, i32>> {
        [
            vec![self.part, self.key, self.direction],
            self.piece.into_iter().collect(),
            self.params.batch.words(&self.span),
        ]
        .concat()
    }

    fn from_words(params: Self::Params, words: &[Val<'k, i32>]) -> Self {
        let (own, span) = words.split_at(words.len() - params.batch.word_count());
        let (piece, span) = (own.get(3).copied(), params.batch.span(span));
        Self { params, part: own[0], key: own[1], direction: own[2], piece, span }
    }
}
