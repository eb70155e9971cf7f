//! A circular queue of small messages, from one warp to many.

use super::stages::{Cursor, Stages};
use crate::instruction::Shared;
use crate::{Kernel, Val};

/// Messages of a few integers, each of which every reading warp receives.
#[derive(Clone, Copy)]
pub struct Mailbox<'k> {
    slots: Val<'k, Shared>,
    words: usize,
    stages: Stages<'k>,
}

impl<'k> Mailbox<'k> {
    /// Room for `slots` unread messages of `words`. [`Kernel::publish_barriers`] must come before the first use.
    #[track_caller]
    pub fn new(k: &'k Kernel, slots: u32, words: usize, reading_warps: u32) -> Self {
        Self { slots: k.shared(slots * slot_bytes(words), 16), words, stages: Stages::new(k, slots, 1, reading_warps) }
    }

    /// The length of a message.
    pub fn words(&self) -> usize {
        self.words
    }

    #[track_caller]
    fn slot(&self, index: Val<'k, i32>) -> Val<'k, Shared> {
        self.slots.offset(index * slot_bytes(self.words) as i32)
    }

    /// The writing end, for one whole warp.
    #[track_caller]
    pub fn sender(self) -> Sender<'k> {
        Sender { mailbox: self, cursor: self.stages.cursor(0, 1) }
    }

    /// A reading end.
    #[track_caller]
    pub fn receiver(self) -> Receiver<'k> {
        Receiver { mailbox: self, cursor: self.stages.cursor(0, 1) }
    }
}

/// Aligned so that the assembler can move four words at once.
fn slot_bytes(words: usize) -> u32 {
    (4 * words as u32).next_multiple_of(16)
}

/// The writing end of a [`Mailbox`].
pub struct Sender<'k> {
    mailbox: Mailbox<'k>,
    cursor: Cursor<'k>,
}

impl<'k> Sender<'k> {
    /// Waits for a free slot, and posts a message on which all lanes agree.
    #[track_caller]
    pub fn send(&self, message: &[Val<'k, i32>]) {
        assert_eq!(message.len(), self.mailbox.words);
        let k = self.mailbox.slots.kernel();
        let stage = self.cursor.next_empty();
        let slot = self.mailbox.slot(stage.index);
        let elected = k.elect();
        k.if_(elected, || {
            for (index, &word) in message.iter().enumerate() {
                slot.offset(4 * index as i32).store(word);
            }
        });
        stage.full.arrive_if(elected);
    }
}

/// A reading end of a [`Mailbox`].
pub struct Receiver<'k> {
    mailbox: Mailbox<'k>,
    cursor: Cursor<'k>,
}

impl<'k> Receiver<'k> {
    /// Waits for the next message.
    #[track_caller]
    pub fn receive(&self) -> Vec<Val<'k, i32>> {
        let k = self.mailbox.slots.kernel();
        let stage = self.cursor.next_full();
        let slot = self.mailbox.slot(stage.index);
        let message = (0..self.mailbox.words as i32).map(|index| slot.offset(4 * index).load()).collect();
        k.sync_warp();
        stage.empty.arrive_if(k.elect());
        message
    }
}
