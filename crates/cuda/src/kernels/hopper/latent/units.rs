//! How tiles are numbered where the work is balanced, and under `indices`.
//!
//! A *unit* is the tiles that meet the same keys and are taken at once: the same queries, in some packs of a KV head's
//! heads. The producer stands still while it finds a job, so nothing here divides.

use heedful_ptx::{Val, arguments};

use super::KEYS;
use crate::kernels::forward::{ForwardJob, ForwardParams, Grid};
use crate::kernels::integer::Divisor;
use crate::kernels::schedule::Tile;
use crate::kernels::sequences::Side;

arguments! {
    pub(super) struct Units => UnitsInKernel {
        pub count: i32,
        /// Those in each unit.
        pub packs: Divisor,
        /// The axes of the units, from the innermost: the tiles of a batch entry, the sets of packs, and the KV heads.
        axes: [Divisor; 3],
    }
}

impl Units {
    /// Each has so many `packs`, which divides those of a KV head.
    pub(super) fn new(grid: &Grid, packs: u32) -> Self {
        let axes = [grid.queue.tiles_per_unit, grid.schedule.packs_per_kv_head / packs as i32, grid.schedule.kv_heads];
        let axes = axes.map(|size| Divisor::new(size as u32));
        Self { count: (grid.tiles / packs) as i32, packs: Divisor::new(packs), axes }
    }
}

impl<'k> UnitsInKernel<'k> {
    /// The job of one `pack` of a `unit`, and whether it has rows. Its blocks start at multiples of `alignment`, which is
    /// a power of two.
    pub(super) fn job<'a>(
        &self,
        params: &'a ForwardParams<'k>,
        (unit, pack): (Val<'k, i32>, Val<'k, i32>),
        alignment: Val<'k, i32>,
    ) -> (ForwardJob<'a, 'k>, Val<'k, bool>) {
        let (k, [tiles, sets, kv_heads], schedule) = (unit.kernel(), self.axes, &params.common.schedule);
        let (heads, rank) = tiles.div_rem(unit);
        let (kv_index, set) = sets.div_rem(heads);
        let (entry, kv_head) = kv_heads.div_rem(kv_index);
        let (span, tile) =
            params.batch.find(Side::Queries, entry, tiles.value - 1 - rank, schedule.queries(params.shape));
        let (query, keys) = schedule.reach(&span.sequence, tile, params.shape);
        let (member, first_key) =
            ((set * self.packs.value + pack) << schedule.pack_log2, keys.start & (k.value(0) - alignment));
        let last_key = first_key + ((keys.end - first_key - 1).max(0) & -(KEYS as i32));
        let job =
            ForwardJob { params, tile: Tile { kv_head, member, query, split: k.value(0), first_key, last_key }, span };
        (job, job.has_rows())
    }
}
