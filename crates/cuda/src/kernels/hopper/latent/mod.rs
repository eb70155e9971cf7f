//! The forward pass for MLA, where the values are the first channels of the keys.
//!
//! O of 64 rows and 512 channels fills half of the registers, so a CTA has one tile, and its warpgroups have different
//! work. One [makes P](scores), with half of Q in its registers. Two [multiply it by the values](values), each for half
//! of the channels. The producer loads each key once, by [TMA](loader) or by [gathering](gather) rows.
//!
//! The tensor cores run `S(j+1)`, with the right half of `P(j)·V` beside it, and then the left half, which is held
//! back to cover the softmax of `S(j+1)`. So the left half of a block of keys stays longer, and has a deeper ring.

mod gather;
mod handover;
mod launch;
mod loader;
mod records;
mod scores;
mod shares;
mod tiling;
mod units;
mod values;

use gather::Gatherer;
use heedful_core::Record;
use heedful_ptx::instruction::{WARPGROUP_WARPS, Warp};
use heedful_ptx::pipeline::{Cue, Mailbox, Relay, Ring};
use heedful_ptx::tile::{SharedTile, WARPGROUP_ROWS};
use heedful_ptx::{Kernel, Module, Target};
use loader::TmaLoader;
use shares::{Dealing, Work};
pub use tiling::LatentTiling;
use values::{Ending, Side};

use crate::kernels::forward::{ForwardJob, ForwardParams};
use crate::kernels::indices::Indices;
use crate::kernels::persistent::cta;
use crate::kernels::persistent::jobs::{JobQueue, ParkedJob};

type Latent = crate::Forward<LatentTiling>;

/// A CTA's rows, and the keys of a block.
const ROWS: u32 = WARPGROUP_ROWS;
const KEYS: u32 = 64;

/// The channels of the left half of a key, and of each half of a value. The right half of a key has the rest.
const HALF: u32 = 256;

const LEFT_STAGES: u32 = 3;
const RIGHT_STAGES: u32 = 2;
const P_STAGES: u32 = 2;

/// For each thread of a warpgroup that holds a half of O, for which the assembler needs 154.
const VALUE_REGISTERS: u32 = 160;

/// What that leaves for a thread of the producer and one that makes P.
const OTHER_REGISTERS: u32 = 512 - 2 * VALUE_REGISTERS;

/// What passes between the warpgroups.
#[derive(Clone, Copy)]
struct Pipelines<'a, 'k> {
    jobs: JobQueue<'k, ForwardJob<'a, 'k>>,
    /// The number of each tile that is drawn, where several warps load.
    drawn: Option<Mailbox<'k>>,
    /// For each warp that makes P.
    parked: ParkedJob<'k, ForwardJob<'a, 'k>>,
    /// The left half of Q.
    queries: Ring<'k>,
    /// The left halves of a tile's blocks. Under `indices`, a sidecar has a bit for each key that is seen.
    left: Ring<'k>,
    /// The right half of Q, on its way to registers, and then those of the blocks.
    right: Ring<'k>,
    /// Each block's P. A sidecar has what each row of O must be multiplied by before it is added to.
    p: Ring<'k>,
    endings: Relay<'k, { Ending::WORDS }>,
    /// Starts the left half of `P·V`.
    cue: Cue<'k>,
}

impl Latent {
    pub(crate) fn module(&self) -> Module {
        let k = &Kernel::new(format!("heedful_{self}"), Target::Sm90a, cta::threads(3));
        let tma = (!self.tiling.gathers).then(|| TmaLoader::declare(k, self));
        let gatherer = self.tiling.gathers.then(|| Gatherer::declare(k, self));
        let indices = self.features.indices.then(|| k.argument::<Indices>("indices"));
        let dealing = Dealing::declare(k, self);
        let params = &self.declare(k);
        let pipelines = self.pipelines(k, params);
        let alignment = tma.map_or_else(|| k.value(1), |tma| tma.alignment());
        let work = &Work::new(params, dealing, alignment, indices);
        k.publish_barriers();
        if self.tiling.balanced {
            k.let_next_kernel_start();
        }

        let Warp { group, in_group: warp } = k.warp();
        k.if_(group.eq(0).uniform(), || {
            k.shrink_registers(self.producer_registers());
            tma.inspect(|tma| tma.produce(work, pipelines, warp));
            gatherer.inspect(|gatherer| gatherer.produce(work, pipelines, warp));
        })
        .otherwise(|| {
            k.if_(group.eq(1).uniform(), || {
                k.grow_registers(OTHER_REGISTERS - self.producer_registers());
                scores::run(self, work, pipelines, warp);
            })
            .otherwise(|| {
                k.grow_registers(VALUE_REGISTERS);
                k.if_(group.eq(2).uniform(), || values::run(self, work, pipelines, Side::Left))
                    .otherwise(|| values::run(self, work, pipelines, Side::Right));
            });
        });
        k.finish()
    }

    /// Widening takes all that the warpgroup that makes P can spare, which is more with a narrower Q or no band.
    fn producer_registers(&self) -> u32 {
        match (self.features.record, self.features.indices) {
            (Some(Record::V4), _) => 56,
            (Some(Record::V32), true) => 48,
            (None, _) if !self.tiling.gathers => 32,
            (Some(Record::V32), false) | (None, _) => 40,
        }
    }

    fn pipelines<'a, 'k>(&self, k: &'k Kernel, params: &'a ForwardParams<'k>) -> Pipelines<'a, 'k> {
        let rings = [(HALF, 1), (HALF, LEFT_STAGES), (self.width - HALF, RIGHT_STAGES)];
        let tiles =
            rings.map(|(columns, stages)| (SharedTile::reserve(k, self.dtypes.q, KEYS, columns, stages), stages));
        let p = SharedTile::reserve(k, self.dtypes.q, ROWS, KEYS, P_STAGES);
        let loaders = if self.tiling.gathers { WARPGROUP_WARPS } else { 1 };
        let [queries, left, right] =
            tiles.map(|(tile, stages)| Ring::written(k, tile, stages, loaders, WARPGROUP_WARPS));
        Pipelines {
            jobs: JobQueue::new(k, params, 3 * WARPGROUP_WARPS),
            drawn: (loaders > 1 && !self.tiling.balanced).then(|| Mailbox::new(k, 1, 1, loaders)),
            parked: ParkedJob::reserve(k, params, WARPGROUP_WARPS),
            queries,
            left: if self.features.indices { left.with_sidecar(16) } else { left },
            right,
            p: Ring::written(k, p, P_STAGES, WARPGROUP_WARPS, 2 * WARPGROUP_WARPS).with_sidecar(4 * ROWS),
            endings: Relay::new(k, 2),
            cue: Cue::new(k),
        }
    }
}
