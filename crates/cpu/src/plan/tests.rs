use std::collections::BTreeMap;
use std::iter;

use heedful_core::{Attention, Block, Extras, Options, View};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Kernel, Machine, Plan, Task, intersect};
use crate::queue::Queue;

const AVX512: Machine = Machine { lanes: 16, panel_vectors: 3, threads: 16, has_pairs: false };

/// A tensor that says it is dense, in so far as planning asks, and takes no memory.
fn tensor(shape: [usize; 4]) -> View<'static> {
    View::strided(&[0.0f32; 8], shape, [0, if shape[1] <= 8 { 1 } else { 0 }, 0, 0], 0).unwrap()
}

fn uniform(
    [batch, q_len, kv_len, heads, kv_heads, head_dim]: [usize; 6],
    options: Options,
) -> Attention<View<'static>> {
    let k = tensor([batch, kv_len, kv_heads, head_dim]);
    Attention::new(tensor([batch, q_len, heads, head_dim]), k, k, options).unwrap()
}

/// Packed queries over a cache.
struct Varlen {
    starts: Vec<i32>,
    kv_lengths: Vec<i32>,
}

impl Varlen {
    fn new(lengths: &[(i32, i32)]) -> Self {
        let mut starts = vec![0];
        lengths.iter().for_each(|(q_len, _)| starts.push(starts[starts.len() - 1] + q_len));
        Self { starts, kv_lengths: lengths.iter().map(|&(_, kv_len)| kv_len).collect() }
    }

    /// It has one row more than its sequences claim.
    fn attention(&self, [heads, kv_heads, head_dim]: [usize; 3], options: Options) -> Attention<View<'_>> {
        let q = tensor([1, self.starts[self.kv_lengths.len()] as usize + 1, heads, head_dim]);
        let k = tensor([self.kv_lengths.len(), 1 << 20, kv_heads, head_dim]);
        let extras = Extras::new().cu_seqlens_q(View::vector(&self.starts)).kv_lengths(View::vector(&self.kv_lengths));
        Attention::with_extras(q, k, k, options, extras).unwrap()
    }
}

fn tasks<'a>(plan: &'a Plan<'a>) -> impl Iterator<Item = Task<'a>> {
    [Kernel::Tiled, Kernel::Streamed].into_iter().flat_map(|kernel| {
        let queue = Queue::new(plan, kernel);
        iter::from_fn(move || queue.take_early().or_else(|| queue.take()))
    })
}

fn length() -> impl Strategy<Value = (i32, i32)> {
    (prop_oneof![0..6, 1..300], 0..3000)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    /// The kernels' unsynchronised writes rest on this.
    #[test]
    fn each_row_meets_each_split_once_and_the_splits_hold_its_keys(
        (is_varlen, lengths) in (any::<bool>(), prop::collection::vec(length(), 1..4)),
        (kv_heads, group_size, head_dim) in (1..6usize, 1..5usize, 1..=576usize),
        (causal, left, deterministic) in (any::<bool>(), prop::option::of(0..2000usize), any::<bool>()),
        (lanes, panel_vectors) in prop::sample::select(vec![(4, 2), (4, 5), (8, 3), (16, 3)]),
        (threads, has_pairs) in (1..70usize, any::<bool>()),
    ) {
        let (varlen, heads, (q_len, kv_len)) = (Varlen::new(&lengths), kv_heads * group_size, lengths[0]);
        let options = Options::new().causal(causal).window(left, None).deterministic(deterministic);
        let attention = if is_varlen {
            varlen.attention([heads, kv_heads, head_dim], options)
        } else {
            uniform([lengths.len(), q_len.max(1) as usize, kv_len as usize, heads, kv_heads, head_dim], options)
        };
        let plan = Plan::new(&attention, Machine { lanes, panel_vectors, threads, has_pairs }).unwrap();
        prop_assert!(plan.threads <= threads);

        let mut rows = BTreeMap::new();
        for task in tasks(&plan) {
            prop_assert!(task.panels.len() <= task.cut.panels_per_task);
            for at in (0..task.heads).flat_map(|index| task.head.after(index).locate(task.rows())) {
                let (_, keys, parts) = rows.entry(at).or_insert((task.cut.splits, task.head.keys_at(at), Vec::new()));
                parts.push((task.split, intersect(keys, &task.keys)));
            }
        }
        prop_assert_eq!(rows.len(), attention.problem().rows());
        prop_assert_eq!(plan.partials, rows.values().map(|row| row.0).filter(|&splits| splits > 1).sum::<usize>());
        for (splits, keys, parts) in rows.into_values() {
            prop_assert!(parts.iter().map(|(split, _)| *split).eq(0..splits));
            prop_assert!(parts.into_iter().flat_map(|(_, keys)| keys).eq(keys));
        }
    }
}

