//! Where each sequence lies. Lengths that are in tensors are read by the kernel, so that a graph can replay it.
//!
//! The host cannot see those, so it cannot count the tiles of varlen sequences either. They are numbered as if each
//! sequence wasted one: sequence `s`, which starts at `start`, has the numbers from `start / size + s`. That leaves at
//! most one number unused for each, and a binary search finds a number's sequence.

mod band;
mod pages;
pub(crate) mod tidy;

pub(crate) use band::{Sequence, WindowSize};
use heedful_core::{Attention, DeviceView, Extra, Problem, Result};
use heedful_ptx::instruction::{Global, WARP_THREADS};
use heedful_ptx::{Kernel, Val, arguments};
pub(crate) use pages::{KeyRun, PageTable, PageTableInKernel, PagedSlot};

use super::Features;
use super::strided::Table;
use crate::plan::PlanBuilder;

/// The tensors that are cut into tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Side {
    Queries,
    Keys,
}

impl Side {
    /// Turns `[query, key]` into `[row, column]` or back, in a block whose columns these are.
    pub(crate) fn swap_if_queries<T>(self, [first, second]: [T; 2]) -> [T; 2] {
        match self {
            Self::Queries => [second, first],
            Self::Keys => [first, second],
        }
    }

    /// The batch entries, and how many tiles of `size` each is numbered with.
    pub(crate) fn cut(self, problem: &Problem, size: u32) -> (usize, usize) {
        let (starts, length) = match self {
            Self::Queries => (Extra::CuSeqlensQ, problem.q_len()),
            Self::Keys => (Extra::CuSeqlensK, problem.kv_len()),
        };
        if problem.has(starts) {
            (1, length / size as usize + problem.sequences() + 1)
        } else {
            (problem.sequences(), length.div_ceil(size as usize))
        }
    }
}

arguments! {
    /// The arguments of a kernel with [`Features::ragged`].
    pub(crate) struct Ragged => RaggedInKernel {
        count: i32,
        /// For each [`Side`], [tidy] cumulative lengths; null unless it is varlen.
        starts: [Global; 2],
        kv_lengths: Table,
        left_padding: Table,
        window_size: WindowSize<i32>,
    }
}

impl Ragged {
    pub(crate) fn plan(builder: &mut PlanBuilder<'_>, attention: &Attention<DeviceView>) -> Result<Option<Self>> {
        Features::of(attention.problem()).ragged.then(|| Self::of(builder, attention)).transpose()
    }

    /// Those of any call, for a kernel that is always ragged.
    pub(crate) fn of(builder: &mut PlanBuilder<'_>, attention: &Attention<DeviceView>) -> Result<Self> {
        let (problem, extra) = (attention.problem(), |extra| attention.extras().get(extra));
        let sides = [(extra(Extra::CuSeqlensQ), problem.q_len()), (extra(Extra::CuSeqlensK), problem.kv_len())];
        Ok(Self {
            count: problem.sequences() as i32,
            starts: tidy::plan(builder, sides)?,
            kv_lengths: Table::new(extra(Extra::KvLengths)),
            left_padding: Table::new(extra(Extra::LeftPadding)),
            window_size: WindowSize::of(problem),
        })
    }
}

/// A call's sequences, as a kernel sees them.
#[derive(Clone, Copy)]
pub(crate) struct Batch<'k> {
    /// As long as the tensors.
    whole: Sequence<Val<'k, i32>>,
    ragged: Option<RaggedInKernel<'k>>,
}

/// One sequence, and where it lies. Varlen rows that belong to none make a last one, which meets nothing.
#[derive(Clone, Copy)]
pub(crate) struct Span<'k> {
    pub index: Val<'k, i32>,
    /// Its entry in q, and in k unless that is paged.
    pub batch: Val<'k, i32>,
    pub kv_batch: Val<'k, i32>,
    pub first_row: Val<'k, i32>,
    pub first_slot: Val<'k, i32>,
    pub sequence: Sequence<Val<'k, i32>>,
}

