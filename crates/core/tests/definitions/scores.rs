//! What changes scores and weights, in closed form.

use heedful_core::Extra::{AlibiSlopes, Bias, CuSeqlensQ, LeftPadding, Seed, Sinks};
use heedful_core::{Anchor, Options};

use crate::scene::{Array, Scene, assert_close};

const HIDDEN: f32 = f32::NEG_INFINITY;

/// One query and one key, so that the log-sum-exp is their score.
fn pair(product: f32) -> Scene {
    Scene::new(Array::column(&[1.0]), Array::column(&[product]), Array::column(&[1.0]))
}

/// Each output row holds its weights.
fn weights(q: [usize; 4], keys: usize) -> Scene {
    let identity: Vec<_> = (0..q[0] * keys * keys).map(|n| f32::from(n / keys % keys == n % keys)).collect();
    Scene::averaging(q, Array::new([q[0], keys, 1, keys], &identity))
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    scores.iter().map(|score| score.exp() / scores.iter().map(|score| score.exp()).sum::<f64>()).collect()
}

#[test]
fn the_scale_comes_first_then_the_cap_then_the_bias() {
    let scene = pair(6.0).options(Options::new().scale(-0.5).softcap(2.0)).with(Bias, Array::vector(&[10.0]));
    assert_close(&scene.forward().lse.data, &[2.0 * (-1.5f64).tanh() + 10.0]);
}

#[test]
fn alibi_takes_off_the_distance_either_way_and_is_not_capped() {
    let scene = |anchor| {
        let options = Options::new().anchor(anchor).softcap(0.01).scale(7.0);
        weights([1, 2, 1, 1], 3).options(options).with(AlibiSlopes, Array::vector(&[0.5])).forward().out.data
    };
    let [first, middle, last] = [[0.0, -0.5, -1.0], [-0.5, 0.0, -0.5], [-1.0, -0.5, 0.0]].map(|row| softmax(&row));
    assert_close(&scene(Anchor::BottomRight), &[&middle[..], &last].concat());
    assert_close(&scene(Anchor::TopLeft), &[first, middle].concat());
}

#[test]
fn slopes_follow_the_sequence_and_the_head_and_distances_ignore_padding() {
    let scene = Scene::averaging([1, 2, 2, 1], Array::new([2, 3, 1, 1], &[9.0, 0.0, 1.0, 9.0, 0.0, 1.0]));
    let scene = scene.table(CuSeqlensQ, &[0, 1, 2]).table(LeftPadding, &[1, 1]);
    let scene = scene.options(Options::new().anchor(Anchor::TopLeft));
    let out = scene.with(AlibiSlopes, Array::new([1, 1, 2, 2], &[1.0, 2.0, 3.0, 4.0])).forward().out.data;
    assert_close(&out, &[1.0, 2.0, 3.0, 4.0].map(|slope: f64| 1.0 / (1.0 + slope.exp())));
}

#[test]
fn a_bias_has_heads_before_queries_and_any_axis_may_be_one() {
    let lse = |shape, bias: &[f32]| weights([2, 2, 2, 1], 1).with(Bias, Array::new(shape, bias)).forward().lse.data;
    let all = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0];
    assert_eq!(lse([2, 2, 2, 1], &all), all);
    assert_eq!(lse([2, 1, 1, 1], &[1.0, 2.0]), [1.0, 1.0, 1.0, 1.0, 2.0, 2.0, 2.0, 2.0]);
    assert_eq!(lse([1, 2, 1, 1], &[1.0, 2.0]), [1.0, 1.0, 2.0, 2.0, 1.0, 1.0, 2.0, 2.0]);
    assert_eq!(lse([1, 1, 2, 1], &[1.0, 2.0]), [1.0, 2.0, 1.0, 2.0, 1.0, 2.0, 1.0, 2.0]);
}

#[test]
fn a_bias_and_a_mask_count_slots_and_not_keys() {
    let scene = weights([1, 1, 1, 1], 4).table(LeftPadding, &[1]).with(Bias, Array::vector(&[f32::NAN, 0.0, 5.0, 1.0]));
    let [second, fourth] = softmax(&[0.0, 1.0])[..] else { unreachable!() };
    assert_close(
        &scene.mask(Array::vector(&[true, true, false, true])).forward().out.data,
        &[0.0, second, 0.0, fourth],
    );
}

