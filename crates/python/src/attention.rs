//! `heedful.attention` and `heedful.backward`, once the package has converted their optional tensors.

use std::mem;

use heedful::expr::MAX_TENSORS;
use heedful::{Attention, Backward, DType, Extra, Extras, Gradients, Options, Output, Problem, Tensor};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::cuda::Queue;
use crate::error::{OrRaise, exception};
use crate::host::{self, Host};
use crate::library::{Argument, Place};
use crate::operands::{Batch, Located, Operands, Written};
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
    let (Settings { mut options, axes, target, .. }, return_lse) =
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
                let attention = inputs.attention(options, |tensor| host::view(tensor));
                let attention = attention.as_ref().map_err(exception)?;
                let (out, lse) = results(attention.problem())?;
                let views = (host::view_mut(out.at), lse.as_ref().map(|lse| host::floats_mut(lse.at)));
                Host::open(&operands, &target)?.run(attention.problem().flops(), |device, progress| {
                    device.forward_with_progress(attention, views.0, views.1, progress)
                })?;
                (out, lse)
            }
            Place::Cuda(ordinal) => {
                let seed = mem::take(&mut options.seed);
                let attention = inputs.attention(options, |tensor| tensor);
                let attention = attention.as_ref().map_err(exception)?;
                let (out, lse) = results(attention.problem())?;
                Queue::open(operands.py(), &target, ordinal)?.launch(|gpu| {
                    Ok(plans::forward(gpu, attention, out.at, lse.as_ref().map(|lse| lse.at))?.with_seed(seed))
                })?;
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
    let Settings { mut options, axes, target, score_gradients } = Settings::parse(settings)?;
    let mut operands = Operands::new(Argument::input("q", &inputs[0]), axes)?;
    let objects = inputs.each_ref();
    let inputs = Inputs::borrow(&mut operands, objects, extras)?;
    let _event = operands.library.announce("heedful.backward", &objects)?;
    options.deterministic = options.deterministic || operands.library.is_deterministic(operands.py())?;
    let given = Results { results: &results, dlse };
    let wanted = Wanted { bias: wanted[0], sinks: wanted[1], score_tensors: score_gradients };
    let mut new = Vec::with_capacity(4);

    // SAFETY: as for the forward pass.
    unsafe {
        match operands.place() {
            Place::Host => {
                let backward = &given.backward(&mut operands, &inputs, options, |tensor| host::view(tensor))?;
                let problem = backward.attention().problem();
                let gradients = wanted.allocate(&operands, &inputs, problem, &mut new, |it| host::view_mut(it))?;
                Host::open(&operands, &target)?.run(BACKWARD_WORK * problem.flops(), |device, progress| {
                    device.backward_with_progress(backward, gradients, progress)
                })?;
            }
            Place::Cuda(ordinal) => {
                let seed = mem::take(&mut options.seed);
                let backward = &given.backward(&mut operands, &inputs, options, |tensor| tensor)?;
                let problem = backward.attention().problem();
                let gradients = &wanted.allocate(&operands, &inputs, problem, &mut new, |tensor| tensor)?;
                Queue::open(operands.py(), &target, ordinal)?
                    .launch(|gpu| Ok(plans::backward(gpu, backward, gradients)?.with_seed(seed)))?;
            }
        }
    }
    new.into_iter().map(|gradient| operands.finish(gradient)).collect()
}

/// What a backward pass takes beside the forward's inputs.
struct Results<'a, 'py> {
    /// Out, the LSE and out's gradient.
    results: &'a [Bound<'py, PyAny>; 3],
    dlse: Option<&'a Bound<'py, PyAny>>,
}

impl<'py> Results<'_, 'py> {
    fn backward<T: Tensor + Copy>(
        &self,
        operands: &mut Operands<'py>,
        inputs: &Inputs,
        options: Options,
        view: impl Fn(Located) -> T,
    ) -> PyResult<Backward<T>> {
        let attention = inputs.attention(options, &view);
        let attention = attention.as_ref().map_err(exception)?;
        attention.problem().check_differentiable().or_raise()?;
        let (shape, batch, [out, lse, dout]) = (attention.problem().out_shape(), inputs.batches[0], self.results);
        let Output { out, lse } =
            operands.output([Argument::floats("out", out), Argument::floats("lse", lse)], shape, batch)?;
        let dout = operands.like_out(Argument::floats("dout", dout), shape, batch)?;
        let dlse = self.dlse.map(|dlse| operands.like_lse(Argument::floats("dlse", dlse), shape, batch)).transpose()?;
        Backward::new(*attention, Output { out: view(out), lse: view(lse) }, view(dout), dlse.map(&view)).or_raise()
    }
}

