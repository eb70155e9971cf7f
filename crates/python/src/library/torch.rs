//! PyTorch's tensors.
//!
//! Writing through a pointer is invisible to PyTorch, so whatever relies on seeing each operation (tracing, tangents,
//! tensors that only stand for values) is refused here. The package sends what autograd must see through operators.

mod allocator;
mod reading;
pub(crate) mod shortcuts;
mod storage;

use std::ffi::c_void;
use std::num::NonZeroUsize;

use heedful::DType;
use pyo3::exceptions::{PyNotImplementedError, PyRuntimeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyTuple};

use self::allocator::{Allocator, ask_for_huge_pages, dense_strides, or_memory_error};
use self::reading::{Reader, not_plain};
use self::storage::Storages;
use super::dtypes::{self, DTYPES};
use super::{Argument, Array, Event, Library, Place, once_imported};

pub(crate) struct Torch {
    module: Py<PyAny>,
    tensor: Py<PyAny>,
    strided: Py<PyAny>,
    /// In the order of [`DTYPES`].
    dtypes: Vec<Py<PyAny>>,
    allocator: Allocator,
    reader: Option<Reader>,
    storages: Storages,
    forward_ad: Py<PyAny>,
    profiler: Py<PyAny>,
    event: Py<PyAny>,
    is_deterministic: Py<PyAny>,
    is_tracing: Py<PyAny>,
    threads: Py<PyAny>,
    increment_version: Py<PyAny>,
    /// Private, and absent from builds without CUDA. It saves making a `torch.cuda.Stream`, which takes microseconds.
    raw_stream: Option<Py<PyAny>>,
    /// ROCm builds call AMD's GPUs "cuda".
    is_rocm: bool,
}

impl Torch {
    /// The library of every array that is on a GPU.
    pub(crate) fn for_gpu(py: Python<'_>) -> PyResult<&'static Self> {
        Self::get(py)?.ok_or_else(|| PyRuntimeError::new_err("arrays on a GPU must be PyTorch's"))
    }

    pub(crate) fn get(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        once_imported(py, &TORCH, "torch", |torch| {
            let find = |path: &str| path.split('.').try_fold(torch.clone(), |at, name| at.getattr(name));
            let keep = |path: &str| find(path).map(Bound::unbind);
            Ok(Self {
                module: torch.clone().unbind(),
                tensor: keep("Tensor")?,
                strided: keep("strided")?,
                dtypes: DTYPES.iter().map(|known| keep(known.name)).collect::<PyResult<_>>()?,
                allocator: Allocator::find(torch)?,
                reader: Reader::find(&find("Tensor")?),
                storages: Storages::find(torch)?,
                forward_ad: keep("autograd.forward_ad")?,
                profiler: keep("autograd.profiler")?,
                event: keep("_C._profiler._RecordFunctionFast")?,
                is_deterministic: keep("_C._get_deterministic_algorithms")?,
                is_tracing: keep("_C._is_tracing").or_else(|_| keep("jit.is_tracing"))?,
                threads: keep("get_num_threads")?,
                increment_version: keep("autograd.graph.increment_version")?,
                raw_stream: keep("_C._cuda_getCurrentRawStream").ok(),
                is_rocm: !find("version.hip")?.is_none(),
            })
        })
    }

    /// The `CUstream` that PyTorch would use now on that GPU.
    pub(crate) fn current_stream(&self, py: Python<'_>, ordinal: usize) -> PyResult<*mut c_void> {
        let handle = match &self.raw_stream {
            Some(raw_stream) => raw_stream.bind(py).call1((ordinal,))?,
            None => self
                .module
                .bind(py)
                .getattr("cuda")?
                .call_method1("current_stream", (ordinal,))?
                .getattr("cuda_stream")?,
        };
        Ok(std::ptr::with_exposed_provenance_mut(handle.extract()?))
    }

    /// A dense tensor on a GPU, and its address. Once dropped, it is reused only by later work on the current stream.
    pub(crate) fn allocate_on<'py>(
        &self,
        py: Python<'py>,
        ordinal: usize,
        dtype: DType,
        shape: &[usize],
    ) -> PyResult<(Bound<'py, PyAny>, u64)> {
        let dtype = self.dtype_object(py, dtype);
        self.with_address(self.allocator.empty(Place::Cuda(ordinal), dtype, shape, &dense_strides(shape))?)
    }

