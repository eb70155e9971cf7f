//! Tensors whose dtype is looked up for each row, so that the code around them is compiled only once.

use std::ops::Range;

use heedful_core::{Float, Tensor, View, ViewMut, bf16, f16};

use super::{RowIndex, Source, Target};
use crate::simd::Simd;

/// A [`Source`] of any floating-point dtype.
#[derive(Clone, Copy)]
pub(crate) enum AnySource<'a> {
    F32(Source<'a, f32>),
    F16(Source<'a, f16>),
    BF16(Source<'a, bf16>),
}

/// A [`Target`] of any floating-point dtype.
pub(crate) enum AnyTarget<'a> {
    F32(Target<'a, f32>),
    F16(Target<'a, f16>),
    BF16(Target<'a, bf16>),
}

macro_rules! of_dtype {
    ($view:ident, $typed:expr) => {
        match $view.layout().dtype().float().expect("it was checked to hold floats") {
            Float::F32 => Self::F32($typed),
            Float::F16 => Self::F16($typed),
            Float::BF16 => Self::BF16($typed),
        }
    };
}

macro_rules! with_typed {
    ($any:ident, $typed:ident => $body:expr) => {
        match $any {
            Self::F32($typed) => $body,
            Self::F16($typed) => $body,
            Self::BF16($typed) => $body,
        }
    };
}

impl<'a> AnySource<'a> {
    #[inline]
    pub(crate) fn new(view: &View<'a>) -> Self {
        of_dtype!(view, Source::new(view))
    }

    #[inline(always)]
    pub(crate) fn addresses(&self, at: RowIndex) -> Range<usize> {
        with_typed!(self, source => source.addresses(at))
    }

    /// As [`Source::widen`], into adjacent vectors.
    #[inline(always)]
    pub(crate) fn widen<S: Simd>(&self, simd: S, at: RowIndex, to: &mut [S::Vector]) {
        with_typed!(self, source => source.widen(simd, at, to, 1));
    }

    /// Likewise, for a part of the row.
    #[inline(always)]
    pub(crate) fn widen_part<S: Simd>(&self, simd: S, at: RowIndex, part: Range<usize>, to: &mut [S::Vector]) {
        with_typed!(self, source => source.part(part).widen(simd, at, to, 1));
    }
}

impl<'a> AnyTarget<'a> {
    pub(crate) fn new(view: ViewMut<'a>) -> Self {
        of_dtype!(view, Target::new(view))
    }

    #[inline(always)]
    pub(crate) fn addresses(&self, at: RowIndex) -> Range<usize> {
        with_typed!(self, target => target.addresses(at))
    }

    /// Some of the channels of every row.
    #[inline(always)]
    pub(crate) fn part(&self, channels: Range<usize>) -> Self {
        match self {
            Self::F32(target) => Self::F32(target.part(channels)),
            Self::F16(target) => Self::F16(target.part(channels)),
            Self::BF16(target) => Self::BF16(target.part(channels)),
        }
    }

    /// As [`Target::narrow`].
    ///
    /// # Safety
    /// No other thread may be using that row's elements.
    #[inline(always)]
    pub(crate) unsafe fn narrow<S: Simd>(&self, simd: S, at: RowIndex, row: &[S::Vector], factor: f32) {
        // SAFETY: the caller's promise.
        with_typed!(self, target => unsafe { target.narrow(simd, at, row, factor) });
    }

    /// As [`Target::clear`].
    ///
    /// # Safety
    /// No other thread may be using that row's elements.
    pub(crate) unsafe fn clear(&self, at: RowIndex) {
        // SAFETY: the caller's promise.
        with_typed!(self, target => unsafe { target.clear(at) });
    }
}
