//! Collecting a plan's steps, with the copies that bring awkward layouts into whole quads and back.

use heedful_core::transfer::{broadcast_like, distinct};
use heedful_core::{DType, Layout, Result, Tensor};

use super::{Plan, Step};
use crate::{BufferView, Gpu, Kernel};

pub(super) struct PlanBuilder<'a> {
    pub gpu: &'a Gpu,
    steps: Vec<Step>,
    /// These follow all other steps.
    copies_out: Vec<Step>,
}

impl<'a> PlanBuilder<'a> {
    pub(super) fn new(gpu: &'a Gpu) -> Self {
        Self { gpu, steps: Vec::new(), copies_out: Vec::new() }
    }

    pub(super) fn push(&mut self, step: Step) {
        self.steps.push(step);
    }

    pub(super) fn finish(mut self) -> Result<Plan> {
        self.steps.append(&mut self.copies_out);
        Plan::new(self.gpu, &self.steps)
    }

    /// Sums `terms` along the axes on which `total` has size 1.
    pub(super) fn sum(&mut self, terms: Option<&BufferView>, total: &BufferView) {
        let count = total.layout().len();
        let length = terms.map_or(0, |terms| terms.layout().len()) / count.max(1);
        for step in Step::by_stretch(self.gpu, Kernel::Sum, count, length) {
            self.push(step.tensor("terms", terms).tensor("total", total));
        }
    }

    /// Fills a tensor with zeros, each time that the plan runs.
    pub(super) fn clear(&mut self, tensor: &BufferView) {
        self.sum(None, tensor);
    }

    /// `input`, or a copy whose rows are padded with zeros to whole quads. Rows that are broadcast are copied once.
    pub(super) fn readable(&mut self, input: &BufferView) -> Result<BufferView> {
        if is_in_quads(input) {
            return Ok(input.clone());
        }
        let layout = input.layout();
        let (mut strides, width) = (layout.strides(), layout.shape()[3]);
        strides[3] = 1;
        let padded = Layout::strided(layout.dtype(), in_quads(layout.shape()), strides)?;
        let rows @ [batch, length, heads, _] = distinct(&padded).shape();
        let copy = self.gpu.zeros("an aligned copy of an input", layout.dtype(), rows)?;
        self.push(Step::copy(&input.part([0; 4], [batch, length, heads, width])?, &copy));
        copy.with_layout(broadcast_like(copy.layout(), &padded)?)
    }

    /// `output`, or a stand-in of whole quads of this dtype that is copied there in the end.
    pub(super) fn writable(&mut self, output: &BufferView, dtype: DType) -> Result<BufferView> {
        if is_in_quads(output) && output.layout().dtype() == dtype {
            return Ok(output.clone());
        }
        let shape = output.layout().shape();
        let stand_in = self.gpu.zeros("a stand-in for an output", dtype, in_quads(shape))?;
        self.copies_out.push(Step::copy(&stand_in.part([0; 4], shape)?, output));
        Ok(stand_in)
    }
}

impl Step {
    /// `destination` is at least as large as `source`.
    pub(super) fn copy(source: &BufferView, destination: &BufferView) -> Self {
        Self::by_element(Kernel::Copy, source.layout().len(), 1)
            .tensor("source", source)
            .tensor("destination", destination)
    }
}

pub(super) fn in_quads([batch, length, heads, width]: [usize; 4]) -> [usize; 4] {
    [batch, length, heads, width.next_multiple_of(4)]
}

fn is_in_quads(view: &BufferView) -> bool {
    let (layout, shape, strides) = (view.layout(), view.layout().shape(), view.layout().strides());
    let are_rows_aligned = view.offset().is_multiple_of(4 * layout.dtype().size() as u64)
        && (0..3).all(|axis| shape[axis] == 1 || strides[axis] % 4 == 0);
    layout.is_empty() || are_rows_aligned && shape[3].is_multiple_of(4) && strides[3] == 1
}
