//! Whether strided tensors share a byte.
//!
//! Address ranges are not enough: an output may be one slice of a buffer whose other slices are the inputs. The exact
//! question is whether `Σ strideᵢ · xᵢ` can land in an interval, with each `xᵢ` bounded. That is hard in general, but
//! immediate for strides that nest, as those of real tensors do. A search that runs too long reports an overlap.

use std::cmp::Reverse;
use std::ops::Range;

use crate::{Layout, Tensor};

const SEARCH_STEPS: u32 = 1 << 22;

/// `stride · x` for any `x` in `0..=most`.
#[derive(Clone, Copy)]
struct Term {
    stride: i128,
    most: i128,
}

/// Whether two tensors share a byte.
#[inline(always)]
pub fn overlaps(a: &impl Tensor, b: &impl Tensor) -> bool {
    meet(&bytes(a), &bytes(b)) && interleave(a.layout(), b.layout(), bytes(b).end - 1 - bytes(a).start)
}

#[inline(always)]
pub(crate) fn meet(a: &Range<i128>, b: &Range<i128>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// Likewise, for two whose ranges of bytes meet, with this distance from the first of `a` to the last of `b`.
fn interleave(a: &Layout, b: &Layout, distance: i128) -> bool {
    // Count a's bytes up from its lowest and b's down from its highest, so that all terms are positive.
    let byte_terms = |layout: &Layout| {
        let size = layout.dtype().size() as i128;
        let axes = terms(layout).map(|term| Term { stride: term.stride * size, ..term });
        axes.into_iter().chain([Term { stride: 1, most: size - 1 }])
    };
    can_sum_to(byte_terms(a).chain(byte_terms(b)), distance)
}

pub(crate) fn overlaps_itself(layout: &Layout) -> bool {
    let mut axes = terms(layout);
    axes.sort_unstable_by_key(|term| term.stride);
    // Two indices collide when their difference moves one axis forward, and the finer axes, either way, undo that.
    !layout.is_empty()
        && axes.iter().enumerate().any(|(at, axis)| {
            let finer = &axes[..at];
            let rest = finer.iter().map(|term| Term { most: 2 * term.most, ..*term });
            let target = reach(finer) - axis.stride;
            axis.most > 0 && target >= 0 && can_sum_to(rest.chain([Term { most: axis.most - 1, ..*axis }]), target)
        })
}

/// The smallest range of addresses that holds it.
#[inline(always)]
pub(crate) fn bytes(tensor: &impl Tensor) -> Range<i128> {
    let layout = tensor.layout();
    let at = |offset: isize| i128::from(tensor.address()) + offset as i128 * layout.dtype().size() as i128;
    let span = layout.span();
    at(span.start)..at(span.end)
}

fn terms(layout: &Layout) -> [Term; 4] {
    let (shape, strides) = (layout.shape(), layout.strides());
    std::array::from_fn(|axis| Term { stride: strides[axis].unsigned_abs() as i128, most: shape[axis] as i128 - 1 })
}

fn reach(terms: &[Term]) -> i128 {
    terms.iter().map(|term| term.stride * term.most).sum()
}

fn can_sum_to(terms: impl Iterator<Item = Term>, target: i128) -> bool {
    let mut terms: Vec<Term> = terms.filter(|term| term.stride > 0 && term.most > 0).collect();
    terms.sort_unstable_by_key(|term| Reverse(term.stride));
    terms.dedup_by(|next, kept| {
        let same = next.stride == kept.stride;
        kept.most += if same { next.most } else { 0 };
        same
    });
    search(&terms, target, &mut { SEARCH_STEPS })
}

fn search(terms: &[Term], target: i128, steps: &mut u32) -> bool {
    let Some((term, finer)) = terms.split_first() else { return target == 0 };
    let least = ((target - reach(finer)).max(0) + term.stride - 1) / term.stride;
    (least..=term.most.min(target / term.stride)).any(|x| {
        *steps = steps.saturating_sub(1);
        *steps == 0 || search(finer, target - x * term.stride, steps)
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::{DType, DeviceView};

    fn any_tensor() -> impl Strategy<Value = DeviceView> {
        let dtype = prop_oneof![Just(DType::F32), Just(DType::F16)];
        (dtype, [0..4usize, 1..4, 1..4, 1..4], prop::array::uniform4(-40..40isize), 500..600u64).prop_map(
            |(dtype, shape, strides, at)| {
                DeviceView::new(4 * at, Layout::strided(dtype, shape, strides).unwrap()).unwrap()
            },
        )
    }

    fn every_byte(tensor: &DeviceView) -> Vec<isize> {
        let layout = tensor.layout();
        let ([_, l, h, d], size) = (layout.shape(), layout.dtype().size() as isize);
        let offsets = (0..layout.len()).map(|n| layout.offset([n / d / h / l, n / d / h % l, n / d % h, n % d]));
        offsets.flat_map(|offset| (0..size).map(move |byte| tensor.address() as isize + offset * size + byte)).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn agrees_with_listing_every_byte(a in any_tensor(), b in any_tensor()) {
            let distinct: HashSet<_> = every_byte(&a).into_iter().collect();
            prop_assert_eq!(overlaps(&a, &b), every_byte(&b).iter().any(|byte| distinct.contains(byte)));
            prop_assert_eq!(overlaps_itself(a.layout()), distinct.len() < every_byte(&a).len());
        }
    }

    #[test]
    fn long_interleaved_slices_are_apart() {
        let layout = Layout::strided(DType::BF16, [64, 1 << 24, 32, 128], [1 << 38, 1 << 14, 128, 1]).unwrap();
        let slice = |element: u64| DeviceView::new(1024 + 2 * element, layout).unwrap();
        assert!(!overlaps(&slice(0), &slice(4096)));
        assert!(overlaps(&slice(0), &slice(4095)));
    }
}
