//! The blocks that a tile must visit, as bits.
//!
//! A warp looks up 32 blocks at once, a lane for each, and the result is a [`Window`]. The main loop then finds its next
//! block with a count of leading zeros. In a persistent CTA one warp, the *scout*, does that for all the others, and runs
//! some blocks ahead of them so that none waits for its loads.

use heedful_ptx::instruction::WARP_THREADS;
use heedful_ptx::pipeline::{Mailbox, Progress};
use heedful_ptx::{Kernel, Val, Var};

use super::cells::{HIDES_SOME, SHOWS_SOME};

const MAILBOX_SLOTS: u32 = 4;
const WORDS: usize = 4;

/// The blocks that are still to be loaded when the scout draws its next tile. On an H100, 1 to 12 do about as well.
const LEAD: i32 = 4;

/// Blocks in a window.
pub(crate) const WINDOW: i32 = WARP_THREADS as i32;

/// 32 blocks of one tile, the first in the highest bit. One that shows none ends the tile.
pub(crate) struct Window<'k> {
    /// Where the first lies.
    pub first: Var<'k, i32>,
    /// In the backward pass, their head.
    pub head: Var<'k, i32>,
    /// Those that are still to be visited.
    pub shown: Var<'k, u32>,
    /// Those that need more than the plain step.
    pub partial: Var<'k, u32>,
}

/// Moves a window on to a tile's next that shows some block, if there is one.
pub(crate) type Windows<'a, 'k> = dyn Fn(&Window<'k>) + 'a;

impl<'k> Window<'k> {
    /// One that shows none.
    pub(crate) fn new(k: &'k Kernel) -> Self {
        Self { first: k.var(0), head: k.var(0), shown: k.var(0), partial: k.var(0) }
    }

    /// Which of a window's blocks this lane looks up.
    pub(crate) fn rank_of_lane(k: &'k Kernel) -> Val<'k, i32> {
        k.value(WINDOW - 1) - k.lane()
    }

    /// Takes the `state` of each lane's block, where that `exists`.
    pub(crate) fn gather(&self, exists: Val<'k, bool>, state: Val<'k, u32>) {
        self.shown.set((exists & (state & SHOWS_SOME).ne(0)).in_which_lanes());
        self.partial.set((state & HIDES_SOME).ne(0).in_which_lanes());
    }

    /// Shows only the block at `first`, as partial.
    pub(crate) fn force(&self, first: Val<'k, i32>) {
        self.first.set(first);
        [&self.shown, &self.partial].into_iter().for_each(|bits| bits.set(i32::MIN.cast_unsigned()));
    }

    pub(crate) fn shows_some(&self) -> Val<'k, bool> {
        self.shown.get().ne(0)
    }

    /// Whether there is a next block, and it is not partial.
    pub(crate) fn next_is_plain(&self) -> Val<'k, bool> {
        let (shown, partial) = (self.shown.get(), self.partial.get());
        (shown & !partial).gt(shown & partial)
    }

    /// Removes the next block. Gives its rank, and whether it is partial.
    pub(crate) fn take(&self) -> (Val<'k, i32>, Val<'k, bool>) {
        let rank = self.shown.get().leading_zeros();
        self.shown.set(self.shown.get() & (rank.kernel().value(i32::MAX.cast_unsigned()) >> rank));
        (rank, (self.partial.get() << rank).cast::<i32>().lt(0))
    }
}

/// How the scout's windows reach the other warps of its CTA.
#[derive(Clone, Copy)]
pub(crate) struct WindowQueue<'k> {
    k: &'k Kernel,
    mailbox: Mailbox<'k>,
    /// Of the warp that loads blocks.
    pub loaded: Progress<'k>,
}

impl<'k> WindowQueue<'k> {
    pub(crate) fn new(k: &'k Kernel, readers: u32) -> Self {
        Self { k, mailbox: Mailbox::new(k, MAILBOX_SLOTS, WORDS, readers), loaded: Progress::new(k) }
    }

    /// The scout's end, which sends all of a tile's windows. It returns when all but a few of their blocks have been
    /// loaded: any sooner, and the scout would draw a tile that another CTA could start first.
    pub(crate) fn sender(self) -> impl Fn(&Windows<'_, 'k>) {
        let (k, sender, due) = (self.k, self.mailbox.sender(), self.k.var(-LEAD));
        move |windows| {
            let (window, has_more) = (Window::new(k), k.var(true));
            k.while_(
                || has_more.get().uniform(),
                || {
                    window.shown.set(0);
                    windows(&window);
                    due.set(due.get() + window.shown.get().count_ones());
                    let Window { first, head, shown, partial } = &window;
                    sender.send(&[first.get(), head.get(), shown.get().cast(), partial.get().cast()]);
                    has_more.set(window.shows_some());
                },
            );
            self.loaded.wait_for(due.get());
        }
    }

    /// Another warp's end.
    pub(crate) fn receiver(self) -> Box<Windows<'k, 'k>> {
        let receiver = self.mailbox.receiver();
        Box::new(move |window| {
            // The assembler then knows the words to be uniform.
            let words: Vec<_> = receiver.receive().into_iter().map(|word| word.of_first_lane()).collect();
            window.first.set(words[0]);
            window.head.set(words[1]);
            window.shown.set(words[2].cast::<u32>());
            window.partial.set(words[3].cast::<u32>());
        })
    }
}
