//! The array libraries whose memory we borrow.

mod dlpack;
mod export;
mod numpy;
mod torch;

use std::any::Any;
use std::fmt;
use std::num::NonZeroUsize;

use dlpark::python::ImportedDlpack;
use heedful::{DType, Layout};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

pub(crate) use self::torch::Torch;
use crate::error::{OrRaise, type_name};

/// Where an array's memory is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Host,
    Cuda(usize),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => write!(f, "cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// An array's elements, which stay where they are while this lives.
pub(crate) struct Array<'py, L = Layout> {
    pub object: Bound<'py, PyAny>,
    pub place: Place,
    /// Of the element whose indices are all 0.
    pub address: u64,
    /// In the array's own axis order.
    pub layout: L,
    /// What holds the elements, where `object` may not.
    pub loan: Option<ImportedDlpack>,
}

/// A [`Layout`] with any number of axes.
pub(crate) struct AnyRank {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
}

impl<'py> Array<'py, AnyRank> {
    fn with_four_axes(self, argument: Argument<'_, '_>) -> PyResult<Array<'py>> {
        let Self { object, place, address, layout: AnyRank { dtype, shape, strides }, loan } = self;
        let (Ok(sizes), Ok(strides)) = (shape[..].try_into(), strides[..].try_into()) else {
            return Err(argument.wrong_rank(shape.len()));
        };
        Ok(Array { object, place, address, layout: Layout::strided(dtype, sizes, strides).or_raise()?, loan })
    }
}

/// One of the call's arrays, with the name that messages give it.
#[derive(Clone, Copy)]
pub(crate) struct Argument<'a, 'py> {
    pub name: &'static str,
    pub object: &'a Bound<'py, PyAny>,
}

impl Argument<'_, '_> {
    fn wrong_rank(self, rank: usize) -> PyErr {
        PyValueError::new_err(format!(
            "{} has {rank} axes; give it 4 (batch, length, heads, head_dim), of size 1 where it has no batch or heads",
            self.name
        ))
    }

    fn wrong_dtype(self, dtype: impl fmt::Display) -> PyErr {
        PyTypeError::new_err(format!("{} is {dtype}; convert it to float32, float16 or bfloat16", self.name))
    }

    fn read_only(self) -> PyErr {
        PyValueError::new_err(format!("{} is read-only; give an array that can be written", self.name))
    }
}

pub(crate) trait Library: Any {
    fn owns(&self, object: &Bound<'_, PyAny>) -> PyResult<bool>;

    /// Finds the elements of an array that this library [`owns`](Self::owns), or says why they cannot be read.
    fn locate<'py>(&self, argument: Argument<'_, 'py>) -> PyResult<Array<'py, AnyRank>>;

    /// Fails if the library would expect a derivative of what is computed from this array.
    fn check_constant(&self, _argument: Argument<'_, '_>) -> PyResult<()> {
        Ok(())
    }

    /// [`locate`](Self::locate), for one of attention's arrays.
    fn borrow<'py>(&self, argument: Argument<'_, 'py>) -> PyResult<Array<'py>> {
        let array = self.locate(argument)?;
        self.check_constant(argument)?;
        array.with_four_axes(argument)
    }

    /// [`borrow`](Self::borrow), in order to write.
    fn borrow_mut<'py>(&self, argument: Argument<'_, 'py>) -> PyResult<Array<'py>>;

    /// A dense array in the same place as `like`, and the address of its uninitialised elements.
    fn allocate<'py>(&self, like: &Array<'py>, dtype: DType, shape: &[usize]) -> PyResult<(Bound<'py, PyAny>, u64)>;

    /// Like [`allocate`](Self::allocate), for 64-bit integers.
    fn allocate_indices<'py>(&self, like: &Array<'py, AnyRank>, shape: &[usize]) -> PyResult<(Bound<'py, PyAny>, u64)>;

    /// Turns what was allocated, once it is written, into an array of `like`'s kind.
    fn adopt<'py>(&self, _like: &Bound<'py, PyAny>, result: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        Ok(result)
    }

    /// How many threads the library's own work uses, where its users set that.
    fn threads(&self, _py: Python<'_>) -> PyResult<Option<NonZeroUsize>> {
        Ok(None)
    }
}

/// The library that `argument` comes from.
pub(crate) fn of(argument: Argument<'_, '_>) -> PyResult<&'static dyn Library> {
    let Argument { name, object } = argument;
    if let Some(torch) = Torch::get(object.py())?
        && torch.owns(object)?
    {
        return Ok(torch);
    }
    if let Some(numpy) = numpy::NumPy::get(object.py())?
        && numpy.owns(object)?
    {
        return Ok(numpy);
    }
    if dlpack::DlPack.owns(object)? {
        return Ok(&dlpack::DlPack);
    }
    Err(PyTypeError::new_err(format!(
        "{name} is a {}; give a NumPy array, a PyTorch tensor or an array with __dlpack__",
        type_name(object)
    )))
}

/// Whether `argument` comes from `library`. All arrays have DLPack, so that library's `owns` does not settle it.
pub(crate) fn comes_from(library: &dyn Library, argument: Argument<'_, '_>) -> PyResult<bool> {
    Ok((of(argument)? as &dyn Any).type_id() == (library as &dyn Any).type_id())
}

/// Looks into a module once the program has imported it. Until then, no array can come from it.
fn once_imported<T>(
    py: Python<'_>,
    cell: &'static PyOnceLock<T>,
    module: &str,
    look: fn(&Bound<'_, PyAny>) -> PyResult<T>,
) -> PyResult<Option<&'static T>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    if let Some(found) = cell.get(py) {
        return Ok(Some(found));
    }
    if MODULES.import(py, "sys", "modules")?.get_item(module)?.is_none_or(|module| module.is_none()) {
        return Ok(None);
    }
    // Importing waits, if another thread is still running the module's body.
    let found = look(py.import(module)?.as_any())?;
    Ok(Some(cell.get_or_init(py, || found)))
}
