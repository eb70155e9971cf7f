//! From the sums of each warp to the tile's result: first within a block, then within its cluster.
//!
//! The unit is a *segment*: 128 channels of one row, which a warp takes with a [`Share`] in each lane. The segments are
//! dealt round the blocks of the cluster, and each block is sent every block's share of its own.

use heedful_ptx::Val;
use heedful_ptx::instruction::{Shared, WARP_THREADS};
use heedful_ptx::pipeline::Inbox;
use heedful_ptx::tile::{Accumulator, PerRow, WARP_ROWS};

use super::Decode;
use super::order::LARGEST_CLUSTER;
use crate::kernels::forward::Job;
use crate::kernels::integer::Integer;
use crate::kernels::share::{Destination, Share};
use crate::kernels::softmax::Total;

const SEGMENT_CHANNELS: u32 = 4 * WARP_THREADS;
const SUMS_BYTES: i32 = 4 * SEGMENT_CHANNELS as i32;
const TOTAL_BYTES: i32 = 8;
/// A segment in the inbox: its sums and then its total, aligned.
const LETTER_BYTES: i32 = SUMS_BYTES + 16;

pub(super) struct Join<'a, 'k> {
    kernel: &'a Decode,
    job: Job<'a, 'k>,
    /// The stages of the first warp. Each warp leaves its sums in its own.
    rooms: Val<'k, Shared>,
    room_bytes: u32,
    inbox: Inbox<'k>,
}

impl<'a, 'k> Join<'a, 'k> {
    pub(super) fn reserve(kernel: &'a Decode, job: Job<'a, 'k>, rooms: Val<'k, Shared>, room_bytes: u32) -> Self {
        // The segments, rounded up to a multiple of the blocks.
        let letters = WARP_ROWS * kernel.v_width.div_ceil(SEGMENT_CHANNELS) + LARGEST_CLUSTER - 1;
        let inbox = Inbox::reserve(rooms.kernel(), letters * LETTER_BYTES as u32);
        let join = Self { kernel, job, rooms, room_bytes, inbox };
        assert!(WARP_ROWS * join.pitch() as u32 <= room_bytes, "a warp's stages cannot hold its sums");
        join
    }

    /// Comes early, so that no block waits for another to start.
    pub(super) fn prepare(&self) {
        let k = self.rooms.kernel();
        let blocks = k.blocks_in_cluster();
        k.if_(blocks.gt(1).uniform(), || self.inbox.open(self.own_segments() * blocks * (SUMS_BYTES + TOTAL_BYTES)));
    }

    pub(super) fn finish(&self, room: Val<'k, Shared>, totals: PerRow<Total<'k>>, sums: &Accumulator<'k>) {
        let k = room.kernel();
        let (blocks, rank, warps) = (k.blocks_in_cluster(), k.rank_in_cluster(), self.kernel.tiling.warps as i32);
        self.leave(room, totals, sums);
        k.sync_block();

        k.if_(blocks.eq(1).uniform(), || {
            k.for_(k.warp_index()..self.segments(), warps, |segment| self.write(segment, self.of_block(segment)));
        })
        .otherwise(|| {
            self.inbox.connect();
            k.for_(k.warp_index()..self.segments(), warps, |segment| {
                let (Share { total, sums }, (slot, owner)) = (self.of_block(segment), segment.div_rem(blocks));
                let letter = (slot * blocks + rank) * LETTER_BYTES;
                self.inbox.send(owner, letter + k.lane() * 16, sums);
                k.if_(k.lane().eq(0), || self.inbox.send(owner, letter + SUMS_BYTES, [total.base, total.sum]));
            });
            k.for_(k.warp_index()..self.own_segments(), warps, |slot| {
                self.write(slot * blocks + rank, self.of_cluster(slot));
            });
        });
    }

