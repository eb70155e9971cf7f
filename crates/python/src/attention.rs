//! `heedful.attention` and `heedful.backward`, once the package has converted their optional tensors.

use heedful::expr::MAX_TENSORS;
use heedful::{Attention, Backward, DType, Extra, Extras, Gradients, Options, Output, Problem, Tensor};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::cuda::Queue;
use crate::error::OrRaise;
use crate::host::{self, Host};
use crate::library::{Argument, Place};
use crate::operands::{Batch, Located, Operands};
use crate::options::{self, Settings};
use crate::plans;
use crate::scalars;

/// A backward pass has five products for the forward's two.
const BACKWARD_WORK: f64 = 2.5;

/// `extras` and `settings` hold the options that were given, by name.
#[pyfunction]
#[pyo3(signature = (q, k, v, extras, settings, return_lse, out, /))]
pub(crate) fn attention<'py>(
    q: &Bound<'py, PyAny>,
    k: &Bound<'py, PyAny>,
    v: &Bound<'py, PyAny>,
    extras: &Bound<'py, PyDict>,
    settings: &Bound<'py, PyDict>,
    return_lse: &Bound<'py, PyAny>,
    out: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (Settings { options, axes, target, .. }, return_lse) =
        (Settings::parse(settings)?, scalars::flag("return_lse", return_lse)?);
    let mut operands = Operands::new(Argument::input("q", q), axes)?;
    let inputs = Inputs::borrow(&mut operands, [q, k, v], extras)?;
    let _event = operands.library.announce("heedful.attention", &[q, k, v])?;
    let place = operands.place();
    let mut results = |problem: &Problem| {
        operands.results(out, return_lse, (problem.written_dtype(), problem.out_shape(), inputs.batches[0]))
    };

    // SAFETY: `operands` and the results outlive this statement, and their library vouches for layout and place. As with
    // any extension that releases the GIL, other threads must leave them alone meanwhile.
    let (out, lse) = unsafe {
        match place {
            Place::Host => {
                let attention = &inputs.attention(options, |tensor| host::view(tensor))?;
                let (out, lse) = results(attention.problem())?;
                let views = (host::view_mut(out.at), lse.as_ref().map(|lse| host::floats_mut(lse.at)));
                Host::open(&operands, &target)?.run(attention.problem().flops(), |device, progress| {
                    device.forward_with_progress(attention, views.0, views.1, progress)
                })?;
                (out, lse)
            }
            Place::Cuda(ordinal) => {
                let attention = &inputs.attention(options, |tensor| tensor)?;
                let (out, lse) = results(attention.problem())?;
                Queue::open(operands.py(), &target, ordinal)?
                    .launch(|gpu| plans::forward(gpu, attention, out.at, lse.as_ref().map(|lse| lse.at)))?;
                (out, lse)
            }
        }
    };
    operands.finish_results(out, lse)
}

