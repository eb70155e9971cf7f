//! The plan of a backward pass.

use heedful_core::{Attention, Backward, DType, DeviceView, Extra, Extras, Gradients, Layout, Problem, Result, Tensor};

use super::{Access, Plan, PlanBuilder};
use crate::kernels::backward::parts::PartSums;
use crate::kernels::backward::preprocess::PreprocessOperands;
use crate::kernels::backward::{BackwardOperands, DqAccumulator, exact, parts, postprocess, preprocess, sum};
use crate::kernels::dispatch::in_family;
use crate::kernels::sequences::Ragged;
use crate::{BackwardKernel, Card, QueryTiles, SparseBackward};

impl Plan {
    /// Plans a backward pass on `card`.
    pub fn backward(card: &Card, backward: &Backward<DeviceView>, gradients: &Gradients<DeviceView>) -> Result<Self> {
        let attention = backward.attention();
        let card = &*card.less(attention.problem().options().sm_margin);
        if !attention.problem().has(Extra::Indices) {
            return Self::tuned_backward(
                card,
                backward,
                gradients,
                BackwardKernel::for_call(card, attention, gradients)?,
            );
        }
        card.check_supports_backward(attention.problem())?;
        let kernel = SparseBackward::for_call(card, attention);
        Self::around(card, backward, gradients, kernel.query_tiles(), |builder, operands| {
            kernel.plan(builder, attention, operands, gradients)
        })
    }

    /// Plans a backward pass with a given kernel, in place of the best known.
    pub fn tuned_backward(
        card: &Card,
        backward: &Backward<DeviceView>,
        gradients: &Gradients<DeviceView>,
        kernel: BackwardKernel,
    ) -> Result<Self> {
        kernel.check_fits(card, backward.attention(), gradients)?;
        let tiles = kernel.query_tiles();
        Self::around(card, backward, gradients, tiles, |builder, operands| {
            plan_dense(builder, backward.attention(), operands, gradients, kernel)
        })
    }

