//! Heedful's attention as custom operations of candle.
//!
//! Tensors are `[batch, length, heads, head_dim]` with any strides, so one that is `[batch, heads, length, head_dim]`
//! is passed as `x.transpose(1, 2)?`, with no copy. Results are contiguous, and have no gradient.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{CpuStorage, CustomOp3, DType, Error, Layout, Result, Shape, Tensor, bail};
use heedful::Extras;
pub use heedful::Options;

/// Attention of whole sequences. `k` and `v` may have fewer heads than `q`.
pub fn prefill(q: &Tensor, k: &Tensor, v: &Tensor, options: Options) -> Result<Tensor> {
    Operation { options, extras: Extras::new() }.apply(q, k, v)
}

/// Keys and values in pages, which sequences may share.
#[derive(Clone, Debug)]
pub struct PagedCache {
    /// `[pages, page_size, kv_heads, head_dim]`.
    pub k: Tensor,
    /// `[pages, page_size, kv_heads, v_head_dim]`.
    pub v: Tensor,
    /// u32 or i32 `[batch, most_pages]`: each sequence's pages, in order. Unused entries may be anything.
    pub page_table: Tensor,
    /// u32 or i32 `[batch]`: each sequence's tokens, the newest included.
    pub lengths: Tensor,
}

/// Attention of each sequence's newest tokens, `q`, over all that the cache holds of it. With more than one new token,
/// ask for a causal mask.
pub fn paged_decode(q: &Tensor, cache: &PagedCache, options: Options) -> Result<Tensor> {
    let extras = Extras::new().page_table(&cache.page_table).kv_lengths(&cache.lengths);
    Operation { options, extras }.apply(q, &cache.k, &cache.v)
}

/// candle hands an operation three tensors, so it carries any others itself.
struct Operation<'a> {
    options: Options,
    extras: Extras<&'a Tensor>,
}

impl Operation<'_> {
    fn apply(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        [q, k, v].into_iter().try_for_each(|tensor| tensor.dims4().map(drop))?;
        for (extra, tensor) in self.extras.iter() {
            if !tensor.device().same_device(q.device()) {
                bail!("{extra} is on {:?} but q is on {:?}", tensor.device().location(), q.device().location());
            }
        }
        q.apply_op3_no_bwd(k, v, self)
    }
}

impl CustomOp3 for Operation<'_> {
    fn name(&self) -> &'static str {
        "heedful-attention"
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
        cpu::forward(self, [(q, q_layout), (k, k_layout), (v, v_layout)])
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        q: &candle_core::CudaStorage,
        q_layout: &Layout,
        k: &candle_core::CudaStorage,
        k_layout: &Layout,
        v: &candle_core::CudaStorage,
        v_layout: &Layout,
    ) -> Result<(candle_core::CudaStorage, Shape)> {
        cuda::forward(self, [(q, q_layout), (k, k_layout), (v, v_layout)])
    }
}

/// A layout's shape and strides as the last of Heedful's four axes.
fn four_axes(layout: &Layout) -> Result<([usize; 4], [isize; 4])> {
    let (mut shape, mut strides) = ([1; 4], [0; 4]);
    let Some(first) = shape.len().checked_sub(layout.dims().len()) else {
        bail!("a tensor of shape {:?} has more than four axes", layout.dims());
    };
    shape[first..].copy_from_slice(layout.dims());
    for (to, &stride) in strides[first..].iter_mut().zip(layout.stride()) {
        *to = stride.try_into()?;
    }
    Ok((shape, strides))
}

fn unsupported(dtype: DType) -> Error {
    Error::UnsupportedDTypeForOp(dtype, "heedful-attention")
}
