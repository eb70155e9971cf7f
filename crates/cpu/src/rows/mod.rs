//! Reading the rows of a strided tensor into f32 vectors, and writing them back.

mod any;
mod cache;
mod records;

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use heedful_core::{Layout, MAX_HEAD_DIM, Scalar, Tensor, View, ViewMut};

pub(crate) use self::any::{AnySource, AnyTarget, with_typed};
pub(crate) use self::cache::{Cache, with_cache};
pub(crate) use self::records::{RecordSource, RecordTarget};
use crate::simd::{MAX_LANES, Simd, Stored};

/// How far ahead of a column of stores their lines are fetched. It was measured on Zen 5.
const ROWS_AHEAD: usize = 32;

/// `[batch, position, head]`.
pub(crate) type RowIndex = [usize; 3];

/// Where the rows of a tensor of `T` lie.
#[derive(Clone, Copy)]
struct Grid<T> {
    first: *const T,
    shape: [usize; 4],
    strides: [isize; 4],
}

// SAFETY: a grid is only arithmetic on an address; its owners say who may read and write there.
unsafe impl<T> Sync for Grid<T> {}

impl<T: Scalar> Grid<T> {
    #[inline]
    fn new(first: *const u8, layout: &Layout) -> Self {
        assert_eq!(layout.dtype(), T::DTYPE);
        Self { first: first.cast(), shape: layout.shape(), strides: layout.strides() }
    }

    /// Some of the channels of every row.
    #[inline(always)]
    fn part(mut self, channels: Range<usize>) -> Self {
        assert!(channels.start <= channels.end && channels.end <= self.shape[3]);
        self.first = self.first.wrapping_offset(channels.start as isize * self.strides[3]);
        self.shape[3] = channels.len();
        self
    }

    /// So many positions and heads from `first` on, as a tensor of one batch entry.
    #[inline(always)]
    fn patch(self, first @ [_, position, head]: RowIndex, positions: usize, heads: usize) -> Self {
        assert!(position + positions <= self.shape[1] && head + heads <= self.shape[2]);
        Self { first: self.row(first), shape: [1, positions, heads, self.shape[3]], ..self }
    }

    #[inline(always)]
    fn row(&self, [batch, position, head]: RowIndex) -> *const T {
        assert!(batch < self.shape[0] && position < self.shape[1] && head < self.shape[2]);
        let [per_batch, per_position, per_head, _] = self.strides;
        self.first
            .wrapping_offset(batch as isize * per_batch + position as isize * per_position + head as isize * per_head)
    }

    /// Whether a row's channels lie side by side.
    #[inline(always)]
    fn is_dense(&self) -> bool {
        self.strides[3] == 1
    }

    /// The addresses of a row, or of only its first element if its channels lie apart.
    #[inline(always)]
    fn addresses(&self, at: RowIndex) -> Range<usize> {
        let start = self.row(at).addr();
        start..start + size_of::<T>() * if self.is_dense() { self.shape[3] } else { 1 }
    }
}

/// An input.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a, T>(Grid<T>, PhantomData<&'a [T]>);

impl<'a, T: Stored> Source<'a, T> {
    #[inline]
    pub(crate) fn new(view: &View<'a>) -> Self {
        Self(Grid::new(view.as_ptr(), view.layout()), PhantomData)
    }

    #[inline(always)]
    fn part(&self, channels: Range<usize>) -> Self {
        Self(self.0.part(channels), PhantomData)
    }

    /// As [`Grid::patch`].
    #[inline(always)]
    pub(crate) fn patch(&self, first: RowIndex, positions: usize, heads: usize) -> Self {
        Self(self.0.patch(first, positions, heads), PhantomData)
    }

    /// Where its first row starts.
    #[inline(always)]
    pub(crate) fn as_ptr(&self) -> *const T {
        self.0.first
    }

    #[inline(always)]
    pub(crate) fn width(&self) -> usize {
        self.0.shape[3]
    }

    #[inline(always)]
    pub(crate) fn addresses(&self, at: RowIndex) -> Range<usize> {
        self.0.addresses(at)
    }

    /// The bytes from a row to the one that is so many positions and heads further on.
    #[inline(always)]
    pub(crate) fn distance(&self, positions: usize, heads: isize) -> isize {
        let elements = (positions as isize).wrapping_mul(self.0.strides[1]);
        elements.wrapping_add(heads.wrapping_mul(self.0.strides[2])).wrapping_mul(size_of::<T>() as isize)
    }

    /// Whether a row's channels lie side by side.
    #[inline(always)]
    pub(crate) fn is_dense(&self) -> bool {
        self.0.is_dense()
    }

