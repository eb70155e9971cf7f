//! Problems that are large along one axis, where work is split, queued or indexed in new ways.

use heedful::{Anchor, DType, Options};
use itertools::iproduct;

use super::dtypes;
use crate::rig::Role::{K, Q, V};
use crate::rig::{Case, Data, Verdict};
use crate::subjects::Subject;

tests!("large":
    every_key_counts, every_edge_counts_for_one_query, splits_with_unequal_maxima, splits_that_a_row_cannot_see,
    many_tiles, many_tiles_some_empty, many_sequences, many_heads, many_sequences_and_heads
);

/// One dropped key of thousands hides in rounding. So each of `keys` dominates in one row, where it is one of a few
/// that feed one channel, and losing or repeating it moves that channel by several percent.
fn plant(subject: &dyn Subject, case: Case, keys: impl Iterator<Item = usize>) -> Verdict {
    let rows = case.q_len * case.group;
    assert!(rows <= case.head_dim, "each row needs a channel of its own");
    let call = case.call().fill(K, |_| 0.0).fill(V, |_| 0.0);
    let call = call.fill(Q, |[_, query, head, c]| if c == query * case.group + head { 16.0 } else { 0.0 });
    let planted = keys.enumerate().fold(call, |call, (nth, key)| {
        call.set(K, [0, key, 0, nth % rows], 16.0).set(V, [0, key, 0, nth / rows % case.v_head_dim], 1.0)
    });
    planted.run(subject).map(drop)
}

fn every_key_counts(subject: &dyn Subject) -> Verdict {
    let shapes = [
        (1, 32, 20_011, Options::new()),
        (4, 8, 32_768, Options::new().causal(true)),
        (33, 1, 25_000, Options::new().causal(true).window(17_001, None)),
    ];
    for ((q_len, group, kv_len, options), dtype) in shapes.into_iter().zip(dtypes(subject).cycle()) {
        plant(subject, Case::new(dtype, q_len, kv_len).heads(1, 1, group).options(options), 0..kv_len)?;
    }
    Ok(())
}

fn every_edge_counts_for_one_query(subject: &dyn Subject) -> Verdict {
    const KEYS: usize = 20_005;
    for (threads, dtype) in [1, 2, 3, 7].into_iter().zip(dtypes(subject).cycle()) {
        let edges = (0..KEYS).filter(|&key| matches!(key % 16, 0 | 15) || key == KEYS - 1);
        plant(subject, Case { threads, ..Case::new(dtype, 1, KEYS) }.width(128), edges)?;
    }
    Ok(())
}

fn splits_with_unequal_maxima(subject: &dyn Subject) -> Verdict {
    let masks = [Options::new(), Options::new().window(700, 0), Options::new().causal(true).anchor(Anchor::TopLeft)];
    for ((step, options), dtype) in iproduct!([0.5, -100.0], masks).zip(dtypes(subject).cycle()) {
        let case = Case { threads: 7, ..Case::new(dtype, 3, 12_001) }.heads(1, 1, 2);
        case.options(options).data(Data::Steps { tile: 1000, step }).run(subject)?;
    }
    Ok(())
}

/// An empty part must weigh nothing in the merge, however low the scores of the other parts are.
fn splits_that_a_row_cannot_see(subject: &dyn Subject) -> Verdict {
    let shapes = [(400, 1500, Some(1100)), (100, 4100, None), (7, 130, Some(120))];
    for ((q_len, kv_len, left), dtype) in shapes.into_iter().zip(dtypes(subject).cycle()) {
        let case = Case { threads: 32, ..Case::new(dtype, q_len, kv_len) }.data(Data::Shifted(-1000.0));
        case.options(Options::new().causal(true).window(left, None)).call().sampled().run(subject)?;
    }
    Ok(())
}

/// Several tiles for each multiprocessor of a GPU, with loops of different lengths, so that state passes between them.
fn many_tiles(subject: &dyn Subject) -> Verdict {
    for (causal, width, dtype) in [(true, 64, DType::BF16), (false, 128, DType::F16)] {
        let case = Case::new(dtype, 390, 390).heads(3, 5, 7).width(width).options(Options::new().causal(causal));
        case.call().sampled().run(subject)?;
    }
    Ok(())
}

fn many_tiles_some_empty(subject: &dyn Subject) -> Verdict {
    for (anchor, dtype) in [(Anchor::BottomRight, DType::BF16), (Anchor::TopLeft, DType::F16)] {
        let options = Options::new().causal(true).window(12, None).anchor(anchor);
        let case = Case::new(dtype, 700, 270).heads(4, 11, 2).width(32).options(options);
        Case { lends_workspace: anchor == Anchor::TopLeft, ..case }.run(subject)?;
    }
    Ok(())
}

/// Two axes of a CUDA grid end at 65,535.
fn tiny_heads(subject: &dyn Subject, batch: usize, kv_heads: usize, group: usize) -> Verdict {
    Case::new(DType::BF16, 1, 3).width(8).heads(batch, kv_heads, group).run(subject).map(drop)
}

fn many_sequences(subject: &dyn Subject) -> Verdict {
    tiny_heads(subject, 66_000, 1, 1)
}

fn many_heads(subject: &dyn Subject) -> Verdict {
    tiny_heads(subject, 1, 66_000, 1)?;
    tiny_heads(subject, 1, 1, 66_000)
}

fn many_sequences_and_heads(subject: &dyn Subject) -> Verdict {
    tiny_heads(subject, 260, 130, 2)
}
