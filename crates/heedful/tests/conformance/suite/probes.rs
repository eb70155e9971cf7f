//! Inputs whose result is known without the reference.

use crate::rig::{Case, Role, TestCall};

pub(super) fn one_if(condition: bool) -> f32 {
    f32::from(condition)
}

/// With q = 0, a query weighs all keys that it sees alike.
pub(super) fn uniform(case: Case) -> TestCall {
    case.call().fill(Role::Q, |_| 0.0)
}

/// With v the identity, an output row holds its weights.
pub(super) fn identity([_, key, _, channel]: [usize; 4]) -> f32 {
    one_if(key == channel)
}

/// A small whole number, exact in every dtype, that is unlike its neighbours along each axis.
pub(super) fn tag([batch, key, head, channel]: [usize; 4]) -> f32 {
    ((batch * 101 + key * 17 + head * 59 + channel * 3) % 251) as f32 - 125.0
}

/// One dropped key of thousands hides in rounding. Here each key dominates in one row of its KV head, where it is one
/// of a few that feed one channel, so that losing or repeating it moves that channel by several percent.
pub(super) fn every_key_dominant(case: Case, queries: usize) -> TestCall {
    let rows = (queries * case.group).min(case.head_dim);
    let row = |query: usize, head: usize| (query * case.group + head % case.group) % rows;
    // The channels differ between sequences and heads, so that the keys of another do not pass either.
    let channel = |sequence: usize, key: usize, head: usize| (key / rows + 7 * sequence + 3 * head) % case.v_head_dim;
    case.call()
        .fill(Role::Q, |[_, query, head, c]| 16.0 * one_if(c == row(query, head)))
        .fill(Role::K, |[_, key, _, c]| 16.0 * one_if(c == key % rows))
        .fill(Role::V, |[sequence, key, head, c]| one_if(c == channel(sequence, key, head)))
}
