//! Dense tensors of four axes.

use std::ops::{Index, IndexMut, Range};

use heedful_core::dense::Matrix;
use heedful_core::{Tensor as _, View};

/// Row-major f32, which holds every f16 and bf16 exactly. Inputs and outputs are `[batch, length, heads, channels]`,
/// and whatever belongs to scores is `[batch, heads, queries, keys]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    shape: [usize; 4],
    values: Vec<f32>,
}

impl Tensor {
    /// `None` unless `values` fills `shape`.
    pub fn new(shape: [usize; 4], values: Vec<f32>) -> Option<Self> {
        (values.len() == shape.iter().product::<usize>()).then_some(Self { shape, values })
    }

    /// The tensor whose elements `element` gives.
    pub fn from_fn(shape: [usize; 4], mut element: impl FnMut([usize; 4]) -> f32) -> Self {
        let mut tensor = Self::filled(shape, 0.0);
        tensor.update(|at, _| element(at));
        tensor
    }

    /// A copy of `view`.
    pub fn of(view: &View<'_>) -> Self {
        Self::from_fn(view.layout().shape(), |at| view.get(at))
    }

    /// The same value everywhere.
    pub fn filled(shape: [usize; 4], value: f32) -> Self {
        Self { shape, values: vec![value; shape.iter().product()] }
    }

    /// The size of each axis.
    pub fn shape(&self) -> [usize; 4] {
        self.shape
    }

    /// Every element, the last axis fastest.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The two middle axes exchanged.
    #[must_use]
    pub fn transposed(&self) -> Self {
        let [a, b, c, d] = self.shape;
        Self::from_fn([a, c, b, d], |[a, c, b, d]| self[[a, b, c, d]])
    }

    pub(crate) fn elements(&self) -> impl Iterator<Item = ([usize; 4], f32)> {
        indices(self.shape).zip(self.values.iter().copied())
    }

    /// Each run along the last axis.
    pub(crate) fn rows(&self) -> impl Iterator<Item = ([usize; 3], &[f32])> {
        let [a, b, c, channels] = self.shape;
        indices([a, b, c, 1]).map(|[a, b, c, _]| [a, b, c]).zip(self.values.chunks(channels.max(1)))
    }

    pub(crate) fn update(&mut self, mut change: impl FnMut([usize; 4], f32) -> f32) {
        let [a, b, c, channels] = self.shape;
        for ([a, b, c, _], row) in indices([a, b, c, 1]).zip(self.values.chunks_mut(channels.max(1))) {
            row.iter_mut().enumerate().for_each(|(channel, value)| *value = change([a, b, c, channel], *value));
        }
    }

    pub(crate) fn row(&self, [batch, position, head]: [usize; 3]) -> &[f32] {
        &self.values[self.offset([batch, position, head, 0])..][..self.shape[3]]
    }

    pub(crate) fn row_mut(&mut self, [batch, position, head]: [usize; 3]) -> &mut [f32] {
        let start = self.offset([batch, position, head, 0]);
        &mut self.values[start..][..self.shape[3]]
    }

    /// The element at `at`, where an axis of size 1 stands for every index.
    pub(crate) fn broadcast(&self, at: [usize; 4]) -> f32 {
        self[std::array::from_fn(|axis| if self.shape[axis] == 1 { 0 } else { at[axis] })]
    }

    /// A range that goes past the end of its axis starts it again.
    pub(crate) fn cropped(&self, ranges: [Range<usize>; 4]) -> Self {
        let shape = ranges.clone().map(|range| range.len());
        Self::from_fn(shape, |at| self[std::array::from_fn(|axis| (ranges[axis].start + at[axis]) % self.shape[axis])])
    }

    /// Some rows of one head.
    pub(crate) fn matrix(&self, batch: usize, head: usize, positions: &[usize]) -> Matrix {
        let mut matrix = Matrix::zeros(positions.len(), self.shape[3]);
        for (row, &position) in positions.iter().enumerate() {
            let pairs = matrix.row_mut(row).iter_mut().zip(self.row([batch, position, head]));
            pairs.for_each(|(wide, &value)| *wide = value.into());
        }
        matrix
    }

    /// Adds `matrix` to one head, from the position `first` on.
    pub(crate) fn add(&mut self, [batch, first, head]: [usize; 3], matrix: &Matrix) {
        for row in 0..matrix.rows() {
            let start = self.offset([batch, first + row, head, 0]);
            self.values[start..].iter_mut().zip(matrix.row(row)).for_each(|(sum, &value)| *sum += value as f32);
        }
    }

    #[inline]
    fn offset(&self, [a, b, c, d]: [usize; 4]) -> usize {
        ((a * self.shape[1] + b) * self.shape[2] + c) * self.shape[3] + d
    }
}

impl Index<[usize; 4]> for Tensor {
    type Output = f32;

    #[inline]
    fn index(&self, at: [usize; 4]) -> &f32 {
        &self.values[self.offset(at)]
    }
}

impl IndexMut<[usize; 4]> for Tensor {
    #[inline]
    fn index_mut(&mut self, at: [usize; 4]) -> &mut f32 {
        let offset = self.offset(at);
        &mut self.values[offset]
    }
}

/// Every index of `shape`, in row-major order.
pub(crate) fn indices(shape: [usize; 4]) -> impl ExactSizeIterator<Item = [usize; 4]> {
    let mut next = [0; 4];
    (0..shape.iter().product()).map(move |_: usize| {
        let at = next;
        for axis in (0..4).rev() {
            next[axis] += 1;
            if next[axis] < shape[axis] {
                break;
            }
            next[axis] = 0;
        }
        at
    })
}
