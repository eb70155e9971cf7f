//! The backward pass against finite differences of the forward pass.

use heedful_core::Extra::{self, AlibiSlopes, Bias, CuSeqlensK, CuSeqlensQ, KvLengths, LeftPadding, Seed, Sinks};
use heedful_core::expr::Expr;
use heedful_core::{Anchor, Options, Output, ScoreMod};

use crate::scene::{Array, Scene, assert_close};

/// Two KV heads for four query heads, and values that are narrower than keys.
fn scene([batch, q_len]: [usize; 2], [pool, slots]: [usize; 2]) -> Scene {
    let tensor = Array::wavy;
    Scene::new(tensor([batch, q_len, 4, 3], 0.0), tensor([pool, slots, 2, 3], 1.0), tensor([pool, slots, 2, 2], 2.0))
}

fn dense() -> Scene {
    scene([2, 3], [2, 4])
}

fn with_every_option(scene: Scene, scores: [usize; 4]) -> Scene {
    let mask = Array { shape: scores, data: Array::wavy(scores, 7.0).data.iter().map(|&x| x > -0.7).collect() };
    let scene = scene.options(Options::new().causal(true).scale(1.5).softcap(1.2).dropout(0.3, 5)).mask(mask);
    let scene = scene.with(Bias, Array::wavy(scores, 3.0)).with(Sinks, Array::wavy([1, 1, 1, 4], 4.0));
    scene.with(AlibiSlopes, Array::wavy([1, 1, 1, 4], 5.0)).table(Seed, &[1, 2])
}

/// Adds each sequence's slots to their pages, as a caller would.
fn in_pages(scene: &Scene, gradient: Array, pool: [usize; 4]) -> Array {
    let Some((_, table)) = scene.tables.iter().find(|table| table.0 == Extra::PageTable) else { return gradient };
    let (mut sums, page_len) = (Array::filled(pool, 0.0), pool[1..].iter().product());
    for (&page, part) in table.data.iter().zip(gradient.data.chunks(page_len)) {
        match usize::try_from(page) {
            Ok(page) => sums.data[page * page_len..].iter_mut().zip(part).for_each(|(sum, term)| *sum += term),
            Err(_) => assert!(part.iter().all(|&element| element == 0.0)),
        }
    }
    sums
}

fn extra(scene: &mut Scene, wanted: Extra) -> &mut Array {
    &mut scene.floats.iter_mut().find(|tensor| tensor.0 == wanted).unwrap().1
}

/// The loss is linear in the output, and in the log-sum-exp of the first `counted` rows of each head.
#[track_caller]
fn matches_differences_of(scene: Scene, counted: usize) {
    const STEP: f32 = 1.0 / 256.0;
    let output = scene.forward();
    let (dout, dlse) = (Array::wavy(output.out.shape, 8.0), Array::wavy(output.lse.shape, 9.0));
    let loss = |Output { out, lse }: Output<Array>| {
        let rows = lse.data.iter().zip(&dlse.data).enumerate();
        let rows = rows.filter(|(row, (lse, _))| lse.is_finite() && row % out.shape[1] < counted).map(|(_, pair)| pair);
        out.data.iter().zip(&dout.data).chain(rows).map(|(&x, &weight)| f64::from(x) * f64::from(weight)).sum::<f64>()
    };

    let gradients = scene.backward(&output, &dout, Some(&dlse));
    type Input = fn(&mut Scene) -> &mut Array;
    let inputs: [(_, Input, _); 6] = [
        ("q", |scene| &mut scene.q, Some(gradients.q)),
        ("k", |scene| &mut scene.k, Some(in_pages(&scene, gradients.k, scene.k.shape))),
        ("v", |scene| &mut scene.v, Some(in_pages(&scene, gradients.v, scene.v.shape))),
        ("bias", |scene| extra(scene, Bias), gradients.bias),
        ("sinks", |scene| extra(scene, Sinks), gradients.sinks),
        ("table", |scene| extra(scene, Extra::ScoreTensor(0)), gradients.score_tensors[0].clone()),
    ];
    for (name, input, gradient) in inputs {
        let Some(gradient) = gradient else { continue };
        assert!(gradient.data.iter().any(|element| element.abs() > 0.05), "d{name} is too small to test");
        for (element, &derived) in gradient.data.iter().enumerate() {
            let moved = |step: f32| {
                let mut scene = scene.clone();
                input(&mut scene).data[element] += step;
                loss(scene.forward())
            };
            let measured = (moved(STEP) - moved(-STEP)) / f64::from(2.0 * STEP);
            assert!((measured - f64::from(derived)).abs() < 2e-4, "d{name}[{element}] is {derived}, not {measured}");
        }
    }
}

#[track_caller]
fn matches_differences(scene: Scene) {
    matches_differences_of(scene, usize::MAX);
}

#[test]
fn of_scales_and_masks() {
    let options = Options::new();
    for options in [options, options.scale(-1.5), options.causal(true), options.window(1, 0).anchor(Anchor::TopLeft)] {
        matches_differences(dense().options(options));
    }
    matches_differences(scene([1, 5], [1, 2]).options(options.causal(true)));
}

