//! Calls on host tensors: copied to a GPU, computed there, and copied back.

mod memory;

use std::cell::Cell;
use std::marker::PhantomData;
use std::time::Duration;

pub(crate) use heedful_core::staging::Uploads;
use heedful_core::staging::{Downloads, StandIn};
use heedful_core::{
    Append, Appended, Attention, Backward, BlockMasking, DType, Gradients, Indexer, Layout, Merge, Output, Result,
    Tensor, View, ViewMut,
};

use crate::{Buffer, Gpu, OwnedStream, Plan, Workspace};

/// A forward call whose tensors are on the GPU and whose kernels are compiled, ready to run any number of times.
#[derive(Debug)]
pub struct Staged<'a> {
    attention: Attention<View<'a>>,
    launcher: Launcher,
    output: Output<StandIn<Gpu>>,
    _inputs: Uploads<Gpu>,
}

/// A plan whose kernels are compiled, with a stream and a workspace of its own. Its owner holds its tensors.
///
/// Every run uses the same workspace and outputs, so threads cannot share it:
///
/// ```compile_fail,E0277
/// fn share(_: &impl Sync) {}
/// fn misuse(launcher: &heedful_cuda::Launcher) {
///     share(launcher);
/// }
/// ```
#[derive(Debug)]
pub struct Launcher {
    gpu: Gpu,
    plan: Plan,
    stream: OwnedStream,
    workspace: Buffer,
    /// Lending it mutably would do as much, but would let it be swapped away from its tensors.
    one_thread: PhantomData<Cell<()>>,
}

impl Launcher {
    fn new(gpu: &Gpu, plan: Plan) -> Result<Self> {
        plan.kernels().try_for_each(|variant| gpu.function(variant).map(drop))?;
        let (stream, workspace) = (gpu.stream()?, gpu.alloc(plan.workspace_bytes())?);
        Ok(Self { gpu: gpu.clone(), plan, stream, workspace, one_thread: PhantomData })
    }

    /// What will run.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Runs the plan `times` times in a row, waits, and returns how long the GPU took for each on average.
    pub fn run(&self, times: u32) -> Result<Duration> {
        let workspace = Workspace { address: self.workspace.address(), bytes: self.workspace.bytes() };
        let start = self.stream.event()?;
        for _ in 0..times {
            // SAFETY: we own the stream, our owner every buffer, and freeing one waits for the GPU.
            unsafe { self.gpu.launch(&self.plan, self.stream.as_stream(), Some(workspace)) }?;
        }
        Ok(self.stream.event()?.since(&start)? / times.max(1))
    }
}

impl<'a> Staged<'a> {
    /// Copies the inputs to `gpu`.
    pub fn new(gpu: &Gpu, attention: &Attention<View<'a>>) -> Result<Self> {
        let (problem, mut inputs) = (attention.problem(), Uploads::new(gpu));
        gpu.card().check_supports(problem)?;
        let blank = |dtype, shape| StandIn::blank(gpu, &Layout::contiguous(dtype, shape)?);
        let out = blank(problem.written_dtype(), problem.out_shape())?;
        let output = Output { out, lse: blank(DType::F32, [1, 1, 1, problem.rows()])? };
        let plan = gpu.plan(&inputs.attention(attention)?, output.out.view, Some(output.lse.view.address()))?;
        Ok(Self { attention: *attention, launcher: Launcher::new(gpu, plan)?, output, _inputs: inputs })
    }

    /// What runs the call.
    pub fn launcher(&self) -> &Launcher {
        &self.launcher
    }

    /// [`Launcher::run`].
    pub fn run(&mut self, times: u32) -> Result<Duration> {
        self.launcher.run(times)
    }

    /// Copies the result of the last [`run`](Self::run) to the host.
    pub fn read(&self, mut out: ViewMut<'_>, lse: Option<&mut [f32]>) -> Result<()> {
        self.attention.check_outputs(&out, lse.as_deref())?;
        let gpu = &self.launcher.gpu;
        self.output.out.download(gpu, &mut out)?;
        lse.map_or(Ok(()), |lse| self.output.lse.download(gpu, &mut ViewMut::vector(lse)))
    }
}

