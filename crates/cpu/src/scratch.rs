//! Working memory that each thread keeps from call to call.
//!
//! It holds whatever the last call left there, NaNs included, so nothing that reaches a result is read before it is
//! written.

use std::cell::Cell;
use std::thread::LocalKey;

use bytemuck::Pod;
use heedful_core::{Error, Result, try_filled};

pub(crate) const CACHE_LINE: usize = 64;

type Store = LocalKey<Cell<Vec<u8>>>;

thread_local! {
    /// The tiles of the task that a thread is running.
    pub(crate) static TILES: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    /// The partial results of a call that a thread has made.
    pub(crate) static PARTIALS: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Lends `body` buffers of the given sizes in bytes, each starting on a cache line.
pub(crate) fn with_buffers<const N: usize>(
    store: &'static Store,
    sizes: [usize; N],
    body: impl FnOnce([Buffer<'_>; N]) -> Result<()>,
) -> Result<()> {
    // Taken out rather than borrowed: a watcher or a stolen rayon job may start another call on this thread.
    let mut memory = store.try_with(Cell::take).unwrap_or_default();
    let needed = CACHE_LINE + total(sizes);
    if memory.len() < needed {
        drop(memory);
        memory = try_filled("the CPU kernel's working memory", 0, needed)?;
    }
    let misalignment = memory.as_ptr().addr().wrapping_neg() % CACHE_LINE;
    let result = body(Buffer(&mut memory[misalignment..]).split(sizes));
    // A thread that is exiting has nowhere to keep it.
    let _ = store.try_with(|store| store.set(memory));
    result
}

/// The bytes of a buffer that [splits](Buffer::split) into these.
pub(crate) fn total<const N: usize>(sizes: [usize; N]) -> usize {
    sizes.iter().map(|size| size.next_multiple_of(CACHE_LINE)).sum()
}

/// `Vec::with_capacity`, but an error where that would abort.
pub(crate) fn try_with_capacity<T>(what: &'static str, capacity: usize) -> Result<Vec<T>> {
    let (mut vector, bytes) = (Vec::new(), capacity as u128 * size_of::<T>() as u128);
    vector.try_reserve_exact(capacity).map_err(|_| Error::OutOfMemory { what, bytes })?;
    Ok(vector)
}

/// Aligned memory of no type yet.
pub(crate) struct Buffer<'a>(&'a mut [u8]);

impl<'a> Buffer<'a> {
    pub(crate) fn split<const N: usize>(mut self, sizes: [usize; N]) -> [Self; N] {
        sizes.map(|size| {
            let own = self.0.split_off_mut(..size.next_multiple_of(CACHE_LINE)).expect("there is room for the total");
            Self(&mut own[..size])
        })
    }

    pub(crate) fn typed<T: Pod>(self) -> &'a mut [T] {
        bytemuck::cast_slice_mut(self.0)
    }
}
