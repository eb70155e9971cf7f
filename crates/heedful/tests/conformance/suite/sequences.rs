//! Sequences of different lengths in the forward pass: packed, in a cache, and in pages.

use heedful::{Anchor, Options};
use itertools::iproduct;
use proptest::prelude::*;

use super::probes::{one_if, uniform};
use super::property::holds;
use super::strategies::{self as any, Features};
use super::{usual, with_every_option};
use crate::rig::Role::{K, Q, V};
use crate::rig::{Case, Data, Geometry, Keys, Lengths, Poison, Sequences, Verdict};
use crate::subjects::Subject;

tests!("sequences":
    packed, cached, paged, windows, strides, with_options, each_has_its_own_diagonal, empty_ones, unclaimed_rows,
    left_padding, page_sizes, one_page_each, shared_prefix, pages_behind_the_window, chunks_beside_decodes,
    many_short_ones, nan_stays_in_its_sequence
);

pub(super) const KINDS: [Keys; 3] = [Keys::Packed, Keys::Cached, Keys::Paged(16)];

const CASES: u32 = 40;

fn packed(subject: &dyn Subject) -> Verdict {
    holds(subject, CASES, any::ragged(any::usual(subject.limits()), Just(Keys::Packed)))
}

fn cached(subject: &dyn Subject) -> Verdict {
    holds(subject, CASES, any::ragged(any::usual(subject.limits()), Just(Keys::Cached)))
}

fn paged(subject: &dyn Subject) -> Verdict {
    holds(subject, CASES, any::ragged(any::usual(subject.limits()), any::pages()))
}

fn windows(subject: &dyn Subject) -> Verdict {
    let cases = (any::usual(subject.limits()), any::masks(), any::data());
    holds(
        subject,
        CASES,
        any::ragged(cases.prop_map(|(case, mask, data)| case.options(mask).data(data)), any::any_keys()),
    )
}

fn strides(subject: &dyn Subject) -> Verdict {
    let cases = (any::ragged(any::usual(subject.limits()), any::any_keys()), any::all_placements());
    holds(subject, CASES, cases.prop_map(|(case, placements)| Case { placements, ..case }))
}

fn with_options(subject: &dyn Subject) -> Verdict {
    let limits = subject.limits();
    holds(subject, CASES, any::dressed(any::ragged(any::usual(limits), any::any_keys()), Features::several(limits)))
}

/// Positions count from each sequence's first key, and bottom-right means its own last.
fn each_has_its_own_diagonal(subject: &dyn Subject) -> Verdict {
    let list = [(3, 9).into(), Lengths { padding: 5, spare: 3, ..(70, 130).into() }, (1, 40).into()];
    for ((keys, anchor), case) in iproduct!(KINDS, [Anchor::BottomRight, Anchor::TopLeft]).zip(usual(subject).cycle()) {
        let case = case.sequences(Sequences::new(keys, &list)).options(Options::new().causal(true).anchor(anchor));
        let spans = Geometry::of(&case).spans;
        uniform(case).fill(V, |[_, key, ..]| key as f32).run(subject)?.expect(|[_, row, ..]| {
            let span = spans.iter().find(|span| span.rows.contains(&row)).expect("every row is claimed");
            let ahead = if anchor == Anchor::TopLeft { 0 } else { span.slots.len() - span.rows.len() };
            (row - span.rows.start + ahead) as f32 / 2.0
        })?;
    }
    Ok(())
}

fn empty_ones(subject: &dyn Subject) -> Verdict {
    let lists: [&[(usize, usize)]; 6] = [
        &[(0, 0), (5, 7), (0, 9), (0, 0), (140, 0), (2, 3), (0, 0)],
        &[(1, 0), (1, 20), (1, 0)],
        &[(0, 0), (0, 0)],
        &[(3, 0), (1, 0)],
        &[(0, 4), (0, 1)],
        &[],
    ];
    for ((keys, list), case) in iproduct!(KINDS, lists).zip(usual(subject).cycle()) {
        case.groups(2, 2).sequences(Sequences::new(keys, list).packed()).run(subject)?;
    }
    Ok(())
}

/// A batch that is padded to a fixed size, as for a CUDA graph.
fn unclaimed_rows(subject: &dyn Subject) -> Verdict {
    let shapes: [(&[(usize, usize)], usize); 4] =
        [(&[(5, 30), (2, 9)], 1), (&[(1, 30), (1, 9)], 2), (&[(70, 70)], 300), (&[], 3)];
    for ((keys, (list, unclaimed)), case) in iproduct!(KINDS, shapes).zip(usual(subject).cycle()) {
        let outcome =
            case.groups(1, 2).sequences(Sequences::new(keys, list).packed().unclaimed(unclaimed)).run(subject)?;
        let claimed: usize = list.iter().map(|&(queries, _)| queries).sum();
        outcome.each_row("zeros and −∞ in exactly the unclaimed rows", |at @ [_, row, _]| {
            (outcome.lse(at) == f32::NEG_INFINITY && outcome.row(at).iter().all(|&x| x == 0.0)) == (row >= claimed)
        })?;
    }
    Ok(())
}

