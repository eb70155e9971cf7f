//! The tolerance of the terms of gradients.
//!
//! An honest kernel rebuilds each weight from its score and the given log-sum-exp, unless the row is
//! [coarse](super::coarse). It may round P and dS, with or without the scale, to the dtype of the operand that each
//! multiplies, and sums their products in f32.

use super::sum::add;
use super::{Factor, Leeway, Rounded, capped_error, exp_error, few_roundings, score_error, sum_error, weighted_sum};
use crate::DType;
use crate::expr::evaluate::Bounded;
use crate::reference::backward::{Pair, Query};
use crate::reference::{Head, Row, Score};

/// The errors that all pairs of a coarse row have in common.
pub(crate) struct RowErrors {
    leeway: Leeway,
    /// Of a factor on all weights.
    factor: f64,
    /// Of delta, as it follows the weights.
    moved_delta: f64,
    /// Of delta, apart from that.
    delta: f64,
}

impl RowErrors {
    /// `dps` has dP for each of the row's scores, `p_dot_dp` is `Σ P · dP`, and `given` has the given O and LSE.
    pub(crate) fn of(row: &Row<'_>, leeway: Leeway, given: &Query, dps: &[f64], p_dot_dp: f64) -> Self {
        let (problem, p_dtype) = (row.head.problem(), row.head.problem().dtypes().p());
        let mut moved_delta = leeway.sink_error(row.head.sink(row.at)) * p_dot_dp.abs();
        let mut delta_error = few_roundings(given.dlse);
        for ((score, p), dp) in row.scores.iter().zip(&row.probabilities).zip(dps) {
            let error = leeway.key_error(problem, score);
            moved_delta += error * (dp - p_dot_dp).abs();
            // The weights may be rounded to the dtype for this sum too.
            let relative = leeway.noise(p_dtype, score.value) + p_dtype.roundoff() + 2.0 * Leeway::sum_error(row);
            let of_dp = sum_error(given.dout.len()) * dp_magnitude(row.head, given, score);
            delta_error += (p + error) * (relative * dp.abs() + of_dp);
        }
        let shortfall = leeway.shortfall(given.lse);
        if shortfall > 0.0 {
            let given_error = sum_error(given.dout.len()) * given.delta_magnitude;
            delta_error += moved_delta + (given.delta + given.dlse - p_dot_dp).abs() + given_error;
        }
        Self { leeway, factor: Leeway::sum_error(row) + shortfall, moved_delta, delta: delta_error }
    }
}

/// The error of a score's gradient, by how it adds up along the row.
#[derive(Clone, Copy, Default)]
struct Errors {
    /// In any way.
    own: f64,
    /// To zero: what one weight gains, the others lose.
    balanced: f64,
    /// As the gradients or the weights themselves do.
    common: f64,
}

impl Errors {
    fn total(self) -> f64 {
        self.own + self.balanced + self.common
    }
}

/// What one pair adds to each gradient.
pub(crate) struct Terms {
    /// P after dropout, which multiplies dO.
    pub p: Factor,
    /// dS, which is also the gradient of the bias.
    pub ds: Rounded,
    /// The gradient of `q·k`, which multiplies q.
    pub dproduct: Factor,
    /// The error of that where it multiplies k, which leaves out what the whole row accounts for.
    own_error: f64,
    balanced_error: f64,
    exact: Pair,
}

/// Bounds the terms of one KV head's gradients.
pub(crate) struct GradientBounds<'a>(pub &'a Head<'a>);

