//! Any other library's arrays, by DLPack. Results are ours, and the library adopts them through its `from_dlpack`.
//!
//! DLPack has no way to allocate, so on a GPU the stream and the results are PyTorch's.

use std::ffi::c_void;

use dlpark::DlpackFlags;
use dlpark::ffi::{DLDataType, DLDevice, DLDeviceType};
use dlpark::python::consumer::stream;
use dlpark::python::{DlpackStream, ImportedDlpack, StreamArg, dlpack_device, from_dlpack};
use heedful::DType;
use pyo3::exceptions::{PyBufferError, PyNotImplementedError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;

use super::export::{DTYPES, Export};
use super::{AnyRank, Argument, Array, Library, Place, Torch};
use crate::error::OrRaise;

pub(super) struct DlPack;

impl Library for DlPack {
    fn owns(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        let py = object.py();
        Ok(object.hasattr(intern!(py, "__dlpack__"))? && object.hasattr(intern!(py, "__dlpack_device__"))?)
    }

    fn locate<'py>(&self, argument: Argument<'_, 'py>) -> PyResult<Array<'py, AnyRank>> {
        let place = place(argument)?;
        let loan = import(argument.object, place)?;
        let tensor = loan.validate().map_err(|error| malformed(argument, error))?;
        let Some(&(dtype, _)) = DTYPES.iter().find(|(_, known)| tensor.dtype().matches(*known)) else {
            return Err(argument.wrong_dtype(
                argument
                    .object
                    .getattr_opt("dtype")?
                    .map_or_else(|| format!("of a {}-bit type", tensor.dtype().bits), |dtype| dtype.to_string()),
            ));
        };
        let strides = tensor.strides_or_compact().map_err(|error| malformed(argument, error))?;
        let shape = tensor.shape().iter().map(|&size| size as usize).collect();
        let layout = AnyRank { dtype, shape, strides: strides.iter().map(|&stride| stride as isize).collect() };
        let address = (tensor.data_ptr().expose_provenance() as u64).wrapping_add(tensor.byte_offset());
        Ok(Array { object: argument.object.clone(), place, address, layout, loan: Some(loan) })
    }

    fn borrow_mut<'py>(&self, argument: Argument<'_, 'py>) -> PyResult<Array<'py>> {
        let array = self.borrow(argument)?;
        if array.place != Place::Host {
            return Err(PyNotImplementedError::new_err(format!(
                "{} is on a GPU, where its library cannot be made to wait for the write; take the returned array",
                argument.name
            )));
        }
        let unwritable = DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED;
        if array.loan.as_ref().is_some_and(|loan| loan.flags().intersects(unwritable)) {
            return Err(argument.read_only());
        }
        Ok(array)
    }

    fn allocate<'py>(&self, like: &Array<'py>, dtype: DType, shape: &[usize]) -> PyResult<(Bound<'py, PyAny>, u64)> {
        let py = like.object.py();
        match like.place {
            Place::Host => {
                let (_, dtype) =
                    DTYPES.into_iter().find(|(known, _)| *known == dtype).expect("it came from this table");
                export(py, dtype, shape)
            }
            Place::Cuda(ordinal) => Torch::for_gpu(py)?.allocate_on(py, ordinal, dtype, shape),
        }
    }

    fn allocate_indices<'py>(&self, like: &Array<'py, AnyRank>, shape: &[usize]) -> PyResult<(Bound<'py, PyAny>, u64)> {
        let py = like.object.py();
        match like.place {
            Place::Host => export(py, DLDataType::I64, shape),
            Place::Cuda(_) => Torch::for_gpu(py)?.allocate_indices(like, shape),
        }
    }

    fn adopt<'py>(&self, like: &Bound<'py, PyAny>, result: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let arrays = like.py().import("heedful._arrays")?;
        arrays.call_method1("namespace", (like,))?.call_method1("from_dlpack", (result,))
    }
}

fn export<'py>(py: Python<'py>, dtype: DLDataType, shape: &[usize]) -> PyResult<(Bound<'py, PyAny>, u64)> {
    let export = Export::new(dtype, shape).or_raise()?;
    let address = export.address();
    Ok((Bound::new(py, export)?.into_any(), address))
}

fn place(Argument { name, object }: Argument<'_, '_>) -> PyResult<Place> {
    let device = dlpack_device(object.as_borrowed())?;
    match device.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => Ok(Place::Host),
        DLDeviceType::CUDA => Ok(Place::Cuda(device.device_id as usize)),
        DLDeviceType(other) => Err(PyNotImplementedError::new_err(format!(
            "{name} is on a device of DLPack type {other}; move it to the CPU or to an NVIDIA GPU"
        ))),
    }
}

fn import(object: &Bound<'_, PyAny>, place: Place) -> PyResult<ImportedDlpack> {
    let py = object.py();
    if let Place::Cuda(_) = place {
        Torch::for_gpu(py)?.start_cuda(py)?;
        return from_dlpack(object.as_borrowed(), Some(&CurrentStream), None);
    }
    match from_dlpack(object.as_borrowed(), None, None) {
        // Before DLPack 1.0, `__dlpack__` took no `max_version`.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            from_dlpack(object.call_method0("__dlpack__")?.as_borrowed(), None, None)
        }
        result => result,
    }
}

fn malformed(argument: Argument<'_, '_>, error: dlpark::tensor::Error) -> PyErr {
    PyBufferError::new_err(format!("{} gave a malformed DLPack tensor: {error}", argument.name))
}

/// The stream that the kernel will run on, which the array's library makes wait for its own work.
struct CurrentStream;

// SAFETY: PyTorch's streams live as long as the process.
unsafe impl DlpackStream for CurrentStream {
    fn as_python_arg(&self, py: Python<'_>, device: DLDevice) -> PyResult<StreamArg> {
        let handle: *mut c_void = Torch::for_gpu(py)?.current_stream(py, device.device_id as usize)?;
        Ok(stream::cuda(handle))
    }
}
