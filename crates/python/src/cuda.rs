//! Work on tensors in a GPU's memory, queued on PyTorch's current stream.

use heedful::DType;
use heedful::cuda::{Gpu, Plan, Stream, Workspace};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::library::{Place, Torch};
use crate::options::Target;

pub(crate) struct Queue<'py> {
    py: Python<'py>,
    torch: &'static Torch,
    ordinal: usize,
    stream: Stream,
    gpu: Gpu,
}

impl<'py> Queue<'py> {
    pub(crate) fn open(py: Python<'py>, target: &Target, ordinal: usize) -> PyResult<Self> {
        let (place, name) = (Place::Cuda(ordinal), &*target.device);
        if !matches!(name, "auto" | "cuda") && name != place.to_string() {
            return Err(PyValueError::new_err(format!(
                "device is '{name}' but the arrays are on {place}; move them first, or leave device out"
            )));
        }
        let (torch, gpu) = (Torch::for_gpu(py)?, Gpu::open(ordinal).or_raise()?);
        let stream = Stream::from_raw(torch.current_stream(py, ordinal)?);
        // SAFETY: PyTorch's current stream is live, and so is its context throughout a call.
        Ok(Self { py, torch, ordinal, stream, gpu: unsafe { gpu.for_stream(stream) }.or_raise()? })
    }

    /// Launches a plan, with a workspace from PyTorch's allocator.
    ///
    /// # Safety
    /// The plan's tensors must be memory of this GPU which stays valid for work queued now on the current stream.
    pub(crate) unsafe fn launch(&self, plan: impl FnOnce(&Gpu) -> heedful::Result<Plan>) -> PyResult<()> {
        let plan = plan(&self.gpu).or_raise()?;
        let bytes = plan.workspace_bytes();
        let floats = [bytes.div_ceil(DType::F32.size())];
        let scratch =
            (bytes > 0).then(|| self.torch.allocate_on(self.py, self.ordinal, DType::F32, &floats)).transpose()?;
        let workspace = scratch.as_ref().map(|&(_, address)| Workspace { address, bytes });
        // SAFETY: the caller's promise; PyTorch reuses the workspace only for later work on this stream.
        self.queue(|gpu, stream| unsafe { gpu.launch(&plan, stream, workspace) })
    }

    /// Runs `work` without the GIL: a launch waits when its kernel is not compiled yet, or the stream's queue is full.
    pub(crate) fn queue(&self, work: impl FnOnce(&Gpu, Stream) -> heedful::Result<()> + Send) -> PyResult<()> {
        let (gpu, stream) = (&self.gpu, self.stream);
        self.py.detach(|| work(gpu, stream)).or_raise()
    }
}