    /// A tensor of `like`'s place and class, and its address. Its strides must leave no gap.
    fn allocate_like<'py>(
        &self,
        like: &Array<'py>,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> PyResult<(Bound<'py, PyAny>, u64)> {
        let py = like.object.py();
        let torch_dtype = self.dtype_object(py, dtype);
        let new = if self.is_plain(&like.object) {
            self.allocator.empty(like.place, torch_dtype, shape, strides)
        } else {
            let options = [(intern!(py, "dtype"), torch_dtype)].into_py_dict(py)?;
            like.object.call_method(intern!(py, "new_empty_strided"), (shape, strides), Some(&options))
        };
        let (new, address) =
            self.with_address(new.map_err(|error| or_memory_error(py, error, shape, dtype.size()))?)?;
        if like.place == Place::Host {
            ask_for_huge_pages(address, shape.iter().product::<usize>() * dtype.size());
        }
        Ok((new, address))
    }

    /// Whether this is a `Tensor`, and of no subclass.
    fn is_plain(&self, object: &Bound<'_, PyAny>) -> bool {
        object.get_type_ptr().cast() == self.tensor.as_ptr()
    }

    fn dtype_object<'py>(&self, py: Python<'py>, dtype: DType) -> &Bound<'py, PyAny> {
        self.dtypes[dtypes::row(dtype)].bind(py)
    }

    fn with_address<'py>(&self, new: Bound<'py, PyAny>) -> PyResult<(Bound<'py, PyAny>, u64)> {
        // Under a mode such as FakeTensorMode, even a real tensor begets one with no memory.
        self.check_class(Argument::floats("the result", &new))?;
        let address = self.address(&new)?;
        Ok((new, address))
    }
}

impl Library for Torch {
    fn owns(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        object.is_instance(self.tensor.bind(object.py()))
    }

    fn locate<'py>(&self, argument: Argument<'_, 'py>) -> PyResult<Array<'py>> {
        let object = argument.object;
        self.check_class(argument)?;
        let array = self.read_at_once(argument).map_or_else(|| self.read_attributes(argument), Ok)?;
        self.storages.check(argument, &array)?;
        if object.call_method0(intern!(object.py(), "is_neg"))?.is_truthy()? {
            return self.locate(Argument { object: &object.call_method0("resolve_neg")?, ..argument });
        }
        Ok(array)
    }

    fn check_untraced(&self, py: Python<'_>) -> PyResult<()> {
        if self.is_tracing.bind(py).call0()?.is_truthy()? {
            return Err(PyNotImplementedError::new_err(
                "torch.jit.trace cannot record Heedful's kernels; call it outside the traced function",
            ));
        }
        Ok(())
    }

    fn may_have_tangents(&self, py: Python<'_>) -> PyResult<bool> {
        // The private level only saves the public question, which is slower.
        let level = self.forward_ad.bind(py).getattr_opt(intern!(py, "_current_level"))?;
        Ok(level.is_none_or(|level| !level.extract().is_ok_and(|level: i64| level < 0)))
    }

    fn check_no_tangent(&self, Argument { name, object, .. }: Argument<'_, '_>) -> PyResult<()> {
        if !self.forward_ad.bind(object.py()).call_method1("unpack_dual", (object,))?.get_item(1)?.is_none() {
            return Err(PyNotImplementedError::new_err(format!(
                "{name} carries a tangent, but Heedful has no forward-mode derivative; pass {name}.detach()"
            )));
        }
        Ok(())
    }

    fn announce<'py>(&self, name: &str, inputs: &[&Bound<'py, PyAny>]) -> PyResult<Option<Event<'py>>> {
        let py = inputs[0].py();
        if !self.profiler.bind(py).getattr(intern!(py, "_is_profiler_enabled"))?.is_truthy()? {
            return Ok(None);
        }
        Event::enter(self.event.bind(py).call1((name, inputs))?).map(Some)
    }

    fn begin_writing(&self, argument: Argument<'_, '_>, array: &Array<'_>) -> PyResult<()> {
        let (name, py) = (argument.name, argument.object.py());
        // What was located is a copy.
        if !array.object.is(argument.object) {
            return Err(not_plain(name, "a negated view", &format!("write into {name}.resolve_neg()")));
        }
        // As any in-place operation does, so that autograd notices if it has saved the old values.
        if !argument.object.call_method0(intern!(py, "is_inference"))?.is_truthy()? {
            self.increment_version.bind(py).call1((argument.object,))?;
        }
        Ok(())
    }

    fn allocate<'py>(&self, like: &Array<'py>, dtype: DType, shape: &[usize]) -> PyResult<(Bound<'py, PyAny>, u64)> {
        self.allocate_like(like, dtype, shape, &dense_strides(shape))
    }

    fn allocate_strided<'py>(
        &self,
        like: &Array<'py>,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> PyResult<Option<(Bound<'py, PyAny>, u64)>> {
        self.allocate_like(like, dtype, shape, strides).map(Some)
    }

    fn allocate_indices<'py>(&self, like: &Array<'py>, shape: &[usize]) -> PyResult<(Bound<'py, PyAny>, u64)> {
        let py = like.object.py();
        let torch = self.module.bind(py);
        let options = [(intern!(py, "dtype"), torch.getattr(intern!(py, "int64"))?)].into_py_dict(py)?;
        options.set_item(intern!(py, "device"), like.place.to_string())?;
        let new = torch.call_method(intern!(py, "empty"), (PyTuple::new(py, shape)?,), Some(&options));
        self.with_address(new.map_err(|error| or_memory_error(py, error, shape, size_of::<i64>()))?)
    }

    fn threads(&self, py: Python<'_>) -> PyResult<Option<NonZeroUsize>> {
        Ok(NonZeroUsize::new(self.threads.bind(py).call0()?.extract::<u32>()? as usize))
    }

    fn is_deterministic(&self, py: Python<'_>) -> PyResult<bool> {
        self.is_deterministic.bind(py).call0()?.is_truthy()
    }
}
