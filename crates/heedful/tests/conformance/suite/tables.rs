//! Lengths and page numbers that point outside their buffers. The host refuses them. A GPU cannot say so without a
//! wait, so it stays inside the buffers and gives a documented result.

use heedful::Error;
use itertools::iproduct;

use super::{usual, with_every_option};
use crate::rig::Role::{CuSeqlensK, CuSeqlensQ, K, KvLengths, LeftPadding, PageTable, V};
use crate::rig::{Case, Keys, Lengths, Pass, Role, Sequences, TestCall, Verdict, noise};
use crate::subjects::Subject;

tests!("tables":
    lengths_are_clamped, starts_are_clamped, a_missing_page_is_zeros, starts_that_fall_stay_inside,
    lengths_are_clamped_in_backward, starts_are_clamped_in_backward, a_missing_page_is_zeros_in_backward,
    starts_that_fall_stay_inside_in_backward
);

/// The device's result must be that of the tables as they were before the lies.
fn is_corrected(subject: &dyn Subject, call: TestCall) -> Verdict {
    if subject.limits().checks_tables { is_refused(subject, call) } else { call.run(subject).map(drop) }
}

fn is_refused(subject: &dyn Subject, call: TestCall) -> Verdict {
    call.run_refused(subject, |error| matches!(error, Error::Entry { .. } | Error::NoSuchPage { .. }))
}

/// Few queries and many, with every dtype in turn.
fn cases(subject: &dyn Subject, pass: Pass) -> impl Iterator<Item = (usize, Case)> + use<> {
    [1, 1, 70, 70, 1].into_iter().cycle().zip(usual(subject).map(move |case| case.pass(pass)).cycle())
}

fn clamps_lengths(subject: &dyn Subject, pass: Pass) -> Verdict {
    // The first sequence fills its slots, the second has none filled, and the third has only padding.
    let lies = [
        [(KvLengths, 0, 49), (KvLengths, 1, -1), (LeftPadding, 2, 8), (LeftPadding, 0, -1)],
        [(KvLengths, 0, i32::MAX), (KvLengths, 1, i32::MIN), (LeftPadding, 2, i32::MAX), (LeftPadding, 0, i32::MIN)],
    ];
    let kinds = [Keys::Cached, Keys::Paged(16), Keys::Packed];
    for ((keys, lies), (queries, case)) in iproduct!(kinds, lies).zip(cases(subject, pass)) {
        let lengths = |padding, keys, spare| Lengths { queries, keys, padding, spare };
        let list = [lengths(0, 48, 0), lengths(0, 0, 5), lengths(7, 0, 2), lengths(3, 30, 0)];
        let case = case.sequences(Sequences::new(keys, &list));
        let lie = |call: TestCall, (table, sequence, entry)| call.lie(table, [0, sequence], entry);
        is_corrected(subject, lies.into_iter().fold(case.call(), lie))?;
        if subject.limits().checks_tables {
            lies.into_iter().try_for_each(|one| is_refused(subject, lie(case.call(), one)))?;
        }
    }
    Ok(())
}

fn clamps_starts(subject: &dyn Subject, pass: Pass) -> Verdict {
    let lies = [(2, 200), (2, i32::MAX), (0, -1), (0, i32::MIN)];
    for ((table, (index, entry)), (queries, case)) in
        iproduct!([CuSeqlensQ, CuSeqlensK], lies).zip(cases(subject, pass))
    {
        let case = case.sequences(Sequences::new(Keys::Packed, &[(queries, 30), (2, 50)]));
        is_corrected(subject, case.call().lie(table, [0, index], entry))?;
    }
    Ok(())
}

fn reads_zeros(subject: &dyn Subject, pass: Pass) -> Verdict {
    for ((size, entry), (queries, case)) in
        iproduct!([16, 1, 128], [Some(-1), None, Some(i32::MAX), Some(i32::MIN)]).zip(cases(subject, pass))
    {
        let case = case.sequences(Sequences::new(Keys::Paged(size), &[(queries, 20), (queries, 2 * size + 1)]));
        let with_a_blank_page = |call: TestCall, role: Role| {
            call.fill(role, |index @ [sequence, key, ..]| match (sequence, key / size) {
                (1, 1) => 0.0,
                _ => noise(case.seed, role, index),
            })
        };
        let past_the_pool = case.shape(K)[0] as i32;
        let call = [K, V].into_iter().fold(case.call(), with_a_blank_page);
        is_corrected(subject, call.lie(PageTable, [1, 1], entry.unwrap_or(past_the_pool)))?;
    }
    Ok(())
}

fn stays_inside(subject: &dyn Subject, pass: Pass) -> Verdict {
    let lies = [[i32::MAX, 0], [70, -70], [i32::MIN, i32::MAX], [1 << 30, 1]];
    let tables = iproduct!([CuSeqlensQ, CuSeqlensK], lies).enumerate();
    for ((nth, (table, [first, second])), (queries, case)) in tables.zip(cases(subject, pass)) {
        let case = case.groups(1, 2).sequences(Sequences::new(Keys::Packed, &[(queries, 30), (2, 50), (queries, 9)]));
        let case = if nth % 3 == 0 { with_every_option(case) } else { case.causal() };
        let call = case.call().lie(table, [0, 1], first).lie(table, [0, 2], second);
        if subject.limits().checks_tables { is_refused(subject, call) } else { call.run_contained(subject) }?;
    }
    Ok(())
}

macro_rules! in_both_passes {
    ($($test:ident => $forward:ident, $backward:ident;)*) => {$(
        fn $forward(subject: &dyn Subject) -> Verdict {
            $test(subject, Pass::Forward)
        }

        fn $backward(subject: &dyn Subject) -> Verdict {
            $test(subject, Pass::Backward)
        }
    )*};
}

in_both_passes! {
    clamps_lengths => lengths_are_clamped, lengths_are_clamped_in_backward;
    clamps_starts => starts_are_clamped, starts_are_clamped_in_backward;
    reads_zeros => a_missing_page_is_zeros, a_missing_page_is_zeros_in_backward;
    stays_inside => starts_that_fall_stay_inside, starts_that_fall_stay_inside_in_backward;
}
