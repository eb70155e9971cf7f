//! The steps that read tensors, and those that add to their gradients.

use std::marker::PhantomData;
use std::ops::AddAssign;
use std::slice;

use bytemuck::Pod;
use heedful_core::expr::resolve_index;
use heedful_core::{DType, Float, Layout, Tensor, View, ViewMut, bf16, f16};

use super::operations::{Operand, Operands};
use super::program::Run;
use crate::prefetch::fetch_now;
use crate::simd::{Simd, lanes, lanes_mut};
use crate::softmax::P_SCALE;

/// Where the elements lie that one row of a tile names. Each is inside the tensor.
enum Elements<'a> {
    /// One for all keys.
    Same(isize),
    /// The first key's, and the stride to the next.
    Spaced(isize, isize),
    Listed(&'a [isize]),
}

/// Its size, its stride and its index.
type Axis<S> = (usize, isize, Operand<S>);

/// Finds the elements of a step whose first four operands are indices.
struct Indexer<'a, S: Simd> {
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
    fn new(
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

    /// # Safety
    /// The step must have this row.
    #[inline(always)]
    unsafe fn row(&mut self, row: usize) -> Elements<'_> {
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
    unsafe { slice::from_raw_parts(index.first.add(row * index.per_row).cast(), count) }
}

/// An element as a lane holds it.
trait Loaded: Pod {
    fn lane(self) -> f32;
    fn vector<S: Simd>(simd: S, from: &[Self]) -> S::Vector;
}

macro_rules! loaded {
    ($($type:ty: |$element:ident| $lane:expr, |$simd:ident, $from:ident| $vector:expr;)*) => {$(
        impl Loaded for $type {
            #[inline(always)]
            fn lane(self) -> f32 {
                let $element = self;
                $lane
            }

            #[inline(always)]
            fn vector<S: Simd>($simd: S, $from: &[Self]) -> S::Vector {
                $vector
            }
        }
    )*};
}

loaded! {
    // An i32 keeps its bits too.
    f32: |it| it, |simd, from| crate::simd::Stored::load(simd, from);
    f16: |it| it.to_f32(), |simd, from| simd.load_f16(from);
    bf16: |it| it.to_f32(), |simd, from| simd.load_bf16(from);
    // A caller's true may be any byte but 0.
    u8: |it| f32::from_bits(u32::from(it != 0).wrapping_neg()),
        |simd, from| simd.if_less(simd.zero(), simd.load_bytes(from), simd.splat(1u8.lane()), simd.zero());
}

/// `offsets` has a place for each key of the step.
#[inline(always)]
pub(super) fn load<S: Simd>(
    all: &Operands<S, impl Fn(usize) -> Operand<S>>,
    tensor: &View<'_>,
    run: Option<Run>,
    offsets: &mut [isize],
) {
    let (indexer, first) = (Indexer::new(all, tensor.layout(), run, offsets), tensor.as_ptr());
    let (to, dtype) = ((all.to, [all.rows, all.columns]), tensor.layout().dtype());
    // SAFETY: these are the step's operands, and the view's elements.
    unsafe {
        match dtype.float() {
            Some(Float::F32) => load_as(all.simd, first.cast::<f32>(), indexer, to),
            Some(Float::F16) => load_as(all.simd, first.cast::<f16>(), indexer, to),
            Some(Float::BF16) => load_as(all.simd, first.cast::<bf16>(), indexer, to),
            None if dtype == DType::I32 => load_as(all.simd, first.cast::<f32>(), indexer, to),
            None if dtype == DType::Bool => load_as(all.simd, first, indexer, to),
            None => unreachable!("no function loads {dtype}"),
        }
    }
}

/// # Safety
/// `indexer` must have the layout of `tensor`, and it and `to` must have so many rows and columns.
#[inline(always)]
unsafe fn load_as<S: Simd, T: Loaded>(
    simd: S,
    tensor: *const T,
    mut indexer: Indexer<'_, S>,
    (to, [rows, columns]): (Operand<S>, [usize; 2]),
) {
    let keys = indexer.offsets.len();
    simd.enter(
        #[inline(always)]
        // SAFETY: the caller's promises. The indices of a row are read before it is written.
        move || unsafe {
            for row in 0..rows {
                let elements = indexer.row(row);
                let to = slice::from_raw_parts_mut(to.first.add(row * to.per_row), columns);
                match elements {
                    Elements::Same(offset) => to.fill(simd.splat((*tensor.offset(offset)).lane())),
                    Elements::Spaced(first, stride) => load_spaced(simd, tensor.offset(first), stride, keys, to),
                    Elements::Listed(offsets) => {
                        to[columns - 1] = simd.zero();
                        for (lane, &offset) in lanes_mut(to).iter_mut().zip(offsets) {
                            *lane = (*tensor.offset(offset)).lane();
                        }
                    }
                }
            }
        },
    );
}

