//! Appending to a cache, and the rotary embedding.

use heedful_core::{Append, Appended, Rotary, View, reference};

use crate::scene::{Array, UNWRITTEN as U, assert_close};

/// Returns the cache and the new lengths, with the keys for values too.
fn stored(append: Append<View<'_>>, cache: [usize; 4]) -> (Vec<f32>, Vec<i32>) {
    let [mut k_cache, mut v_cache] = [(); 2].map(|()| Array::filled(cache, U));
    let mut lengths = Array::filled([1, 1, 1, append.sequences()], -1);
    let outputs = Appended::new(k_cache.view_mut(), v_cache.view_mut()).kv_lengths(lengths.view_mut());
    reference::append(&append, outputs).unwrap();
    assert_eq!(k_cache, v_cache);
    (k_cache.data, lengths.data)
}

#[test]
fn tokens_go_after_those_of_their_sequence() {
    let new = Array::new([2, 2, 1, 1], &[1.0, 2.0, 3.0, 4.0]);
    let append = Append::new(new.view(), new.view(), View::vector(&[1, 2]));
    assert_eq!(stored(append, [2, 4, 1, 1]), (vec![U, 1.0, 2.0, U, U, U, 3.0, 4.0], vec![3, 4]));
}

#[test]
fn packed_tokens_cross_pages() {
    let new = Array::column(&[1.0, 2.0, 3.0, 4.0, 5.0]);
    let table = View::matrix(&[3, 0, -1, -1, -1, -1, -1, -1, 1], [3, 3]).unwrap();
    let append = Append::new(new.view(), new.view(), View::vector(&[1, 6, 4]));
    let append = append.cu_seqlens(View::vector(&[0, 3, 3, 4])).page_table(table);
    assert_eq!(stored(append, [4, 2, 1, 1]), (vec![2.0, 3.0, 4.0, U, U, U, U, 1.0], vec![4, 6, 5]));
}

#[test]
fn no_token_changes_nothing() {
    let new = Array::<f32>::new([2, 0, 1, 1], &[]);
    assert_eq!(
        stored(Append::new(new.view(), new.view(), View::vector(&[1, 0])), [2, 1, 1, 1]),
        (vec![U; 2], vec![1, 0])
    );
}

/// Position 1 turns the first pair by a quarter and the second by a half.
#[test]
fn a_pair_is_neighbours_or_halves_and_the_rest_is_left_alone() {
    let (cos, sin) = ([1.0f32, 1.0, 0.0, -1.0], [0.0f32, 0.0, 1.0, 0.0]);
    let new = Array::vector(&[1.0, 2.0, 3.0, 4.0, 5.0]);
    for (interleaved, turned) in [(true, [-2.0, 1.0, -3.0, -4.0, 5.0]), (false, [-3.0, -2.0, 1.0, -4.0, 5.0])] {
        let [cos, sin] = [&cos, &sin].map(|table| View::matrix(table, [2, 2]).unwrap());
        let append = Append::new(new.view(), new.view(), View::vector(&[1])).rotary(Rotary { cos, sin, interleaved });
        let [mut k, mut v, mut q] = [2, 2, 1].map(|length| Array::filled([1, length, 1, 5], U));
        reference::append(&append.q(new.view()), Appended::new(k.view_mut(), v.view_mut()).q(q.view_mut())).unwrap();
        assert_eq!([&k.data[5..], &v.data[5..], &q.data], [&turned[..], &new.data, &turned]);
    }
}

#[test]
fn the_position_is_the_slot_and_unclaimed_queries_are_zero() {
    let angle = |position: usize| 0.3 * position as f64;
    let [cos, sin] = [f64::cos, f64::sin].map(|wave| (0..6).map(|at| wave(angle(at)) as f32).collect::<Vec<_>>());
    let [cos, sin] = [&cos, &sin].map(|table| View::matrix(table, [6, 1]).unwrap());
    let new = Array::new([1, 4, 1, 2], &[1.0, 0.0, 1.0, 0.0, 1.0, 0.0, f32::NAN, f32::NAN]);
    let append = Append::new(new.view(), None, View::vector(&[4, 1])).cu_seqlens(View::vector(&[0, 2, 3]));
    let append = append.rotary(Rotary { cos, sin, interleaved: false }).q(new.view());

    let (mut k, mut q) = (Array::filled([2, 6, 1, 2], U), Array::filled(new.shape, U));
    reference::append(&append, Appended::new(k.view_mut(), None).q(q.view_mut())).unwrap();
    let turned = [4, 5, 1].map(|position| [angle(position).cos(), angle(position).sin()]);
    assert_close(&q.data, &[turned.as_flattened(), &[0.0; 2]].concat());
    assert_close(&[&k.data[8..12], &k.data[14..16]].concat(), turned.as_flattened());
}
