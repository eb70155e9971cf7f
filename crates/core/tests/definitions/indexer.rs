//! The indexer's reference, and the check of its lists.

use heedful_core::check::check_indexer;
use heedful_core::{Indexer, IndexerOptions, Progress, View, ViewMut, reference};

/// Two heads, of which the first sees `k` and the second `−k`. The scores are 2, −3, 6, 2, 2 + 2⁻²² and 0.
fn with_indexer(body: impl FnOnce(&Indexer<View<'_>>)) {
    let (q, weights, k) = ([1.0f32, -1.0], [2.0f32, -1.0], [1.0f32, -3.0, 1.0, 1.0, 1.0 + f32::EPSILON, 0.0]);
    let options = IndexerOptions::top(3).k_scale(View::vector(&[1.0f32, 1.0, 3.0, 1.0, 1.0, 1.0]));
    let (q, k) = (View::new(&q, [1, 1, 2, 1]).unwrap(), View::new(&k, [1, 6, 1, 1]).unwrap());
    body(&Indexer::new(q, k, View::vector(&weights), options).unwrap());
}

#[test]
fn the_highest_scores_are_listed_by_slot_and_the_first_of_equals_wins() {
    let mut list = [0; 3];
    with_indexer(|indexer| reference::indexer(indexer, ViewMut::vector(&mut list), Progress::NONE).unwrap());
    assert_eq!(list, [0, 2, 4]);
}

#[test]
fn the_check_forgives_only_near_ties() {
    with_indexer(|indexer| {
        let passes = |list: [i32; 3]| check_indexer(indexer, View::vector(&list), Progress::NONE).unwrap().is_none();
        assert!(passes([0, 2, 4]) && passes([0, 2, 3]));
        for wrong in [[0, 3, 4], [0, 2, 5], [2, 0, 4], [2, 2, 4], [2, 4, -1], [2, 4, 6]] {
            assert!(!passes(wrong), "{wrong:?}");
        }
    });
}
