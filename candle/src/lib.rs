//! Heedful's attention for candle, with the functions of `candle-flash-attn`.
//!
//! Tensors are `[batch, length, heads, head_dim]`, or `[tokens, heads, head_dim]` where sequences are packed. They may
//! have any strides, so one with its heads first is passed as `x.transpose(1, 2)?`, with no copy. k and v may have fewer
//! heads than q. Results are contiguous, and have gradients for q, k and v.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod dense;
mod operation;
mod varlen;

use candle_core::{Result, Tensor};
pub use dense::*;
pub use heedful::{self, Extras, Options};
use operation::Operation;
pub use varlen::*;

/// Attention with any of Heedful's options and optional tensors. Integers may be u32 or i32, and a mask is u8.
pub fn attention(q: &Tensor, k: &Tensor, v: &Tensor, options: Options, extras: Extras<&Tensor>) -> Result<Tensor> {
    let is_trained = [q, k, v].iter().any(|tensor| tensor.track_op());
    q.apply_op3(k, v, Operation::new(options, extras, is_trained))
}
