//! Under `deterministic`, a token has the same bits in a whole prefill, in any chunk and in a step of decoding.

use std::ops::Range;

use heedful::{DType, Options, Record};
use itertools::Itertools;

use super::usual;
use crate::rig::{Bias, Case, Entries, Factors, Hidden, Keys, Lengths, Lists, Mask, Placement, Role, Scale};
use crate::rig::{Sequences, Slopes, TestCall, Verdict, noise};
use crate::subjects::Subject;

tests!("invariance":
    windows_and_sinks, huge_scores_in_other_rows;
    full: causal, soft_cap_and_alibi, fp8, lists, bias_and_mask, every_width, long_sequences, latent_caches
);

const TOKENS: usize = 300;

/// In each dtype that the device has kernels of its own for.
fn cases(subject: &dyn Subject) -> impl Iterator<Item = Case> + Clone + use<> {
    usual(subject).map(|case| deterministic(case.groups(1, 2)))
}

fn deterministic(case: Case) -> Case {
    case.options(Options::new().causal(true).deterministic(true))
}

fn window(case: Case, left: usize) -> Case {
    case.with(|options| options.window(left, None))
}

/// A call whose sequences are all one text, as far as they reach. `gain` multiplies the query at each position.
fn of_text(case: Case, lengths: &[Lengths], gain: fn(usize) -> f32) -> TestCall {
    let (seed, first_query) = (case.seed, |sequence: usize| lengths[sequence].keys - lengths[sequence].queries);
    let mut call = [Role::V, Role::K]
        .into_iter()
        .fold(case.call(), |call, role| call.fill(role, |[_, key, head, c]| noise(seed, role, [0, key, head, c])));
    call = call.fill(Role::Q, |[sequence, query, head, c]| {
        let position = first_query(sequence) + query;
        gain(position) * noise(seed, Role::Q, [0, position, head, c])
    });

    // The rest is numbered as the tensors are, where each sequence has its own slots.
    let is_packed = case.sequences.is_some_and(|sequences| sequences.packs_queries);
    let rows = lengths.iter().enumerate().flat_map(|(nth, own)| (0..own.queries).map(move |query| (nth, query)));
    let rows = rows.collect_vec();
    let locate = |batch, row: usize| {
        let (sequence, query) = if is_packed { rows[row] } else { (batch, row) };
        (first_query(sequence) + query, lengths[sequence].padding)
    };
    let in_text = |[batch, head, row, slot]: [usize; 4]| {
        let (position, padding) = locate(batch, row);
        [0, head, position, slot - padding]
    };
    if let Some(bias) = case.scores.bias {
        call = call.fill(Role::Bias, |index| bias.value(case.dtype, seed, in_text(index)));
    }
    if let Some(mask) = case.scores.mask {
        call = call.fill(Role::Mask, |index| mask.value(seed, in_text(index)));
    }
    let Some(Lists { top, .. }) = case.lists else { return call };
    call.list(|[batch, row, _]| {
        let (position, padding) = locate(batch, row);
        // Some are later than the query, and so hidden.
        (0..top).map(|nth| (padding + (position + 7 * nth * nth) % (position + 9)) as i32).collect()
    })
}

fn pieces_agree(subject: &dyn Subject, case: Case) -> Verdict {
    pieces_of_text_agree(subject, case, TOKENS, |_| 1.0)
}

/// Compares a prefill of so many `tokens` with pieces of it, which are held in each way that a server has.
fn pieces_of_text_agree(subject: &dyn Subject, case: Case, tokens: usize, gain: fn(usize) -> f32) -> Verdict {
    let whole = of_text(case.lengths(tokens, tokens), &[(tokens, tokens).into()], gain).sampled().run(subject)?;
    let piece = |queries: Range<usize>| Lengths::from((queries.len(), queries.end));
    let step = |position: usize| piece(position..position + 1);
    let cached = |lengths, padding, spare| Lengths { padding, spare, ..lengths };
    let (last, middle) = (tokens - 1, tokens / 2);
    let calls: [(_, &[_]); 5] = [
        (Keys::Cached, &[step(last)]),
        (Keys::Cached, &[piece(middle - 13..middle + 58)]),
        (Keys::Paged(16), &[step(last - 2), step(0), step(middle), cached(step(128), 0, tokens)]),
        (Keys::Paged(5), &[cached(piece(last - 3..tokens), 7, 0), cached(piece(63..67), 0, 2)]),
        (Keys::Packed, &[piece(0..37), cached(step(middle + 1), 3, 1), piece(tokens - 171..last)]),
    ];
    // A bias, a mask and a list name the slots of all packed sequences at once.
    let names_slots = case.scores.bias.is_some() || case.scores.mask.is_some() || case.lists.is_some();
    for (nth, (keys, lengths)) in calls.into_iter().enumerate() {
        let keys = if names_slots && keys == Keys::Packed { Keys::Paged(64) } else { keys };
        let case = Case { threads: 1 + 2 * nth, ..case.sequences(Sequences::new(keys, lengths)) };
        let pieces = of_text(case, lengths, gain).run_unjudged(subject)?;
        for (sequence, own) in lengths.iter().enumerate() {
            pieces.same_queries(sequence, &whole, own.keys - own.queries)?;
        }
    }
    Ok(())
}

