//! The accuracy of single steps, over more operands than whole calls could try.

use heedful_core::expr::{Binary, Expr, ScoresKey};
use heedful_core::{Extras, Options, ScoreMod};

use super::{Bindings, Interpreter, Programs, Site, math};
use crate::simd::{Simd, lanes, lanes_mut, test_each_isa};

const ROUNDOFF: f64 = f32::EPSILON as f64 / 2.0;

/// Each score with its transform and its slope. Both passes must find the same transform.
fn transformed<S: Simd>(simd: S, options: Options, scores: &[f32]) -> Vec<(f32, [f64; 2])> {
    let key = ScoresKey { softcap: options.softcap.is_some(), ..ScoresKey::of_mods(options.score_mod, None) };
    let programs = Programs::of(key.scores());
    let (transform, [registers, _]) = (programs.transform.as_ref().unwrap(), Interpreter::<S>::room(Some(programs)));
    let bindings = Bindings { options, extras: &Extras::new(), table: None, product_factor: 1.0 };
    let mut registers = vec![simd.zero(); registers / size_of::<S::Vector>()];
    let mut interpreter = Interpreter::new(simd, &bindings, &mut registers, &mut []);

    let mut tile = vec![simd.zero(); scores.len().div_ceil(S::LANES)];
    lanes_mut(&mut tile)[..scores.len()].copy_from_slice(scores);
    let site = Site { rows: 0..tile.len(), keys: 0..S::LANES, ..Site::default() };
    let (mut again, mut slopes) = (tile.clone(), tile.clone());
    interpreter.run(&transform.alone, &site, &mut [&mut tile], 1, None);
    interpreter.run(transform.with_slope.as_ref().unwrap(), &site, &mut [&mut again, &mut slopes], 1, None);
    assert!(lanes(&tile).iter().zip(lanes(&again)).all(|(a, b)| a == b || a.is_nan() && b.is_nan()));
    let results = lanes(&tile).iter().zip(lanes(&slopes)).map(|(&value, &slope)| [value.into(), slope.into()]);
    scores.iter().copied().zip(results).collect()
}

/// Of both signs, from the smallest that is normal to the largest.
fn normal_numbers() -> Vec<f32> {
    let magnitudes = (f32::MIN_POSITIVE.to_bits()..f32::MAX.to_bits()).step_by(30_011).map(f32::from_bits);
    magnitudes.flat_map(|magnitude| [magnitude, -magnitude]).collect()
}

/// `allowed` is the error in roundoffs, for an operand and its exact result.
fn assert_accurate<S: Simd>(
    simd: S,
    function: fn(Expr<'_, f32>) -> Expr<'_, f32>,
    exact: fn(f64) -> f64,
    allowed: fn(f64, f64) -> f64,
) {
    let mut scores = normal_numbers();
    scores.extend([0.0, -0.0, 1e-42, 1.0, -126.0, 127.0, 127.999, 128.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN]);
    let options = Options::new().score_mod(ScoreMod::new(|_, score, _| function(score)).unwrap());
    for (score, [given, _]) in transformed(simd, options, &scores) {
        let exact = exact(score.into());
        let is_right = match exact as f32 {
            rounded if rounded.is_nan() => given.is_nan(),
            rounded if rounded.is_infinite() => given == f64::from(rounded),
            _ => (given - exact).abs() <= allowed(score.into(), exact) * ROUNDOFF + f64::from(f32::MIN_POSITIVE),
        };
        assert!(is_right, "{given:e} for {score:e}, in place of {exact:e}");
    }
}

test_each_isa! {
    fn any_cap_is_accurate_on_any_score<S>(simd) {
        for cap in [1e-30, 0.3, 50.0, 1e30] {
            for (score, [given, slope]) in transformed(simd, Options::new().softcap(cap), &normal_numbers()) {
                let tanh = (f64::from(score) / cap).tanh();
                assert!((given / (cap * tanh) - 1.0).abs() < 4.0 * f64::from(f32::EPSILON), "{score:e} under {cap:e}");
                assert!((slope - (1.0 - tanh * tanh)).abs() < 8.0 * f64::from(f32::EPSILON), "{score:e} under {cap:e}");
            }
        }
    }

    fn the_ends_of_a_cap_are_exact<S>(simd) {
        let ends = transformed(simd, Options::new().softcap(32.0), &[0.0, 400.0, f32::NEG_INFINITY, f32::NAN]);
        assert_eq!([ends[0].1, ends[1].1, ends[2].1], [[0.0, 1.0], [32.0, 0.0], [-32.0, 0.0]]);
        assert!(ends[3].1.iter().all(|number| number.is_nan()));
    }

    fn functions_have_the_accuracy_that_they_owe<S>(simd) {
        assert_accurate(simd, |x| x.exp2(), f64::exp2, |_, y| 32.0 * y);
        assert_accurate(simd, |x| x.log2(), f64::log2, |_, y| 32.0 * y.abs() + 8.0);
        assert_accurate(simd, |x| x.tanh(), f64::tanh, |_, y| 32.0 * y.abs());
        assert_accurate(simd, |x| x.sin(), f64::sin, |x, _| 16.0 * x.abs().max(1.0));
        assert_accurate(simd, |x| x.cos(), f64::cos, |x, _| 16.0 * x.abs().max(1.0));
    }
}

#[test]
fn integers_are_divided_and_made_as_defined() {
    let near = |middle: i32| (-3..=3).map(move |step| middle.wrapping_add(step));
    let integers = || [0, 7, -100, 46_341, 1 << 24, -(1 << 30), i32::MAX / 3, i32::MIN].into_iter().flat_map(near);
    for (a, b) in integers().flat_map(|a| integers().map(move |b| (a, b))) {
        let defined = [Binary::FloorDiv, Binary::Mod].map(|op| op.of_ints(a, b));
        assert_eq!([math::floor_div(a, b), math::modulo(a, b)], defined, "{a} by {b}");
    }
    let edges = [i32::MIN as f32, i32::MAX as f32, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    assert!(normal_numbers().into_iter().chain(edges).all(|x| math::to_int(x) == x as i32));
}
