//! Values that are made once and kept for the life of the process, as the kernels compiled from them are.

use std::collections::HashSet;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::{LazyLock, Mutex, PoisonError};

/// A handle that is as cheap to copy, compare and hash as a pointer.
pub struct Interned<T: 'static>(&'static (u64, T));

pub(super) struct Pool<T: 'static>(LazyLock<Mutex<HashSet<&'static (u64, T)>>>);

impl<T: Eq + Hash> Pool<T> {
    pub(super) const fn new() -> Self {
        Self(LazyLock::new(Mutex::default))
    }

    pub(super) fn intern(&self, value: T) -> Interned<T> {
        let mut hasher = DefaultHasher::new();
        value.hash(&mut hasher);
        let (entry, mut pool) = ((hasher.finish(), value), self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let kept = pool.get(&entry).copied().unwrap_or_else(|| Box::leak(Box::new(entry)));
        pool.insert(kept);
        Interned(kept)
    }
}

impl<T> Interned<T> {
    /// A hash of the value that is the same in each process, for the name of a kernel.
    pub fn fingerprint(self) -> u64 {
        self.0.0
    }

    /// The value.
    pub fn get(self) -> &'static T {
        &self.0.1
    }
}

impl<T> Deref for Interned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.get()
    }
}

impl<T> Clone for Interned<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Interned<T> {}

impl<T> PartialEq for Interned<T> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl<T> Eq for Interned<T> {}

impl<T> Hash for Interned<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.fingerprint().hash(state);
    }
}

impl<T> fmt::Debug for Interned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.fingerprint())
    }
}
