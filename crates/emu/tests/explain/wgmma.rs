//! Faults planted in the operands of `wgmma`.

use crate::bench::{Bench, Outcome};

const B_START: usize = 16 << 10;

/// Where element (r, c) of a 64 × 64 tile is, in bytes.
type Arrangement = fn(usize, usize) -> usize;

const CORE_MATRICES: Arrangement = |r, c| c / 8 * 1024 + r * 16 + c % 8 * 2;
const SWIZZLED: Arrangement = |r, c| r * 128 + 2 * (c ^ (r % 8 * 8));

#[derive(Clone, Copy)]
struct Reading {
    leading: u64,
    stride: u64,
    /// The descriptor's code: 1 is 128 bytes, and 2 is 64.
    swizzle: u64,
    is_transposed: bool,
    /// From one product's start to the next.
    step: u64,
}

const CORE_K: Reading = Reading { leading: 1024, stride: 128, swizzle: 0, is_transposed: false, step: 2048 };
const CORE_MN: Reading = Reading { leading: 128, stride: 1024, swizzle: 0, is_transposed: true, step: 256 };
const SWIZZLED_K: Reading = Reading { leading: 16, stride: 1024, swizzle: 1, is_transposed: false, step: 32 };
const SWIZZLED_MN: Reading = Reading { is_transposed: true, step: 2048, ..SWIZZLED_K };

impl Reading {
    fn descriptor(self, register: &str, start: usize, step: u64) -> String {
        let fields = (start as u64 + step * self.step) >> 4 | self.leading >> 4 << 16 | self.stride >> 4 << 32;
        format!("shr.u64 {register}, %shared, 4; add.u64 {register}, {register}, {:#x};", fields | self.swizzle << 62)
    }
}

/// `a` is a descriptor or four registers.
fn product(a: &str, flags: &str, first: usize) -> String {
    let sums: Vec<_> = (first..first + 16).map(|index| format!("%f{index}")).collect();
    format!(
        "wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {{{}}}, {a}, %right, 0, 1, 1, {flags};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;",
        sums.join(", ")
    )
}

fn multiply(bench: &mut Bench, [a, b]: [Reading; 2]) {
    for step in 0..2 {
        bench.add(&(a.descriptor("%left", 0, step) + &b.descriptor("%right", B_START, step)));
        bench.add(&product("%left", &format!("{}, {}", u8::from(a.is_transposed), u8::from(b.is_transposed)), 0));
    }
}

fn gemm([a, b]: [Arrangement; 2], readings: [Reading; 2]) -> Outcome {
    let mut bench = Bench::new(128);
    bench.stage_matrix("a", [64, 64], a);
    bench.stage_matrix("b", [64, 64], |r, c| B_START + b(r, c));
    multiply(&mut bench, readings);
    bench.run()
}

#[test]
fn right_descriptors_give_plain_matrices() {
    for (arrangement, readings) in [(CORE_MATRICES, [CORE_K, CORE_MN]), (SWIZZLED, [SWIZZLED_K, SWIZZLED_MN])] {
        gemm([arrangement; 2], readings).finds_nothing().says("m = r;  k = c").says("n = c;  k = r");
        gemm([arrangement; 2], [readings[1], readings[0]]).finds_nothing().says("m = c;  k = r").says("n = r;  k = c");
    }
}

#[test]
fn swapped_strides_are_found_even_in_both_operands() {
    let swapped = Reading { leading: 128, stride: 1024, ..CORE_K };
    gemm([CORE_MATRICES; 2], [CORE_K, swapped])
        .blames("st.shared", "a column of B mixes rows")
        .says("leading=1024 and stride=128");
    let findings = gemm([CORE_MATRICES; 2], [swapped; 2]).0.findings;
    assert!(findings.len() == 2 && findings.iter().all(|finding| finding.is_fault()), "{findings:?}");
}

#[test]
fn the_descriptor_must_have_the_swizzle_of_the_data() {
    gemm([SWIZZLED; 2], [Reading { swizzle: 2, ..SWIZZLED_K }, SWIZZLED_K])
        .blames("st.shared", "the rows of A disagree about the order of k")
        .says("a 128-byte swizzle, not a 64-byte swizzle");
    gemm([SWIZZLED, |r, c| r * 128 + 2 * c], [SWIZZLED_K; 2]).blames("st.shared", "the columns of B disagree");
}

