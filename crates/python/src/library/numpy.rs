//! NumPy's arrays, read through `__array_struct__`, which unlike DLPack and buffers also serves bfloat16.

use std::ffi::{c_char, c_int, c_void};

use heedful::DType;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyString, PyTuple, PyType};

use super::dtypes::{self, DTYPES};
use super::{AnyRank, Argument, Array, Library, PerAxis, Place, once_imported};

/// NumPy's `PyArrayInterface`, which is the same in all its versions.
#[derive(Clone, Copy)]
#[repr(C)]
struct Interface {
    two: c_int,
    rank: c_int,
    kind: c_char,
    element_bytes: c_int,
    flags: c_int,
    shape: *const isize,
    byte_strides: *const isize,
    data: *const c_void,
}

impl Interface {
    const ALIGNED: c_int = 0x100;
    const NATIVE_ORDER: c_int = 0x200;

    fn address(&self) -> u64 {
        self.data.expose_provenance() as u64
    }
}

pub(super) struct NumPy {
    ndarray: Py<PyAny>,
    /// The getter of `ndarray.__array_struct__`, which no subclass can replace.
    interface: Py<PyAny>,
    empty: Py<PyAny>,
}

impl NumPy {
    pub(super) fn get(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        static NUMPY: PyOnceLock<NumPy> = PyOnceLock::new();
        once_imported(py, &NUMPY, "numpy", |numpy| {
            let ndarray = numpy.getattr("ndarray")?;
            let interface = ndarray.getattr("__array_struct__")?.getattr("__get__")?.unbind();
            Ok(Self { ndarray: ndarray.unbind(), interface, empty: numpy.getattr("empty")?.unbind() })
        })
    }

    /// The capsule owns the shape and the strides.
    fn interface<'py>(&self, array: &Bound<'py, PyAny>) -> PyResult<(Interface, Bound<'py, PyCapsule>)> {
        let capsule = self.interface.bind(array.py()).call1((array,))?.cast_into::<PyCapsule>()?;
        // SAFETY: that is what NumPy puts in this capsule.
        Ok((unsafe { capsule.pointer_checked(None)?.cast::<Interface>().read() }, capsule))
    }

    fn empty<'py>(&self, shape: &[usize], dtype: &Bound<'py, PyAny>) -> PyResult<(Bound<'py, PyAny>, u64)> {
        let py = dtype.py();
        let array = self.empty.bind(py).call1((PyTuple::new(py, shape)?, dtype))?;
        let address = self.interface(&array)?.0.address();
        Ok((array, address))
    }

    fn is_masked(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        Ok(!object.get_type().is(&self.ndarray)
            && object.is_instance(&object.py().import("numpy.ma")?.getattr("MaskedArray")?)?)
    }
}

impl Library for NumPy {
    fn owns(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        object.is_instance(self.ndarray.bind(object.py()))
    }

    fn locate<'py>(&self, argument: Argument<'_, 'py>) -> PyResult<Array<'py>> {
        let Argument { name, object, .. } = argument;
        if self.is_masked(object)? {
            return Err(PyTypeError::new_err(format!(
                "{name} is a masked array, whose mask would be ignored; pass {name}.filled(value)"
            )));
        }
        let (interface, _capsule) = self.interface(object)?;
        let dtype = dtype(argument, &interface)?;
        if interface.flags & Interface::ALIGNED == 0 {
            return Err(PyValueError::new_err(format!(
                "{name}'s elements are not aligned to their {} bytes; pass {name}.copy()",
                dtype.size()
            )));
        }
        let (mut shape, mut strides) = (PerAxis::new(), PerAxis::new());
        for axis in 0..interface.rank as usize {
            // SAFETY: both have an entry for each axis, and the capsule is live.
            let (size, bytes) = unsafe { (*interface.shape.add(axis), *interface.byte_strides.add(axis)) };
            shape.push(size as usize);
            strides.push(bytes / dtype.size() as isize);
        }
        let layout = AnyRank { dtype, shape, strides };
        Ok(Array { object: object.clone(), place: Place::Host, address: interface.address(), layout, loan: None })
    }

    fn begin_writing(&self, argument: Argument<'_, '_>, _array: &Array<'_>) -> PyResult<()> {
        let py = argument.object.py();
        if !argument.object.getattr(intern!(py, "flags"))?.getattr(intern!(py, "writeable"))?.is_truthy()? {
            return Err(argument.read_only());
        }
        Ok(())
    }

    fn allocate<'py>(&self, like: &Array<'py>, dtype: DType, shape: &[usize]) -> PyResult<(Bound<'py, PyAny>, u64)> {
        let py = like.object.py();
        // NumPy knows bfloat16 only as an extension's dtype, so an input's own is the surest name for it.
        let dtype = if dtype == like.layout.dtype {
            like.object.getattr(intern!(py, "dtype"))?
        } else {
            PyString::new(py, DTYPES[dtypes::row(dtype)].name).into_any()
        };
        self.empty(shape, &dtype)
    }

    fn allocate_indices<'py>(&self, like: &Array<'py>, shape: &[usize]) -> PyResult<(Bound<'py, PyAny>, u64)> {
        let py = like.object.py();
        self.empty(shape, intern!(py, "int64"))
    }
}

fn dtype(argument: Argument<'_, '_>, interface: &Interface) -> PyResult<DType> {
    let Argument { name, object, .. } = argument;
    let py = object.py();
    let given = object.getattr(intern!(py, "dtype"))?;
    let scalar = given.getattr(intern!(py, "type"))?.cast::<PyType>()?.name()?;
    // Windows has two types of 32 bits, and NumPy 1 spells its bool with an underscore.
    let scalar = match scalar.to_str()? {
        "intc" => "int32",
        "bool_" => "bool",
        other => other,
    };
    let dtype =
        argument.accepted(|known| known.name == scalar && known.dtype.size() == interface.element_bytes as usize);
    let dtype = dtype.ok_or_else(|| argument.wrong_dtype(&given))?;
    if interface.flags & Interface::NATIVE_ORDER == 0 {
        return Err(PyTypeError::new_err(format!(
            "{name} is not in this machine's byte order; pass {name}.astype({name}.dtype.newbyteorder())"
        )));
    }
    Ok(dtype)
}
