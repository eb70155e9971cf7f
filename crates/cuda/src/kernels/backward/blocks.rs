//! The blocks of queries that see a tile of keys: those in the band, less any that masks hide.

use heedful_ptx::instruction::Float;
use heedful_ptx::{Target, Val, Var};

use super::BackwardJob;
use crate::kernels::visibility::{Visibility, WINDOW, Window, Windows};

/// A block of queries of one head.
#[derive(Clone, Copy)]
pub(crate) struct QueryBlock<'k> {
    pub head: Val<'k, i32>,
    /// The first.
    pub query: Val<'k, i32>,
    /// Its place in the dQ accumulator.
    pub record: Val<'k, i32>,
    /// Whether it is known to have no hidden score and no coarse row.
    pub is_plain: bool,
    /// Whether masks may hide some of it, unless that goes by [`is_plain`](Self::is_plain).
    pub is_partial: Option<Val<'k, bool>>,
}

/// Where a job's next block of queries is. Each, or each window of them, is taken for all its heads before the next,
/// unless the call goes head by head.
struct Cursor<'k> {
    member: Var<'k, i32>,
    index: Var<'k, i32>,
    /// The first index, and the one that follows the last.
    first: Val<'k, i32>,
    end: Val<'k, i32>,
    first_head: Val<'k, i32>,
    /// The number of the sequence's first block, within its batch entry.
    block_zero: Val<'k, i32>,
}

impl<'k> Cursor<'k> {
    fn has_more(&self) -> Val<'k, bool> {
        self.index.get().ne(self.end)
    }
}

