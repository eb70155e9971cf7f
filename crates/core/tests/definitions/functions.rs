//! Users' functions and block masks, against the options and the arithmetic that mean the same.

use heedful_core::Extra::{AlibiSlopes, Bias, BlockMask, CuSeqlensK, CuSeqlensQ, MaskTensor, ScoreTensor};
use heedful_core::expr::{Expr, MAX_ARGUMENTS};
use heedful_core::{Block, BlockMasking, BlockSize, Extras, MaskMod, Options, Progress, ScoreMod, reference};

use crate::scene::{Array, Scene, assert_close};

fn dense() -> Scene {
    Scene::new(Array::wavy([2, 3, 4, 3], 0.0), Array::wavy([2, 5, 2, 3], 1.0), Array::wavy([2, 5, 2, 2], 2.0))
}

#[track_caller]
fn assert_same(given: Scene, expected: Scene) {
    let expected = expected.forward().out.data.into_iter().map(f64::from).collect::<Vec<_>>();
    assert_close(&given.forward().out.data, &expected);
}

/// With one key, the LSE is the score.
fn scores_of(score_mod: ScoreMod, queries: usize, tensor: Option<Array>) -> Vec<f32> {
    let scene =
        Scene::averaging([1, queries, 1, 1], Array::column(&[0.0])).options(Options::new().score_mod(score_mod));
    tensor.into_iter().fold(scene, |scene, tensor| scene.with(ScoreTensor(0), tensor)).forward().lse.data
}

#[test]
fn functions_can_say_what_the_options_do() {
    let capped = ScoreMod::new(|f, score, _| (score / f.argument(0.7)).tanh() * 0.7).unwrap();
    assert_same(dense().options(Options::new().score_mod(capped)), dense().options(Options::new().softcap(0.7)));

    let (slopes, bias) = (Array::wavy([1, 1, 1, 4], 3.0), Array::wavy([1, 4, 3, 5], 4.0));
    let added = ScoreMod::new(|f, score, at| {
        let penalty = f.load::<f32>(0, &[at.head]) * (at.query + 2 - at.key).abs().to_f32();
        score - penalty + f.load::<f32>(1, &[at.batch, at.head, at.query, at.key])
    });
    let written = dense().options(Options::new().score_mod(added.unwrap()));
    let written = written.with(ScoreTensor(0), slopes.clone()).with(ScoreTensor(1), bias.clone());
    assert_same(written, dense().with(AlibiSlopes, slopes).with(Bias, bias));

    let causal = MaskMod::new(|_, at| at.key.le(at.query + 2)).unwrap();
    let hiding = ScoreMod::new(|_, score, at| at.key.le(at.query + 2).select(score, f32::NEG_INFINITY)).unwrap();
    for options in [Options::new().mask_mod(causal), Options::new().score_mod(hiding)] {
        assert_same(dense().options(options), dense().options(Options::new().causal(true)));
    }
}

#[test]
fn indices_count_within_each_packed_sequence() {
    let own_number = MaskMod::new(|_, at| at.key.eq(at.batch + at.query)).unwrap();
    let scene = Scene::averaging([1, 3, 1, 1], Array::column(&[10.0, 11.0, 20.0, 21.0, 22.0]));
    let scene = scene.table(CuSeqlensQ, &[0, 1, 3]).table(CuSeqlensK, &[0, 2, 5]);
    assert_eq!(scene.options(Options::new().mask_mod(own_number)).forward().out.data, [10.0, 21.0, 22.0]);
}

#[test]
fn a_load_wraps_once_and_is_then_clamped() {
    let shifted = ScoreMod::new(|f, _, at| f.load(0, &[at.query - 5])).unwrap();
    let scores = scores_of(shifted, 10, Some(Array::vector(&[1.0, 2.0, 3.0])));
    assert_eq!(scores, [1.0, 1.0, 1.0, 2.0, 3.0, 1.0, 2.0, 3.0, 3.0, 3.0]);
}

#[test]
fn integers_divide_and_shift_as_in_python() {
    type Case = (for<'f> fn(Expr<'f, i32>) -> Expr<'f, i32>, [i32; 5]);
    // Each of −2 to 2.
    let cases: [Case; 7] = [
        (|x| (x * 5).floor_div(3), [-4, -2, 0, 1, 3]),
        (|x| (x * 5).modulo(-3), [-1, -2, 0, -1, -2]),
        (|x| (x - x + 7).floor_div(x), [-4, -7, 0, 7, 3]),
        (|x| 1 << (x * 20), [0, 0, 1, 1 << 20, 0]),
        (|x| -8 >> x, [-1, -1, -8, -4, -2]),
        (|x| (!x & 6) ^ 1, [1, 1, 7, 7, 5]),
        (|x| (x.to_f32() * 0.75).to_i32(), [-1, 0, 0, 0, 1]),
    ];
    for (case, (function, expected)) in cases.into_iter().enumerate() {
        let score_mod = ScoreMod::new(|_, _, at| function(at.query - 2).to_f32()).unwrap();
        assert_eq!(scores_of(score_mod, 5, None), expected.map(|it| it as f32), "case {case}");
    }
}

