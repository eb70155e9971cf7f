//! Gradients.

use heedful::{DType, Error, ErrorKind, Layout, Options};
use itertools::{Itertools, iproduct};
use proptest::prelude::*;

use super::probes::{one_if, tag, uniform};
use super::property::holds;
use super::sequences::{KINDS, both_sides};
use super::strategies::{self as any, Features};
use super::{dtypes, usual, with_every_option};
use crate::rig::Role::{DBias, DK, DLse, DOut, DQ, DSinks, DV, K, Lse, Q, Sinks, V};
use crate::rig::{
    Axis, Bias, Case, Data, Hidden, Keys, Lengths, Mask, Pass, Placement, Role, Sequences, TestCall, Verdict, noise,
};
use crate::subjects::{Limits, Subject};

tests!("backward":
    shapes, masks, scores, strides, packed, cached, paged, softcap, alibi, f32_bias, narrow_bias, mask, dropout, sinks,
    several, sequences_with_options, widths, scale_not_positive, every_pair_counts, dv_reads_out_the_weights,
    dlse_alone, dbias_of_every_broadcast, the_lowest_bias, dsinks_sum_over_rows, a_share_of_longer_rows, empty_rows,
    zero_length, nan_stays_in_its_sequence, many_tiles, calls_at_once, wrong_gradient_is_refused, limits_are_exact,
    pages_outside_the_window, few_keys_for_many_heads, wide_heads, wide_heads_with_options, wide_heads_with_many_blocks,
    wide_heads_in_patches, many_keys, narrow_window_in_groups, one_tile_for_many_queries, short_heads,
    narrow_heads, short_sequences_of_one_head, few_rows_for_many_keys, dbias_from_many_sequences;
    full: wide_sequences_in_patches
);

const CASES: u32 = 20;

/// `cases` as backward passes, with anything that those may have or lack.
fn trained(subject: &dyn Subject, cases: impl Strategy<Value = Case>) -> Verdict {
    let choices = [0.3, 0.8, 0.25].map(proptest::bool::weighted);
    let cases = (cases, choices).prop_map(|(case, [dlse, trains_scores, deterministic])| {
        any::affordable(Case { dlse, trains_scores, ..case }.backward().with(|it| it.deterministic(deterministic)))
    });
    holds(subject, CASES, cases)
}

fn shapes(subject: &dyn Subject) -> Verdict {
    trained(subject, any::shapes(subject.limits()))
}

fn masks(subject: &dyn Subject) -> Verdict {
    trained(subject, (any::usual(subject.limits()), any::masks()).prop_map(|(case, mask)| case.options(mask)))
}

fn scores(subject: &dyn Subject) -> Verdict {
    trained(subject, (any::usual(subject.limits()), any::data()).prop_map(|(case, data)| case.data(data)))
}

fn strides(subject: &dyn Subject) -> Verdict {
    let limits = subject.limits();
    let rich = any::dressed(any::ragged(any::usual(limits), any::any_keys()), Features::several(limits));
    let cases = (prop_oneof![any::usual(limits), rich], any::all_placements());
    trained(subject, cases.prop_map(|(case, placements)| Case { placements, ..case }))
}

fn packed(subject: &dyn Subject) -> Verdict {
    trained(subject, any::ragged(any::usual(subject.limits()), Just(Keys::Packed)))
}

fn cached(subject: &dyn Subject) -> Verdict {
    trained(subject, any::ragged(any::usual(subject.limits()), Just(Keys::Cached)))
}

fn paged(subject: &dyn Subject) -> Verdict {
    trained(subject, any::ragged(any::usual(subject.limits()), any::pages()))
}

fn pages_outside_the_window(subject: &dyn Subject) -> Verdict {
    for ((size, options), case) in iproduct!([1, 16], both_sides(33)).zip(usual(subject).cycle()) {
        let sequences = Sequences::new(Keys::Paged(size), &[(5, 230), (5, 80)]);
        case.sequences(sequences).options(options).backward().run(subject)?;
    }
    Ok(())
}

