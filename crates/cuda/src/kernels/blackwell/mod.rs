//! The forward pass on Blackwell, by `tcgen05`. **It has run only on our emulator, never on hardware.**
//!
//! One block stays on each multiprocessor. Two warps load, one issues every product, and sixteen do the softmax, in two
//! teams that each own half of a tile's 256 rows. Scores, weights and sums all lie in tensor memory.
//!
//! The teams share one matrix of scores, which a team holds only for as long as it takes to read it. That keeps them
//! half a step apart, and leaves room for weights to have columns of their own. So a team's next scores are computed
//! while it works on the last, and no product overwrites what an unfinished one reads.

mod issuer;
mod team;
mod tiling;

use heedful_core::{Attention, DeviceView, Result};
use heedful_ptx::instruction::WARPGROUP_WARPS;
use heedful_ptx::pipeline::Baton;
use heedful_ptx::tile::{TENSOR_ROWS, TensorMemory, TensorOperand, TensorSums, WARP_ROWS};
use heedful_ptx::{Kernel, Module, Target};
pub use tiling::Tiling;

use super::persistent::block;
use super::persistent::inputs::{self, Inputs};
use super::persistent::loader::{Pipes, produce};
use crate::plan::Draft;
use crate::{ForwardKernel, Order};

type Forward = crate::Forward<Tiling>;

const TEAMS: u32 = 2;
const TEAM_WARPS: u32 = TENSOR_ROWS / WARP_ROWS;
const CONSUMERS: u32 = TEAMS * TEAM_WARPS / WARPGROUP_WARPS;

/// Keys in a block. With heads of 128, the matrices then fill tensor memory exactly.
const KEYS: u32 = 128;

/// The first of the producer's warps that does not load.
const ISSUING_WARP: i32 = 2;

/// What lies in tensor memory, and who may use it.
#[derive(Clone, Copy)]
struct Matrices<'k> {
    scores: TensorSums<'k>,
    /// The first team's; the other's follow.
    weights: TensorOperand<'k>,
    sums: TensorSums<'k>,
    scores_baton: Baton<'k>,
    /// For a team's weights and its sums together, as one product uses both.
    sums_baton: Baton<'k>,
}

impl Forward {
    pub(crate) fn module(&self) -> Module {
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm100a, block::threads(CONSUMERS));
        let (inputs, call) = (Inputs::declare(k, self.features), &self.declare(k));
        let pipes = Pipes::new(k, self, self.tiling.rings(), call);
        let mut memory = TensorMemory::allocate(k, ISSUING_WARP);
        let matrices = Matrices {
            scores: memory.sums(KEYS, 1),
            sums: memory.sums(self.v_width, TEAMS),
            weights: memory.operands(self.dtype, KEYS, TEAMS),
            scores_baton: Baton::shared(k, TEAMS, TEAM_WARPS),
            sums_baton: Baton::for_each(k, TEAMS, TEAM_WARPS),
        };
        block::specialise(
            k,
            CONSUMERS,
            self.features,
            |warp| {
                produce(call, &inputs, pipes, warp);
                k.if_(warp.eq(ISSUING_WARP).uniform(), || {
                    self.issue_products(k, call, pipes, matrices);
                    memory.free();
                });
            },
            |warp| self.weigh_scores(k, call, pipes.jobs, matrices, warp),
        );
        k.finish()
    }

    /// Adds the steps of a call that has rows.
    pub(crate) fn plan(
        self,
        draft: &mut Draft<'_>,
        attention: &Attention<DeviceView>,
        out: &DeviceView,
        lse: Option<u64>,
        order: Order,
    ) -> Result<()> {
        self.plan_with(draft, attention, (out, lse), order, |draft, grid| {
            inputs::launch(draft, attention, (ForwardKernel::Blackwell(self), self.tiling.rings()), &grid, order)
        })
    }
}
