//! The kernel's own index arithmetic, run on the host. A debug build also catches any overflow in it.

use std::collections::HashMap;

use heedful_core::{Anchor, DType, Layout, MAX_LENGTH, Options};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn problem(batch: usize, [q_len, kv_len]: [usize; 2], [kv_heads, group_size]: [usize; 2], options: Options) -> Problem {
    let layout = |length, heads| Layout::strided(DType::BF16, [batch, length, heads, 1], [0; 4]).unwrap();
    let kv = layout(kv_len, kv_heads);
    Problem::new(&layout(q_len, kv_heads * group_size), &kv, &kv, options).unwrap()
}

fn any_options() -> impl Strategy<Value = Options> {
    let side = || proptest::option::of(0..300usize);
    let anchor = prop_oneof![Just(Anchor::BottomRight), Just(Anchor::TopLeft)];
    (any::<bool>(), side(), side(), anchor)
        .prop_map(|(causal, left, right, anchor)| Options::new().causal(causal).window(left, right).anchor(anchor))
}

fn any_shape() -> impl Strategy<Value = TileShape> {
    (prop::sample::select(&[16, 32, 128, 192, 256]), prop::sample::select(&[64, 80, 128]))
        .prop_map(|(rows, keys)| TileShape { rows, keys, resident: 1, one_head: false })
}

fn cut(problem: &Problem, shape: TileShape, splits: usize, tail_tiles: usize) -> (Schedule<i32>, Queue<i32>) {
    let card = Card {
        ordinal: 0,
        emulates: None,
        name: String::new(),
        compute_capability: (9, 0),
        family: crate::Family::Hopper,
        multiprocessors: 132,
        share: None,
        memory_bytes: 0,
    };
    Schedule::new(&card, problem, shape, Order { tail_tiles, on_demand: true, splits, cluster: 1 }).unwrap()
}

fn whole(splits: i32) -> KeySplits<i32> {
    KeySplits { splits, alignment: 1 }
}

fn only(problem: &Problem) -> impl FnOnce(i32, i32) -> (Sequence<i32>, i32, ()) {
    move |_, tile| (Sequence::of(problem), tile, ())
}