/// Returns the gradients of q, k and v, then those of the bias and of the sinks if they are `wanted`, and then those of
/// the score tensors that the settings ask for.
#[pyfunction]
#[pyo3(signature = (inputs, extras, settings, results, dlse, wanted, /))]
pub(crate) fn backward<'py>(
    inputs: [Bound<'py, PyAny>; 3],
    extras: &Bound<'py, PyDict>,
    settings: &Bound<'py, PyDict>,
    results: [Bound<'py, PyAny>; 3],
    dlse: Option<&Bound<'py, PyAny>>,
    wanted: [bool; 2],
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let Settings { options, axes, target, score_gradients } = Settings::parse(settings)?;
    let mut operands = Operands::new(Argument::input("q", &inputs[0]), axes)?;
    let objects = inputs.each_ref();
    let inputs = Inputs::borrow(&mut operands, objects, extras)?;
    let _event = operands.library.announce("heedful.backward", &objects)?;
    let options = options.deterministic(options.deterministic || operands.library.is_deterministic(operands.py())?);
    let attention = inputs.attention(options, |tensor| tensor)?;
    attention.problem().check_differentiable().or_raise()?;

    let (shape, batch, [out, lse, dout]) = (attention.problem().out_shape(), inputs.batches[0], &results);
    let output = operands.output([Argument::floats("out", out), Argument::floats("lse", lse)], shape, batch)?;
    let dout = operands.like_out(Argument::floats("dout", dout), shape, batch)?;
    let dlse = dlse.map(|dlse| operands.like_lse(Argument::floats("dlse", dlse), shape, batch)).transpose()?;
    let backward = Backward::new(attention, output, dout, dlse).or_raise()?;

    let problem = attention.problem();
    let [dq, dk, dv] =
        inputs.gradient_shapes(problem).map(|(shape, batch)| operands.new_gradient(problem.dtype(), shape, batch));
    let (dq, dk, dv) = (dq?, dk?, dv?);
    let of_extra = |extra, is_wanted: bool| {
        let input = inputs.extras.get(extra).filter(|_| is_wanted);
        input.map(|(input, rank)| operands.new_table(DType::F32, &input.layout().shape()[4 - rank..])).transpose()
    };
    let (dbias, dsinks) = (of_extra(Extra::Bias, wanted[0])?, of_extra(Extra::Sinks, wanted[1])?);
    let mut gradients =
        Gradients::new(dq.at, dk.at, dv.at).bias(dbias.as_ref().map(|it| it.at)).sinks(dsinks.as_ref().map(|it| it.at));
    let mut of_score_tensors = Vec::new();
    for nth in (0..MAX_TENSORS as u8).filter(|nth| score_gradients >> nth & 1 == 1) {
        let gradient = of_extra(Extra::ScoreTensor(nth), true)?;
        gradients.score_tensors[usize::from(nth)] = gradient.as_ref().map(|it| it.at);
        of_score_tensors.extend(gradient);
    }

    // SAFETY: as for the forward pass.
    unsafe {
        match operands.place() {
            Place::Host => {
                let view = |tensor| host::view(tensor);
                let output = Output { out: view(output.out), lse: view(output.lse) };
                let backward =
                    Backward::new(inputs.attention(options, view)?, output, view(dout), dlse.map(view)).or_raise()?;
                let gradients = gradients.try_map(|tensor| PyResult::Ok(host::view_mut(tensor)))?;
                Host::open(&operands, &target)?.run(BACKWARD_WORK * problem.flops(), |device, progress| {
                    device.backward_with_progress(&backward, gradients, progress)
                })?;
            }
            Place::Cuda(ordinal) => {
                Queue::open(operands.py(), &target, ordinal)?
                    .launch(|gpu| plans::backward(gpu, &backward, &gradients))?;
            }
        }
    }
    let all = [dq, dk, dv].into_iter().chain(dbias).chain(dsinks).chain(of_score_tensors);
    all.map(|gradient| operands.finish(gradient)).collect()
}

/// The arrays of a forward call.
struct Inputs {
    tensors: [Located; 3],
    batches: [Batch; 3],
    /// Each with the rank of its array.
    extras: Extras<(Located, usize)>,
}

impl Inputs {
    fn borrow<'py>(
        operands: &mut Operands<'py>,
        [q, k, v]: [&Bound<'py, PyAny>; 3],
        given: &Bound<'py, PyDict>,
    ) -> PyResult<Self> {
        let has = |extra: Extra| Ok::<_, PyErr>(!given.is_empty() && given.contains(extra.name())?);
        let q = operands.tokens(Argument::input("q", q), has(Extra::CuSeqlensQ)?)?;
        let are_keys_packed = has(Extra::CuSeqlensK)?;
        let k = operands.tokens(Argument::input("k", k), are_keys_packed)?;
        let v = operands.tokens(Argument::input("v", v), are_keys_packed)?;

        let mut extras = Extras::new();
        for (name, object) in given {
            let (extra, elements) = options::extra(name.extract()?)?;
            extras.set(extra, Some(operands.table(Argument { name: extra.name(), object: &object, elements })?));
        }
        // Broadcasting would take the queries of FlashMLA's `[batch, q_len, top]` for KV heads.
        if let Some(&(_, rank @ (2 | 3))) = extras.get(Extra::Indices)
            && (rank == 2 || !has(Extra::CuSeqlensQ)?)
        {
            return Err(PyValueError::new_err(format!(
                "indices has {rank} axes; give it 4 (batch, q_len, kv_heads, top), of which the first three may be 1, \
                 or 3 if cu_seqlens_q packs the queries"
            )));
        }
        Ok(Self { tensors: [q.0, k.0, v.0], batches: [q.1, k.1, v.1], extras })
    }

    fn attention<T: Tensor>(&self, options: Options, view: impl Fn(Located) -> T) -> PyResult<Attention<T>> {
        let [q, k, v] = self.tensors.map(&view);
        Attention::with_extras(q, k, v, options, self.extras.map(|&(tensor, _)| view(tensor))).or_raise()
    }

    fn gradient_shapes(&self, problem: &Problem) -> [([usize; 4], Batch); 3] {
        let [q, k, v] = self.batches;
        [(self.tensors[0].layout().shape(), q), (problem.dk_shape(), k), (problem.dv_shape(), v)]
    }
}
