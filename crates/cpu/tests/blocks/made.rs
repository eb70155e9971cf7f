//! A block mask is the reference's, however it was found.

use std::ops::ControlFlow::Break;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use heedful_core::expr::{Expr, MaskBounds, Region, ScoresKey};
use heedful_core::{Block, BlockMasking, BlockSize, Error, Extras, MaskMod, Progress, View, ViewMut, reference};
use heedful_cpu::{Cpu, Isa};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::random::Random;
use crate::{made_by, neighbours, threads, words};

fn assert_as_the_reference(masking: &BlockMasking<View<'_>>, name: &str) {
    let expected = words(masking, |out| reference::block_mask(masking, out, Progress::NONE));
    for cpu in Isa::ALL.into_iter().filter_map(|isa| Cpu::new().with_isa(isa).ok()) {
        assert_eq!(made_by(&cpu, masking), expected, "{name} on {cpu}");
    }
}

fn seeds(count: u64) -> std::ops::Range<u64> {
    0..if heedful_testing::is_full() { 20 * count } else { count }
}

/// The fewer the tokens, the more often one wrong bound or one wrong lane changes a block.
#[test]
fn random_masks_on_few_tokens() {
    let mut decided = 0;
    for seed in seeds(2000) {
        let (random, mut rng) = (Random::new(seed), SmallRng::seed_from_u64(seed));
        let [queries, keys] = [rng.random_range(1..6), rng.random_range(1..20)];
        let masking = BlockMasking::new(random.function, random.tensors(), [1, 2, queries, keys], BlockSize::default());
        let masking = masking.unwrap();
        assert_as_the_reference(&masking, &format!("seed {seed}"));

        let bounds = MaskBounds::new(ScoresKey::of_mods(None, Some(random.function)).scores().unwrap().get()).unwrap();
        let (region, intervals) =
            (Region { sequence: 0, heads: 0..1, queries: 0..queries, keys: 0..keys }, bounds.room());
        let block = bounds.classify(&masking.options(), masking.tensors(), &region, &mut vec![[0.0; 2]; intervals]);
        decided += u64::from(block != Block::Partial);
    }
    assert!(decided > seeds(2000).end / 3, "intervals decided only {decided}, so they were hardly tested");
}

#[test]
fn random_masks_on_many_blocks() {
    for seed in seeds(25) {
        let (random, mut rng) = (Random::new(!seed), SmallRng::seed_from_u64(seed));
        let sizes = [rng.random_range(1..3), 1, rng.random_range(1..200), rng.random_range(1..400)];
        let size = BlockSize::new(64 << rng.random_range(0..3), 64 << rng.random_range(0..3)).unwrap();
        let masking = BlockMasking::new(random.function, random.tensors(), sizes, size).unwrap();
        assert_as_the_reference(&masking, &format!("seed {seed}"));
    }
}

/// No value is near enough to the limit for devices to differ.
#[test]
fn transcendental_masks() {
    let functions: [fn(Expr<'_, f32>) -> Expr<'_, f32>; 5] =
        [|x| x.exp2(), |x| x.log2(), |x| x.tanh(), |x| x.sin(), |x| x.cos()];
    for (nth, function) in functions.into_iter().enumerate() {
        let function = MaskMod::new(|_, at| function((at.key - at.query - 200).to_f32() * 0.011).lt(0.6)).unwrap();
        let masking = BlockMasking::new(function, Extras::new(), [1, 1, 70, 1100], BlockSize::new(64, 64).unwrap());
        assert_as_the_reference(&masking.unwrap(), &format!("function {nth}"));
    }
}

/// Asking about each pair would take minutes, or in a full run, hours.
#[test]
fn a_large_image() {
    let side = if heedful_testing::is_full() { 1024 } else { 384 };
    let (tokens, per_row) = (side * side, side / 128);
    let masking =
        BlockMasking::new(neighbours(side), Extras::new(), [1, 1, tokens, tokens], BlockSize::default()).unwrap();
    for (row, words) in made_by(&threads(3), &masking).chunks(masking.shape()[3]).enumerate() {
        for column in 0..tokens / 128 {
            let is_near =
                (row / per_row).abs_diff(column / per_row) <= 6 && (row % per_row).abs_diff(column % per_row) <= 1;
            assert_eq!(Block::in_word(words[column / 16], column), if is_near { Block::Partial } else { Block::Empty });
        }
    }
}

/// Intervals cannot tell that this hides everything, so it would run for hours.
#[test]
fn making_one_can_be_cancelled() {
    let function = MaskMod::new(|_, at| (at.query * at.key).lt(at.key * at.query)).unwrap();
    let size = BlockSize::new(1 << 20, 1 << 20).unwrap();
    let masking = BlockMasking::new(function, Extras::new(), [1, 1, 1 << 23, 1 << 23], size).unwrap();
    let (mut words, reports) = (vec![0; 8], AtomicUsize::new(0));
    let watcher = |_| {
        reports.fetch_add(1, Relaxed);
        Break(())
    };
    let out = ViewMut::new(&mut words, masking.shape()).unwrap();
    assert!(matches!(threads(3).block_mask(&masking, out, Progress::new(&watcher)), Err(Error::Cancelled)));
    assert_eq!(reports.into_inner(), 1);
}
