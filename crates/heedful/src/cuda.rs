//! Attention on tensors that are already on an NVIDIA GPU, in the caller's stream.
//!
//! No call here waits for the GPU. The first use of a dtype and head width has the driver compile a kernel.

use std::fmt;

pub use heedful_core::DeviceView;
use heedful_core::{
    Append, Appended, Attention, Backward, BlockMasking, Extreme, Gradients, Indexer, Merge, Result, Search,
};
pub use heedful_cuda::{Stream, Workspace};

/// A GPU and the kernels compiled for it. It is cheap to clone, and may be shared by threads.
#[derive(Clone, Debug)]
pub struct Gpu(heedful_cuda::Gpu);

/// How one call on given tensors will run. It is cheap to clone, and can be launched any number of times.
#[derive(Clone, Debug)]
pub struct Plan(heedful_cuda::Plan);

impl Gpu {
    /// The GPU with this ordinal. Each call works in the context of its stream, be that primary, green or any other.
    ///
    /// A default stream is that of this thread's current context, or of the primary one if none of this GPU's is
    /// current.
    pub fn open(ordinal: usize) -> Result<Self> {
        heedful_cuda::Gpu::open(ordinal).map(Self)
    }

    /// The GPU of this thread's current context, in that context alone. Keep the result: it holds the compiled kernels.
    ///
    /// # Safety
    /// The context must outlive the result and its clones. One of those must outlive all the work that they queue and
    /// the graphs that capture it, since dropping the last unloads the kernels.
    pub unsafe fn in_current_context() -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { heedful_cuda::Gpu::in_current_context() }.map(Self)
    }

    /// This GPU in the context of `stream` alone. Its plans fit the multiprocessors that a green context has.
    ///
    /// # Safety
    /// The stream must be live, and its context must be so whenever the result is used.
    pub unsafe fn for_stream(&self, stream: Stream) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { self.0.for_stream(stream) }.map(Self)
    }

    /// Queues attention into `out` and, if given, the LSE (natural log-sum-exp) into a dense f32
    /// `[batch, heads, q_len]` at the device pointer `lse`. Any workspace is allocated in the stream's order.
    ///
    /// # Safety
    /// The stream must be live, and it and the tensors must belong to the context that the call works in. Until the
    /// stream has passed the call they must stay allocated, and nothing else may write the inputs or use the outputs.
    pub unsafe fn forward(
        &self,
        attention: &Attention<DeviceView>,
        out: DeviceView,
        lse: Option<u64>,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.forward(attention, out, lse, stream) }
    }

    /// Queues the gradients of a forward call.
    ///
    /// # Safety
    /// As for [`forward`](Self::forward).
    pub unsafe fn backward(
        &self,
        backward: &Backward<DeviceView>,
        gradients: &Gradients<DeviceView>,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.queue(stream, |card| heedful_cuda::Plan::backward(card, backward, gradients)) }
    }

    /// Queues writing new keys and values into a KV cache, with RoPE. It needs no workspace.
    ///
    /// # Safety
    /// As for [`forward`](Self::forward).
    pub unsafe fn append(
        &self,
        append: &Append<DeviceView>,
        outputs: &Appended<DeviceView>,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.queue(stream, |card| heedful_cuda::Plan::append(card, append, outputs)) }
    }

    /// Queues making a block mask, into an i32 tensor of [`BlockMasking::shape`]. It needs no workspace.
    ///
    /// # Safety
    /// As for [`forward`](Self::forward).
    pub unsafe fn block_mask(&self, masking: &BlockMasking<DeviceView>, out: DeviceView, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.queue(stream, |card| heedful_cuda::Plan::block_mask(card, masking, out)) }
    }

    /// Queues listing each query's best keys, into an i32 tensor of [`Indexer::shape`].
    ///
    /// # Safety
    /// As for [`forward`](Self::forward).
    pub unsafe fn indexer(&self, indexer: &Indexer<DeviceView>, out: DeviceView, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.queue(stream, |card| heedful_cuda::Plan::indexer(card, indexer, out)) }
    }

    /// Queues merging results over different keys, into outputs like those of [`forward`](Self::forward).
    ///
    /// # Safety
    /// As for [`forward`](Self::forward).
    pub unsafe fn merge(
        &self,
        merge: &Merge<'_, DeviceView>,
        out: DeviceView,
        lse: Option<u64>,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.queue(stream, |card| heedful_cuda::Plan::merge(card, merge, out, lse)) }
    }

    /// The first half of [`forward`](Self::forward), for callers that bring their own workspace.
    ///
    /// For a stream of a green context, plan with the GPU that [`for_stream`](Self::for_stream) returns.
    pub fn plan(&self, attention: &Attention<DeviceView>, out: DeviceView, lse: Option<u64>) -> Result<Plan> {
        self.0.plan(attention, out, lse).map(Plan)
    }

    /// The first half of [`backward`](Self::backward).
    pub fn plan_backward(&self, backward: &Backward<DeviceView>, gradients: &Gradients<DeviceView>) -> Result<Plan> {
        heedful_cuda::Plan::backward(self.0.card(), backward, gradients).map(Plan)
    }

    /// Whether a plan that one of the two made is the plan that the other would make.
    pub fn plans_like(&self, other: &Self) -> bool {
        self.0.card() == other.0.card()
    }

    /// The first half of [`merge`](Self::merge).
    pub fn plan_merge(&self, merge: &Merge<'_, DeviceView>, out: DeviceView, lse: Option<u64>) -> Result<Plan> {
        heedful_cuda::Plan::merge(self.0.card(), merge, out, lse).map(Plan)
    }

    /// The first half of [`indexer`](Self::indexer).
    pub fn plan_indexer(&self, indexer: &Indexer<DeviceView>, out: DeviceView) -> Result<Plan> {
        heedful_cuda::Plan::indexer(self.0.card(), indexer, out).map(Plan)
    }

    /// The second half of a call. With no `workspace`, one is allocated if the plan needs it.
    ///
    /// # Safety
    /// As for [`forward`](Self::forward), with the workspace as one more output.
    pub unsafe fn launch(&self, plan: &Plan, stream: Stream, workspace: Option<Workspace>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.launch(&plan.0, stream, workspace) }
    }

    /// Queues [`Device::argmax`](crate::Device::argmax), into dense `i64` at the device pointer `indices`.
    ///
    /// # Safety
    /// As for [`forward`](Self::forward).
    pub unsafe fn argmax(&self, values: DeviceView, axis: usize, indices: u64, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.queue_search(&Search::new(values, axis, Extreme::Largest)?, indices, stream) }
    }

    /// Queues [`Device::argmin`](crate::Device::argmin), into dense `i64` at the device pointer `indices`.
    ///
    /// # Safety
    /// As for [`forward`](Self::forward).
    pub unsafe fn argmin(&self, values: DeviceView, axis: usize, indices: u64, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.queue_search(&Search::new(values, axis, Extreme::Smallest)?, indices, stream) }
    }
}

impl Plan {
    /// The scratch memory that a launch needs, as for the partial results of split-K; often none.
    pub fn workspace_bytes(&self) -> usize {
        self.0.workspace_bytes()
    }

    /// The plan of the same call with this [seed](crate::Options::seed) for dropout, so that each step of training need
    /// not plan again.
    #[must_use]
    pub fn with_seed(self, seed: u64) -> Self {
        Self(self.0.with_seed(seed))
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