impl<'k> Batch<'k> {
    /// How many sequences [follow](Self::nth_or_unclaimed) the caller's in a ragged kernel.
    pub(crate) const UNCLAIMED: i32 = 2;

    /// Takes a [`Sequence`] from the host and, if the kernel is `ragged`, a [`Ragged`].
    pub(crate) fn declare(k: &'k Kernel, ragged: bool) -> Self {
        Self { whole: k.argument::<Sequence<i32>>("whole"), ragged: ragged.then(|| k.argument::<Ragged>("ragged")) }
    }

    pub(crate) fn is_ragged(&self) -> bool {
        self.ragged.is_some()
    }

    /// `None` where the kernel is not ragged.
    pub(crate) fn is_varlen(&self, side: Side) -> Option<Val<'k, bool>> {
        Some(self.ragged?.starts[side as usize].is_given())
    }

    /// Whether `span` is one of the caller's sequences.
    pub(crate) fn is_claimed(&self, span: &Span<'k>) -> Val<'k, bool> {
        self.ragged.map_or_else(|| span.index.kernel().value(true), |ragged| span.index.lt(ragged.count))
    }

    /// The sequence of a batch entry's tile, as [`Side::cut`] numbers them, and which of its own tiles that is. The
    /// tile may lie past its end.
    pub(crate) fn find(
        &self,
        side: Side,
        entry: Val<'k, i32>,
        tile: Val<'k, i32>,
        size: Val<'k, i32>,
    ) -> (Span<'k>, Val<'k, i32>) {
        self.search(side, [entry, tile, size], |lower, candidates, is_reached| {
            let half = candidates >> 1;
            (is_reached(lower + half).select(lower + half, lower), candidates - half)
        })
    }

    /// Like [`find`](Self::find), in a whole warp whose lanes agree. It tries 32 sequences at once.
    pub(crate) fn find_together(
        &self,
        side: Side,
        entry: Val<'k, i32>,
        tile: Val<'k, i32>,
        size: Val<'k, i32>,
    ) -> (Span<'k>, Val<'k, i32>) {
        self.search(side, [entry, tile, size], |lower, candidates, is_reached| {
            let step = ((candidates - 1) >> WARP_THREADS.ilog2() as i32) + 1;
            let own = step * lower.kernel().lane();
            let has_passed = own.gt(0) & own.lt(candidates) & is_reached(lower + own.min(candidates - 1));
            let passed = step * has_passed.in_which_lanes().count_ones();
            (lower + passed, step.min(candidates - passed))
        })
    }

    /// `narrow` takes the first of some sequences, their number, and a test of whether one starts by the tile. It gives fewer.
    fn search(
        &self,
        side: Side,
        [entry, tile, size]: [Val<'k, i32>; 3],
        narrow: impl FnOnce(
            Val<'k, i32>,
            Val<'k, i32>,
            &dyn Fn(Val<'k, i32>) -> Val<'k, bool>,
        ) -> (Val<'k, i32>, Val<'k, i32>),
    ) -> (Span<'k>, Val<'k, i32>) {
        let k = entry.kernel();
        let Some(ragged) = self.ragged else { return (self.span(&[entry]), tile) };
        let (starts, index, own_tile) = (ragged.starts[side as usize], k.var(entry), k.var(tile));
        k.if_(starts.is_given().uniform(), || {
            let first_tile = |index: Val<'k, i32>| starts.offset(index.widen() * 4).load::<i32>() / size + index;
            let candidates = k.var(ragged.count + 1);
            k.while_(
                || candidates.get().gt(1).uniform(),
                || {
                    let (lower, count) = narrow(index.get(), candidates.get(), &|index| first_tile(index).le(tile));
                    index.set(lower);
                    candidates.set(count);
                },
            );
            own_tile.set(tile - first_tile(index.get()));
        });
        (self.read(ragged, index.get(), side), own_tile.get())
    }

    /// One of the caller's sequences.
    pub(crate) fn nth(&self, index: Val<'k, i32>) -> Span<'k> {
        self.ragged.map_or_else(|| self.span(&[index]), |ragged| self.read(ragged, index, Side::Queries))
    }

    /// Like [`nth`](Self::nth). After those come the varlen rows that belong to none, and then such slots.
    pub(crate) fn nth_or_unclaimed(&self, index: Val<'k, i32>) -> Span<'k> {
        let Some(ragged) = self.ragged else { return self.nth(index) };
        let [rows, slots] = [Side::Queries, Side::Keys].map(|side| self.read(ragged, index.min(ragged.count), side));
        let length = |side: Side, length| {
            let is_rest = index.eq(ragged.count + side as i32) & ragged.starts[side as usize].is_given();
            (index.lt(ragged.count) | is_rest).select(length, 0)
        };
        let (q_len, kv_len) = (length(Side::Queries, rows.sequence.q_len), length(Side::Keys, slots.sequence.kv_len));
        self.span(&[rows.index, rows.first_row, q_len, slots.first_slot, kv_len])
    }

    /// The number of a sequence's first tile of queries, within its batch entry.
    pub(crate) fn first_tile(&self, span: &Span<'k>, size: u32) -> Val<'k, i32> {
        let zero = span.index.kernel().value(0);
        let is_varlen = self.is_varlen(Side::Queries);
        is_varlen.map_or(zero, |is_varlen| is_varlen.select(span.first_row / size as i32 + span.index, zero))
    }

    /// The length of [`words`](Self::words).
    pub(crate) fn word_count(&self) -> usize {
        if self.ragged.is_some() { 5 } else { 1 }
    }

    /// A sequence, as a message to other warps.
    pub(crate) fn words(&self, span: &Span<'k>) -> Vec<Val<'k, i32>> {
        let Span { index, first_row, first_slot, sequence, .. } = *span;
        [index, first_row, sequence.q_len, first_slot, sequence.kv_len][..self.word_count()].into()
    }

    /// The inverse of [`words`](Self::words).
    pub(crate) fn span(&self, words: &[Val<'k, i32>]) -> Span<'k> {
        let (index, zero) = (words[0], words[0].kernel().value(0));
        let (Some(ragged), &[_, first_row, q_len, first_slot, kv_len]) = (self.ragged, words) else {
            return Span {
                index,
                batch: index,
                kv_batch: index,
                first_row: zero,
                first_slot: zero,
                sequence: self.whole,
            };
        };
        let [batch, kv_batch] = ragged.starts.map(|starts| starts.is_given().select(zero, index));
        Span { index, batch, kv_batch, first_row, first_slot, sequence: ragged.window_size.sequence(q_len, kv_len) }
    }

    /// Lengths are clamped to what exists.
    fn read(&self, ragged: RaggedInKernel<'k>, index: Val<'k, i32>, side: Side) -> Span<'k> {
        let is_claimed = index.lt(ragged.count);
        let room = |of: Side, whole: Val<'k, i32>| {
            let starts = ragged.starts[of as usize];
            let start = starts.offset(index.widen() * 4);
            let end = start.offset(4).load_if(starts.is_given() & is_claimed, whole);
            let start = start.load_if(starts.is_given(), 0);
            (start, if of == side { end - start } else { is_claimed.select(end - start, 0) })
        };
        let ((first_row, q_len), (start, slots)) =
            (room(Side::Queries, self.whole.q_len), room(Side::Keys, self.whole.kv_len));
        let used = ragged.kv_lengths.entry_if(index.widen(), is_claimed, slots).min(slots).max(0);
        let padding = ragged.left_padding.entry_if(index.widen(), is_claimed, 0).min(used).max(0);
        self.span(&[index, first_row, q_len, start + padding, used - padding])
    }
}
