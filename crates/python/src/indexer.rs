//! `heedful.indexer`, once the package has converted its optional tensors.

use heedful::{DType, Extra, Indexer, IndexerOptions};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::cuda::Queue;
use crate::error::OrRaise;
use crate::host::{self, Host};
use crate::library::{Argument, Elements, Place};
use crate::operands::Operands;
use crate::options::{self, Settings};

#[pyfunction]
#[pyo3(signature = (inputs, extras, settings, top, compress_ratio, /))]
pub(crate) fn indexer<'py>(
    inputs: [Bound<'py, PyAny>; 3],
    extras: &Bound<'py, PyDict>,
    settings: &Bound<'py, PyDict>,
    top: usize,
    compress_ratio: usize,
) -> PyResult<Bound<'py, PyAny>> {
    let (Settings { options, axes, target, .. }, [q, k, weights]) = (Settings::parse(settings)?, &inputs);
    let mut operands = Operands::new(Argument::input("q", q), axes)?;
    let (queries, batch) = operands.tokens(Argument::input("q", q), extras.contains(Extra::CuSeqlensQ.name())?)?;
    let (keys, _) = operands.tokens(Argument::input("k", k), extras.contains(Extra::CuSeqlensK.name())?)?;
    let (weights, _) = operands.table(Argument::floats("weights", weights))?;
    let _event = operands.library.announce("heedful.indexer", &[q, k])?;

    let mut options =
        IndexerOptions::top(top).causal(options.causal).anchor(options.anchor).compress_ratio(compress_ratio);
    for (name, object) in extras {
        let mut table =
            |name, elements| operands.table(Argument { name, object: &object, elements }).map(|it| Some(it.0));
        match name.extract()? {
            "q_start" => options.q_start = table("q_start", Elements::Integers)?,
            "k_scale" => options.k_scale = table("k_scale", Elements::Floats)?,
            name => {
                let (extra, elements) = options::extra(name)?;
                options.sequences.set(extra, table(extra.name(), elements)?);
            }
        }
    }
    let indexer = Indexer::new(queries, keys, weights, options).or_raise()?;
    let out = operands.new_tokens(DType::I32, indexer.shape(), batch)?;

    // SAFETY: as for attention.
    unsafe {
        match operands.place() {
            Place::Host => {
                let indexer = indexer.try_map(|_, &tensor| Ok(host::view(tensor))).or_raise()?;
                let (flops, out) = (indexer.attention().problem().flops() / 2.0, host::view_mut(out.at));
                Host::open(&operands, &target)?
                    .run(flops, |device, progress| device.indexer_with_progress(&indexer, out, progress))?;
            }
            Place::Cuda(ordinal) => {
                Queue::open(operands.py(), &target, ordinal)?.launch(|gpu| gpu.plan_indexer(&indexer, out.at))?
            }
        }
    }
    operands.finish(out)
}
