//! Cutting the tiles of the last wave into pieces, where they would leave much of the chip idle.
//!
//! Each piece has a run of the tile's blocks. All but the last leave their dK and dV in the workspace, in f32. The last is
//! drawn after them, and so can wait for them and add them to its own.

use heedful_core::Result;
use heedful_ptx::instruction::Global;
use heedful_ptx::tile::{Accumulator, Adder, WARP_ROWS};
use heedful_ptx::{Val, arguments};

use crate::plan::PlanBuilder;

/// What writing a piece's gradients costs on an H100, and what adding them does, in steps of the main loop.
const PIECE_COST: usize = 2;

/// Of pieces. It bounds the workspace.
const MOST_WAVES: usize = 3;

arguments! {
    pub(crate) struct Pieces => PiecesInKernel {
        /// Whole tiles and pieces, together.
        pub jobs: i32,
        whole_tiles: i32,
        /// Of each of the others.
        count: i32,
        sums: Global,
        /// For each of those, how many warps have left their sums.
        counters: Global,
    }
}

impl Pieces {
    /// For so many `tiles` of `keys` and `channels` of dK and dV. They are cut only if all meet the same number of
    /// `blocks`, each in so many `heads`.
    pub(super) fn plan(
        builder: &mut PlanBuilder<'_>,
        tiles: i32,
        (blocks, heads): (Option<usize>, usize),
        [keys, channels]: [u32; 2],
    ) -> Result<Self> {
        let (ctas, blocks) = (builder.card.multiprocessors as usize, blocks.unwrap_or(0));
        let left = tiles as usize % ctas;
        let time = |count: usize| {
            (left * count).div_ceil(ctas) * (blocks.div_ceil(count) * heads + PIECE_COST) + count * PIECE_COST
        };
        let count = (1..=(MOST_WAVES * ctas).checked_div(left).unwrap_or(1)).min_by_key(|&it| time(it)).unwrap_or(1);
        // On an H100 a saving of under 5% is not seen, since the busy multiprocessors get the idle ones' power.
        let is_worth_it = 20 * (time(1) - time(count)) >= (tiles as usize / ctas * blocks * heads).max(1);
        let count = if is_worth_it { count } else { 1 };
        let cut = if count > 1 { left } else { 0 };
        Ok(Self {
            jobs: tiles + (cut * (count - 1)) as i32,
            whole_tiles: tiles - cut as i32,
            count: count as i32,
            sums: Global(builder.reserve::<f32>((cut * (count - 1)) as u128 * u128::from(keys * channels))?),
            counters: Global(builder.zeros(cut)?),
        })
    }
}

impl<'k> PiecesInKernel<'k> {
    /// The number of a job's tile, and its number among all pieces, which is negative if it has the whole.
    pub(super) fn find(&self, job: Val<'k, i32>) -> (Val<'k, i32>, Val<'k, i32>) {
        let piece = job - self.whole_tiles;
        (piece.lt(0).select(job, self.whole_tiles + piece / self.count), piece)
    }

    /// The first and the number of a `piece`'s blocks, from those of its tile.
    pub(super) fn narrow(&self, piece: Val<'k, i32>, blocks: [Val<'k, i32>; 2]) -> [Val<'k, i32>; 2] {
        let (k, [first, count]) = (piece.kernel(), blocks);
        let own = blocks.map(|it| k.var(it));
        k.if_(piece.ge(0).uniform(), || {
            let most = (count + self.count - 1) / self.count;
            let before = (piece % self.count * most).min(count);
            own[0].set(first + before);
            own[1].set((count - before).min(most));
        });
        own.map(|it| it.get())
    }

    /// Passes on the `gradients` of a `warp`, among those of a tile of `keys`, or takes those of the other pieces. Returns
    /// whether it then has the whole tile's.
    pub(super) fn join(
        &self,
        piece: Val<'k, i32>,
        (warp, keys): (Val<'k, i32>, u32),
        mut gradients: [&mut Accumulator<'k>; 2],
    ) -> Val<'k, bool> {
        let (k, warps, others) = (piece.kernel(), (keys / WARP_ROWS) as i32, self.count - 1);
        let [dk_bytes, dv_bytes] = gradients.each_ref().map(|it| Adder::bytes(it.columns()));
        let has_whole = k.var(true);
        k.if_(piece.ge(0).uniform(), || {
            let (tile, nth) = (piece / self.count, piece % self.count);
            let counter = self.counters.offset(tile.widen() * 4);
            let places = |nth: Val<'k, i32>| {
                let start = ((tile * others + nth) * warps + warp).cast::<u32>().mul_wide(dk_bytes + dv_bytes);
                [0, dk_bytes].map(|bytes| self.sums.offset(start).offset(i64::from(bytes)))
            };
            has_whole.set(nth.eq(others));
            k.if_(has_whole.get().uniform(), || {
                counter.wait_for_signals(others * warps);
                k.for_(k.value(0)..others, 1, |nth| {
                    gradients.iter_mut().zip(places(nth)).for_each(|(gradient, from)| gradient.add_raw(from));
                });
            })
            .otherwise(|| {
                gradients.iter().zip(places(nth)).for_each(|(gradient, to)| gradient.store_raw(to));
                counter.signal_for_warp();
            });
        });
        has_whole.get()
    }
}
