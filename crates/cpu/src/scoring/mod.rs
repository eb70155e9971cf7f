//! What the options do between a product `q·k` and P, written once for every kernel.
//!
//! The terms that need no product, the masks and the band's edge are summed up in one *offset* for each score, which is
//! -∞ where the key is hidden. Offsets are made before the products, so that a tile in which they hide everything is
//! skipped. What does need the product is the *transform*.

mod dropout;
mod key_mask;
mod scorer;

use std::ops::Range;

use heedful_core::expr::MaskBounds;
use heedful_core::{Attention, Extra, View};

pub(crate) use self::dropout::Dropper;
use self::key_mask::KeyMask;
pub(crate) use self::scorer::{Inside, Scorer};
use crate::block_mask::Table;
use crate::interpreter::{Bindings, Program, Programs, Transform};
use crate::simd::{Simd, lanes};
use crate::softmax::Softmax;

const HIDDEN: f32 = f32::NEG_INFINITY;

pub(crate) struct Scoring<'a> {
    /// The part of the scale that is applied to one side before the product: its sign, and a power of two.
    pub query_factor: f32,
    /// The rest of the scale, which is positive.
    pub product_factor: f32,
    /// Takes products if the scoring [is plain](Self::is_plain), and else scores.
    pub softmax: Softmax,
    pub dropper: Option<Dropper<'a>>,
    /// Dropout's factor on the weights that it keeps.
    pub gain: f32,
    programs: Option<&'static Programs>,
    bindings: Bindings<'a>,
    key_mask: Option<KeyMask<'a>>,
}

impl<'a> Scoring<'a> {
    pub(crate) fn new(attention: &'a Attention<View<'a>>) -> Self {
        let (problem, extras, dropout) = (attention.problem(), attention.extras(), attention.dropout());
        let (query_factor, product_factor) = split(problem.scale());
        let (scores, table) = (problem.scores(), Table::of(attention));
        let scoring = Self {
            query_factor: query_factor as f32,
            product_factor: product_factor as f32,
            softmax: Softmax::new(product_factor),
            dropper: dropout.map(|dropout| Dropper { dropout, problem }),
            gain: dropout.map_or(1.0, |dropout| dropout.gain as f32),
            key_mask: extras.get(Extra::Mask).and_then(KeyMask::new),
            programs: (scores.is_some() || table.is_some()).then(|| Programs::of(scores)),
            bindings: Bindings { options: problem.options(), extras, table, product_factor: product_factor as f32 },
        };
        if scoring.is_plain() { scoring } else { Self { softmax: Softmax::new(1.0), ..scoring } }
    }

    /// Whether it has any option but dropout.
    #[inline(always)]
    pub(crate) fn has_options(&self) -> bool {
        self.programs.is_some()
    }

    /// Whether a visible score is only a scaled product, so that the softmax can apply the scale in passing.
    #[inline(always)]
    pub(crate) fn is_plain(&self) -> bool {
        self.programs.is_none_or(|it| !it.has_terms && it.transform.is_none())
    }

    #[inline(always)]
    pub(crate) fn transform(&self) -> Option<&'static Transform> {
        self.programs?.transform.as_ref()
    }

    /// What an offset's score is still to be multiplied by: the scale, unless the transform or the softmax applies it.
    #[inline(always)]
    pub(crate) fn factor_before_offset(&self) -> f32 {
        if self.is_plain() || self.transform().is_some() { 1.0 } else { self.product_factor }
    }

    /// The tensors on which a score has a slope, each with the program for its gradient.
    pub(crate) fn gradients(&self) -> &'static [(Extra, Program)] {
        self.programs.map_or(&[], |programs| &programs.gradients)
    }

    #[inline(always)]
    fn bounds(&self) -> Option<&'static MaskBounds> {
        self.programs?.bounds.as_ref()
    }
}

/// Adds an offset. A hidden score is -∞ whatever it was.
#[inline(always)]
pub(crate) fn offset_by<S: Simd>(simd: S, score: S::Vector, offset: S::Vector) -> S::Vector {
    simd.if_less(offset, simd.splat(f32::MIN), offset, simd.add(score, offset))
}

/// Narrows `keys`, by whole vectors at either end, to those that some row of `[row][pitch]` offsets leaves visible.
pub(crate) fn unhidden<S: Simd>(simd: S, offsets: &[S::Vector], pitch: usize, keys: &Range<usize>) -> Range<usize> {
    let mut columns = 0..keys.len().div_ceil(S::LANES);
    simd.enter(
        #[inline(always)]
        || {
            while !columns.is_empty() && hides_column(simd, &offsets[columns.start..], pitch) {
                columns.start += 1;
            }
            while !columns.is_empty() && hides_column(simd, &offsets[columns.end - 1..], pitch) {
                columns.end -= 1;
            }
        },
    );
    let key = |column: usize| keys.end.min(keys.start + column * S::LANES);
    key(columns.start)..key(columns.end)
}

#[inline(always)]
fn hides_column<S: Simd>(simd: S, offsets: &[S::Vector], pitch: usize) -> bool {
    let mut shown = simd.zero();
    for &offset in offsets.iter().step_by(pitch) {
        shown = simd.if_less(offset, simd.splat(f32::MIN), shown, simd.splat(1.0));
    }
    lanes(&[shown]).iter().all(|&lane| lane == 0.0)
}

/// A scale as two factors.
///
/// The first is its sign and, if it is small, a power of two, so that applying it is exact and a product overflows only
/// where its score does. The second is at least `ln 2`, as [`Softmax`] needs.
fn split(scale: f64) -> (f64, f64) {
    const EXPONENT_BITS: u64 = 0x7ff << 52;
    let in_base_two = scale.abs() * std::f64::consts::LOG2_E;
    let power_of_two = f64::from_bits(in_base_two.to_bits() & EXPONENT_BITS).min(1.0);
    (power_of_two.copysign(scale), if power_of_two == 0.0 { 1.0 } else { scale.abs() / power_of_two })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_two_factors_make_up_the_scale() {
        for scale in [0.125, 1.0, -0.3, 1e-30, 1e30, -9e37, 0.0] {
            let (query_factor, product_factor) = super::split(scale);
            assert!(product_factor >= std::f64::consts::LN_2 && query_factor * product_factor == scale, "{scale}");
        }
    }
}
