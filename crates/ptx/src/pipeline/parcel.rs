//! Room for one array at a time, which a warp has TMA bring for others to read.

use super::stages::{Cursor, Stages};
use crate::instruction::{Global, Mbarrier, Shared};
use crate::{Kernel, Val};

/// Like a ring's sidecar, where most of the ring's stages need none.
#[derive(Clone, Copy)]
pub struct Parcel<'k> {
    start: Val<'k, Shared>,
    bytes: u32,
    stages: Stages<'k>,
}

/// One warp's end of a [`Parcel`]. It only loads, or only opens.
pub struct ParcelEnd<'k> {
    parcel: Parcel<'k>,
    cursor: Cursor<'k>,
}

/// A [`Parcel`] that has come, and stays until each reading warp has released it.
#[must_use = "a parcel that is never released stops its writer"]
pub struct OpenParcel<'k> {
    /// Where it lies.
    pub start: Val<'k, Shared>,
    empty: Mbarrier<'k>,
}

impl<'k> Parcel<'k> {
    /// Of a multiple of 16 `bytes`. [`Kernel::publish_barriers`] must come before the first use.
    #[track_caller]
    pub fn new(k: &'k Kernel, bytes: u32, reading_warps: u32) -> Self {
        Self { start: k.shared(bytes, 16), bytes, stages: Stages::new(k, 1, 1, reading_warps) }
    }

    /// This warp's end.
    #[track_caller]
    pub fn end(self) -> ParcelEnd<'k> {
        ParcelEnd { parcel: self, cursor: self.stages.cursor(0, 1) }
    }
}

impl<'k> ParcelEnd<'k> {
    /// Waits for room, and starts to load the next.
    #[track_caller]
    pub fn load(&self, from: Val<'k, Global>) {
        let (full, Parcel { start, bytes, .. }) = (self.cursor.next_empty().full, self.parcel);
        start.kernel().one_lane(|| {
            full.arrive_expecting(bytes);
            from.load_bulk(bytes, start, full);
        });
    }

    /// Waits for the next.
    #[track_caller]
    pub fn open(&self) -> OpenParcel<'k> {
        OpenParcel { start: self.parcel.start, empty: self.cursor.next_full().empty }
    }
}

impl OpenParcel<'_> {
    /// Says that this warp is done with it. As with a [lease](super::Lease::release), what it has read must have reached
    /// a product or a store.
    #[track_caller]
    pub fn release(self) {
        let k = self.start.kernel();
        k.sync_warp();
        self.empty.arrive_if(k.elect());
    }
}
