//! Top-k sparse attention, and DeepSeek's cache records.

use heedful::{DType, Record};
use itertools::{Itertools, iproduct};
use proptest::prelude::*;
use proptest::sample::select;

use super::probes::{one_if, tag, uniform};
use super::property::for_all;
use super::sequences::KINDS;
use super::{strategies as any, usual};
use crate::rig::Entries::{self, Distinct, Repeated, Short, Stray};
use crate::rig::Role::{DK, DOut, DQ, DV, Indices, K, NewK, Out, PageTable, Q, V};
use crate::rig::{
    AppendCase, Axis, Case, Data, Factors, Keys, Lengths, Lists, Pass, Placement, SETTINGS, Scale, Sequences, TestCall,
    Verdict, noise,
};
use crate::subjects::Subject;

tests!("sparse":
    shapes, sequences, strides, kinds_of_entries, each_entry_counts, blocks, shared_lists, long_lists,
    unlisted_slots_are_not_read, nan_reaches_only_who_lists_it, window_cap_and_sinks, a_missing_page_is_zeros,
    fp8_caches, latent, latent_sequences, a_result_ignores_the_batch,
    records_dense, records_listed, records_hold_their_values, records_placed, records_appended, records_rounded,
    gradients, gradients_of_sequences, gradients_of_each_entry, gradients_of_latent, gradients_skip_unlisted_slots,
    gradients_with_cap_and_sinks, gradients_at_large_scores, same_gradients_again, gradients_ignore_the_batch,
    gradients_of_long_lists, gradients_of_popular_keys
);

const ENTRIES: [Entries; 4] = [Distinct, Short, Repeated, Stray];

/// Those of V3.2 and of V4.
const LATENT_WIDTHS: [usize; 2] = [576, 512];

fn all(subject: &dyn Subject, cases: impl IntoIterator<Item = Case>) -> Verdict {
    cases.into_iter().try_for_each(|case| case.call().sampled().run(subject).map(drop))
}

/// Each item with each of the others in a full run, and otherwise with one of them in turn.
fn crossed<T: Clone, U: Clone>(items: impl IntoIterator<Item = T>, others: impl IntoIterator<Item = U>) -> Vec<(T, U)> {
    let (items, others) = (items.into_iter(), others.into_iter().collect_vec());
    if SETTINGS.full { iproduct!(items, others).collect() } else { items.zip(others.into_iter().cycle()).collect() }
}

/// MLA: the values are the first channels of the keys.
fn latent_case(head_dim: usize, heads: usize) -> Case {
    Case::new(DType::BF16, 0, 0).widths(head_dim, 512).groups(1, heads).place(&[V], Placement::InKeys)
}

/// The usual cases with GQA, and one of MLA.
fn models(subject: &dyn Subject) -> Vec<Case> {
    usual(subject).map(|case| case.groups(2, 3)).chain([latent_case(576, 16)]).collect()
}

fn in_blocks(case: Case, block: usize) -> Case {
    case.with(|options| options.index_block(block.try_into().expect("a block has a slot")))
}

/// Sequences with padding, with no key and with no query.
fn ragged(keys: Keys, queries: usize) -> Sequences {
    let padded = Lengths { queries, keys: 150, padding: 5, spare: 7 };
    Sequences::new(keys, &[padded, (1, 0).into(), (0, 17).into(), (2, 70).into()]).unclaimed(2)
}

/// `cases`, with any lists, and now and then a soft cap or sinks.
fn listed(cases: impl Strategy<Value = Case>) -> impl Strategy<Value = Case> {
    let top = prop_oneof![8 => 1..20usize, 8 => select(&[32, 63, 64, 65, 128, 129]), 1 => Just(0)];
    let (rarely, block) = (|| proptest::bool::weighted(0.2), select(&[1, 1, 1, 1, 2, 7, 16, 64]));
    (cases, top, block, select(&ENTRIES), [(); 3].map(|()| rarely()), rarely(), rarely()).prop_map(
        |(case, top, block, entries, broadcast, has_cap, has_sinks)| {
            let case = in_blocks(case, block).lists(Lists { top: top.min(256 / block), broadcast, entries });
            let case = if has_cap { case.with(|options| options.softcap(4.0)) } else { case };
            any::affordable(if has_sinks { case.sinks(1.0) } else { case })
        },
    )
}

fn holds(subject: &dyn Subject, count: u32, cases: impl Strategy<Value = Case>) -> Verdict {
    for_all(subject, count, listed(cases), |case| all(subject, [case]))
}

