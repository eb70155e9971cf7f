//! The arrays of one call, from Python's objects to addresses and `blhd` layouts.

use heedful::cuda::DeviceView;
use heedful::{DType, Error, Layout, Output, Tensor};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::axes::Axes;
use crate::error::{OrRaise, type_name};
use crate::library::{self, AnyRank, Argument, Array, Library, Place};

/// Where an array's elements are, be that on a GPU or on the host.
pub(crate) type Located = DeviceView;

/// Those of a backward pass with one optional tensor. glibc takes far longer to allocate room for one more.
const USUAL_ARRAYS: usize = 7;

/// Whether an array has a batch axis. Varlen (packed) sequences need none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Batch {
    Present,
    Absent,
}

impl Batch {
    fn shape<T>(self, with_batch: &[T]) -> &[T] {
        &with_batch[usize::from(self == Self::Absent)..]
    }
}

/// An array that the call writes and returns.
pub(crate) struct Written<'py> {
    object: Bound<'py, PyAny>,
    is_new: bool,
    pub at: Located,
}

/// Keeps every array's elements where they are. The first decides the library and the place of the others.
pub(crate) struct Operands<'py> {
    pub library: &'static dyn Library,
    first_name: &'static str,
    arrays: Vec<Array<'py>>,
    axes: Axes,
    may_have_tangents: bool,
}

impl<'py> Operands<'py> {
    /// Starts a call whose first input will be `first`.
    pub(crate) fn new(first: Argument<'_, 'py>, axes: Axes) -> PyResult<Self> {
        let library = library::of(first)?;
        library.check_untraced(first.object.py())?;
        let may_have_tangents = library.may_have_tangents(first.object.py())?;
        Ok(Self { library, first_name: first.name, arrays: Vec::with_capacity(USUAL_ARRAYS), axes, may_have_tangents })
    }

