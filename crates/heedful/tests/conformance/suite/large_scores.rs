//! Rows whose LSE is too large for f32 to say what their weights are.

use heedful::DType;
use itertools::iproduct;
use proptest::prelude::*;

use super::probes::{identity, one_if, uniform};
use super::property::holds;
use super::strategies::{self as any, Features};
use super::usual;
use crate::rig::Role::{self, DK, DOut, DQ, DSinks, DV, K, Lse, Q, Sinks, V};
use crate::rig::{Bias, Case, Data, Pass, TestCall, Verdict, noise};
use crate::subjects::Subject;

tests!("large_scores":
    equal_scores_share_the_gradient, weights_are_the_forward_passes, one_key_leaves_no_gradient_to_the_scores,
    a_finite_mask_leaves_a_mean, a_sink_under_a_finite_mask, a_share_of_longer_rows, with_options
);

const CASES: u32 = 12;

/// Numbers that swallow an ordinary score.
const MASKS: [f32; 3] = [-1e9, f32::MIN, f32::MAX];

/// Every score is `mask`.
fn masked(case: Case, mask: f32) -> TestCall {
    uniform(case.bias(Bias::NOISE)).fill(Role::Bias, |_| mask)
}

fn equal_scores_share_the_gradient(subject: &dyn Subject) -> Verdict {
    let sizes = [(1, 1, 33280.0), (3, 70, 520.0), (70, 150, 24.0), (20, 40, 2080.0)];
    for (case, ((q_len, kv_len, element), scale)) in
        iproduct!(usual(subject), sizes.into_iter().zip([0.1, -0.1].repeat(2)))
    {
        let case = case.lengths(q_len, kv_len).groups(1, 2).with(|it| it.scale(scale)).pass(Pass::Both);
        let call = case.call().fill(Q, |_| element).fill(K, |_| element).fill(DOut, |_| 1.0);
        // The scores' gradients only cancel to within their rounding, and dk overflows f16.
        let outcome = call.fill(V, |_| 0.0).run(subject)?;
        outcome.expect_of(DV, |_| (2 * q_len) as f32 / kv_len as f32)?;
    }
    Ok(())
}

/// With v and `dout` the identity, the output and dv hold the weights of each pass. The scores differ by a few units in
/// their last place, so they must be summed alike too, and the reference cannot tell what is right.
fn weights_are_the_forward_passes(subject: &dyn Subject) -> Verdict {
    for (case, (q_len, shift)) in iproduct!(usual(subject), [(60, 1e5), (2, 3e6), (40, -3e6)]) {
        let case = case.lengths(q_len, 64).causal().data(Data::Shifted(shift));
        let forward = case.call().fill(V, identity).run_unjudged(subject)?;
        forward.each_row("a sum of 1", |at| (forward.row(at).iter().sum::<f32>() - 1.0).abs() < 0.01)?;
        let backward = case.pass(Pass::Both).call().fill(V, identity).fill(DOut, identity).run_unjudged(subject)?;
        let weight = |key, query| if query < q_len { forward.row([0, query, 0])[key] } else { 0.0 };
        backward.each(DV, "the forward pass's weights", |[_, key, _, query], value| {
            (value - weight(key, query)).abs() <= weight(key, query) / 50.0 + 1e-4
        })?;
    }
    Ok(())
}

/// Each query equals one key, which takes all of its weight. A delta from the rounded output would leave dS a remainder.
fn one_key_leaves_no_gradient_to_the_scores(subject: &dyn Subject) -> Verdict {
    for case in usual(subject) {
        let token = |[_, position, _, c]: [usize; 4]| 200.0 * noise(case.seed, K, [0, position, 0, c]);
        let outcome = case.lengths(50, 90).pass(Pass::Both).call().fill(Q, token).fill(K, token).run(subject)?;
        [DQ, DK].into_iter().try_for_each(|role| outcome.each(role, "zeros", |_, value| value == 0.0))?;
    }
    Ok(())
}

/// The longer rows are split, and taken in several launches.
fn a_finite_mask_leaves_a_mean(subject: &dyn Subject) -> Verdict {
    let sizes = [(40, 100), (2, 2200), (20, 300)];
    for (case, ((q_len, kv_len), mask)) in iproduct!(usual(subject), sizes.into_iter().zip(MASKS)) {
        for deterministic in [false, true].into_iter().take(if q_len == 2 { 2 } else { 1 }) {
            let case = case.lengths(q_len, kv_len).with(|it| it.deterministic(deterministic));
            let last_keys = |[_, key, ..]: [usize; 4]| one_if(key >= kv_len - 30);
            masked(case, mask).fill(V, last_keys).run(subject)?.expect(|_| 30.0 / kv_len as f32)?;
            let outcome = masked(case.pass(Pass::Both), mask).fill(DOut, |_| 100.0).run(subject)?;
            outcome.expect_of(DV, |_| 100.0 * q_len as f32 / kv_len as f32)?;
        }
    }
    Ok(())
}

/// The sink weighs as much as each of the three keys.
fn a_sink_under_a_finite_mask(subject: &dyn Subject) -> Verdict {
    for (case, mask) in usual(subject).cycle().zip(MASKS) {
        let call =
            |pass| masked(case.lengths(20, 3).sinks(0.0).pass(pass), mask).fill(Sinks, |_| mask).fill(V, |_| 1.0);
        call(Pass::Forward).run(subject)?.expect(|_| 0.75)?;
        let outcome = call(Pass::Both).fill(DOut, |_| 1.0).run(subject)?;
        outcome.expect_of(DV, |_| 20.0 / 4.0)?;
        outcome.expect_of(DSinks, |_| -20.0 * 0.25 * 0.75 * case.v_head_dim as f32)?;
    }
    Ok(())
}

fn a_share_of_longer_rows(subject: &dyn Subject) -> Verdict {
    for (case, score) in iproduct!(usual(subject), [5000.0, -5000.0]) {
        let call = masked(case.lengths(70, 32).backward(), score).fill(DOut, |_| 1.0).prepared(subject)?;
        call.fill(Lse, |_| score + 128f32.ln()).run(subject)?.expect_of(DV, |_| 70.0 / 128.0)?;
    }
    // Three units in the last place are a share too.
    for case in usual(subject) {
        let call = masked(case.lengths(70, 1).backward(), -1e6).fill(DOut, |_| 1.0).prepared(subject)?;
        let outcome = call.fill(Lse, |_| -1e6 + 0.1875).run_unjudged(subject)?;
        outcome.expect_of(DV, |_| 70.0 * (-0.1875f32).exp())?;
    }
    Ok(())
}

fn with_options(subject: &dyn Subject) -> Verdict {
    let limits = subject.limits();
    let cases = any::dressed(any::ragged(any::usual(limits), any::any_keys()), Features::several(limits));
    let cases = (cases, any::masks(), proptest::bool::ANY, proptest::sample::select(&[3000.0f32, -3000.0][..]));
    let large = |(case, mask, dlse, shift): (Case, heedful::Options, bool, f32)| {
        // Just past the limit, where the tolerance is tightest.
        let shift = if case.dtype == DType::BF16 { shift } else { shift / 10.0 };
        let case = case.with(|it| it.causal(mask.causal).window(mask.window.0, mask.window.1));
        any::affordable(Case { dlse, ..case }.data(Data::Shifted(shift)).pass(Pass::Both))
    };
    holds(subject, CASES, cases.prop_map(large))
}
