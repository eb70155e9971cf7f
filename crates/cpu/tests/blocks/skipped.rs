//! What both passes leave unread, and that skipping it leaves the bits independent of the threads.

use heedful_core::{
    Attention, Backward, BlockMasking, BlockSize, Extras, Gradients, MaskMod, Options, Output, Progress, ScoreMod,
    View, ViewMut,
};
use heedful_cpu::Cpu;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::{made_by, neighbours, threads};

const WIDTH: usize = 32;

fn noise(count: usize) -> Vec<f32> {
    let mut rng = SmallRng::seed_from_u64(count as u64);
    (0..count).map(|_| rng.random_range(-1.0..1.0)).collect()
}

/// With a `mask_mod`, and perhaps its block mask.
fn results(cpu: &Cpu, q_len: usize, kv: &[f32], mask_mod: MaskMod, has_block_mask: bool) -> [Vec<f32>; 5] {
    let sizes = [1, 1, q_len, kv.len() / WIDTH];
    let masking = BlockMasking::new(mask_mod, Extras::new(), sizes, BlockSize::default()).unwrap();
    let words = made_by(cpu, &masking);
    let extras = Extras::new().block_mask(has_block_mask.then(|| View::new(&words, masking.shape()).unwrap()));
    let relative = ScoreMod::new(|f, score, at| score + f.load::<f32>(0, &[at.query - at.key + 250])).unwrap();
    both_passes(cpu, q_len, kv, masking.options().score_mod(relative), extras)
}

/// The output, and the gradients of q, k, v and the `score_mod`'s table, for two heads on one KV head.
fn both_passes(cpu: &Cpu, q_len: usize, kv: &[f32], options: Options, extras: Extras<View<'_>>) -> [Vec<f32>; 5] {
    let (q, table, kv_len) = (noise(q_len * 2 * WIDTH), noise(500), kv.len() / WIDTH);
    let (q_shape, kv_shape) = ([1, q_len, 2, WIDTH], [1, kv_len, 1, WIDTH]);
    let options = options.deterministic(true);

    let [mut out, mut dq, mut dk, mut dv, mut dtable, mut lse] =
        [q.len(), q.len(), kv.len(), kv.len(), table.len(), 2 * q_len].map(|count| vec![f32::NAN; count]);
    let (q, kv) = (View::new(&q, q_shape).unwrap(), View::new(kv, kv_shape).unwrap());
    let attention = Attention::with_extras(q, kv, kv, options, extras.score_tensor(0, View::vector(&table))).unwrap();
    cpu.forward(&attention, ViewMut::new(&mut out, q_shape).unwrap(), Some(&mut lse), Progress::NONE).unwrap();

    let output = Output { out: View::new(&out, q_shape).unwrap(), lse: View::vector(&lse) };
    let [of_k, of_v] = [&mut dk, &mut dv].map(|gradient| ViewMut::new(gradient, kv_shape).unwrap());
    let gradients = Gradients::new(ViewMut::new(&mut dq, q_shape).unwrap(), of_k, of_v);
    let gradients = gradients.score_tensor(0, ViewMut::vector(&mut dtable));
    cpu.backward(&Backward::new(attention, output, q, None).unwrap(), gradients, Progress::NONE).unwrap();
    [out, dq, dk, dv, dtable]
}

/// A product with a weight of zero would pass the NaN on.
#[test]
fn empty_blocks_are_not_read() {
    let function = MaskMod::new(|_, at| at.key.floor_div(128).modulo(3).eq(1)).unwrap();
    let clean = noise(1000 * WIDTH);
    let hidden = |(at, &element): (usize, &f32)| if at / WIDTH / 128 % 3 == 1 { element } else { f32::NAN };
    let poisoned: Vec<_> = clean.iter().enumerate().map(hidden).collect();
    for q_len in [1, 200] {
        let [expected, given] = [&clean, &poisoned].map(|kv| results(&threads(2), q_len, kv, function, true));
        assert!(given == expected, "with {q_len} queries");
    }
}

/// It has tiles that are all hidden, all shown, and mixed. With a row for each query, it gets no short cut.
#[test]
fn a_mask_over_keys_is_as_one_over_pairs() {
    let (kv, shown): (_, Vec<_>) = (noise(2000 * WIDTH), (0..2000).map(|key| (600..1700).contains(&key)).collect());
    let scaled = ScoreMod::new(|f, score, at| score * f.load::<f32>(0, &[at.head])).unwrap();
    let shifted = ScoreMod::new(|f, score, at| score + f.load::<f32>(0, &[at.key.modulo(500)])).unwrap();
    for (q_len, function) in [(3, scaled), (3, shifted), (60, scaled), (60, shifted)] {
        let dense = shown.repeat(q_len);
        let [expected, given] = [View::matrix(&dense, [q_len, 2000]).unwrap(), View::vector(&shown)].map(|mask| {
            both_passes(&threads(2), q_len, &kv, Options::new().score_mod(function), Extras::new().mask(mask))
        });
        assert!(given == expected, "with {q_len} queries");
    }
}

#[test]
fn deterministic_bits_do_not_depend_on_the_threads() {
    let scattered = MaskMod::new(|_, at| (at.query.floor_div(128) * 5 + at.key.floor_div(128) * 3).modulo(7).lt(2));
    let kv = noise(1600 * WIDTH);
    for function in [neighbours(40), scattered.unwrap()] {
        for has_block_mask in [true, false] {
            let [expected, others @ ..] =
                [1, 2, 7].map(|count| results(&threads(count), 1600, &kv, function, has_block_mask));
            assert!(others.iter().all(|given| *given == expected));
        }
    }
}