    /// A row, if it [is dense](Self::is_dense).
    #[inline(always)]
    pub(crate) fn row(&self, at: RowIndex) -> Option<&'a [T]> {
        // SAFETY: `row` checks the index, and these channels are adjacent elements of the borrowed view.
        self.is_dense().then(|| unsafe { slice::from_raw_parts(self.0.row(at), self.width()) })
    }

    #[inline(always)]
    fn element(&self, at: RowIndex, channel: usize) -> T {
        // SAFETY: `part` and `row` check the index.
        unsafe { *self.0.part(channel..channel + 1).row(at) }
    }

    /// What loaded elements are still to be multiplied by.
    #[inline(always)]
    pub(crate) fn scale(&self) -> f32 {
        T::SCALE
    }

    /// Copies a row as it is, and fills the rest of `to` with zeros.
    #[inline(always)]
    pub(crate) fn copy<S: Simd>(&self, at: RowIndex, to: &mut [T]) {
        let Some(row) = self.row(at) else {
            to.fill(T::zeroed());
            return (0..self.width()).for_each(|channel| to[channel] = self.element(at, channel));
        };
        let (whole, tail) = row.split_at(row.len() / S::LANES * S::LANES);
        for (from, to) in whole.chunks_exact(S::LANES).zip(to.chunks_exact_mut(S::LANES)) {
            to.copy_from_slice(from);
        }
        if let rest @ [_, ..] = &mut to[whole.len()..] {
            rest.fill(T::zeroed());
            rest[..tail.len()].copy_from_slice(tail);
        }
    }

    /// Converts a row into every `step`th vector of `to`, filling the last one with zeros.
    #[inline(always)]
    pub(crate) fn widen<S: Simd>(&self, simd: S, at: RowIndex, to: &mut [S::Vector], step: usize) {
        let Some(row) = self.row(at) else { return self.gather(simd, at, to, step) };
        let whole = row.chunks_exact(S::LANES);
        if let tail @ [_, ..] = whole.remainder() {
            to[whole.len() * step] = T::load_first(simd, tail);
        }
        for (index, channels) in whole.enumerate() {
            to[index * step] = T::load(simd, channels);
        }
    }

    /// Likewise with each position of a [patch](Self::patch), whose rows go `per_row` vectors apart. The loop is short
    /// enough for the misses of many rows to overlap.
    #[inline(always)]
    pub(crate) fn widen_all<S: Simd>(&self, simd: S, to: &mut [S::Vector], [per_row, step]: [usize; 2]) {
        let ([_, rows, _, width], whole) = (self.0.shape, self.width() / S::LANES);
        if !self.is_dense() {
            for row in 0..rows {
                self.gather(simd, [0, row, 0], &mut to[row * per_row..], step);
            }
            return;
        }
        let first = self.0.row([0; 3]);
        assert!((rows - 1) * per_row + (width.div_ceil(S::LANES) - 1) * step < to.len());
        for row in 0..rows {
            // SAFETY: it is a row of the patch, whose channels are adjacent, and the assertion covers its vectors.
            unsafe {
                let from = slice::from_raw_parts(first.offset(row as isize * self.0.strides[1]), width);
                for (index, channels) in from.chunks_exact(S::LANES).enumerate() {
                    *to.get_unchecked_mut(row * per_row + index * step) = T::load(simd, channels);
                }
                if let tail @ [_, ..] = &from[whole * S::LANES..] {
                    *to.get_unchecked_mut(row * per_row + whole * step) = T::load_first(simd, tail);
                }
            }
        }
    }

    /// Converts a row whose channels lie apart.
    #[inline(always)]
    fn gather<S: Simd>(self, simd: S, at: RowIndex, to: &mut [S::Vector], step: usize) {
        simd.enter(
            #[inline(always)]
            move || {
                for index in 0..self.width().div_ceil(S::LANES) {
                    let mut gathered = [T::zeroed(); MAX_LANES];
                    for (element, channel) in gathered[..S::LANES].iter_mut().zip(index * S::LANES..self.width()) {
                        *element = self.element(at, channel);
                    }
                    to[index * step] = T::load(simd, &gathered);
                }
            },
        );
    }
}

/// Room for one row of any head, on the stack.
#[repr(align(64))]
pub(crate) struct RowBuffer([f32; Self::WIDTH]);

impl RowBuffer {
    pub(crate) const WIDTH: usize = MAX_HEAD_DIM.next_multiple_of(MAX_LANES);

    pub(crate) const fn new() -> Self {
        Self([0.0; Self::WIDTH])
    }

    /// The vectors that hold `width` channels.
    #[inline(always)]
    pub(crate) fn vectors<S: Simd>(&mut self, width: usize) -> &mut [S::Vector] {
        &mut bytemuck::cast_slice_mut(&mut self.0)[..width.div_ceil(S::LANES)]
    }
}

/// An output, whose rows several threads write.
pub(crate) struct Target<'a, T>(Grid<T>, PhantomData<&'a mut [T]>);

impl<'a, T: Stored> Target<'a, T> {
    pub(crate) fn new(mut view: ViewMut<'a>) -> Self {
        Self(Grid::new(view.as_mut_ptr(), view.layout()), PhantomData)
    }

    #[inline(always)]
    pub(crate) fn addresses(&self, at: RowIndex) -> Range<usize> {
        self.0.addresses(at)
    }

