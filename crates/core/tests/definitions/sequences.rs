//! Which keys belong to which queries.

use heedful_core::Extra::{CuSeqlensK, CuSeqlensQ, KvLengths, LeftPadding};
use heedful_core::Options;

use crate::scene::{Array, Scene};

const NAN: f32 = f32::NAN;

fn causal() -> Options {
    Options::new().causal(true)
}

#[test]
fn packed_sequences_see_their_own_keys_from_their_own_diagonal() {
    let scene = Scene::averaging([1, 6, 1, 1], Array::column(&[1.0, 3.0, 8.0, NAN, 20.0, NAN]));
    let scene = scene.table(CuSeqlensQ, &[0, 2, 2, 3, 5]).table(CuSeqlensK, &[0, 3, 4, 4, 5]);
    let output = scene.options(causal()).forward();
    assert_eq!(output.out.data, [2.0, 4.0, 0.0, 0.0, 20.0, 0.0]);
    assert_eq!(output.lse.data, [2f64, 3.0, 0.0, 0.0, 1.0, 0.0].map(|keys| keys.ln() as f32));
}

#[test]
fn either_side_may_be_packed_alone() {
    let keys = Scene::averaging([2, 1, 1, 1], Array::column(&[1.0, 2.0, 4.0])).table(CuSeqlensK, &[0, 1, 3]);
    assert_eq!(keys.forward().out.data, [1.0, 3.0]);
    let queries = Scene::averaging([1, 3, 1, 1], Array::new([2, 1, 1, 1], &[1.0, 2.0])).table(CuSeqlensQ, &[0, 1, 3]);
    assert_eq!(queries.forward().out.data, [1.0, 2.0, 2.0]);
}

#[test]
fn lengths_include_the_padding_and_count_from_the_sequence() {
    let values = [NAN, 1.0, 3.0, NAN, NAN, NAN, 5.0, NAN];
    let cached = Scene::averaging([2, 2, 1, 1], Array::new([2, 4, 1, 1], &values));
    let packed = Scene::averaging([2, 2, 1, 1], Array::column(&values)).table(CuSeqlensK, &[0, 4, 8]);
    for scene in [cached, packed] {
        let scene = scene.table(KvLengths, &[3, 3]).table(LeftPadding, &[1, 2]).options(causal());
        assert_eq!(scene.forward().out.data, [1.0, 2.0, 0.0, 5.0]);
    }
}

fn pool() -> Array {
    Array::new([4, 2, 1, 1], &[NAN, NAN, 8.0, NAN, 1.0, 3.0, 5.0, 7.0])
}

#[test]
fn pages_are_read_in_the_order_of_the_table_and_may_be_shared() {
    let scene = Scene::averaging([2, 3, 1, 1], pool()).pages(&[[2, 1, -1], [2, 3, 99]]).table(KvLengths, &[3, 4]);
    assert_eq!(scene.options(causal()).forward().out.data, [1.0, 2.0, 4.0, 2.0, 3.0, 4.0]);
}

#[test]
fn pages_that_no_query_sees_need_not_exist() {
    let scene = || Scene::averaging([1; 4], pool()).pages(&[[-1, 3]]);
    assert_eq!(scene().options(causal().window(1, None)).forward().out.data, [6.0]);
    assert_eq!(scene().table(LeftPadding, &[2]).forward().out.data, [6.0]);
    assert!(scene().options(causal().window(2, None)).attention().is_err());
    assert!(Scene::averaging([1, 0, 1, 1], pool()).pages(&[[-1, -1]]).attention().is_ok());
}

#[test]
fn pages_and_tables_may_be_empty() {
    let no_slots = Scene::averaging([1; 4], Array::new([3, 0, 1, 1], &[])).pages(&[[7, 7]]);
    let no_columns = Scene::averaging([1; 4], pool()).pages(&[[]]);
    let no_sequences = Scene::averaging([1; 4], Array::column(&[NAN])).table(CuSeqlensQ, &[0]).table(CuSeqlensK, &[0]);
    for scene in [no_slots, no_columns, no_sequences] {
        assert_eq!((scene.forward().out.data, scene.forward().lse.data), (vec![0.0], vec![f32::NEG_INFINITY]));
    }
}
