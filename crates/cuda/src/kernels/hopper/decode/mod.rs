//! The forward pass for at most 16 rows of a KV head, whose time goes into reading keys and values.
//!
//! Each warp works alone, on every so-manyth block of keys, with stages that it fills for itself. So nothing stands
//! between a CTA's start and its first loads, and little between its last ones and its end. The CTAs of a cluster
//! share a tile, and join their results through shared memory: a second kernel would cost a short call a tenth.

mod fetcher;
mod join;
mod order;
mod tiling;

use fetcher::Fetcher;
use heedful_core::{Attention, DeviceView, Result};
use heedful_ptx::instruction::{Shared, WARP_THREADS};
use heedful_ptx::tile::{Accumulator, FetchedTile, RowSource, Strips, TILE_ALIGNMENT, WARP_ROWS};
use heedful_ptx::{Kernel, Module, Target, Val};
use join::Join;
pub use tiling::DecodeTiling;

use crate::kernels::fetch::{self, Inputs};
use crate::kernels::forward::{ForwardJob, Scorer};
use crate::kernels::softmax::Softmax;
use crate::plan::PlanBuilder;
use crate::{Forward, ForwardKernel, Order, Variant};

type Decode = Forward<DecodeTiling>;

impl Decode {
    /// Adds the steps of a call that has rows.
    pub(crate) fn plan(
        self,
        builder: &mut PlanBuilder<'_>,
        attention: &Attention<DeviceView>,
        out: &DeviceView,
        lse: Option<u64>,
        order: Order,
    ) -> Result<()> {
        self.plan_with(builder, attention, (out, lse), order, |builder, grid| {
            let launch = fetch::launch(builder, attention, Variant::Forward(ForwardKernel::Decode(self)), grid.tiles)?;
            launch.in_clusters(builder.card, order.cluster)
        })
    }

    pub(crate) fn module(&self) -> Module {
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm90a, self.tiling.warps * WARP_THREADS);
        let (inputs, params) = (Inputs::declare(k, self.features), &self.declare(k));
        k.fit_ctas(1);
        ForwardJob::find(params, k.cluster(), k.value(1), |job| self.attend(k, &inputs, job));
        k.finish()
    }

    fn attend<'k>(&self, k: &'k Kernel, inputs: &Inputs<'k>, job: ForwardJob<'_, 'k>) {
        let (DecodeTiling { warps, keys, stages }, warp, zero) = (self.tiling, k.warp_index(), k.value(0));
        let room_bytes = stages * self.stage_bytes();
        let rooms = k.shared(warps * room_bytes, TILE_ALIGNMENT);
        let room = rooms.offset(warp * room_bytes as i32);
        let queries = k.shared(FetchedTile::bytes(self.dtypes.q, WARP_ROWS, self.width), TILE_ALIGNMENT);
        let queries = FetchedTile::of_warp(queries, self.dtypes.q, WARP_ROWS, self.width);
        let join = Join::reserve(self, job, rooms, room_bytes);

        // All the cluster's warps move down the keys side by side, so that memory is read in long runs.
        let stride = k.ctas_in_cluster() * (warps * keys) as i32;
        let own_key = job.tile.last_key - (k.rank_in_cluster() * warps as i32 + warp) * keys as i32;
        let fetcher = Fetcher::new(inputs, job, self.tiles(room)[0], own_key, stride);
        k.if_(warp.eq(0).uniform(), || {
            queries.gather(inputs.q.columns, |row| {
                let place = job.place(row);
                RowSource { start: inputs.q.row(place.index), exists: place.exists }
            });
        });
        k.for_(zero..k.value(room_bytes as i32), self.stage_bytes() as i32, |stage| {
            fetcher.fetch_next(self.tiles(room.offset(stage)));
        });
        join.prepare();

        let (softmax, scorer) = (Softmax::new(k, job.params.common.softmax.scale), Scorer::new(job, zero));
        let mut o = [Accumulator::zeros(k, self.v_width)];
        let (key, stage) = (k.var(own_key), k.var(0));
        k.wait_for_fetch_groups(stages - 1);
        k.sync_cta();
        k.while_(
            || key.get().ge(job.tile.first_key).uniform(),
            || {
                let tiles @ [keys_tile, values_tile] = self.tiles(room.offset(stage.get()));
                let (q, mut s) = (Strips::Shared(queries.at(zero, zero), self.width), [Accumulator::zeros(k, keys)]);
                let pending = scorer.start(key.get(), None);
                // S = Q·Kᵀ
                Accumulator::add_products(&mut s, q, keys_tile.at(zero, zero).transposed());
                if self.negates {
                    s[0].update(|_, product| -product);
                }
                scorer.apply(&mut s[0], pending, None);
                // P = exp(S − row_max), in place
                let (offsets, rescale) = softmax.update_row_max(&mut s[0]);
                k.if_(rescale.needed, || o[0].scale_rows(rescale.factors));
                softmax.exponentiate(&mut s[0], 0..keys, offsets);
                // O += P·V
                Accumulator::add_products(&mut o, Strips::Held(&s), values_tile.at(zero, zero));

                k.sync_warp();
                fetcher.fetch_next(tiles);
                let next_stage = stage.get() + self.stage_bytes() as i32;
                stage.set(next_stage.lt(room_bytes as i32).select(next_stage, 0));
                key.set(key.get() - stride);
                k.wait_for_fetch_groups(stages - 1);
                k.sync_warp();
            },
        );
        join.finish(room, softmax.finish(), &o[0]);
    }

    /// The keys and the values of the stage at `start`.
    fn tiles<'k>(&self, start: Val<'k, Shared>) -> [FetchedTile<'k>; 2] {
        let (dtypes, keys) = (self.dtypes, self.tiling.keys);
        let values = start.offset(FetchedTile::bytes(dtypes.k, keys, self.width) as i32);
        [
            FetchedTile::of_warp(start, dtypes.k, keys, self.width),
            FetchedTile::of_warp(values, dtypes.v, keys, self.v_width),
        ]
    }

    fn stage_bytes(&self) -> u32 {
        let bytes = |dtype, columns| FetchedTile::bytes(dtype, self.tiling.keys, columns);
        bytes(self.dtypes.k, self.width) + bytes(self.dtypes.v, self.v_width)
    }
}
