//! Where a sequence's keys lie, in a cache that may be paged.

use heedful_core::{Attention, DeviceView, Extra, Tensor};
use heedful_ptx::{Val, arguments};

use super::Span;
use crate::kernels::strided::Table;

arguments! {
    pub(crate) struct PageTable => PageTableInKernel {
        table: Table,
        page_size: i32,
        pool: i32,
    }
}

impl PageTable {
    pub(crate) fn of(attention: &Attention<DeviceView>) -> Self {
        let [pool, page_size, ..] = attention.k().layout().shape();
        let table = Table::new(attention.extras().get(Extra::PageTable));
        Self { table, page_size: page_size.max(1) as i32, pool: pool as i32 }
    }
}

/// Keys that follow one another in memory.
#[derive(Clone, Copy)]
pub(crate) struct Run<'k> {
    pub batch: Val<'k, i32>,
    pub row: Val<'k, i32>,
    /// Not positive past the sequence's end, nor in a page that is not in the pool.
    pub keys: Val<'k, i32>,
}

impl<'k> Run<'k> {
    /// That which starts at `key`, where there are no pages.
    pub(crate) fn unpaged(span: &Span<'k>, key: Val<'k, i32>) -> Self {
        Self { batch: span.kv_batch, row: span.first_slot + key, keys: span.sequence.kv_len - key }
    }
}

impl<'k> PageTableInKernel<'k> {
    /// The run that starts at `key`.
    pub(crate) fn locate(&self, span: &Span<'k>, key: Val<'k, i32>) -> Run<'k> {
        let (k, unpaged) = (key.kernel(), Run::unpaged(span, key));
        let [batch, row, keys] = [unpaged.batch, unpaged.row, unpaged.keys].map(|initial| k.var(initial));
        k.if_(self.table.is_given(), || {
            let column = row.get() / self.page_size;
            let page: Val<'k, i32> = self.table.get_if([span.index, column], keys.get().gt(0), -1);
            let is_in_pool = page.ge(0) & page.lt(self.pool);
            row.set(row.get() - column * self.page_size);
            batch.set(is_in_pool.select(page, 0));
            keys.set(is_in_pool.select(keys.get().min(self.page_size - row.get()), 0));
        });
        Run { batch: batch.get(), row: row.get(), keys: keys.get() }
    }
}