fn causal(subject: &dyn Subject) -> Verdict {
    cases(subject).try_for_each(|case| pieces_agree(subject, case))
}

/// The rows of a tile then start at different keys, and pages before the window are gone.
fn windows_and_sinks(subject: &dyn Subject) -> Verdict {
    cases(subject).try_for_each(|case| pieces_agree(subject, window(case.groups(1, 3).sinks(1.0), 141)))
}

/// Some rows' scores are small beside the cap, and others are not.
fn soft_cap_and_alibi(subject: &dyn Subject) -> Verdict {
    cases(subject).enumerate().try_for_each(|(nth, case)| {
        let case = case.with(|options| options.softcap(20.0));
        let case = if nth == 1 { case } else { case.alibi(Slopes::ByHead) };
        pieces_of_text_agree(subject, case, TOKENS, |position| if position % 41 == 5 { 8.0 } else { 1.0 })
    })
}

/// They move their rows' maxima often, and are too large to be scaled before those are subtracted.
fn huge_scores_in_other_rows(subject: &dyn Subject) -> Verdict {
    let gain = |position| [1.0, 1.0, 3000.0, 1.0, 1.0, 10.0, 1.0][position % 7];
    cases(subject).take(1).try_for_each(|case| pieces_of_text_agree(subject, case, TOKENS, gain))
}

fn fp8(subject: &dyn Subject) -> Verdict {
    let scale = Scale { broadcast: [true, false], factors: Factors::Any };
    subject.limits().fp8.iter().zip([141, TOKENS].into_iter().cycle()).try_for_each(|(&(q, cache), left)| {
        let case = Case::new(q, 0, 0).width(128).groups(1, 2).fp8(cache).scaled(scale);
        pieces_agree(subject, window(deterministic(case), left))
    })
}

fn lists(subject: &dyn Subject) -> Verdict {
    let listing = |case: Case| case.lists(Lists::new(70, Entries::Distinct));
    cases(subject).take(1).try_for_each(|case| pieces_of_text_agree(subject, listing(case), 180, |_| 1.0))
}

/// Whole blocks are hidden from some rows of a tile, which skips them only if they are from all.
fn bias_and_mask(subject: &dyn Subject) -> Verdict {
    let squares = Mask::new(Hidden::Squares(64));
    cases(subject).try_for_each(|case| {
        pieces_agree(subject, case.mask(squares))?;
        pieces_agree(subject, window(case.bias(Bias { mask: squares, is_f32: false, stays_finite: false }), 200))
    })
}

fn every_width(subject: &dyn Subject) -> Verdict {
    let widths = [(24, 24), (80, 80), (96, 96), (192, 128), (192, 192), (256, 256), (320, 320), (576, 512)];
    widths.into_iter().zip(cases(subject).cycle()).try_for_each(|((head_dim, v_head_dim), case)| {
        let case = case.widths(head_dim, v_head_dim);
        pieces_agree(subject, window(case, 141))?;
        pieces_agree(subject, case.groups(2, 1).with(|options| options.softcap(20.0)))
    })
}

/// Other calls would split these keys, and wgpu takes them in several launches.
fn long_sequences(subject: &dyn Subject) -> Verdict {
    cases(subject).zip([3000, 1100, 300]).try_for_each(|(case, left)| {
        pieces_of_text_agree(subject, window(case.width(128).groups(1, 1), left), 2300, |_| 1.0)
    })
}

fn latent_caches(subject: &dyn Subject) -> Verdict {
    let case = deterministic(Case::new(DType::BF16, 0, 0).groups(1, 8));
    let in_keys = case.widths(576, 512).place(&[Role::V], Placement::InKeys);
    for case in [in_keys, case.records(Record::V32), case.records(Record::V4)] {
        pieces_of_text_agree(subject, window(case, 100), 180, |_| 1.0)?;
        pieces_of_text_agree(subject, case.lists(Lists::new(70, Entries::Distinct)), 180, |_| 1.0)?;
    }
    Ok(())
}
