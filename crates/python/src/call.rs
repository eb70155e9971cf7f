//! One call of `heedful.attention`, from Python's objects to validated tensors.

use heedful::{DType, Error, Layout, Options, Problem};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::arguments::{self, Axes};
use crate::error::{OrRaise, type_name};
use crate::library::{self, Argument, Array, Library, Place};
use crate::{cuda, host};

/// A call's tensors, each as the address of its first element and its `blhd` layout. They are all in one place.
pub(crate) struct Tensors {
    pub inputs: [(u64, Layout); 3],
    pub out: (u64, Layout),
    /// A dense f32 `[batch, heads, q_len]`, newly allocated.
    pub lse: Option<u64>,
}

/// See `heedful.attention`, which passes every argument by position.
#[pyfunction]
#[pyo3(signature = (q, k, v, causal, window, scale, anchor, layout, return_lse, out, device, threads, /))]
#[expect(clippy::too_many_arguments, reason = "they are the Python function's")]
pub(crate) fn attention<'py>(
    q: &Bound<'py, PyAny>,
    k: &Bound<'py, PyAny>,
    v: &Bound<'py, PyAny>,
    causal: &Bound<'py, PyAny>,
    window: Option<&Bound<'py, PyAny>>,
    scale: Option<&Bound<'py, PyAny>>,
    anchor: &Bound<'py, PyAny>,
    layout: &Bound<'py, PyAny>,
    return_lse: &Bound<'py, PyAny>,
    out: Option<&Bound<'py, PyAny>>,
    device: &Bound<'py, PyAny>,
    threads: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = q.py();
    let (causal, return_lse) = (arguments::flag("causal", causal)?, arguments::flag("return_lse", return_lse)?);
    let anchor = arguments::word("anchor", anchor, "'bottom-right' or 'top-left'")?;
    let layout = arguments::word("layout", layout, "'blhd' or 'bhld'")?;
    let (scale, device) = (arguments::scale(scale)?, &arguments::device(device)?);
    let [left, right] = arguments::window(window)?;
    let options = Options::new().causal(causal).window(left, right).scale(scale).anchor(anchor.parse().or_raise()?);
    let (axes, threads) = (Axes::parse(layout)?, arguments::threads(threads)?);

    let call = Call::new(q, axes)?;
    let (k, v) = (call.input("k", k)?, call.input("v", v)?);
    let inputs = [&call.q, &k, &v].map(|array| call.tensor(array));
    let problem = Problem::new(&inputs[0].1, &inputs[1].1, &inputs[2].1, options).or_raise()?;
    let given_out = out;
    let out = match given_out {
        Some(out) => call.given_output(out, &problem)?,
        None => call.new_output(&problem)?,
    };
    let lse = return_lse.then(|| call.library.allocate(&call.q, DType::F32, &problem.lse_shape())).transpose()?;
    let tensors = Tensors { inputs, out: call.tensor(&out), lse: lse.as_ref().map(|(_, address)| *address) };

    // SAFETY: the arrays that own `tensors` outlive this statement, and their library vouches for layout and place.
    // As with any extension that releases the GIL, other threads must leave them alone meanwhile.
    unsafe {
        match call.q.place {
            Place::Host => {
                let threads = if threads.is_some() { threads } else { call.library.threads(py)? };
                host::forward(py, &tensors, options, device, threads)?;
            }
            Place::Cuda(ordinal) => cuda::forward(py, &tensors, options, device, ordinal)?,
        }
    }
    let out = if given_out.is_some() { out.object } else { call.library.adopt(&call.q.object, out.object)? };
    match lse {
        Some((lse, _)) => Ok((out, call.library.adopt(&call.q.object, lse)?).into_pyobject(py)?.into_any()),
        None => Ok(out),
    }
}

/// The queries, which decide the library and the place of every other array.
struct Call<'py> {
    q: Array<'py>,
    library: &'static dyn Library,
    axes: Axes,
}

impl<'py> Call<'py> {
    fn new(q: &Bound<'py, PyAny>, axes: Axes) -> PyResult<Self> {
        let q = Argument { name: "q", object: q };
        let library = library::of(q)?;
        Ok(Self { q: library.borrow(q)?, library, axes })
    }

    fn input(&self, name: &'static str, object: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
        self.in_same_place(name, self.library.borrow(self.of_same_kind(name, object)?)?)
    }

    fn given_output(&self, object: &Bound<'py, PyAny>, problem: &Problem) -> PyResult<Array<'py>> {
        let out = self.in_same_place("out", self.library.borrow_mut(self.of_same_kind("out", object)?)?)?;
        let (given, expected) = (out.layout.shape(), self.axes.arrange(problem.out_shape()));
        if given != expected {
            return Err(Error::OutputShape { tensor: "out", given: given.into(), expected: expected.into() })
                .or_raise();
        }
        Ok(out)
    }

    fn new_output(&self, problem: &Problem) -> PyResult<Array<'py>> {
        let layout = Layout::contiguous(problem.dtype(), self.axes.arrange(problem.out_shape())).or_raise()?;
        let (object, address) = self.library.allocate(&self.q, layout.dtype(), &layout.shape())?;
        Ok(Array { object, place: self.q.place, address, layout, loan: None })
    }

    fn tensor(&self, array: &Array<'_>) -> (u64, Layout) {
        (array.address, self.axes.to_blhd(array.layout))
    }

    fn of_same_kind<'a>(&self, name: &'static str, object: &'a Bound<'py, PyAny>) -> PyResult<Argument<'a, 'py>> {
        let argument = Argument { name, object };
        if library::comes_from(self.library, argument)? {
            return Ok(argument);
        }
        let (expected, given) = (type_name(&self.q.object), type_name(object));
        Err(PyTypeError::new_err(format!(
            "q is a {expected} but {name} is a {given}; convert them to one kind of array"
        )))
    }

    fn in_same_place(&self, name: &str, array: Array<'py>) -> PyResult<Array<'py>> {
        if array.place == self.q.place {
            return Ok(array);
        }
        let (expected, given) = (self.q.place, array.place);
        Err(PyValueError::new_err(format!("q is on {expected} but {name} is on {given}; move them to one device")))
    }
}
