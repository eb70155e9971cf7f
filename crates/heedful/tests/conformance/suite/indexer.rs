//! DeepSeek's indexer.

use heedful::{Anchor, DType, Error};
use itertools::iproduct;

use crate::rig::{Axis, Case, IndexerCase, Keys, Lengths, Placement, Role, Sequences, Verdict};
use crate::subjects::{Limits, Subject};

tests!("indexer":
    dtypes_and_heads, rounded_scores, sequences, pooled_keys, many_keys, ties, what_is_not_finite_wins, strides,
    zero_length, bad_tables, overlapping_output_is_refused;
    full: long_rows, several_strips
);

fn fp8(q_len: usize, kv_len: usize, heads: usize) -> Case {
    Case::new(DType::E4M3, q_len, kv_len).fp8(DType::E4M3).heads(2, 1, heads).width(128)
}

fn causal(case: Case, top: usize) -> IndexerCase {
    IndexerCase { causal: Some(Anchor::BottomRight), ..IndexerCase::new(case, top) }
}

/// Each pair of dtypes, with other heads, widths and queries.
fn typed() -> impl Iterator<Item = Case> {
    let plain = Limits::ALL.dtypes.iter().map(|&dtype| Case::new(dtype, 0, 0));
    let over_fp8 = Limits::ALL.fp8.iter().map(|&(q, k)| Case::new(q, 0, 0).fp8(k));
    let shapes =
        [(5, 64, 128), (19, 3, 64), (2, 40, 37), (1, 64, 128), (3, 20, 72), (9, 32, 128), (2, 64, 16), (1, 1, 1)];
    plain
        .chain(over_fp8)
        .zip(shapes)
        .map(|(case, (q_len, heads, width))| case.lengths(q_len, 300).heads(1, 1, heads).width(width))
}

fn dtypes_and_heads(subject: &dyn Subject) -> Verdict {
    typed().try_for_each(|case| IndexerCase { has_scales: case.fp8.is_some(), ..causal(case, 70) }.run(subject))
}

fn rounded_scores(subject: &dyn Subject) -> Verdict {
    typed().try_for_each(|case| IndexerCase { is_exact: false, ..IndexerCase::new(case, 150) }.run(subject))
}

fn ragged(keys: Keys) -> Case {
    let lengths = [(3, 200, 5, 9), (0, 40, 0, 0), (11, 7, 0, 3), (1, 0, 0, 0), (9, 131, 70, 0)];
    let lengths = lengths.map(|(queries, keys, padding, spare)| Lengths { queries, keys, padding, spare });
    fp8(0, 0, 32).width(32).sequences(Sequences::new(keys, &lengths).unclaimed(2))
}

fn sequences(subject: &dyn Subject) -> Verdict {
    let anchors = [Some(Anchor::BottomRight), None, Some(Anchor::TopLeft), Some(Anchor::BottomRight)];
    for (keys, causal) in [Keys::Cached, Keys::Packed, Keys::Paged(64), Keys::Paged(3)].into_iter().zip(anchors) {
        let case = Case { lends_workspace: causal.is_none(), ..ragged(keys) };
        IndexerCase { causal, ..IndexerCase::new(case, 6) }.run(subject)?;
    }
    Ok(())
}

fn pooled_keys(subject: &dyn Subject) -> Verdict {
    let pooled = |case| IndexerCase { compress_ratio: 4, ..causal(case, 3) };
    IndexerCase { causal: Some(Anchor::TopLeft), ..pooled(fp8(30, 7, 8).width(32)) }.run(subject)?;
    let started = |start| IndexerCase { q_start: Some(start), ..pooled(ragged(Keys::Paged(16))) }.run(subject);
    [-6, 514, i32::MAX - 1, i32::MIN].into_iter().try_for_each(started)
}

/// Several threads, CTAs and runs of a row.
fn many_keys(subject: &dyn Subject) -> Verdict {
    let case = |kv_len| fp8(1, kv_len, 8).heads(1, 1, 8).width(16);
    causal(case(17_000), 2048).run(subject)?;
    IndexerCase { is_exact: false, ..causal(case(9001), 9000) }.run(subject)
}

fn long_rows(subject: &dyn Subject) -> Verdict {
    let case = fp8(2, 70_001, 8).heads(1, 1, 8).width(16);
    causal(case, 1).run(subject)?;
    causal(case, 40_000).errand().fill(Role::Weights, |_| 0.0).run(subject)
}

/// Zeros of both signs are equal too.
fn ties(subject: &dyn Subject) -> Verdict {
    causal(fp8(2, 700, 8).width(16), 333).errand().fill(Role::Weights, |_| 0.0).run(subject)
}

fn what_is_not_finite_wins(subject: &dyn Subject) -> Verdict {
    let case = Case::new(DType::BF16, 3, 200).heads(1, 1, 5).width(16);
    let spoilt =
        |key: usize| [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].get(key % 50).copied().unwrap_or((key % 7) as f32);
    for (top, role) in iproduct!([5, 30], [Role::K, Role::KScale]) {
        causal(case, top)
            .errand()
            .fill(role, |index| spoilt(if role == Role::K { index[1] } else { index[3] }))
            .run(subject)?;
    }
    causal(case, 9).errand().fill(Role::Weights, |[.., query, head]| spoilt(query + 10 * head)).run(subject)
}

fn strides(subject: &dyn Subject) -> Verdict {
    let placements = [
        Placement::LengthLast,
        Placement::Offset(1),
        Placement::Reversed(Axis::Length),
        Placement::Spread(Axis::Channel),
    ];
    let roles = [Role::Q, Role::K, Role::Weights, Role::KScale, Role::Out];
    placements
        .into_iter()
        .try_for_each(|placement| causal(fp8(3, 90, 8).width(24).place(&roles, placement), 20).run(subject))
}

fn zero_length(subject: &dyn Subject) -> Verdict {
    let sizes = [(0, 9, 4), (3, 0, 4), (3, 9, 0), (3, 9, 9), (12, 9, 600)];
    sizes.into_iter().try_for_each(|(q_len, kv_len, top)| causal(fp8(q_len, kv_len, 8).width(16), top).run(subject))
}

fn bad_tables(subject: &dyn Subject) -> Verdict {
    for (table, entry) in iproduct!([Role::PageTable, Role::KvLengths, Role::CuSeqlensQ], [-1, i32::MAX]) {
        let errand = causal(ragged(Keys::Paged(16)), 6).errand().entry(table, [0, 1], entry);
        if subject.limits().checks_tables {
            errand.run_refused(subject, |error| matches!(error, Error::Entry { .. } | Error::NoSuchPage { .. }))?;
        } else {
            errand.run_contained(subject)?;
        }
    }
    Ok(())
}

fn overlapping_output_is_refused(subject: &dyn Subject) -> Verdict {
    let mut errand = causal(fp8(2, 20, 8), 4).errand();
    errand.job.tensors[Role::Out].first = errand.job.tensors[Role::Weights].first;
    errand.run_refused(subject, |error| matches!(error, Error::Overlap { .. }))
}

/// The slots set the size of a GPU's workspace, however few hold keys.
fn several_strips(subject: &dyn Subject) -> Verdict {
    let lengths = [Lengths { queries: 700, keys: 150, padding: 0, spare: 60_000 }];
    IndexerCase::new(fp8(0, 0, 8).width(16).sequences(Sequences::new(Keys::Cached, &lengths)), 10).run(subject)
}
