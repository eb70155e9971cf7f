//! How a warp's rows of the output leave it.

use heedful_ptx::tile::{Accumulator, PerRow, SharedTile, TileLayout, WARP_ROWS};
use heedful_ptx::{Kernel, Val};

use super::Forward;
use crate::kernels::forward::{Epilogue, Job};
use crate::kernels::persistent::maps::PackedMapInKernel;

/// Sends rows through shared memory and TMA if the tiling says so, and else straight from registers.
#[derive(Clone, Copy)]
pub(super) struct Writer<'a, 'k> {
    kernel: &'a Forward,
    map: PackedMapInKernel<'k>,
    staging: Option<SharedTile<'k>>,
}

impl<'a, 'k> Writer<'a, 'k> {
    /// That of the first consumer warp.
    pub(super) fn reserve(k: &'k Kernel, kernel: &'a Forward, map: PackedMapInKernel<'k>) -> Self {
        let (layout, warps) = (TileLayout::new(WARP_ROWS, kernel.v_width), kernel.tiling.consumer_warps());
        let staging = kernel.tiling.staged_output.then(|| SharedTile::reserve(k, kernel.dtype, layout, warps));
        Self { kernel, map, staging }
    }

    pub(super) fn nth(self, warp: Val<'k, i32>) -> Self {
        Self { staging: self.staging.map(|first| first.nth(warp)), ..self }
    }

    /// Normalises and writes `sums`, and clears them for the next tile.
    pub(super) fn write(
        &self,
        epilogue: Epilogue<'k>,
        job: &Job<'_, 'k>,
        sums: &mut Accumulator<'k>,
        normalisers: PerRow<Val<'k, f32>>,
    ) {
        let Epilogue { first_row, first_column } = epilogue;
        epilogue.write_out(job, sums, normalisers, |rows| {
            let rows = rows.pack(self.kernel.dtype);
            let Some(staging) = self.staging else {
                return job.call.common.out.store_packed(&rows, job.places(first_row), first_column);
            };
            // TMA leaves out the rows past a tensor's end, but refuses to start before its beginning.
            let corner @ [_, query, ..] = self.map.corner(job, first_row, WARP_ROWS);
            query.kernel().if_(query.ge(0).uniform(), || staging.send(&rows, self.map.map, &corner));
        });
        sums.fill(0..sums.columns(), 0.0);
    }

    /// Keeps the block, and so its shared memory, alive until the last copy has read it.
    pub(super) fn finish(self) {
        if let Some(staging) = self.staging {
            staging.drain();
        }
    }
}