/// One tile of keys, whose heads a GPU deals to several blocks.
fn few_keys_for_many_heads(subject: &dyn Subject) -> Verdict {
    for (case, (group, width)) in usual(subject).cycle().zip([(6, 64), (3, 36), (2, 256)]) {
        let case = case.lengths(200, 50).heads(1, 1, group).widths(width, width).backward();
        case.run(subject)?;
        let lengths = Lengths { padding: 3, spare: 9, ..(200, 40).into() };
        case.sequences(Sequences::new(Keys::Cached, &[lengths])).run(subject)?;
    }
    Ok(())
}

fn alone(subject: &dyn Subject, feature: fn(&mut Features)) -> Verdict {
    trained(subject, any::dressed(any::usual(subject.limits()), Features::only(feature)))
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
    trained(subject, any::dressed(any::usual(subject.limits()), Features::several(subject.limits())))
}

fn sequences_with_options(subject: &dyn Subject) -> Verdict {
    let limits = subject.limits();
    trained(subject, any::dressed(any::ragged(any::usual(limits), any::any_keys()), Features::several(limits)))
}

/// NVIDIA GPUs have other kernels above 256.
fn wide_heads(subject: &dyn Subject) -> Verdict {
    for ((head_dim, v_head_dim), dtype) in [(576, 512), (264, 40)].into_iter().zip(dtypes(subject).cycle()) {
        Case::new(dtype, 70, 133)
            .widths(head_dim, v_head_dim)
            .options(Options::new().causal(true))
            .backward()
            .run(subject)?;
    }
    Ok(())
}

fn wide_heads_with_options(subject: &dyn Subject) -> Verdict {
    let limits = subject.limits();
    let plain = || (any::usual(limits), any::data()).prop_map(|(case, data)| case.data(data));
    let cases = any::dressed(prop_oneof![plain(), any::ragged(plain(), any::any_keys())], Features::several(limits));
    trained(subject, (cases, proptest::sample::select(&[264, 512])).prop_map(|(case, width)| case.width(width)))
}

/// On `mma.sync` they put off dK and dV for 16 blocks of queries. A deterministic call leaves all of these to one tile.
fn wide_heads_with_many_blocks(subject: &dyn Subject) -> Verdict {
    for dtype in dtypes(subject).take(1) {
        let case = Case::new(dtype, 1, 9).heads(1, 1, 17).width(264);
        case.options(Options::new().deterministic(true)).backward().run(subject)?;
    }
    Ok(())
}

/// On Hopper they take a patch of blocks at a time, whose side is 256 keys and queries on the emulator. These are cut along
/// the queries, the keys and the heads, and have rows and keys that meet nothing.
fn wide_heads_in_patches(subject: &dyn Subject) -> Verdict {
    let (causal, window) = (Options::new().causal(true), Options::new().window(20, 9));
    let shapes = [(300, 270, 1, Options::new()), (130, 140, 3, causal), (520, 270, 1, causal), (70, 600, 1, window)];
    for ((q_len, kv_len, group, options), dtype) in shapes.into_iter().zip(dtypes(subject).take(2).cycle()) {
        Case::new(dtype, q_len, kv_len).heads(1, 1, group).widths(264, 40).options(options).backward().run(subject)?;
    }
    Ok(())
}

/// Short sequences share a patch, and a long one has several.
fn wide_sequences_in_patches(subject: &dyn Subject) -> Verdict {
    let list = [(3, 70), (0, 5), (66, 0), (270, 290), (9, 130)];
    for (keys, dtype) in KINDS.into_iter().zip(dtypes(subject).take(2).cycle()) {
        let case = Case::new(dtype, 0, 0).groups(1, 1).widths(264, 40).causal();
        case.sequences(Sequences::new(keys, &list).unclaimed(7)).backward().run(subject)?;
    }
    Ok(())
}

