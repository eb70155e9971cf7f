//! Causal attention with GQA, on slices in host memory.
//!
//! `cargo run --release -p heedful --example slices`

use std::error::Error;

use heedful::check::check;
use heedful::{Attention, Device, Options, Progress, View, ViewMut};

fn main() -> Result<(), Box<dyn Error>> {
    let (batch, length, heads, kv_heads, head_dim) = (1, 256, 8, 2, 64);
    let wave = |len: usize, step: f32| (0..len).map(|index| (index as f32 * step).sin()).collect::<Vec<_>>();
    let q = wave(batch * length * heads * head_dim, 0.37);
    let [k, v] = [0.11, 0.73].map(|step| wave(batch * kv_heads * length * head_dim, step));

    // Views are [batch, length, heads, head_dim]. These keys and values are stored heads first, and are not copied.
    let kv_shape = [batch, kv_heads, length, head_dim];
    let attention = Attention::new(
        View::new(&q, [batch, length, heads, head_dim])?,
        View::new(&k, kv_shape)?.transposed(),
        View::new(&v, kv_shape)?.transposed(),
        Options::new().causal(true),
    )?;

    let problem = attention.problem();
    let (mut out, mut lse) = (vec![0.0f32; q.len()], vec![0.0; problem.rows()]);
    let device = Device::open("auto")?.chosen_for(problem);
    device.forward(&attention, ViewMut::new(&mut out, problem.out_shape())?, Some(&mut lse))?;

    let report = check(&attention, View::new(&out, problem.out_shape())?, Some(&lse), Progress::NONE)?;
    println!("{device}\n{report}");
    if report.passed() { Ok(()) } else { Err("the result is wrong".into()) }
}