fn shapes(subject: &dyn Subject) -> Verdict {
    holds(subject, 20, any::usual(subject.limits()))
}

fn sequences(subject: &dyn Subject) -> Verdict {
    holds(subject, 20, any::ragged(any::usual(subject.limits()), any::any_keys()))
}

fn strides(subject: &dyn Subject) -> Verdict {
    let cases = any::ragged(any::usual(subject.limits()), any::any_keys());
    let cases = (cases, any::all_placements(), select(&[Pass::Forward, Pass::Backward]));
    holds(subject, 20, cases.prop_map(|(case, placements, pass)| Case { placements, pass, ..case }))
}

fn kinds_of_entries(subject: &dyn Subject) -> Verdict {
    let cases = crossed(iproduct!(ENTRIES, KINDS), models(subject)).into_iter();
    all(subject, cases.map(|((entries, keys), case)| case.sequences(ragged(keys, 6)).lists(Lists::new(70, entries))))
}

/// The first query lists key 3 twice and key 69 once, and the second nothing.
fn counting(case: Case) -> TestCall {
    uniform(case.lengths(2, 70).lists(Lists::new(8, Distinct)))
        .list(|[_, query, _]| if query == 0 { vec![3, -1, 69, 70, i32::MIN, 3] } else { vec![70, i32::MAX] })
}

fn each_entry_counts(subject: &dyn Subject) -> Verdict {
    for case in models(subject) {
        let outcome = counting(case).fill(V, |[_, key, ..]| key as f32).run(subject)?;
        outcome.expect(|[_, query, ..]| [25.0, 0.0][query])?;
        outcome.each_row("the log of the count", |at| (outcome.lse(at).exp() - [3.0, 0.0][at[1]]).abs() < 0.01)?;
    }
    Ok(())
}

/// Blocks reach over the ends of sequences, of pages and of the band.
fn blocks(subject: &dyn Subject) -> Verdict {
    let blocks = [(2, 40), (7, 9), (16, 5), (64, 3), (128, 2), (1000, 2)];
    all(
        subject,
        crossed(iproduct!(blocks, KINDS), models(subject)).into_iter().map(|(((block, top), keys), case)| {
            in_blocks(case, block).causal().sequences(ragged(keys, 4)).lists(Lists::new(top, Stray))
        }),
    )
}

fn shared_lists(subject: &dyn Subject) -> Verdict {
    let of_size_one = [[true, false, false], [false, true, false], [false, false, true], [true; 3]];
    let placements = Axis::ALL.map(Placement::Broadcast).into_iter().chain([Placement::Spread(Axis::Channel)]);
    let ways =
        of_size_one.map(|it| (it, Placement::Offset(1))).into_iter().chain(placements.map(|it| ([false; 3], it)));
    all(
        subject,
        crossed(ways, models(subject)).into_iter().map(|((broadcast, placement), case)| {
            Case { batch: 2, ..case }
                .lengths(3, 90)
                .lists(Lists { broadcast, ..Lists::new(33, Distinct) })
                .place(&[Indices], placement)
        }),
    )
}

/// One query, whose list a device may split. The maximum rises and falls along it.
fn long_lists(subject: &dyn Subject) -> Verdict {
    let top = if subject.limits().emulated { 700 } else { 2048 };
    all(
        subject,
        crossed([Distinct, Short, Stray, Distinct], models(subject)).into_iter().map(|(entries, case)| {
            let case = Case { threads: 7, ..case }.sequences(Sequences::new(Keys::Paged(64), &[(1, top + 99)]));
            case.lists(Lists::new(top, entries)).data(Data::Steps { tile: 16, step: 0.3 })
        }),
    )
}

/// A kernel that reads slot 0 for an entry that is none, and gives it no weight, still gets NaN.
fn skips_unlisted_slots(subject: &dyn Subject, pass: Pass) -> Verdict {
    for ((entries, keys), case) in crossed(iproduct!([Short, Stray], KINDS), models(subject)) {
        case.pass(pass)
            .sequences(ragged(keys, 2))
            .lists(Lists::new(19, entries))
            .call()
            .spoil_unlisted()
            .run(subject)?;
    }
    Ok(())
}

fn unlisted_slots_are_not_read(subject: &dyn Subject) -> Verdict {
    skips_unlisted_slots(subject, Pass::Forward)
}

