//! Whether a tensor's storage holds its elements: sharded training, for one, frees that of tensors that keep their shape.

use std::ffi::c_void;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::library::{Argument, Array};

/// Takes the address of an `at::Tensor`, writes a number, and returns 0 unless it failed.
type Query = unsafe extern "C" fn(*const isize, *mut i64) -> i32;

/// Two functions of PyTorch's stable C interface. Asking in Python makes an object for each new storage, and making
/// and freeing that costs more than all the rest of reading a tensor.
pub(super) struct Storages {
    offset_and_bytes: Option<[Query; 2]>,
}

impl Storages {
    /// Windows does not look for a symbol in the libraries that a module depends on, so there Python is asked.
    pub(super) fn find(torch: &Bound<'_, PyAny>) -> PyResult<Self> {
        let ctypes = torch.py().import("ctypes")?;
        let query = |name: &str| {
            let function = ctypes.call_method1("CDLL", (torch.getattr("_C")?.getattr("__file__")?,))?.getattr(name)?;
            let address = ctypes.call_method1("cast", (function, ctypes.getattr("c_void_p")?))?.getattr("value")?;
            let pointer = std::ptr::with_exposed_provenance::<c_void>(address.extract()?);
            // SAFETY: that is its signature in `aoti_torch/c/shim.h`, and Python never unloads the library.
            PyResult::Ok(unsafe { std::mem::transmute::<*const c_void, Query>(pointer) })
        };
        let [offset, bytes] = ["aoti_torch_get_storage_offset", "aoti_torch_get_storage_size"].map(query);
        Ok(Self { offset_and_bytes: offset.ok().zip(bytes.ok()).map(Into::into) })
    }

    /// `array` must be the strided tensor `argument`, as it was just read.
    pub(super) fn check(&self, Argument { name, .. }: Argument<'_, '_>, array: &Array<'_>) -> PyResult<()> {
        let (Array { address, layout, .. }, [offset, held]) = (array, self.offset_and_bytes(&array.object)?);
        let bytes = |elements: u64| elements.saturating_mul(layout.dtype.size() as u64);
        let is_allocated = *address > bytes(offset);
        // PyTorch has no negative strides.
        let reach = |(&size, &stride): (&usize, &isize)| (size.saturating_sub(1) as u64).saturating_mul(stride as u64);
        let end = layout.shape.iter().zip(&layout.strides).map(reach).fold(offset + 1, u64::saturating_add);
        if layout.shape.contains(&0) || is_allocated && bytes(end) <= held {
            return Ok(());
        }
        Err(PyValueError::new_err(format!(
            "{name}'s storage does not hold its elements, as when it was freed or never filled; pass a tensor with values"
        )))
    }

    fn offset_and_bytes(&self, tensor: &Bound<'_, PyAny>) -> PyResult<[u64; 2]> {
        let py = tensor.py();
        if let Some(queries) = self.offset_and_bytes {
            let (implementation, mut numbers) = (tensor.getattr(intern!(py, "_cdata"))?.extract::<isize>()?, [0; 2]);
            // SAFETY: an `at::Tensor` is one pointer, to the `TensorImpl` that `tensor` keeps alive. These only read it.
            if queries.iter().zip(&mut numbers).all(|(query, number)| unsafe { query(&implementation, number) } == 0) {
                return Ok(numbers.map(i64::cast_unsigned));
            }
        }
        let storage = tensor.call_method0("untyped_storage")?;
        Ok([tensor.call_method0("storage_offset")?.extract()?, storage.call_method0("nbytes")?.extract()?])
    }
}
