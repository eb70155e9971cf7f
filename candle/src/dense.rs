//! `candle-flash-attn`'s functions for a batch of sequences of one length.

#![expect(clippy::too_many_arguments, reason = "they are the original's")]

use candle_core::{CpuStorage, CudaStorage, CustomOp3, Layout, Result, Shape, Tensor};
use heedful::{Extra, Extras, Options};

use crate::attention;
use crate::operation::{NAME, Operation};

/// The operation, for `Tensor::apply_op3`. It has no room for the LSE, so its backward pass repeats the forward pass,
/// which that of the functions does not.
pub struct FlashAttn {
    /// The factor on `q·k`.
    pub softmax_scale: f32,
    /// f32 `[heads]`: times the distance from query to key, taken off the score.
    pub alibi_slopes: Option<Tensor>,
    /// How many keys a query sees before its position. The last query stands at the last key.
    pub window_size_left: Option<usize>,
    /// Likewise, after it. `Some(0)` is a causal mask.
    pub window_size_right: Option<usize>,
    /// Above 0, the `c` that turns each scaled score `s` into `c · tanh(s / c)`.
    pub softcap: Option<f32>,
}

/// The original's scalars, as Heedful takes them.
pub(crate) fn options(scale: f32, [left, right]: [Option<usize>; 2], softcap: Option<f32>) -> Options {
    Options::new().scale(f64::from(scale)).window(left, right).softcap(softcap.filter(|&cap| cap > 0.0).map(f64::from))
}

impl FlashAttn {
    fn operation(&self) -> Operation {
        let options = options(self.softmax_scale, [self.window_size_left, self.window_size_right], self.softcap);
        Operation::new(options, Extras::new().with(Extra::AlibiSlopes, self.alibi_slopes.as_ref()), false)
    }
}

impl CustomOp3 for FlashAttn {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(
        &self,
        q: &CpuStorage,
        q_layout: &Layout,
        k: &CpuStorage,
        k_layout: &Layout,
        v: &CpuStorage,
        v_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        self.operation().cpu_fwd(q, q_layout, k, k_layout, v, v_layout)
    }

    fn cuda_fwd(
        &self,
        q: &CudaStorage,
        q_layout: &Layout,
        k: &CudaStorage,
        k_layout: &Layout,
        v: &CudaStorage,
        v_layout: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        self.operation().cuda_fwd(q, q_layout, k, k_layout, v, v_layout)
    }

    fn bwd(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        out: &Tensor,
        dout: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        self.operation().bwd(q, k, v, out, dout)
    }
}

/// Attention of q `[batch, q_len, heads, head_dim]` over k and v `[batch, kv_len, kv_heads, head_dim]`.
///
/// Under a causal mask, the last query stands at the last key.
pub fn flash_attn(q: &Tensor, k: &Tensor, v: &Tensor, softmax_scale: f32, causal: bool) -> Result<Tensor> {
    flash_attn_windowed(q, k, v, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn`] with a sliding window. [`FlashAttn`] describes the options.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_alibi_windowed_softcap(q, k, v, None, softmax_scale, window_size_left, window_size_right, 0.0)
}

/// [`flash_attn`] with ALiBi.
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_alibi_windowed(q, k, v, alibi_slopes, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn`] with ALiBi and a sliding window.
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_alibi_windowed_softcap(
        q,
        k,
        v,
        Some(alibi_slopes),
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn`] with ALiBi, a sliding window and a soft cap, of which 0 is none.
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let options = options(softmax_scale, [window_size_left, window_size_right], Some(softcap));
    attention(q, k, v, options, Extras::new().with(Extra::AlibiSlopes, alibi_slopes))
}
