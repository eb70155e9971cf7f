//! The forward pass: one kernel, and under split-K a second that combines the splits.

use heedful_core::{Attention, DType, Output, Result};

use super::attention::{AttentionInputs, Jobs};
use super::builder::{PlanBuilder, in_quads};
use super::{Plan, Step};
use crate::{BufferView, Gpu, KernelKind};

impl Plan {
    /// Plans [`Gpu::forward`].
    pub fn forward(
        gpu: &Gpu,
        attention: &Attention<BufferView>,
        out: &BufferView,
        lse: Option<&BufferView>,
    ) -> Result<Self> {
        attention.check_outputs_at(out, lse.map(|lse| lse.as_dense_vector("lse", DType::F32)).transpose()?)?;
        let (problem, mut builder) = (attention.problem(), PlanBuilder::new(gpu));
        gpu.check_lengths(problem)?;
        if problem.rows() == 0 {
            return builder.finish();
        }

        let inputs = AttentionInputs::new(&mut builder, attention)?;
        let mut jobs = inputs.jobs(gpu, KernelKind::Forward);
        jobs.split(gpu.profile().splits(problem, jobs.count, jobs.streamed));
        if jobs.splits == 1 {
            let out = builder.writable(out, jobs.dtype())?;
            add_rounds(&mut builder, &inputs, &jobs, &out, lse)?;
        } else {
            let [batch, q_len, heads, width] = in_quads(problem.out_shape());
            let parts = Output {
                out: gpu.zeros("the outputs of split keys", DType::F32, [jobs.splits * batch, q_len, heads, width])?,
                lse: blank_lse(gpu, &inputs, &jobs)?,
            };
            add_rounds(&mut builder, &inputs, &jobs, &parts.out, Some(&parts.lse))?;
            builder.push(Step::combine(&parts, jobs.splits, out, lse));
        }
        builder.finish()
    }
}

fn add_rounds(
    builder: &mut PlanBuilder<'_>,
    inputs: &AttentionInputs<'_>,
    jobs: &Jobs,
    out: &BufferView,
    lse: Option<&BufferView>,
) -> Result<()> {
    // A round cannot overwrite the `row_sum` that it reads, since all slices of a row need it.
    let last = jobs.rounds() - 1;
    let handed_on = (0..last.min(2)).map(|_| blank_lse(builder.gpu, inputs, jobs)).collect::<Result<Vec<_>>>()?;
    let mut earlier = None;
    for round in 0..=last {
        let written = if round == last { lse } else { Some(&handed_on[round % 2]) };
        let step = inputs.step(jobs, round).count("is_invariant", inputs.problem().options().deterministic.into());
        builder.push(step.quads("out", out).tensor("lse", written).tensor("earlier_lse", earlier));
        earlier = written;
    }
    Ok(())
}

/// Room for each row's `row_max` and `row_sum`, in each split.
fn blank_lse(gpu: &Gpu, inputs: &AttentionInputs<'_>, jobs: &Jobs) -> Result<BufferView> {
    gpu.zeros("the totals of partial results", DType::F32, [1, 1, 2, jobs.splits * inputs.problem().rows()])
}