/// The rows of a tile that exist, as (query, head).
fn rows(schedule: &Schedule<i32>, shape: TileShape, tile: &Tile<i32>, q_len: usize) -> Vec<(usize, usize)> {
    let places = (0..shape.rows as i32).map(|row| schedule.unpack(row));
    (places.map(|(query, member)| (tile.query + query, tile.member + member)))
        .filter(|&(query, member)| (0..q_len as i32).contains(&query) && member < schedule.group_size)
        .map(|(query, member)| (query as usize, (tile.kv_head * schedule.group_size + member) as usize))
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn each_row_meets_each_of_its_keys_once(
        lengths in prop::collection::vec([1..400usize, 1..700], 1..4),
        heads in (1..3usize, prop_oneof![1..9usize, Just(70)]),
        options in any_options(),
        shape in any_shape(),
        splits in 1..5usize,
        alignment in prop_oneof![Just(1), Just(16)],
        tail_tiles in 0..40usize,
    ) {
        let sequences: Vec<_> = lengths.iter().map(|&lengths| problem(1, lengths, heads.into(), options)).collect();
        let longest = [0, 1].map(|side| lengths.iter().map(|lengths| lengths[side]).max().unwrap());
        let whole = problem(lengths.len(), longest, heads.into(), options);
        let (schedule, queue) = cut(&whole, shape, splits, tail_tiles);

        let mut met: HashMap<_, Vec<Range<usize>>> = HashMap::new();
        for index in 0..queue.tiles * splits as i32 {
            let find = |batch: i32, tile| (Sequence::of(&sequences[batch as usize]), tile, batch as usize);
            let key_splits = KeySplits { splits: splits as i32, alignment };
            let (tile, batch) = schedule.tile(&queue, index, shape, key_splits, find);
            prop_assert!(tile.first_key >= 0 && ((tile.last_key - tile.first_key) as u32).is_multiple_of(shape.keys));
            let sequence = &sequences[batch];
            for (query, head) in rows(&schedule, shape, &tile, sequence.q_len()) {
                let (visible, in_kernel) = (sequence.band().keys(query), Sequence::of(sequence).keys(query as i32));
                prop_assert_eq!(&visible, &(in_kernel.start as usize..in_kernel.end as usize));
                let end = tile.last_key as usize + shape.keys as usize;
                let keys = visible.start.max(tile.first_key as usize)..visible.end.min(end);
                met.entry((batch, query, head)).or_default().push(keys);
            }
        }

        prop_assert_eq!(met.len(), sequences.iter().map(Problem::rows).sum::<usize>());
        for ((batch, query, _), shares) in met {
            prop_assert_eq!(shares.len(), splits);
            let visible = sequences[batch].band().keys(query);
            let mut next = visible.start;
            for share in shares.into_iter().filter(|share| !share.is_empty()) {
                prop_assert_eq!(std::mem::replace(&mut next, share.end), share.start);
            }
            prop_assert_eq!(next, visible.end);
        }
    }

    #[test]
    fn a_transposed_band_gives_the_queries_that_see_a_key(lengths in [1..60usize, 1..60], options in any_options()) {
        let problem = problem(1, lengths, [1, 1], options);
        for key in 0..problem.kv_len() {
            let seeing = (0..problem.q_len()).filter(|&query| problem.band().keys(query).contains(&key));
            prop_assert!(seeing.map(|query| query as i32).eq(Sequence::of(&problem).transposed().keys(key as i32)));
        }
    }

    #[test]
    fn no_warp_straddles_the_first_query(q_len in 1..1000usize, group_size in 1..80usize, shape in any_shape()) {
        let problem = problem(1, [q_len, 1], [1, group_size], Options::new());
        let (schedule, queue) = cut(&problem, shape, 1, 0);
        let (tile, ()) = schedule.tile(&queue, queue.tiles_per_unit - 1, shape, whole(1), only(&problem));
        for first_row in (0..shape.rows as i32).step_by(WARP_ROWS as usize) {
            let [top, bottom] = [0, WARP_ROWS as i32 - 1].map(|row| tile.query + schedule.unpack(first_row + row).0);
            prop_assert_eq!(top < 0, bottom < 0);
        }
    }

    #[test]
    fn the_longest_sequences_do_not_overflow(
        lengths in prop_oneof![Just([MAX_LENGTH, MAX_LENGTH]), Just([MAX_LENGTH, 1]), Just([1, MAX_LENGTH])],
        options in any_options(),
        shape in any_shape(),
        splits in 1..4i32,
    ) {
        let problem = problem(1, lengths, [1, 1], options);
        let ((schedule, queue), sequence) = (cut(&problem, shape, splits as usize, 8), Sequence::of(&problem));
        for index in [0, queue.tiles / 2, queue.tiles * splits - 1] {
            let (tile, ()) = schedule.tile(&queue, index, shape, whole(splits), only(&problem));
            for (query, _) in rows(&schedule, shape, &tile, problem.q_len()) {
                let keys = sequence.keys(query as i32);
                prop_assert_eq!(problem.band().keys(query), keys.start as usize..keys.end as usize);
            }
        }
    }
}

#[test]
fn one_query_packs_all_the_heads_of_a_group_into_one_tile() {
    let decode = problem(3, [1, 4096], [4, 7], Options::new());
    assert_eq!(cut(&decode, TileShape { rows: 128, keys: 128, resident: 1, one_head: false }, 1, 0).1.tiles, 3 * 4);
}

#[test]
fn a_causal_tail_runs_from_its_longest_tiles_to_its_shortest() {
    let (causal, shape) = (
        problem(1, [1024, 1024], [16, 1], Options::new().causal(true)),
        TileShape { rows: 128, keys: 128, resident: 1, one_head: false },
    );
    let (schedule, queue) = cut(&causal, shape, 1, 32);
    let tail =
        (queue.tiles - 32..queue.tiles).map(|index| schedule.tile(&queue, index, shape, whole(1), only(&causal)).0);
    let expected = (0..8).rev().flat_map(|block| [128 * block; 4]);
    assert!(tail.map(|tile| tile.last_key).eq(expected));
}