/// The optional tensors that get gradients.
struct Wanted {
    bias: bool,
    sinks: bool,
    /// A bit for each.
    score_tensors: u8,
}

impl Wanted {
    /// Adds the arrays to `new`, in the order in which they are returned.
    fn allocate<'py, T>(
        &self,
        operands: &Operands<'py>,
        inputs: &Inputs,
        problem: &Problem,
        new: &mut Vec<Written<'py>>,
        view: impl Fn(Located) -> T,
    ) -> PyResult<Gradients<T>> {
        let mut keep = |gradient: Written<'py>| {
            let at = gradient.at;
            new.push(gradient);
            view(at)
        };
        let mut of_input = |shape, batch| operands.new_gradient(problem.dtype(), shape, batch).map(&mut keep);
        let [q, k, v] = inputs.batches;
        let mut gradients = Gradients::new(
            of_input(inputs.tensors[0].layout().shape(), q)?,
            of_input(problem.dk_shape(), k)?,
            of_input(problem.dv_shape(), v)?,
        );
        let mut of_extra = |extra, is_wanted: bool| {
            let shape = inputs.extra(extra).filter(|_| is_wanted).map(|(input, rank)| (input.layout().shape(), rank));
            shape.map(|(shape, rank)| operands.new_table(DType::F32, &shape[4 - rank..]).map(&mut keep)).transpose()
        };
        gradients.bias = of_extra(Extra::Bias, self.bias)?;
        gradients.sinks = of_extra(Extra::Sinks, self.sinks)?;
        for nth in (0..MAX_TENSORS as u8).filter(|nth| self.score_tensors >> nth & 1 == 1) {
            gradients.score_tensors[usize::from(nth)] = of_extra(Extra::ScoreTensor(nth), true)?;
        }
        Ok(gradients)
    }
}

/// The arrays of a forward call.
struct Inputs {
    tensors: [Located; 3],
    batches: [Batch; 3],
    /// Each with the rank of its array. [`Extras`] has room for all, and each move of it copies kilobytes.
    extras: Vec<(Extra, (Located, usize))>,
}

impl Inputs {
    fn borrow<'py>(
        operands: &mut Operands<'py>,
        [q, k, v]: [&Bound<'py, PyAny>; 3],
        given: &Bound<'py, PyDict>,
    ) -> PyResult<Self> {
        let py = q.py();
        let has = |name: &Bound<'_, PyString>| Ok::<_, PyErr>(!given.is_empty() && given.contains(name)?);
        let are_queries_packed = has(intern!(py, "cu_seqlens_q"))?;
        let q = operands.tokens(Argument::input("q", q), are_queries_packed)?;
        let are_keys_packed = has(intern!(py, "cu_seqlens_k"))?;
        let k = operands.tokens(Argument::input("k", k), are_keys_packed)?;
        let v = operands.tokens(Argument::input("v", v), are_keys_packed)?;

        let mut extras = Vec::with_capacity(given.len());
        for (name, object) in given {
            let (extra, elements) = options::extra(name.extract()?)?;
            extras.push((extra, operands.table(Argument { name: extra.name(), object: &object, elements })?));
        }
        let inputs = Self { tensors: [q.0, k.0, v.0], batches: [q.1, k.1, v.1], extras };
        // Broadcasting would take the queries of FlashMLA's `[batch, q_len, top]` for KV heads.
        if let Some((_, rank @ (2 | 3))) = inputs.extra(Extra::Indices)
            && (rank == 2 || !are_queries_packed)
        {
            return Err(PyValueError::new_err(format!(
                "indices has {rank} axes; give it 4 (batch, q_len, kv_heads, top), of which the first three may be 1, \
                 or 3 if cu_seqlens_q packs the queries"
            )));
        }
        Ok(inputs)
    }

    fn extra(&self, wanted: Extra) -> Option<(Located, usize)> {
        self.extras.iter().find(|(extra, _)| *extra == wanted).map(|&(_, found)| found)
    }

    fn attention<T: Tensor>(&self, options: Options, view: impl Fn(Located) -> T) -> heedful::Result<Attention<T>> {
        let ([q, k, v], mut extras) = (self.tensors, Extras::new());
        self.extras.iter().for_each(|&(extra, (tensor, _))| extras.set(extra, Some(view(tensor))));
        Attention::with_extras(view(q), view(k), view(v), options, extras)
    }
}
