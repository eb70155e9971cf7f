//! Where a new token goes. Whatever the lengths and page numbers are, that is inside the cache or nowhere.

use heedful_core::{Append, DeviceView, Tensor};
use heedful_ptx::{Val, arguments};

use super::{Kind, LANES, div_rem};
use crate::kernels::integer::Integer;
use crate::kernels::strided::Table;

arguments! {
    pub(super) struct Cache => CacheInKernel {
        pub sequences: i64,
        /// Or the slot mapping.
        filled: Table,
        /// Absent unless the tokens are varlen.
        starts: Table,
        /// The largest power of 32 that is at most `sequences`.
        search_step: i64,
        pages: Table,
        /// The first two axes. With no table, each sequence is one page.
        pool: i32,
        page_size: i32,
        /// The slots of a sequence.
        room: i32,
    }
}

/// One token: the first two indices of where it lies and of where it goes, and its position.
pub(super) struct Route<'k> {
    pub from: [Val<'k, i64>; 2],
    pub to: [Val<'k, i64>; 2],
    pub sequence: Val<'k, i64>,
    pub position: Val<'k, i64>,
    pub reads: Val<'k, bool>,
    pub writes: Val<'k, bool>,
}

impl Cache {
    pub(super) fn new(append: &Append<DeviceView>, k_cache: &DeviceView) -> Self {
        let (sequences, shape @ [pool, page_size, ..]) = (append.sequences(), k_cache.layout().shape());
        Self {
            sequences: sequences as i64,
            filled: Table::new(Some(&append.kv_lengths)),
            starts: Table::new(append.cu_seqlens.as_ref()),
            search_step: LANES.pow(sequences.max(1).ilog(LANES)) as i64,
            pages: Table::new(append.page_table.as_ref()),
            pool: pool as i32,
            page_size: page_size.max(1) as i32,
            room: append.slots(shape) as i32,
        }
    }
}

impl<'k> CacheInKernel<'k> {
    /// For a whole warp. A key or value with no slot goes nowhere, and a query with no sequence becomes zeros.
    pub(super) fn route(&self, kind: Kind, token: Val<'k, i64>, length: Val<'k, i64>) -> Route<'k> {
        let k = token.kernel();
        let from @ [batch, row] = div_rem(token, length).into();
        let (sequence, offset) = (k.var(batch), k.var(row));
        k.if_(self.starts.is_given().uniform(), || {
            sequence.set(self.sequence_of(row));
            offset.set(row - self.start(sequence.get(), length));
        });
        let (sequence, is_claimed) = (sequence.get(), sequence.get().lt(self.sequences));
        let position = self.filled(sequence, is_claimed) + offset.get();
        if kind == Kind::Queries {
            return Route { from, to: from, sequence, position, reads: is_claimed, writes: k.value(true) };
        }

        let (has_slot, slot) = (is_claimed & position.lt(self.room.widen()), position.narrow());
        let entry = [sequence.narrow(), slot / self.page_size];
        let page = self.pages.get_if(entry, has_slot & self.pages.is_given(), entry[0]);
        let is_stored = has_slot & page.ge(0) & page.lt(self.pool);
        Route {
            from,
            to: [page.widen(), (slot % self.page_size).widen()],
            sequence,
            position,
            reads: is_stored,
            writes: is_stored,
        }
    }

    /// By the slot mapping, under which each token is a sequence.
    pub(super) fn mapped_route(&self, token: Val<'k, i64>) -> Route<'k> {
        let (k, zero) = (token.kernel(), token.kernel().value(0));
        let slot: Val<'k, i32> = self.filled.entry_if(token, k.value(true), 0);
        let (is_stored, (page, row)) = (slot.ge(0) & slot.lt(self.room), slot.div_rem(self.page_size));
        let (from, to) = ([zero, token], [page.widen(), row.widen()]);
        Route { from, to, sequence: token, position: zero, reads: is_stored, writes: is_stored }
    }

    /// The last sequence that starts at or before a varlen row. The lanes try 32 at a time, so that a large batch costs
    /// two loads in a row. Whatever the starts are, the one that is found is not past the row.
    fn sequence_of(&self, row: Val<'k, i64>) -> Val<'k, i64> {
        let k = row.kernel();
        let (found, step) = (k.var(0), k.var(self.search_step));
        k.while_(
            || step.get().gt(0).uniform(),
            || {
                let tried = found.get() + k.lane().widen() * step.get();
                let start = self.starts.entry_if(tried, tried.le(self.sequences), i32::MAX);
                let lanes = start.widen().le(row).in_which_lanes() | 1;
                found.set(found.get() + (k.value(31) - lanes.leading_zeros()).widen() * step.get());
                step.set(step.get() / LANES as i64);
            },
        );
        found.get()
    }

    fn start(&self, sequence: Val<'k, i64>, length: Val<'k, i64>) -> Val<'k, i64> {
        self.starts.entry_if(sequence, sequence.gt(0), 0i32).max(0).widen().min(length)
    }

    fn filled(&self, sequence: Val<'k, i64>, wanted: Val<'k, bool>) -> Val<'k, i64> {
        self.filled.entry_if(sequence, wanted, 0i32).max(0).min(self.room).widen()
    }

    pub(super) fn new_length(&self, sequence: Val<'k, i64>, length: Val<'k, i64>) -> Val<'k, i32> {
        let packed = (self.start(sequence + 1, length) - self.start(sequence, length)).max(0);
        let filled = self.filled(sequence, sequence.kernel().value(true));
        (filled + self.starts.is_given().select(packed, length)).min(self.room.widen()).narrow()
    }
}