impl Gpu {
    /// Computes the gradients of host tensors, and waits for them.
    pub fn backward_staged(&self, backward: &Backward<View<'_>>, gradients: &mut Gradients<ViewMut<'_>>) -> Result<()> {
        self.backward_staged_with(backward, gradients, |launcher| launcher.run(1)).map(drop)
    }

    /// [`backward_staged`](Self::backward_staged), where `run` launches it, as often as it likes but at least once.
    pub fn backward_staged_with<T>(
        &self,
        backward: &Backward<View<'_>>,
        gradients: &mut Gradients<ViewMut<'_>>,
        run: impl FnOnce(&Launcher) -> Result<T>,
    ) -> Result<T> {
        backward.check_outputs(gradients)?;
        self.card().check_supports_backward(backward.attention().problem())?;
        let (mut inputs, mut outputs) = (Uploads::new(self), Downloads::new(self));
        let (backward, gradients) = (inputs.backward(backward)?, outputs.gradients(gradients.reborrow())?);
        let ran = run(&Launcher::new(self, Plan::backward(self.card(), &backward, &gradients)?)?)?;
        outputs.finish().map(|()| ran)
    }

    /// Appends to a cache on the host, all of which is copied in and out, and waits.
    pub fn append_staged(&self, append: &Append<View<'_>>, appended: Appended<ViewMut<'_>>) -> Result<()> {
        append.check_outputs(&appended)?;
        let (mut inputs, mut outputs) = (Uploads::new(self), Downloads::new(self));
        let (append, appended) = (inputs.append(append)?, outputs.appended(appended)?);
        // SAFETY: the plan names only `inputs` and `outputs`.
        unsafe { self.run_and_wait(&Plan::append(self.card(), &append, &appended)?) }?;
        outputs.finish()
    }

    /// Makes a block mask from tensors on the host, and waits.
    pub fn block_mask_staged(&self, masking: &BlockMasking<View<'_>>, out: ViewMut<'_>) -> Result<()> {
        masking.check_output(&out)?;
        let (mut inputs, mut outputs) = (Uploads::new(self), Downloads::new(self));
        let plan = Plan::block_mask(self.card(), &inputs.block_masking(masking)?, outputs.add(out)?)?;
        // SAFETY: the plan names only `inputs` and `outputs`.
        unsafe { self.run_and_wait(&plan) }?;
        outputs.finish()
    }

    /// Runs an indexer on host tensors, and waits.
    pub fn indexer_staged(&self, indexer: &Indexer<View<'_>>, out: ViewMut<'_>) -> Result<()> {
        indexer.check_output(&out)?;
        let (mut inputs, mut outputs) = (Uploads::new(self), Downloads::new(self));
        let plan = Plan::indexer(self.card(), &inputs.indexer(indexer)?, outputs.add(out)?)?;
        // SAFETY: the plan names only `inputs` and `outputs`.
        unsafe { self.run_and_wait(&plan) }?;
        outputs.finish()
    }

    /// Merges host tensors, and waits.
    pub fn merge_staged(&self, merge: &Merge<'_, View<'_>>, out: ViewMut<'_>, lse: Option<&mut [f32]>) -> Result<()> {
        merge.check_outputs(&out, lse.as_deref())?;
        let (mut inputs, mut outputs) = (Uploads::new(self), Downloads::new(self));
        let (parts, (out, lse)) = (inputs.parts(merge)?, outputs.result(out, lse)?);
        let plan = Plan::merge(self.card(), &Merge::new(&parts)?, out, lse.map(|lse| lse.address()))?;
        // SAFETY: the plan names only `inputs` and `outputs`.
        unsafe { self.run_and_wait(&plan) }?;
        outputs.finish()
    }

    /// # Safety
    /// The plan's tensors must be allocated, and used by nothing else.
    unsafe fn run_and_wait(&self, plan: &Plan) -> Result<()> {
        let stream = self.stream()?;
        // SAFETY: the caller's promise; the stream is ours.
        unsafe { self.launch(plan, stream.as_stream(), None) }.and(stream.synchronize())
    }
}
