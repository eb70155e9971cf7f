//! Writing a finished tile.

use heedful_ptx::tile::{Accumulator, PerRow, SharedTile, TileLayout, WARP_ROWS};
use heedful_ptx::{Kernel, Val};

use super::Forward;
use super::job::Job;
use crate::kernels::combine::SplitsInKernel;
use crate::kernels::softmax::Total;

/// Writes one warp's rows. Warps do so independently, so none waits for another.
pub(super) struct Epilogue<'a, 'k> {
    pub k: &'k Kernel,
    pub kernel: &'a Forward,
    pub first_row: Val<'k, i32>,
    pub first_column: Val<'k, i32>,
    pub staging: Option<SharedTile<'k>>,
}

impl<'k> Epilogue<'_, 'k> {
    /// Reserves a tile for each consumer warp, if the output goes through shared memory.
    pub(super) fn reserve(k: &'k Kernel, kernel: &Forward) -> Option<SharedTile<'k>> {
        let (layout, warps) = (TileLayout::new(WARP_ROWS, kernel.v_width), kernel.tiling.consumer_warps());
        kernel.tiling.staged_output.then(|| SharedTile::reserve(k, kernel.dtype, layout, warps))
    }

    /// Writes the log-sum-exp if it is wanted, and returns what [`write_out`](Self::write_out) needs.
    pub(super) fn write_lse(&self, job: &Job<'_, 'k>, totals: PerRow<Total<'k>>) -> PerRow<Val<'k, f32>> {
        let (k, common) = (self.k, &job.call.common);
        let heads = self.kernel.sinks.then(|| job.places(self.first_row).map(|place| (place.index[2], place.exists)));
        let closed = [0, 1].map(|row| common.ending.close(totals[row], heads.map(|heads| heads[row])));
        let for_each_row = |write: &dyn Fn(usize, Val<'k, i64>, Val<'k, bool>)| {
            let leads = Accumulator::leads_row(k) & self.first_column.eq(0);
            for (row, place) in job.places(self.first_row).into_iter().enumerate() {
                write(row, common.order.number(place.index), place.exists & leads);
            }
        };
        self.whole_or_split(
            job,
            || {
                k.if_(common.ending.lse.is_given().uniform(), || {
                    for_each_row(&|row, number, writes| common.ending.write_lse(number, writes, closed[row].1));
                });
            },
            |splits| {
                for_each_row(&|row, number, writes| {
                    splits.write_total(splits.share(number, job.tile.split), writes, totals[row])
                })
            },
        );
        closed.map(
            |(normaliser, _)| if self.kernel.features.dropout { normaliser * common.ending.gain } else { normaliser },
        )
    }

    /// Normalises and writes `sums`, and clears them for the next tile.
    pub(super) fn write_out(&self, job: &Job<'_, 'k>, sums: &mut Accumulator<'k>, normalisers: PerRow<Val<'k, f32>>) {
        let common = &job.call.common;
        self.whole_or_split(
            job,
            || {
                let mut normalised = sums.snapshot();
                normalised.scale_rows(normalisers);
                let rows = normalised.pack(self.kernel.dtype);
                let Some(staging) = self.staging else {
                    return common.out.store(&rows, job.places(self.first_row), self.first_column);
                };
                // TMA leaves out the rows past a tensor's end, but refuses to start before its beginning.
                let corner @ [_, query, ..] = job.corner(&common.out_map, self.first_row, WARP_ROWS);
                self.k.if_(query.ge(0).uniform(), || staging.send(&rows, common.out_map.map, &corner));
            },
            |splits| {
                let places = job.places(self.first_row);
                let shares = places.map(|place| splits.share(common.order.number(place.index), job.tile.split));
                splits.write_sums(shares, places.map(|place| place.exists), self.first_column, sums);
            },
        );
        sums.fill(0..sums.columns(), 0.0);
    }

    /// Keeps the block, and so its shared memory, alive until the last copy has read it.
    pub(super) fn finish(self) {
        if let Some(staging) = self.staging {
            staging.drain();
        }
    }

    fn whole_or_split(&self, job: &Job<'_, 'k>, whole: impl FnOnce(), split: impl FnOnce(SplitsInKernel<'k>)) {
        match job.call.splits {
            Some(splits) => self.k.if_(splits.count.eq(1).uniform(), whole).otherwise(|| split(splits)),
            None => whole(),
        }
    }
}
