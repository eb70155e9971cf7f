//! Random cases. The first choice of each strategy is its plainest, which is where shrinking leads.

use heedful::{Anchor, Options};
use proptest::prelude::*;
use proptest::sample::select;

use crate::rig::{Axis, Case, Data, Placement, Poison, Role};
use crate::subjects::Limits;

/// Every plausible tile length.
pub(super) const TILES: [usize; 12] = [16, 32, 48, 64, 80, 96, 112, 128, 160, 176, 192, 256];

/// Keeps a case to some tens of milliseconds.
const MOST_ELEMENTS: usize = 1 << 20;

/// Dense cases with normal data and at most a causal mask.
pub(super) fn shapes(limits: Limits) -> impl Strategy<Value = Case> + use<> {
    let lengths = prop_oneof![1 => length().prop_map(|both| (both, both)), 3 => (length(), length())];
    let count = || prop_oneof![20 => Just(1), 30 => 2..=3usize, 1 => Just(0)];
    let heads = (count(), count(), select(&[1, 1, 1, 2, 2, 3, 7, 8, 16]));
    let poison = select(&[Poison::NaN, Poison::NaN, Poison::NaN, Poison::Huge]);
    let call = (any::<[bool; 3]>(), poison, select(&[1, 2, 3, 7]), (0..1u64 << 32).no_shrink());
    (select(limits.dtypes), lengths, heads, widths(limits.head_dim), call)
        .prop_map(|(dtype, (q_len, kv_len), (batch, kv_heads, group), (head_dim, v_head_dim), call)| {
            let ([causal, lse, lends_workspace], poison, threads, seed) = call;
            let case = Case::new(dtype, q_len, kv_len).heads(batch, kv_heads, group);
            Case {
                head_dim,
                v_head_dim,
                lse,
                lends_workspace,
                poison,
                threads,
                seed,
                ..case.options(Options::new().causal(causal))
            }
        })
        .prop_filter("too large", |case| {
            Role::ALL.iter().map(|&role| case.shape(role).iter().product::<usize>()).sum::<usize>() <= MOST_ELEMENTS
        })
}

fn length() -> impl Strategy<Value = usize> {
    let tile_edge = (select(&TILES), select(&[1, 1, 2, 3]), 0..3usize);
    prop_oneof![
        4 => Just(1),
        6 => 2..20usize,
        24 => tile_edge.prop_map(|(tile, tiles, past)| tile * tiles + past - 1),
        8 => 20..700usize,
        1 => Just(0),
    ]
}

/// `(head_dim, v_head_dim)`.
fn widths(most: usize) -> impl Strategy<Value = (usize, usize)> {
    let usual = [64, 64, 128, 128, 8, 16, 32, 40, 72, 80, 96, 112, 160, 192, 256, 512, 576];
    let usual = select(usual.into_iter().filter(|&width| width <= most).collect::<Vec<_>>());
    let width = prop_oneof![6 => usual, 1 => 1..20usize, 2 => 1..=most];
    prop_oneof![4 => width.clone().prop_map(|both| (both, both)), 1 => (width.clone(), width)]
}

/// Where q, k, v and the output lie.
pub(super) fn placements() -> impl Strategy<Value = [Placement; 4]> {
    let one_awkward = (0..4usize, awkward()).prop_map(|(role, placement)| {
        std::array::from_fn(|other| if other == role { placement } else { Placement::Dense })
    });
    let any = || prop_oneof![aligned(), awkward()];
    prop_oneof![
        2 => aligned().prop_map(|all| [all; 4]),
        1 => Just([Placement::Packed, Placement::Packed, Placement::Packed, Placement::Dense]),
        3 => [aligned(), aligned(), aligned(), aligned()],
        3 => one_awkward,
        1 => [any(), any(), any(), any()],
    ]
    .prop_map(|[q, k, v, out]| match out {
        Placement::Broadcast(axis) => [q, k, v, Placement::Reversed(axis)],
        _ => [q, k, v, out],
    })
}

/// Placements that keep rows whole and as aligned as dense ones, which a device's fastest path should take.
fn aligned() -> impl Strategy<Value = Placement> {
    use {Axis::*, Placement::*};
    const ALIGNED: [Placement; 11] = [
        Dense,
        HeadsFirst,
        HeadsFirst,
        LengthFirst,
        Packed,
        Cache(37),
        Padded(Length, 5),
        Padded(Head, 1),
        Padded(Channel, 8),
        Spread(Length),
        Offset(8),
    ];
    select(&ALIGNED)
}

fn awkward() -> impl Strategy<Value = Placement> {
    prop_oneof![
        select(&[1, 1, 2, 4]).prop_map(Placement::Offset),
        select(&[1, 2, 4]).prop_map(|by| Placement::Padded(Axis::Channel, by)),
        select(&Axis::ALL).prop_map(Placement::Broadcast),
        select(&Axis::ALL).prop_map(Placement::Reversed),
        select(&[Placement::Spread(Axis::Channel), Placement::LengthLast, Placement::IdleStride(3)]),
    ]
}

/// Causal masks and windows, at the default scale.
pub(super) fn masks() -> impl Strategy<Value = Options> {
    let side = || {
        prop_oneof![
            5 => Just(None),
            2 => Just(Some(0)),
            2 => (1..16usize).prop_map(Some),
            4 => length().prop_map(Some),
            1 => select(&[usize::MAX, i32::MAX as usize, 1 << 31, u32::MAX as usize]).prop_map(Some),
        ]
    };
    (any::<bool>(), side(), side(), select(&[Anchor::BottomRight, Anchor::TopLeft]))
        .prop_map(|(causal, left, right, anchor)| Options::new().causal(causal).window(left, right).anchor(anchor))
}

pub(super) fn scales() -> impl Strategy<Value = Option<f64>> {
    let special = select(&[0.0, -0.0, 1.0, -1.0, 1e-6, 1e-30, -1e-42, 1e-300, 50.0, 1e4, -1e4]);
    prop_oneof![2 => Just(None), 1 => (-0.5..0.5).prop_map(Some), 3 => special.prop_map(Some)]
}

pub(super) fn data() -> impl Strategy<Value = Data> {
    // Steps on both sides of where a lazy rescale gives way, f16 overflows, and f32 overflows.
    let steps = (select(&TILES), select(&[0.3, 2.0, 5.0, 6.0, 12.0, 100.0]), select(&[1.0, -1.0]));
    prop_oneof![
        1 => Just(Data::Normal),
        2 => Just(Data::Large),
        2 => select(&[120.0, -120.0, 1000.0, -1000.0, 16384.0, -16384.0]).prop_map(Data::Shifted),
        4 => steps.prop_map(|(tile, step, sign)| Data::Steps { tile, step: step * sign }),
    ]
}
