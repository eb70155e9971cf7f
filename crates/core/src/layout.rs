//! Where a tensor's elements lie, relative to its first.

use std::ops::Range;

use crate::{DType, Error, Result};

/// The dtype, shape and strides of a `[batch, length, heads, head_dim]` tensor.
///
/// Strides count elements, and may be zero or negative. Every byte offset of a layout fits in an `isize`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    dtype: DType,
    shape: [usize; 4],
    strides: [isize; 4],
}

impl Layout {
    /// A dense layout whose last axis varies fastest.
    #[inline]
    pub fn contiguous(dtype: DType, shape: [usize; 4]) -> Result<Self> {
        let mut strides = [0; 4];
        let mut next = 1isize;
        for (stride, &size) in strides.iter_mut().zip(&shape).rev() {
            *stride = next;
            next = next.saturating_mul(isize::try_from(size).unwrap_or(isize::MAX));
        }
        Self::strided(dtype, shape, strides)
    }

    /// A layout with any strides.
    #[inline]
    pub fn strided(dtype: DType, shape: [usize; 4], strides: [isize; 4]) -> Result<Self> {
        let fits = |elements: Option<usize>| elements.is_some_and(|n| n <= isize::MAX as usize / dtype.size());
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
        let reach = shape.iter().zip(strides).try_fold(1usize, |reach, (&size, stride)| {
            reach.checked_add(size.saturating_sub(1).checked_mul(stride.unsigned_abs())?)
        });
        if !fits(count) || !fits(reach) {
            return Err(Error::TooLarge { shape });
        }
        Ok(Self { dtype, shape, strides })
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// `[batch, length, heads, head_dim]`.
    #[inline]
    pub fn shape(&self) -> [usize; 4] {
        self.shape
    }

    /// The step along each axis, in elements.
    #[inline]
    pub fn strides(&self) -> [isize; 4] {
        self.strides
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether any axis has size zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The same memory with the two middle axes exchanged: `bhld` seen as `blhd`, or back.
    #[must_use]
    #[inline]
    pub fn transposed(mut self) -> Self {
        self.shape.swap(1, 2);
        self.strides.swap(1, 2);
        self
    }

    /// How many elements `index` lies past element `[0, 0, 0, 0]`.
    #[inline]
    pub fn offset(&self, index: [usize; 4]) -> isize {
        index.iter().zip(self.strides).map(|(&at, stride)| at as isize * stride).sum()
    }

    /// The smallest range of offsets that holds every element.
    #[inline]
    pub fn span(&self) -> Range<isize> {
        if self.is_empty() {
            return 0..0;
        }
        let ends = self.shape.iter().zip(self.strides).map(|(&size, stride)| (size - 1) as isize * stride);
        ends.fold(0..1, |span, end| span.start + end.min(0)..span.end + end.max(0))
    }
}
