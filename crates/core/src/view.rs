//! Borrowed tensors, on the host and on a GPU.

use std::marker::PhantomData;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::{DType, Element, Error, Layout, Result, Scalar};

/// A [`Layout`] at an address: [`View`], [`ViewMut`], [`DeviceView`], or a view of a wgpu buffer.
pub trait Tensor: sealed::Sealed {
    /// The dtype, shape and strides.
    fn layout(&self) -> &Layout;

    /// The address of element `[0, 0, 0, 0]`.
    fn address(&self) -> u64;

    /// The tensor, if the host can read it.
    #[doc(hidden)]
    fn on_host(&self) -> Option<View<'_>>;

    /// Its address and layout, and nothing else.
    #[doc(hidden)]
    fn place(&self) -> DeviceView {
        DeviceView { address: self.address(), layout: *self.layout() }
    }
}

pub(crate) mod sealed {
    /// Only Heedful's own crates add kinds of tensors.
    pub trait Sealed {}
}

/// A tensor in host memory, borrowed for reading.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    first: *const u8,
    layout: Layout,
    borrow: PhantomData<&'a [u8]>,
}

/// A tensor in host memory, borrowed for writing.
#[derive(Debug)]
pub struct ViewMut<'a> {
    first: *mut u8,
    layout: Layout,
    borrow: PhantomData<&'a mut [u8]>,
}

/// A tensor in a GPU's memory. It borrows nothing: the calls that take one are `unsafe`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceView {
    address: u64,
    layout: Layout,
}

// SAFETY: a `View` is a shared borrow of plain numbers.
unsafe impl Send for View<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for View<'_> {}
// SAFETY: a `ViewMut` is an exclusive borrow of plain numbers.
unsafe impl Send for ViewMut<'_> {}
// SAFETY: nothing safe writes through a `&ViewMut`.
unsafe impl Sync for ViewMut<'_> {}

impl<'a> View<'a> {
    /// Views all of `data` as a dense `[batch, length, heads, head_dim]` tensor.
    pub fn new<T: Scalar>(data: &'a [T], shape: [usize; 4]) -> Result<Self> {
        Self::strided(data, shape, dense_strides(T::DTYPE, shape, data.len())?, 0)
    }

    /// Views `data` as the last axis alone.
    pub fn vector<T: Scalar>(data: &'a [T]) -> Self {
        Self::new(data, [1, 1, 1, data.len()]).expect("a slice holds its own elements")
    }

    /// Views all of `data` as the last two axes alone.
    pub fn matrix<T: Scalar>(data: &'a [T], [rows, columns]: [usize; 2]) -> Result<Self> {
        Self::new(data, [1, 1, rows, columns])
    }

    /// Views `data` with any strides, counted in elements; element `[0, 0, 0, 0]` is `data[offset]`.
    pub fn strided<T: Scalar>(data: &'a [T], shape: [usize; 4], strides: [isize; 4], offset: usize) -> Result<Self> {
        let layout = layout_within(T::DTYPE, shape, strides, offset, data.len())?;
        Ok(Self { first: data.as_ptr().wrapping_add(offset).cast(), layout, borrow: PhantomData })
    }

    /// Views memory that Rust does not own; `first` points at element `[0, 0, 0, 0]`.
    ///
    /// # Safety
    /// For `'a`, every element of `layout` must lie in one allocation, be readable, and not be written by others.
    #[inline]
    pub unsafe fn from_raw_parts(first: *const u8, layout: Layout) -> Result<Self> {
        check_address(first.addr() as u64, &layout)?;
        Ok(Self { first, layout, borrow: PhantomData })
    }

