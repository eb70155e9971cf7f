//! A prefix LM with a bias for each distance, as a `mask_mod` with a block mask and a `score_mod` with a tensor.
//!
//! `cargo run --release -p heedful --example score_mod`

use heedful::check::check;
use heedful::{Attention, BlockMasking, BlockSize, Device, Extras, MaskMod, Progress, ScoreMod, View, ViewMut};

fn main() -> heedful::Result<()> {
    let (length, heads, prefix) = (300, 2, 100);
    let shape = [1, length, heads, 32];
    let wave = |len: usize, step: f32| (0..len).map(|n| (n as f32 * step).sin()).collect::<Vec<_>>();
    let [q, k, v] = [0.3, 0.7, 1.1].map(|step| wave(shape.iter().product(), step));
    let (q, k, v) = (View::new(&q, shape)?, View::new(&k, shape)?, View::new(&v, shape)?);
    // Distances past its end read its last entry.
    let table = wave(heads * 64, 0.1);
    let table = View::matrix(&table, [heads, 64])?;
    let device = Device::open("cpu")?;

    let relative = ScoreMod::new(|f, score, at| score + f.load::<f32>(0, &[at.head, (at.query - at.key).abs()]))?;
    let prefix_lm = MaskMod::new(|f, at| at.key.le(at.query) | at.key.lt(f.argument(prefix)))?;

    let masking = BlockMasking::new(prefix_lm, Extras::new(), [1, 1, length, length], BlockSize::default())?;
    let mut blocks = vec![0i32; masking.shape().iter().product()];
    device.block_mask(&masking, ViewMut::new(&mut blocks, masking.shape())?)?;

    let extras = Extras::new().score_tensor(0, table).block_mask(View::new(&blocks, masking.shape())?);
    let attention = Attention::with_extras(q, k, v, masking.options().score_mod(relative), extras)?;
    let mut out = vec![0.0f32; shape.iter().product()];
    device.forward(&attention, ViewMut::new(&mut out, shape)?, None)?;

    let report = check(&attention, View::new(&out, shape)?, None, Progress::NONE)?;
    println!("{report}");
    assert!(report.passed());
    Ok(())
}
