//! Where a tensor's elements are: from DLPack's table of C functions, or else from its attributes.

use std::ffi::{c_int, c_void};

use dlpark::ffi::{DLDeviceType, DLPACK_MAJOR_VERSION, DLPackExchangeAPI, DLPackExchangeAPIHeader, DLTensor};
use heedful::DType;
use pyo3::exceptions::{PyNotImplementedError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::Torch;
use crate::error::type_name;
use crate::library::{AnyRank, Argument, Array, PerAxis, Place};

/// The function of DLPack's table that describes a tensor and borrows nothing.
#[derive(Clone, Copy)]
pub(super) struct Reader(unsafe extern "C" fn(*mut c_void, *mut DLTensor) -> c_int);

impl Reader {
    pub(super) fn find(class: &Bound<'_, PyAny>) -> Option<Self> {
        let capsule = class.getattr("__dlpack_c_exchange_api__").ok()?.cast_into::<PyCapsule>().ok()?;
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
        // SAFETY: the table lasts as long as the process, and its header says which version the rest has.
        unsafe {
            let is_known = table.cast::<DLPackExchangeAPIHeader>().as_ref().version.major == DLPACK_MAJOR_VERSION;
            is_known.then(|| table.cast::<DLPackExchangeAPI>().as_ref().dltensor_from_py_object_no_sync)?.map(Self)
        }
    }
}

impl Torch {
    /// What the result points to lasts until Python runs again.
    #[inline]
    fn describe(&self, tensor: &Bound<'_, PyAny>) -> Option<DLTensor> {
        let (Reader(read), mut described) = (self.reader?, DLTensor::default());
        // SAFETY: both objects are live and the GIL is held. Unlike `isinstance`, this check is not fooled by a proxy.
        unsafe {
            if pyo3::ffi::PyObject_TypeCheck(tensor.as_ptr(), self.tensor.as_ptr().cast()) == 0 {
                return None;
            }
            if read(tensor.as_ptr().cast(), &mut described) != 0 {
                pyo3::ffi::PyErr_Clear();
                return None;
            }
        }
        Some(described)
    }

    /// A plain tensor, in one call where its attributes take nine. Those would be a fifth of a step of decoding.
    #[inline]
    pub(super) fn read_at_once<'py>(&self, argument: Argument<'_, 'py>) -> Option<Array<'py>> {
        let tensor = self.describe(argument.object)?;
        let place = match tensor.device.device_type {
            DLDeviceType::CPU => Place::Host,
            DLDeviceType::CUDA => Place::Cuda(tensor.device.device_id as usize),
            _ => return None,
        };
        let dtype = argument.accepted(|known| tensor.dtype.matches(known.dlpack))?;
        let rank = usize::try_from(tensor.ndim).ok().filter(|&rank| rank == 0 || !tensor.strides.is_null())?;
        let (mut shape, mut strides) = (PerAxis::from_elem(0, rank), PerAxis::from_elem(0, rank));
        for (axis, (size, stride)) in shape.iter_mut().zip(&mut strides).enumerate() {
            // SAFETY: DLPack gives both arrays an entry for each axis.
            (*size, *stride) = unsafe { (*tensor.shape.add(axis) as usize, *tensor.strides.add(axis) as isize) };
        }
        let (object, layout) = (argument.object.clone(), AnyRank { dtype, shape, strides });
        Some(Array { object, place, address: address_of(&tensor), layout, loan: None })
    }

    pub(super) fn address(&self, tensor: &Bound<'_, PyAny>) -> PyResult<u64> {
        match self.describe(tensor) {
            Some(tensor) => Ok(address_of(&tensor)),
            None => tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract(),
        }
    }

    /// Refuses a subclass that runs its own operations. Others, such as `Parameter`, are memory like any tensor.
    pub(super) fn check_class(&self, Argument { name, object, .. }: Argument<'_, '_>) -> PyResult<()> {
        let (py, hook) = (object.py(), intern!(object.py(), "__torch_dispatch__"));
        if self.is_plain(object) || object.get_type().getattr(hook)?.is(self.tensor.getattr(py, hook)?) {
            return Ok(());
        }
        Err(not_plain(name, &format!("a {}", type_name(object)), "pass the torch.Tensor that holds its values"))
    }

    fn check_strided(&self, argument: Argument<'_, '_>) -> PyResult<()> {
        let Argument { name, object, .. } = argument;
        let py = object.py();
        if object.getattr(intern!(py, "is_nested"))?.is_truthy()? {
            return Err(not_plain(name, "a nested tensor", "pass its values, and its offsets as cu_seqlens"));
        }
        let layout = object.getattr(intern!(py, "layout"))?;
        if !layout.is(&self.strided) {
            return Err(not_plain(name, &format!("a {layout} tensor"), &format!("pass {name}.to_dense()")));
        }
        Ok(())
    }

    /// Slower than [`read_at_once`](Self::read_at_once), but it says what is wrong, and serves older versions.
    pub(super) fn read_attributes<'py>(&self, argument: Argument<'_, 'py>) -> PyResult<Array<'py>> {
        let (Argument { name, object, .. }, py) = (argument, argument.object.py());
        self.check_strided(argument)?;
        let (place, dtype) = (self.place(argument)?, self.dtype(argument)?);
        let shape = object.getattr(intern!(py, "shape"))?.extract::<Vec<_>>()?.into();
        let strides = object.call_method0(intern!(py, "stride"))?.extract::<Vec<_>>()?.into();
        let layout = AnyRank { dtype, shape, strides };
        let Ok(address) = object.call_method0(intern!(py, "data_ptr")) else {
            return Err(not_plain(name, "a tensor with no storage", "call Heedful outside torch.func's transforms"));
        };
        Ok(Array { object: object.clone(), place, address: address.extract()?, layout, loan: None })
    }

    fn place(&self, Argument { name, object, .. }: Argument<'_, '_>) -> PyResult<Place> {
        let py = object.py();
        if object.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            return Ok(Place::Host);
        }
        if object.getattr(intern!(py, "is_cuda"))?.is_truthy()? && !self.is_rocm {
            return Ok(Place::Cuda(object.call_method0(intern!(py, "get_device"))?.extract()?));
        }
        let device = object.getattr("device")?;
        let other = if device.getattr("type")?.eq("mps")? { ", or use heedful.compat.mps_flash_attn" } else { "" };
        let message = format!("{name} is on {device}; move it to the CPU or to an NVIDIA GPU{other}");
        Err(PyNotImplementedError::new_err(message))
    }

    fn dtype(&self, argument: Argument<'_, '_>) -> PyResult<DType> {
        let given = argument.object.getattr(intern!(argument.object.py(), "dtype"))?;
        let dtype = argument.accepted(|known| given.is(self.dtype_object(given.py(), known.dtype)));
        dtype.ok_or_else(|| argument.wrong_dtype(given))
    }
}

fn address_of(tensor: &DLTensor) -> u64 {
    (tensor.data.expose_provenance() as u64).wrapping_add(tensor.byte_offset)
}

pub(super) fn not_plain(name: &str, what: &str, remedy: &str) -> PyErr {
    PyTypeError::new_err(format!("{name} is {what}, not plain strided memory; {remedy}"))
}
