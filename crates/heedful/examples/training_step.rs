//! The forward and backward pass over three packed sequences, with dropout and sinks that are learnt.
//!
//! `cargo run --release -p heedful --example training_step`

use std::error::Error;

use heedful::check::{check, check_gradients};
use heedful::{Attention, Backward, Device, Extras, Gradients, Options, Output, Progress, View, ViewMut, bf16};

fn main() -> Result<(), Box<dyn Error>> {
    // Sequences of 100, 7 and 149 tokens lie one after the other, in one batch entry.
    let (starts, heads, head_dim) = ([0, 100, 107, 256], 4, 64);
    let shape = [1, 256, heads, head_dim];
    let wave = |step: f32| (0..256 * heads * head_dim).map(|n| bf16::from_f32((n as f32 * step).sin())).collect();
    let [q, k, v, dout]: [Vec<_>; 4] = [0.37, 0.11, 0.73, 0.29].map(wave);
    let sinks = vec![0.5f32; heads];

    let starts = View::vector(&starts);
    let extras = Extras::new().cu_seqlens_q(starts).cu_seqlens_k(starts).sinks(View::vector(&sinks));
    // Each step takes another seed. Its backward pass draws the same mask again from it.
    let options = Options::new().causal(true).dropout(0.1, 1);
    let view = |tensor| View::new(tensor, shape);
    let attention = Attention::with_extras(view(&q)?, view(&k)?, view(&v)?, options, extras)?;

    let device = Device::open("auto")?;
    let (mut out, mut lse) = (vec![bf16::ZERO; q.len()], vec![0.0; attention.problem().rows()]);
    device.forward(&attention, ViewMut::new(&mut out, shape)?, Some(&mut lse))?;

    let backward = Backward::new(attention, Output { out: view(&out)?, lse: View::vector(&lse) }, view(&dout)?, None)?;
    let ([mut dq, mut dk, mut dv], mut dsinks) = ([(); 3].map(|()| vec![bf16::ZERO; q.len()]), vec![0.0f32; heads]);
    let view_mut = |tensor| ViewMut::new(tensor, shape);
    let gradients = Gradients::new(view_mut(&mut dq)?, view_mut(&mut dk)?, view_mut(&mut dv)?);
    device.backward(&backward, gradients.sinks(ViewMut::vector(&mut dsinks)))?;

    let of_output = check(&attention, view(&out)?, Some(&lse), Progress::NONE)?;
    let gradients = Gradients::new(view(&dq)?, view(&dk)?, view(&dv)?).sinks(View::vector(&dsinks));
    let of_gradients = check_gradients(&backward, &gradients, Progress::NONE)?;
    println!("{device}\n{of_output}\n{of_gradients}");
    if of_output.passed() && of_gradients.passed() { Ok(()) } else { Err("the result is wrong".into()) }
}