    #[inline(always)]
    fn part(&self, channels: Range<usize>) -> Self {
        Self(self.0.part(channels), PhantomData)
    }

    /// So many positions of one head from `first` on, as a tensor of their own.
    #[inline(always)]
    pub(crate) fn patch(&self, first: RowIndex, positions: usize) -> Self {
        Self(self.0.patch(first, positions, 1), PhantomData)
    }

    #[inline(always)]
    pub(crate) fn width(&self) -> usize {
        self.0.shape[3]
    }

    /// Fills a row with zeros.
    ///
    /// # Safety
    /// No other thread may be using that row's elements.
    pub(crate) unsafe fn clear(&self, at: RowIndex) {
        let first = self.0.row(at).cast_mut();
        if self.0.is_dense() {
            // SAFETY: these channels are adjacent elements that only this thread uses.
            return unsafe { first.write_bytes(0, self.0.shape[3]) };
        }
        for channel in 0..self.0.shape[3] {
            // SAFETY: the channel is below the width, so this is an element of that row.
            unsafe { first.offset(channel as isize * self.0.strides[3]).write(T::zeroed()) };
        }
    }

    /// Rounds `row * factor` into a row.
    ///
    /// # Safety
    /// No other thread may be using that row's elements.
    #[inline(always)]
    pub(crate) unsafe fn narrow<S: Simd>(&self, simd: S, at: RowIndex, row: &[S::Vector], factor: f32) {
        let (first, factor) = (self.0.row(at).cast_mut(), simd.splat(factor));
        if self.0.is_dense() {
            // SAFETY: `row` checks the index, and these channels are adjacent elements that only this thread uses.
            let mut whole = unsafe { slice::from_raw_parts_mut(first, self.0.shape[3]) }.chunks_exact_mut(S::LANES);
            for (channels, &vector) in (&mut whole).zip(row) {
                T::store(simd, channels, simd.mul(vector, factor));
            }
            if let tail @ [_, ..] = whole.into_remainder() {
                T::store_first(simd, tail, simd.mul(row[self.0.shape[3] / S::LANES], factor));
            }
            return;
        }
        for (index, &vector) in row.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { self.scatter(simd, first, index, simd.mul(vector, factor)) };
        }
    }

    /// Rounds `column * factor` into one vector of channels at some `positions` of its first head.
    ///
    /// # Safety
    /// No other thread may be using those elements.
    #[inline(always)]
    pub(crate) unsafe fn narrow_column<S: Simd, const N: usize>(
        &self,
        simd: S,
        positions: Range<usize>,
        index: usize,
        column: [S::Vector; N],
        factor: f32,
    ) {
        let (count, factor, left) =
            (positions.len(), simd.splat(factor), self.width().saturating_sub(index * S::LANES));
        let first = self.0.patch([0, positions.start, 0], count, 1).first.cast_mut();
        let row = |nth: usize| first.wrapping_offset(nth as isize * self.0.strides[1]);
        assert!(left > 0);
        // A store that misses holds up those behind it.
        for nth in 0..N.min(S::LANES) {
            simd.prefetch(row(nth + ROWS_AHEAD).wrapping_add(index * S::LANES).addr());
        }
        // SAFETY: `patch` checks the positions, and `left` channels of each start at this vector.
        unsafe {
            let channels = |nth, length| slice::from_raw_parts_mut(row(nth).add(index * S::LANES), length);
            if !self.0.is_dense() {
                for (nth, vector) in (0..count).zip(column) {
                    self.scatter(simd, row(nth), index, simd.mul(vector, factor));
                }
            } else if left >= S::LANES {
                for nth in 0..N {
                    if nth < count {
                        T::store(simd, channels(nth, S::LANES), simd.mul(column[nth], factor));
                    }
                }
            } else {
                for nth in 0..N {
                    if nth < count {
                        T::store_first(simd, channels(nth, left), simd.mul(column[nth], factor));
                    }
                }
            }
        }
    }

    /// Rounds the vector number `index` of a row whose channels lie apart.
    ///
    /// # Safety
    /// `row` must be the start of a row that no other thread is using.
    #[inline(always)]
    unsafe fn scatter<S: Simd>(&self, simd: S, row: *mut T, index: usize, vector: S::Vector) {
        let mut rounded = [T::zeroed(); MAX_LANES];
        T::store(simd, &mut rounded, vector);
        for (&element, channel) in rounded[..S::LANES].iter().zip(index * S::LANES..self.width()) {
            // SAFETY: the channel is below the width, so this is an element of that row.
            unsafe { row.offset(channel as isize * self.0.strides[3]).write(element) };
        }
    }
}

impl Target<'_, f32> {
    /// # Safety
    /// No other thread may be using that element.
    pub(crate) unsafe fn set(&self, at: RowIndex, channel: usize, value: f32) {
        // SAFETY: `part` and `row` check the index.
        unsafe { self.0.part(channel..channel + 1).row(at).cast_mut().write(value) };
    }
}
