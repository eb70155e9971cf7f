//! The soft cap, `c · tanh(s / c)`.

use crate::simd::Simd;

/// A minimax fit of `tanh(x) / x` on [0, 9.2] by a quotient of polynomials in x², highest power first. Its relative
/// error is 3e-8.
const NUMERATOR: [f32; 5] = [1.306_790_8e-8, 2.040_719e-5, 0.003_483_561, 0.133_709_9, 1.0];
const DENOMINATOR: [f32; 5] = [7.660_65e-7, 0.000_326_579_1, 0.025_831_498, 0.467_043_07, 1.0];

/// Here the fit has safely passed 1, so that a saturated score is exactly the cap, and has no gradient.
const SATURATED: f32 = 11.0;

/// Below this square, `tanh(x)` rounds to `x`.
const LINEAR: f32 = f32::EPSILON / 2.0;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Cap {
    cap: f32,
    reciprocal: f32,
}

impl Cap {
    pub(super) fn new(cap: f64) -> Self {
        Self { cap: cap as f32, reciprocal: cap.recip() as f32 }
    }

    #[inline(always)]
    pub(crate) fn apply<S: Simd>(self, simd: S, score: S::Vector) -> S::Vector {
        self.apply_with_slope(simd, score).0
    }

    /// The capped score, and its derivative. NaN is passed on.
    #[inline(always)]
    pub(crate) fn apply_with_slope<S: Simd>(self, simd: S, score: S::Vector) -> (S::Vector, S::Vector) {
        let x = within(simd, simd.mul(score, simd.splat(self.reciprocal)), SATURATED);
        let square = simd.mul(x, x);
        let ratio = simd.div(polynomial(simd, NUMERATOR, square), polynomial(simd, DENOMINATOR, square));
        let tanh = within(simd, simd.mul(x, ratio), 1.0);
        // Under a large cap `x` may have underflowed.
        let capped = simd.if_less(square, simd.splat(LINEAR), score, simd.mul(tanh, simd.splat(self.cap)));
        (capped, simd.sub(simd.splat(1.0), simd.mul(tanh, tanh)))
    }
}

#[inline(always)]
fn within<S: Simd>(simd: S, x: S::Vector, limit: f32) -> S::Vector {
    simd.min(simd.splat(limit), simd.max(simd.splat(-limit), x))
}

#[inline(always)]
fn polynomial<S: Simd>(simd: S, coefficients: [f32; 5], x: S::Vector) -> S::Vector {
    let mut sum = simd.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = simd.mul_add(sum, x, simd.splat(coefficient));
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::Cap;
    use crate::simd::{Simd, lanes, test_each_isa};

    fn capped<S: Simd>(simd: S, cap: f64, score: f32) -> [f32; 2] {
        let (capped, slope) = Cap::new(cap).apply_with_slope(simd, simd.splat(score));
        [capped, slope].map(|vector| lanes(&[vector])[0])
    }

    test_each_isa! {
        fn any_cap_is_accurate_on_any_score<S>(simd) {
            let magnitudes = (f32::MIN_POSITIVE.to_bits()..f32::MAX.to_bits()).step_by(30_011).map(f32::from_bits);
            for score in magnitudes.flat_map(|magnitude| [magnitude, -magnitude]) {
                for cap in [1e-30, 0.3, 50.0, 1e30] {
                    let ([given, slope], tanh) = (capped(simd, cap, score).map(f64::from), (f64::from(score) / cap).tanh());
                    assert!((given / (cap * tanh) - 1.0).abs() < 4.0 * f64::from(f32::EPSILON), "{score:e} under {cap:e}");
                    assert!((slope - (1.0 - tanh * tanh)).abs() < 8.0 * f64::from(f32::EPSILON), "{score:e} under {cap:e}");
                }
            }
        }

        fn the_ends_are_exact<S>(simd) {
            assert_eq!(capped(simd, 30.0, 0.0), [0.0, 1.0]);
            assert_eq!(capped(simd, 30.0, 400.0), [30.0, 0.0]);
            assert_eq!(capped(simd, 30.0, f32::NEG_INFINITY), [-30.0, 0.0]);
            assert!(capped(simd, 30.0, f32::NAN).iter().all(|number| number.is_nan()));
        }
    }
}