fn widths(subject: &dyn Subject) -> Verdict {
    let equal = [1, 8, 32, 40, 63, 64, 72, 96, 128, 136, 192, 255, 256].map(|width| (width, width));
    for ((head_dim, v_head_dim), dtype) in equal.into_iter().chain([(192, 128), (64, 128)]).zip(dtypes(subject).cycle())
    {
        Case::new(dtype, 70, 133).widths(head_dim, v_head_dim).backward().run(subject)?;
    }
    Ok(())
}

fn scale_not_positive(subject: &dyn Subject) -> Verdict {
    for (case, scale) in iproduct!(usual(subject), [0.0, -0.125]) {
        case.lengths(100, 91).options(Options::new().causal(true).scale(scale)).backward().run(subject)?;
    }
    Ok(())
}

/// One lost pair of tiles hides in the rounding of a long sum. Here each query splits its weight between two keys, so
/// that every gradient is a sum of a few terms.
fn every_pair_counts(subject: &dyn Subject) -> Verdict {
    const LENGTH: usize = 401;
    for (case, deterministic) in usual(subject).cycle().zip([false, false, true]) {
        let case = case.lengths(LENGTH, LENGTH).options(Options::new().deterministic(deterministic)).backward();
        let code = |key: usize, channel| noise(case.seed, K, [0, key % LENGTH, 0, channel]).signum();
        let call = case.call().fill(K, |[_, key, _, c]| code(key, c));
        call.fill(Q, |[_, query, _, c]| 2.0 * (code(37 * query, c) + code(101 * query + 5, c))).run(subject)?;
    }
    Ok(())
}

/// With `dout` the identity, channel `i` of dv holds the weights of query `i`.
fn dv_reads_out_the_weights(subject: &dyn Subject) -> Verdict {
    for (case, (q_len, kv_len, left)) in iproduct!(usual(subject), [(64, 64, 64), (50, 200, 70), (1, 8, 3)]) {
        let case = case.lengths(q_len, kv_len).options(Options::new().causal(true).window(left, None)).backward();
        let outcome = uniform(case).fill(DOut, |[_, query, _, c]| one_if(c == query)).run(subject)?;
        outcome.expect_of(DV, |[_, key, _, query]| {
            let position = query + kv_len - q_len;
            let seen = position.saturating_sub(left)..position + 1;
            one_if(query < q_len && seen.contains(&key)) / seen.len() as f32
        })?;
        outcome.expect_of(DK, |_| 0.0)?;
    }
    Ok(())
}

/// The gradient of the log-sum-exp by a score is its weight.
fn dlse_alone(subject: &dyn Subject) -> Verdict {
    for case in usual(subject) {
        let case = Case { dlse: true, ..case }.lengths(70, 32).heads(2, 1, 2).options(Options::new().scale(0.5));
        let call = uniform(case.backward()).fill(DOut, |_| 0.0).fill(DLse, tag).fill(K, |[.., c]| c as f32);
        let outcome = call.run(subject)?;
        outcome.expect_of(DQ, |[batch, query, head, c]| 0.5 * c as f32 * tag([batch, query, head, 0]))?;
        outcome.expect_of(DV, |_| 0.0)?;
    }
    Ok(())
}

fn dbias_of_every_broadcast(subject: &dyn Subject) -> Verdict {
    for (axes, case) in (0..16).zip(usual(subject).cycle()) {
        let mask = Mask { broadcast: [1, 2, 4, 8].map(|axis| axes & axis != 0), hidden: Hidden::Scattered(0.2) };
        // Without dlse, the sum over slots is zero.
        let case = Case { dlse: true, ..case }.lengths(35, 45).heads(2, 1, 2).causal().backward();
        case.bias(Bias { mask, is_f32: axes % 3 == 0, stays_finite: false }).run(subject)?;
    }
    Ok(())
}

