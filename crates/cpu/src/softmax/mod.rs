//! From S to P: the scale, the exponential, and the state of a row's online softmax.

#[cfg(test)]
mod tests;

use std::f64::consts::LOG2_E;

use crate::simd::Simd;

/// P at a row's largest score. It cancels in the result, and keeps the products of the smallest weights with
/// ordinary values out of the subnormal range, where x86 processors take a hundred times as long.
pub(crate) const P_SCALE: f32 = 256.0;

/// The running maximum of a row that has seen no key. It is finite so that a hidden score minus it is -∞, not NaN.
pub(crate) const NO_SCORE: f32 = f32::MIN;

/// The minimax polynomial for 2^x on [-1/2, 1/2] that is exact at 0, highest power first; its relative error is 1e-7.
#[expect(clippy::approx_constant, reason = "the fit is not the Taylor series")]
pub(crate) const EXP2: [f32; 6] = [0.001_326_472_7, 0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0];

/// Adding this rounds a small number to an integer, and leaves that integer's biased exponent in the lowest bits.
pub(crate) const ROUNDER: f32 = (3 << 22) as f32 + 127.0;

/// A row's online softmax over the keys so far.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SoftmaxState {
    /// The largest score.
    pub row_max: f32,
    /// The sum of P, relative to `row_max`.
    pub row_sum: f32,
}

/// How a softmax falls to a row's keys and to its sink.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shares {
    pub keys: f32,
    pub sink: f32,
    /// That of both.
    pub lse: f64,
}

/// The exponential of scaled scores.
///
/// The scale is applied after the maximum is subtracted, where it cannot overflow upwards. In base 2 it is at least 1,
/// so it keeps the order of scores and -∞ alike.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Softmax {
    /// The scale, in base 2.
    score_factor: f32,
    /// The difference from the maximum at which a weight becomes zero.
    cutoff: f32,
    scale: f64,
}

impl Softmax {
    /// For a scale of at least `ln 2`.
    pub(crate) fn new(scale: f64) -> Self {
        let score_factor = (scale * LOG2_E) as f32;
        Self { score_factor, cutoff: -127.0 / score_factor, scale }
    }

    /// P for scores in a row whose maximum is `max`: zero if hidden or about to underflow, NaN for NaN.
    ///
    /// Each step depends on the last, so several vectors go through the steps together to keep the pipelines full.
    #[inline(always)]
    pub(crate) fn probabilities<S: Simd, const N: usize>(
        self,
        simd: S,
        scores: [S::Vector; N],
        max: S::Vector,
    ) -> [S::Vector; N] {
        let (factor, rounder) = (simd.splat(self.score_factor), simd.splat(ROUNDER));
        let (mut whole, mut fraction) = (scores, scores);
        for index in 0..N {
            fraction[index] = simd.pin(simd.max(simd.splat(self.cutoff), simd.sub(scores[index], max)));
        }
        for index in 0..N {
            whole[index] = simd.pin(simd.mul_add(fraction[index], factor, rounder));
        }
        for index in 0..N {
            fraction[index] = simd.pin(simd.mul_add(fraction[index], factor, simd.sub(rounder, whole[index])));
        }
        let mut power = [simd.splat(EXP2[0] * P_SCALE); N];
        for coefficient in &EXP2[1..] {
            for index in 0..N {
                power[index] = simd.pin(simd.mul_add(power[index], fraction[index], simd.splat(coefficient * P_SCALE)));
            }
        }
        for index in 0..N {
            power[index] = simd.mul(power[index], simd.shift_into_exponent(whole[index]));
        }
        power
    }

    #[inline(always)]
    pub(crate) fn probability<S: Simd>(self, simd: S, score: S::Vector, max: S::Vector) -> S::Vector {
        self.probabilities(simd, [score], max)[0]
    }

    /// The factor on O and `row_sum` when the maximum rises from `old` to `new`.
    #[inline(always)]
    pub(crate) fn rescale<S: Simd>(self, simd: S, old: S::Vector, new: S::Vector) -> S::Vector {
        simd.mul(self.probability(simd, old, new), simd.splat(1.0 / P_SCALE))
    }

    /// The LSE, which is -∞ for a row that saw no key.
    pub(crate) fn lse(self, state: SoftmaxState) -> f64 {
        f64::from(state.row_max) * self.scale + f64::from(state.row_sum / P_SCALE).ln()
    }

    pub(crate) fn with_sink(self, state: SoftmaxState, sink: f32) -> Shares {
        let (max, sum, sink) =
            (f64::from(state.row_max) * self.scale, f64::from(state.row_sum / P_SCALE), f64::from(sink));
        if sum == 0.0 {
            return Shares { keys: 0.0, sink: 1.0, lse: sink };
        }
        if sink == f64::NEG_INFINITY {
            return Shares { keys: 1.0, sink: 0.0, lse: self.lse(state) };
        }
        let top = max.max(sink);
        let (keys, sink) = (sum * (max - top).exp(), (sink - top).exp());
        let total = keys + sink;
        Shares { keys: (keys / total) as f32, sink: (sink / total) as f32, lse: top + total.ln() }
    }
}
