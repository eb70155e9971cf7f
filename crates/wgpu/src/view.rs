//! Tensors in wgpu's buffers.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use heedful_core::{DType, Error, Layout, Result, Sealed, Tensor, View};
use wgpu::{Buffer, BufferUsages};

/// A tensor in a storage buffer, which it keeps alive. Any number of inputs and outputs may share one buffer.
#[derive(Clone, Debug)]
pub struct BufferView {
    buffer: Buffer,
    offset: u64,
    layout: Layout,
}

impl BufferView {
    /// Describes the tensor whose element `[0, 0, 0, 0]` starts `offset` bytes into `buffer`.
    ///
    /// Shaders read whole words, so only the buffer's first multiple of 4 bytes can hold elements.
    pub fn new(buffer: &Buffer, offset: u64, layout: Layout) -> Result<Self> {
        if !buffer.usage().contains(BufferUsages::STORAGE) {
            return Err(Error::Needs { given: "a tensor's buffer", needed: "the usage STORAGE" });
        }
        let (dtype, span) = (layout.dtype(), layout.span());
        let size = dtype.size() as u64;
        let (first, held) = (offset / size, buffer.size() / 4 * 4 / size);
        let is_inside = |end: isize| first.checked_add_signed(end as i64).is_some_and(|end| end <= held);
        if !layout.is_empty() && !offset.is_multiple_of(size) {
            return Err(Error::Misaligned { dtype, address: offset });
        }
        if !(layout.is_empty() || is_inside(span.start) && is_inside(span.end)) {
            let (shape, strides) = (layout.shape(), layout.strides());
            return Err(Error::OutOfBounds { shape, strides, offset: first as usize, held: held as usize });
        }
        Ok(Self { buffer: buffer.clone(), offset, layout })
    }

    /// Describes `len` adjacent elements as the last axis alone.
    pub fn vector(buffer: &Buffer, offset: u64, dtype: DType, len: usize) -> Result<Self> {
        Self::new(buffer, offset, Layout::contiguous(dtype, [1, 1, 1, len])?)
    }

    /// The buffer that holds it.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }

    /// The smallest part of the buffer that holds every element.
    pub(crate) fn bytes(&self) -> Range<u64> {
        let (span, size) = (self.layout.span(), self.layout.dtype().size() as i64);
        let at = |element: isize| self.offset.wrapping_add_signed(element as i64 * size);
        at(span.start)..at(span.end)
    }

    /// Another tensor in the same buffer, which starts at our element `first`.
    pub(crate) fn part(&self, first: [usize; 4], shape: [usize; 4]) -> Result<Self> {
        let skipped = self.layout.offset(first) * self.layout.dtype().size() as isize;
        let layout = Layout::strided(self.layout.dtype(), shape, self.layout.strides())?;
        Self::new(&self.buffer, self.offset.wrapping_add_signed(skipped as i64), layout)
    }

    pub(crate) fn with_layout(&self, layout: Layout) -> Result<Self> {
        Self::new(&self.buffer, self.offset, layout)
    }

    /// The address and length of an output that must be a dense vector of this dtype.
    pub(crate) fn as_dense_vector(&self, name: &'static str, dtype: DType) -> Result<(u64, usize)> {
        let (layout, len) = (self.layout, self.layout.len());
        if layout.dtype() != dtype {
            return Err(Error::DType { tensor: name, given: layout.dtype(), expected: dtype.to_string() });
        }
        if layout.shape() != [1, 1, 1, len] || len > 1 && layout.strides()[3] != 1 {
            return Err(Error::Needs { given: name, needed: "to be a dense vector" });
        }
        Ok((self.address(), len))
    }
}

impl Sealed for BufferView {}

impl Tensor for BufferView {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    /// A made-up address, by which overlaps are found: wgpu tells no real one, so each buffer is hashed to a place of
    /// its own among 2⁶³ bytes.
    fn address(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.buffer.hash(&mut hasher);
        (hasher.finish() >> 1 & !0xFF).wrapping_add(0x100).wrapping_add(self.offset)
    }

    fn on_host(&self) -> Option<View<'_>> {
        None
    }
}
