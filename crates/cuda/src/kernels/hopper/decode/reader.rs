//! How a warp fetches its blocks of keys and values.

use heedful_ptx::tile::{FetchedTile, Source};
use heedful_ptx::{Val, Var};

use crate::kernels::fetch::Inputs;
use crate::kernels::forward::Job;
use crate::kernels::sequences::Run;

/// Walks down a tile's keys, some stages ahead of the products.
pub(super) struct Reader<'a, 'k> {
    inputs: &'a Inputs<'k>,
    job: Job<'a, 'k>,
    key: Var<'k, i32>,
    stride: Val<'k, i32>,
    /// In a ragged kernel, the row of a block that this lane finds, and its [`Run`] in the block at `key`. It is looked
    /// up a step early, while the warp would be waiting anyway.
    found: Option<(Val<'k, i32>, [Var<'k, i32>; 3])>,
}

impl<'a, 'k> Reader<'a, 'k> {
    /// For tiles like `tile`, and the blocks at `key`, `key - stride` and so on.
    pub(super) fn new(
        inputs: &'a Inputs<'k>,
        job: Job<'a, 'k>,
        tile: FetchedTile<'k>,
        key: Val<'k, i32>,
        stride: Val<'k, i32>,
    ) -> Self {
        let k = key.kernel();
        let found = inputs.pages.map(|_| (tile.row_to_gather(), [(); 3].map(|()| k.var(0))));
        let reader = Self { inputs, job, key: k.var(key), stride, found };
        reader.look_up();
        reader
    }

    /// Starts to fill a stage, as one group. That is empty if no block is left.
    pub(super) fn fetch_next(&self, [keys, values]: [FetchedTile<'k>; 2]) {
        let (k, Job { tile, span, .. }) = (self.stride.kernel(), self.job);
        k.if_(self.key.get().ge(tile.first_key).uniform(), || {
            for (rows, to) in [(self.inputs.k, keys), (self.inputs.v, values)] {
                if let Some((_, [batch, row, keys])) = &self.found {
                    let start = rows.row([batch.get(), row.get(), tile.kv_head]);
                    to.gather(rows.columns, |_| Source { start, exists: keys.get().gt(0) });
                } else {
                    let Run { batch, row, keys } = Run::unpaged(&span, self.key.get());
                    rows.fetch(to, [batch, row, tile.kv_head], keys);
                }
            }
            self.key.set(self.key.get() - self.stride);
            self.look_up();
        });
        k.commit_fetches();
    }

    fn look_up(&self) {
        let (Some(pages), Some((down, found))) = (self.inputs.pages, &self.found) else { return };
        let Run { batch, row, keys } =
            pages.locate(&self.job.span, self.key.get().max(self.job.tile.first_key) + *down);
        found.iter().zip([batch, row, keys]).for_each(|(word, value)| word.set(value));
    }
}