/// A padded batch as transformers makes it, with rows in which every key has the lowest bias.
fn the_lowest_bias(subject: &dyn Subject) -> Verdict {
    for (case, is_f32) in iproduct!(usual(subject), [true, false]) {
        let bias = Bias { mask: Mask::new(Hidden::RowsAndFirst(40)), is_f32, stays_finite: true };
        let case = case.lengths(70, 100).bias(bias).pass(Pass::Both);
        case.run(subject)?;
        // The loss ignores those rows, and then they must not disturb the others.
        let dout = |index @ [_, query, ..]: [usize; 4]| one_if(query % 3 != 1) * noise(case.seed, DOut, index);
        let outcome = case.call().fill(DOut, dout).run(subject)?;
        outcome.each(DV, "no gradient for hidden keys", |[_, key, ..], value| (value == 0.0) == (key < 40))?;
    }
    Ok(())
}

/// Each row gives half its weight to the sink, so that `dout·out` is half the width.
fn dsinks_sum_over_rows(subject: &dyn Subject) -> Verdict {
    for (case, q_len) in iproduct!(usual(subject), [1, 200]) {
        let call = uniform(case.lengths(q_len, 20).heads(2, 1, 3).sinks(0.0).backward()).fill(Sinks, |_| 20f32.ln());
        let outcome = call.fill(V, |_| 1.0).fill(DOut, |[_, _, head, _]| head as f32).run(subject)?;
        outcome.expect_of(DSinks, |[.., head]| -0.25 * (2 * q_len * case.v_head_dim * head) as f32)?;
    }
    Ok(())
}

/// Ring attention passes the log-sum-exp of all keys with some of them.
fn a_share_of_longer_rows(subject: &dyn Subject) -> Verdict {
    for case in usual(subject) {
        let call = uniform(case.lengths(70, 32).backward()).fill(DOut, |_| 1.0).prepared(subject)?;
        call.fill(Lse, |_| 128f32.ln()).run(subject)?.expect_of(DV, |_| 70.0 / 128.0)?;
    }
    Ok(())
}

fn empty_rows(subject: &dyn Subject) -> Verdict {
    for case in usual(subject).map(|case| Case { dlse: true, ..case }.backward()) {
        let outcome = case.lengths(200, 60).causal().run(subject)?;
        outcome.each(DQ, "zeros where no key is seen", |[_, query, ..], value| query >= 140 || value == 0.0)?;
        let mask = Mask::new(Hidden::RowsAndFirst(3));
        for case in [case.mask(mask), case.bias(Bias { mask, ..Bias::NOISE })] {
            let outcome = case.lengths(70, 70).run(subject)?;
            outcome.each(DQ, "zeros where no key is seen", |[_, query, ..], value| query % 3 != 1 || value == 0.0)?;
            outcome.each(DK, "zeros where no query looks", |[_, key, ..], value| key >= 3 || value == 0.0)?;
        }
    }
    Ok(())
}

fn zero_length(subject: &dyn Subject) -> Verdict {
    let sizes = iproduct!([0, 8], [8, 0], [2, 0], [2, 0], [2, 0]);
    for ((q_len, kv_len, batch, kv_heads, group), case) in sizes.zip(usual(subject).cycle()) {
        let case = Case { dlse: true, ..case }.lengths(q_len, kv_len).heads(batch, kv_heads, group).backward();
        case.run(subject)?;
        case.place(&[DQ, DK, DV], Placement::Offset(1)).run(subject)?;
        with_every_option(case).run(subject)?;
    }
    Ok(())
}

fn nan_stays_in_its_sequence(subject: &dyn Subject) -> Verdict {
    for (keys, case) in KINDS.into_iter().zip(usual(subject).cycle()) {
        let sequences = Sequences::new(keys, &[(20, 30), (9, 41), (70, 70)]);
        let case = Case { dlse: true, ..case }.sequences(sequences).with(|it| it.deterministic(true)).backward();
        let clean = case.run(subject)?;
        let call = [Q, K, V, DOut, DLse].into_iter().fold(case.call(), |call, role| call.spoil(role, 1));
        let spoilt = call.run_unjudged(subject)?;
        [0, 2].into_iter().try_for_each(|sequence| spoilt.same_sequence(sequence, &clean, sequence))?;
    }
    Ok(())
}