    /// The same memory with the two middle axes exchanged: `bhld` seen as `blhd`, or back.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { layout: self.layout.transposed(), ..self }
    }

    /// Points at element `[0, 0, 0, 0]`.
    pub fn as_ptr(&self) -> *const u8 {
        self.first
    }

    /// One element, widened.
    ///
    /// # Panics
    /// If `index` is outside the shape.
    #[inline]
    pub fn get(&self, index: [usize; 4]) -> f32 {
        let offset = checked_offset(&self.layout, index);
        // SAFETY: the index is inside the layout, whose elements are aligned and readable.
        unsafe {
            match self.layout.dtype() {
                DType::F32 => self.first.cast::<f32>().offset(offset).read(),
                DType::F16 => self.first.cast::<f16>().offset(offset).read().to_f32(),
                DType::BF16 => self.first.cast::<bf16>().offset(offset).read().to_f32(),
                DType::E4M3 => self.first.cast::<F8E4M3>().offset(offset).read().to_f32(),
                DType::E5M2 => self.first.cast::<F8E5M2>().offset(offset).read().to_f32(),
                DType::I32 => self.first.cast::<i32>().offset(offset).read() as f32,
                DType::Bool => (self.first.offset(offset).read() != 0).into(),
            }
        }
    }

    /// [`get`](Self::get), with every bit of an integer.
    #[inline]
    pub(crate) fn get_exactly(&self, index: [usize; 4]) -> f64 {
        if self.layout.dtype() != DType::I32 {
            return self.get(index).into();
        }
        // SAFETY: the index is inside the layout, whose elements are aligned and readable.
        unsafe { self.first.cast::<i32>().offset(checked_offset(&self.layout, index)).read() }.into()
    }

    /// [`get`](Self::get), where an axis of size 1 takes any index.
    #[doc(hidden)]
    #[inline]
    pub fn broadcast(&self, index: [usize; 4]) -> f32 {
        self.get(self.broadcast_index(index))
    }

    /// One element of an i32 tensor, where an axis of size 1 takes any index.
    #[doc(hidden)]
    #[inline]
    pub fn index(&self, index: [usize; 4]) -> i32 {
        assert_eq!(self.layout.dtype(), DType::I32);
        self.get_exactly(self.broadcast_index(index)) as i32
    }

    #[inline]
    fn broadcast_index(&self, index: [usize; 4]) -> [usize; 4] {
        std::array::from_fn(|axis| if self.layout.shape()[axis] == 1 { 0 } else { index[axis] })
    }

    /// One element of an i32 matrix, or in row 0 of a vector.
    #[doc(hidden)]
    #[inline]
    pub fn integer(&self, row: usize, column: usize) -> i32 {
        assert_eq!(self.layout.dtype(), DType::I32);
        self.get_exactly([0, 0, row, column]) as i32
    }
}

impl<'a> ViewMut<'a> {
    /// Views all of `data` as a dense `[batch, length, heads, head_dim]` tensor.
    pub fn new<T: Scalar>(data: &'a mut [T], shape: [usize; 4]) -> Result<Self> {
        Self::strided(data, shape, dense_strides(T::DTYPE, shape, data.len())?, 0)
    }

    /// Views `data` as the last axis alone.
    pub fn vector<T: Scalar>(data: &'a mut [T]) -> Self {
        Self::new(data, [1, 1, 1, data.len()]).expect("a slice holds its own elements")
    }

    /// Views `data` with any strides, counted in elements; element `[0, 0, 0, 0]` is `data[offset]`.
    pub fn strided<T: Scalar>(
        data: &'a mut [T],
        shape: [usize; 4],
        strides: [isize; 4],
        offset: usize,
    ) -> Result<Self> {
        let layout = layout_within(T::DTYPE, shape, strides, offset, data.len())?;
        Ok(Self { first: data.as_mut_ptr().wrapping_add(offset).cast(), layout, borrow: PhantomData })
    }

    /// Views memory that Rust does not own; `first` points at element `[0, 0, 0, 0]`.
    ///
    /// # Safety
    /// For `'a`, every element of `layout` must lie in one allocation, be readable and writable, and not be used by
    /// others. An overlap with the inputs of the call that receives this view is allowed: the call reports it and
    /// writes nothing.
    #[inline]
    pub unsafe fn from_raw_parts(first: *mut u8, layout: Layout) -> Result<Self> {
        check_address(first.addr() as u64, &layout)?;
        Ok(Self { first, layout, borrow: PhantomData })
    }