    pub(crate) fn py(&self) -> Python<'py> {
        self.arrays[0].object.py()
    }

    pub(crate) fn place(&self) -> Place {
        self.arrays[0].place
    }

    /// An array of tokens, such as q.
    pub(crate) fn tokens(&mut self, argument: Argument<'_, 'py>, may_be_packed: bool) -> PyResult<(Located, Batch)> {
        let axes = self.axes;
        let array = self.borrow(argument)?;
        let batch = match array.layout.shape.len() {
            4 => Batch::Present,
            3 if may_be_packed => Batch::Absent,
            rank => {
                return Err(PyValueError::new_err(format!(
                    "{} has {rank} axes; give it 4 (batch, length, heads, head_dim), or 3 if cu_seqlens pack it",
                    argument.name
                )));
            }
        };
        Ok((Located::new(array.address, axes.to_blhd(last_axes(&array.layout)?)).or_raise()?, batch))
    }

    /// A cache, or another array of tokens that the call changes.
    pub(crate) fn tokens_mut(&mut self, argument: Argument<'_, 'py>, may_be_packed: bool) -> PyResult<Located> {
        let (tokens, _) = self.tokens(argument, may_be_packed)?;
        self.library.begin_writing(argument, self.arrays.last().expect("it was just borrowed"))?;
        Ok(tokens)
    }

    /// An array whose axes are the last of four, in the same order under either layout.
    pub(crate) fn table(&mut self, argument: Argument<'_, 'py>) -> PyResult<(Located, usize)> {
        let array = self.borrow(argument)?;
        let rank = array.layout.shape.len();
        if rank > 4 {
            return Err(PyValueError::new_err(format!("{} has {rank} axes; give it at most 4", argument.name)));
        }
        Ok((Located::new(array.address, last_axes(&array.layout)?).or_raise()?, rank))
    }

    /// An array like an output of this `blhd` shape.
    pub(crate) fn like_out(
        &mut self,
        argument: Argument<'_, 'py>,
        shape: [usize; 4],
        batch: Batch,
    ) -> PyResult<Located> {
        let axes = self.axes.of_output();
        let array = self.borrow(argument)?;
        check_shape(argument, &array.layout, batch.shape(&axes.arrange(shape)))?;
        Located::new(array.address, axes.to_blhd(last_axes(&array.layout)?)).or_raise()
    }

    /// An array like the LSE of an output of this shape, as a vector.
    pub(crate) fn like_lse(&mut self, argument: Argument<'_, 'py>, out: [usize; 4], batch: Batch) -> PyResult<Located> {
        let array = self.borrow(argument)?;
        check_shape(argument, &array.layout, batch.shape(&lse_shape(out)))?;
        let layout = last_axes(&array.layout)?;
        if layout == Layout::contiguous(layout.dtype(), layout.shape()).or_raise()? {
            return Located::vector(array.address, layout.dtype(), layout.len()).or_raise();
        }
        let flat = library::flatten(argument.object)?;
        Ok(self.table(Argument { object: &flat, ..argument })?.0)
    }

    /// The `out` that was given or else a new one, and a new LSE if it is wanted.
    pub(crate) fn results(
        &mut self,
        out: Option<&Bound<'py, PyAny>>,
        wants_lse: bool,
        (dtype, shape, batch): (DType, [usize; 4], Batch),
    ) -> PyResult<(Written<'py>, Option<Written<'py>>)> {
        let out = match out {
            Some(object) => {
                let argument = Argument::floats("out", object);
                let at = self.like_out(argument, shape, batch)?;
                self.library.begin_writing(argument, self.arrays.last().expect("it was just borrowed"))?;
                Written { object: object.clone(), is_new: false, at }
            }
            None => self.new_in(self.axes.of_output(), dtype, shape, batch)?,
        };
        Ok((out, wants_lse.then(|| self.new_table(DType::F32, batch.shape(&lse_shape(shape)))).transpose()?))
    }

    /// What a forward call returned, as the input of another.
    pub(crate) fn output(
        &mut self,
        [out, lse]: [Argument<'_, 'py>; 2],
        shape: [usize; 4],
        batch: Batch,
    ) -> PyResult<Output<Located>> {
        Ok(Output { out: self.like_out(out, shape, batch)?, lse: self.like_lse(lse, shape, batch)? })
    }

    /// A new array of this `blhd` shape, dense in the order of the caller's inputs.
    pub(crate) fn new_tokens(&self, dtype: DType, shape: [usize; 4], batch: Batch) -> PyResult<Written<'py>> {
        self.new_arranged(self.axes, dtype, shape, batch)
    }

    /// A new gradient of an input of this `blhd` shape. It lies in memory as the output does, so that autograd takes it
    /// through a model's transposition to its projection without a copy.
    pub(crate) fn new_gradient(&self, dtype: DType, shape: [usize; 4], batch: Batch) -> PyResult<Written<'py>> {
        self.new_in(self.axes, dtype, shape, batch)
    }

    /// Its axes are those of an input under `axes`, and their order in memory is that of the output.
    fn new_in(&self, axes: Axes, dtype: DType, shape: [usize; 4], batch: Batch) -> PyResult<Written<'py>> {
        if matches!(axes, Axes::BhldToBlhd | Axes::BhldInBlhd) && !shape.contains(&0) {
            let layout = Layout::contiguous(dtype, shape).or_raise()?;
            let (shape, strides) = (layout.transposed().shape(), layout.transposed().strides());
            let new =
                self.library.allocate_strided(&self.arrays[0], dtype, batch.shape(&shape), batch.shape(&strides))?;
            if let Some((object, address)) = new {
                return Ok(Written { object, is_new: true, at: Located::new(address, layout).or_raise()? });
            }
        }
        self.new_arranged(axes, dtype, shape, batch)
    }

    fn new_arranged(&self, axes: Axes, dtype: DType, shape: [usize; 4], batch: Batch) -> PyResult<Written<'py>> {
        let new = self.new_table(dtype, batch.shape(&axes.arrange(shape)))?;
        Ok(Written { at: Located::new(new.at.address(), axes.to_blhd(*new.at.layout())).or_raise()?, ..new })
    }

    pub(crate) fn new_table(&self, dtype: DType, shape: &[usize]) -> PyResult<Written<'py>> {
        let layout = Layout::contiguous(dtype, padded(shape, 1)).or_raise()?;
        let (object, address) = self.library.allocate(&self.arrays[0], dtype, shape)?;
        Ok(Written { object, is_new: true, at: Located::new(address, layout).or_raise()? })
    }

    /// A result, once it is written, as an array of the caller's kind.
    pub(crate) fn finish(&self, result: Written<'py>) -> PyResult<Bound<'py, PyAny>> {
        if result.is_new { self.library.adopt(&self.arrays[0].object, result.object) } else { Ok(result.object) }
    }

    /// `out`, or `(out, lse)`.
    pub(crate) fn finish_results(&self, out: Written<'py>, lse: Option<Written<'py>>) -> PyResult<Bound<'py, PyAny>> {
        match lse {
            Some(lse) => Ok((self.finish(out)?, self.finish(lse)?).into_pyobject(self.py())?.into_any()),
            None => self.finish(out),
        }
    }

    fn borrow(&mut self, argument: Argument<'_, 'py>) -> PyResult<&Array<'py>> {
        let (first_name, name) = (self.first_name, argument.name);
        if let Some(first) = self.arrays.first()
            && first.object.get_type_ptr() != argument.object.get_type_ptr()
            && !library::comes_from(self.library, argument)?
        {
            let (expected, given) = (type_name(&first.object), type_name(argument.object));
            return Err(PyTypeError::new_err(format!(
                "{first_name} is a {expected} but {name} is a {given}; convert them to one kind of array"
            )));
        }
        let array = self.library.locate(argument)?;
        if self.may_have_tangents {
            self.library.check_no_tangent(argument)?;
        }
        if let Some(expected) = self.arrays.first().map(|first| first.place).filter(|&place| place != array.place) {
            return Err(PyValueError::new_err(format!(
                "{first_name} is on {expected} but {name} is on {}; move them to one device",
                array.place
            )));
        }
        self.arrays.push(array);
        Ok(&self.arrays[self.arrays.len() - 1])
    }
}

fn lse_shape([batch, q_len, heads, _]: [usize; 4]) -> [usize; 3] {
    [batch, heads, q_len]
}

fn check_shape(argument: Argument<'_, '_>, given: &AnyRank, expected: &[usize]) -> PyResult<()> {
    if *given.shape == *expected {
        return Ok(());
    }
    Err(Error::OutputShape { tensor: argument.name, given: given.shape.to_vec(), expected: expected.into() }).or_raise()
}

#[inline]
fn last_axes(layout: &AnyRank) -> PyResult<Layout> {
    let shape = padded(&layout.shape, 1);
    let mut strides = padded(&layout.strides, 0);
    // Those of a dense array, so that a kernel that looks at every stride sees nothing unusual.
    for axis in (0..4 - layout.shape.len()).rev() {
        strides[axis] = if axis == 3 { 1 } else { strides[axis + 1].saturating_mul(shape[axis + 1] as isize) };
    }
    Layout::strided(layout.dtype, shape, strides).or_raise()
}

fn padded<T: Copy>(last: &[T], filler: T) -> [T; 4] {
    std::array::from_fn(|axis| (axis + last.len()).checked_sub(4).map_or(filler, |axis| last[axis]))
}
