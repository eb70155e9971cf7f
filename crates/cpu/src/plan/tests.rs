use std::collections::BTreeMap;
use std::iter;

use heedful_core::{DType, Layout, Options, Problem};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Kernel, Machine, Plan, intersect};
use crate::queue::Queue;

const AVX512: Machine = Machine { lanes: 16, panel_vectors: 3, threads: 16 };

fn plan([batch, q_len, kv_len, heads, kv_heads, head_dim]: [usize; 6], options: Options, machine: Machine) -> Plan {
    let q = Layout::contiguous(DType::F32, [batch, q_len, heads, head_dim]).unwrap();
    let k = Layout::contiguous(DType::F32, [batch, kv_len, kv_heads, head_dim]).unwrap();
    Plan::new(&Problem::new(&q, &k, &k, options).unwrap(), &k, machine)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    /// The kernels' unsynchronised writes rest on this.
    #[test]
    fn each_row_meets_each_split_once_and_the_splits_hold_its_keys(
        (batch, kv_heads, group_size) in (1..3usize, 1..6usize, 1..5usize),
        q_len in prop_oneof![1..6usize, 1..300usize],
        (kv_len, head_dim) in (0..3000usize, 1..=576usize),
        (causal, left) in (any::<bool>(), prop::option::of(0..2000usize)),
        (lanes, panel_vectors) in prop::sample::select(vec![(4, 2), (4, 5), (8, 3), (16, 3)]),
        threads in 1..70usize,
    ) {
        let sizes = [batch, q_len, kv_len, kv_heads * group_size, kv_heads, head_dim];
        let plan = plan(sizes, Options::new().causal(causal).window(left, None), Machine { lanes, panel_vectors, threads });
        prop_assert!(plan.threads <= threads);

        let (queue, mut rows) = (Queue::new(&plan), BTreeMap::<_, Vec<_>>::new());
        for task in iter::from_fn(|| queue.take_early().or_else(|| queue.take())) {
            prop_assert!(task.panels.len() <= plan.panels_per_task);
            prop_assert!(plan.blocks(&task.keys).all(|block| block.len() <= plan.key_block));
            for at in task.kv_heads.clone().flat_map(|head| plan.locate(task.batch, head, plan.rows_of(&task.panels))) {
                rows.entry(at).or_default().push((task.split, intersect(&plan.band.keys(at[1]), &task.keys)));
            }
        }
        prop_assert_eq!(rows.len(), plan.problem.rows());
        for ([_, query, _], parts) in rows {
            prop_assert!(parts.iter().map(|(split, _)| *split).eq(0..plan.splits));
            prop_assert!(parts.into_iter().flat_map(|(_, keys)| keys).eq(plan.band.keys(query)));
        }
    }
}

#[test]
fn one_query_of_one_head_occupies_every_thread() {
    let plan = plan([1, 1, 131_072, 1, 1, 128], Options::new(), AVX512);
    assert_eq!((plan.kernel, plan.threads), (Kernel::Streamed, 16));
    assert!(plan.splits >= 16);
}

#[test]
fn keys_are_not_split_when_there_are_rows_enough() {
    let plan = plan([1, 1024, 1024, 12, 12, 64], Options::new().causal(true), AVX512);
    assert_eq!((plan.kernel, plan.threads, plan.splits), (Kernel::Tiled, 16, 1));
}

#[test]
fn a_small_problem_stays_on_the_calling_thread() {
    assert_eq!(plan([1, 16, 16, 4, 4, 64], Options::new(), AVX512).threads, 1);
}

#[test]
fn a_window_is_planned_by_the_keys_that_it_sees() {
    let plan = plan([1, 1, 1 << 30, 1, 1, 64], Options::new().window(Some(99), None), AVX512);
    assert_eq!((plan.threads, plan.task(0..1).keys.len()), (1, 100));
}
