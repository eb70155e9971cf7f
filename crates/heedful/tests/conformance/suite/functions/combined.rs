//! Functions beside every other option.

use heedful::{Anchor, DType, MaskMod};
use proptest::prelude::*;
use proptest::sample::select;

use super::super::probes::uniform;
use super::super::property::holds;
use super::super::sequences::KINDS;
use super::super::strategies::{self as any, Features};
use super::super::with_every_option;
use super::{affordable_pass, in_dtypes, is_thrifty, with_both, with_score_mod};
use crate::rig::{Blocks, Captured, Case, Contents, Data, Keys, Lengths, Pass, Role, Sequences, Verdict, noise};
use crate::subjects::Subject;

tests!("functions":
    indices_count_within_a_sequence, grouped_heads, ragged_sequences, draft_tree, split_keys, beside_every_option,
    large_scores, same_gradients_again, gradients_of_any_magnitude;
    full: a_result_ignores_other_sequences, wide_heads, any_combination
);

fn padded(queries: usize, padding: usize, keys: usize) -> Lengths {
    Lengths { queries, keys, padding, spare: 3 }
}

/// Each query sees one key, whose number is its value.
fn indices_count_within_a_sequence(subject: &dyn Subject) -> Verdict {
    let function = MaskMod::new(|_, at| at.key.eq((at.query + at.head * 2 + at.batch * 5).modulo(11)));
    in_dtypes(subject, 0, |case| {
        let sequences = Sequences::new(Keys::Packed, &[padded(30, 5, 20), padded(40, 70, 11)]);
        let case = case.sequences(sequences).groups(2, 2).mask_mod(function.clone(), &[]);
        let outcome = uniform(case).fill(Role::V, |[_, key, ..]| key as f32).run(subject)?;
        outcome.expect(|[_, row, head, _]| ((if row < 30 { row } else { row - 30 + 5 } + head * 2) % 11) as f32)
    })
}

fn grouped_heads(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 0, |case| {
        let case = with_both(case.lengths(70, 150).groups(2, 3)).pass(Pass::Both);
        case.with(|options| options.window(90, 20)).run(subject).map(drop)
    })
}

/// Blocks count from a sequence's first key, so left padding moves them against the slots and the pages.
fn ragged_sequences(subject: &dyn Subject) -> Verdict {
    let list = [padded(70, 37, 200), padded(0, 0, 9), padded(1, 64, 130), padded(135, 0, 66)];
    in_dtypes(subject, 0, |case| {
        KINDS.into_iter().zip([Blocks::MADE, Blocks::RANDOM, Blocks::RANDOM]).try_for_each(|(keys, blocks)| {
            let case = with_both(case.sequences(Sequences::new(keys, &list).unclaimed(3)).groups(1, 2));
            let pass = if keys == Keys::Cached { affordable_pass(subject) } else { Pass::Both };
            case.blocks(blocks, [64, 64]).pass(pass).run(subject).map(drop)
        })
    })
}

/// Each draft token sees the cache, itself and its ancestors.
fn draft_tree(subject: &dyn Subject) -> Verdict {
    const CACHED: [f64; 3] = [1100.0, 0.0, 61.0];
    let function = MaskMod::new(|f, at| {
        let draft = at.key - f.load::<i32>(0, &[at.batch]);
        draft.lt(0) | f.load::<bool>(1, &[at.query, draft])
    });
    let is_ancestor = Contents::Of(|[.., node, other]| f64::from((0..3).any(|up| (node + 1) >> up == other + 1)));
    let tensors =
        [Captured::new(DType::I32, &[3], Contents::Listed(&CACHED)), Captured::new(DType::Bool, &[7, 7], is_ancestor)];
    let sequences = Sequences::new(Keys::Paged(16), &CACHED.map(|cached| (7, cached as usize + 7)));
    in_dtypes(subject, 1, |case| {
        case.sequences(sequences).groups(1, 4).mask_mod(function.clone(), &tensors).run(subject).map(drop)
    })
}

/// Some splits see nothing, and the heads of a tile have different blocks.
fn split_keys(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 0, |case| {
        let case = with_both(case.lengths(2, 2300).groups(1, 3));
        case.run(subject)?;
        case.blocks(Blocks::RANDOM, [64, 256]).run(subject)?;
        let sequences = Sequences::new(Keys::Cached, &[padded(1, 21, 1500), padded(1, 0, 70)]);
        case.sequences(sequences).blocks(Blocks::RANDOM, [128, 64]).run(subject).map(drop)
    })
}

