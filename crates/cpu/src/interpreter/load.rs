//! The step that reads a tensor.

use std::marker::PhantomData;
use std::slice;

use bytemuck::Pod;
use heedful_core::{DType, Float, Tensor, View, bf16, f16};

use super::indexer::{Elements, Indexer};
use super::operations::{Operand, Operands};
use super::program::Run;
use crate::prefetch::fetch_now;
use crate::simd::{MAX_LANES, Simd, Stored};

/// `offsets` has a place for each key of the step.
#[inline(always)]
pub(super) fn load<S: Simd>(
    all: &Operands<S, impl Fn(usize) -> Operand<S>>,
    tensor: &View<'_>,
    run: Option<Run>,
    offsets: &mut [isize],
) {
    let (simd, indexer, first) = (all.simd, Indexer::new(all, tensor.layout(), run, offsets), tensor.as_ptr());
    let (to, dtype) = ((all.to, [all.rows, all.columns]), tensor.layout().dtype());
    // SAFETY: these are the step's operands, and the view's elements.
    unsafe {
        match dtype.float() {
            Some(Float::F32) => load_as(simd, Floats::<f32>(PhantomData), first.cast(), indexer, to),
            Some(Float::F16) => load_as(simd, Floats::<f16>(PhantomData), first.cast(), indexer, to),
            Some(Float::BF16) => load_as(simd, Floats::<bf16>(PhantomData), first.cast(), indexer, to),
            // As f32, an i32 keeps its bits.
            None if dtype == DType::I32 => load_as(simd, Floats::<f32>(PhantomData), first.cast(), indexer, to),
            None if dtype == DType::Bool => {
                let choices = Choices { then: (all.from)(4), otherwise: *(all.from)(5).first.cast() };
                load_as(simd, choices, first, indexer, to);
            }
            None => unreachable!("no function loads {dtype}"),
        }
    }
}

/// How elements get into lanes.
trait Widening<S: Simd>: Copy {
    type Element: Pod;

    fn widen(simd: S, from: &[Self::Element]) -> S::Vector;

    /// The result for a vector that was widened.
    ///
    /// # Safety
    /// The step must have this row and column.
    unsafe fn vector(self, simd: S, widened: S::Vector, at: [usize; 2]) -> S::Vector;

    /// # Safety
    /// The step must have this row and key.
    unsafe fn lane(self, element: Self::Element, at: [usize; 2]) -> f32;
}

#[derive(Clone, Copy)]
struct Floats<T>(PhantomData<T>);

impl<S: Simd, T: Stored> Widening<S> for Floats<T> {
    type Element = T;

    #[inline(always)]
    fn widen(simd: S, from: &[T]) -> S::Vector {
        T::load(simd, from)
    }

    #[inline(always)]
    unsafe fn vector(self, _: S, widened: S::Vector, _: [usize; 2]) -> S::Vector {
        widened
    }

    #[inline(always)]
    unsafe fn lane(self, element: T, _: [usize; 2]) -> f32 {
        element.to_f32()
    }
}

/// What bools select. They are read as bytes, since a caller's true may be any but 0.
#[derive(Clone, Copy)]
struct Choices<S: Simd> {
    then: Operand<S>,
    otherwise: f32,
}

impl<S: Simd> Widening<S> for Choices<S> {
    type Element = u8;

    #[inline(always)]
    fn widen(simd: S, from: &[u8]) -> S::Vector {
        simd.load_bytes(from)
    }

    #[inline(always)]
    unsafe fn vector(self, simd: S, widened: S::Vector, at: [usize; 2]) -> S::Vector {
        // SAFETY: the caller's promise.
        simd.if_less(simd.zero(), widened, unsafe { *self.then.at(at) }, simd.splat(self.otherwise))
    }

    #[inline(always)]
    unsafe fn lane(self, element: u8, [row, key]: [usize; 2]) -> f32 {
        // SAFETY: the caller's promise.
        let then = unsafe { *self.then.at([row, key / S::LANES]).cast::<f32>().add(key % S::LANES) };
        if element == 0 { self.otherwise } else { then }
    }
}

/// It may write where an operand is, so it holds no reference to either.
///
/// # Safety
/// `indexer` must have the layout of `tensor`, and all operands must have so many rows and columns.
#[inline(always)]
unsafe fn load_as<S: Simd, W: Widening<S>>(
    simd: S,
    widening: W,
    tensor: *const W::Element,
    mut indexer: Indexer<'_, S>,
    (to, [rows, columns]): (Operand<S>, [usize; 2]),
) {
    let keys = indexer.keys();
    simd.enter(
        #[inline(always)]
        // SAFETY: the caller's promises. The indices of a row are read before it is written.
        move || unsafe {
            for row in 0..rows {
                let (vectors, lanes) = (to.at([row, 0]), to.at([row, 0]).cast::<f32>());
                match indexer.row(row) {
                    Elements::Same(offset) => {
                        let widened = W::widen(simd, &[*tensor.offset(offset); MAX_LANES]);
                        for column in 0..columns {
                            *vectors.add(column) = widening.vector(simd, widened, [row, column]);
                        }
                        continue;
                    }
                    Elements::Spaced(first, stride) => {
                        let first = tensor.offset(first);
                        let loaded = load_adjacent(simd, widening, (first, stride), [row, keys], vectors);
                        if loaded == keys {
                            continue;
                        }
                        for key in loaded..keys {
                            *lanes.add(key) = widening.lane(*first.offset(key as isize * stride), [row, key]);
                        }
                    }
                    Elements::Listed(offsets) => {
                        for (key, &offset) in offsets.iter().enumerate() {
                            *lanes.add(key) = widening.lane(*tensor.offset(offset), [row, key]);
                        }
                    }
                }
                // Stale subnormals would slow the later steps.
                for key in keys..columns * S::LANES {
                    *lanes.add(key) = 0.0;
                }
            }
        },
    );
}

/// Loads a row of so many keys if its elements are adjacent, or its whole vectors if they fall. Returns how many.
///
/// # Safety
/// The step must have this row, which `to` points at, and the tensor must have these elements.
#[inline(always)]
unsafe fn load_adjacent<S: Simd, W: Widening<S>>(
    simd: S,
    widening: W,
    (first, stride): (*const W::Element, isize),
    [row, keys]: [usize; 2],
    to: *mut S::Vector,
) -> usize {
    // SAFETY: the caller's promises.
    unsafe {
        if stride == 1 {
            // Rows lie far apart, which hardware does not follow, and the next tile of these rows has the next keys.
            let (start, bytes) = (first.addr(), keys * size_of::<W::Element>());
            fetch_now(simd, std::iter::once(start + bytes..start + 2 * bytes));
            let whole = slice::from_raw_parts(first, keys).chunks_exact(S::LANES);
            let (last, tail) = (whole.len(), whole.remainder());
            for (column, from) in whole.enumerate() {
                *to.add(column) = widening.vector(simd, W::widen(simd, from), [row, column]);
            }
            if !tail.is_empty() {
                let padded = [simd.read_first(bytemuck::cast_slice(tail))];
                *to.add(last) = widening.vector(simd, W::widen(simd, bytemuck::cast_slice(&padded)), [row, last]);
            }
            return keys;
        } else if stride == -1 {
            for (column, from) in slice::from_raw_parts(first.sub(keys - 1), keys).rchunks_exact(S::LANES).enumerate() {
                *to.add(column) = widening.vector(simd, simd.reverse(W::widen(simd, from)), [row, column]);
            }
        } else {
            return 0;
        }
    }
    keys / S::LANES * S::LANES
}
