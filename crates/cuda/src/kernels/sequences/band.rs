//! Which keys each query of one sequence sees.

use std::ops::Range;

use heedful_core::{Anchor, MAX_LENGTH, Problem};
use heedful_ptx::arguments;

use crate::kernels::integer::Integer;

arguments! {
    /// The causal mask and the window, apart from any lengths.
    pub(crate) struct WindowSize<I> {
        /// 1 if the last query stands at the last key, and 0 if the first stands at the first.
        ends_together: I,
        left: I,
        right: I,
    }
}

arguments! {
    /// One sequence's lengths, and its [`Band`](heedful_core::Band).
    pub(crate) struct Sequence<I> {
        pub q_len: I,
        pub kv_len: I,
        /// The key at which the first query stands.
        pub position: I,
        band_start: I,
        band_end: I,
    }
}

impl WindowSize<i32> {
    pub(crate) fn of(problem: &Problem) -> Self {
        let options = problem.options();
        let side = |keys: Option<usize>| keys.unwrap_or(MAX_LENGTH).min(MAX_LENGTH) as i32;
        let right = if options.causal { 0 } else { side(options.window.1) };
        Self { ends_together: (options.anchor == Anchor::BottomRight).into(), left: side(options.window.0), right }
    }
}

impl<I: Integer> WindowSize<I> {
    /// No step overflows, and the band is no wider than it need be.
    pub(crate) fn sequence(&self, q_len: I, kv_len: I) -> Sequence<I> {
        let (position, one) = ((kv_len - q_len) * self.ends_together, q_len.constant(1));
        let band_start = position - self.left.at_most(position + q_len - one);
        let band_end = position + (self.right.at_most(kv_len - position - one) + one);
        Sequence { q_len, kv_len, position, band_start, band_end }
    }
}

impl Sequence<i32> {
    /// One in which every query sees every key.
    pub(crate) fn unbounded(q_len: usize, kv_len: usize) -> Self {
        WindowSize { ends_together: 0, left: i32::MAX, right: i32::MAX }.sequence(q_len as i32, kv_len as i32)
    }

    /// One that is as long as the tensors.
    pub(crate) fn of(problem: &Problem) -> Self {
        WindowSize::of(problem).sequence(problem.q_len() as i32, problem.kv_len() as i32)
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

    /// The keys that any query sees.
    pub(crate) fn seen(&self) -> Range<I> {
        self.keys(self.q_len.constant(0)).start..self.keys(self.q_len).end
    }

    /// The most tiles of keys that a block of queries meets, where both have this `size`, a power of two.
    pub(crate) fn reach(&self, size: u32) -> I {
        let [shift, partial] = [size.ilog2() as i32, 2].map(|value| self.q_len.constant(value));
        (self.band_end >> shift) - (self.band_start >> shift) + partial
    }

    /// The same queries, each of which sees all of so many keys.
    pub(crate) fn seeing_all(&self, kv_len: I) -> Self {
        Self { kv_len, band_start: kv_len.constant(0) - self.q_len, band_end: kv_len, ..*self }
    }

    /// The same band with queries and keys exchanged, whose [`keys`](Self::keys) are the queries that see a key.
    pub(crate) fn transposed(&self) -> Self {
        let [zero, one] = [0, 1].map(|value| self.q_len.constant(value));
        Self {
            q_len: self.kv_len,
            kv_len: self.q_len,
            position: zero - self.position,
            band_start: one - self.band_end,
            band_end: one - self.band_start,
        }
    }
}
