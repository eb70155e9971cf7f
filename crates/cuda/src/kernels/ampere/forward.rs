//! The forward pass.
//!
//! A CTA has one tile, whose queries stay in shared memory. A block of values is fetched while its keys are
//! multiplied, and the next keys while it is. FP8 is widened in shared memory, as it arrives. Cache records
//! hold keys and values in one, so their blocks take turns in the two tiles.

use heedful_core::{Attention, DType, DeviceView, Record, Result};
use heedful_ptx::tile::{Accumulator, FetchedTile, RowSource, Strips, WARP_ROWS};
use heedful_ptx::{Kernel, Module, Target, Val};

use super::supply::{self, Sources};
use super::{SHARED_BYTES, Tiling};
use crate::kernels::dtypes::float;
use crate::kernels::forward::{Epilogue, ForwardJob, Scorer};
use crate::plan::PlanBuilder;
use crate::{Features, Forward, ForwardKernel, ForwardTiling, Order, Variant};

impl Forward<Tiling> {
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
            supply::launch(builder, attention, Variant::Forward(ForwardKernel::Ampere(self)), grid.tiles)
        })
    }

    /// Those of its [samples](Self::samples) whose options go with `indices` or with cache records, given them.
    pub(crate) fn sparse_samples() -> impl Iterator<Item = Self> {
        let [plain, ragged, capped, ..] = Features::samples(DType::BF16);
        Self::samples().flat_map(move |kernel| {
            let (features, width) = (kernel.features, kernel.width as usize);
            let is_over_e4m3 = [kernel.dtypes.q, kernel.dtypes.k] == [DType::BF16, DType::E4M3].map(float);
            let record = Record::ALL.into_iter().find(|record| is_over_e4m3 && record.head_dim() == width);
            let may_list = [plain, ragged, capped].contains(&features) && !kernel.negates;
            let kinds = [(may_list, None), (may_list, record), (false, record)];
            kinds.into_iter().filter(|&kind| kind != (false, None)).flat_map(move |(indices, record)| {
                let features = Features { indices, record, ..features };
                let unrounded = (indices && record.is_some()).then_some(Features { unrounded: true, ..features });
                let with = move |features| Self { features, ..kernel }.tiled(kernel.may_split());
                [features].into_iter().chain(unrounded).map(with)
            })
        })
    }

    pub(crate) fn module(&self) -> Module {
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm80, self.tiling.threads());
        let (sources, params) = (Sources::declare(k, self.features), &self.declare(k));
        k.fit_ctas(params.shape.resident);
        ForwardJob::find(params, k.cta(), k.value(1), |job| self.attend(k, &sources, job));
        k.finish()
    }

    fn attend<'k>(&self, k: &'k Kernel, sources: &Sources<'k>, job: ForwardJob<'_, 'k>) {
        let (inputs, (job, supply)) = (sources.inputs, sources.open(job));
        let (tiling, zero, columns) = (self.tiling, k.value(0), self.v_width / self.tiling.slices);
        let reserve = |dtype, rows, width| FetchedTile::reserve(k, self.dtypes.out, rows, width).filled_from(dtype);
        let queries = reserve(self.dtypes.q, job.params.shape.rows, self.width);
        let keys = reserve(self.dtypes.k, tiling.keys, self.width);
        let turn = self.features.record.map(|_| k.var(0));
        let shares_room = self.values_share_room();
        let values = if shares_room {
            keys.reused(self.dtypes.out, self.v_width)
        } else {
            reserve(self.dtypes.v, tiling.keys, if turn.is_some() { self.width } else { self.v_width })
        };

        let fetch_keys = |key: Val<'k, i32>| {
            let tile = turn.as_ref().map_or(keys, |turn| keys.nth(turn.get()));
            k.if_(key.ge(job.tile.first_key).uniform(), || supply.fetch_keys(tile, key));
        };
        let windows = job.scan();
        let blocks = job.blocks(windows.as_deref());
        fetch_keys(blocks.opening_key);
        queries.gather(inputs.q.columns, |row| {
            let place = job.place(row);
            RowSource { start: inputs.q.row(place.index), exists: place.exists }
        });

        let wait_for = |tile: FetchedTile<'k>| {
            k.wait_for_own_fetches();
            supply.widen(tile);
            k.sync_cta();
        };
        if self.dtypes.q != self.dtypes.out {
            wait_for(queries);
        }

        let (row_warp, slice) = (k.warp_index() / tiling.slices as i32, k.warp_index() % tiling.slices as i32);
        let (first_row, first_column) = (row_warp * (tiling.strips * WARP_ROWS) as i32, slice * columns as i32);
        let strips: Vec<_> = (0..tiling.strips)
            .map(|strip| first_row + (strip * WARP_ROWS) as i32)
            .map(|first_row| (first_row, job.params.softmax(), Scorer::new(job, first_row)))
            .collect();
        let zeros = |columns| strips.iter().map(|_| Accumulator::zeros(k, columns)).collect::<Vec<_>>();
        let mut o = zeros(columns);

        blocks.for_each(|block| {
            let pending: Vec<_> = strips.iter().map(|(.., scorer)| scorer.start(block.key, block.is_partial)).collect();
            let [keys, values] = turn.as_ref().map_or([keys, values], |turn| [keys.nth(turn.get()); 2]);
            let seen = supply.seen();
            wait_for(keys);
            if let Some(turn) = &turn {
                turn.set(turn.get() ^ 1);
                fetch_keys(block.next);
            } else if !shares_room {
                supply.fetch_values(values, block.key);
            }
            // S = Q·Kᵀ
            let mut s = zeros(tiling.keys);
            let q = Strips::Shared(queries.at(first_row, zero), self.width);
            Accumulator::add_products(&mut s, q, keys.at(zero, zero).transposed());
            if shares_room {
                k.sync_cta();
                supply.fetch_values(values, block.key);
            }
            if turn.is_none() {
                wait_for(values);
                if !shares_room {
                    fetch_keys(block.next);
                }
            }

            // All branches come first, so that the assembler can mix the exponentials with the product.
            let mut offsets = Vec::new();
            for ((((_, softmax, scorer), s), o), pending) in strips.iter().zip(&mut s).zip(&mut o).zip(pending) {
                if self.negates {
                    s.update(|_, product| -product);
                }
                scorer.apply(s, pending, None);
                seen.iter()
                    .for_each(|seen| s.update(|element, score| seen.has(element).select(score, f32::NEG_INFINITY)));
                let (offset, rescale) = softmax.update_row_max(s);
                k.if_(rescale.needed, || o.scale_rows(rescale.factors));
                offsets.push(offset);
            }
            // P = exp(S − row_max), in place
            for (((_, softmax, scorer), s), offsets) in strips.iter().zip(&mut s).zip(offsets) {
                softmax.exponentiate(s, 0..tiling.keys, offsets);
                scorer.drop_out(s, block.key);
            }
            // O += P·V
            Accumulator::add_products(&mut o, Strips::Held(&s), values.at(zero, first_column));
            if shares_room {
                k.sync_cta();
                fetch_keys(block.next);
            }
        });

        if self.features.indices {
            // With no block, the queries have not been waited for.
            k.wait_for_own_fetches();
        }

        for (&(first_row, ref softmax, ..), o) in strips.iter().zip(&o) {
            let epilogue = Epilogue { first_row, first_column };
            epilogue.write_out(&job, o, epilogue.write_lse(&job, softmax.finish()), |rows| {
                job.params.common.out.store(self.written(), rows, job.places(first_row), first_column);
            });
        }
    }

    /// Whether values must take turns with keys in one tile, so that no fetch is hidden.
    fn values_share_room(&self) -> bool {
        let (rows, keys) = (self.tiling.shape().rows, self.tiling.keys);
        let tiles = [(rows, self.width), (keys, self.width), (keys, self.v_width)];
        tiles.into_iter().map(|(rows, columns)| FetchedTile::bytes(self.dtypes.out, rows, columns)).sum::<u32>()
            > SHARED_BYTES
    }
}
