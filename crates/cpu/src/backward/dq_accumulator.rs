//! The dQ accumulator. Each chunk of keys adds to a block's dQ in turn, which exists only from the first to the last.
//!
//! Chunks take their blocks last first, and skip those that a mask hides. So a chunk's turn has come once every earlier
//! one is past the block.

use std::mem;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use heedful_core::Result;

use super::job::Job;
use crate::scratch::try_with_capacity;

pub(super) struct DqAccumulator<V> {
    state: Mutex<State<V>>,
    changed: Condvar,
}

struct State<V> {
    /// For each block, the dQ of the chunks so far. It is empty if they added nothing.
    blocks: Vec<Vec<V>>,
    /// Each chunk may still add to the blocks below this one.
    ends: Vec<usize>,
    /// So many chunks, from the first on, have no block left.
    finished: usize,
    /// Counted, since a notification is a system call.
    sleepers: usize,
    is_abandoned: bool,
}

impl<V> DqAccumulator<V> {
    pub(super) fn new(job: &Job) -> Result<Self> {
        // The last chunk passes nothing on.
        let passing = job.chunks.count() - 1;
        let count = if passing > 0 { job.blocks.count() } else { 0 };
        let mut blocks = try_with_capacity("the list of blocks of rows", count)?;
        blocks.resize_with(count, Vec::new);
        let mut ends = try_with_capacity("the list of chunks of keys", passing)?;
        ends.extend((0..passing).map(|chunk| job.blocks_seeing(chunk).end));
        let state = State { blocks, ends, finished: 0, sleepers: 0, is_abandoned: false };
        Ok(Self { state: Mutex::new(state), changed: Condvar::new() })
    }

    /// Waits for the dQ of the chunks before this one. There is none if the call has failed.
    pub(super) fn take(&self, block: usize, chunk: usize) -> Option<Vec<V>> {
        let mut state = self.lock();
        state.sleepers += 1;
        let is_early = |state: &mut State<V>| {
            state.ends[state.finished.min(chunk)..chunk].iter().any(|&end| end > block) && !state.is_abandoned
        };
        let mut state = self.changed.wait_while(state, is_early).unwrap_or_else(PoisonError::into_inner);
        state.sleepers -= 1;
        (!state.is_abandoned).then(|| mem::take(&mut state.blocks[block]))
    }

    /// Says that a chunk, which is not the last, is past all blocks from `end` on, and leaves a block's dQ for the
    /// next.
    pub(super) fn advance(&self, chunk: usize, end: usize, passed: Option<(usize, Vec<V>)>) {
        self.change(|state| {
            if let Some((block, dq)) = passed {
                state.blocks[block] = dq;
            }
            state.ends[chunk] = end;
            state.finished += state.ends[state.finished..].iter().take_while(|&&end| end == 0).count();
        });
    }

    pub(super) fn abandon(&self) {
        self.change(|state| state.is_abandoned = true);
    }

    fn change(&self, change: impl FnOnce(&mut State<V>)) {
        let mut state = self.lock();
        change(&mut state);
        if state.sleepers > 0 {
            drop(state);
            self.changed.notify_all();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State<V>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