/// Several tiles for each multiprocessor of a GPU, after the device's own forward pass.
fn many_tiles(subject: &dyn Subject) -> Verdict {
    let (batch, kv_heads) = if subject.limits().emulated { (1, 2) } else { (5, 13) };
    for (case, causal) in usual(subject).zip([true, false]) {
        let case = case.lengths(260, 390).heads(batch, kv_heads, 2).options(Options::new().causal(causal));
        case.data(Data::Large).pass(Pass::Both).call().sampled().run(subject)?;
    }
    Ok(())
}

/// Hopper adds to dQ in another way beyond 1,024 keys.
fn many_keys(subject: &dyn Subject) -> Verdict {
    for (case, (head_dim, v_head_dim)) in usual(subject).cycle().zip([(64, 64), (128, 128), (192, 128)]) {
        case.lengths(270, 1030).heads(1, 1, 1).widths(head_dim, v_head_dim).causal().backward().run(subject)?;
    }
    Ok(())
}

/// Hopper cuts it into pieces.
fn one_tile_for_many_queries(subject: &dyn Subject) -> Verdict {
    Case::new(DType::BF16, 1200, 100).heads(1, 1, 1).widths(128, 128).backward().run(subject).map(drop)
}

/// In f32 a CPU keeps few rows of up to three vectors in registers, and reads keys of up to two in order.
fn narrow_heads(subject: &dyn Subject) -> Verdict {
    let sizes = [(7, 70, 3), (1, 531, 8), (7, 69, 16), (3, 3, 27), (7, 71, 40)];
    for (dtype, (q_len, kv_len, width)) in iproduct!(dtypes(subject).filter(|&dtype| dtype == DType::F32), sizes) {
        let case = Case::new(dtype, q_len, kv_len).heads(1, 2, 1).width(width).place(&[K, V], Placement::HeadsFirst);
        case.run(subject)?;
        case.backward().run(subject)?;
    }
    Ok(())
}

/// A CPU joins them in one tile.
fn short_heads(subject: &dyn Subject) -> Verdict {
    let sizes = [(1, 5, 1, 8), (1, 21, 3, 24), (3, 2, 1, 40), (7, 37, 1, 64), (2, 9, 2, 16)];
    for ((q_len, kv_len, group, width), case) in sizes.into_iter().zip(usual(subject).cycle()) {
        let case = case.lengths(q_len, kv_len).heads(2, 7, group).causal();
        let case = case.place(&[Q, K, V, DK, DV], Placement::HeadsFirst);
        for (case, pass) in iproduct!([case.width(width), with_every_option(case)], [Pass::Forward, Pass::Backward]) {
            case.pass(pass).run(subject)?;
        }
    }
    Ok(())
}

/// A CPU takes them as the heads of one sequence.
fn short_sequences_of_one_head(subject: &dyn Subject) -> Verdict {
    for ((q_len, is_shared), case) in iproduct!([1, 3], [false, true]).zip(usual(subject).cycle()) {
        let mask = Mask { broadcast: [is_shared, false, false, false], hidden: Hidden::Scattered(0.2) };
        let case = Case { dlse: true, ..case }.lengths(q_len, 19).heads(5, 1, 1).causal();
        let cases =
            [case.with(|it| it.dropout(0.2, case.seed)), case.mask(mask), case.bias(Bias { mask, ..Bias::NOISE })];
        for (case, pass) in iproduct!(cases, [Pass::Forward, Pass::Backward]) {
            case.pass(pass).run(subject)?;
        }
    }
    Ok(())
}

/// On a CPU up to 1,024 keys are one tile, whose sums have parts of 256.
fn few_rows_for_many_keys(subject: &dyn Subject) -> Verdict {
    for ((q_len, kv_len), case) in [(1, 257), (3, 1024), (2, 1025)].into_iter().zip(usual(subject).cycle()) {
        let case = case.lengths(q_len, kv_len).heads(1, 2, 1).backward();
        case.run(subject)?;
        case.data(Data::Large).bias(Bias::NOISE).run(subject)?;
    }
    Ok(())
}