impl GradientBounds<'_> {
    pub(crate) fn pair(&self, query: &Query, score: &Score, exact: Pair) -> Terms {
        let (problem, dtypes) = (self.0.problem(), self.0.problem().dtypes());
        let is_hidden = score.value == f64::NEG_INFINITY;
        let p_error = match &query.whole {
            _ if is_hidden => 0.0,
            Some((_, errors)) => errors.leeway.key_error(problem, score),
            None => rebuilt_error(query, score.value, score_error(problem, score)),
        };
        let magnitude = dp_magnitude(self.0, query, score);
        let (of_p, errors) = self.errors(query, score.value, p_error, exact.dp, magnitude);
        let typical = magnitude / (query.dout.len() as f64).sqrt();
        let size = exact.p * (exact.dp - query.delta).abs().max(typical);

        // The cap's slope is `1 − t²`, which moves by at most twice as much as `t`.
        let cap_error = problem.options().softcap.filter(|_| !is_hidden).map_or(0.0, |cap| {
            let moved = 2.0 * capped_error(problem, score.capped, score.product_magnitude) / cap;
            (moved + exp_error(DType::F32)).min(1.0)
        });
        let of_function = score.modified.map_or(Bounded::exact(1.0), |modified| modified.slope);
        let steepness = of_function.value.abs();
        let slope_error = steepness * cap_error + of_function.error * (1.0 + cap_error);
        let (scale, of_slope) = (problem.scale().abs(), (exact.ds.abs() + errors.total()) * slope_error);
        // Long sums leave the exponential's error to chance, as they do the dtype's.
        let operand = |dtype: DType, value: f64, error: f64, size: f64, factor: f64| {
            let relative = dtype.roundoff() + exp_error(dtypes.p());
            let underflow = (value.abs() + error).min(dtype.underflow() * factor.max(1.0));
            Factor { value, error: error * (1.0 + relative), rounding: value.abs() * relative + underflow, size }
        };
        let p = exact.p * score.gain;
        let dproduct = exact.ds * exact.slope * problem.scale();
        let dproduct_error = scale * (steepness * errors.total() + of_slope);
        let dproduct = operand(dtypes.ds(), dproduct, dproduct_error, scale * steepness * size, scale);
        let row_wide = scale * steepness * (errors.balanced + errors.common);
        let of_exp = (exact.ds.abs() + errors.total()) * exp_error(dtypes.p());
        Terms {
            p: operand(dtypes.p(), p, of_p * score.gain, p, score.gain),
            ds: Rounded { value: exact.ds, error: errors.total() + of_exp, size },
            dproduct,
            own_error: dproduct.error - row_wide,
            balanced_error: errors.balanced,
            exact,
        }
    }

    pub(crate) fn sink(&self, query: &Query, sink: f64) -> Rounded {
        let (errors, p) = (self.sink_errors(query, sink).total(), query.p(sink));
        let value = -p * query.delta;
        let error = errors + (value.abs() + errors) * exp_error(self.0.problem().dtypes().p());
        Rounded { value, error, size: value.abs().max(p * query.delta_magnitude / (query.dout.len() as f64).sqrt()) }
    }

    /// One row of dq, from the terms of its keys.
    pub(crate) fn dq(&self, query: &Query, terms: &[(usize, Terms)]) -> Vec<Rounded> {
        let (head, width) = (self.0, query.q.len());
        let factors = terms.iter().map(|(key, terms)| (*key, Factor { error: terms.own_error, ..terms.dproduct }));
        let mut dq = weighted_sum(&factors.collect::<Vec<_>>(), width, |key| head.key(key));
        let Some((_, row)) = &query.whole else { return dq };

        // Errors that sum to zero cancel on whatever the keys have in common. The sink is a key of zeros.
        let (mut mean_key, mut moved) = (vec![0.0; width], vec![0.0; width]);
        for (key, Terms { exact, .. }) in terms {
            add(&mut mean_key, head.key(*key), |element| exact.p * exact.slope * element);
        }
        for (key, Terms { exact, balanced_error, .. }) in terms {
            for ((moved, element), mean) in moved.iter_mut().zip(head.key(*key)).zip(&mean_key) {
                *moved += balanced_error * (exact.slope * element - mean).abs();
            }
        }
        let along_mean = self.sink_errors(query, head.sink(query.at)).balanced + row.delta * (1.0 + row.factor);
        for ((dq, moved), mean) in dq.iter_mut().zip(moved).zip(mean_key) {
            dq.error += head.problem().scale().abs() * (moved + along_mean * mean.abs()) + row.factor * dq.value.abs();
        }
        dq
    }

    fn sink_errors(&self, query: &Query, sink: f64) -> Errors {
        let p_error = match &query.whole {
            _ if sink == f64::NEG_INFINITY => return Errors::default(),
            Some((_, errors)) => errors.leeway.sink_error(sink),
            None => rebuilt_error(query, sink, few_roundings(sink)),
        };
        self.errors(query, sink, p_error, 0.0, 0.0).1
    }

    /// The errors of a weight and of its score's gradient, but for the exponential's. `moved` is what the errors of the
    /// scores do to the weight.
    fn errors(&self, query: &Query, logit: f64, moved: f64, dp: f64, dp_magnitude: f64) -> (f64, Errors) {
        let (p, difference) = (query.p(logit), (dp - query.delta).abs());
        let (heaviest, underflow) = (p + moved, DType::F32.underflow());
        let difference_error = sum_error(query.dout.len()) * (dp_magnitude + query.delta_magnitude);
        let own = |of_p: f64, difference: f64| {
            of_p * difference + heaviest * difference_error + (heaviest * difference).min(underflow)
        };
        let Some((_, row)) = &query.whole else {
            let of_p = moved + heaviest.min(underflow);
            return (of_p, Errors { own: own(of_p, difference), ..Errors::default() });
        };
        let noise = heaviest * row.leeway.noise(DType::F32, logit) + heaviest.min(underflow);
        let delta_error = row.moved_delta + row.delta;
        let errors = Errors {
            own: own(noise, difference + delta_error),
            balanced: moved * (difference + delta_error) * (1.0 + row.factor),
            common: p * (delta_error * (1.0 + row.factor) + difference * row.factor),
        };
        (moved + noise + heaviest * row.factor, errors)
    }
}

/// The error of `exp(logit − lse)`, where the logit is off by `error`.
fn rebuilt_error(query: &Query, logit: f64, error: f64) -> f64 {
    let p = query.p(logit);
    // Nothing bounds a weight of a huge score but f32 itself. An infinite bound times zero would be NaN.
    (logit - query.lse + error + few_roundings(query.lse)).exp().min(p.max(f32::MAX.into())) - p
}

/// The sum of the magnitudes of the products in `dP = dO·v`, after dropout.
fn dp_magnitude(head: &Head<'_>, query: &Query, score: &Score) -> f64 {
    score.gain * query.dout.iter().zip(head.value(score.key)).map(|(dout, value)| (dout * value).abs()).sum::<f64>()
}
