//! How far an honest kernel may stray from the reference, for each element.
//!
//! An honest kernel sums scores in f32, may round its weights to the dtype, sums them in f32, and rounds its output.
//! Each step bounds the error `εⱼ` of a weight, and weights that are off by `εⱼ` and renormalised move the output by at
//! most `Σ εⱼ · (|vⱼ| + |out|)`. The bound holds when errors all lean one way, as they do on repeated keys.

use crate::reference::Row;
use crate::{DType, Problem};

/// The relative error of a fast exponential. Kernels whose weights have 16 bits use coarser ones.
pub(crate) fn exp_error(dtype: DType) -> f64 {
    match dtype {
        DType::F32 => 32.0 * DType::F32.roundoff(),
        DType::F16 | DType::BF16 => 2f64.powi(-13),
    }
}

/// The error of an f32 sum of `terms` products, relative to the sum of their magnitudes. Each addition rounds a
/// partial sum, which is nearly the total throughout when one large term comes first, as an attention sink does. The
/// constant covers scaling the result and moving it to base 2.
pub(crate) fn sum_error(terms: usize) -> f64 {
    (terms as f64 + 8.0) * DType::F32.roundoff()
}

pub(crate) struct Tolerance {
    pub out: Vec<f64>,
    pub lse: f64,
}

impl Tolerance {
    pub(crate) fn of(problem: &Problem, row: &Row<'_>) -> Self {
        let dtype = problem.dtype();
        let mut out = vec![0.0; problem.v_head_dim()];
        if !row.lse.is_finite() {
            return Self { out, lse: 0.0 };
        }

        let per_magnitude = sum_error(problem.head_dim()) * problem.scale().abs();
        let subtracting_max = 4.0 * DType::F32.roundoff() * row.lse.abs();
        let score_error = |key: &[f64]| {
            per_magnitude * row.query.iter().zip(key).map(|(q, k)| (q * k).abs()).sum::<f64>() + subtracting_max
        };
        let keys = || row.keys.chunks(problem.head_dim());
        let denominator_error: f64 = keys()
            .zip(&row.weights)
            .filter(|(_, weight)| **weight > 0.0)
            .map(|(key, weight)| weight * score_error(key))
            .sum();

        let rounding = dtype.roundoff() + exp_error(dtype) + sum_error(row.weights.len());
        let mut total_weight_error = 0.0;
        for (((key, value), score), weight) in
            keys().zip(row.values.chunks(out.len())).zip(&row.scores).zip(&row.weights)
        {
            if *score == f64::NEG_INFINITY {
                continue;
            }
            let heaviest = (score - row.lse + score_error(key) + denominator_error).exp().min(1.0);
            let weight_error = (heaviest - weight).abs() + heaviest * rounding + heaviest.min(dtype.underflow());
            total_weight_error += weight_error;
            out.iter_mut().zip(value).for_each(|(tolerance, value)| *tolerance += weight_error * value.abs());
        }

        for (tolerance, exact) in out.iter_mut().zip(&row.out) {
            *tolerance += (total_weight_error + dtype.roundoff()) * exact.abs() + dtype.underflow();
        }
        Self { out, lse: total_weight_error + denominator_error }
    }
}
