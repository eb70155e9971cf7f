//! A circular queue of small messages, from one warp to many.

use super::stages::{Cursor, Stages};
use crate::instruction::Shared;
use crate::{Kernel, Val};

/// Messages of `N` integers, each of which every reading warp receives.
#[derive(Clone, Copy)]
pub struct Mailbox<'k, const N: usize> {
    slots: Val<'k, Shared>,
    stages: Stages<'k>,
}

impl<'k, const N: usize> Mailbox<'k, N> {
    /// Aligned so that the assembler can move four words at once.
    const SLOT_BYTES: u32 = (4 * N as u32).next_multiple_of(16);

    /// Room for `slots` unread messages. [`Kernel::publish_barriers`] must come before the first use.
    #[track_caller]
    pub fn new(k: &'k Kernel, slots: u32, reading_warps: u32) -> Self {
        Self { slots: k.shared(slots * Self::SLOT_BYTES, 16), stages: Stages::new(k, slots, reading_warps) }
    }

    /// The writing end, for one whole warp.
    #[track_caller]
    pub fn sender(self) -> Sender<'k, N> {
        Sender { slots: self.slots, cursor: self.stages.cursor(0, 1) }
    }

    /// A reading end.
    #[track_caller]
    pub fn receiver(self) -> Receiver<'k, N> {
        Receiver { slots: self.slots, cursor: self.stages.cursor(0, 1) }
    }
}

/// The writing end of a [`Mailbox`].
pub struct Sender<'k, const N: usize> {
    slots: Val<'k, Shared>,
    cursor: Cursor<'k>,
}

impl<'k, const N: usize> Sender<'k, N> {
    /// Waits for a free slot, and posts a message on which all lanes agree.
    #[track_caller]
    pub fn send(&self, message: [Val<'k, i32>; N]) {
        let k = self.slots.kernel();
        let stage = self.cursor.next_empty();
        let slot = self.slots.offset(stage.index * Mailbox::<N>::SLOT_BYTES as i32);
        let elected = k.elect();
        k.if_(elected, || {
            for (index, word) in message.into_iter().enumerate() {
                slot.offset(4 * index as i32).store(word);
            }
        });
        stage.full.arrive_if(elected);
    }
}

/// A reading end of a [`Mailbox`].
pub struct Receiver<'k, const N: usize> {
    slots: Val<'k, Shared>,
    cursor: Cursor<'k>,
}

impl<'k, const N: usize> Receiver<'k, N> {
    /// Waits for the next message.
    #[track_caller]
    pub fn receive(&self) -> [Val<'k, i32>; N] {
        let k = self.slots.kernel();
        let stage = self.cursor.next_full();
        let slot = self.slots.offset(stage.index * Mailbox::<N>::SLOT_BYTES as i32);
        let message = std::array::from_fn(|index| slot.offset(4 * index as i32).load());
        k.sync_warp();
        stage.empty.arrive_if(k.elect());
        message
    }
}