#[test]
fn only_false_and_minus_infinity_hide() {
    let scene = || weights([1, 1, 1, 1], 2);
    for blind in [scene().mask(Array::vector(&[false])), scene().with(Bias, Array::vector(&[HIDDEN; 2]))] {
        assert_eq!((blind.forward().out.data, blind.forward().lse.data), (vec![0.0; 2], vec![HIDDEN]));
    }
    assert_eq!(scene().with(Bias, Array::vector(&[f32::MIN; 2])).forward().out.data, [0.5, 0.5]);
    assert_eq!(scene().with(Bias, Array::vector(&[f32::MIN, HIDDEN])).forward().out.data, [1.0, 0.0]);
}

#[test]
fn a_hidden_nan_is_not_read() {
    let scene = Scene::new(Array::column(&[1.0]), Array::column(&[f32::NAN, 1.0]), Array::column(&[f32::NAN, 3.0]));
    assert_eq!(scene.clone().mask(Array::vector(&[false, true])).forward().out.data, [3.0]);
    assert_eq!(scene.with(Bias, Array::vector(&[HIDDEN, 0.0])).forward().out.data, [3.0]);
}

#[test]
fn a_sink_is_one_more_logit_that_is_neither_scaled_nor_capped() {
    let scene = weights([1, 1, 3, 1], 2).options(Options::new().scale(9.0).softcap(0.1));
    let output = scene.with(Sinks, Array::vector(&[1.0, HIDDEN, 500.0])).forward();
    let total = 2.0 + 1f64.exp();
    assert_close(&output.out.data, &[1.0 / total, 1.0 / total, 0.5, 0.5, 0.0, 0.0]);
    assert_close(&output.lse.data, &[total.ln(), 2f64.ln(), 500.0]);

    let alone = Scene::averaging([1; 4], Array::column(&[])).with(Sinks, Array::vector(&[3.0])).forward();
    assert_eq!((alone.out.data, alone.lse.data), (vec![0.0], vec![3.0]));
}

/// As the manual gives it, with its own constants.
fn is_kept(seed: u64, row: u64, slot: u32, dropout: f64) -> bool {
    let mix = |x: u64| {
        let x = (x ^ x >> 30).wrapping_mul(0xBF58476D1CE4E5B9);
        let x = (x ^ x >> 27).wrapping_mul(0x94D049BB133111EB);
        x ^ x >> 31
    };
    let words = mix(mix(seed).wrapping_add((row + 1).wrapping_mul(0x9E3779B97F4A7C15)));
    let x = slot.wrapping_mul(0x9E3779B1).wrapping_add(words as u32);
    let x = (x ^ x >> 16 ^ (words >> 32) as u32).wrapping_mul(0x85EBCA6B);
    f64::from((x ^ x >> 13).wrapping_mul(0xC2B2AE35)) >= (dropout * 4294967296.0).round()
}

#[test]
fn dropout_follows_the_documented_generator_and_leaves_the_denominator() {
    let scene = weights([2, 3, 2, 1], 10).table(LeftPadding, &[2, 2]);
    let output = scene.options(Options::new().dropout(0.375, 99)).forward();
    let expected = (0..120u64).map(|n| {
        let ([batch, query, head], slot) = ([n / 60, n / 20 % 3, n / 10 % 2], (n % 10) as u32);
        f64::from(slot >= 2 && is_kept(99, (batch * 2 + head) * 3 + query, slot, 0.375)) / 8.0 / 0.625
    });
    assert_close(&output.out.data, &expected.collect::<Vec<_>>());
    assert_close(&output.lse.data, &[8f64.ln(); 12]);
}

#[test]
fn the_seed_tensor_is_added_with_a_carry() {
    let with = |seed| weights([1, 8, 1, 1], 8).options(Options::new().dropout(0.5, seed));
    assert_eq!(with(5).table(Seed, &[-1, 2]).forward().out, with(0x3_0000_0004).forward().out);
    assert_eq!(with(5).table(Seed, &[-1, -1]).forward().out, with(4).forward().out);
    assert_ne!(with(5).forward().out, with(4).forward().out);
}

#[test]
fn dropout_of_one_leaves_zeros() {
    assert_eq!(weights([1, 2, 1, 1], 4).options(Options::new().dropout(1.0, 0)).forward().out.data, [0.0; 8]);
}
