//! One KV head of one sequence: which keys its rows see, and where both lie.
//!
//! The query heads that share it (GQA) are packed: its *rows* are their (query, head) pairs, queries outermost.
//! Queries and keys are counted from the sequence's first.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use heedful_core::expr::Region;
use heedful_core::{Attention, Band, Extra, Problem, Sequence, Tensor, View};

use crate::interpreter::Site;
use crate::rows::{Cache, RowIndex, with_cache};
use crate::simd::Simd;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Head {
    pub sequence: Sequence,
    pub kv_head: usize,
    /// The queries of the sequence that come before its own.
    pub first_query: usize,
    group_size: usize,
    /// The KV heads, from `kv_head` on, whose query heads make its rows.
    pub joined: usize,
    /// The slot of each key, if they are listed.
    list: Option<Arc<[u32]>>,
}

impl Head {
    pub(crate) fn new(problem: &Problem, sequence: Sequence, kv_head: usize) -> Self {
        Self { sequence, kv_head, first_query: 0, group_size: problem.group_size(), joined: 1, list: None }
    }

    /// One query, as a sequence of its own whose keys are in these slots.
    pub(crate) fn listing(&self, query: usize, slots: Vec<u32>) -> Self {
        let (row, band) = (self.sequence.rows.start + query, Band::of_list(slots.len()));
        let sequence = Sequence { rows: row..row + 1, slots: 0..slots.len(), band, ..self.sequence };
        Self { sequence, first_query: query, list: Some(slots.into()), ..*self }
    }

    /// The slots that it was given to list.
    #[inline]
    pub(crate) fn list(&self) -> &[u32] {
        self.list.as_deref().unwrap_or_default()
    }

    /// The head that comes `steps` after this one.
    #[inline]
    pub(crate) fn after(&self, steps: usize) -> Self {
        Self { kv_head: self.kv_head + steps, ..self.clone() }
    }

    /// This head and the next, `count` in all, with the rows that one group of all their query heads would have.
    #[inline]
    pub(crate) fn joined(self, count: usize) -> Self {
        Self { joined: count, ..self }
    }

    #[inline]
    fn rows_per_query(&self) -> usize {
        self.group_size * self.joined
    }

    #[inline]
    pub(crate) fn band(&self) -> Band {
        self.sequence.band
    }

    /// The queries of some rows, of which there is at least one.
    #[inline]
    pub(crate) fn queries_of(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start / self.rows_per_query()..(rows.end - 1) / self.rows_per_query() + 1
    }

    #[inline]
    pub(crate) fn rows_of(&self, queries: &Range<usize>) -> Range<usize> {
        queries.start * self.rows_per_query()..queries.end * self.rows_per_query()
    }

    /// The keys that any of these rows sees.
    #[inline]
    pub(crate) fn keys_of(&self, rows: &Range<usize>) -> Range<usize> {
        let queries = self.queries_of(rows);
        self.band().keys(queries.start).start..self.band().keys(queries.end - 1).end
    }

    /// Whether each of these rows sees each of these keys.
    #[inline]
    pub(crate) fn sees_all(&self, rows: &Range<usize>, keys: &Range<usize>) -> bool {
        let queries = self.queries_of(rows);
        self.band().keys(queries.end - 1).start <= keys.start && keys.end <= self.band().keys(queries.start).end
    }

    /// The keys that the row at `at` sees.
    #[inline]
    pub(crate) fn keys_at(&self, at: RowIndex) -> Range<usize> {
        self.band().keys(self.query_at(at))
    }

    #[inline]
    pub(crate) fn query_at(&self, [_, position, _]: RowIndex) -> usize {
        position - self.sequence.rows.start
    }

    /// Where some rows are in the queries and the output.
    #[inline]
    pub(crate) fn locate(&self, rows: Range<usize>) -> impl Iterator<Item = RowIndex> + use<> {
        let (batch, group_size, first_head) =
            (self.sequence.batch, self.rows_per_query(), self.kv_head * self.group_size);
        let (mut position, mut member) = (self.sequence.rows.start + rows.start / group_size, rows.start % group_size);
        rows.map(move |_| {
            let at = [batch, position, first_head + member];
            (position, member) = if member + 1 == group_size { (position + 1, 0) } else { (position, member + 1) };
            at
        })
    }

    /// The least that holds some rows and keys, of this head and the next, `count` in all.
    #[inline]
    pub(crate) fn region(&self, count: usize, [rows, keys]: [&Range<usize>; 2]) -> Region {
        let (heads, queries) = (self.query_heads(count), self.queries_of(rows));
        Region { sequence: self.sequence.index, heads, queries, keys: keys.clone() }
    }