    /// The same memory with the two middle axes exchanged: `bhld` seen as `blhd`, or back.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { layout: self.layout.transposed(), ..self }
    }

    /// The same view, for a call after which this one is needed again.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut { first: self.first, layout: self.layout, borrow: PhantomData }
    }

    /// Points at element `[0, 0, 0, 0]`.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.first
    }

    /// Rounds `value` into one element.
    ///
    /// # Panics
    /// If `index` is outside the shape.
    #[inline]
    pub fn set(&mut self, index: [usize; 4], value: f64) {
        let offset = checked_offset(&self.layout, index);
        // SAFETY: the index is inside the layout, whose elements are aligned and writable.
        unsafe {
            match self.layout.dtype() {
                DType::F32 => self.first.cast::<f32>().offset(offset).write(Element::from_f64(value)),
                DType::F16 => self.first.cast::<f16>().offset(offset).write(Element::from_f64(value)),
                DType::BF16 => self.first.cast::<bf16>().offset(offset).write(Element::from_f64(value)),
                DType::E4M3 => self.first.cast::<F8E4M3>().offset(offset).write(Element::from_f64(value)),
                DType::E5M2 => self.first.cast::<F8E5M2>().offset(offset).write(Element::from_f64(value)),
                DType::I32 => self.first.cast::<i32>().offset(offset).write(value as i32),
                DType::Bool => self.first.offset(offset).write((value != 0.0).into()),
            }
        }
    }
}

impl DeviceView {
    /// Describes the tensor whose element `[0, 0, 0, 0]` is at the device pointer `address`.
    #[inline]
    pub fn new(address: u64, layout: Layout) -> Result<Self> {
        check_address(address, &layout)?;
        Ok(Self { address, layout })
    }

    /// Describes `len` adjacent elements as the last axis alone.
    pub fn vector(address: u64, dtype: DType, len: usize) -> Result<Self> {
        Self::matrix(address, dtype, [1, len])
    }

    /// Describes a dense matrix as the last two axes alone.
    pub fn matrix(address: u64, dtype: DType, [rows, columns]: [usize; 2]) -> Result<Self> {
        Self::new(address, Layout::contiguous(dtype, [1, 1, rows, columns])?)
    }
}

macro_rules! tensor {
    ($type:ty, $this:ident => $address:expr, $on_host:expr) => {
        impl sealed::Sealed for $type {}

        impl Tensor for $type {
            #[inline]
            fn layout(&self) -> &Layout {
                &self.layout
            }

            #[inline]
            fn address(&$this) -> u64 {
                $address
            }

            #[inline]
            fn on_host(&$this) -> Option<View<'_>> {
                $on_host
            }
        }
    };
}

tensor!(View<'_>, self => self.first.addr() as u64, Some(*self));
tensor!(ViewMut<'_>, self => self.first.addr() as u64, Some(View { first: self.first, layout: self.layout, borrow: PhantomData }));
tensor!(DeviceView, self => self.address, None);

fn dense_strides(dtype: DType, shape: [usize; 4], held: usize) -> Result<[isize; 4]> {
    let layout = Layout::contiguous(dtype, shape)?;
    if layout.len() != held {
        return Err(Error::SliceLength { shape, needed: layout.len(), held });
    }
    Ok(layout.strides())
}

fn layout_within(dtype: DType, shape: [usize; 4], strides: [isize; 4], offset: usize, held: usize) -> Result<Layout> {
    let layout = Layout::strided(dtype, shape, strides)?;
    let span = layout.span();
    let inside = |end| offset.checked_add_signed(end).is_some_and(|end| end <= held);
    if layout.is_empty() || inside(span.start) && inside(span.end) {
        Ok(layout)
    } else {
        Err(Error::OutOfBounds { shape, strides, offset, held })
    }
}

#[inline]
fn check_address(address: u64, layout: &Layout) -> Result<()> {
    if layout.is_empty() || address != 0 && address.is_multiple_of(layout.dtype().size() as u64) {
        Ok(())
    } else {
        Err(Error::Misaligned { dtype: layout.dtype(), address })
    }
}

#[inline]
fn checked_offset(layout: &Layout, index: [usize; 4]) -> isize {
    let shape = layout.shape();
    assert!(index.iter().zip(shape).all(|(&at, size)| at < size), "index {index:?} is outside shape {shape:?}");
    layout.offset(index)
}
