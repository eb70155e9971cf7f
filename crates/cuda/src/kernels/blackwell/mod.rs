//! The forward pass on Blackwell, by `tcgen05`. **It has run only on our emulator, never on hardware.**
//!
//! One CTA stays on each multiprocessor. Two warps load, one issues every product, and sixteen do the softmax, as two
//! consumers that each own half of a tile's 256 rows. S, P and O all lie in tensor memory.
//!
//! The consumers share one matrix S, which each holds only for as long as it takes to read it. That keeps them half a
//! step apart, and leaves room for P to have columns of its own. So a consumer's next S is computed while it works on
//! the last, and no product overwrites what an unfinished one reads.

mod consumer;
mod issuer;
mod tiling;

use consumer::Consumer;
use heedful_core::{Attention, DeviceView, Result};
use heedful_ptx::instruction::WARPGROUP_WARPS;
use heedful_ptx::pipeline::Baton;
use heedful_ptx::tile::{TENSOR_ROWS, TensorAccumulator, TensorMemory, TensorOperand, WARP_ROWS};
use heedful_ptx::{Kernel, Module, Target};
pub use tiling::Tiling;

use super::persistent::cta;
use super::persistent::inputs::{self, TmaInputs};
use super::persistent::producer::{Pipelines, produce};
use crate::plan::PlanBuilder;
use crate::{ForwardKernel, Order};

type Forward = crate::Forward<Tiling>;

/// Each is two warpgroups.
const CONSUMERS: u32 = 2;
const CONSUMER_WARPS: u32 = TENSOR_ROWS / WARP_ROWS;
const CONSUMER_WARPGROUPS: u32 = CONSUMERS * CONSUMER_WARPS / WARPGROUP_WARPS;

/// Keys in a block. With heads of 128, the matrices then fill tensor memory exactly.
const KEYS: u32 = 128;

/// The first of the producer's warps that does not load.
const ISSUING_WARP: i32 = 2;

/// What lies in tensor memory, and who may use it.
#[derive(Clone, Copy)]
struct Matrices<'k> {
    s: TensorAccumulator<'k>,
    /// The first consumer's; the other's follow.
    p: TensorOperand<'k>,
    o: TensorAccumulator<'k>,
    s_baton: Baton<'k>,
    /// For a consumer's P and its O together, as one product uses both.
    o_baton: Baton<'k>,
}

impl Forward {
    pub(crate) fn module(&self) -> Module {
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm100a, cta::threads(CONSUMER_WARPGROUPS));
        let (inputs, params) = (TmaInputs::declare(k, self.features), &self.declare(k));
        let pipelines = Pipelines::new(k, self, self.tiling.rings(), params);
        let mut memory = TensorMemory::allocate(k, ISSUING_WARP);
        let matrices = Matrices {
            s: memory.accumulators(KEYS, 1),
            o: memory.accumulators(self.v_width, CONSUMERS),
            p: memory.operands(self.dtypes.q, KEYS, CONSUMERS),
            s_baton: Baton::shared(k, CONSUMERS, CONSUMER_WARPS),
            o_baton: Baton::for_each(k, CONSUMERS, CONSUMER_WARPS),
        };
        cta::specialise(
            k,
            CONSUMER_WARPGROUPS,
            cta::fewest_producer_registers(self.features),
            |warp| {
                produce(params, &inputs, pipelines, warp);
                k.if_(warp.eq(ISSUING_WARP).uniform(), || {
                    self.issue_products(k, pipelines, matrices);
                    memory.free();
                });
            },
            |warp| Consumer::new(k, self, params, matrices, warp).run(pipelines.jobs),
        );
        k.finish()
    }

    /// Adds the steps of a call that has rows.
    pub(crate) fn plan(
        self,
        builder: &mut PlanBuilder<'_>,
        attention: &Attention<DeviceView>,
        out: &DeviceView,
        lse: Option<u64>,
        order: Order,
    ) -> Result<()> {
        self.plan_with(builder, attention, (out, lse), order, |builder, grid| {
            inputs::launch(builder, attention, (ForwardKernel::Blackwell(self), self.tiling.rings()), &grid, order)
        })
    }
}
