//! From a step's indices to the elements of a tensor.

use std::slice;

use heedful_core::Layout;
use heedful_core::expr::resolve_index;

use super::operations::{Operand, Operands};
use super::program::Run;
use crate::simd::Simd;

/// Where the elements lie that one row of a tile names. Each is inside the tensor.
pub(super) enum Elements<'a> {
    /// One for all keys.
    Same(isize),
    /// The first key's, and the stride to the next.
    Spaced(isize, isize),
    Listed(&'a [isize]),
}

/// Its size, its stride and its index.
type Axis<S> = (usize, isize, Operand<S>);

/// Finds the elements of a step whose first four operands are indices.
pub(super) struct Indexer<'a, S: Simd> {
    /// Those whose index varies, but for the run's.
    axes: [Axis<S>; 4],
    /// The first of those do not vary along the keys, and the others up to `count` do.
    of_rows: usize,
    count: usize,
    /// The run's axis, with the step of its index.
    run: Option<(Axis<S>, i32)>,
    /// What the other axes add.
    base: isize,
    /// One for each key.
    offsets: &'a mut [isize],
}

impl<'a, S: Simd> Indexer<'a, S> {
    #[inline(always)]
    pub(super) fn new(
        all: &Operands<S, impl Fn(usize) -> Operand<S>>,
        layout: &Layout,
        run: Option<Run>,
        offsets: &'a mut [isize],
    ) -> Self {
        let axes = [(0, 0, all.to); 4];
        let mut it = Self { axes, of_rows: 0, count: 0, run: None, base: 0, offsets };
        for (nth, (size, stride)) in layout.shape().into_iter().zip(layout.strides()).enumerate() {
            let axis @ (.., index) = (size, stride, (all.from)(nth));
            if size == 1 || stride == 0 {
                continue;
            } else if let Some(run) = run.filter(|run| usize::from(run.axis) == nth) {
                it.run = Some((axis, if run.falls { -1 } else { 1 }));
            } else if index.per_row == 0 && index.per_column == 0 {
                // SAFETY: every step has a row.
                it.base += resolve_index(unsafe { indices(index, 0, 1)[0] }, size) as isize * stride;
            } else {
                (it.axes[it.count], it.count) = (axis, it.count + 1);
                if index.per_column == 0 {
                    it.axes.swap(it.of_rows, it.count - 1);
                    it.of_rows += 1;
                }
            }
        }
        it
    }

    #[inline(always)]
    pub(super) fn keys(&self) -> usize {
        self.offsets.len()
    }

    /// # Safety
    /// The step must have this row.
    #[inline(always)]
    pub(super) unsafe fn row(&mut self, row: usize) -> Elements<'_> {
        // SAFETY: the caller's promise, and an index that varies along the keys has each of them.
        let (keys, indices) = (self.offsets.len(), |index, count| unsafe { indices(index, row, count) });
        let mut base = self.base;
        for &(size, stride, index) in &self.axes[..self.of_rows] {
            base += resolve_index(indices(index, 1)[0], size) as isize * stride;
        }
        if let Some(((size, stride, index), step)) = self.run {
            let first = indices(index, 1)[0];
            let ends = [i64::from(first), i64::from(first) + i64::from(step) * (keys as i64 - 1)];
            let from_end = if first < 0 { size as i64 } else { 0 };
            if ends.iter().all(|end| (0..size as i64).contains(&(end + from_end))) {
                return Elements::Spaced(base + (ends[0] + from_end) as isize * stride, step as isize * stride);
            }
            for (key, offset) in self.offsets.iter_mut().enumerate() {
                *offset = base + spaced(first.wrapping_add(step.wrapping_mul(key as i32)), size, stride);
            }
        } else if self.of_rows == self.count {
            return Elements::Same(base);
        } else {
            self.offsets.fill(base);
            for &(size, stride, index) in &self.axes[self.of_rows..self.count] {
                for (offset, &index) in self.offsets.iter_mut().zip(indices(index, keys)) {
                    *offset = offset.wrapping_add(spaced(index, size, stride));
                }
            }
        }
        Elements::Listed(self.offsets)
    }
}

#[inline(always)]
fn spaced(index: i32, size: usize, stride: isize) -> isize {
    (resolve_index(index, size) as isize).wrapping_mul(stride)
}

/// # Safety
/// The operand must have this row, and so many lanes in it.
#[inline(always)]
unsafe fn indices<'a, S: Simd>(index: Operand<S>, row: usize, count: usize) -> &'a [i32] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(index.at([row, 0]).cast(), count) }
}
