//! Seeded random cases against the reference. Each test varies one thing most, so that its name locates a fault.

use std::cell::OnceCell;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestError, TestRunner};

use super::strategies as any;
use crate::rig::{Case, SETTINGS, Verdict};
use crate::subjects::Subject;

tests!("random": shapes, strides, masks, scales, scores, everything);

fn shapes(subject: &dyn Subject) -> Verdict {
    holds(subject, 0, any::shapes(subject.limits()))
}

fn strides(subject: &dyn Subject) -> Verdict {
    let cases = (any::shapes(subject.limits()), any::placements());
    holds(subject, 1, cases.prop_map(|(case, placements)| Case { placements, ..case }))
}

fn masks(subject: &dyn Subject) -> Verdict {
    holds(subject, 2, (any::shapes(subject.limits()), any::masks()).prop_map(|(case, mask)| case.options(mask)))
}

fn scales(subject: &dyn Subject) -> Verdict {
    let cases = (any::shapes(subject.limits()), any::masks(), any::scales());
    holds(subject, 3, cases.prop_map(|(case, mask, scale)| scaled(case.options(mask), scale)))
}

fn scores(subject: &dyn Subject) -> Verdict {
    holds(subject, 4, (any::shapes(subject.limits()), any::data()).prop_map(|(case, data)| case.data(data)))
}

fn everything(subject: &dyn Subject) -> Verdict {
    let scale = proptest::option::of(-0.5..0.5);
    let cases = (any::shapes(subject.limits()), any::placements(), any::masks(), scale, any::data());
    let cases = cases.prop_map(|(case, placements, mask, scale, data)| {
        scaled(Case { placements, data, ..case.options(mask) }, scale)
    });
    holds(subject, 5, cases)
}

/// A negative scale may take a kernel of its own, and compiling one takes longer than a hundred cases. So outside a
/// full run, only the most common widths get one.
fn scaled(case: Case, scale: Option<f64>) -> Case {
    let keeps_sign = SETTINGS.full || matches!(case.head_dim.max(case.v_head_dim), 33..=64 | 97..=128);
    case.options(case.options.scale(if keeps_sign { scale } else { scale.map(f64::abs) }))
}

/// `stream` keeps the tests from drawing the same shapes.
fn holds(subject: &dyn Subject, stream: u64, cases: impl Strategy<Value = Case>) -> Verdict {
    let mut runner = TestRunner::new(ProptestConfig {
        cases: if subject.limits().emulated { 10 } else { 100 } * if SETTINGS.full { 20 } else { 1 },
        rng_seed: RngSeed::Fixed(SETTINGS.seed.wrapping_mul(64).wrapping_add(stream)),
        failure_persistence: None,
        max_shrink_iters: 100,
        max_shrink_time: 2000,
        ..ProptestConfig::default()
    });
    // Reported beside the shrunk case, which says nothing if the first failure broke the device.
    let first = OnceCell::new();
    let result = runner.run(&cases, |case| {
        case.call().sampled().run(subject).map(drop).map_err(|failure| {
            let message = failure.message().unwrap_or_default();
            first.get_or_init(|| message.to_owned());
            TestCaseError::fail(message.to_owned())
        })
    });
    match (result, first.get()) {
        (Err(TestError::Fail(shrunk, _)), Some(first)) => {
            Err(format!("HEEDFUL_SEED={}: {first}\nshrunk: {shrunk}", SETTINGS.seed).into())
        }
        (result, _) => Ok(result?),
    }
}
