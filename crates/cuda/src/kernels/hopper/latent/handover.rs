//! A tile in two parts, of which one CTA starts from the other's result, so that nothing is left to combine.
//!
//! The part that follows is its CTA's first job, and the one that opens the tile is its CTA's last. So if the tile is no
//! longer than a share, the one has ended before the other starts. It also has the lower CTA, which is dispatched sooner
//! and never waits before it has handed over.

use heedful_ptx::instruction::{Global, WARP_THREADS, WARPGROUP_WARPS};
use heedful_ptx::tile::Accumulator;
use heedful_ptx::{Val, arguments};

use super::{HALF, ROWS};
use crate::kernels::parts::PartsInKernel;
use crate::kernels::softmax::SoftmaxStats;

/// The bytes of O that a warp holds, and those that it moves at once.
const WARP_BYTES: u32 = ROWS / WARPGROUP_WARPS * HALF * 4;
const STEP_BYTES: u32 = WARP_THREADS * 16;

const VALUE_WARPS: u32 = 2 * WARPGROUP_WARPS;

arguments! {
    pub(super) struct Signals => SignalsInKernel {
        /// For each CTA, how many of its warps have handed over. Null if all parts are to be combined.
        pub counts: Global,
    }
}

#[derive(Clone, Copy)]
pub(super) struct Handover<'k> {
    pub signals: SignalsInKernel<'k>,
    pub parts: PartsInKernel<'k>,
}

impl<'k> Handover<'k> {
    /// Leaves a warp's O as it lies in the registers. The statistics have been left, by a warp that it has heard from.
    pub(super) fn give(&self, o: &[Accumulator<'k>; 2]) {
        let (k, cta) = (self.signals.counts.kernel(), self.signals.counts.kernel().cta());
        o.iter().zip(self.addresses(cta)).for_each(|(o, addresses)| o.write_raw(&addresses));
        k.sync_warp();
        k.one_lane(|| self.count(cta).signal());
    }

    pub(super) fn take(&self, o: &mut [Accumulator<'k>; 2]) {
        for (o, addresses) in o.iter_mut().zip(self.addresses(self.await_giver())) {
            let given = Accumulator::read_raw(&addresses);
            o.update(|element, _| given.get(element));
        }
    }

    /// The statistics of the tile's `rows`, each if it exists. One warpgroup calls it, well ahead of those that take O.
    pub(super) fn take_stats(&self, rows: [(Val<'k, i32>, Val<'k, bool>); 2]) -> [SoftmaxStats<'k>; 2] {
        const LINE_BYTES: u32 = 128;
        let (giver, threads) = (self.await_giver(), WARPGROUP_WARPS * WARP_THREADS);
        let own = (giver.kernel().thread() & (threads as i32 - 1)) * LINE_BYTES as i32;
        let first = self.parts.following_o(giver).offset(own.widen());
        for byte in (0..VALUE_WARPS * WARP_BYTES).step_by((threads * LINE_BYTES) as usize) {
            first.offset(i64::from(byte)).prefetch_if(giver.kernel().value(true));
        }
        rows.map(|(row, exists)| self.parts.following_stats(giver, row, exists))
    }

    fn await_giver(&self) -> Val<'k, i32> {
        let (k, giver) = (self.signals.counts.kernel(), self.signals.counts.kernel().cta() + self.parts.cta_step);
        self.count(giver).wait_for_signals(k.value(VALUE_WARPS as i32));
        giver
    }

    fn count(&self, cta: Val<'k, i32>) -> Val<'k, Global> {
        self.signals.counts.offset(cta.widen() * 4)
    }

    /// Those of this warp's two accumulators, in what a `cta` leaves.
    fn addresses(&self, cta: Val<'k, i32>) -> [Vec<Val<'k, Global>>; 2] {
        let warp = cta.kernel().thread() >> WARP_THREADS.ilog2() as i32 & (VALUE_WARPS as i32 - 1);
        let first = self.parts.following_o(cta).offset((warp * WARP_BYTES as i32).widen());
        [0, WARP_BYTES / 2].map(|start| {
            (start..start + WARP_BYTES / 2)
                .step_by(STEP_BYTES as usize)
                .map(|byte| first.offset(i64::from(byte)))
                .collect()
        })
    }
}
