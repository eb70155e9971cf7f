//! How far an honest kernel may stray from the reference, for each element.
//!
//! An honest kernel sums scores in f32, may round P to the dtype of V, sums O in f32, and rounds its output.
//! Each step bounds the error of a weight, and [`sum`] says how those errors add up. [`eight_bit`] has what a kernel
//! may lose besides if it multiplies in 8 bits.

mod coarse;
mod eight_bit;
mod forward;
mod gradients;
mod indexer;
mod sum;

pub(crate) use coarse::Leeway;
pub(crate) use eight_bit::Extents;
pub(crate) use forward::Tolerance;
pub(crate) use gradients::{GradientBounds, RowErrors, Terms};
pub(crate) use indexer::indexer_error;
pub(crate) use sum::{Factor, weighted_sum};

use crate::expr::evaluate::Bounded;
use crate::reference::{Modified, Score};
use crate::{DType, Problem};

/// The relative error of a fast exponential. Kernels whose weights have 16 bits use coarser ones.
pub(crate) fn exp_error(dtype: DType) -> f64 {
    match dtype {
        DType::F16 | DType::BF16 | DType::E4M3 | DType::E5M2 => 2f64.powi(-13),
        DType::F32 => 32.0 * DType::F32.roundoff(),
        DType::I32 | DType::Bool => unreachable!("P is a float"),
    }
}

/// The error of an f32 sum of `terms` products, relative to the sum of their magnitudes. Each addition rounds a
/// partial sum, which is nearly the total throughout when one large term comes first, as an attention sink does. The
/// constant covers scaling the result and moving it to base 2.
pub(crate) fn sum_error(terms: usize) -> f64 {
    (terms as f64 + 8.0) * DType::F32.roundoff()
}

/// The relative error of a fast `tanh`. Kernels whose weights have 16 bits may use the one that GPUs have built in.
fn tanh_error(dtype: DType) -> f64 {
    match dtype {
        DType::F16 | DType::BF16 | DType::E4M3 | DType::E5M2 => 2f64.powi(-11),
        DType::F32 => exp_error(dtype),
        DType::I32 | DType::Bool => unreachable!("P is a float"),
    }
}

/// A few operations in f32.
fn few_roundings(magnitude: f64) -> f64 {
    4.0 * DType::F32.roundoff() * magnitude.abs()
}

/// The error of a score after the soft cap.
pub(crate) fn capped_error(problem: &Problem, capped: f64, product_magnitude: f64) -> f64 {
    let capping =
        if problem.options().softcap.is_some() { tanh_error(problem.dtypes().p()) * capped.abs() } else { 0.0 };
    sum_error(problem.head_dim()) * product_magnitude + capping
}

/// The error of a score before the bias and ALiBi.
fn transformed_error(problem: &Problem, score: &Score) -> f64 {
    match score.modified {
        Some(Modified { score, .. }) => score.error + few_roundings(score.value),
        None => capped_error(problem, score.capped, score.product_magnitude),
    }
}

/// The error of a score, apart from that of what is subtracted from it.
fn score_error(problem: &Problem, score: &Score) -> f64 {
    transformed_error(problem, score) + few_roundings(score.added_magnitude)
}

/// An exact sum, and how far an honest kernel's may lie from it.
#[derive(Clone, Copy)]
pub(crate) struct Rounded {
    pub value: f64,
    pub error: f64,
    /// How large such a sum is when its terms cancel only by chance: the root of the sum of their squares.
    pub size: f64,
}

impl Rounded {
    pub(crate) const ZERO: Self = Self { value: 0.0, error: 0.0, size: 0.0 };

    /// After rounding to `dtype`. A sum of no terms stays exact.
    pub(crate) fn stored_as(self, dtype: DType) -> Self {
        let magnitude = self.value.abs() + self.error;
        let underflow = magnitude.min(dtype.underflow());
        let error = self.error + magnitude * dtype.roundoff() + underflow;
        Self { error, size: self.size.max(least_size(underflow)), ..self }
    }

    /// Times a factor that has an error too.
    pub(crate) fn times(self, factor: Bounded) -> Self {
        let value = self.value * factor.value;
        let error = self.error * factor.value.abs() + (self.value.abs() + self.error) * factor.error;
        Self { value, error: error + few_roundings(value), size: self.size * factor.value.abs() }
    }

    pub(crate) fn summed_in_f32(self, terms: usize, magnitude: f64) -> Self {
        Self { error: self.error + sum_error(terms) * magnitude, ..self }.stored_as(DType::F32)
    }
}

/// A size beside which this rounding is small. A number that underflows loses all its digits, and is right all the same.
fn least_size(rounding: f64) -> f64 {
    32.0 * rounding
}
