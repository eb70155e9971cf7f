//! Hopper's kernel, which is five matrix products.
//!
//! The whole grid works on one [patch](patches) of blocks at a time. It first writes their P and dS to the workspace, a
//! block for each [task](task). Then each task multiplies out a column or a row of those, for 256 channels of one
//! gradient. CTAs so read the same operands at the same time, from L2, and no sum is shared: there are no atomics, and
//! every call is deterministic.

mod consumer;
mod launch;
mod patches;
mod producer;
mod task;

use consumer::Consumer;
use heedful_core::DTypes;
use heedful_ptx::instruction::{Float, WARPGROUP_WARPS};
use heedful_ptx::pipeline::{Parcel, Ring};
use heedful_ptx::tile::{SharedTile, WARP_ROWS, WARPGROUP_ROWS};
use heedful_ptx::{Kernel, Module, Target};
use launch::Operands;
use producer::Producer;
use task::Task;

use crate::kernels::backward::{Backward, GradientTiling};
use crate::kernels::persistent::cta;
use crate::kernels::persistent::jobs::JobQueue;
use crate::{Family, Features};

const CONSUMERS: u32 = 2;
const CONSUMER_WARPS: u32 = CONSUMERS * WARPGROUP_WARPS;

/// The side of what one copy loads, which is a panel of a stage. It is the depth of every step.
const SQUARE: u32 = WARPGROUP_ROWS;

/// The keys of a tile, and the queries of a block.
const BLOCK: u32 = CONSUMERS * SQUARE;

/// The most channels of a gradient that one task has.
const WIDEST_SLICE: u32 = 256;

const STAGES: u32 = 4;

/// The producer keeps its place in five loops, and with fewer spills in a ragged kernel.
const PRODUCER_REGISTERS: u32 = 88;

/// The choices that change the speed of Hopper's wide backward kernel, and not what it computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PatchTiling {
    /// The queries whose scores are computed at once: 128, or 64.
    pub queries: u32,
}

impl GradientTiling for PatchTiling {
    const FAMILY: Family = Family::Hopper;
    const WIDTHS: &[(u32, u32)] = super::WIDTHS;
    const WRITES_DQ: bool = true;

    /// The most that fit in registers.
    fn fastest(_: DTypes<Float>, _: u32, features: Features) -> Self {
        Self { queries: if features.score_options() + usize::from(features.dropout) <= 2 { BLOCK } else { SQUARE } }
    }

    fn keys(&self) -> u32 {
        BLOCK
    }

    fn queries(&self) -> u32 {
        self.queries
    }
}

/// What passes between the warps.
#[derive(Clone, Copy)]
struct Pipelines<'a, 'k> {
    tasks: JobQueue<'k, Task<'a, 'k>>,
    /// A stage has a square for each consumer, and then the operand that they share.
    operands: Ring<'k>,
    stats: Parcel<'k>,
}

impl Backward<PatchTiling> {
    pub(crate) fn module(&self) -> Module {
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm90a, cta::threads(CONSUMERS));
        let (operands, params) = (&Operands::declare(k, self.features), &self.declare(k));
        let stages = SharedTile::reserve(k, self.dtypes.q, SQUARE, BLOCK + WIDEST_SLICE, STAGES);
        let staging = SharedTile::reserve(k, self.dtypes.q, WARP_ROWS, self.tiling.queries, CONSUMER_WARPS);
        let pipelines = Pipelines {
            stats: Parcel::new(k, params.tiles.stat_bytes(), CONSUMER_WARPS),
            operands: Ring::new(k, stages, STAGES, CONSUMER_WARPS),
            tasks: JobQueue::new(k, params, CONSUMER_WARPS),
        };
        let produce = || Producer::run(k, params, operands, pipelines);
        cta::specialise(
            k,
            CONSUMERS,
            PRODUCER_REGISTERS,
            |warp| _ = k.if_(warp.eq(0).uniform(), produce),
            |warp| Consumer::run(params, operands, pipelines, staging, warp),
        );
        k.finish()
    }
}