/// Of the queries that list the last key, the causal mask hides it from all but the last.
fn nan_reaches_only_who_lists_it(subject: &dyn Subject) -> Verdict {
    for (role, case) in crossed([K, V, V, K], models(subject)) {
        let call = case.lengths(4, 40).causal().lists(Lists::new(3, Distinct)).call();
        let call = call.list(|[_, query, _]| vec![7, 39, query as i32]).set(role, [0, 39, 0, 5], f32::NAN);
        let outcome = call.set(role, [0, 1, 0, 5], f32::NAN).run(subject)?;
        outcome.each_row("NaN in two queries", |at @ [_, query, head]| {
            outcome.row(at)[5].is_nan() == (query % 2 == 1 && head < case.group)
        })?;
    }
    Ok(())
}

fn with_window_cap_and_sinks(subject: &dyn Subject, pass: Pass) -> Verdict {
    let cases =
        crossed(iproduct!(KINDS, [Short, Stray]), models(subject)).into_iter().map(|((keys, entries), case)| {
            let case =
                Case { dlse: true, ..case }.pass(pass).sequences(ragged(keys, 9)).lists(Lists::new(100, entries));
            case.with(|options| options.causal(true).window(Some(60), None).softcap(4.0)).sinks(1.0)
        });
    all(subject, cases)
}

fn window_cap_and_sinks(subject: &dyn Subject) -> Verdict {
    with_window_cap_and_sinks(subject, Pass::Forward)
}

/// The host refuses it, as without lists.
fn a_missing_page_is_zeros(subject: &dyn Subject) -> Verdict {
    let cases = models(subject).into_iter().chain(Record::ALL.map(|record| latent_case(512, 16).records(record)));
    for (case, page) in cases.zip([-1, i32::MAX, 4].into_iter().cycle()) {
        let case = case.sequences(Sequences::new(Keys::Paged(16), &[(2, 48)])).lists(Lists::new(40, Distinct));
        let zeroed = |call: TestCall, role| call.fill(role, |at| one_if(at[1] / 16 != 1) * tag(at) / 64.0);
        let call = [V, K].into_iter().fold(case.call(), zeroed).lie(PageTable, [0, 1], page);
        if subject.limits().checks_tables {
            call.run_refused(subject, |error| matches!(error, heedful::Error::NoSuchPage { .. }))?;
        } else {
            call.run(subject)?;
        }
    }
    Ok(())
}

fn fp8_caches(subject: &dyn Subject) -> Verdict {
    for ((keys, factors), &(q, kv)) in crossed(iproduct!(KINDS, [Factors::Any, Factors::Signed]), subject.limits().fp8)
    {
        let case = Case::new(q, 0, 0).width(128).groups(2, 4).fp8(kv).scaled(Scale::each(factors));
        case.sequences(ragged(keys, 3)).lists(Lists::new(70, Stray)).call().spoil_unlisted().run(subject)?;
    }
    Ok(())
}

fn latent(subject: &dyn Subject) -> Verdict {
    let shapes =
        [(8, 3, 129, Stray), (16, 1, 64, Distinct), (40, 2, 70, Repeated), (64, 3, 200, Short), (128, 2, 128, Stray)];
    all(
        subject,
        crossed(shapes, LATENT_WIDTHS).into_iter().map(|((heads, queries, top, entries), head_dim)| {
            latent_case(head_dim, heads).lengths(queries, 210).lists(Lists::new(top, entries)).sinks(1.0)
        }),
    )
}

fn latent_sequences(subject: &dyn Subject) -> Verdict {
    let kinds = [Keys::Paged(64), Keys::Packed, Keys::Paged(1), Keys::Cached];
    all(
        subject,
        crossed(kinds, LATENT_WIDTHS).into_iter().map(|(keys, head_dim)| {
            latent_case(head_dim, 64).causal().sequences(ragged(keys, 2)).lists(Lists::new(80, Stray))
        }),
    )
}

fn ignores_the_batch(subject: &dyn Subject, pass: Pass) -> Verdict {
    for (keys, case) in crossed([Keys::Packed, Keys::Cached, Keys::Paged(16), Keys::Paged(64)], models(subject)) {
        let case = Case { threads: 7, ..case }.pass(pass).with(|options| options.deterministic(true));
        let among = |list: &[_]| case.sequences(Sequences::new(keys, list).packed()).lists(Lists::new(300, Distinct));
        let alone = among(&[(2, 330)]).call().sampled().run(subject)?;
        among(&[(2, 330), (9, 37), (1, 400)]).call().run_unjudged(subject)?.same_sequence(0, &alone, 0)?;
    }
    Ok(())
}

fn a_result_ignores_the_batch(subject: &dyn Subject) -> Verdict {
    ignores_the_batch(subject, Pass::Forward)
}

