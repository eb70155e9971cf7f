//! Seeded random cases against the reference. Each test varies one thing most, so that its name locates a fault.

use proptest::prelude::*;

use super::property::holds;
use super::strategies as any;
use crate::rig::{Case, SETTINGS, Verdict};
use crate::subjects::Subject;

tests!("random": shapes, strides, masks, scales, scores, everything);

const CASES: u32 = 100;

fn shapes(subject: &dyn Subject) -> Verdict {
    holds(subject, CASES, any::shapes(subject.limits()))
}

fn strides(subject: &dyn Subject) -> Verdict {
    let cases = (any::shapes(subject.limits()), any::placements());
    holds(subject, CASES, cases.prop_map(|(case, placements)| Case { placements, ..case }))
}

fn masks(subject: &dyn Subject) -> Verdict {
    holds(subject, CASES, (any::shapes(subject.limits()), any::masks()).prop_map(|(case, mask)| case.options(mask)))
}

fn scales(subject: &dyn Subject) -> Verdict {
    let cases = (any::shapes(subject.limits()), any::masks(), any::scales());
    holds(subject, CASES, cases.prop_map(|(case, mask, scale)| scaled(case.options(mask), scale)))
}

fn scores(subject: &dyn Subject) -> Verdict {
    holds(subject, CASES, (any::shapes(subject.limits()), any::data()).prop_map(|(case, data)| case.data(data)))
}

fn everything(subject: &dyn Subject) -> Verdict {
    let scale = proptest::option::of(-0.5..0.5);
    let cases = (any::shapes(subject.limits()), any::placements(), any::masks(), scale, any::data());
    let cases = cases.prop_map(|(case, placements, mask, scale, data)| {
        scaled(Case { placements, data, ..case.options(mask) }, scale)
    });
    holds(subject, CASES, cases)
}

/// A negative scale may take a kernel of its own, and compiling one takes longer than a hundred cases. So outside a
/// full run, only the most common widths get one.
fn scaled(case: Case, scale: Option<f64>) -> Case {
    let keeps_sign = SETTINGS.full || matches!(case.head_dim.max(case.v_head_dim), 33..=64 | 97..=128);
    case.options(case.options.scale(if keeps_sign { scale } else { scale.map(f64::abs) }))
}
