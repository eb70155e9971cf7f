//! `Band`, which every kernel takes its mask from, against the definition applied to each pair.

use heedful_core::{Anchor, DType, Layout, MAX_LENGTH, Options, Problem};

fn problem(q_len: usize, kv_len: usize, options: Options) -> Problem {
    let layout = |length, heads, width| Layout::contiguous(DType::F32, [2, length, heads, width]).unwrap();
    Problem::new(&layout(q_len, 3, 4), &layout(kv_len, 1, 4), &layout(kv_len, 1, 5), options).unwrap()
}

fn sees(problem: &Problem, query: usize, key: usize) -> bool {
    let options = problem.options();
    let ahead = if options.anchor == Anchor::TopLeft { 0 } else { problem.kv_len() as i128 - problem.q_len() as i128 };
    let after = key as i128 - (query as i128 + ahead);
    !(options.causal && after > 0)
        && options.window.0.is_none_or(|left| -after <= left as i128)
        && options.window.1.is_none_or(|right| after <= right as i128)
}

fn every_mask() -> impl Iterator<Item = Options> {
    let sides = || [0, 1, 2, 5, 7, 20, MAX_LENGTH, usize::MAX].map(Some).into_iter().chain([None]);
    let windows = sides().flat_map(move |left| sides().map(move |right| Options::new().window(left, right)));
    windows
        .flat_map(|options| [options, options.causal(true)])
        .flat_map(|options| [options, options.anchor(Anchor::TopLeft)])
}

fn small_problems() -> impl Iterator<Item = Problem> {
    every_mask().flat_map(|options| (0..81).map(move |n| problem(n / 9, n % 9, options)))
}

#[test]
fn keys_are_exactly_those_that_a_query_sees() {
    for problem in small_problems() {
        for query in 0..problem.q_len() {
            let (keys, seen) =
                (problem.band().keys(query), (0..problem.kv_len()).filter(|&key| sees(&problem, query, key)));
            assert!(keys.start <= keys.end && keys.clone().eq(seen), "query {query} has {keys:?} in {problem:?}");
        }
    }
}

#[test]
fn ends_never_fall_and_offsets_stay_in_range() {
    for problem in small_problems() {
        let (band, queries) = (problem.band(), 0..problem.q_len());
        assert!(queries.clone().is_sorted_by_key(|query| band.keys(query).start), "{problem:?}");
        assert!(queries.is_sorted_by_key(|query| band.keys(query).end), "{problem:?}");
        let chain = [-(problem.q_len() as i64), band.offsets().start, band.offsets().end, problem.kv_len() as i64];
        assert!(chain.is_sorted(), "{band:?} in {problem:?}");
    }
}

#[test]
fn pairs_and_flops_count_what_is_visible() {
    for problem in small_problems() {
        let mut pairs = 0;
        for query in 0..problem.q_len() {
            assert_eq!(problem.band().pairs(query), pairs, "{query} queries of {problem:?}");
            pairs += (0..problem.kv_len()).filter(|&key| sees(&problem, query, key)).count() as u64;
        }
        assert_eq!(problem.flops(), (pairs * 2 * 3 * 2 * (4 + 5)) as f64, "{problem:?}");
    }
}

#[test]
fn the_longest_sequences_do_not_overflow() {
    for options in every_mask() {
        for (q_len, kv_len) in [(MAX_LENGTH, MAX_LENGTH), (1, MAX_LENGTH), (MAX_LENGTH, 1)] {
            let problem = problem(q_len, kv_len, options);
            for query in [0, q_len / 2, q_len - 1] {
                let keys = problem.band().keys(query);
                let edges = [0, keys.start.wrapping_sub(1), keys.start, keys.end.wrapping_sub(1), keys.end, kv_len - 1];
                for key in edges.into_iter().filter(|&key| key < kv_len) {
                    assert_eq!(keys.contains(&key), sees(&problem, query, key), "{query}, {key} in {problem:?}");
                }
                assert_eq!(problem.band().pairs(query + 1) - problem.band().pairs(query), keys.len() as u64);
            }
        }
    }
    let (causal, n) = (problem(MAX_LENGTH, MAX_LENGTH, Options::new().causal(true)), MAX_LENGTH as u64);
    assert_eq!(causal.band().pairs(MAX_LENGTH), n * (n + 1) / 2);
}