    /// Each row is followed by its total.
    fn leave(&self, room: Val<'k, Shared>, totals: PerRow<Total<'k>>, sums: &Accumulator<'k>) {
        let k = room.kernel();
        for (nth, row) in Accumulator::rows_of_thread(k).into_iter().enumerate() {
            k.if_(row.lt(self.rows()), || {
                let start = room.offset(row * self.pitch());
                let own = start.offset(Accumulator::first_column_of_thread(k) * 4);
                for (eighth, &pair) in (0..).zip(sums.row(nth).as_chunks::<2>().0) {
                    own.offset(32 * eighth).store_vector(pair);
                }
                let Total { base, sum } = totals[nth];
                start.offset(self.row_bytes()).store_vector_if(Accumulator::leads_row(k), [base, sum]);
            });
        }
    }

    fn of_block(&self, segment: Val<'k, i32>) -> Share<'k> {
        let (row, column) = self.locate(segment);
        let first = self.rooms.offset(row * self.pitch());
        // Lanes past a narrow row's end repeat its start.
        let own = first.offset((column & (self.kernel.v_width as i32 - 1)) * 4);
        let of_warp = |warp: u32| {
            let further = (warp * self.room_bytes) as i32;
            let [base, sum] = first.offset(further + self.row_bytes()).load_vector();
            Share { total: Total { base, sum }, sums: own.offset(further).load_vector() }
        };
        Share::join(&Vec::from_iter((0..self.kernel.tiling.warps).map(of_warp)), &self.job.call.common.ending)
    }

    fn of_cluster(&self, slot: Val<'k, i32>) -> Share<'k> {
        let (k, blocks) = (slot.kernel(), slot.kernel().blocks_in_cluster());
        let first = self.inbox.receive().offset(slot * blocks * LETTER_BYTES);
        let of_block = |rank: i32| {
            let letter = first.offset(rank * LETTER_BYTES);
            Share::load_if(blocks.gt(rank), letter.offset(SUMS_BYTES), letter.offset(k.lane() * 16))
        };
        Share::join(&Vec::from_iter((0..LARGEST_CLUSTER as i32).map(of_block)), &self.job.call.common.ending)
    }

    /// To the output or, if other clusters have more of the keys, to the workspace.
    fn write(&self, segment: Val<'k, i32>, share: Share<'k>) {
        let (Job { call, tile, .. }, (row, column)) = (self.job, self.locate(segment));
        let (common, place) = (&call.common, self.job.place(row));
        let (number, exists) = (common.order.number(place.index), place.exists & column.lt(common.out.columns));
        self.job.whole_or_split(
            || {
                let (head, row) = (call.sinks.then_some(place.index[2]), common.out.row(place.index));
                share.finish(
                    &common.ending,
                    self.kernel.dtype.into(),
                    Destination { number, head, row, column, exists },
                );
            },
            |splits| splits.write_share(splits.share(number, tile.split), exists, column, share),
        );
    }

    /// A segment's row, and this lane's first channel.
    fn locate(&self, segment: Val<'k, i32>) -> (Val<'k, i32>, Val<'k, i32>) {
        let per_row = self.segments_per_row();
        (
            segment >> per_row.ilog2() as i32,
            (segment & (per_row - 1)) * SEGMENT_CHANNELS as i32 + segment.kernel().lane() * 4,
        )
    }

    /// Those up to the last that may exist.
    fn rows(&self) -> Val<'k, i32> {
        (self.job.span.sequence.q_len << self.job.call.common.schedule.pack_log2).min(WARP_ROWS as i32)
    }

    fn segments(&self) -> Val<'k, i32> {
        self.rows() * self.segments_per_row()
    }

    fn own_segments(&self) -> Val<'k, i32> {
        let k = self.rooms.kernel();
        (self.segments() + k.blocks_in_cluster() - 1 - k.rank_in_cluster()) / k.blocks_in_cluster()
    }

    fn segments_per_row(&self) -> i32 {
        self.kernel.v_width.div_ceil(SEGMENT_CHANNELS) as i32
    }

    fn row_bytes(&self) -> i32 {
        4 * self.kernel.v_width as i32
    }

    /// The gap holds the total, and puts the rows that are written at once in different banks.
    fn pitch(&self) -> i32 {
        self.row_bytes() + 32
    }
}
