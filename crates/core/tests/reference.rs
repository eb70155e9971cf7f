//! The reference, on inputs whose result is known in closed form.

use std::ops::ControlFlow;
use std::sync::Mutex;

use heedful_core::{Anchor, Attention, Error, Options, Progress, View, ViewMut, bf16, reference};

type Input<'a> = (&'a [f32], [usize; 4]);

fn forward(inputs: [Input<'_>; 3], options: Options) -> (Vec<f32>, Vec<f32>) {
    let [q, k, v] = inputs.map(|(data, shape)| View::new(data, shape).unwrap());
    run(&Attention::new(q, k, v, options).unwrap())
}

fn run(attention: &Attention<View<'_>>) -> (Vec<f32>, Vec<f32>) {
    let shape = attention.problem().out_shape();
    let (mut out, mut lse) = (vec![7.0; shape.iter().product()], vec![7.0; attention.problem().rows()]);
    reference::forward(attention, ViewMut::new(&mut out, shape).unwrap(), Some(&mut lse), Progress::NONE).unwrap();
    (out, lse)
}

/// One head with one channel.
fn column(data: &[f32]) -> Input<'_> {
    (data, [1, data.len(), 1, 1])
}

/// Each query's weights as text, with `x` for a key that it sees.
fn mask(q_len: usize, kv_len: usize, options: Options) -> Vec<String> {
    let identity: Vec<f32> = (0..kv_len * kv_len).map(|n| f32::from(n / kv_len == n % kv_len)).collect();
    let (q, k) = (vec![0.0; q_len], vec![1.0; kv_len]);
    let (out, _) = forward([column(&q), column(&k), (&identity, [1, kv_len, 1, kv_len])], options);
    out.chunks(kv_len).map(|row| row.iter().map(|&weight| if weight > 0.0 { 'x' } else { '.' }).collect()).collect()
}

#[test]
fn equal_scores_give_the_mean_and_the_natural_log_of_the_count() {
    let (out, lse) = forward([column(&[0.0]), column(&[5.0, -1.0, 3.0]), column(&[1.0, 2.0, 9.0])], Options::new());
    assert_eq!((out, lse), (vec![4.0], vec![3f64.ln() as f32]));
}

#[test]
fn two_keys_give_the_logistic_function_of_the_scaled_gap() {
    let (q, k) = ([1.0, 1.0, 0.0, 0.0], [0.0, 0.0, 9.0, 9.0, 3.0, -1.0, 9.0, 9.0]);
    for (scale, gap) in [(None, 1.0f64), (Some(1.5), 3.0), (Some(0.0), 0.0), (Some(-1.0), -2.0)] {
        let inputs = [(&q[..], [1, 1, 1, 4]), (&k[..], [1, 2, 1, 4]), column(&[0.0, 1.0])];
        let (out, lse) = forward(inputs, Options::new().scale(scale));
        assert_eq!((out[0], lse[0]), ((1.0 / (1.0 + (-gap).exp())) as f32, gap.exp().ln_1p() as f32), "{scale:?}");
    }
}

#[test]
fn scores_beyond_the_range_of_exp_are_no_trouble() {
    for score in [1e4, -1e4] {
        let (out, lse) = forward([column(&[1.0]), column(&[score, score]), column(&[1.0, 3.0])], Options::new());
        assert_eq!((out[0], lse[0]), (2.0, (f64::from(score) + 2f64.ln()) as f32));
    }
}

#[test]
fn causal_masks_hang_from_their_anchor() {
    let causal = Options::new().causal(true);
    assert_eq!(mask(2, 4, causal), ["xxx.", "xxxx"]);
    assert_eq!(mask(4, 2, causal), ["..", "..", "x.", "xx"]);
    assert_eq!(mask(2, 4, causal.anchor(Anchor::TopLeft)), ["x...", "xx.."]);
    assert_eq!(mask(4, 2, causal.anchor(Anchor::TopLeft)), ["x.", "xx", "xx", "xx"]);
}

#[test]
fn windows_include_both_ends() {
    let window = |left: Option<usize>, right: Option<usize>| Options::new().window(left, right);
    assert_eq!(mask(1, 8, window(Some(3), None)), ["....xxxx"]);
    assert_eq!(mask(3, 5, window(Some(2), Some(1))), ["xxxx.", ".xxxx", "..xxx"]);
    assert_eq!(mask(3, 5, window(Some(1), Some(1)).causal(true)), [".xx..", "..xx.", "...xx"]);
    assert_eq!(mask(3, 2, window(Some(0), Some(0)).anchor(Anchor::TopLeft)), ["x.", ".x", ".."]);
    assert_eq!(mask(2, 2, window(Some(usize::MAX), Some(usize::MAX))), ["xx", "xx"]);
}