#[test]
fn composed_functions_have_their_usual_values() {
    type Case = (for<'f> fn(Expr<'f, f32>) -> Expr<'f, f32>, fn(f64) -> f64);
    const ERF: [f64; 7] =
        [-1.0, -0.966_105_146_5, -0.520_499_877_8, 0.0, 0.520_499_877_8, 0.842_700_792_9, 0.995_322_265];
    const POINTS: [f32; 7] = [-30.0, -1.5, -0.5, 0.0, 0.5, 1.0, 2.0];
    let cases: [Case; 10] = [
        (|x| x.exp(), f64::exp),
        (|x| (x.abs() + 1.0).ln(), |x| x.abs().ln_1p()),
        (|x| x.sigmoid().ln(), |x| -(-x).exp().ln_1p()),
        (|x| x.ceil(), f64::ceil),
        (|x| x.trunc(), f64::trunc),
        (|x| x.powi(5), |x| x.powi(5)),
        (|x| (x + 0.25).powi(-2), |x| (x + 0.25).powi(-2)),
        (|x| x.powf(3.0) + x.powf(0.0), |x| x.powi(3) + 1.0),
        (|x| x.abs().powf(0.3), |x| x.abs().powf(0.3)),
        (|x| x.erf() + 2.0, |x| ERF[POINTS.iter().position(|&point| f64::from(point) == x).unwrap()] + 2.0),
    ];
    for (written, exact) in cases {
        let score_mod = ScoreMod::new(|f, _, at| written(f.load(0, &[at.query]))).unwrap();
        assert_close(&scores_of(score_mod, 7, Some(Array::vector(&POINTS))), &POINTS.map(|x| exact(x.into())));
    }
}

#[test]
fn a_new_argument_makes_no_new_function() {
    let scores = |options: Options| dense().options(options).attention().unwrap().problem().scores().unwrap();
    let scaled =
        |factor: f32| Options::new().score_mod(ScoreMod::new(|f, score, _| score * f.argument(factor)).unwrap());
    assert_ne!(scaled(2.0), scaled(3.0));
    assert_eq!(scores(scaled(2.0)), scores(scaled(3.0)));
    assert_ne!(scores(scaled(2.0)), scores(scaled(2.0).softcap(5.0)));
}

#[test]
fn only_a_partial_block_asks_the_function() {
    let values: Vec<_> = (0..192).map(|key| key as f32).collect();
    let odd = MaskMod::new(|_, at| (at.key & 1).eq(1)).unwrap();
    let options = Options::new().mask_mod(odd).block_size(BlockSize::new(64, 64).unwrap());
    let mean = |blocks: [Block; 3]| {
        let scene = Scene::averaging([1, 1, 1, 1], Array::column(&values)).options(options);
        scene.table(BlockMask, &[Block::word(blocks)]).forward().out.data[0]
    };
    assert_eq!(mean([Block::Empty, Block::Full, Block::Empty]), 95.5);
    assert_eq!(mean([Block::Empty, Block::Empty, Block::Partial]), 160.0);
    assert_eq!(mean([Block::Empty; 3]), 0.0);
}

#[test]
fn a_block_mask_looks_only_as_far_as_the_lengths() {
    use Block::{Empty, Full, Partial};
    let mask_mod = MaskMod::new(|_, at| at.key.le(at.query) | at.key.ge(128) & at.key.lt(130)).unwrap();
    let masking =
        BlockMasking::new(mask_mod, Extras::new(), [1, 1, 100, 130], BlockSize::new(64, 64).unwrap()).unwrap();
    let mut table = Array::filled(masking.shape(), 0);
    reference::block_mask(&masking, table.view_mut(), Progress::NONE).unwrap();
    let blocks: Vec<_> = table.data.iter().map(|&word| [0, 1, 2, 3].map(|nth| Block::in_word(word, nth))).collect();
    assert_eq!(blocks, [[Partial, Empty, Full, Empty], [Full, Partial, Full, Empty]]);
}

#[test]
fn what_does_not_fit_is_named() {
    let loading = Options::new().mask_mod(MaskMod::new(|f, at| f.load::<i32>(1, &[at.key]).gt(0)).unwrap());
    let error = |scene: Scene| scene.attention().unwrap_err().to_string();
    let with_table = |shape| {
        let mut scene = dense().options(loading);
        scene.tables.push((MaskTensor(1), Array::filled(shape, 1)));
        scene
    };
    let long = Scene::averaging([1, 129, 1, 1], Array::column(&[0.0]));
    let many = ScoreMod::new(|f, score, _| (0..=MAX_ARGUMENTS).fold(score, |sum, _| sum + f.argument(1.0)));
    let both = MaskMod::new(|f, at| f.load::<bool>(0, &[at.key]) & f.load::<i32>(0, &[at.key]).gt(0));
    for (message, part) in [
        (error(dense().options(loading)), "needs mask_tensor_1"),
        (error(dense().table(ScoreTensor(0), &[1])), "score_tensor_0 needs a function that loads from it"),
        (
            error(dense().options(loading).with(MaskTensor(1), Array::vector(&[1.0]))),
            "mask_tensor_1 is f32 but must be i32",
        ),
        (error(with_table([1, 1, 2, 5])), "an axis for each of the function's indices"),
        (error(with_table([1, 1, 1, 0])), "mask_tensor_1 has an axis of 0"),
        (error(long.table(BlockMask, &[0])), "a block for each query and key"),
        (BlockSize::new(128, 96).unwrap_err().to_string(), "the block size is 96"),
        (many.unwrap_err().to_string(), "the score_mod cannot be used: it has over 16 arguments"),
        (both.unwrap_err().to_string(), "the mask_mod cannot be used: it reads tensor 0 as two types"),
    ] {
        assert!(message.contains(part), "{message}");
    }
}
