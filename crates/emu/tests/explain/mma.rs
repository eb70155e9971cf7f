//! Faults planted in the operands of `mma.sync`.

use crate::bench::{Bench, Outcome};

const MMA: &str = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%f0, %f1, %f2, %f3}, {%a0, %a1, %a2, %a3}, \
                   {%b0, %b1}, {0f00000000, 0f00000000, 0f00000000, 0f00000000};";

/// Fills a fragment's registers from a new buffer, whose rows are 64 elements of `width` bytes. `pack` is given the
/// register, and finds at `%from` and `%at` the elements that `order` puts at its even and its odd k.
fn fragment(bench: &mut Bench, name: char, width: usize, order: fn(usize) -> usize, pack: &str) {
    let buffer = bench.buffer(&name.to_string(), 16 * 64 * width);
    let blocks: &[_] = if name == 'a' { &[(0, 0), (8, 0), (0, 8), (8, 8)] } else { &[(0, 0), (0, 8)] };
    for (register, &(line, k)) in blocks.iter().enumerate() {
        for half in 0..2 {
            bench.add(if half == 1 { "mov.u64 %from, %at;" } else { "" });
            bench.choose(|lane| buffer + (((line + lane / 4) * 64 + order(k + lane % 4 * 2 + half)) * width) as u64);
        }
        bench.add(&pack.replace("%d", &format!("%{name}{register}")));
    }
}

const HALVES: &str = "ld.global.b16 %h0, [%from]; ld.global.b16 %h1, [%at];\nmov.b32 %d, {%h0, %h1};";
const FLOATS: &str = "ld.global.f32 %f4, [%from]; ld.global.f32 %f5, [%at];\n";

fn from_global(width: usize, orders: [fn(usize) -> usize; 2], pack_a: &str) -> Outcome {
    let mut bench = Bench::new(32);
    fragment(&mut bench, 'a', width, orders[0], pack_a);
    fragment(&mut bench, 'b', 2, orders[1], HALVES);
    bench.add(MMA);
    bench.run()
}

fn from_floats(pack: &str) -> Outcome {
    from_global(4, [|k| k; 2], &format!("{FLOATS}{pack}"))
}

#[test]
fn halves_must_be_packed_in_order() {
    from_floats("cvt.rn.f16x2.f32 %d, %f5, %f4;").finds_nothing().says("m = r;  k = c").says("n = r;  k = c");
    from_floats("cvt.rn.f16x2.f32 %d, %f4, %f5;")
        .blames("cvt.rn.f16x2", "disagree about the order of k")
        .says("second operand");
}

#[test]
fn any_order_of_k_will_do_if_both_operands_have_it() {
    for order in [|k| k ^ 1, |k| k * 7 % 16, |k| k % 8 / 2 * 8 + k / 8 * 2 + k % 2] {
        from_global(2, [order; 2], HALVES).finds_nothing();
    }
    from_global(2, [|k| k * 7 % 16, |k| k], HALVES).blames("mov.b32", "disagree about the order of k");
}

#[test]
fn weights_that_may_be_kept_in_fragments_are_only_a_warning() {
    from_global(2, [|k| k, |k| k % 8 / 2 * 4 + k / 8 * 2 + k % 2], HALVES)
        .only_warns()
        .says("unless `b` is kept in such an order");
}

#[test]
fn an_f32_is_not_two_halves_but_its_upper_half_is_one() {
    from_global(4, [|k| k; 2], &format!("{FLOATS}mul.f32 %d, %f4, 0.5;"))
        .blames("ld.global.f32", "halves of f32 words");
    from_floats("mul.f32 %f4, %f4, 0.5; mul.f32 %f5, %f5, 0.5; prmt.b32 %d, %f4, %f5, 0x7632;").finds_nothing();
}

#[test]
fn packing_is_checked_in_numbers_that_the_kernel_makes_up() {
    let made_up = |pack: &str| from_global(2, [|k| k; 2], &format!("cvt.rn.f32.u32 %f4, %id;\n{pack}"));
    made_up("cvt.rn.f16x2.f32 %d, %f4, %f4;").finds_nothing();
    made_up("mov.b32 %d, %f4;").blames("cvt.rn.f32", "halves of f32 words");
    made_up("cvt.rn.f16.f32 %h0, %f4;\ncvt.u32.u16 %d, %h0;").blames("cvt.rn", "one element to a 32-bit word");
}

#[test]
fn a_register_holds_two_elements() {
    from_global(2, [|k| k / 2, |k| k], "ld.global.u16 %d, [%from];")
        .blames("ld.global.u16", "one element to a 32-bit word");
}

/// How A and a row-major V are put in shared memory and taken out.
#[derive(Clone, Copy)]
struct Staging {
    /// The swizzles of A's writer and of its reader, in phases.
    phases: [usize; 2],
    /// The row and the column of each of A's four matrices.
    blocks: [(usize, usize); 4],
    v_modifier: &'static str,
}

const RIGHT: Staging = Staging { phases: [8, 8], blocks: [(0, 0), (8, 0), (0, 8), (8, 8)], v_modifier: ".trans" };

fn through_shared(Staging { phases, blocks, v_modifier }: Staging) -> Outcome {
    let mut bench = Bench::new(32);
    let byte = |phases: usize, r: usize, c: usize| r * 128 + 2 * (c ^ (r % phases * 8));
    bench.stage_matrix("a", [16, 64], |r, c| byte(phases[0], r, c));
    bench.stage_matrix("v", [16, 64], |r, c| 4096 + byte(8, r, c));
    bench.choose(|lane| byte(phases[1], blocks[lane / 8].0 + lane % 8, blocks[lane / 8].1) as u64);
    bench.add("add.u64 %at, %at, %shared;\nldmatrix.sync.aligned.m8n8.x4.shared.b16 {%a0, %a1, %a2, %a3}, [%at];");
    bench.choose(|lane| 4096 + byte(8, lane % 16, 0) as u64);
    bench.add(&format!(
        "add.u64 %at, %at, %shared;\nldmatrix.sync.aligned.m8n8.x2{v_modifier}.shared.b16 {{%b0, %b1}}, [%at];"
    ));
    bench.add(MMA);
    bench.run()
}

#[test]
fn ldmatrix_must_undo_what_the_store_did() {
    through_shared(RIGHT).finds_nothing().says("m = r;  k = c").says("n = c;  k = r");
    through_shared(Staging { phases: [8, 4], ..RIGHT })
        .blames("st.shared", "the rows of A disagree about the order of k");
    through_shared(Staging { blocks: [(0, 0), (0, 8), (8, 0), (8, 8)], ..RIGHT })
        .blames("st.shared", "a row of A mixes rows")
        .says("second and third registers");
    through_shared(Staging { v_modifier: "", ..RIGHT })
        .blames("st.shared", "a column of B mixes rows")
        .says("`.trans`");
}
