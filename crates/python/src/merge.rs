//! `heedful.merge`.

use heedful::{Error, Merge, Output, Tensor};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::cuda::Queue;
use crate::error::OrRaise;
use crate::host::{self, Host};
use crate::library::{Argument, Place};
use crate::operands::Operands;
use crate::options::Settings;
use crate::scalars;

#[pyfunction]
#[pyo3(signature = (outs, lses, settings, return_lse, out, /))]
pub(crate) fn merge<'py>(
    outs: Vec<Bound<'py, PyAny>>,
    lses: Vec<Bound<'py, PyAny>>,
    settings: &Bound<'py, PyDict>,
    return_lse: &Bound<'py, PyAny>,
    out: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (Settings { axes, target, .. }, return_lse) =
        (Settings::parse(settings)?, scalars::flag("return_lse", return_lse)?);
    let first = outs.first().ok_or(Error::Needs { given: "a merge", needed: "at least one part" }).or_raise()?;
    let first = Argument::floats("the first part's out", first);
    let mut operands = Operands::new(first, axes.of_output())?;
    let _event = operands.library.announce("heedful.merge", &[first.object])?;
    let (first, batch) = operands.tokens(first, true)?;
    let (dtype, shape) = (first.layout().dtype(), first.layout().shape());
    let part = |(out, lse)| {
        operands.output([Argument::floats("a part's out", out), Argument::floats("a part's lse", lse)], shape, batch)
    };
    let parts = outs.iter().zip(&lses).map(part).collect::<PyResult<Vec<_>>>()?;
    let merge = Merge::new(&parts).or_raise()?;
    let (out, lse) = operands.results(out, return_lse, (dtype, shape, batch))?;

    // SAFETY: as for attention.
    unsafe {
        match operands.place() {
            Place::Host => {
                let view = |part: &Output<_>| Output { out: host::view(part.out), lse: host::view(part.lse) };
                let parts: Vec<_> = parts.iter().map(view).collect();
                let (out, lse) = (host::view_mut(out.at), lse.as_ref().map(|lse| host::floats_mut(lse.at)));
                Host::open(&operands, &target)?.run_briefly(|device| device.merge(&Merge::new(&parts)?, out, lse))?;
            }
            Place::Cuda(ordinal) => Queue::open(operands.py(), &target, ordinal)?
                .launch(|gpu| gpu.plan_merge(&merge, out.at, lse.as_ref().map(|lse| lse.at.address())))?,
        }
    }
    operands.finish_results(out, lse)
}
