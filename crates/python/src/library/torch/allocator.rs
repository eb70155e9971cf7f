//! New tensors, from PyTorch's allocators.

use heedful::Error;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyTuple};

use crate::library::{PerAxis, Place};

/// The functions with which Inductor's code allocates. They pass the dispatcher by, which is most of `torch.empty`.
pub(super) struct Allocator {
    on_host: Py<PyAny>,
    on_current_gpu: Py<PyAny>,
    /// Absent from builds without CUDA.
    current_gpu: Option<Py<PyAny>>,
    on_any_gpu: Py<PyAny>,
}

impl Allocator {
    pub(super) fn find(torch: &Bound<'_, PyAny>) -> PyResult<Self> {
        let core = torch.getattr("_C")?;
        let direct = core.getattr("_dynamo")?.getattr("guards")?;
        Ok(Self {
            on_host: direct.getattr("_empty_strided_cpu")?.unbind(),
            on_current_gpu: direct.getattr("_empty_strided_cuda")?.unbind(),
            current_gpu: core.getattr_opt("_cuda_getDevice")?.map(Bound::unbind),
            on_any_gpu: torch.getattr("empty_strided")?.unbind(),
        })
    }

    /// A plain tensor whose elements are uninitialised.
    pub(super) fn empty<'py>(
        &self,
        place: Place,
        dtype: &Bound<'py, PyAny>,
        shape: &[usize],
        strides: &[isize],
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = dtype.py();
        let (shape, strides) = (PyTuple::new(py, shape)?, PyTuple::new(py, strides)?);
        match place {
            Place::Host => self.on_host.bind(py).call1((shape, strides, dtype)),
            Place::Cuda(ordinal) if self.is_current(py, ordinal)? => {
                self.on_current_gpu.bind(py).call1((shape, strides, dtype))
            }
            Place::Cuda(ordinal) => {
                let options = [(intern!(py, "dtype"), dtype)].into_py_dict(py)?;
                options.set_item(intern!(py, "device"), ordinal)?;
                self.on_any_gpu.bind(py).call((shape, strides), Some(&options))
            }
        }
    }

    fn is_current(&self, py: Python<'_>, ordinal: usize) -> PyResult<bool> {
        self.current_gpu.as_ref().map_or(Ok(false), |current| Ok(current.call0(py)?.extract::<usize>(py)? == ordinal))
    }
}

/// The strides that PyTorch gives a contiguous tensor.
pub(super) fn dense_strides(shape: &[usize]) -> PerAxis<isize> {
    let mut strides = PerAxis::from_elem(1_isize, shape.len());
    let mut next = 1_isize;
    for (stride, &size) in strides.iter_mut().zip(shape).rev() {
        (*stride, next) = (next, next.saturating_mul(size.max(1) as isize));
    }
    strides
}

/// NumPy does so for its own large arrays. With small pages, first touching a result can take longer than computing it.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(super) fn ask_for_huge_pages(address: u64, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = (address as usize).next_multiple_of(HUGE_PAGE);
    let length = (address as usize + bytes).saturating_sub(start) / HUGE_PAGE * HUGE_PAGE;
    #[cfg(target_os = "linux")]
    if length > 0 {
        // SAFETY: the range lies in a live allocation, whose contents this advice leaves alone. A refusal is harmless.
        unsafe { libc::madvise(std::ptr::with_exposed_provenance_mut(start), length, libc::MADV_HUGEPAGE) };
    }
}

/// The CPU allocator raises a bare RuntimeError. CUDA's OutOfMemoryError is what its users catch.
pub(super) fn or_memory_error(py: Python<'_>, error: PyErr, shape: &[usize], element_bytes: usize) -> PyErr {
    if !error.is_instance_of::<PyRuntimeError>(py) || !error.to_string().contains("CPUAllocator") {
        return error;
    }
    let bytes = shape.iter().map(|&size| size as u128).product::<u128>() * element_bytes as u128;
    PyMemoryError::new_err(Error::OutOfMemory { what: "the result", bytes }.to_string())
}
