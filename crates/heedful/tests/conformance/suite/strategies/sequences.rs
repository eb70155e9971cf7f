//! Random sequences of different lengths.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::{affordable, short_length};
use crate::rig::{Case, Keys, Lengths, Sequences};

pub(in crate::suite) fn pages() -> impl Strategy<Value = Keys> {
    prop_oneof![3 => select(&[16, 16, 1, 8, 32, 64, 128, 256]), 1 => 2..300usize].prop_map(Keys::Paged)
}

pub(in crate::suite) fn any_keys() -> impl Strategy<Value = Keys> {
    prop_oneof![Just(Keys::Packed), Just(Keys::Cached), pages()]
}

/// `cases`, with sequences in place of their lengths.
pub(in crate::suite) fn ragged(
    cases: impl Strategy<Value = Case>,
    keys: impl Strategy<Value = Keys>,
) -> impl Strategy<Value = Case> {
    let unused = || prop_oneof![Just(0), 1..8usize, 8..140usize];
    let rarely = |chance| proptest::bool::weighted(chance);
    let queries = prop_oneof![3 => Just(1), 2 => 0..5usize, 4 => short_length()];
    let length = prop_oneof![12 => short_length(), 1 => Just(0), 1 => 300..1500usize];
    let one = (queries, length, unused(), unused());
    let list = prop_oneof![30 => vec(one, 1..6), 1 => Just(Vec::new())];
    let kinds = [rarely(0.3), rarely(0.4), rarely(0.25), rarely(0.35), rarely(0.3)];
    (cases, keys, list, kinds, unused(), select(&[0, 0, 1, 3])).prop_map(
        |(case, keys, list, kinds, unclaimed, shared)| {
            let [has_padding, has_spare, decodes, batches_queries, has_unclaimed] = kinds;
            let lengths = |&(queries, keys, padding, spare): &(usize, usize, usize, usize)| Lengths {
                queries: if decodes { queries.min(2) } else { queries },
                keys,
                padding: if has_padding { padding } else { 0 },
                spare: if has_spare { spare } else { 0 },
            };
            let mut sequences = Sequences::new(keys, &list.iter().map(lengths).collect::<Vec<_>>()).sharing(shared);
            sequences.packs_queries = !batches_queries;
            affordable(case.sequences(sequences.unclaimed(if has_unclaimed { unclaimed } else { 0 })))
        },
    )
}
