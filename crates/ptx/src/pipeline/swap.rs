//! Values that the two CTAs of a cluster trade, warp with warp, again and again.

use crate::instruction::{Mbarrier, Scalar, Shared, WARP_THREADS};
use crate::tile::{Accumulator, Element};
use crate::{Kernel, Val, Var};

/// The words that a lane moves with one instruction.
const VECTOR: usize = 4;

/// Before each warp's message, for its two barriers. It keeps the message aligned to the banks.
const HEADER_BYTES: u32 = 128;

/// For each of some warps, room for one message from its *twin*: the same warp of the other CTA.
#[derive(Clone, Copy)]
pub struct Swap<'k> {
    start: Val<'k, Shared>,
    words: u32,
}

/// One warp's end of a [`Swap`].
pub struct SwapEnd<'k> {
    room: Swap<'k>,
    parity: Var<'k, i32>,
}

/// One message each way. A warp first sends its own, and then receives the twin's.
#[must_use = "a CTA must outlive the messages that it is sent"]
pub struct Trade<'k> {
    room: Swap<'k>,
    parity: Val<'k, i32>,
}

impl<'k> Swap<'k> {
    /// A message has `words` from each lane, a multiple of 4. [`Kernel::meet_cluster`] must come before the first use.
    #[track_caller]
    pub fn new(k: &'k Kernel, warps: u32, words: u32) -> Self {
        let swap = Self { start: k.shared(warps * (HEADER_BYTES + message_bytes(words)), HEADER_BYTES), words };
        k.if_(k.thread().eq(0), || {
            for room in (0..warps as i32).map(|warp| swap.nth(k.value(warp))) {
                room.full().init(1);
                room.invited().init(1);
            }
        });
        swap
    }

    /// The end of the `nth` warp.
    #[track_caller]
    pub fn end(self, nth: Val<'k, i32>) -> SwapEnd<'k> {
        SwapEnd { room: self.nth(nth), parity: nth.kernel().var(0) }
    }

    #[track_caller]
    fn nth(self, warp: Val<'k, i32>) -> Self {
        Self { start: self.start.offset(warp * (HEADER_BYTES + message_bytes(self.words)) as i32), ..self }
    }

    /// Says that the twin's message has come.
    fn full(self) -> Mbarrier<'k> {
        Mbarrier(self.start)
    }

    /// Says that the twin has room for this warp's.
    #[track_caller]
    fn invited(self) -> Mbarrier<'k> {
        Mbarrier(self.start.offset(Mbarrier::BYTES as i32))
    }

    /// Where this lane's first vector lies.
    #[track_caller]
    fn of_lane(self) -> Val<'k, Shared> {
        self.start.offset(self.start.kernel().lane() * (4 * VECTOR) as i32 + HEADER_BYTES as i32)
    }
}

fn message_bytes(words: u32) -> u32 {
    4 * WARP_THREADS * words
}

impl<'k> SwapEnd<'k> {
    /// Lets the twin send its next message. It comes once before each [`next`](Self::next), and the sooner the better.
    ///
    /// What was last received must have reached a branch, a product or a store by now: on an H100 this overtakes loads.
    #[track_caller]
    pub fn invite(&self) {
        let k = self.room.start.kernel();
        k.sync_warp();
        let elected = k.elect();
        self.room.full().arrive_expecting_if(elected, message_bytes(self.room.words));
        self.room.invited().in_cta(k.rank_in_cluster() ^ 1).arrive_if(elected);
    }

    /// Waits for the twin's invitation.
    #[track_caller]
    pub fn next(&self) -> Trade<'k> {
        let parity = self.parity.get();
        self.parity.set(parity ^ 1);
        self.room.invited().wait(parity);
        Trade { room: self.room, parity }
    }
}

impl<'k> Trade<'k> {
    /// Starts to send `values` to the same lane of the twin.
    #[track_caller]
    pub fn send<T: Scalar>(self, values: &[Val<'k, T>]) -> Self {
        assert_eq!(values.len(), self.room.words as usize, "a message must fill its room");
        let twin = self.parity.kernel().rank_in_cluster() ^ 1;
        let (to, full) = (self.room.of_lane().in_cta(twin), self.room.full().in_cta(twin));
        for (word, &vector) in (0..).step_by(VECTOR).zip(values.as_chunks::<VECTOR>().0) {
            to.offset(message_bytes(word) as i32).send_vector(vector, full);
        }
        self
    }

    /// Likewise, for this CTA's part of a sum.
    #[track_caller]
    pub fn send_part(self, part: &Accumulator<'k>) -> Self {
        self.send(&Element::all(part.columns()).map(|element| part.get(element)).collect::<Vec<_>>())
    }

    /// Waits for what the same lane of the twin has sent.
    #[track_caller]
    pub fn receive<T: Scalar>(self) -> Vec<Val<'k, T>> {
        let (from, mut received) = (self.room.of_lane(), Vec::new());
        // Acquiring for the whole cluster would only add the emptying of L1, at every step.
        self.room.full().wait(self.parity);
        for word in (0..self.room.words).step_by(VECTOR) {
            received.extend(from.offset(message_bytes(word) as i32).load_vector::<T, VECTOR>());
        }
        received
    }

    /// Adds the twin's part to the `own` one that was [sent](Self::send_part). Both then hold the same bits.
    #[track_caller]
    pub fn add_to(self, mut own: Accumulator<'k>) -> Accumulator<'k> {
        let mut theirs = self.receive::<f32>().into_iter();
        own.update(|_, own| own + theirs.next().expect("the parts have one size"));
        own
    }
}
