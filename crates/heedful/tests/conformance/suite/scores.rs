//! What changes the scores or the weights, in the forward pass.

use heedful::{Anchor, DType, Options};
use itertools::iproduct;
use proptest::prelude::*;

use super::probes::{identity, one_if, uniform};
use super::property::holds;
use super::strategies::{self as any, Features};
use super::{usual, with_every_option};
use crate::rig::Role::{self, AlibiSlopes, K, Q, Sinks, V};
use crate::rig::{Bias, Case, Data, Hidden, Mask, Slopes, Verdict};
use crate::subjects::Subject;

tests!("scores":
    softcap, alibi, f32_bias, narrow_bias, mask, dropout, sinks, several, strides, softcap_of_large_scores,
    the_cap_comes_before_the_bias, a_negative_scale_turns_only_the_product, alibi_counts_from_the_anchor,
    every_broadcast, the_lowest_bias_hides_nothing, hidden_tiles, sinks_take_weight_and_give_nothing,
    dropout_leaves_the_denominator, the_seed_tensor_adds_to_the_seed
);

const CASES: u32 = 30;

/// Many rows, and few.
const SHAPES: [(usize, usize); 2] = [(70, 60), (2, 60)];

fn alone(subject: &dyn Subject, feature: fn(&mut Features)) -> Verdict {
    holds(subject, CASES, any::dressed(any::usual(subject.limits()), Features::only(feature)))
}

fn softcap(subject: &dyn Subject) -> Verdict {
    alone(subject, |has| has.softcap = true)
}

fn alibi(subject: &dyn Subject) -> Verdict {
    alone(subject, |has| has.alibi = true)
}

fn f32_bias(subject: &dyn Subject) -> Verdict {
    alone(subject, |has| has.bias = true)
}

fn narrow_bias(subject: &dyn Subject) -> Verdict {
    alone(subject, |has| (has.bias, has.narrow_bias) = (true, true))
}

fn mask(subject: &dyn Subject) -> Verdict {
    alone(subject, |has| has.mask = true)
}

fn dropout(subject: &dyn Subject) -> Verdict {
    alone(subject, |has| has.dropout = true)
}

fn sinks(subject: &dyn Subject) -> Verdict {
    alone(subject, |has| has.sinks = true)
}

fn several(subject: &dyn Subject) -> Verdict {
    let cases = (any::usual(subject.limits()), any::data()).prop_map(|(case, data)| case.data(data));
    holds(subject, CASES, any::dressed(cases, Features::several(subject.limits())))
}

fn strides(subject: &dyn Subject) -> Verdict {
    let cases = (any::usual(subject.limits()), any::all_placements());
    let cases = cases.prop_map(|(case, placements)| Case { placements, ..case });
    holds(subject, CASES, any::dressed(cases, Features::several(subject.limits())))
}

/// A `tanh` made of exponentials overflows, and one that is applied to −∞ brings a hidden key back.
fn softcap_of_large_scores(subject: &dyn Subject) -> Verdict {
    let numbers = [(50.0, None), (1.0, Some(1e4)), (1e-30, None), (1e30, None)];
    for (((q_len, kv_len), (cap, scale)), case) in iproduct!(SHAPES, numbers).zip(usual(subject).cycle()) {
        let options = Options::new().causal(true).softcap(cap).scale(scale);
        case.lengths(q_len, kv_len).options(options).data(Data::Large).run(subject)?;
    }
    Ok(())
}

/// Two keys, whose products are 0 and 8, and of which the second has the value 1 and the bias −1. The other options
/// do nothing.
fn second_weight(subject: &dyn Subject, scale: f64) -> Verdict {
    let case = with_every_option(Case::new(DType::BF16, 70, 2)).mask(Mask::new(Hidden::Nothing));
    let call = case.sinks(f32::NEG_INFINITY).with(|options| options.scale(scale).softcap(2.0).dropout(1e-9, 0)).call();
    let call =
        call.fill(Q, |[.., c]| one_if(c == 0)).fill(K, |[_, key, ..]| 8.0 * key as f32).fill(AlibiSlopes, |_| 0.0);
    let call = call.fill(V, |[_, key, ..]| key as f32).fill(Role::Bias, |[.., key]| -(key as f32));
    let score = 2.0 * (8.0 * scale as f32 / 2.0).tanh() - 1.0;
    call.run(subject)?.expect(|_| 1.0 / (1.0 + (-score).exp()))
}

fn the_cap_comes_before_the_bias(subject: &dyn Subject) -> Verdict {
    second_weight(subject, 0.5)
}

fn a_negative_scale_turns_only_the_product(subject: &dyn Subject) -> Verdict {
    second_weight(subject, -0.25)
}

fn alibi_counts_from_the_anchor(subject: &dyn Subject) -> Verdict {
    for (case, (q_len, kv_len), anchor) in iproduct!(usual(subject), SHAPES, [Anchor::BottomRight, Anchor::TopLeft]) {
        let case = case.lengths(q_len, kv_len).heads(2, 1, 2).options(Options::new().anchor(anchor));
        let slope = |sequence: usize, head: usize| 0.05 * (1 + 2 * sequence + head) as f32;
        let call = uniform(case.alibi(Slopes::BySequenceAndHead)).fill(AlibiSlopes, |[.., s, head]| slope(s, head));
        call.fill(V, identity).run(subject)?.expect(|[sequence, query, head, key]| {
            let position = query as f32 + if anchor == Anchor::TopLeft { 0.0 } else { kv_len as f32 - q_len as f32 };
            let weight = |key: usize| (-slope(sequence, head) * (position - key as f32).abs()).exp();
            one_if(key < kv_len) * weight(key) / (0..kv_len).map(weight).sum::<f32>()
        })?;
    }
    Ok(())
}