    /// The steps of `main`, between the kernel that writes the rows' statistics and the one that sums the sinks' gradient.
    fn around(
        card: &Card,
        backward: &Backward<DeviceView>,
        gradients: &Gradients<DeviceView>,
        tiles: QueryTiles,
        main: impl FnOnce(&mut PlanBuilder<'_>, &PreprocessOperands) -> Result<()>,
    ) -> Result<Self> {
        backward.check_outputs(gradients)?;
        let (attention, mut builder) = (backward.attention(), PlanBuilder::new(card));
        let problem = attention.problem();
        if problem.rows() == 0 {
            gradients.iter().try_for_each(|(_, gradient)| builder.clear(gradient))?;
            return Ok(builder.finish());
        }

        let (dq_accum, ragged) =
            (DqAccumulator::plan(&mut builder, problem, tiles)?, Ragged::plan(&mut builder, attention)?);
        let out = builder.input(Access::Threads, &backward.output().out)?;
        let dout = builder.input(Access::Threads, backward.dout())?;
        let sink_terms = gradients.sinks.map(|_| builder.reserve::<f32>(problem.rows() as u128)).transpose()?;
        let given = preprocess::RowInputs::new(backward, sink_terms);
        let operands = PreprocessOperands { dq_accum, given, out, dout, ragged };
        builder.push(preprocess::step(tiles, backward, &operands));
        main(&mut builder, &operands)?;
        if let Some((terms, dsinks)) = sink_terms.zip(gradients.sinks) {
            let [batch, heads, q_len] = problem.lse_shape();
            let heads_last = Layout::strided(
                DType::F32,
                [1, batch, q_len, heads],
                [0, (heads * q_len) as isize, 1, q_len as isize],
            )?;
            builder.push(sum::step(card, &DeviceView::new(terms, heads_last)?, &dsinks));
        }
        Ok(builder.finish())
    }
}

fn plan_dense(
    builder: &mut PlanBuilder<'_>,
    attention: &Attention<DeviceView>,
    &PreprocessOperands { dq_accum, given, dout, ragged, .. }: &PreprocessOperands,
    gradients: &Gradients<DeviceView>,
    kernel: BackwardKernel,
) -> Result<()> {
    let (card, problem, tiles) = (builder.card, attention.problem(), kernel.query_tiles());
    let mut part_sums = [gradients.k, gradients.v].map(|gradient| PartSums::new(&gradient, &gradient, 1));
    let dq = builder.output(&gradients.q)?;
    if gradients.k.layout().is_empty() {
        learned(gradients).try_for_each(|(_, gradient)| builder.clear(gradient))?;
        if kernel.writes_dq() {
            builder.clear(&dq)?;
        }
    } else {
        let whole = [builder.output(&gradients.k)?, builder.output(&gradients.v)?];
        let parts = if kernel.writes_dq() { 1 } else { parts::fastest(card, problem, kernel.keys()) };
        let (dk, dv) = (parts::room(builder, &whole[0], parts)?, parts::room(builder, &whole[1], parts)?);
        if problem.has(Extra::KvLengths) || problem.has(Extra::LeftPadding) {
            // The kernel writes only the slots that hold keys.
            [dk, dv].iter().try_for_each(|gradient| builder.clear(gradient))?;
        }
        let mut sums = Extras::new();
        for (tensor, gradient) in learned(gradients) {
            sums = sums.with(tensor, Some(zeros_for(builder, problem, tensor, gradient)?));
        }
        let operands = BackwardOperands { dq_accum, given, ragged, dout, parts, dq, dk, dv, sums };
        in_family!(backward kernel, kernel => kernel.plan(builder, attention, &operands))?;
        part_sums = [PartSums::new(&dk, &whole[0], parts), PartSums::new(&dv, &whole[1], parts)];
        for (tensor, gradient) in learned(gradients) {
            if let Some(sums) = sums.get(tensor).filter(|&sums| sums != gradient) {
                builder.push(if tensor == Extra::Bias { sum::step } else { exact::step }(card, sums, gradient));
            }
        }
    }
    if !kernel.writes_dq() {
        builder.push(postprocess::step(tiles, problem, dq_accum, ragged, &dq, part_sums));
    }
    Ok(())
}

/// The gradients to which scores add.
fn learned(gradients: &Gradients<DeviceView>) -> impl Iterator<Item = (Extra, &DeviceView)> {
    gradients.of_extras().map(|(_, tensor, gradient)| (tensor, gradient)).filter(|&(tensor, _)| tensor != Extra::Sinks)
}

/// Zeros to which the kernel adds the terms of a `gradient`: that itself, unless several may meet in one of its elements
/// and their order must not matter.
fn zeros_for(
    builder: &mut PlanBuilder<'_>,
    problem: &Problem,
    tensor: Extra,
    gradient: &DeviceView,
) -> Result<DeviceView> {
    let (scores, mut terms) = ([problem.batch(), problem.heads(), problem.q_len(), problem.kv_len()], *gradient);
    if problem.options().deterministic && tensor != Extra::Bias {
        return exact::zeros(builder, gradient);
    }
    if problem.options().deterministic && gradient.layout().shape() != scores {
        let layout = Layout::contiguous(DType::F32, scores)?;
        terms = DeviceView::new(builder.reserve::<f32>(layout.len() as u128)?, layout)?;
    }
    builder.clear(&terms).map(|()| terms)
}

impl Card {
    /// Fails, saying why, unless we have a backward kernel for `problem` on this GPU.
    pub fn check_supports_backward(&self, problem: &Problem) -> Result<()> {
        if problem.has(Extra::Indices) {
            return problem.check_differentiable().and_then(|()| self.check_supports(problem));
        }
        BackwardKernel::for_problem(self, problem).map(drop)
    }
}