/// Pages lie a multiple of 576 bytes apart, as in FlashMLA's caches.
fn in_records(record: Record, heads: usize) -> Case {
    latent_case(512, heads).records(record).place(&[K], Placement::Pitched(576))
}

fn records_dense(subject: &dyn Subject) -> Verdict {
    let shapes = [(Keys::Paged(64), 16, 2), (Keys::Cached, 8, 9), (Keys::Paged(2), 64, 1)];
    all(
        subject,
        iproduct!(Record::ALL, shapes).map(|(record, (keys, heads, queries))| {
            in_records(record, heads).causal().sequences(ragged(keys, queries))
        }),
    )
}

fn records_listed(subject: &dyn Subject) -> Verdict {
    let shapes = [(Keys::Paged(64), 64, Stray), (Keys::Packed, 8, Repeated), (Keys::Paged(1), 128, Short)];
    for (record, (keys, heads, entries)) in iproduct!(Record::ALL, shapes) {
        let case = in_records(record, heads).sequences(ragged(keys, 1)).lists(Lists::new(70, entries));
        case.sinks(1.0).call().spoil_unlisted().run(subject)?;
    }
    Ok(())
}

/// With one key the output is its value, to the bit: the product with the scale was rounded to bf16 already. The
/// scales are ordinary, or differ from token to token: tiny, or on either side of 2⁸, which times 2¹²⁰ overflows.
fn records_hold_their_values(subject: &dyn Subject) -> Verdict {
    for (record, gains) in iproduct!(Record::ALL, [[1.0; 3], [1e-30, 1.0, 3e3], [1e-30, 4e4, 1e25]]) {
        let case = in_records(record, 16).sequences(Sequences::new(Keys::Paged(4), &[(6, 6)]));
        let key = |at: [usize; 4]| gains[at[1] % 3] * noise(SETTINGS.seed, K, at);
        let call =
            || uniform(case.lists(Lists::new(1, Distinct))).fill(K, key).list(|[_, query, _]| vec![5 - query as i32]);
        let outcome = call().run(subject)?;
        let expected = call().run_by_reference()?;
        outcome.each(Out, "the value of the key", |at, value| value == expected.get(Out, at))?;
    }
    Ok(())
}

/// No part of a record need be aligned.
fn records_placed(subject: &dyn Subject) -> Verdict {
    use Placement::{Dense, Offset, Padded, Pitched, Reversed};
    let placements = [Dense, Offset(1), Pitched(1001), Reversed(Axis::Batch), Offset(8)];
    let apart = [Padded(Axis::Channel, 16), Reversed(Axis::Length)].map(|placement| (Record::V32, placement));
    let cases = crossed(iproduct!(Record::ALL, placements).chain(apart), [true, false]).into_iter();
    all(
        subject,
        cases.map(|((record, placement), has_lists)| {
            let case = in_records(record, 8).sequences(Sequences::new(Keys::Paged(16), &[(1, 40), (1, 9)]));
            Case { lists: has_lists.then_some(Lists::new(20, Stray)), ..case }.place(&[K], placement)
        }),
    )
}

fn records_appended(subject: &dyn Subject) -> Verdict {
    use Placement::{Dense, LengthLast, Offset, Pitched};
    let lists: [&[_]; 2] = [&[(0, 1), (15, 1), (16, 1)], &[(3, 70), (9, 0), (0, 2)]];
    let ways = [(Some(16), Pitched(576), Dense), (None, Dense, Offset(1)), (Some(3), Offset(1), LengthLast)];
    for (record, list, (page_size, cache, new)) in iproduct!(Record::ALL, lists, ways) {
        let case = AppendCase { page_size, ..AppendCase::new(DType::BF16, list).records(record) };
        let case = AppendCase { placements: case.placements.with(K, cache).with(NewK, new), ..case };
        let gain = |[_, token, _, channel]: [usize; 4]| 3f32.powi(((token + channel / 64) % 9) as i32 - 6);
        case.errand().fill(NewK, |at| gain(at) * noise(SETTINGS.seed, NewK, at)).run(subject)?;
    }
    Ok(())
}

/// Each token has one of these in each 64 channels, beside ties and subnormal numbers: a magnitude that just fits a
/// scale or just does not, the least scale and the largest, and what is not finite.
fn records_rounded(subject: &dyn Subject) -> Verdict {
    let peaks = [448.0, 450.0, -446.0, 0.0, 448.0 / 8192.0, 450.0 / 8192.0, 1e-30, 3e38, f32::INFINITY, f32::NAN];
    Record::ALL.into_iter().try_for_each(|record| {
        AppendCase::new(DType::BF16, &[(1, peaks.len())])
            .records(record)
            .errand()
            .fill(NewK, |[_, token, _, channel]| {
                let tie = f32::from_bits((127 * 16 - 1 - channel as u32 % 320) << 19);
                if channel % 64 == 7 * token % 64 { peaks[token] } else { tie * peaks[token].min(1e38) }
            })
            .run(subject)
    })
}

