//! Warpgroups that take turns.

use crate::instruction::{WARP_THREADS, WARPGROUP_WARPS};
use crate::{Kernel, Val};

/// The one that hands the turn over, and the one that takes it.
const THREADS: u32 = 2 * WARPGROUP_WARPS * WARP_THREADS;

/// A token that goes round the warpgroups in order. Holding it while starting products keeps them out of step, so
/// that the tensor cores work for one while the others do arithmetic. For a single warpgroup it is nothing.
pub struct Turns<'k>(Option<Seat<'k>>);

struct Seat<'k> {
    is_first: Val<'k, bool>,
    own: Val<'k, i32>,
    next: Val<'k, i32>,
}

impl<'k> Turns<'k> {
    /// Joins as `player` of `players`, which must all take the same number of turns. Player 0 starts.
    #[track_caller]
    pub fn new(k: &'k Kernel, player: Val<'k, i32>, players: u32) -> Self {
        if players == 1 {
            return Self(None);
        }
        let first = k.reserve_named_barriers(players) as i32;
        let is_last = player.eq(players as i32 - 1);
        let next = is_last.select(first, player + (first + 1));
        let turns = Self(Some(Seat { is_first: player.eq(0), own: player + first, next }));
        k.if_(is_last.uniform(), || turns.pass());
        turns
    }

    /// Waits for this warpgroup's turn.
    #[track_caller]
    pub fn take(&self) {
        if let Some(Seat { own, .. }) = self.0 {
            own.kernel().sync_named(own, THREADS);
        }
    }

    /// Ends this warpgroup's turn.
    #[track_caller]
    pub fn pass(&self) {
        if let Some(Seat { next, .. }) = self.0 {
            next.kernel().arrive_named(next, THREADS);
        }
    }

    /// Takes the token out of play, so that no barrier is left half arrived at.
    #[track_caller]
    pub fn finish(self) {
        if let Some(Seat { is_first, .. }) = self.0 {
            is_first.kernel().if_(is_first.uniform(), || self.take());
        }
    }
}
