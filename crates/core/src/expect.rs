//! Checks of one tensor's dtype, shape and place, whose errors name it.

use std::ops::Range;

use crate::overlap::{bytes, meet, overlaps, overlaps_itself};
use crate::{DType, DeviceView, Error, Float, Layout, MAX_HEAD_DIM, MAX_LENGTH, Result, Tensor};

const AXES: [&str; 4] = ["batch size", "length", "head count", "head_dim"];
pub(crate) const BATCH: usize = 0;
pub(crate) const LENGTH: usize = 1;
pub(crate) const HEADS: usize = 2;
pub(crate) const HEAD_DIM: usize = 3;

/// A layout, and what messages call its tensor.
#[derive(Clone, Copy)]
pub(crate) struct Expect<'a>(pub &'static str, pub &'a Layout);

impl Expect<'_> {
    pub(crate) fn dtype(self, allowed: &[DType]) -> Result<Self> {
        if allowed.contains(&self.1.dtype()) {
            return Ok(self);
        }
        let mut names: Vec<_> = allowed.iter().map(DType::to_string).collect();
        names.dedup();
        Err(Error::DType { tensor: self.0, given: self.1.dtype(), expected: names.join(" or ") })
    }

    pub(crate) fn float(self) -> Result<Self> {
        self.dtype(&Float::ALL.map(Float::dtype))
    }

    /// Checks a scale, of a tensor of this dtype.
    pub(crate) fn scale_of(self, dtype: DType, sequences: usize, kv_heads: usize) -> Result<Self> {
        if dtype.fp8().is_none() {
            return Err(Error::Needs { given: self.0, needed: "its tensor to be FP8" });
        }
        self.dtype(&[DType::F32])?
            .broadcasts_to(&[sequences, kv_heads], "[sequences, kv_heads], of which either may be 1")
    }

    /// `shape` is that of the last axes, and `axes` says what they are.
    pub(crate) fn shape(self, shape: &[usize], axes: &'static str) -> Result<Self> {
        self.fit(shape, axes, |given, expected| given == expected)
    }

    pub(crate) fn broadcasts_to(self, shape: &[usize], axes: &'static str) -> Result<Self> {
        self.fit(shape, axes, |given, expected| given == expected || given == 1)
    }

    pub(crate) fn matches(self, other: Self, axis: usize) -> Result<()> {
        let (first_size, second_size) = (self.1.shape()[axis], other.1.shape()[axis]);
        if first_size == second_size {
            return Ok(());
        }
        Err(Error::SizeMismatch { axis: AXES[axis], first: self.0, first_size, second: other.0, second_size })
    }

    pub(crate) fn within_limits(self) -> Result<Self> {
        for (axis, given) in self.1.shape().into_iter().enumerate() {
            let (least, most) = if axis == HEAD_DIM { (1, MAX_HEAD_DIM) } else { (0, MAX_LENGTH) };
            if !(least..=most).contains(&given) {
                return Err(Error::Limit { tensor: self.0, axis: AXES[axis], given, least, most });
            }
        }
        Ok(self)
    }

    pub(crate) fn last_axis(self) -> usize {
        self.1.shape()[3]
    }

    fn fit(self, shape: &[usize], axes: &'static str, fits: fn(usize, usize) -> bool) -> Result<Self> {
        let given = self.1.shape();
        let (leading, last) = given.split_at(given.len() - shape.len());
        if leading.iter().all(|&size| size == 1) && last.iter().zip(shape).all(|(&given, &size)| fits(given, size)) {
            return Ok(self);
        }
        let unused = leading.iter().take_while(|&&size| size == 1).count();
        Err(Error::Shape { tensor: self.0, given: given[unused..].into(), expected: shape.into(), axes })
    }
}

/// A tensor's name and place.
pub(crate) type Named = (&'static str, DeviceView);

/// Checks that no output overlaps itself, another output or an input.
pub(crate) fn apart(
    outputs: impl Iterator<Item = Named> + Clone,
    inputs: impl Iterator<Item = Named> + Clone,
) -> Result<()> {
    // Measuring a tensor is most of the work, so each is measured once unless an output's range meets another's. They are
    // on the stack, since a call allocates nothing.
    let mut ranges = [const { 0..0 }; 24];
    let mut count = 0;
    inputs.clone().for_each(|(_, input)| note(&mut ranges, &mut count, bytes(&input)));
    for (index, (output, place)) in outputs.clone().enumerate() {
        if overlaps_itself(place.layout()) {
            return Err(Error::SelfOverlap { output, strides: place.layout().strides() });
        }
        let own = bytes(&place);
        if ranges.iter().take(count).any(|range| meet(range, &own)) {
            let mut others = inputs.clone().chain(outputs.clone().take(index));
            if let Some((other, _)) = others.find(|(_, other)| overlaps(&place, other)) {
                return Err(Error::Overlap { output, other });
            }
        }
        note(&mut ranges, &mut count, own);
    }
    Ok(())
}

/// Adds a range to the first `count`. Once they are full, the last grows to cover it.
fn note(ranges: &mut [Range<i128>], count: &mut usize, new: Range<i128>) {
    match ranges.get_mut(*count) {
        Some(free) => (*free, *count) = (new, *count + 1),
        None => {
            ranges.iter_mut().rev().take(1).for_each(|last| *last = last.start.min(new.start)..last.end.max(new.end))
        }
    }
}
