//! Random soft caps, slopes, biases, masks, dropout and sinks.

use proptest::prelude::*;
use proptest::sample::select;

use super::{affordable, is_frugal};
use crate::rig::{Bias, Case, Hidden, Mask, Scores, Slopes};
use crate::subjects::Limits;

/// Which of them a case has: all that may take a kernel of its own.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::suite) struct Features {
    pub softcap: bool,
    pub alibi: bool,
    pub bias: bool,
    /// Whether the bias has q's dtype.
    pub narrow_bias: bool,
    pub mask: bool,
    pub dropout: bool,
    pub sinks: bool,
    pub negative_scale: bool,
}

impl Features {
    pub(in crate::suite) fn only(set: fn(&mut Self)) -> Just<Self> {
        let mut features = Self::default();
        set(&mut features);
        Just(features)
    }

    /// Any combination, or all of them at once wherever kernels are dear.
    pub(in crate::suite) fn several(limits: Limits) -> impl Strategy<Value = Self> + use<> {
        any::<[bool; 8]>().prop_map(move |chosen| {
            let [softcap, alibi, bias, mask, dropout, sinks, narrow_bias, negative_scale] =
                if is_frugal(limits) { [true, true, true, true, true, true, false, false] } else { chosen };
            Self { softcap, alibi, bias, narrow_bias, mask, dropout, sinks, negative_scale }
        })
    }
}

/// `cases`, with any values for their `features`.
pub(in crate::suite) fn dressed(
    cases: impl Strategy<Value = Case>,
    features: impl Strategy<Value = Features>,
) -> impl Strategy<Value = Case> {
    // A kernel that divides the bias or the cap by the scale fails on the small ones.
    let scale = prop_oneof![6 => Just(None), 2 => (0.0..0.5).prop_map(Some), 1 => select(&[0.0, 1e-30]).prop_map(Some)];
    let softcap = select(&[30.0, 50.0, 2.0, 2.0, 0.5, 1e-3, 1e4]);
    let dropout = (select(&[0.1, 0.1, 0.5, 0.9, 0.003, 1.0]), any::<u64>(), proptest::option::of(any::<u64>()));
    let slopes = select(&[Slopes::ByHead, Slopes::BySequenceAndHead]);
    let sinks = select(&[0.0, 4.0, 4.0, -3.0, 150.0, -150.0, f32::NEG_INFINITY]);
    let values = (scale, softcap, dropout, slopes, (mask(), any::<bool>()), mask(), sinks);
    (cases, features, values).prop_map(|(case, has, values)| {
        let (scale, softcap, (dropout, seed, added_seed), slopes, (hiding, stays_finite), mask, sinks) = values;
        let scores = Scores {
            bias: has.bias.then_some(Bias { mask: hiding, is_f32: !has.narrow_bias, stays_finite }),
            mask: has.mask.then_some(mask),
            slopes: has.alibi.then_some(slopes),
            sinks: has.sinks.then_some(sinks),
            seed: added_seed.filter(|_| has.dropout),
        };
        let options = case.options.scale(if has.negative_scale { Some(-scale.unwrap_or(0.1)) } else { scale });
        let options = options.softcap(has.softcap.then_some(softcap));
        affordable(Case { scores, ..case.options(if has.dropout { options.dropout(dropout, seed) } else { options }) })
    })
}

fn mask() -> impl Strategy<Value = Mask> {
    let side = || select(&[16, 64, 128, 50]);
    let hidden = prop_oneof![
        2 => Just(Hidden::Nothing),
        3 => select(&[0.1, 0.5, 0.97]).prop_map(Hidden::Scattered),
        2 => side().prop_map(Hidden::Squares),
        1 => side().prop_map(Hidden::AllButOne),
        2 => select(&[0, 5, 64, 130]).prop_map(Hidden::RowsAndFirst),
    ];
    let broadcast = [0.5, 0.5, 0.25, 0.1].map(proptest::bool::weighted);
    (broadcast, hidden).prop_map(|(broadcast, hidden)| Mask { broadcast, hidden })
}