/// # Safety
/// So many elements from `first` on must be readable.
#[inline(always)]
unsafe fn load_spaced<S: Simd, T: Loaded>(simd: S, first: *const T, stride: isize, keys: usize, to: &mut [S::Vector]) {
    let whole = if stride.abs() == 1 { keys / S::LANES } else { 0 };
    if stride == 1 {
        // Rows lie far apart, which hardware does not follow, and the next tile of these rows has the next keys.
        let (start, bytes) = (first.addr(), keys * size_of::<T>());
        fetch_now(simd, std::iter::once(start + bytes..start + 2 * bytes));
        // SAFETY: the caller's promise.
        for (to, from) in to.iter_mut().zip(unsafe { slice::from_raw_parts(first, keys) }.chunks_exact(S::LANES)) {
            *to = T::vector(simd, from);
        }
    } else if stride == -1 {
        // SAFETY: the caller's promise.
        let run = unsafe { slice::from_raw_parts(first.sub(keys - 1), keys) };
        for (to, from) in to.iter_mut().zip(run.rchunks_exact(S::LANES)) {
            *to = simd.reverse(T::vector(simd, from));
        }
    }
    if whole < to.len() {
        to[to.len() - 1] = simd.zero();
        for (key, lane) in lanes_mut(to)[..keys].iter_mut().enumerate().skip(whole * S::LANES) {
            // SAFETY: the caller's promise.
            *lane = unsafe { *first.offset(key as isize * stride) }.lane();
        }
    }
}

/// The elements that a gradient is summed in.
#[derive(Clone, Copy)]
pub(crate) struct Sums<'a> {
    first: First,
    layout: Layout,
    borrow: PhantomData<&'a mut [u8]>,
}

#[derive(Clone, Copy)]
enum First {
    F32(*mut f32),
    F64(*mut f64),
}

// SAFETY: whoever makes one keeps the threads apart.
unsafe impl Sync for Sums<'_> {}

impl<'a> Sums<'a> {
    /// # Safety
    /// No two threads may add to one element.
    pub(crate) unsafe fn in_place(mut gradient: ViewMut<'a>) -> Self {
        assert_eq!(gradient.layout().dtype(), DType::F32);
        Self { first: First::F32(gradient.as_mut_ptr().cast()), layout: *gradient.layout(), borrow: PhantomData }
    }

    /// In a contiguous copy.
    ///
    /// # Safety
    /// As for [`in_place`](Self::in_place).
    pub(crate) unsafe fn in_copy(copy: &'a mut [f64], shape: [usize; 4]) -> Self {
        let layout = Layout::contiguous(DType::F32, shape).expect("the copy is addressable");
        Self { first: First::F64(copy[..layout.len()].as_mut_ptr()), layout, borrow: PhantomData }
    }
}

/// Adds the step's fifth operand, which is [`P_SCALE`] times too large, row by row and key by key.
#[inline(always)]
pub(super) fn add<S: Simd>(
    all: &Operands<S, impl Fn(usize) -> Operand<S>>,
    sums: &Sums<'_>,
    run: Option<Run>,
    offsets: &mut [isize],
) {
    let (indexer, terms) = (Indexer::new(all, &sums.layout, run, offsets), ((all.from)(4), [all.rows, all.columns]));
    // SAFETY: these are the step's operands, and `Sums` was promised its elements.
    unsafe {
        match sums.first {
            First::F32(first) => add_as(all.simd, first, indexer, terms),
            First::F64(first) => add_as(all.simd, first, indexer, terms),
        }
    }
}

/// # Safety
/// As for [`load_as`], and no other thread may be using the elements.
#[inline(always)]
unsafe fn add_as<S: Simd, T: AddAssign + From<f32>>(
    simd: S,
    sums: *mut T,
    mut indexer: Indexer<'_, S>,
    (terms, [rows, columns]): (Operand<S>, [usize; 2]),
) {
    let keys = indexer.offsets.len();
    simd.enter(
        #[inline(always)]
        // SAFETY: the caller's promises.
        move || unsafe {
            for row in 0..rows {
                let vectors = slice::from_raw_parts(terms.first.add(row * terms.per_row), columns);
                let terms = &lanes(vectors)[..keys];
                let add = |offset: isize, term: f32| *sums.offset(offset) += T::from(term * (1.0 / P_SCALE));
                match indexer.row(row) {
                    Elements::Same(offset) => {
                        let (mut sum, whole) = (simd.zero(), keys / S::LANES);
                        for &vector in &vectors[..whole] {
                            sum = simd.add(sum, vector);
                        }
                        add(offset, simd.sum_each([sum; 4])[0] + terms[whole * S::LANES..].iter().sum::<f32>());
                    }
                    // A stride that the compiler knows makes vectors.
                    Elements::Spaced(first, 1) => (0..keys).for_each(|key| add(first + key as isize, terms[key])),
                    Elements::Spaced(first, -1) => (0..keys).for_each(|key| add(first - key as isize, terms[key])),
                    Elements::Spaced(first, stride) => {
                        (0..keys).for_each(|key| add(first + key as isize * stride, terms[key]));
                    }
                    Elements::Listed(offsets) => offsets.iter().zip(terms).for_each(|(&at, &term)| add(at, term)),
                }
            }
        },
    );
}