#[test]
fn a_row_that_sees_no_key_is_zero_with_an_lse_of_minus_infinity() {
    let blind = forward([column(&[1.0, 0.0]), column(&[1.0]), column(&[5.0])], Options::new().causal(true));
    assert_eq!(blind, (vec![0.0, 5.0], vec![f32::NEG_INFINITY, 0.0]));
    let no_keys = forward([column(&[1.0]), column(&[]), column(&[])], Options::new());
    assert_eq!(no_keys, (vec![0.0], vec![f32::NEG_INFINITY]));
}

#[test]
fn neighbouring_heads_share_a_kv_head() {
    let kv = [2, 1, 2, 1];
    let inputs = [(&[0.0; 12][..], [2, 1, 6, 1]), (&[0.0; 4][..], kv), (&[1.0, 2.0, 3.0, 4.0][..], kv)];
    assert_eq!(forward(inputs, Options::new()).0, [1.0, 1.0, 1.0, 2.0, 2.0, 2.0, 3.0, 3.0, 3.0, 4.0, 4.0, 4.0]);
}

#[test]
fn the_lse_has_heads_before_queries() {
    let (q, ones) = ([0.0, 1.0, 2.0, 3.0, 4.0, 5.0], column(&[1.0]));
    assert_eq!(forward([(&q, [1, 3, 2, 1]), ones, ones], Options::new()).1, [0.0, 2.0, 4.0, 1.0, 3.0, 5.0]);
}

#[test]
fn a_nan_reaches_only_the_rows_that_see_it() {
    let (out, lse) =
        forward([column(&[0.0; 2]), column(&[0.0, f32::NAN]), column(&[1.0; 2])], Options::new().causal(true));
    assert_eq!((out[0], lse[0]), (1.0, 0.0));
    assert!(out[1].is_nan() && lse[1].is_nan());
}

#[test]
fn strides_are_followed() {
    let zeros = View::strided(&[0.0f32], [1, 3, 1, 1], [0; 4], 0).unwrap();
    let backwards = View::strided(&[6.0, f32::NAN, 4.0, f32::NAN, 2.0], [1, 3, 1, 1], [0, -2, 0, 0], 4).unwrap();
    assert_eq!(run(&Attention::new(zeros, zeros, backwards, Options::new().causal(true)).unwrap()).0, [2.0, 3.0, 4.0]);
}

#[test]
fn the_result_is_rounded_once() {
    // The mean is just above a tie of bf16, by less than an f32 can hold.
    let v = [4.0, 2f32.powi(-6), 2f32.powi(-40), 0.0].map(bf16::from_f32);
    let view = |data| View::new(data, [1, 4, 1, 1]).unwrap();
    let attention = Attention::new(view(&[bf16::ZERO; 4]), view(&v), view(&v), Options::new()).unwrap();
    let mut out = [bf16::ZERO; 4];
    reference::forward(&attention, ViewMut::new(&mut out, [1, 4, 1, 1]).unwrap(), None, Progress::NONE).unwrap();
    assert_eq!(out[0].to_f32(), 1.0 + 2f32.powi(-7));
}

#[test]
fn progress_rises_to_one_and_can_cancel() {
    let zeros = View::strided(&[0.0f32], [2, 300, 1, 1], [0; 4], 0).unwrap();
    let attention = Attention::new(zeros, zeros, zeros, Options::new()).unwrap();
    let watch = |answer: ControlFlow<()>| {
        let (seen, mut out) = (Mutex::new(Vec::new()), [0.0f32; 600]);
        let watcher = |share| {
            seen.lock().unwrap().push(share);
            answer
        };
        let out = ViewMut::new(&mut out, [2, 300, 1, 1]).unwrap();
        (reference::forward(&attention, out, None, Progress::new(&watcher)), seen.into_inner().unwrap())
    };
    let (result, seen) = watch(ControlFlow::Continue(()));
    assert!(result.is_ok() && seen.len() > 1 && seen.is_sorted() && seen.last() == Some(&1.0), "{seen:?}");
    let (result, seen) = watch(ControlFlow::Break(()));
    assert_eq!((result, seen.len()), (Err(Error::Cancelled), 1));
}
