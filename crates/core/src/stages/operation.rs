//! What a device must be able to do to run the stages.

use crate::{DType, Problem, Result, Search, Tensor, View};

/// One operation on stacks of matrices, `[batch, heads, rows, columns]`, whose result is dense f32.
#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "one is made for each stage, and none is stored")]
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
    ///
    /// # Panics
    /// If the inputs do not fit the operation. Every device asks for the shape first, and its kernels then trust them.
    pub fn shape(&self) -> [usize; 4] {
        assert!(self.inputs_fit(), "the inputs fit the operation");
        let (Self::Transpose(first) | Self::Gemm(first, _) | Self::Scale(first, _) | Self::Softmax(first, _)) = self;
        let [batch, heads, rows, columns] = first.layout().shape();
        match self {
            Self::Transpose(_) => [batch, heads, columns, rows],
            Self::Gemm(_, right) => [batch, heads, rows, right.layout().shape()[3]],
            Self::Scale(..) | Self::Softmax(..) => [batch, heads, rows, columns],
        }
    }

    fn inputs_fit(&self) -> bool {
        let is_float = |input: &T| input.layout().dtype().float().is_some();
        let is_f32 = |input: &T| input.layout().dtype() == DType::F32;
        match self {
            Self::Transpose(input) => is_float(input),
            Self::Gemm(left, right) => {
                let ([batch, heads, _, depth], [right_batch, right_heads, right_depth, _]) =
                    (left.layout().shape(), right.layout().shape());
                let do_shapes_fit = (batch, depth) == (right_batch, right_depth) && heads.is_multiple_of(right_heads);
                is_float(left) && is_float(right) && do_shapes_fit
            }
            Self::Scale(input, _) => is_f32(input),
            Self::Softmax(input, problem) => {
                is_f32(input) && input.layout().shape()[2..] == [problem.q_len(), problem.kv_len()]
            }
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