/// The slots before the first key hold poison, in a tile or page that also holds keys.
fn left_padding(subject: &dyn Subject) -> Verdict {
    let shapes = iproduct!(KINDS, [1, 70], [Poison::NaN, Poison::Huge]);
    for ((keys, queries, poison), case) in shapes.zip(usual(subject).cycle()) {
        let list = [(1, 127), (15, 2), (64, 70), (131, 1), (9, 0)];
        let list = list.map(|(padding, keys)| Lengths { queries, keys, padding, spare: 0 });
        Case { poison, ..case }.sequences(Sequences::new(keys, &list)).data(Data::Shifted(-120.0)).run(subject)?;
    }
    Ok(())
}

fn page_sizes(subject: &dyn Subject) -> Verdict {
    let sizes = [1, 2, 3, 4, 7, 8, 16, 24, 32, 48, 64, 100, 128, 176, 256, 272];
    for (case, size, queries) in iproduct!(usual(subject).take(2), sizes, [1, 66]) {
        let list = [(queries, 2 * size.max(70) + 1), (queries, size)];
        case.sequences(Sequences::new(Keys::Paged(size), &list)).call().sampled().run(subject)?;
    }
    Ok(())
}

/// A table of one column chooses a batch entry of a cache.
fn one_page_each(subject: &dyn Subject) -> Verdict {
    for (case, queries, size) in iproduct!(usual(subject), [1, 40], [200, 256]) {
        let list = [(queries, size), (queries, 1), (queries, 130)];
        case.groups(2, 1).sequences(Sequences::new(Keys::Paged(size), &list)).run(subject)?;
    }
    Ok(())
}

fn shared_prefix(subject: &dyn Subject) -> Verdict {
    for ((size, queries), case) in iproduct!([1, 16, 64], [1, 30]).zip(usual(subject).cycle()) {
        let list = [(queries, 150), (queries, 128), (queries, 131), (queries, 70)];
        let case = case.groups(1, 2).sequences(Sequences::new(Keys::Paged(size), &list).sharing(128 / size));
        let outcome = uniform(case).fill(V, |[sequence, ..]| one_if(sequence == 0)).run(subject)?;
        outcome.expect(|[sequence, ..]| if sequence == 2 { 128.0 / 131.0 } else { 1.0 })?;
    }
    Ok(())
}

/// A server frees the pages that have left the window, and their entries then mean nothing.
fn pages_behind_the_window(subject: &dyn Subject) -> Verdict {
    let shapes = iproduct!([1, 16, 40], [(1, 0), (1, 100), (70, 33)]);
    for ((size, (queries, left)), case) in shapes.zip(usual(subject).cycle()) {
        let sequences = Sequences::new(Keys::Paged(size), &[(queries, 1000), (queries, 357), (queries, 80)]);
        for options in both_sides(left) {
            case.sequences(sequences).options(options).run(subject)?;
        }
    }
    Ok(())
}

/// Windows that leave pages unseen before them, and after them.
pub(super) fn both_sides(reach: usize) -> [Options; 2] {
    [Options::new().causal(true).window(reach, None), Options::new().window(None, reach).anchor(Anchor::TopLeft)]
}

fn chunks_beside_decodes(subject: &dyn Subject) -> Verdict {
    let list = [(1, 900), (150, 400), (1, 17), (3, 1300), (1, 1), (65, 65), (1, 256)];
    for (keys, case) in KINDS.into_iter().zip(usual(subject).cycle()) {
        case.groups(1, 3).causal().sequences(Sequences::new(keys, &list)).call().sampled().run(subject)?;
    }
    Ok(())
}

/// More sequences than a warp or a block has threads to search them with.
fn many_short_ones(subject: &dyn Subject) -> Verdict {
    let batch = if subject.limits().emulated { 70 } else { 1100 };
    let lists: [&[(usize, usize)]; 2] = [&[(1, 5), (0, 2), (2, 1), (0, 0), (1, 17)], &[(1, 3), (1, 20), (1, 0)]];
    for ((keys, list), case) in KINDS.into_iter().zip(lists.into_iter().cycle()).zip(usual(subject).cycle()) {
        Case { batch, ..case.causal().sequences(Sequences::new(keys, list)) }.run(subject)?;
    }
    Ok(())
}

/// In a packed tensor, the neighbours' rows lie in a sequence's own tiles.
fn nan_stays_in_its_sequence(subject: &dyn Subject) -> Verdict {
    let lists = [[(20, 30), (9, 41), (70, 70)], [(1, 30), (1, 41), (1, 70)]];
    for (((keys, list), case), nth) in iproduct!(KINDS, lists).zip(usual(subject).cycle()).zip(0..) {
        let case = case.groups(1, 2).sequences(Sequences::new(keys, &list).packed());
        let case = if nth % 3 == 1 { with_every_option(case) } else { case };
        let clean = case.run(subject)?;
        let spoilt = case.call().spoil(Q, 1).spoil(K, 1).spoil(V, 1).run_unjudged(subject)?;
        [0, 2].into_iter().try_for_each(|sequence| spoilt.same_sequence(sequence, &clean, sequence))?;
    }
    Ok(())
}
