//! No input causes a panic or a hang.

use std::cell::Cell;

use heedful_core::DType::{Bool, F32, I32};
use heedful_core::Extra::{self, *};
use heedful_core::{
    Anchor, Append, Appended, Attention, Backward, DeviceView, Extras, Gradients, Layout, MAX_LENGTH, Merge, Options,
    Output, Progress, Rotary, View, ViewMut, reference,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::scene::{Array, Scene, UNWRITTEN};

/// `attempt` says whether its input was accepted. Some must be, or it tests only the first check.
fn survives<T: std::fmt::Debug>(inputs: impl Strategy<Value = T>, attempt: impl Fn(T) -> bool) {
    let config =
        ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
    let accepted = Cell::new(0);
    let count = |input| {
        accepted.set(accepted.get() + usize::from(attempt(input)));
        Ok(())
    };
    TestRunner::new(config).run(&inputs, count).unwrap();
    assert!((100..3900).contains(&accepted.get()), "{} were accepted", accepted.get());
}

fn entries() -> impl Strategy<Value = Vec<i32>> {
    vec(prop_oneof![30 => 0..3, 3 => 3..7, 1 => select(&[-1, i32::MAX, i32::MIN])], 9)
}

fn starts(entries: &[i32], sequences: usize) -> Vec<i32> {
    let mut starts = [&[0], &entries[..sequences]].concat();
    starts[1..].sort_unstable();
    starts
}

#[test]
fn any_sizes_are_accepted_or_refused() {
    let size =
        prop_oneof![20 => Just(1), 2 => Just(0), 2 => select(&[2, MAX_LENGTH, 1 << 31, 1 << 61, usize::MAX >> 3])];
    let shape = || [size.clone(), size.clone(), size.clone(), size.clone()];
    survives((vec(shape(), 4), vec((select(&Extra::NAMED), shape()), 0..3)), |(shapes, extras)| {
        let at = |nth: u64, dtype, shape| DeviceView::new(nth << 8, Layout::strided(dtype, shape, [0; 4])?);
        let attempt = || -> heedful_core::Result<()> {
            let [a, b, c, d] = [0, 1, 2, 3].map(|nth| at(1 + nth as u64, F32, shapes[nth]));
            let (a, b, c, d, table) = (a?, b?, c?, d?, at(5, I32, shapes[3])?);
            let append = Append::new(a, None, table).rotary(Rotary { cos: c, sin: c, interleaved: true });
            for append in [append, append.page_table(table), append.cu_seqlens(table)] {
                _ = append.check_layouts(&Appended::new(b, None));
            }
            _ = Merge::new(&[Output { out: a, lse: b }]).and_then(|merge| merge.check_outputs(&c, Some(64)));

            let mut all = Extras::new();
            for &(extra, shape) in &extras {
                let dtype = if let Bias | AlibiSlopes | Sinks = extra { F32 } else { I32 };
                all = all.with(extra, Some(at(6, if extra == Mask { Bool } else { dtype }, shape)?));
            }
            let attention = Attention::with_extras(a, b, b, Options::new().causal(true), all)?;
            assert!(attention.problem().flops() >= 0.0);
            Backward::new(attention, Output { out: c, lse: d }, c, None).map(drop)
        };
        attempt().is_ok()
    });
}

#[test]
fn any_tables_are_refused_or_run() {
    let window = || proptest::option::of(0..3usize);
    let sizes = [0..3usize, 0..4, 0..4, 0..4, 0..3];
    survives((sizes, any::<[bool; 7]>(), vec(entries(), 5), (window(), window())), |(sizes, has, tables, window)| {
        let [sequences, q_len, kv_len, pool, columns] = sizes;
        let [packs_q, packs_k, has_lengths, has_padding, has_pages, causal, top_left] = has;
        let kv_batch = if has_pages { pool } else { [sequences, 1][usize::from(packs_k)] };
        let q = [if packs_q { 1 } else { sequences }, q_len, 2, 1];
        let anchor = if top_left { Anchor::TopLeft } else { Anchor::BottomRight };
        let mut scene = Scene::averaging(q, Array::filled([kv_batch, kv_len, 1, 1], 1.0))
            .options(Options::new().causal(causal).window(window.0, window.1).anchor(anchor).dropout(0.5, 0))
            .with(Bias, Array::vector(&[0.0]))
            .with(Sinks, Array::vector(&[0.0; 2]))
            .with(AlibiSlopes, Array::filled([1, 1, sequences, 2], 1.0));
        let all = [
            (packs_q, CuSeqlensQ, Array::vector(&starts(&tables[0], sequences))),
            (packs_k && !has_pages, CuSeqlensK, Array::vector(&starts(&tables[1], sequences))),
            (has_lengths, KvLengths, Array::vector(&tables[2][..sequences])),
            (has_padding, LeftPadding, Array::vector(&tables[3][..sequences])),
            (has_pages, PageTable, Array::new([1, 1, sequences, columns], &tables[4][..sequences * columns])),
        ];
        scene.tables = all.into_iter().filter(|table| table.0).map(|(_, extra, table)| (extra, table)).collect();
        if scene.attention().is_err() {
            return false;
        }
        let output = scene.forward();
        let gradients = scene.backward(&output, &output.out, Some(&output.lse));
        let written = gradients.iter().map(|(_, gradient)| gradient).chain([&output.out, &output.lse]);
        assert!(written.flat_map(|tensor| &tensor.data).all(|&element| element.abs() < UNWRITTEN));
        true
    });
}

#[test]
fn any_append_is_refused_or_run() {
    survives(
        ([0..3usize, 0..3, 0..5, 0..4, 0..3, 0..5], any::<[bool; 3]>(), vec(entries(), 3)),
        |(sizes, has, tables)| {
            let ([sequences, new_len, slots, pool, columns, positions], [packs, has_pages, rotates]) = (sizes, has);
            let new = Array::filled([if packs { 1 } else { sequences }, new_len, 1, 2], 1.0f32);
            let (angles, starts) = (Array::filled([1, 1, positions, 1], 1.0f32), starts(&tables[1], sequences));
            let append = Append::new(new.view(), None, View::vector(&tables[0][..sequences]))
                .q(new.view())
                .cu_seqlens(packs.then(|| View::vector(&starts)))
                .page_table(
                    has_pages.then(|| View::matrix(&tables[2][..sequences * columns], [sequences, columns]).unwrap()),
                )
                .rotary(rotates.then(|| Rotary { cos: angles.view(), sin: angles.view(), interleaved: false }));
            let (mut cache, mut q) =
                (Array::filled([if has_pages { pool } else { sequences }, slots, 1, 2], 0.0f32), new.clone());
            reference::append(&append, Appended::new(cache.view_mut(), None).q(q.view_mut())).is_ok()
        },
    );
}

/// A tensor with no elements may be long along its other axes, and no loop may follow those.
#[test]
fn empty_tensors_take_no_time() {
    const MANY: usize = 1 << 30;
    let empty = |shape| View::new::<f32>(&[], shape).unwrap();
    let empty_mut = |shape| ViewMut::new::<f32>(&mut [], shape).unwrap();
    for shape in [[MANY, 0, MANY, 1], [MANY, MANY, 0, 1]] {
        let (tensor, lse) = (empty(shape), View::vector::<f32>(&[]));
        let attention = Attention::new(tensor, tensor, tensor, Options::new()).unwrap();
        reference::forward(&attention, empty_mut(shape), None, Progress::NONE).unwrap();
        let backward = Backward::new(attention, Output { out: tensor, lse }, tensor, None).unwrap();
        let gradients = Gradients::new(empty_mut(shape), empty_mut(shape), empty_mut(shape));
        reference::backward(&backward, gradients, Progress::NONE).unwrap();
    }

    let headless = [64, MANY, 0, 1];
    let pages: Vec<i32> = (0..64).collect();
    let append = Append::new(empty(headless), None, View::vector(&[0; 64]));
    let append = append.page_table(View::matrix(&pages, [64, 1]).unwrap());
    reference::append(&append, Appended::new(empty_mut(headless), None)).unwrap();
}