fn gradients(subject: &dyn Subject) -> Verdict {
    let cases = (any::usual(subject.limits()), any::<bool>());
    holds(subject, 15, cases.prop_map(|(case, dlse)| Case { dlse, ..case }.pass(Pass::Both)))
}

fn gradients_of_sequences(subject: &dyn Subject) -> Verdict {
    holds(subject, 15, any::ragged(any::usual(subject.limits()), any::any_keys()).prop_map(Case::backward))
}

fn gradients_of_each_entry(subject: &dyn Subject) -> Verdict {
    for case in models(subject) {
        let outcome = counting(case.backward()).fill(DOut, |_| 3.0).run(subject)?;
        outcome.expect_of(DV, |[_, key, ..]| case.group as f32 * (2.0 * one_if(key == 3) + one_if(key == 69)))?;
        outcome.each(DK, "zeros, as q is", |_, value| value == 0.0)?;
        outcome.each(DQ, "zeros for an empty list", |[_, query, ..], value| query == 0 || value == 0.0)?;
    }
    Ok(())
}

fn gradients_of_latent(subject: &dyn Subject) -> Verdict {
    let shapes = [(8, 5, 129, Repeated), (64, 3, 70, Short), (128, 2, 64, Stray)];
    all(
        subject,
        crossed(shapes, LATENT_WIDTHS).into_iter().map(|((heads, queries, top, entries), head_dim)| {
            latent_case(head_dim, heads).lengths(queries, 90).lists(Lists::new(top, entries)).pass(Pass::Both)
        }),
    )
}

/// More keys than a device takes in one go.
fn gradients_of_long_lists(subject: &dyn Subject) -> Verdict {
    let case = in_blocks(latent_case(576, 2), 64).lengths(2, 400).lists(Lists::new(62, Repeated));
    all(subject, [case.backward()])
}

/// Each row of dk and dv is a long sum, whose terms have one sign.
fn gradients_of_popular_keys(subject: &dyn Subject) -> Verdict {
    let queries = if subject.limits().emulated { 100 } else { 3000 };
    usual(subject).try_for_each(|case| {
        let case = Case { threads: 7, ..case }.width(64).lengths(queries, 5).lists(Lists::new(3, Distinct));
        case.backward().call().fill(DOut, |_| 1.0).run(subject).map(drop)
    })
}

fn gradients_skip_unlisted_slots(subject: &dyn Subject) -> Verdict {
    skips_unlisted_slots(subject, Pass::Backward)
}

fn gradients_with_cap_and_sinks(subject: &dyn Subject) -> Verdict {
    with_window_cap_and_sinks(subject, Pass::Both)
}

/// Rows whose LSE is too coarse to give their weights. With equal scores, each entry has the same share.
fn gradients_at_large_scores(subject: &dyn Subject) -> Verdict {
    for (entries, case) in crossed(ENTRIES, models(subject)) {
        let case = case.pass(Pass::Both);
        let shift = if case.dtype == DType::BF16 { 3000.0 } else { -300.0 };
        all(subject, [case.lengths(5, 150).lists(Lists::new(70, entries)).data(Data::Shifted(shift)).sinks(shift)])?;
        let call = [Q, K].into_iter().fold(counting(case), |call, role| call.fill(role, |_| 2080.0));
        let outcome = call.fill(V, |_| 0.0).fill(DOut, |_| 3.0).run(subject)?;
        outcome.expect_of(DV, |[_, key, ..]| case.group as f32 * (2.0 * one_if(key == 3) + one_if(key == 69)))?;
    }
    Ok(())
}

/// Many queries add to each row of dk and dv.
fn same_gradients_again(subject: &dyn Subject) -> Verdict {
    for case in models(subject) {
        let case = Case { threads: 7, ..case }.lengths(40, 50).lists(Lists::new(30, Stray)).sinks(1.0);
        let case = case.pass(Pass::Both).with(|options| options.deterministic(true));
        let first = case.call().sampled().run(subject)?;
        Case { lends_workspace: true, ..case }.call().run_unjudged(subject)?.same_bits(&first)?;
    }
    Ok(())
}

fn gradients_ignore_the_batch(subject: &dyn Subject) -> Verdict {
    ignores_the_batch(subject, Pass::Both)
}
