//! Reading Python's flags, words and numbers, with errors that name the argument.

use std::borrow::Cow;
use std::num::NonZeroUsize;

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyFloat, PyInt, PyString, PyType};

use crate::error::type_name;

/// Reading a number out of an array would drop its gradient, and wait for its GPU. So would printing it.
fn refuse_array(name: &str, value: &Bound<'_, PyAny>, expected: &str) -> PyResult<()> {
    if value.is_instance_of::<PyInt>() || !value.hasattr(intern!(value.py(), "__dlpack__"))? {
        return Ok(());
    }
    Err(PyTypeError::new_err(format!("{name} is a {}; give {expected}, not an array", type_name(value))))
}

fn wrong_type(name: &str, value: &Bound<'_, PyAny>, expected: &str) -> PyErr {
    let refusal = refuse_array(name, value, expected).err();
    refusal.unwrap_or_else(|| PyTypeError::new_err(format!("{name} is {value:?}; give {expected}")))
}

/// A bool, or 0 or 1.
pub(crate) fn flag(name: &str, value: &Bound<'_, PyAny>) -> PyResult<bool> {
    const EXPECTED: &str = "True or False";
    if let Ok(flag) = value.extract() {
        return Ok(flag);
    }
    refuse_array(name, value, EXPECTED)?;
    match value.extract::<u8>() {
        Ok(number @ (0 | 1)) => Ok(number == 1),
        _ => Err(wrong_type(name, value, EXPECTED)),
    }
}

/// One of a few words, which `expected` lists.
pub(crate) fn word<'a>(name: &str, value: &'a Bound<'_, PyAny>, expected: &str) -> PyResult<&'a str> {
    value.cast::<PyString>().ok().and_then(|word| word.to_str().ok()).ok_or_else(|| wrong_type(name, value, expected))
}

pub(crate) fn real(name: &str, value: &Bound<'_, PyAny>, expected: &str) -> PyResult<f64> {
    static REAL: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    // NumPy's own scalars are registered as real numbers, but its bfloat16 is not.
    let is_real = value.is_instance_of::<PyFloat>()
        || value.is_instance(REAL.import(value.py(), "numbers", "Real")?)?
        || type_name(value) == "ml_dtypes.bfloat16";
    if !is_real {
        return Err(wrong_type(name, value, expected));
    }
    value.extract().map_err(|_| PyValueError::new_err(format!("{name} does not fit in a float; give a smaller one")))
}

/// 64 bits, signed or not.
pub(crate) fn seed(seed: &Bound<'_, PyAny>) -> PyResult<u64> {
    seed.extract().or_else(|_| seed.extract().map(i64::cast_unsigned)).map_err(|error: PyErr| {
        if error.is_instance_of::<PyOverflowError>(seed.py()) {
            PyValueError::new_err(format!("seed is {seed}; give one that fits in 64 bits"))
        } else {
            wrong_type("seed", seed, "an int, an array of two int32 or None")
        }
    })
}

/// The name of a device, which may be given as a `torch.device`.
pub(crate) fn device(device: &Bound<'_, PyAny>) -> PyResult<Cow<'static, str>> {
    const EXPECTED: &str = "a name such as 'cpu' or 'cuda:0', a torch.device or None";
    let name = match word("device", device, EXPECTED) {
        Ok("auto") => Cow::Borrowed("auto"),
        Ok(name) => name.to_owned().into(),
        Err(_) if type_name(device) == "torch.device" => device.to_string().into(),
        Err(error) => return Err(error),
    };
    // PyTorch allows the CPU an index, which means nothing.
    let is_cpu = name.strip_prefix("cpu:").is_some_and(|index| index.parse::<usize>().is_ok());
    Ok(if is_cpu { "cpu".into() } else { name })
}

/// How far a query sees to its left and right; `None` is no limit.
pub(crate) fn window(window: &Bound<'_, PyAny>) -> PyResult<(Option<usize>, Option<usize>)> {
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
    let [left, right]: [Option<Bound<'_, PyAny>>; 2] =
        window.extract().map_err(|_| wrong_type("window", window, "(left, right)"))?;
    left.iter().chain(&right).try_for_each(|side| refuse_array("a side of window", side, "an int or None"))?;
    Ok((reach(left)?, reach(right)?))
}

/// For an option that may also be `None`.
pub(crate) fn count(name: &str, value: &Bound<'_, PyAny>) -> PyResult<NonZeroUsize> {
    number(name, value, "an int or None", "a count of 1 or more, or None")
}

/// An integer. Errors name the `types` or the `values` that it may have.
pub(crate) fn number<T: for<'a, 'py> FromPyObject<'a, 'py, Error = PyErr>>(
    name: &str,
    value: &Bound<'_, PyAny>,
    types: &str,
    values: &str,
) -> PyResult<T> {
    refuse_array(name, value, types)?;
    value.extract().map_err(|error: PyErr| {
        let message = format!("{name} is {value:?}; give {values}");
        if error.is_instance_of::<PyTypeError>(value.py()) {
            PyTypeError::new_err(message)
        } else {
            PyValueError::new_err(message)
        }
    })
}