fn every_broadcast(subject: &dyn Subject) -> Verdict {
    let shapes = [(40, 45), (3, 64), (35, 32)].into_iter().cycle();
    for ((axes, (q_len, kv_len)), case) in (0..16).zip(shapes).zip(usual(subject).cycle()) {
        let mask = Mask { broadcast: [1, 2, 4, 8].map(|axis| axes & axis != 0), hidden: Hidden::Scattered(0.3) };
        let case = case.lengths(q_len, kv_len).heads(2, 1, 2);
        case.mask(mask).run(subject)?;
        case.bias(Bias { mask, is_f32: axes % 3 == 0, stays_finite: false }).run(subject)?;
    }
    Ok(())
}

/// In base 2 it would overflow to −∞. Where every key has it, the row is not empty, and its weights still sum to 1.
fn the_lowest_bias_hides_nothing(subject: &dyn Subject) -> Verdict {
    for (case, (q_len, kv_len), is_f32) in iproduct!(usual(subject), [(70, 300), (2, 1500)], [true, false]) {
        let bias = Bias { mask: Mask::new(Hidden::RowsAndFirst(kv_len - 40)), is_f32, stays_finite: true };
        case.lengths(q_len, kv_len).bias(bias).call().fill(V, |_| 1.0).run(subject)?.expect(|_| 1.0)?;
    }
    Ok(())
}

fn hidden_tiles(subject: &dyn Subject) -> Verdict {
    let patterns = [Hidden::Squares(128), Hidden::AllButOne(128), Hidden::Squares(256), Hidden::RowsAndFirst(520)];
    for ((hidden, (q_len, kv_len)), case) in iproduct!(patterns, [(300, 600), (3, 1500)]).zip(usual(subject).cycle()) {
        let (case, mask) = (case.lengths(q_len, kv_len).data(Data::Shifted(-120.0)), Mask::new(hidden));
        case.mask(mask).run(subject)?;
        if hidden == Hidden::Squares(128) {
            case.bias(Bias { mask, ..Bias::NOISE }).call().sampled().run(subject)?;
        }
    }
    Ok(())
}

fn sinks_take_weight_and_give_nothing(subject: &dyn Subject) -> Verdict {
    for (case, (q_len, kv_len)) in iproduct!(usual(subject), SHAPES.into_iter().chain([(3, 0)])) {
        let case = case.lengths(q_len, kv_len).heads(2, 2, 2).options(Options::new().causal(true).scale(0.3));
        let outcome = uniform(case.sinks(0.0)).fill(V, |_| 1.0).fill(Sinks, |[.., head]| head as f32).run(subject)?;
        let keys = |query: usize| (query + 1 + kv_len).saturating_sub(q_len) as f32;
        let total = |query, head: usize| keys(query) + (head as f32).exp();
        outcome.expect(|[_, query, head, _]| keys(query) / total(query, head))?;
        outcome.each_row("the sink in the lse", |at @ [_, query, head]| {
            (outcome.lse(at) - total(query, head).ln()).abs() < 1e-2
        })?;
    }
    Ok(())
}

fn dropout_leaves_the_denominator(subject: &dyn Subject) -> Verdict {
    for case in usual(subject) {
        let case = case.lengths(100, 64).heads(2, 1, 2).options(Options::new().dropout(0.25, 7));
        let outcome = uniform(case).fill(V, identity).run(subject)?;
        let is_kept = |index| outcome.get(Role::Out, index) != 0.0;
        outcome.expect(|index| one_if(is_kept(index)) / 64.0 / 0.75)?;
        outcome.each_row("an lse of ln 64", |at| (outcome.lse(at) - 64f32.ln()).abs() < 1e-2)?;
        let weights = iproduct!(0..2, 0..100, 0..2, 0..64).map(<[usize; 4]>::from);
        let share = weights.clone().filter(|&index| is_kept(index)).count() as f32 / weights.count() as f32;
        if (share - 0.75).abs() > 0.015 {
            return Err(format!("{share} of the weights are kept in {case}").into());
        }
    }
    Ok(())
}

/// The sum carries from the low half to the high, and wraps.
fn the_seed_tensor_adds_to_the_seed(subject: &dyn Subject) -> Verdict {
    let seeds = [(0x1_8000_0001, 0x8000_0002_9000_0000), (u64::MAX, 2)];
    for (((q_len, kv_len), (seed, added)), case) in iproduct!(SHAPES, seeds).zip(usual(subject).cycle()) {
        let with = |seed: u64| case.lengths(q_len, kv_len).options(Options::new().dropout(0.5, seed));
        with(seed).seed_tensor(added).run(subject)?.same_bits(&with(seed.wrapping_add(added)).run(subject)?)?;
    }
    Ok(())
}
