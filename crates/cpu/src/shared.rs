//! A slice whose parts belong to different threads.

use std::marker::PhantomData;
use std::{ptr, slice};

pub(crate) struct Shared<'a, T>(*mut [T], PhantomData<&'a mut [T]>);

// SAFETY: the callers of `part` keep threads apart, and only plain numbers are shared.
unsafe impl<T: bytemuck::Pod> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub(crate) fn new(slice: &'a mut [T]) -> Self {
        Self(ptr::from_mut(slice), PhantomData)
    }

    /// # Safety
    /// Nothing else may use these elements while the result lives.
    #[inline(always)]
    pub(crate) unsafe fn part(&self, start: usize, length: usize) -> &'a mut [T] {
        assert!(start + length <= self.0.len());
        // SAFETY: the part is inside the borrowed slice, and the caller's alone.
        unsafe { slice::from_raw_parts_mut(self.0.cast::<T>().add(start), length) }
    }
}
