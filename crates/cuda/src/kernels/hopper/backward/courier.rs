//! The two warps that take dQ from shared memory to the accumulator, in a kernel that has them.
//!
//! A turn at the accumulator takes several trips to L2, as long as a step in all, for which a consumer could not wait.

use heedful_ptx::pipeline::{Destination, Mailbox, Outbox, Sender};
use heedful_ptx::{Kernel, Val};

use super::tiling::CONSUMERS;
use crate::QueryTiles;
use crate::kernels::backward::{BackwardJob, BackwardParams, QueryBlock};

const LABEL_SLOTS: u32 = 4;

/// The record of the label that ends the couriers' work.
const NO_MORE_BLOCKS: i32 = -1;

/// The consumers fill the outbox, and the warp that loads a block says where its dQ goes.
#[derive(Clone, Copy)]
pub(super) struct Couriers<'k> {
    pub outbox: Outbox<'k>,
    /// A block's record, and the number of tiles that are ahead there.
    labels: Mailbox<'k>,
}

/// The loading warp's end.
pub(super) struct Labeller<'k>(&'k Kernel, Sender<'k>);

impl<'k> Couriers<'k> {
    pub(super) fn new(k: &'k Kernel, tiles: QueryTiles) -> Self {
        Self {
            outbox: Outbox::new(k, tiles.share_columns(), CONSUMERS),
            labels: Mailbox::new(k, LABEL_SLOTS, 2, CONSUMERS),
        }
    }

    pub(super) fn labeller(self, k: &'k Kernel) -> Labeller<'k> {
        Labeller(k, self.labels.sender())
    }

    /// The work of one `consumer`'s courier.
    pub(super) fn run(self, params: &BackwardParams<'k>, consumer: Val<'k, i32>) {
        let (dq_accum, courier, labels) =
            (params.common.dq_accum, self.outbox.courier(consumer), self.labels.receiver());
        let next = || {
            let label: Vec<_> = labels.receive().into_iter().map(|word| word.of_first_lane()).collect();
            (label[0].ne(NO_MORE_BLOCKS).uniform(), [label[0], label[1]])
        };
        consumer.kernel().while_let(next, |[record, ahead]| {
            courier.deliver(Destination {
                sums: dq_accum.share(params.tiles, record, consumer),
                counter: dq_accum.turn(record, consumer),
                ahead: params.ordered.then_some(ahead),
            });
        });
        courier.finish();
    }
}

impl<'k> Labeller<'k> {
    pub(super) fn announce(&self, job: &BackwardJob<'_, 'k>, block: QueryBlock<'k>) {
        self.1.send(&[block.record, job.tiles_ahead(block).unwrap_or(block.record)]);
    }

    pub(super) fn finish(self) {
        self.1.send(&[self.0.value(NO_MORE_BLOCKS); 2]);
    }
}
