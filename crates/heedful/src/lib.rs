//! Exact attention, as fast as the hardware allows.
//!
//! Tensors are `[batch, length, heads, head_dim]` with any strides, and are borrowed, never copied.
//!
//! ```
//! use heedful::{Attention, Device, Options, View, ViewMut};
//!
//! let shape = [1, 4, 1, 2];
//! let (q, k, v) = ([0.0f32; 8], [1.0f32; 8], [0.0f32, 0.0, 2.0, 2.0, 4.0, 4.0, 6.0, 6.0]);
//! let (q, k, v) = (View::new(&q, shape)?, View::new(&k, shape)?, View::new(&v, shape)?);
//! let attention = Attention::new(q, k, v, Options::new().causal(true))?;
//!
//! let mut out = [0.0f32; 8];
//! Device::open("cpu")?.forward(&attention, ViewMut::new(&mut out, shape)?, None)?;
//! assert_eq!(out[6], 3.0); // equal scores, so the last query takes the mean of all values
//! # Ok::<(), heedful::Error>(())
//! ```
//!
//! | For | Use |
//! |---|---|
//! | GQA and MQA | k and v with fewer heads than q, in [`Attention`] |
//! | MLA | a v that is narrower than k, and may be a view of it |
//! | A causal mask, a sliding window, a soft cap, dropout | [`Options`] |
//! | Varlen (packed sequences) | [`Extras::cu_seqlens_q`] and [`Extras::cu_seqlens_k`] |
//! | Decode over a KV cache, or a paged KV cache | [`Extras::kv_lengths`] and [`Extras::page_table`] |
//! | A bias, a mask, ALiBi, attention sinks | [`Extras`] |
//! | Any score or mask, as in FlexAttention | [`ScoreMod`], [`MaskMod`] and [`Device::block_mask`] |
//! | An FP8 KV cache, or FP8 attention | [`F8E4M3`] and [`F8E5M2`], with [`Extras::k_scale`] and its kin |
//! | Quantising to 8 bits inside the call | [`Precision`] |
//! | Top-k sparse attention, and DeepSeek's FP8 cache | [`Extras::indices`] and [`Record`] |
//! | DeepSeek's indexer, which makes those lists | [`Indexer`] and [`Device::indexer`] |
//! | Appending to a KV cache, with RoPE | [`Append`] and [`Rotary`] |
//! | The LSE (log-sum-exp) | the argument `lse` of [`Device::forward`] |
//! | dQ, dK and dV | [`Backward`] and [`Device::backward`] |
//! | Split-K across calls or devices | [`Merge`]; within a call, the device splits the keys where that is faster |

#![warn(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
#[cfg(feature = "wgpu")]
pub mod wgpu;

pub use device::Device;
#[doc(hidden)]
pub use heedful_core::coarse;
pub use heedful_core::{
    Anchor, Append, Appended, Attention, BLOCKS_PER_WORD, Backward, Block, BlockMasking, BlockSize, DType, DTypes,
    Element, Error, ErrorKind, Extra, Extras, F8E4M3, F8E5M2, Gradients, IndexBlock, Indexer, IndexerOptions, Layout,
    MaskMod, Merge, Options, Output, Precision, Problem, Progress, Record, Result, Rotary, Scalar, ScoreMod, Tensor,
    View, ViewMut, bf16, f16,
};

pub mod expr {
    //! The typed builder with which a [`ScoreMod`](crate::ScoreMod) or a [`MaskMod`](crate::MaskMod) is written.

    pub use heedful_core::expr::{Builder, Expr, Indices, MAX_ARGUMENTS, MAX_TENSORS, Number, Operand, Value};
}

pub mod check {
    //! Judging any kernel's result against the f64 reference, within a tolerance derived from the dtype and the data.

    pub use heedful_core::check::{
        Comparison, GradientReport, Report, RowIndex, Tally, WrongList, check, check_gradients, check_gradients_at,
        check_indexer, check_queries,
    };
}
