//! A server's loop over a paged cache: two prompts in one call, and then a token for each at every step.
//!
//! `cargo run --release -p heedful --example paged_decode`

use std::error::Error;

use heedful::check::check;
use heedful::{Append, Appended, Attention, Device, Extras, Options, Progress, Rotary, View, ViewMut};

const HEADS: usize = 8;
const KV_HEADS: usize = 2;
const HEAD_DIM: usize = 64;
const PAIRS: usize = HEAD_DIM / 2;
const POSITIONS: usize = 48;

/// Five pages of 16 tokens.
const POOL: [usize; 4] = [5, 16, KV_HEADS, HEAD_DIM];

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::open("cpu")?;
    let angle = |n: usize| (n / PAIRS) as f32 * 1e4f32.powf(-((n % PAIRS) as f32) / PAIRS as f32);
    let [cos, sin] = [f32::cos, f32::sin].map(|wave| (0..POSITIONS * PAIRS).map(angle).map(wave).collect::<Vec<_>>());
    let [cos, sin] = [&cos, &sin].map(|table| View::matrix(table, [POSITIONS, PAIRS]));
    let rotary = Rotary { cos: cos?, sin: sin?, interleaved: false };

    // What no sequence has filled is never used, so the cache need not be cleared.
    let [mut k_cache, mut v_cache] = [(); 2].map(|()| vec![f32::NAN; POOL.iter().product()]);
    let page_table = View::matrix(&[3, 0, 4, 1, -1, -1], [2, 3])?;
    let mut lengths = [0, 0];

    for starts in [[0, 31, 36], [0, 1, 2], [0, 1, 2]] {
        let shape = |heads| [1, starts[2] as usize, heads, HEAD_DIM];
        let model =
            |heads, step: f32| (0..shape(heads).iter().product()).map(|n: usize| (n as f32 * step).sin()).collect();
        let [q, k, v]: [Vec<_>; 3] = [model(HEADS, 0.37), model(KV_HEADS, 0.11), model(KV_HEADS, 0.73)];

        let append =
            Append::new(View::new(&k, shape(KV_HEADS))?, View::new(&v, shape(KV_HEADS))?, View::vector(&lengths))
                .cu_seqlens(View::vector(&starts))
                .page_table(page_table)
                .rotary(rotary)
                .q(View::new(&q, shape(HEADS))?);
        let (mut rotated, mut new_lengths) = (vec![0.0f32; q.len()], [0; 2]);
        let appended = Appended::new(ViewMut::new(&mut k_cache, POOL)?, ViewMut::new(&mut v_cache, POOL)?)
            .q(ViewMut::new(&mut rotated, shape(HEADS))?)
            .kv_lengths(ViewMut::vector(&mut new_lengths));
        device.append(&append, appended)?;
        lengths = new_lengths;

        let attention = Attention::with_extras(
            View::new(&rotated, shape(HEADS))?,
            View::new(&k_cache, POOL)?,
            View::new(&v_cache, POOL)?,
            Options::new().causal(true),
            Extras::new().cu_seqlens_q(View::vector(&starts)).page_table(page_table).kv_lengths(View::vector(&lengths)),
        )?;
        let mut out = vec![0.0f32; q.len()];
        device.forward(&attention, ViewMut::new(&mut out, shape(HEADS))?, None)?;

        let report = check(&attention, View::new(&out, shape(HEADS))?, None, Progress::NONE)?;
        println!("lengths {lengths:?}: {report}");
        if !report.passed() {
            return Err("the result is wrong".into());
        }
    }
    Ok(())
}