#[test]
fn of_each_operation_of_a_function() {
    // Of the score and an entry of a table. No kink lies within a step of these inputs.
    type Function = for<'f> fn(Expr<'f, f32>, Expr<'f, f32>) -> Expr<'f, f32>;
    let functions: [Function; 7] = [
        |s, t| s * t - (s - t).tanh() + -s,
        |s, t| (s + t) / (s * s + 2.0),
        |s, t| (s * t).exp() + (s * s + t * t + 1.0).ln() + (s + t + 5.0).sqrt(),
        |s, t| (s + t).sin() * (s - t).cos(),
        |s, t| (s + t).sigmoid() + (s * t).erf() + (s + 4.0).powf(t * 0.5),
        |s, t| (s - 9.0).abs().max(t) + t.min(s + 9.0) + (t * 0.25 + 0.5).floor(),
        // The branch that is not taken is NaN, and so is its derivative.
        |s, t| s.lt(9.0).select(s * t, (s - 9.0).sqrt()),
    ];
    for function in functions {
        let score_mod =
            ScoreMod::new(|f, score, at| function(score, f.load(0, &[at.head, at.query - at.key]))).unwrap();
        let scene =
            with_every_option(dense(), [1, 4, 3, 4]).with(Extra::ScoreTensor(0), Array::wavy([1, 1, 4, 3], 6.0));
        let options = scene.options.score_mod(score_mod);
        matches_differences(scene.options(options));
    }
}

#[test]
fn of_each_option() {
    matches_differences(dense().options(Options::new().scale(2.0).softcap(0.8)));
    matches_differences(dense().options(Options::new().dropout(0.4, 3)));
    matches_differences(dense().with(AlibiSlopes, Array::wavy([1, 1, 2, 4], 3.0)));
    matches_differences(dense().with(Sinks, Array::vector(&[0.5, -1.0, 2.0, f32::NEG_INFINITY])));
    let rows = [[true, false, true, true], [false; 4], [false, true, true, false]];
    matches_differences(dense().mask(Array::new([1, 1, 3, 4], rows.as_flattened())));
    matches_differences(dense().with(Bias, Array::vector(&[0.0, f32::NEG_INFINITY, 1.0, f32::MIN])));
}

#[test]
fn of_a_bias_with_each_broadcast() {
    for axes in 0..16 {
        let shape = std::array::from_fn(|axis| if axes >> axis & 1 == 1 { 1 } else { [2, 4, 3, 4][axis] });
        matches_differences(dense().options(Options::new().softcap(1.0)).with(Bias, Array::wavy(shape, 3.0)));
    }
}

#[test]
fn of_a_cache_with_every_option() {
    let scene = scene([2, 2], [2, 6]).table(KvLengths, &[5, 6]).table(LeftPadding, &[0, 2]);
    matches_differences(with_every_option(scene, [2, 4, 2, 6]));
}

/// The last row belongs to no sequence, and gives the sinks no gradient.
#[test]
fn of_packed_sequences_with_every_option() {
    let scene = scene([1, 6], [1, 9]).table(CuSeqlensQ, &[0, 2, 2, 3, 5]).table(CuSeqlensK, &[0, 3, 4, 4, 8]);
    matches_differences_of(with_every_option(scene, [1, 4, 6, 9]), 5);
}

#[test]
fn of_shared_pages_with_every_option() {
    let scene = scene([2, 2], [5, 2]).pages(&[[3, 0, -1], [3, 4, 1]]).table(KvLengths, &[3, 6]);
    matches_differences(with_every_option(scene, [2, 1, 2, 6]));
}

#[test]
fn the_shares_of_some_keys_add_up_to_the_whole() {
    let whole = scene([1, 3], [1, 4]);
    let (output, dout) = (whole.forward(), Array::wavy([1, 3, 4, 2], 8.0));
    let halves = [whole.clone().table(KvLengths, &[2]), whole.clone().table(LeftPadding, &[2])];
    let [first, second] = halves.map(|half| half.backward(&output, &dout, None));
    let expected = whole.backward(&output, &dout, None);
    for (first, second, whole) in [(first.q, second.q, expected.q), (first.k, second.k, expected.k)] {
        let sums: Vec<_> = first.data.iter().zip(&second.data).map(|(&a, &b)| f64::from(a) + f64::from(b)).collect();
        assert_close(&whole.data, &sums);
    }
}

#[test]
fn with_no_query_or_no_key_all_is_zero() {
    for (rows, slots) in [([2, 0], [2, 3]), ([2, 3], [2, 0]), ([0, 3], [0, 3])] {
        let scene = scene(rows, slots).with(Bias, Array::vector(&[1.0])).with(Sinks, Array::vector(&[0.0; 4]));
        let output = scene.forward();
        let gradients = scene.backward(&output, &Array::wavy(output.out.shape, 8.0), None);
        assert!(gradients.iter().all(|(_, gradient)| gradient.data.iter().all(|&x| x == 0.0)), "{gradients:?}");
    }
}
