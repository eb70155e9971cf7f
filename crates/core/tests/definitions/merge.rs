//! Merging results by their log-sum-exp.

use heedful_core::Extra::{KvLengths, LeftPadding};
use heedful_core::{Merge, Output, bf16, reference};

use crate::scene::{Array, Scene, UNWRITTEN, assert_close};

fn merged(parts: &[Output<Array>]) -> Output<Array> {
    let views: Vec<_> = parts.iter().map(|part| Output { out: part.out.view(), lse: part.lse.view() }).collect();
    let [mut out, mut lse] = [&parts[0].out, &parts[0].lse].map(|like| Array::filled(like.shape, UNWRITTEN));
    reference::merge(&Merge::new(&views).unwrap(), out.view_mut(), Some(&mut lse.data)).unwrap();
    Output { out, lse }
}

fn of_one_row(parts: &[(f32, f32)]) -> (f32, f32) {
    let part = |&(out, lse): &(f32, f32)| Output { out: Array::vector(&[out]), lse: Array::vector(&[lse]) };
    let Output { out, lse } = merged(&parts.iter().map(part).collect::<Vec<_>>());
    (out.data[0], lse.data[0])
}

#[test]
fn parts_of_the_keys_merge_into_the_whole() {
    let tensor = Array::wavy;
    let whole = Scene::new(tensor([2, 3, 4, 5], 0.0), tensor([2, 7, 2, 5], 1.0), tensor([2, 7, 2, 6], 2.0));
    let part = |[start, end]: [i32; 2]| whole.clone().table(LeftPadding, &[start; 2]).table(KvLengths, &[end; 2]);
    let (given, expected) = (merged(&[[0, 2], [2, 2], [2, 7]].map(|keys| part(keys).forward())), whole.forward());
    for (given, expected) in [(given.out, expected.out), (given.lse, expected.lse)] {
        assert_close(&given.data, &expected.data.into_iter().map(f64::from).collect::<Vec<_>>());
    }
}

#[test]
fn each_part_weighs_its_share_however_large() {
    let (out, lse) = of_one_row(&[(1.0, 96f32.ln()), (0.0, 32f32.ln())]);
    assert_close(&[out, lse], &[0.75, 128f64.ln()]);
    assert_eq!(of_one_row(&[(1.0, 3e38), (3.0, 3e38), (9.0, -3e38)]), (2.0, 3e38));
    assert_eq!(of_one_row(&[(5.0, f32::MIN)]), (5.0, f32::MIN));
}

#[test]
fn an_empty_part_adds_nothing_and_a_nan_is_kept() {
    let empty = (f32::NAN, f32::NEG_INFINITY);
    assert_eq!(of_one_row(&[empty, (2.0, -500.0), empty]), (2.0, -500.0));
    assert_eq!(of_one_row(&[empty, empty]), (0.0, f32::NEG_INFINITY));
    let (out, lse) = of_one_row(&[(1.0, f32::NAN), (1.0, 0.0)]);
    assert!(out.is_nan() && lse.is_nan());
}

#[test]
fn the_output_may_have_another_dtype_or_be_empty() {
    let (part, mut out) = (Array::vector(&[1.5f32]), Array::vector(&[bf16::ZERO]));
    let parts = [Output { out: part.view(), lse: part.view() }];
    reference::merge(&Merge::new(&parts).unwrap(), out.view_mut(), None).unwrap();
    assert_eq!(out.data, [bf16::from_f32(1.5)]);
    assert!(merged(&[Output { out: Array::new([2, 0, 3, 4], &[]), lse: Array::vector(&[]) }]).out.data.is_empty());
}
