//! The plan of a forward pass.

use heedful_core::{Attention, DeviceView, Extra, Problem, Result};

use super::{Plan, PlanBuilder};
use crate::kernels::dispatch::in_family;
use crate::kernels::softmax::SoftmaxParams;
use crate::{Card, ForwardKernel, Order};

impl Plan {
    /// Plans a forward pass on `card`.
    pub fn new(card: &Card, attention: &Attention<DeviceView>, out: DeviceView, lse: Option<u64>) -> Result<Self> {
        let card = &*card.less(attention.problem().options().sm_margin);
        let kernel = ForwardKernel::for_call(card, attention)?;
        Self::with_kernel(card, attention, out, lse, kernel, kernel.order(card, attention.problem()))
    }

    /// Plans a forward pass with a given kernel and order of work, in place of the best known.
    pub fn tuned(
        card: &Card,
        attention: &Attention<DeviceView>,
        out: DeviceView,
        lse: Option<u64>,
        kernel: ForwardKernel,
        order: Order,
    ) -> Result<Self> {
        kernel.check_fits(card, attention, order)?;
        Self::with_kernel(card, attention, out, lse, kernel, order)
    }

    fn with_kernel(
        card: &Card,
        attention: &Attention<DeviceView>,
        out: DeviceView,
        lse: Option<u64>,
        kernel: ForwardKernel,
        order: Order,
    ) -> Result<Self> {
        attention.check_outputs(&out, lse)?;
        let (problem, mut builder) = (attention.problem(), PlanBuilder::new(card));
        if problem.rows() == 0 || problem.kv_len() == 0 && !problem.has(Extra::Sinks) {
            builder.clear(&out)?;
            let empty_lse = SoftmaxParams::new(attention, lse).empty_lse;
            lse.inspect(|&lse| builder.fill(lse, empty_lse.to_bits(), problem.rows()));
        } else {
            in_family!(forward kernel, kernel => kernel.plan(&mut builder, attention, &out, lse, order))?;
        }
        Ok(builder.finish())
    }
}

impl Card {
    /// Fails, saying why, unless we have a kernel for `problem` on this GPU.
    pub fn check_supports(&self, problem: &Problem) -> Result<()> {
        ForwardKernel::for_problem(self, problem).map(drop)
    }
}
