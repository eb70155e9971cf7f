//! Writing a finished tile.

use heedful_ptx::tile::{Accumulator, PerRow, SharedTile, TileLayout, WARP_ROWS};
use heedful_ptx::{Kernel, Val};

use super::Forward;
use super::launch::CallInKernel;
use super::loader::{DeviceTile, packed_corner};
use crate::kernels::softmax::Totals;

/// Writes one warp's rows. Warps do so independently, so none waits for another.
pub(super) struct Epilogue<'a, 'k> {
    k: &'k Kernel,
    kernel: &'a Forward,
    call: &'a CallInKernel<'k>,
    first_row: Val<'k, i32>,
    staging: Option<SharedTile<'k>>,
}

/// Where one of a thread's rows belongs.
struct Place<'k> {
    exists: Val<'k, bool>,
    query: Val<'k, i32>,
    head: Val<'k, i32>,
}

impl<'a, 'k> Epilogue<'a, 'k> {
    /// Reserves a tile for each consumer warp, if the output goes through shared memory.
    pub(super) fn reserve(k: &'k Kernel, kernel: &Forward) -> Option<SharedTile<'k>> {
        let (layout, warps) = (TileLayout::new(WARP_ROWS, kernel.width), kernel.tiling.consumer_warps());
        kernel.tiling.staged_output.then(|| SharedTile::reserve(k, kernel.dtype, layout, warps))
    }

    pub(super) fn new(
        k: &'k Kernel,
        kernel: &'a Forward,
        call: &'a CallInKernel<'k>,
        reserved: Option<SharedTile<'k>>,
        warp: Val<'k, i32>,
    ) -> Self {
        Self { k, kernel, call, first_row: warp * WARP_ROWS as i32, staging: reserved.map(|first| first.nth(warp)) }
    }

    /// Writes the log-sum-exp if it is wanted, and returns what [`write_out`](Self::write_out) needs.
    pub(super) fn write_lse(&self, tile: &DeviceTile<'k>, totals: Totals<'k>) -> PerRow<Val<'k, f32>> {
        let (k, lse, schedule) = (self.k, self.call.out.lse, &self.call.schedule);
        k.if_(lse.is_given().uniform(), || {
            for (place, value) in self.places(tile).into_iter().zip(totals.log_sum_exps) {
                let head = tile.batch.widen() * (schedule.kv_heads * schedule.group_size).widen() + place.head.widen();
                let index = head * self.call.sequence.q_len.widen() + place.query.widen();
                k.if_(place.exists & Accumulator::leads_row(k), || {
                    lse.offset(index * size_of::<f32>() as i64).store(value)
                });
            }
        });
        totals.normalisers
    }

    /// Normalises and writes `sums`, and clears them for the next tile.
    pub(super) fn write_out(
        &self,
        tile: &DeviceTile<'k>,
        sums: &mut Accumulator<'k>,
        normalisers: PerRow<Val<'k, f32>>,
    ) {
        let out = &self.call.out;
        sums.scale_rows(normalisers);
        let rows = sums.pack(self.kernel.dtype);
        if let Some(staging) = self.staging {
            // TMA leaves out the rows past a tensor's end, but refuses to start before its beginning.
            let corner @ [_, query, ..] = packed_corner(&self.call.schedule, tile, self.first_row);
            self.k.if_(query.ge(0).uniform(), || staging.send(&rows, out.map, &corner));
        } else {
            let places = self.places(tile);
            let addresses = places.each_ref().map(|place| {
                let offsets = [tile.batch, place.query, place.head].into_iter().zip(out.byte_strides);
                offsets.fold(out.first, |address, (index, stride)| address.offset(index.widen() * stride))
            });
            rows.store(addresses, places.map(|place| place.exists), out.columns);
        }
        sums.fill(0..sums.columns(), 0.0);
    }

    /// Keeps the block, and so its shared memory, alive until the last copy has read it.
    pub(super) fn finish(self) {
        if let Some(staging) = self.staging {
            staging.drain();
        }
    }

    fn places(&self, tile: &DeviceTile<'k>) -> PerRow<Place<'k>> {
        let schedule = &self.call.schedule;
        Accumulator::rows_of_thread(self.k).map(|row| {
            let (query, member) = schedule.unpack(self.first_row + row);
            let query = tile.query + query;
            Place {
                exists: query.ge(0) & query.lt(self.call.sequence.q_len) & member.lt(schedule.group_size - tile.member),
                query,
                head: tile.kv_head * schedule.group_size + tile.member + member,
            }
        })
    }
}
