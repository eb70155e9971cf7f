//! A range in parts of one length, of which the last may be shorter.

use std::ops::Range;

use super::intersect;

#[derive(Clone, Debug)]
pub(crate) struct Parts {
    pub whole: Range<usize>,
    pub length: usize,
}

impl Parts {
    #[inline]
    pub(crate) fn of(whole: Range<usize>, length: usize) -> Self {
        Self { whole, length }
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.whole.len().div_ceil(self.length)
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> Range<usize> {
        self.span(index..index + 1)
    }

    /// Some parts together.
    #[inline]
    pub(crate) fn span(&self, indices: Range<usize>) -> Range<usize> {
        self.whole.start + indices.start * self.length..self.whole.end.min(self.whole.start + indices.end * self.length)
    }

    /// The parts that have anything in common with `range`, of which there is at least one.
    #[inline]
    pub(crate) fn touching(&self, range: &Range<usize>) -> Range<usize> {
        let range = intersect(range, &self.whole);
        (range.start - self.whole.start) / self.length..(range.end - self.whole.start).div_ceil(self.length)
    }
}
