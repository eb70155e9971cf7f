//! Sums an f32 tensor along some of its axes, always in the same order: the gradient of what was broadcast.

use heedful_core::{DeviceView, Tensor};
use heedful_ptx::instruction::{Global, WARP_THREADS};
use heedful_ptx::{Kernel, Module, Target, Val, arguments};

use crate::kernels::strided::byte_strides;
use crate::{Card, Step, Variant};

const THREADS: u32 = WARP_THREADS * WARP_THREADS;
const BLOCKS_PER_MULTIPROCESSOR: u32 = 2;

arguments! {
    struct Call => CallInKernel {
        /// The result's shape, and what is summed of each axis.
        shapes: [[i64; 4]; 2],
        from: Global,
        from_strides: [i64; 4],
        to: Global,
        to_strides: [i64; 4],
    }
}

/// Sums along the axes where `to` has size 1. Neither tensor is empty.
pub(crate) fn step(card: &Card, from: &DeviceView, to: &DeviceView) -> Step {
    let kept = to.layout().shape();
    let summed = std::array::from_fn(|axis| from.layout().shape()[axis] / kept[axis]);
    let (results, terms) = (to.layout().len(), summed.iter().product::<usize>());
    let call = Call {
        shapes: [kept, summed].map(|shape| shape.map(|size| size as i64)),
        from: Global(from.address()),
        from_strides: byte_strides(from),
        to: Global(to.address()),
        to_strides: byte_strides(to),
    };
    let by_blocks = terms > results;
    let blocks = if by_blocks { results } else { results.div_ceil(THREADS as usize) };
    Step::launch(
        Variant::Sum { by_blocks },
        blocks.min((card.multiprocessors * BLOCKS_PER_MULTIPROCESSOR) as usize) as u32,
        &call,
    )
}

/// Each result is one thread's, or if the sums are long and few, one block's.
pub(crate) fn module(by_blocks: bool) -> Module {
    let k = &Kernel::new(if by_blocks { "heedful_long_sums" } else { "heedful_short_sums" }, Target::Sm80, THREADS);
    let call = k.argument::<Call>("call");
    let [results, terms] = call.shapes.map(|[a, b, c, d]| a * b * c * d);
    let (block, blocks, thread, threads) =
        (k.block().widen(), k.blocks().widen(), k.thread().widen(), i64::from(THREADS));
    let (first_result, result_step, first_term, term_step) = if by_blocks {
        (block, blocks, thread, threads)
    } else {
        (block * threads + thread, blocks * threads, k.value(0), 1)
    };

    k.for_(first_result..results, result_step, |result| {
        let start = element(call.from, result, call.shapes[0], call.from_strides);
        let sum = k.var(0.0);
        k.for_(first_term..terms, term_step, |term| {
            sum.set(sum.get() + element(start, term, call.shapes[1], call.from_strides).load::<f32>());
        });
        let (sum, writes) =
            if by_blocks { (across_block(k, sum.get()), thread.eq(0)) } else { (sum.get(), k.value(true)) };
        k.if_(writes, || element(call.to, result, call.shapes[0], call.to_strides).store(sum));
    });
    k.finish()
}

fn element<'k>(
    first: Val<'k, Global>,
    number: Val<'k, i64>,
    shape: [Val<'k, i64>; 4],
    strides: [Val<'k, i64>; 4],
) -> Val<'k, Global> {
    let step = |(address, rest): (Val<'k, Global>, Val<'k, i64>), (size, stride)| {
        let outer: Val<'k, i64> = rest / size;
        (address.offset((rest - outer * size) * stride), outer)
    };
    shape.into_iter().zip(strides).rev().fold((first, number), step).0
}

fn across_block<'k>(k: &'k Kernel, value: Val<'k, f32>) -> Val<'k, f32> {
    let across_warp =
        |value: Val<'k, f32>| (0..WARP_THREADS.ilog2()).fold(value, |sum, bit| sum + sum.of_lane_xor(1 << bit));
    let (of_warps, own) = (k.shared(4 * WARP_THREADS, 4), across_warp(value));
    k.one_lane(|| of_warps.offset(k.thread() / WARP_THREADS as i32 * 4).store(own));
    k.sync_block();
    let sum = across_warp(of_warps.offset(k.lane() * 4).load());
    k.sync_block();
    sum
}
