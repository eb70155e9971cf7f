//! How far an honest kernel may stray from the reference, for each element.
//!
//! An honest kernel sums scores in f32, may round its weights to the dtype, sums them in f32, and rounds its output.
//! Each step bounds the error `εⱼ` of a weight, and weights that are off by `εⱼ` and renormalised move the output by at
//! most `Σ εⱼ · (|vⱼ| + |out|)`. The bound holds when errors all lean one way, as they do on repeated keys.

use crate::reference::backward::{Pair, Query};
use crate::reference::{Head, Row, Score};
use crate::{DType, Problem};

/// The relative error of a fast exponential. Kernels whose weights have 16 bits use coarser ones.
pub(crate) fn exp_error(dtype: DType) -> f64 {
    match dtype {
        DType::F16 | DType::BF16 => 2f64.powi(-13),
        _ => 32.0 * DType::F32.roundoff(),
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
    exp_error(dtype).max(if dtype == DType::F32 { 0.0 } else { 2f64.powi(-11) })
}

/// A few operations in f32.
fn few_roundings(magnitude: f64) -> f64 {
    4.0 * DType::F32.roundoff() * magnitude.abs()
}

/// The error of a score, apart from that of what is subtracted from it.
fn score_error(problem: &Problem, score: &Score) -> f64 {
    let capping =
        if problem.options().softcap.is_some() { tanh_error(problem.dtype()) * score.capped.abs() } else { 0.0 };
    sum_error(problem.head_dim()) * score.product_magnitude + capping + few_roundings(score.added_magnitude)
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

        let error = |score: &Score| score_error(problem, score) + few_roundings(row.lse);
        let weighted = || row.scores.iter().zip(row.weights.iter().copied());
        let sink = row.head.sink(row.at);
        let sink_error = match (sink - row.lse).exp() {
            0.0 => 0.0,
            weight => weight * (few_roundings(sink) + few_roundings(row.lse) + exp_error(DType::F32)),
        };
        let key_errors = weighted().filter(|&(_, weight)| weight > 0.0).map(|(score, weight)| weight * error(score));
        let denominator_error = key_errors.sum::<f64>() + sink_error;

        let rounding = dtype.roundoff() + exp_error(dtype) + sum_error(row.weights.len());
        let mut total_weight_error = 0.0;
        for (score, weight) in weighted().filter(|(score, _)| score.value != f64::NEG_INFINITY) {
            let heaviest = (score.value - row.lse + error(score) + denominator_error).exp().min(1.0);
            let weight_error = (heaviest - weight).abs() + heaviest * rounding + heaviest.min(dtype.underflow());
            total_weight_error += weight_error;
            for (tolerance, value) in out.iter_mut().zip(row.head.value(score.key)) {
                *tolerance += weight_error * score.gain * value.abs();
            }
        }

        for (tolerance, exact) in out.iter_mut().zip(&row.out) {
            *tolerance += (total_weight_error + dtype.roundoff()) * exact.abs() + dtype.underflow();
        }
        Self { out, lse: total_weight_error + denominator_error }
    }
}

/// An exact number, and how far an honest kernel's may lie from it.
#[derive(Clone, Copy)]
pub(crate) struct Rounded {
    pub value: f64,
    pub error: f64,
}

impl Rounded {
    pub(crate) const ZERO: Self = Self { value: 0.0, error: 0.0 };

    /// After rounding to `dtype`. A sum of no terms stays exact.
    pub(crate) fn stored_as(self, dtype: DType) -> Self {
        let magnitude = self.value.abs() + self.error;
        Self { error: self.error + magnitude * dtype.roundoff() + magnitude.min(dtype.underflow()), ..self }
    }

    pub(crate) fn summed_in_f32(self, terms: usize, magnitude: f64) -> Self {
        Self { error: self.error + sum_error(terms) * magnitude, ..self }.stored_as(DType::F32)
    }
}

/// Bounds the terms of one KV head's gradients.
///
/// An honest kernel rebuilds each weight from its score and the given log-sum-exp, and may round the weight and the
/// gradient of `q·k`, with or without the scale, to the dtype. It sums their products in f32.
pub(crate) struct GradientBounds<'a> {
    head: &'a Head<'a>,
    /// The relative error of being one term of the longest sum.
    summing: f64,
}

impl<'a> GradientBounds<'a> {
    pub(crate) fn of(head: &'a Head<'a>) -> Self {
        let rows = head.sequence.rows.len() * head.problem().group_size();
        Self { head, summing: sum_error(rows.max(head.sequence.slots.len())) }
    }

    /// `dweight` is `dout·v`, after dropout.
    pub(crate) fn pair(&self, query: &Query, score: &Score, dweight: f64, exact: &Pair<f64>) -> Pair<Rounded> {
        let (problem, dtype) = (self.head.problem(), self.head.problem().dtype());
        let products = query.dout.iter().zip(self.head.value(score.key)).map(|(dout, value)| (dout * value).abs());
        let own_error = if score.value == f64::NEG_INFINITY { 0.0 } else { score_error(problem, score) };
        let weight = self.weight(query, score.value, own_error);
        let dscore_error = self.dscore_error(query, weight, dweight, score.gain * products.sum::<f64>());

        // The slope is `1 − t²`, which moves by at most twice as much as `t`.
        let slope_error =
            problem.options().softcap.map_or(0.0, |cap| (2.0 * own_error / cap + exp_error(DType::F32)).min(1.0));
        let scale = problem.scale().abs();
        let dproduct_error = scale * (dscore_error + exact.dscore.abs() * slope_error);
        let as_operand = |value: f64, error: f64, factor: f64| {
            let magnitude = value.abs() + error;
            let underflow = magnitude.min(dtype.underflow() * factor.max(1.0));
            Rounded { value, error: error + magnitude * (dtype.roundoff() + self.summing) + underflow }
        };
        Pair {
            weight: as_operand(exact.weight, weight.error * score.gain, score.gain),
            dscore: Rounded { value: exact.dscore, error: dscore_error },
            dproduct: as_operand(exact.dproduct, dproduct_error, scale),
        }
    }

    pub(crate) fn sink(&self, query: &Query, sink: f64, exact: f64) -> Rounded {
        let weight = self.weight(query, sink, few_roundings(sink));
        Rounded { value: exact, error: self.dscore_error(query, weight, 0.0, 0.0) }
    }

    fn weight(&self, query: &Query, score: f64, score_error: f64) -> Rounded {
        let value = (score - query.lse).exp();
        // Under a huge bias nothing bounds a weight but f32 itself. An infinite bound times zero would be NaN.
        let heaviest =
            (score - query.lse + score_error + few_roundings(query.lse)).exp().min(value.max(f32::MAX.into()));
        let flushed = heaviest.min(DType::F32.underflow());
        Rounded { value, error: heaviest - value + heaviest * exp_error(self.head.problem().dtype()) + flushed }
    }

    fn dscore_error(&self, query: &Query, weight: Rounded, dweight: f64, dweight_magnitude: f64) -> f64 {
        let difference_error = sum_error(query.dout.len()) * (dweight_magnitude + query.mean_magnitude);
        let error = weight.error * (dweight - query.mean).abs() + (weight.value + weight.error) * difference_error;
        error + (weight.value * (dweight - query.mean).abs()).min(DType::F32.underflow())
    }
}