/// A CPU sums it in the main pass where it has heads enough for its threads, and else in a pass of its own.
fn dbias_from_many_sequences(subject: &dyn Subject) -> Verdict {
    let mask = Mask { broadcast: [true, false, false, false], hidden: Hidden::Scattered(0.2) };
    for ((q_len, kv_heads), case) in iproduct!([2, 40], [1, 5]).zip(usual(subject).cycle()) {
        let case = case.lengths(q_len, 100).heads(3, kv_heads, 1).backward();
        case.bias(Bias { mask, ..Bias::NOISE }).run(subject)?;
    }
    Ok(())
}

/// A GPU then takes a group's heads one after another.
fn narrow_window_in_groups(subject: &dyn Subject) -> Verdict {
    for (case, deterministic) in usual(subject).cycle().zip([false, true]) {
        let options = Options::new().window(Some(70), Some(9)).deterministic(deterministic);
        case.lengths(300, 300).groups(1, 3).options(options).backward().run(subject)?;
    }
    Ok(())
}

/// Calls that share a kernel must share no accumulator or lock.
fn calls_at_once(subject: &dyn Subject) -> Verdict {
    let case = Case::new(DType::BF16, 140, 260).groups(1, 2).options(Options::new().deterministic(true)).backward();
    let cases = [case, Case { seed: case.seed ^ 1, ..case.causal() }];
    let alone: Vec<_> = cases.iter().map(|case| case.call().sampled().run(subject)).try_collect()?;
    let together = TestCall::run_together(cases.map(|case| vec![case.call(), case.call()]).into(), subject)?;
    together.iter().enumerate().try_for_each(|(nth, outcome)| outcome.same_bits(&alone[nth / 2]))
}

fn wrong_gradient_is_refused(subject: &dyn Subject) -> Verdict {
    let case = Case::new(DType::BF16, 8, 8).heads(2, 2, 1).bias(Bias::NOISE).sinks(0.0).backward();
    for role in Role::GRADIENTS {
        let mut call = case.call();
        let (layout, [batch, length, heads, width]) = (&mut call.job.tensors[role].layout, case.shape(role));
        *layout = Layout::contiguous(layout.dtype(), [batch, length, heads, width - 1])?;
        call.run_refused(subject, |error| matches!(error, Error::Shape { .. }))?;
        let call = case.place(&[role], Placement::Broadcast(Axis::Channel)).call();
        call.run_refused(subject, |error| matches!(error, Error::SelfOverlap { .. }))?;
    }
    for (gradient, other) in [(DQ, Q), (DQ, DOut), (DV, DK), (DK, Role::Out), (DBias, Role::Bias), (DSinks, Lse)] {
        let mut call = case.call();
        call.job.tensors[gradient].first = call.job.tensors[other].first;
        call.run_refused(subject, |error| matches!(error, Error::Overlap { .. }))?;
    }
    Ok(())
}

fn limits_are_exact(subject: &dyn Subject) -> Verdict {
    let limits @ Limits { trained_width, .. } = subject.limits();
    let edges = [limits.v_head_dim.min(trained_width), trained_width]
        .into_iter()
        .unique()
        .flat_map(|it| [it, it + 1])
        .filter(|&width| width <= Limits::ALL.head_dim);
    let widths = edges.flat_map(|width| [(width, width), (width, 64), (64, width)]);
    for (&dtype, (head_dim, v_head_dim)) in iproduct!(Limits::ALL.dtypes, widths) {
        let call = Case::new(dtype, 8, 8).widths(head_dim, v_head_dim).backward().call();
        if head_dim.max(v_head_dim) > trained_width || v_head_dim > limits.v_head_dim || !limits.takes(dtype) {
            call.run_refused(subject, |error| error.kind() == ErrorKind::Unsupported)?;
        } else {
            call.run(subject)?;
        }
    }
    Ok(())
}
