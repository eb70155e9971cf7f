//! Block masks: those that a caller gives, and those that a device makes.

use heedful::{DType, MaskMod};
use itertools::iproduct;

use super::super::probes::{one_if, uniform};
use super::{affordable_pass, in_dtypes, is_thrifty, with_both, with_mask_mod};
use crate::rig::{Axis, Bits, Blocks, Captured, Case, Contents, Pass, Placement, Role, SETTINGS, Verdict};
use crate::subjects::Subject;

tests!("functions":
    given_blocks, blocks_overrule_the_mask_mod, blocks_with_no_function, made_blocks, made_blocks_see_one_key,
    made_blocks_with_strides;
    full: every_block_size, many_words_of_blocks
);

/// The last block is cut short on both sides, and the heads of a group differ.
fn given_blocks(subject: &dyn Subject) -> Verdict {
    let shapes = [([64, 64], [false, false]), ([128, 64], [true, false]), ([64, 256], [false, true])];
    in_dtypes(subject, 0, |case| {
        let case = with_both(case.lengths(140, 290).heads(2, 1, 2));
        let others = if SETTINGS.full { Pass::Both } else { Pass::Forward };
        let passes = [Pass::Both, others, others];
        shapes.into_iter().zip(passes).try_for_each(|((size, broadcast), pass)| {
            let case = case.blocks(Blocks { broadcast, ..Blocks::RANDOM }, size).pass(pass);
            case.place(&[Role::BlockMask], Placement::LengthLast).run(subject).map(drop)
        })
    })
}

fn every_block_size(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 0, |case| {
        iproduct!([64, 128, 256], [64, 128, 256], [Blocks::RANDOM, Blocks::MADE]).try_for_each(
            |(queries, keys, blocks)| {
                let case = with_mask_mod(case.lengths(300, 530).groups(1, 2)).blocks(blocks, [queries, keys]);
                let case = if queries == keys { case.causal() } else { case };
                case.pass(Pass::Both).call().sampled().run(subject).map(drop)
            },
        )
    })
}

/// The rows of blocks are full, empty in both ways, and left to a `mask_mod` that shows only the even keys.
fn blocks_overrule_the_mask_mod(subject: &dyn Subject) -> Verdict {
    let bits = Bits::Of(|[.., row, column]| [[0b01, 0b00], [0b00, 0b10], [0b10, 0b11]][row][column % 2]);
    in_dtypes(subject, 0, |case| {
        let case = case.lengths(192, 128).mask_mod(MaskMod::new(|_, at| (at.key & 1).eq(0)), &[]);
        let call = uniform(case.blocks(Blocks { bits, ..Blocks::MADE }, [64, 64]));
        let outcome = call.fill(Role::V, |[_, key, _, c]| one_if(c == key / 64 * 2 + key % 2)).run(subject)?;
        outcome.expect(|[_, query, _, c]| [0.5 * one_if(c < 2), 0.0, one_if(c == 2)][query / 64])?;
        outcome.each_row("no lse where nothing is visible", |at| {
            (outcome.lse(at) == f32::NEG_INFINITY) == (at[1] / 64 == 1)
        })
    })
}

fn blocks_with_no_function(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 1, |case| {
        let case = case.lengths(200, 330).groups(2, 1).blocks(Blocks::RANDOM, [64, 64]);
        case.causal().pass(affordable_pass(subject)).call().sampled().run(subject).map(drop)
    })
}

fn many_words_of_blocks(subject: &dyn Subject) -> Verdict {
    in_dtypes(subject, 0, |case| {
        [(130, 2200), (2200, 130)].into_iter().try_for_each(|(q_len, kv_len)| {
            let case = with_mask_mod(case.lengths(q_len, kv_len)).blocks(Blocks::RANDOM, [64, 64]);
            case.pass(Pass::Both).call().sampled().run(subject).map(drop)
        })
    })
}

/// Attention is not run, so its tensors are narrow.
fn narrow(q_len: usize, kv_len: usize) -> Case {
    Case::new(DType::F32, q_len, kv_len).width(1)
}

/// Blocks past the last key are empty, and one that is cut short can be full.
fn made_blocks(subject: &dyn Subject) -> Verdict {
    let few = [((130, 1030), [64, 64]), ((129, 257), [128, 256]), ((0, 70), [64, 64]), ((70, 0), [64, 64])];
    let more = [((1, 1), [64, 64]), ((600, 520), [256, 128]), ((3, 4200), [1024, 128]), ((1100, 1100), [1024, 1024])];
    for ((q_len, kv_len), size) in few.into_iter().chain(more.into_iter().filter(|_| !is_thrifty(subject))) {
        let case = with_mask_mod(narrow(q_len, kv_len));
        let case = if q_len * kv_len < 100_000 { case.heads(2, 1, 2) } else { case };
        case.blocks(Blocks::MADE, size).call().run_masking(subject)?;
    }
    Ok(())
}

/// One key of one query differs from all others, which a device that samples a block would miss.
fn made_blocks_see_one_key(subject: &dyn Subject) -> Verdict {
    let function = MaskMod::new(|f, at| {
        let is_there = at.query.eq(f.load(0, &[at.head])) & at.key.eq(f.load(1, &[at.head]));
        is_there ^ at.batch.eq(1)
    });
    let listed = |values| Captured::new(DType::I32, &[5], Contents::Listed(values));
    // The last two lie just past the lengths.
    let places = [listed(&[127.0, 37.0, 139.0, 140.0, 5.0]), listed(&[127.0, 91.0, 149.0, 3.0, 150.0])];
    let case = narrow(140, 150).heads(2, 5, 1).mask_mod(function, &places);
    case.blocks(Blocks::MADE, [128, 128]).call().run_masking(subject)
}

fn made_blocks_with_strides(subject: &dyn Subject) -> Verdict {
    let case = with_mask_mod(narrow(70, 1030).groups(2, 1)).blocks(Blocks::MADE, [64, 64]);
    [Placement::Reversed(Axis::Channel), Placement::Spread(Axis::Channel)].into_iter().try_for_each(|placement| {
        case.place(&[Role::BlockMask, Role::MaskTensor0], placement).call().run_masking(subject)
    })
}
