//! What a device must be able to do to run the stages.

use crate::{Problem, Result, Search, Tensor, View};

/// One operation on stacks of matrices, `[batch, heads, rows, columns]`, whose result is dense f32.
///
/// Only [`Stages`](super::Stages) makes these, from a valid problem, so the shapes fit each other.
#[derive(Clone, Copy, Debug)]
pub enum Operation<T> {
    /// Exchanges rows and columns.
    Transpose(T),
    /// Multiplies. The right may have fewer heads, each of which then serves a group of the left's.
    Gemm(T, T),
    /// Multiplies f32 elements by a number.
    Scale(T, f64),
    /// The softmax of each f32 row over the columns that the problem's mask lets it see. A row with none gives zeros.
    Softmax(T, Problem),
}

impl<T: Tensor> Operation<T> {
    /// The shape of the result.
    pub fn shape(&self) -> [usize; 4] {
        let (Self::Transpose(first) | Self::Gemm(first, _) | Self::Scale(first, _) | Self::Softmax(first, _)) = self;
        let [batch, heads, rows, columns] = first.layout().shape();
        match self {
            Self::Transpose(_) => [batch, heads, columns, rows],
            Self::Gemm(_, right) => [batch, heads, rows, right.layout().shape()[3]],
            Self::Scale(..) | Self::Softmax(..) => [batch, heads, rows, columns],
        }
    }

    /// The same operation on other tensors, such as copies on a GPU.
    pub fn try_map<U>(&self, mut map: impl FnMut(&T) -> Result<U>) -> Result<Operation<U>> {
        Ok(match self {
            Self::Transpose(input) => Operation::Transpose(map(input)?),
            Self::Gemm(left, right) => Operation::Gemm(map(left)?, map(right)?),
            Self::Scale(input, factor) => Operation::Scale(map(input)?, *factor),
            Self::Softmax(input, problem) => Operation::Softmax(map(input)?, *problem),
        })
    }
}

/// A device's plain kernels, on tensors in host memory.
pub trait Kernels {
    /// Writes the result of `operation`. `out` has exactly its elements.
    fn compute(&self, operation: &Operation<View<'_>>, out: &mut [f32]) -> Result<()>;

    /// Writes the index of each line's extreme, with the lines in row-major order.
    fn search(&self, search: &Search<View<'_>>, indices: &mut [i64]) -> Result<()>;
}
