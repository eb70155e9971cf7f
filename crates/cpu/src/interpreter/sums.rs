//! The step that adds to a tensor's gradient.

use std::marker::PhantomData;
use std::ops::AddAssign;
use std::slice;

use heedful_core::{DType, Layout, Tensor, ViewMut};

use super::indexer::{Elements, Indexer};
use super::operations::{Operand, Operands};
use super::program::Run;
use crate::simd::{Simd, lanes};
use crate::softmax::P_SCALE;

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
/// `indexer` must have the layout of `sums`, and it and `terms` must have so many rows and columns. No other thread may
/// be using the elements.
#[inline(always)]
unsafe fn add_as<S: Simd, T: AddAssign + From<f32>>(
    simd: S,
    sums: *mut T,
    mut indexer: Indexer<'_, S>,
    (terms, [rows, columns]): (Operand<S>, [usize; 2]),
) {
    let keys = indexer.keys();
    simd.enter(
        #[inline(always)]
        // SAFETY: the caller's promises.
        move || unsafe {
            for row in 0..rows {
                let vectors = slice::from_raw_parts(terms.at([row, 0]), columns);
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
