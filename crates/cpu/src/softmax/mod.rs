//! From scores to weights: the scale, the exponential, and the two numbers that sum up a row.

#[cfg(test)]
mod tests;

use std::f64::consts::LOG2_E;

use crate::simd::Simd;

/// The weight of a row's largest score. It cancels in the result, and keeps the products of the smallest weights with
/// ordinary values out of the subnormal range, where x86 processors take a hundred times as long.
const TOP_WEIGHT: f32 = 256.0;

/// The running maximum of a row that has seen no key. It is finite so that a hidden score minus it is -∞, not NaN.
pub(crate) const NO_SCORE: f32 = f32::MIN;

/// The minimax polynomial for 2^x on [-1/2, 1/2] that is exact at 0, highest power first; its relative error is 1e-7.
#[expect(clippy::approx_constant, reason = "the fit is not the Taylor series")]
const EXP2: [f32; 6] = [0.001_326_472_7, 0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0];

/// Adding this rounds a small number to an integer, and leaves that integer's biased exponent in the lowest bits.
const ROUNDER: f32 = (3 << 22) as f32 + 127.0;

/// A row's softmax over the keys so far.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Summary {
    /// The largest score.
    pub max: f32,
    /// The sum of the weights, relative to `max`.
    pub sum: f32,
}

/// The scale in base 2, as two factors.
///
/// Queries take its sign and, if it is small, its power of two, which is exact. What is left is at least 1, so it keeps
/// the order of scores and -∞ alike, and is applied after the maximum is subtracted, where it cannot overflow upwards.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Softmax {
    pub query_factor: f32,
    score_factor: f32,
    /// The difference from the maximum at which a weight becomes zero.
    cutoff: f32,
}

impl Softmax {
    pub(crate) fn new(scale: f64) -> Self {
        const EXPONENT_BITS: u64 = 0x7ff << 52;
        let magnitude = scale.abs() * LOG2_E;
        let power_of_two = f64::from_bits(magnitude.to_bits() & EXPONENT_BITS).min(1.0);
        let score_factor = if power_of_two == 0.0 { 1.0 } else { (magnitude / power_of_two) as f32 };
        Self { query_factor: power_of_two.copysign(scale) as f32, score_factor, cutoff: -127.0 / score_factor }
    }

    /// The weights of scores in a row whose maximum is `max`: zero if hidden or about to underflow, NaN for NaN.
    ///
    /// Each step depends on the last, so several vectors go through the steps together to keep the pipelines full.
    #[inline(always)]
    pub(crate) fn weights<S: Simd, const N: usize>(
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
        let mut power = [simd.splat(EXP2[0] * TOP_WEIGHT); N];
        for coefficient in &EXP2[1..] {
            for index in 0..N {
                power[index] =
                    simd.pin(simd.mul_add(power[index], fraction[index], simd.splat(coefficient * TOP_WEIGHT)));
            }
        }
        for index in 0..N {
            power[index] = simd.mul(power[index], simd.shift_into_exponent(whole[index]));
        }
        power
    }

    #[inline(always)]
    pub(crate) fn weight<S: Simd>(self, simd: S, score: S::Vector, max: S::Vector) -> S::Vector {
        self.weights(simd, [score], max)[0]
    }

    /// The factor that makes sums relative to the maximum `old` relative to `new`.
    #[inline(always)]
    pub(crate) fn correction<S: Simd>(self, simd: S, old: S::Vector, new: S::Vector) -> S::Vector {
        simd.mul(self.weight(simd, old, new), simd.splat(1.0 / TOP_WEIGHT))
    }

    /// The natural log-sum-exp, which is -∞ for a row that saw no key.
    pub(crate) fn lse(self, row: Summary) -> f32 {
        let max = f64::from(row.max) * f64::from(self.score_factor) / LOG2_E;
        (max + f64::from((row.sum / TOP_WEIGHT).ln())) as f32
    }
}