impl<'a, 'k> BackwardJob<'a, 'k> {
    /// Runs `body` on each block. A kernel that skips some gives their `windows`.
    pub(crate) fn for_each_block(&self, windows: Option<&Windows<'_, 'k>>, body: impl FnOnce(QueryBlock<'k>)) {
        let k = self.key.kernel();
        if let Some(windows) = windows {
            return self.for_each_window(windows, false, |window, block_zero| {
                let (block, is_partial) = self.take_shown(window, block_zero);
                body(QueryBlock { is_partial: Some(is_partial), ..block });
            });
        }
        let cursor = self.cursor();
        k.while_(|| cursor.has_more().uniform(), || self.take_block(&cursor, false, body));
    }

    /// Like [`for_each_block`](Self::for_each_block), where [plain](QueryBlock::is_plain) blocks have a loop of their
    /// own. On an H100, each branch that a block takes round the mask or `row_max` costs 1.5%.
    pub(crate) fn for_each_specialised_block(
        &self,
        windows: Option<&Windows<'_, 'k>>,
        body: impl FnMut(QueryBlock<'k>),
    ) {
        self.for_each_block_plain_if(windows, |is_plain| is_plain, body);
    }

    /// Likewise, where `narrow` has the last word on whether the next block is taken as plain.
    pub(crate) fn for_each_block_plain_if(
        &self,
        windows: Option<&Windows<'_, 'k>>,
        narrow: impl Fn(Val<'k, bool>) -> Val<'k, bool>,
        mut body: impl FnMut(QueryBlock<'k>),
    ) {
        // Products in f32 take so long that it would only double the time to compile.
        if self.params.tiles.dtypes.q == Float::Single {
            return self.for_each_block(windows, body);
        }
        let k = self.key.kernel();
        if let Some(windows) = windows {
            // The assembler cannot tell that every turn of the loop starts a product.
            let converges = k.target() == Target::Sm90a;
            return self.for_each_window(windows, converges, |window, block_zero| {
                let mut take = |is_plain| body(QueryBlock { is_plain, ..self.take_shown(window, block_zero).0 });
                k.while_(|| narrow(window.next_is_plain()).uniform(), || take(true));
                k.if_(window.shows_some().uniform(), || take(false));
            });
        }
        let (cursor, is_plain) = (self.cursor(), self.plain_blocks());
        k.while_(
            || cursor.has_more().uniform(),
            || {
                k.while_(
                    || narrow(is_plain(&cursor.index) & cursor.has_more()).uniform(),
                    || self.take_block(&cursor, true, &mut body),
                );
                k.if_(cursor.has_more().uniform(), || self.take_block(&cursor, false, &mut body));
            },
        );
    }

    /// Its windows, which this warp looks up for itself, if the kernel skips blocks. Blocks that are not plain count as
    /// partial. An ordered kernel counts on every block in the band being taken.
    pub(crate) fn scan(self) -> Option<Box<Windows<'a, 'k>>> {
        let (k, params) = (self.key.kernel(), self.params);
        let visibility = Some(&params.visibility).filter(|visibility| visibility.skips())?;
        let (cursor, is_plain) = (self.cursor(), self.plain_blocks());
        Some(Box::new(move |window| {
            k.while_(
                || (!window.shows_some() & cursor.has_more()).uniform(),
                || {
                    let (head, first) = (cursor.first_head + cursor.member.get(), cursor.index.get());
                    let (count, rank) = (((cursor.end - first) * self.direction).min(WINDOW), Window::rank_of_lane(k));
                    let own = k.var(first + rank.min(count - 1) * self.direction);
                    let state = visibility.look(&self.region(head, own.get() * params.tiles.queries as i32));
                    window.gather(rank.lt(count), Visibility::amend(state, params.ordered, !is_plain(&own)));
                    window.first.set(first);
                    window.head.set(head);
                    self.advance(&cursor, first, count * self.direction);
                },
            );
        }))
    }

    /// Runs `body`, which takes some of a window's blocks, until none is left. Each turn first
    /// [`converges`](heedful_ptx::Kernel::converge), if so told.
    fn for_each_window(
        &self,
        windows: &Windows<'_, 'k>,
        converges: bool,
        body: impl FnOnce(&Window<'k>, Val<'k, i32>),
    ) {
        let (k, window) = (self.key.kernel(), &Window::new(self.key.kernel()));
        let block_zero = self.params.batch.first_tile(&self.span, self.params.tiles.queries);
        let has_more = || {
            windows(window);
            window.shows_some().uniform()
        };
        let shows_some = || {
            if converges {
                k.converge();
            }
            window.shows_some().uniform()
        };
        k.while_(has_more, || k.while_(shows_some, || body(window, block_zero)));
    }

    /// A window's next block, and whether it is partial.
    fn take_shown(&self, window: &Window<'k>, block_zero: Val<'k, i32>) -> (QueryBlock<'k>, Val<'k, bool>) {
        let (rank, is_partial) = window.take();
        (self.block(window.head.get(), window.first.get() + rank * self.direction, block_zero), is_partial)
    }

    /// Tells whether the block with an index lies inside the band, in a call with no coarse row.
    fn plain_blocks(&self) -> impl Fn(&Var<'k, i32>) -> Val<'k, bool> + use<'k> {
        let (size, by_key) = (self.params.tiles.queries as i32, self.span.sequence.transposed());
        let (start, end) = (by_key.keys(self.key + self.keys() - 1).start, by_key.keys(self.key).end);
        let first = quotient(start, size as u32);
        let first = first + (start - first * size).min(1);
        let has_plain = self.keys().eq(self.params.keys as i32) & !self.params.has_coarse_rows;
        let count = has_plain.select::<i32>(quotient(end, size as u32) - first, 0).max(0).cast::<u32>();
        move |index| (index.get() - first).cast::<u32>().lt(count)
    }

    fn cursor(&self) -> Cursor<'k> {
        let (k, size, by_key) = (self.key.kernel(), self.params.tiles.queries as i32, self.span.sequence.transposed());
        let (start, end) = (by_key.keys(self.key).start, by_key.keys(self.key + self.keys() - 1).end);
        let first_block = quotient(start, size as u32);
        let blocks = start.lt(end).select(quotient(end - 1, size as u32) + 1 - first_block, 0);
        let pieces = self.params.pieces.zip(self.piece);
        let [first_block, blocks] =
            pieces.map_or([first_block, blocks], |(it, piece)| it.narrow(piece, [first_block, blocks]));
        let first_head = self.part * self.params.common.heads_per_part;
        let block_zero = self.params.batch.first_tile(&self.span, size as u32);
        let first = self.direction.gt(0).select::<i32>(first_block, first_block + blocks - 1);
        Cursor {
            member: k.var(0),
            index: k.var(first),
            first,
            end: first + blocks * self.direction,
            first_head,
            block_zero,
        }
    }

    /// Runs `body` on the cursor's block, and moves the cursor on.
    fn take_block(&self, cursor: &Cursor<'k>, is_plain: bool, body: impl FnOnce(QueryBlock<'k>)) {
        let (head, index) = (cursor.first_head + cursor.member.get(), cursor.index.get());
        body(QueryBlock { is_plain, ..self.block(head, index, cursor.block_zero) });
        self.advance(cursor, index, self.direction);
    }

    /// Moves to the next head or a `step` on from `index`, or at the end of one of them to the start of that.
    fn advance(&self, cursor: &Cursor<'k>, index: Val<'k, i32>, step: Val<'k, i32>) {
        let (common, member) = (&self.params.common, cursor.member.get());
        let (by_head, is_last_head) = (common.head_by_head.ne(0), (member + 1).eq(common.heads_per_part));
        let changes_head = !is_last_head & (!by_head | (index + step).eq(cursor.end));
        cursor.member.set(changes_head.select::<i32>(member + 1, by_head.select::<i32>(member, 0)));
        cursor.index.set(changes_head.select::<i32>(by_head.select::<i32>(cursor.first, index), index + step));
    }

    fn block(&self, head: Val<'k, i32>, index: Val<'k, i32>, block_zero: Val<'k, i32>) -> QueryBlock<'k> {
        let record = self.params.common.dq_accum.record(self.span.batch, head, block_zero + index);
        QueryBlock { head, query: index * self.params.tiles.queries as i32, record, is_plain: false, is_partial: None }
    }
}

/// Of a dividend that is not negative. The assembler spends a dozen instructions on any division.
pub(super) fn quotient(dividend: Val<'_, i32>, divisor: u32) -> Val<'_, i32> {
    if divisor.is_power_of_two() { dividend >> divisor.ilog2() as i32 } else { dividend / divisor as i32 }
}
