//! The paths that only some calls with options take on Hopper, each on the emulator and in both passes.

use heedful_core::check::{check, check_gradients};
use heedful_core::{
    Attention, Backward, Extras, Gradients, MaskMod, Options, Output, Progress, ScoreMod, View, ViewMut, bf16,
    reference,
};
use heedful_cuda::{Gpu, Launcher, Staged};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

/// Not a multiple of any tile, and enough for several blocks.
const LENGTH: usize = 408;

fn normal(count: usize, spread: f32) -> Vec<bf16> {
    let mut random = SmallRng::seed_from_u64(count as u64 + u64::from(spread.to_bits()));
    (0..count).map(|_| bf16::from_f32(spread * random.sample::<f32, _>(rand_distr::StandardNormal))).collect()
}

/// Checks two query heads of one KV head, whose scores have this `spread`. Returns the names of each pass's kernels.
fn kernels_of(head_dim: usize, spread: f32, options: Options, extras: Extras<View<'_>>) -> [String; 2] {
    let (q_shape, kv_shape) = ([1, LENGTH, 2, head_dim], [1, LENGTH, 1, head_dim]);
    let [q, k, v, dout] =
        [(2, spread), (1, 1.0), (1, 0.9), (2, 0.8)].map(|(heads, spread)| normal(LENGTH * heads * head_dim, spread));
    let view = |data, shape| View::new::<bf16>(data, shape).unwrap();
    let attention =
        Attention::with_extras(view(&q, q_shape), view(&k, kv_shape), view(&v, kv_shape), options, extras).unwrap();
    let names = |launcher: &Launcher| launcher.plan().kernels().map(|kernel| format!("{kernel} ")).collect::<String>();

    let gpu = Gpu::emulated("sm_90a").unwrap();
    let ([mut out, mut dq, mut dk, mut dv], mut lse) = ([&q, &q, &k, &v].map(Vec::clone), vec![0.0; 2 * LENGTH]);
    let mut staged = Staged::new(&gpu, &attention).unwrap();
    staged.run(1).unwrap_or_else(|finding| panic!("{finding}"));
    staged.read(ViewMut::new(&mut out, q_shape).unwrap(), Some(&mut lse)).unwrap();
    let report = check(&attention, view(&out, q_shape), Some(&lse), Progress::NONE).unwrap();
    assert!(report.passed(), "{report}");

    let output = Output { out: view(&out, q_shape), lse: View::vector(&lse) };
    let backward = Backward::new(attention, output, view(&dout, q_shape), None).unwrap();
    let gradients = Gradients::new((&mut dq, q_shape), (&mut dk, kv_shape), (&mut dv, kv_shape));
    let mut gradients = gradients.try_map(|(data, shape)| ViewMut::new(data, shape)).unwrap();
    let run = |launcher: &Launcher| launcher.run(1).map(|_| names(launcher));
    let of_backward = gpu.backward_staged_with(&backward, &mut gradients, run).unwrap_or_else(|it| panic!("{it}"));
    let gradients = Gradients::new(view(&dq, q_shape), view(&dk, kv_shape), view(&dv, kv_shape));
    let report = check_gradients(&backward, &gradients, Progress::NONE).unwrap();
    assert!(report.passed(), "{report}");
    [names(staged.launcher()), of_backward]
}

#[track_caller]
fn assert_both_have(kernels: [String; 2], word: &str) {
    assert!(kernels.iter().all(|names| names.contains(word)), "{kernels:?}");
}

#[test]
fn a_bias_arrives_in_tiles() {
    let mut bias = normal(2 * LENGTH * LENGTH, 2.0);
    // Some blocks are hidden, and some rows see no key.
    bias.chunks_mut(LENGTH).step_by(2).for_each(|row| row[256..].fill(bf16::NEG_INFINITY));
    bias[..140 * LENGTH].fill(bf16::NEG_INFINITY);
    for (head_dim, heads) in [(64, 1), (128, 2)] {
        let bias = View::new(&bias[..heads * LENGTH * LENGTH], [1, heads, LENGTH, LENGTH]).unwrap();
        assert_both_have(kernels_of(head_dim, 1.0, Options::new(), Extras::new().bias(bias)), "_tiled");
    }
}

#[test]
fn a_bias_of_keys_alone_is_read_once_for_all_queries() {
    let bias = normal(LENGTH, 2.0);
    assert_both_have(kernels_of(64, 1.0, Options::new(), Extras::new().bias(View::vector(&bias))), "bias_of_keys");
}

#[test]
fn an_expanded_bias_gets_a_gradient_for_each_query() {
    let (shape, scores) = ([1, 24, 1, 64], [1, 1, 24, 24]);
    let ([q, k, v, dout], bias) = ([1.1, 1.0, 0.9, 0.8].map(|spread| normal(24 * 64, spread)), normal(24, 1.0));
    let view = |data| View::new::<bf16>(data, shape).unwrap();
    let extras = Extras::new().bias(View::strided(&bias, scores, [0, 0, 0, 1], 0).unwrap());
    let attention = Attention::with_extras(view(&q), view(&k), view(&v), Options::new(), extras).unwrap();
    let ([mut out, mut dq, mut dk, mut dv], mut lse) = ([&q; 4].map(Vec::clone), [0.0; 24]);
    reference::forward(&attention, ViewMut::new(&mut out, shape).unwrap(), Some(&mut lse), Progress::NONE).unwrap();
    let backward =
        Backward::new(attention, Output { out: view(&out), lse: View::vector(&lse) }, view(&dout), None).unwrap();

    let mut dbias = [0f32; 24 * 24];
    let gradients = Gradients::new(&mut dq, &mut dk, &mut dv).try_map(|data| ViewMut::new(data, shape)).unwrap();
    let mut gradients = gradients.bias(ViewMut::new(&mut dbias, scores).unwrap());
    Gpu::emulated("sm_90a").unwrap().backward_staged(&backward, &mut gradients).unwrap();
    let gradients = Gradients::new(view(&dq), view(&dk), view(&dv)).bias(View::new(&dbias, scores).unwrap());
    let report = check_gradients(&backward, &gradients, Progress::NONE).unwrap();
    assert!(report.passed(), "{report}");
}

#[test]
fn a_soft_cap_is_right_where_only_some_blocks_have_small_scores() {
    // The polynomial ends at a score of 20, which is 4.2 standard deviations.
    kernels_of(128, 4.75, Options::new().softcap(50.0), Extras::new());
}

#[test]
fn a_step_that_outgrows_its_maximum_is_done_again() {
    // Blocks are met from the last. The second rises too little to matter, and the third far too much.
    let rising = ScoreMod::new(|_, score, at| score + at.key.lt(200).select(90.0, at.key.lt(300).select(5.0, 0.0)));
    let [forward, _] = kernels_of(128, 1.0, Options::new().score_mod(rising.unwrap()), Extras::new());
    assert!(forward.contains("128x128"), "{forward}");
}

#[test]
fn a_mask_is_packed_unless_tensors_give_the_lengths() {
    let stripes = MaskMod::new(|f, at| (at.query - at.key).modulo(f.argument(150)).lt(20) | at.key.lt(128)).unwrap();
    let (options, starts) = (Options::new().mask_mod(stripes), [0, 30, LENGTH as i32]);
    assert_both_have(kernels_of(64, 1.0, options, Extras::new()), "_packed");
    let varlen = Extras::new().cu_seqlens_q(View::vector(&starts)).cu_seqlens_k(View::vector(&starts));
    assert_both_have(kernels_of(64, 1.0, options, varlen), "block_mask");
}
