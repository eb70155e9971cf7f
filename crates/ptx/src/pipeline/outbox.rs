//! Accumulators on their way to sums in global memory, by way of a *courier*: a warp that does all the waiting.

use super::stages::{Cursor, Stages};
use crate::instruction::{Global, Shared, WARPGROUP_WARPS, Warp};
use crate::tile::{Accumulator, Adder};
use crate::{Kernel, Val, Var};

/// What a counter says where parcels come in any order: that the first is being written, and that it has been.
const CLAIMED: i32 = 1;
const WRITTEN: i32 = 2;

/// Where a parcel goes. The first to come is stored, so the sums need no clearing, and the others are added.
pub struct Destination<'k> {
    /// The sums.
    pub sums: Val<'k, Global>,
    /// It starts at zero, and stays so if no parcel comes.
    pub counter: Val<'k, Global>,
    /// How many parcels go first, if their order is fixed.
    pub ahead: Option<Val<'k, i32>>,
}

/// Room for a *parcel* from each warpgroup: some accumulators, [end to end](Accumulator::end_to_end).
#[derive(Clone, Copy)]
pub struct Outbox<'k> {
    parcels: Val<'k, Shared>,
    bytes: u32,
    stages: Stages<'k>,
}

impl<'k> Outbox<'k> {
    /// A parcel has so many `columns` in all. [`Kernel::publish_barriers`] must come before the first use.
    #[track_caller]
    pub fn new(k: &'k Kernel, columns: u32, groups: u32) -> Self {
        let bytes = WARPGROUP_WARPS * Adder::bytes(columns);
        Self { parcels: k.shared(groups * bytes, 128), bytes, stages: Stages::new(k, groups, WARPGROUP_WARPS, 1) }
    }

    /// The end of a consumer's `warp`.
    #[track_caller]
    pub fn sender(self, warp: Warp<'k>) -> Dispatch<'k> {
        Dispatch { room: self.room(warp.group), warp: warp.in_group }
    }

    /// The end of the warp that delivers a `group`'s parcels.
    #[track_caller]
    pub fn courier(self, group: Val<'k, i32>) -> Courier<'k> {
        let k = group.kernel();
        Courier { room: self.room(group), last: k.var(Global(0)), is_awaited: k.var(false) }
    }

    #[track_caller]
    fn room(self, group: Val<'k, i32>) -> Room<'k> {
        Room {
            parcel: self.parcels.offset(group * self.bytes as i32),
            bytes: self.bytes,
            cursor: self.stages.only(group),
        }
    }
}

/// One warpgroup's part of an [`Outbox`].
struct Room<'k> {
    parcel: Val<'k, Shared>,
    bytes: u32,
    cursor: Cursor<'k>,
}

/// The end of an [`Outbox`] that a warp fills.
pub struct Dispatch<'k> {
    room: Room<'k>,
    warp: Val<'k, i32>,
}

impl<'k> Dispatch<'k> {
    /// Waits for room, and leaves this warp's rows of a parcel there.
    #[track_caller]
    pub fn send(&self, parts: &[Accumulator<'k>]) {
        let (k, Room { parcel, bytes, cursor }) = (self.warp.kernel(), &self.room);
        let columns = parts.iter().map(Accumulator::columns).sum();
        assert_eq!(WARPGROUP_WARPS * Adder::bytes(columns), *bytes, "the parts must fill the room");
        let stage = cursor.next_empty();
        Accumulator::end_to_end(parts, self.warp).for_each(|(part, start)| part.stage_raw(parcel.offset(start)));
        k.fence_async_proxy();
        k.sync_warp();
        stage.full.arrive_if(k.elect());
    }
}

/// The end of an [`Outbox`] that a warp empties.
pub struct Courier<'k> {
    room: Room<'k>,
    /// The counter of the parcel that is on its way, or null.
    last: Var<'k, Global>,
    /// Whether others wait for that parcel.
    is_awaited: Var<'k, bool>,
}

impl<'k> Courier<'k> {
    /// Starts to take the next parcel to its destination. Call [`finish`](Self::finish) after the last.
    #[track_caller]
    pub fn deliver(&self, Destination { sums, counter, ahead }: Destination<'k>) {
        let (k, Room { parcel, bytes, cursor }) = (sums.kernel(), &self.room);
        let turn = k.var(0);
        k.one_lane(|| {
            // On an H100 this takes 600 cycles, in which the last parcel leaves.
            turn.set(counter.signals());
            self.pass_turn();
            if let Some(ahead) = ahead {
                k.if_(turn.get().lt(ahead), || counter.wait_for_signals(ahead));
                turn.set(ahead);
            }
        });
        cursor.next_full();
        k.one_lane(|| {
            // Only a parcel that is ready may claim the first turn. Else two CTAs could wait for each other.
            if ahead.is_none() {
                k.if_(turn.get().eq(0), || turn.set(counter.fetch_max(CLAIMED)));
                k.if_(turn.get().eq(CLAIMED), || counter.wait_for_signals(k.value(WRITTEN)));
            }
            let is_first = turn.get().eq(0);
            k.fence_global_proxies();
            k.if_(is_first, || sums.store_bulk(*bytes, *parcel)).otherwise(|| sums.add_bulk(*bytes, *parcel));
            k.commit_stores();
            self.last.set(counter);
            self.is_awaited.set(if ahead.is_some() { k.value(true) } else { is_first });
        });
    }

    /// Sees the last parcel off.
    #[track_caller]
    pub fn finish(self) {
        self.room.parcel.kernel().one_lane(|| self.pass_turn());
    }

    /// Frees the room of the parcel that is on its way, if one is, and tells those who wait when it has arrived.
    #[track_caller]
    fn pass_turn(&self) {
        let (k, last) = (self.room.parcel.kernel(), self.last.get());
        k.wait_until_stores_have_read();
        self.room.cursor.first_empty().arrive_if(last.is_given());
        k.if_(self.is_awaited.get(), || last.signal_after_stores());
    }
}