/// The soft cap comes before the `score_mod`, and ALiBi and the bias after it.
fn beside_every_option(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 0, |case| {
        let case = with_every_option(with_both(Case { dlse: true, ..case }.lengths(70, 150).heads(2, 1, 2)));
        let case = case.blocks(Blocks::RANDOM, [64, 64]).with(|options| options.anchor(Anchor::TopLeft));
        case.pass(Pass::Both).run(subject).map(drop)
    })
}

fn large_scores(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 0, |case| {
        let shift = if case.dtype == DType::BF16 { 3000.0 } else { 300.0 };
        let case = with_both(case.lengths(70, 150).groups(1, 2)).pass(Pass::Both);
        case.data(Data::Shifted(shift)).run(subject)?;
        case.data(Data::Shifted(-shift)).blocks(Blocks::RANDOM, [64, 64]).run(subject).map(drop)
    })
}

fn same_gradients_again(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 0, |case| {
        let case = with_both(Case { threads: 7, ..case }.lengths(70, 200).heads(2, 1, 2)).backward();
        let case = case.with(|options| options.deterministic(true)).blocks(Blocks::MADE, [64, 64]);
        let first = case.run(subject)?;
        (0..if is_thrifty(subject) { 1 } else { 3 }).try_for_each(|nth| {
            Case { lends_workspace: nth == 0, ..case }.call().run_unjudged(subject)?.same_bits(&first)
        })
    })
}

/// A device may sum in fixed point, or in a workspace that only a small tensor gets.
fn gradients_of_any_magnitude(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 0, |case| {
        let mut case = with_score_mod(case.lengths(40, 70).groups(1, 2)).backward();
        case.functions.score_tensors[0] = Some(Captured::noise(&[2, 40_000]));
        let reach = if case.dtype == DType::F16 { 1e2 } else { 1e25 };
        [false, true].into_iter().try_for_each(|deterministic| {
            let call = || case.with(|options| options.deterministic(deterministic)).call();
            let by_head =
                |at @ [_, _, head, _]: [usize; 4]| noise(case.seed, Role::DOut, at) * [reach, 1.0 / reach][head];
            call().fill(Role::DOut, by_head).run(subject)?;
            call().set(Role::DOut, [0, 3, 1, 0], f32::NAN).run(subject).map(drop)
        })
    })
}

fn a_result_ignores_other_sequences(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 0, |case| {
        [((1, 2100), Pass::Forward), ((100, 300), Pass::Both)].into_iter().try_for_each(|(own, pass)| {
            let case = with_both(case.groups(1, 2)).with(|options| options.deterministic(true)).pass(pass);
            let among = |list: &[_]| case.sequences(Sequences::new(Keys::Paged(16), list).packed());
            let alone = among(&[own]).run(subject)?;
            among(&[own, (75, 37), (1, own.1 + 700)]).call().run_unjudged(subject)?.same_sequence(0, &alone, 0)
        })
    })
}

fn wide_heads(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 0, |case| {
        let case = with_both(case.lengths(70, 150).groups(1, 2)).blocks(Blocks::RANDOM, [64, 64]);
        case.width(256).pass(Pass::Both).run(subject)?;
        case.widths(192, 128).pass(Pass::Both).run(subject)?;
        case.lengths(2, 700).groups(1, 16).widths(576, 512).run(subject).map(drop)
    })
}

fn any_combination(subject: &dyn Subject) -> Verdict {
    let limits = subject.limits();
    let cases = prop_oneof![any::usual(limits), any::ragged(any::usual(limits), any::any_keys())];
    let bits = select(&[Blocks::MADE, Blocks::RANDOM]).prop_map(|blocks| blocks.bits);
    let size = || select(&[64, 128, 256]);
    let blocks = proptest::option::of((any::<[bool; 2]>(), bits, [size(), size()]));
    let cases = any::dressed(cases, Features::several(limits));
    let cases = (cases, blocks, any::all_placements(), select(&[Pass::Forward, Pass::Both]), any::<bool>());
    let combine = |(case, blocks, placements, pass, deterministic): (Case, Option<_>, _, _, _)| {
        let case = with_both(Case { placements, ..case }).with(|options| options.deterministic(deterministic));
        blocks.map_or(case, |(broadcast, bits, size)| case.blocks(Blocks { broadcast, bits }, size)).pass(pass)
    };
    holds(subject, 3, cases.prop_map(combine))
}
