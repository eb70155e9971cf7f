//! The plans of training steps, kept for the next step.
//!
//! PyTorch's allocator gives a layer the same addresses at each step, and in a model planning finds the processor's
//! caches cold: on an H100's host it took a fifth of the time of a backward pass.
//!
//! Each call with dropout has a seed of its own, so callers leave it out, and give it to the plan that they get.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};

use heedful::cuda::{Gpu, Plan};
use heedful::{Attention, Backward, Extras, Gradients, Problem, Result, Tensor};
use pyo3::pyfunction;

use crate::operands::Located;

/// Both passes of 128 layers, which is a few megabytes. With more, all are forgotten.
const MOST_PLANS: usize = 256;

static REUSED: AtomicUsize = AtomicUsize::new(0);

/// All that a plan is made from, but for the GPU.
#[derive(PartialEq)]
struct Key {
    problem: Problem,
    inputs: [Located; 3],
    extras: Extras<Located>,
    /// Out and the LSE, their gradients, and the inputs' gradients.
    others: [Option<Located>; 9],
}

struct Entry {
    gpu: Gpu,
    key: Key,
    plan: Plan,
}

/// How many passes have found their plan here.
#[pyfunction]
pub(crate) fn plans_reused() -> usize {
    REUSED.load(Ordering::Relaxed)
}

pub(crate) fn forward(gpu: &Gpu, attention: &Attention<Located>, out: Located, lse: Option<Located>) -> Result<Plan> {
    let plan = || gpu.plan(attention, out, lse.map(|lse| lse.address()));
    // With no LSE it is not training, and a step of decoding never has the lengths of another.
    if lse.is_none() {
        return plan();
    }
    remembered(gpu, attention, [Some(out), lse, None, None, None, None, None, None, None], plan)
}

pub(crate) fn backward(gpu: &Gpu, backward: &Backward<Located>, gradients: &Gradients<Located>) -> Result<Plan> {
    let (output, dout, dlse) = (backward.output(), *backward.dout(), backward.dlse().copied());
    let plan = || gpu.plan_backward(backward, gradients);
    // Every call's key would grow by their places.
    if gradients.score_tensors.iter().any(Option::is_some) {
        return plan();
    }
    let Gradients { q, k, v, bias, sinks, .. } = *gradients;
    let others = [Some(output.out), Some(output.lse), Some(dout), dlse, Some(q), Some(k), Some(v), bias, sinks];
    remembered(gpu, backward.attention(), others, plan)
}

fn remembered(
    gpu: &Gpu,
    attention: &Attention<Located>,
    others: [Option<Located>; 9],
    plan: impl FnOnce() -> Result<Plan>,
) -> Result<Plan> {
    static PLANS: LazyLock<Mutex<HashMap<[u64; 3], Entry>>> = LazyLock::new(Mutex::default);
    let inputs = [*attention.q(), *attention.k(), *attention.v()];
    let key = Key { problem: *attention.problem(), inputs, extras: *attention.extras(), others };
    let place = [Some(inputs[0]), others[0], others[4]].map(|tensor| tensor.map_or(0, |tensor| tensor.address()));

    let mut plans = PLANS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(entry) = plans.get(&place).filter(|entry| entry.key == key && entry.gpu.plans_like(gpu)) {
        REUSED.fetch_add(1, Ordering::Relaxed);
        return Ok(entry.plan.clone());
    }
    let plan = plan()?;
    if plans.len() == MOST_PLANS {
        plans.clear();
    }
    plans.insert(place, Entry { gpu: gpu.clone(), key, plan: plan.clone() });
    Ok(plan)
}
