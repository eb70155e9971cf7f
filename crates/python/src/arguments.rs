//! The arguments of `heedful.attention` that are not arrays.

use std::num::NonZeroUsize;

use heedful::{Error, Layout};
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::error::OrRaise;

/// The order of the caller's axes.
#[derive(Clone, Copy)]
pub(crate) enum Axes {
    Blhd,
    Bhld,
}

impl Axes {
    pub(crate) fn parse(name: &str) -> PyResult<Self> {
        match name {
            "blhd" => Ok(Self::Blhd),
            "bhld" => Ok(Self::Bhld),
            _ => Err(Error::UnknownName { what: "layout", given: name.into(), known: "blhd or bhld" }).or_raise(),
        }
    }

    /// The caller's array as the kernels see it.
    pub(crate) fn to_blhd(self, layout: Layout) -> Layout {
        match self {
            Self::Blhd => layout,
            Self::Bhld => layout.transposed(),
        }
    }

    /// A `blhd` shape as the caller sees it.
    pub(crate) fn arrange(self, [batch, length, heads, head_dim]: [usize; 4]) -> [usize; 4] {
        match self {
            Self::Blhd => [batch, length, heads, head_dim],
            Self::Bhld => [batch, heads, length, head_dim],
        }
    }
}

/// How far a query sees to its left and right; `None` is no limit.
pub(crate) fn window(window: Option<&Bound<'_, PyAny>>) -> PyResult<[Option<usize>; 2]> {
    let Some(window) = window else { return Ok([None; 2]) };
    let message = || format!("window is {window:?}; give (left, right), each 0 or more keys, or None for no limit");
    let reach =
        |side: Option<Bound<'_, PyAny>>| match side.as_ref().map(|side| (side, side.extract())) {
            None => Ok(None),
            Some((_, Ok(keys))) => Ok(Some(keys)),
            Some((side, Err::<_, PyErr>(error))) if error.is_instance_of::<PyOverflowError>(window.py()) => {
                if side.lt(0)? { Err(PyValueError::new_err(message())) } else { Ok(None) }
            }
            Some(_) => Err(PyTypeError::new_err(message())),
        };
    let [left, right] = window.extract().map_err(|_| PyTypeError::new_err(message()))?;
    Ok([reach(left)?, reach(right)?])
}

pub(crate) fn threads(threads: Option<&Bound<'_, PyAny>>) -> PyResult<Option<NonZeroUsize>> {
    let Some(threads) = threads else { return Ok(None) };
    threads.extract().map(Some).map_err(|error: PyErr| {
        let message = format!("threads is {threads:?}; give a count of 1 or more, or None");
        if error.is_instance_of::<PyTypeError>(threads.py()) {
            PyTypeError::new_err(message)
        } else {
            PyValueError::new_err(message)
        }
    })
}
