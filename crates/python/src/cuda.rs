//! Attention on tensors in a GPU's memory, queued on PyTorch's current stream.

use heedful::cuda::{DeviceView, Gpu, Stream, Workspace};
use heedful::{Attention, DType, Options};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::call::Tensors;
use crate::error::OrRaise;
use crate::library::{Place, Torch};

/// # Safety
/// `tensors` must describe memory of that GPU which stays valid for work queued now on PyTorch's current stream.
pub(crate) unsafe fn forward(
    py: Python<'_>,
    tensors: &Tensors,
    options: Options,
    device_name: &str,
    ordinal: usize,
) -> PyResult<()> {
    let place = Place::Cuda(ordinal);
    if !matches!(device_name, "auto" | "cuda") && device_name != place.to_string() {
        return Err(PyValueError::new_err(format!(
            "device is '{device_name}' but the arrays are on {place}; move them first, or leave device out"
        )));
    }
    let [q, k, v] = tensors.inputs.map(|(address, layout)| DeviceView::new(address, layout).or_raise());
    let attention = Attention::new(q?, k?, v?, options).or_raise()?;
    let out = DeviceView::new(tensors.out.0, tensors.out.1).or_raise()?;

    let gpu = Gpu::open(ordinal).or_raise()?;
    let plan = gpu.plan(&attention, out, tensors.lse).or_raise()?;
    let torch = Torch::get(py)?.ok_or_else(|| PyRuntimeError::new_err("arrays on a GPU must be PyTorch's"))?;
    let bytes = plan.workspace_bytes();
    let floats = bytes.div_ceil(DType::F32.size());
    let scratch = (bytes > 0).then(|| torch.allocate_on(py, ordinal, DType::F32, &[floats])).transpose()?;
    let workspace = scratch.as_ref().map(|&(_, address)| Workspace { address, bytes });
    let stream = Stream::from_raw(torch.current_stream(py, ordinal)?);
    // A launch waits when its kernel is not compiled yet, or the stream's queue is full.
    // SAFETY: the caller's promise; PyTorch works in the primary context, and reuses the workspace only for later work
    // on this stream.
    py.detach(|| unsafe { gpu.launch(&plan, stream, workspace) }).or_raise()
}