/// The kernel, threads and splits.
fn outline(sizes: [usize; 6], options: Options) -> (Kernel, usize, usize) {
    let attention = uniform(sizes, options);
    let plan = Plan::new(&attention, AVX512).unwrap();
    (plan.cuts()[0].kernel, plan.threads, plan.cuts()[0].splits)
}

#[test]
fn one_query_of_one_head_occupies_every_thread() {
    let (kernel, threads, splits) = outline([1, 1, 131_072, 1, 1, 128], Options::new());
    assert!((kernel, threads) == (Kernel::Streamed, 16) && splits >= 16);
}

#[test]
fn a_deterministic_step_has_the_kernel_of_a_prefill_and_a_thread_for_each_kv_head() {
    assert_eq!(outline([1, 1, 131_072, 32, 8, 128], Options::new().deterministic(true)), (Kernel::Tiled, 8, 1));
}

#[test]
fn keys_are_not_split_when_there_are_rows_enough() {
    assert_eq!(outline([1, 1024, 1024, 12, 12, 64], Options::new().causal(true)), (Kernel::Tiled, 16, 1));
}

#[test]
fn a_small_problem_stays_on_the_calling_thread() {
    assert_eq!(outline([1, 16, 16, 4, 4, 64], Options::new()).1, 1);
}

#[test]
fn a_window_is_planned_by_the_keys_that_it_sees() {
    let attention = uniform([1, 1, 1 << 30, 1, 1, 64], Options::new().window(Some(99), None));
    let plan = Plan::new(&attention, AVX512).unwrap();
    assert!(plan.threads == 1 && tasks(&plan).map(|task| task.keys.len()).eq([100]));
}

#[test]
fn one_long_sequence_among_short_ones_holds_no_thread_back() {
    for long in [(2000, 2000), (40, 500_000), (1, 1_000_000)] {
        let mut lengths = vec![(1, 300); 200];
        lengths[150] = long;
        let varlen = Varlen::new(&lengths);
        let attention = varlen.attention([4, 1, 128], Options::new().causal(true));
        let plan = Plan::new(&attention, AVX512).unwrap();

        let mut loads = [0; AVX512.threads];
        for task in tasks(&plan) {
            *loads.iter_mut().min().unwrap() += task.heads * (task.rows().len() + 8) * task.keys.len();
        }
        let mean = loads.iter().sum::<usize>() / loads.len();
        assert!(loads.iter().all(|&load| load < mean * 5 / 4), "{long:?}: {loads:?}");
    }
}

/// One head, whose queries all have the `words` of one row of a block mask.
fn with_blocks(q_len: usize, words: &[i32]) -> Attention<View<'_>> {
    let (q, k) = (tensor([1, q_len, 1, 128]), tensor([1, words.len() * 16 * 128, 1, 128]));
    let table = View::strided(words, [1, 1, q_len.div_ceil(128), words.len()], [0, 0, 0, 1], 0).unwrap();
    Attention::with_extras(q, k, k, Options::new(), Extras::new().block_mask(table)).unwrap()
}

#[test]
fn empty_blocks_are_not_counted() {
    let mut words = vec![0; 512];
    words[300] = Block::word([Block::Full]);
    assert_eq!(Plan::new(&with_blocks(1, &words), AVX512).unwrap().threads, 1);

    words[300..308].fill(Block::word([Block::Partial; 16]));
    let (attention, shown) = (with_blocks(1, &words), 300 * 2048..308 * 2048);
    let plan = Plan::new(&attention, AVX512).unwrap();
    let shares: Vec<_> = tasks(&plan).map(|task| intersect(&task.keys, &shown).len()).collect();
    assert!(plan.threads == 16 && shares.iter().sum::<usize>() == shown.len());
    assert!(shares.iter().all(|&share| share <= shown.len() / 16), "{shares:?}");
}

#[test]
fn no_panel_lies_in_two_blocks() {
    let words = [Block::word([Block::Full; 16])];
    let attention = with_blocks(1000, &words);
    let plan = Plan::new(&attention, AVX512).unwrap();
    let cut = &plan.cuts()[0];
    let panels = || (0..cut.panels_per_job).map(|panel| cut.rows_of(&(panel..panel + 1)));
    assert!(panels().all(|rows| rows.start / 128 == (rows.end - 1) / 128) && panels().flatten().eq(0..1000));
}