    #[inline]
    pub(crate) fn site(&self, [rows, keys]: [&Range<usize>; 2]) -> Site {
        Site {
            sequence: self.sequence.index,
            batch: self.sequence.batch,
            heads: self.query_heads(1),
            rows: rows.clone(),
            keys: keys.clone(),
            first_row: self.sequence.rows.start,
            first_position: self.band().position(),
            first_slot: self.sequence.slots.start,
        }
    }

    #[inline]
    fn query_heads(&self, count: usize) -> Range<usize> {
        self.kv_head * self.group_size..(self.kv_head + count * self.joined) * self.group_size
    }

    /// The slots of some keys: their columns in the bias and the mask.
    #[inline]
    pub(crate) fn slots_of(&self, keys: &Range<usize>) -> Range<usize> {
        self.sequence.slots.start + keys.start..self.sequence.slots.start + keys.end
    }

    /// Where some keys are in k and v. A query must see each, since only then is its page known to exist.
    #[inline]
    pub(crate) fn places<'a>(&'a self, attention: &'a Attention<View<'a>>, keys: Range<usize>) -> Places<'a> {
        let (table, slots) = (attention.extras().get(Extra::PageTable), self.slots_of(&keys));
        let (listed, slots) = self.list.as_ref().map_or((&[][..], slots), |list| (&list[keys], 0..0));
        Places {
            listed,
            pages: table.map(|table| (table, self.sequence.index, attention.k().layout().shape()[1])),
            run: if table.is_some() { 0..0 } else { slots.clone() },
            rest: if table.is_some() { slots } else { 0..0 },
            batch: self.sequence.kv_batch,
            kv_head: self.kv_head,
        }
    }
}

/// Walks over keys, turning pages as it goes.
#[derive(Clone)]
pub(crate) struct Places<'a> {
    /// The table, the sequence's row in it, and the page size.
    pages: Option<(&'a View<'a>, usize, usize)>,
    /// The positions that are left in the batch entry or page `batch`.
    run: Range<usize>,
    /// The slots after those.
    rest: Range<usize>,
    /// The slots after those, if they are listed.
    listed: &'a [u32],
    batch: usize,
    kv_head: usize,
}

impl Places<'_> {
    /// The next key, and how many lie side by side from it on.
    #[inline(always)]
    pub(crate) fn peek_run(&mut self) -> Option<(RowIndex, usize)> {
        if self.run.is_empty() {
            if self.rest.is_empty() {
                self.rest = adjacent(*self.listed.first()?, self.listed);
                self.listed = &self.listed[self.rest.len()..];
            }
            let Some((table, sequence, page_size)) = self.pages else {
                self.run = mem::take(&mut self.rest);
                return Some(([self.batch, self.run.start, self.kv_head], self.run.len()));
            };
            let (column, first) = (self.rest.start / page_size, self.rest.start % page_size);
            (self.batch, self.run) = (page(table, sequence, column), first..page_size.min(first + self.rest.len()));
            self.rest.start += self.run.len();
        }
        Some(([self.batch, self.run.start, self.kv_head], self.run.len()))
    }

    /// Steps over some keys of that run.
    #[inline(always)]
    pub(crate) fn advance(&mut self, keys: usize) {
        self.run.start += keys;
    }

    /// Converts their rows of `cache` into `to`, which has these distances between keys and between a key's vectors.
    #[inline(always)]
    pub(crate) fn widen<S: Simd>(
        mut self,
        simd: S,
        cache: Cache<'_>,
        to: &mut [S::Vector],
        [per_key, step]: [usize; 2],
    ) {
        let mut done = 0;
        while let Some((first @ [batch, position, head], keys)) = self.peek_run() {
            let to = &mut to[done * per_key..];
            with_cache!(
                cache,
                source => source.patch(first, keys, 1).widen_all(simd, to, [per_key, step]),
                for key in 0..keys {
                    source.widen(simd, [batch, position + key, head], &mut to[key * per_key..], step);
                }
            );
            self.advance(keys);
            done += keys;
        }
    }
}

impl Iterator for Places<'_> {
    type Item = RowIndex;

    #[inline(always)]
    fn next(&mut self) -> Option<RowIndex> {
        let (at, _) = self.peek_run()?;
        self.advance(1);
        Some(at)
    }
}

/// Out of line, to keep the loops over keys short.
#[inline(never)]
fn page(table: &View<'_>, sequence: usize, column: usize) -> usize {
    table.integer(sequence, column) as usize
}

/// The `first` of some slots, and those that follow it without a gap. Likewise out of line.
#[inline(never)]
fn adjacent(first: u32, slots: &[u32]) -> Range<usize> {
    let run = (first as usize..).zip(slots).take_while(|&(expected, &slot)| expected == slot as usize).count();
    first as usize..first as usize + run
}

/// A row's place in the log-sum-exp.
#[inline(always)]
pub(crate) fn lse_index(problem: &Problem, [batch, position, head]: RowIndex) -> usize {
    (batch * problem.heads() + head) * problem.q_len() + position
}
