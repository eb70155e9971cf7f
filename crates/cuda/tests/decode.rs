//! Each way in which the decoding kernel shares a tile's keys, on an emulated chip that is as large as a real one.

use heedful_core::check::check;
use heedful_core::{Attention, Extras, Options, Progress, View, ViewMut, bf16};
use heedful_cuda::{ForwardKernel, Gpu, Order, Staged};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

/// The cluster size and the splits of a checked call.
fn sharing_of(sizes: [usize; 6], options: Options) -> [usize; 2] {
    let order = order_of(sizes, options, Extras::new(), 132);
    [order.cluster, order.splits]
}

/// Checks a call of `[batch, q_len, kv_len, heads, kv_heads, head_dim]`.
fn order_of(sizes: [usize; 6], options: Options, extras: Extras<View<'_>>, multiprocessors: u32) -> Order {
    let [batch, q_len, kv_len, heads, kv_heads, head_dim] = sizes;
    let (q_shape, kv_shape) = ([batch, q_len, heads, head_dim], [batch, kv_len, kv_heads, head_dim]);
    let mut random = SmallRng::seed_from_u64(1);
    // Scores spread so widely that the shares' bases differ.
    let [q, k, v] = [(q_shape, 4.0), (kv_shape, 1.0), (kv_shape, 1.0)].map(|(shape, spread)| {
        let normal = |_| bf16::from_f32(spread * random.sample::<f32, _>(rand_distr::StandardNormal));
        let (length, drawn) = (shape.iter().product::<usize>(), Vec::from_iter((0..100_003).map(normal)));
        drawn.repeat(length.div_ceil(drawn.len()))[..length].to_vec()
    });
    let view = |data, shape| View::new::<bf16>(data, shape).unwrap();
    let attention =
        Attention::with_extras(view(&q, q_shape), view(&k, kv_shape), view(&v, kv_shape), options, extras).unwrap();

    let gpu = Gpu::emulated_with("sm_90a", multiprocessors).unwrap();
    let (mut out, mut lse) = (vec![bf16::ZERO; q.len()], vec![0.0; attention.problem().rows()]);
    let mut staged = Staged::new(&gpu, &attention).unwrap();
    staged.run(1).unwrap_or_else(|finding| panic!("{finding}"));
    staged.read(ViewMut::new(&mut out, q_shape).unwrap(), Some(&mut lse)).unwrap();
    let report = check(&attention, view(&out, q_shape), Some(&lse), Progress::NONE).unwrap();
    assert!(report.passed(), "{report}");

    let kernel = ForwardKernel::for_problem(gpu.card(), attention.problem()).unwrap();
    assert_eq!(matches!(kernel, ForwardKernel::Decode(_)), head_dim <= 256, "{kernel}");
    kernel.order(gpu.card(), attention.problem())
}

#[test]
fn pairs_of_ctas_split_the_keys_of_a_wide_head() {
    assert_eq!(order_of([1, 2, 700, 4, 1, 512], Options::new().causal(true), Extras::new(), 7).splits, 3);
}

#[test]
fn short_keys_are_left_to_one_block() {
    assert_eq!(sharing_of([2, 1, 100, 8, 2, 128], Options::new()), [1, 1]);
}

#[test]
fn a_cluster_may_have_more_blocks_than_rows() {
    assert_eq!(sharing_of([1, 1, 1001, 3, 1, 128], Options::new()), [8, 1]);
}

#[test]
fn rows_need_not_divide_among_the_blocks() {
    assert_eq!(sharing_of([1, 2, 700, 7, 1, 256], Options::new().causal(true)), [6, 1]);
    assert_eq!(sharing_of([2, 16, 3000, 1, 1, 64], Options::new().causal(true).window(700, None)), [3, 1]);
}

#[test]
fn one_long_head_is_split_beyond_a_cluster() {
    let [cluster, splits] = sharing_of([1, 1, 6000, 4, 1, 256], Options::new());
    assert!(cluster == 1 && splits > 8, "{cluster} CTAs, {splits} splits");
}

#[test]
fn draft_tokens_take_two_strips_of_rows() {
    let [cluster, _] = sharing_of([1, 4, 900, 7, 1, 128], Options::new().causal(true));
    assert!(cluster > 1);
}

/// The lengths have ties. A sequence that no CTA took would keep an output of zeros.
fn order_of_uneven(sequences: usize, room: usize, multiprocessors: u32) -> Order {
    let lengths = (0..sequences as i32).map(|nth| if nth % 50 == 7 { 2048 } else { nth * 37 % 61 }).collect::<Vec<_>>();
    let extras = Extras::new().kv_lengths(View::vector(&lengths));
    order_of([sequences, 1, room, 2, 2, 8], Options::new(), extras, multiprocessors)
}

#[test]
fn only_the_long_sequences_of_a_batch_take_whole_clusters() {
    assert!(matches!(order_of_uneven(11, 2048, 8), Order { on_demand: true, cluster: 2.., .. }));
}

/// With 15 sequences the CTAs are halved.
#[test]
fn a_batch_whose_tiles_all_start_at_once_is_ranked_too() {
    for sequences in [8, 15] {
        assert!(matches!(order_of_uneven(sequences, 8192, 32), Order { on_demand: true, cluster: 8, .. }));
    }
}

#[test]
fn a_batch_of_more_than_are_ranked_together_is_ranked_in_groups() {
    assert!(matches!(order_of_uneven(131, 2048, 4), Order { on_demand: true, cluster: 1, .. }));
}
