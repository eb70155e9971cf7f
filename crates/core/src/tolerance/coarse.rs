//! The errors of a [coarse](crate::coarse) row's weights, which a kernel finds again from its own f32 scores.
//!
//! Those weights are the softmax of slightly other scores. So however large the scores' errors are, the weights sum to
//! 1, and the gradients of the scores to zero. That is what tells them from weights that an LSE has spoilt.

use super::{exp_error, few_roundings, score_error, sum_error, transformed_error};
use crate::coarse::slack;
use crate::reference::{Row, Score, Softmax};
use crate::{DType, Problem};

/// How far a kernel's softmax may lie from a row's exact one.
pub(crate) struct Leeway {
    softmax: Softmax,
    /// The least and the most that a kernel's LSE lies above the exact one.
    lse_errors: [f64; 2],
    /// The errors of all weights but the largest, which is what they leave of 1.
    lighter_errors: f64,
}

impl Leeway {
    pub(crate) fn of(row: &Row<'_>) -> Self {
        let mut leeway = Self { softmax: row.softmax, lse_errors: [0.0; 2], lighter_errors: f64::INFINITY };
        let sink = row.head.sink(row.at);
        let keys = row.scores.iter().map(|score| (score.value, leeway.score_error(row.head.problem(), score)));
        let logits: Vec<_> = keys.chain([(sink, few_roundings(sink))]).filter(|logit| logit.0.is_finite()).collect();
        leeway.lse_errors = [-1.0, 1.0].map(|sign| {
            let moved = logits.iter().map(|&(logit, error)| row.softmax.ln_p(logit) + sign * error);
            Softmax::of(moved).lse()
        });
        let top = logits.iter().position(|logit| logit.0 == row.softmax.max);
        let lighter = logits.iter().enumerate().filter(|&(nth, _)| Some(nth) != top);
        leeway.lighter_errors = lighter.map(|(_, &(logit, error))| leeway.p_error(logit, error)).sum();
        leeway
    }

    /// The most by which a kernel's own LSE may lie under the exact one.
    pub(crate) fn lse_error(&self) -> f64 {
        -self.lse_errors[0]
    }

    /// The most that a kernel's weights may lack of their sum, because it takes the row for a share of a longer one.
    pub(super) fn shortfall(&self, given_lse: f64) -> f64 {
        let gap = self.softmax.ln_p(given_lse) + self.lse_error() + DType::F32.roundoff() * given_lse.abs();
        // An LSE under the exact one is neither the reference's nor that of a longer row, so it is the kernel's own.
        let is_own = given_lse < DType::F32.round(self.softmax.lse());
        if is_own || gap <= f64::from(slack(given_lse as f32)) { 0.0 } else { -(-gap).exp_m1() }
    }

    pub(super) fn key_error(&self, problem: &Problem, score: &Score) -> f64 {
        self.p_error(score.value, self.score_error(problem, score))
    }

    pub(super) fn sink_error(&self, sink: f64) -> f64 {
        self.p_error(sink, few_roundings(sink))
    }

    /// The relative error of one weight that does not come from its score, and that the others do not make up for.
    pub(super) fn noise(&self, dtype: DType, logit: f64) -> f64 {
        exp_error(dtype) + few_roundings(logit - self.softmax.max).min(1.0)
    }

    /// The relative error of the sum that all weights are divided by.
    pub(super) fn sum_error(row: &Row<'_>) -> f64 {
        exp_error(row.head.problem().dtypes().p()) + sum_error(row.scores.len())
    }

    /// Keys whose scores one bias has swallowed stay equal, however that bias is then scaled and rounded.
    fn score_error(&self, problem: &Problem, score: &Score) -> f64 {
        let is_tied = score.value == self.softmax.max && transformed_error(problem, score) < score.spare;
        if is_tied { 0.0 } else { score_error(problem, score) }
    }

    fn p_error(&self, logit: f64, error: f64) -> f64 {
        if logit == f64::NEG_INFINITY {
            return 0.0;
        }
        let (ln_p, [least, most]) = (self.softmax.ln_p(logit), self.lse_errors);
        let (lightest, heaviest) = ((ln_p - error - most).exp(), (ln_p + error - least).exp().min(1.0));
        let error = (heaviest - ln_p.exp()).max(ln_p.exp() - lightest);
        if logit == self.softmax.max { error.min(self.lighter_errors) } else { error }
    }
}
