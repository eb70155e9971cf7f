//! Warp specialisation: a CTA has one producer warpgroup, which draws jobs and loads their tiles, and
//! consumers that compute.

use heedful_ptx::instruction::{WARP_THREADS, WARPGROUP_WARPS, Warp};
use heedful_ptx::{Kernel, Val};

use crate::Features;

pub(crate) fn threads(consumers: u32) -> u32 {
    (consumers + 1) * WARPGROUP_WARPS * WARP_THREADS
}

/// The registers that a producer needs, where it must leave the consumers as many as it can.
pub(crate) fn fewest_producer_registers(features: Features) -> u32 {
    if features.ragged { 32 } else { 24 }
}

/// Runs `produce` in the first warpgroup, with each warp's number, and `consume` in the others, numbered from 0.
pub(crate) fn specialise<'k>(
    k: &'k Kernel,
    consumers: u32,
    producer_registers: u32,
    produce: impl FnOnce(Val<'k, i32>),
    consume: impl FnOnce(Warp<'k>),
) {
    k.publish_barriers();
    let (warp, registers) = (k.warp(), registers(consumers, producer_registers));
    k.if_(warp.group.eq(0).uniform(), || {
        if let Some((producer, _)) = registers {
            k.shrink_registers(producer);
        }
        produce(warp.in_group);
    })
    .otherwise(|| {
        if let Some((_, consumer)) = registers {
            k.grow_registers(consumer);
        }
        consume(Warp { group: warp.group - 1, ..warp });
    });
}

/// Registers for each thread of the producer, and of a consumer: all that the CTA has, in steps of 8. With one
/// consumer every thread already has as many as it can use.
fn registers(consumers: u32, producer_at_least: u32) -> Option<(u32, u32)> {
    let per_lane = 65_536 / threads(consumers) / 8 * 8 * (consumers + 1);
    let consumer = (per_lane - producer_at_least) / consumers / 8 * 8;
    (consumers > 1).then_some((per_lane - consumer * consumers, consumer))
}
