//! Sums an f32 tensor along some of its axes, always in the same order: the gradient of what was broadcast.

use heedful_core::{DeviceView, Tensor};
use heedful_ptx::instruction::{Global, WARP_THREADS};
use heedful_ptx::{Kernel, Module, Target, Val, arguments};

use crate::kernels::strided::byte_strides;
use crate::{Card, Step, Variant};

const THREADS: u32 = WARP_THREADS * WARP_THREADS;
const CTAS_PER_MULTIPROCESSOR: u32 = 2;

arguments! {
    struct SumParams => SumParamsInKernel {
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
    let params = SumParams {
        shapes: [kept, summed].map(|shape| shape.map(|size| size as i64)),
        from: Global(from.address()),
        from_strides: byte_strides(from),
        to: Global(to.address()),
        to_strides: byte_strides(to),
    };
    let by_ctas = terms > results;
    let ctas = if by_ctas { results } else { results.div_ceil(THREADS as usize) };
    Step::launch(
        Variant::Sum { by_ctas },
        ctas.min((card.multiprocessors * CTAS_PER_MULTIPROCESSOR) as usize) as u32,
        &params,
    )
}

/// Each result is one thread's, or if the sums are long and few, one CTA's.
pub(crate) fn module(by_ctas: bool) -> Module {
    let k = &Kernel::new(if by_ctas { "heedful_long_sums" } else { "heedful_short_sums" }, Target::Sm80, THREADS);
    let params = k.argument::<SumParams>("params");
    let [results, terms] = params.shapes.map(|[a, b, c, d]| a * b * c * d);
    let (cta, ctas, thread, threads) = (k.cta().widen(), k.ctas().widen(), k.thread().widen(), i64::from(THREADS));
    let (first_result, result_step, first_term, term_step) =
        if by_ctas { (cta, ctas, thread, threads) } else { (cta * threads + thread, ctas * threads, k.value(0), 1) };

    k.for_(first_result..results, result_step, |result| {
        let start = element(params.from, result, params.shapes[0], params.from_strides);
        let sum = k.var(0.0);
        k.for_(first_term..terms, term_step, |term| {
            sum.set(sum.get() + element(start, term, params.shapes[1], params.from_strides).load::<f32>());
        });
        let (sum, writes) = if by_ctas { (across_cta(k, sum.get()), thread.eq(0)) } else { (sum.get(), k.value(true)) };
        k.if_(writes, || element(params.to, result, params.shapes[0], params.to_strides).store(sum));
    });
    k.finish()
}

/// The address of the element with this number, in row-major order.
pub(super) fn element<'k>(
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

fn across_cta<'k>(k: &'k Kernel, value: Val<'k, f32>) -> Val<'k, f32> {
    let across_warp =
        |value: Val<'k, f32>| (0..WARP_THREADS.ilog2()).fold(value, |sum, bit| sum + sum.of_lane_xor(1 << bit));
    let (of_warps, own) = (k.shared(4 * WARP_THREADS, 4), across_warp(value));
    k.one_lane(|| of_warps.offset(k.thread() / WARP_THREADS as i32 * 4).store(own));
    k.sync_cta();
    let sum = across_warp(of_warps.offset(k.lane() * 4).load());
    k.sync_cta();
    sum
}
