//! Attention on host tensors: copied to a GPU, computed there, and copied back.

use std::time::Duration;

use heedful_core::{Attention, DeviceView, Layout, Result, Tensor, View, ViewMut, try_filled};

use crate::{Buffer, Gpu, OwnedStream, Plan, Step, Workspace};

/// A call whose tensors are on the GPU and whose kernels are compiled, ready to run any number of times.
#[derive(Debug)]
pub struct Staged<'a> {
    gpu: Gpu,
    attention: Attention<View<'a>>,
    plan: Plan,
    stream: OwnedStream,
    out: Buffer,
    lse: Buffer,
    workspace: Buffer,
    _inputs: [Buffer; 3],
}

impl<'a> Staged<'a> {
    /// Copies the inputs to `gpu`.
    pub fn new(gpu: &Gpu, attention: &Attention<View<'a>>) -> Result<Self> {
        let problem = attention.problem();
        gpu.card().check_supports(problem)?;
        let ((q, q_buffer), (k, k_buffer)) = (upload(gpu, attention.q())?, upload(gpu, attention.k())?);
        let (v, v_buffer) = upload(gpu, attention.v())?;
        let out_layout = Layout::contiguous(problem.dtype(), problem.out_shape())?;
        let (out, lse) =
            (gpu.alloc(out_layout.len() * size_of::<u16>())?, gpu.alloc(problem.rows() * size_of::<f32>())?);

        let on_gpu = Attention::new(q, k, v, problem.options())?;
        let plan = gpu.plan(&on_gpu, DeviceView::new(out.address(), out_layout)?, Some(lse.address()))?;
        let workspace = gpu.alloc(plan.workspace_bytes())?;
        for step in plan.steps(workspace.address()) {
            if let Step::Launch { variant, .. } = step {
                gpu.function(variant)?;
            }
        }
        let (stream, _inputs) = (gpu.stream()?, [q_buffer, k_buffer, v_buffer]);
        Ok(Self { gpu: gpu.clone(), attention: *attention, plan, stream, out, lse, workspace, _inputs })
    }

    /// What will run.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Runs the call `times` times in a row, waits, and returns how long the GPU took for each on average.
    pub fn run(&mut self, times: u32) -> Result<Duration> {
        let workspace = Workspace { address: self.workspace.address(), bytes: self.workspace.bytes() };
        let start = self.stream.event()?;
        for _ in 0..times {
            // SAFETY: we own the stream and every buffer, and freeing one waits for the GPU.
            unsafe { self.gpu.launch(&self.plan, self.stream.as_stream(), Some(workspace)) }?;
        }
        Ok(self.stream.event()?.since(&start)? / times.max(1))
    }

    /// Copies the result of the last [`run`](Self::run) to the host.
    pub fn read(&self, mut out: ViewMut<'_>, lse: Option<&mut [f32]>) -> Result<()> {
        self.attention.check_outputs(&out, lse.as_deref())?;
        let (layout, first) = (*out.layout(), out.as_mut_ptr().cast::<u16>());
        if layout.is_empty() {
            return Ok(());
        }
        if layout == Layout::contiguous(layout.dtype(), layout.shape())? {
            // SAFETY: a contiguous view is exactly these elements, and we hold it exclusively.
            self.out.download(unsafe { std::slice::from_raw_parts_mut(first, layout.len()) })?;
        } else {
            let mut dense = try_filled("a dense copy of the output", 0u16, layout.len())?;
            self.out.download(&mut dense)?;
            // SAFETY: each offset is that of an element of the view.
            offsets(layout).zip(dense).for_each(|(offset, bits)| unsafe { first.offset(offset).write(bits) });
        }
        lse.map_or(Ok(()), |lse| self.lse.download(lse))
    }
}

/// Uploads a tensor as it lies if it has no gaps, and gathered if it has.
pub(crate) fn upload(gpu: &Gpu, tensor: &View<'_>) -> Result<(DeviceView, Buffer)> {
    if tensor.layout().dtype().size() == 2 { upload_as::<u16>(gpu, tensor) } else { upload_as::<u32>(gpu, tensor) }
}

/// `T` has the size of the tensor's elements.
fn upload_as<T: bytemuck::Pod>(gpu: &Gpu, tensor: &View<'_>) -> Result<(DeviceView, Buffer)> {
    let (layout, first) = (*tensor.layout(), tensor.as_ptr().cast::<T>());
    let span = layout.span();
    if !layout.is_empty() && is_gapless(&layout) {
        // SAFETY: with no gaps, the span is exactly the view's elements.
        let buffer = gpu.upload(unsafe { std::slice::from_raw_parts(first.offset(span.start), span.len()) })?;
        let address = buffer.address() + (span.start.unsigned_abs() * size_of::<T>()) as u64;
        return Ok((DeviceView::new(address, layout)?, buffer));
    }
    let mut dense = try_filled("a dense copy of an input", T::zeroed(), layout.len())?;
    // SAFETY: each offset is that of an element of the view.
    dense.iter_mut().zip(offsets(layout)).for_each(|(bits, offset)| *bits = unsafe { first.offset(offset).read() });
    let buffer = gpu.upload(&dense)?;
    Ok((DeviceView::new(buffer.address(), Layout::contiguous(layout.dtype(), layout.shape())?)?, buffer))
}

fn is_gapless(layout: &Layout) -> bool {
    let mut axes: Vec<_> = layout.strides().map(isize::unsigned_abs).into_iter().zip(layout.shape()).collect();
    axes.sort_unstable();
    let extend = |covered: usize, (stride, size): (usize, usize)| {
        (size == 1 || stride <= covered).then(|| covered + stride * (size - 1))
    };
    axes.into_iter().try_fold(1, extend).is_some()
}

/// The offset of each element, last axis fastest.
fn offsets(layout: Layout) -> impl Iterator<Item = isize> {
    let [_, length, heads, dim] = layout.shape();
    (0..layout.len() / dim.max(1)).flat_map(move |row| {
        (0..dim).map(move |channel| layout.offset([row / heads / length, row / heads % length, row % heads, channel]))
    })
}
