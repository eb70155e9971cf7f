//! The calls on tensors in buffers. Each submits its work to the device's queue, and does not wait for it.

use heedful_core::{
    Append, Appended, Attention, Backward, BlockMasking, Extreme, Gradients, Indexer, Merge, Result, Search,
};

use crate::{BufferView, Gpu, Plan};

impl Gpu {
    /// Submits attention into `out` and, if given, the LSE (natural log-sum-exp) into a dense f32 vector that holds
    /// `[batch, heads, q_len]`.
    pub fn forward(&self, attention: &Attention<BufferView>, out: &BufferView, lse: Option<&BufferView>) -> Result<()> {
        Plan::forward(self, attention, out, lse)?.submit()
    }

    /// Submits the gradients of a forward call.
    pub fn backward(&self, backward: &Backward<BufferView>, gradients: &Gradients<BufferView>) -> Result<()> {
        Plan::backward(self, backward, gradients)?.submit()
    }

    /// Submits making a block mask, into an i32 tensor of [`BlockMasking::shape`].
    pub fn block_mask(&self, masking: &BlockMasking<BufferView>, out: &BufferView) -> Result<()> {
        Plan::block_mask(self, masking, out)?.submit()
    }

    /// Submits listing each query's best keys, into an i32 tensor of [`Indexer::shape`].
    pub fn indexer(&self, indexer: &Indexer<BufferView>, out: &BufferView) -> Result<()> {
        Plan::indexer(self, indexer, out)?.submit()
    }

    /// Submits writing new keys and values into a KV cache, with RoPE.
    pub fn append(&self, append: &Append<BufferView>, outputs: &Appended<BufferView>) -> Result<()> {
        Plan::append(self, append, outputs)?.submit()
    }

    /// Submits merging results over different keys, into outputs like those of [`forward`](Self::forward).
    pub fn merge(&self, merge: &Merge<'_, BufferView>, out: &BufferView, lse: Option<&BufferView>) -> Result<()> {
        Plan::merge(self, merge, out, lse)?.submit()
    }

    /// Submits `Device::argmax`, into a dense vector of i32.
    pub fn argmax(&self, values: &BufferView, axis: usize, indices: &BufferView) -> Result<()> {
        Plan::search(self, &Search::new(values.clone(), axis, Extreme::Largest)?, indices)?.submit()
    }

    /// Submits `Device::argmin`, into a dense vector of i32.
    pub fn argmin(&self, values: &BufferView, axis: usize, indices: &BufferView) -> Result<()> {
        Plan::search(self, &Search::new(values.clone(), axis, Extreme::Smallest)?, indices)?.submit()
    }
}
