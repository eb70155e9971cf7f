//! Warpgroups that take turns.

use crate::instruction::{WARP_THREADS, WARPGROUP_WARPS};
use crate::{Kernel, Val};

/// The one that hands the turn over, and the one that takes it.
const THREADS: u32 = 2 * WARPGROUP_WARPS * WARP_THREADS;

/// A token that goes round the warpgroups in order. Holding it while starting products keeps them out of step, so
/// that the tensor cores work for one while the others do arithmetic.
pub struct Turns<'k> {
    is_first: Val<'k, bool>,
    own: Val<'k, i32>,
    next: Val<'k, i32>,
}

impl<'k> Turns<'k> {
    /// Joins as `player` of `players`, which must all take the same number of turns. Player 0 starts.
    #[track_caller]
    pub fn new(k: &'k Kernel, player: Val<'k, i32>, players: u32) -> Self {
        let first = k.reserve_named_barriers(players) as i32;
        let is_last = player.eq(players as i32 - 1);
        let turns =
            Self { is_first: player.eq(0), own: player + first, next: is_last.select(first, player + (first + 1)) };
        k.if_(is_last.uniform(), || turns.pass());
        turns
    }

    /// Waits for this warpgroup's turn.
    #[track_caller]
    pub fn take(&self) {
        self.own.kernel().sync_named(self.own, THREADS);
    }

    /// Ends this warpgroup's turn.
    #[track_caller]
    pub fn pass(&self) {
        self.own.kernel().arrive_named(self.next, THREADS);
    }

    /// Takes the token out of play, so that no barrier is left half arrived at.
    #[track_caller]
    pub fn finish(self) {
        self.own.kernel().if_(self.is_first.uniform(), || self.take());
    }
}