#[test]
fn a_wrong_transpose_bit_is_found() {
    gemm([CORE_MATRICES; 2], [CORE_K, Reading { is_transposed: false, ..CORE_MN }])
        .blames("st.shared", "a column of B mixes rows")
        .says("set the operand's transpose bit");
    gemm([SWIZZLED; 2], [SWIZZLED_K, Reading { is_transposed: false, ..SWIZZLED_MN }])
        .blames("st.shared", "B is read transposed")
        .says("set B's transpose bit");
}

#[test]
fn halves_swapped_in_shared_memory_are_wrong_in_one_operand_and_right_in_both() {
    let swapped: Arrangement = |r, c| SWIZZLED(r, c ^ 1);
    gemm([swapped, SWIZZLED], [SWIZZLED_K; 2]).blames("st.shared", "A and B disagree about the order of k");
    gemm([swapped; 2], [SWIZZLED_K; 2]).finds_nothing();
}

#[test]
fn lines_may_wrap_round_or_be_gathered() {
    let orders: [fn(usize) -> usize; 3] = [|n| (n + 56) % 72, |n| n * 37 % 101, |n| n.min(19)];
    for (order, reading) in orders.into_iter().flat_map(|order| [(order, SWIZZLED_K), (order, SWIZZLED_MN)]) {
        let mut bench = Bench::new(128);
        bench.stage_matrix("a", [64, 64], SWIZZLED);
        let b = bench.buffer("b", 128 * 512);
        let byte = |r, c| if reading.is_transposed { 512 * r + 2 * order(c) } else { 512 * order(r) + 2 * c };
        let cells = (0..64 * 64).map(|i| (i / 64, i % 64));
        bench.stage(2, &cells.map(|(r, c)| (b + byte(r, c) as u64, B_START + SWIZZLED(r, c))).collect::<Vec<_>>());
        multiply(&mut bench, [SWIZZLED_K, reading]);
        bench.run().finds_nothing();
    }
}

#[test]
fn buffers_that_the_host_may_have_arranged_are_no_error() {
    let copied = |reading: Reading| {
        let mut bench = Bench::new(128);
        bench.stage_matrix("a", [64, 64], SWIZZLED);
        let b = bench.buffer("b", 8192);
        bench.stage(8, &(0..8192).step_by(8).map(|byte| (b + byte as u64, B_START + byte)).collect::<Vec<_>>());
        multiply(&mut bench, [SWIZZLED_K, reading]);
        bench.run()
    };
    copied(SWIZZLED_K).only_warns();
    copied(CORE_K).only_warns();
}

/// (Q Kᵀ) V, where `pack` makes A's register `%d` of the sums `%even` and `%odd`, and K and V have their rows in `orders`.
fn two_products(pack: &str, registers: [usize; 4], orders: [fn(usize) -> usize; 2]) -> Outcome {
    let mut bench = Bench::new(128);
    bench.stage_matrix("q", [64, 64], SWIZZLED);
    bench.stage_matrix("k", [64, 64], |r, c| B_START + SWIZZLED(orders[0](r), c));
    bench.stage_matrix("v", [64, 64], |r, c| 2 * B_START + SWIZZLED(orders[1](r), c));
    multiply(&mut bench, [SWIZZLED_K; 2]);
    for (register, pair) in registers.into_iter().enumerate() {
        let pack = pack.replace("%even", &format!("%f{}", 2 * pair)).replace("%odd", &format!("%f{}", 2 * pair + 1));
        bench.add(&pack.replace("%d", &format!("%a{register}")));
    }
    bench.add(&(SWIZZLED_MN.descriptor("%right", 2 * B_START, 0) + &product("{%a0, %a1, %a2, %a3}", "1", 16)));
    bench.run()
}

#[test]
fn an_accumulator_must_be_packed_to_become_an_operand() {
    const PACK: &str = "cvt.rn.f16x2.f32 %d, %odd, %even;";
    let (in_order, plain, shuffled): (_, fn(_) -> _, fn(_) -> _) = ([0, 1, 2, 3], |r| r, |r| r ^ 6);
    two_products(PACK, in_order, [plain; 2]).finds_nothing().says("the accumulator of `q` × `k` as operand A");
    two_products(PACK, in_order, [shuffled; 2]).finds_nothing();
    two_products(PACK, in_order, [plain, shuffled]).blames("st.shared", "disagree about the order of k");
    two_products(PACK, [0, 2, 1, 3], [plain; 2]).blames("cvt.rn.f16x2", "a row of A mixes rows");
    two_products("cvt.rn.f16x2.f32 %d, %even, %odd;", in_order, [plain; 2])
        .blames("cvt.rn.f16x2", "disagree about the order of k");
    two_products("mul.f32 %d, %even, 0.5;", in_order, [plain; 2]).blames("mul.f32", "halves of f32 words");
}
