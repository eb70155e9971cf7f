//! What the package asks of PyTorch in every layer of a model, where Python would cost more than a launch.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::Torch;
use crate::library::{Argument, Elements, Library, Place};

/// Where q, k, v and a mask are, if they are plain tensors that no one traces, with heads of 1 to `widest` channels.
///
/// It is a GPU's ordinal, or -1 for the host. `None` proves nothing.
#[pyfunction]
#[pyo3(signature = (arrays, widest, /))]
pub(crate) fn usual_place(arrays: [Bound<'_, PyAny>; 4], widest: usize) -> PyResult<Option<isize>> {
    let [q, k, v, mask] = &arrays;
    let Some(torch) = Torch::get(q.py())?.filter(|torch| torch.check_untraced(q.py()).is_ok()) else { return Ok(None) };
    let read = |object, elements| {
        let argument = Argument { name: "", object, elements };
        torch.is_plain(object).then(|| torch.read_at_once(argument)).flatten()
    };
    let is_narrow = |shape: &[usize]| shape.last().is_some_and(|width| (1..=widest).contains(width));
    let place = |object| read(object, Elements::Floats).filter(|it| is_narrow(&it.layout.shape)).map(|it| it.place);
    let has_usual_mask =
        mask.is_none() || read(mask, Elements::Floats).or_else(|| read(mask, Elements::Booleans)).is_some();
    Ok(place(q).filter(|_| has_usual_mask && place(k).is_some() && place(v).is_some()).map(|place| match place {
        Place::Host => -1,
        Place::Cuda(ordinal) => ordinal as isize,
    }))
}

/// Draws a seed from the state of a GPU's generator, as PyTorch's own kernels do, with no launch.
///
/// Under capture there is none, since each replay must draw its own. Holding the GIL keeps other calls from coming
/// between the reading and the writing.
#[pyfunction]
#[pyo3(signature = (ordinal, /))]
pub(crate) fn host_seed(py: Python<'_>, ordinal: usize) -> PyResult<Option<i64>> {
    /// The generator moves by multiples of this.
    const STEP: u64 = 4;
    /// Odd and large, so that no offset turns one process's seed into that of its neighbour.
    const SPREAD: u64 = 0x9E37_79B9_7F4A_7C15;
    static GENERATORS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static CORE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

    let core = CORE.import(py, "torch", "_C")?;
    let previous = core.call_method1(intern!(py, "_cuda_exchangeDevice"), (ordinal,))?;
    let draw = || {
        if core.call_method0(intern!(py, "_cuda_isCurrentStreamCapturing"))?.is_truthy()? {
            return Ok(None);
        }
        let generator = GENERATORS.import(py, "torch.cuda", "default_generators")?.get_item(ordinal)?;
        let seed: u64 = generator.call_method0(intern!(py, "initial_seed"))?.extract()?;
        let offset: u64 = generator.call_method0(intern!(py, "get_offset"))?.extract()?;
        generator.call_method1(intern!(py, "set_offset"), (offset.wrapping_add(STEP),))?;
        Ok(Some(seed.wrapping_add(offset.wrapping_mul(SPREAD)).cast_signed()))
    };
    let seed = draw();
    core.call_method1(intern!(py, "_cuda_maybeExchangeDevice"), (previous,))?;
    seed
}
