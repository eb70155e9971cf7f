//! The forward pass.
//!
//! A block has one tile, whose queries stay in shared memory. A block of values is fetched while its keys are
//! multiplied, and the next keys while it is.

use heedful_core::{Attention, DeviceView, Result};
use heedful_ptx::tile::{Accumulator, FetchedTile, Source, Strips, WARP_ROWS};
use heedful_ptx::{Kernel, Module, Target, Val};

use super::{SHARED_BYTES, Tiling};
use crate::kernels::fetch::{self, Inputs};
use crate::kernels::forward::{Epilogue, Job};
use crate::kernels::softmax::Softmax;
use crate::plan::Draft;
use crate::{Forward, ForwardKernel, ForwardTiling, Order, Variant};

impl Forward<Tiling> {
    /// Adds the steps of a call that has rows.
    pub(crate) fn plan(
        self,
        draft: &mut Draft<'_>,
        attention: &Attention<DeviceView>,
        out: &DeviceView,
        lse: Option<u64>,
        order: Order,
    ) -> Result<()> {
        self.plan_with(draft, attention, (out, lse), order, |draft, grid| {
            fetch::launch(draft, attention, Variant::Forward(ForwardKernel::Ampere(self)), grid.tiles)
        })
    }

    pub(crate) fn module(&self) -> Module {
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm80, self.tiling.threads());
        let (inputs, call) = (Inputs::declare(k, self.features), &self.declare(k));
        k.fit_blocks(call.shape.resident);
        Job::find(call, k.block(), k.value(1), |job| self.attend(k, &inputs, job));
        k.finish()
    }

    fn attend<'k>(&self, k: &'k Kernel, inputs: &Inputs<'k>, job: Job<'_, 'k>) {
        let (tiling, zero, columns) = (self.tiling, k.value(0), self.v_width / self.tiling.slices);
        let queries = FetchedTile::reserve(k, self.dtype, job.call.shape.rows, self.width);
        let keys = FetchedTile::reserve(k, self.dtype, tiling.keys, self.width);
        let shares_room = self.values_share_room();
        let values = if shares_room {
            keys.narrowed(self.v_width)
        } else {
            FetchedTile::reserve(k, self.dtype, tiling.keys, self.v_width)
        };

        let fetch_keys = |key: Val<'k, i32>| {
            k.if_(key.ge(job.tile.first_key).uniform(), || {
                inputs.fetch(inputs.k, keys, &job.span, job.tile.kv_head, key)
            });
        };
        let fetch_values = |key| inputs.fetch(inputs.v, values, &job.span, job.tile.kv_head, key);
        fetch_keys(job.tile.last_key);
        queries.gather(inputs.q.columns, |row| {
            let place = job.place(row);
            Source { start: inputs.q.row(place.index), exists: place.exists }
        });

        let (row_warp, slice) = (k.warp_index() / tiling.slices as i32, k.warp_index() % tiling.slices as i32);
        let (first_row, first_column) = (row_warp * (tiling.strips * WARP_ROWS) as i32, slice * columns as i32);
        let strips: Vec<_> = (0..tiling.strips)
            .map(|strip| first_row + (strip * WARP_ROWS) as i32)
            .map(|first_row| {
                (
                    first_row,
                    Softmax::new(k, job.call.common.ending.scale),
                    job.scorer(first_row),
                    job.dropper(first_row),
                )
            })
            .collect();
        let zeros = |columns| strips.iter().map(|_| Accumulator::zeros(k, columns)).collect::<Vec<_>>();
        let mut sums = zeros(columns);

        job.for_each_block(job.tile.last_key, |block| {
            let is_masked = job.is_masked(block.key);
            k.wait_for_fetches();
            if !shares_room {
                fetch_values(block.key);
            }
            let mut scores = zeros(tiling.keys);
            let q = Strips::Shared(queries.at(first_row, zero), self.width);
            Accumulator::add_products(&mut scores, q, keys.at(zero, zero).transposed());
            if shares_room {
                k.sync_block();
                fetch_values(block.key);
            }
            k.wait_for_fetches();
            if !shares_room {
                fetch_keys(block.next);
            }

            // All branches come first, so that the assembler can mix the exponentials with the product.
            let mut offsets = Vec::new();
            for (((_, softmax, score, _), scores), sums) in strips.iter().zip(&mut scores).zip(&mut sums) {
                if self.negates {
                    scores.update(|_, product| -product);
                }
                score(scores, block.key, is_masked);
                let (offset, correction) = softmax.admit(scores);
                k.if_(correction.needed, || sums.scale_rows(correction.factors));
                offsets.push(offset);
            }
            for (((_, softmax, _, drop_out), scores), offsets) in strips.iter().zip(&mut scores).zip(offsets) {
                softmax.exponentiate(scores, 0..tiling.keys, offsets);
                drop_out(scores, block.key);
            }
            Accumulator::add_products(&mut sums, Strips::Held(&scores), values.at(zero, first_column));
            if shares_room {
                k.sync_block();
                fetch_keys(block.next);
            }
        });

        for (&(first_row, ref softmax, ..), sums) in strips.iter().zip(&sums) {
            let epilogue = Epilogue { first_row, first_column };
            epilogue.write_out(&job, sums, epilogue.write_lse(&job, softmax.finish()), |rows| {
                job.call.common.out.store(self.dtype, rows, job.places(first_row), first_column);
            });
        }
    }

    /// Whether values must take turns with keys in one tile, so that no fetch is hidden.
    fn values_share_room(&self) -> bool {
        let bytes = |rows, columns| FetchedTile::bytes(self.dtype, rows, columns);
        let (rows, keys) = (self.tiling.shape().rows, self.tiling.keys);
        bytes(rows + keys, self.width) + bytes(keys, self.v_width) > SHARED_BYTES
    }
}
