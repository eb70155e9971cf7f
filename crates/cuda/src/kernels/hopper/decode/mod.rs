//! The forward pass for at most 32 rows of a KV head, whose time goes into reading keys and values.
//!
//! Each warp works alone, on every so-manyth block of keys, with stages that it fills for itself. So nothing stands
//! between a CTA's start and its first loads, and little between its last ones and its end. The CTAs of a cluster
//! share a tile, and join their results through shared memory: a second kernel would cost a short call a tenth.

mod fetcher;
mod join;
mod order;
mod team;
mod tiling;

use fetcher::Fetcher;
use heedful_core::{Attention, DeviceView, Result};
use heedful_ptx::instruction::{Shared, WARP_THREADS};
use heedful_ptx::tile::{Accumulator, FetchedTile, RowSource, Strips, TILE_ALIGNMENT, WARP_ROWS};
use heedful_ptx::{Kernel, Module, Target, Val};
use join::Join;
use team::{Ranking, Team};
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
            let (ranking, clusters) = Ranking::new(attention, grid.tiles, builder.card.multiprocessors, order);
            let launch = fetch::launch(builder, attention, Variant::Forward(ForwardKernel::Decode(self)), clusters)?;
            launch.and(self.features.ragged.then_some(ranking)).in_clusters(builder.card, order.cluster)
        })
    }

    pub(crate) fn module(&self) -> Module {
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm90a, self.tiling.warps * WARP_THREADS);
        let inputs = Inputs::declare(k, self.features);
        let (ranking, params) = (self.features.ragged.then(|| k.argument::<Ranking>("ranking")), &self.declare(k));
        k.fit_ctas(self.tiling.resident);
        let team = ranking.map_or_else(|| Team::of_cluster(k), |ranking| ranking.team(k));
        let exists = ranking.map_or(k.value(true), |_| team.tile.lt(params.common.queue.tiles * params.split_count()));
        k.if_(exists.uniform(), || {
            ForwardJob::find(params, team.tile, k.value(1), |job| self.attend(k, &inputs, job, team))
        });
        k.finish()
    }

    fn attend<'k>(&self, k: &'k Kernel, inputs: &Inputs<'k>, job: ForwardJob<'_, 'k>, team: Team<'k>) {
        let (DecodeTiling { warps, keys, stages, strips, .. }, warp) = (self.tiling, k.warp_index());
        let (ring_bytes, rows) = (stages * self.stage_bytes(), strips * WARP_ROWS);
        let room_bytes = ring_bytes.max(Join::bytes_of_warp(self).next_multiple_of(TILE_ALIGNMENT));
        let rooms = k.shared(warps * room_bytes, TILE_ALIGNMENT);
        let room = rooms.offset(warp * room_bytes as i32);
        let queries = k.shared(FetchedTile::bytes(self.dtypes.out, rows, self.width), TILE_ALIGNMENT);
        let queries = FetchedTile::of_warp(queries, self.dtypes.out, rows, self.width).filled_from(self.dtypes.q);
        let join = Join::reserve(self, job, team, rooms, room_bytes);

        // All the team's warps move down the keys side by side, so that memory is read in long runs.
        let stride = team.ctas * (warps * keys) as i32;
        let own_key = job.tile.last_key - (team.rank * warps as i32 + warp) * keys as i32;
        let fetcher = Fetcher::new(inputs, job, self.tiles(room)[0], own_key, stride);
        k.if_(warp.eq(0).uniform(), || {
            queries.gather(inputs.q.columns, |row| {
                let place = job.place(row);
                RowSource { start: inputs.q.row(place.index), exists: place.exists }
            });
        });
        k.for_(k.value(0)..k.value(ring_bytes as i32), self.stage_bytes() as i32, |stage| {
            fetcher.fetch_next(self.tiles(room.offset(stage)));
        });
        join.prepare();

        let strips: Vec<_> = (0..rows as i32)
            .step_by(WARP_ROWS as usize)
            .map(|first_row| (Softmax::new(k, job.params.common.softmax.scale), Scorer::new(job, k.value(first_row))))
            .collect();
        let zeros = |columns| Vec::from_iter(strips.iter().map(|_| Accumulator::zeros(k, columns)));
        let (mut o, key, stage) = (zeros(self.v_width), k.var(own_key), k.var(0));
        k.wait_for_fetch_groups(stages - 1);
        if self.widens() {
            k.if_(warp.eq(0).uniform(), || {
                queries.widen();
                queries.permute_for_fp8_rows();
            });
        }
        k.sync_cta();
        k.while_(
            || key.get().ge(job.tile.first_key).uniform(),
            || {
                let (tiles @ [keys_tile, values_tile], mut s) = (self.tiles(room.offset(stage.get())), zeros(keys));
                let pending = Vec::from_iter(strips.iter().map(|(_, scorer)| scorer.start(key.get(), None)));
                // S = Q·Kᵀ
                self.add_scores(k, &mut s, queries, keys_tile);
                let mut offsets = Vec::new();
                for ((((softmax, scorer), s), o), pending) in strips.iter().zip(&mut s).zip(&mut o).zip(pending) {
                    if self.negates {
                        s.update(|_, product| -product);
                    }
                    scorer.apply(s, pending, None);
                    let (offset, rescale) = softmax.update_row_max(s);
                    k.if_(rescale.needed, || o.scale_rows(rescale.factors));
                    offsets.push(offset);
                }
                // P = exp(S − row_max), in place
                for (((softmax, _), s), offsets) in strips.iter().zip(&mut s).zip(offsets) {
                    softmax.exponentiate(s, 0..keys, offsets);
                }
                // O += P·V
                self.add_values(k, &mut o, &s, values_tile);

                k.sync_warp();
                fetcher.fetch_next(tiles);
                let next_stage = stage.get() + self.stage_bytes() as i32;
                stage.set(next_stage.lt(ring_bytes as i32).select(next_stage, 0));
                key.set(key.get() - stride);
                k.wait_for_fetch_groups(stages - 1);
                k.sync_warp();
            },
        );
        join.finish(room, strips.iter().map(|(softmax, _)| softmax.finish()).zip(&o));
    }

    /// Whether keys and values are FP8, and are widened on their way from shared memory. O's channels are then
    /// [interleaved](Accumulator::add_interleaved_products_with_fp8).
    fn widens(&self) -> bool {
        self.dtypes.k != self.dtypes.out
    }

    fn add_scores<'k>(
        &self,
        k: &'k Kernel,
        s: &mut [Accumulator<'k>],
        queries: FetchedTile<'k>,
        keys: FetchedTile<'k>,
    ) {
        let whole = |tile: FetchedTile<'k>| tile.at(k.value(0), k.value(0));
        if self.widens() {
            Accumulator::add_products_with_fp8_rows(s, queries, self.width, keys);
        } else {
            Accumulator::add_products(s, Strips::Shared(whole(queries), self.width), whole(keys).transposed());
        }
    }

    fn add_values<'k>(&self, k: &'k Kernel, o: &mut [Accumulator<'k>], p: &[Accumulator<'k>], values: FetchedTile<'k>) {
        if self.widens() {
            let p = Vec::from_iter(p.iter().map(|p| p.pack(self.dtypes.out)));
            Accumulator::add_interleaved_products_with_fp8(o, &p, values);
        } else {
            Accumulator::add_products(o, Strips::Held(p), values.at(k.value(0), k.value(0)));
        }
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
