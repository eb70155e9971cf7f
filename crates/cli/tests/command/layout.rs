//! `layout`.

use crate::sandbox::Sandbox;

fn drawn(arguments: &[&str]) -> String {
    let sandbox = Sandbox::new();
    let each = arguments
        .iter()
        .map(|line| format!("$ heedful layout {line}\n{}", sandbox.succeeds(&format!("layout {line}"))));
    each.collect::<Vec<_>>().join("\n")
}

#[test]
fn a_query_tile_in_core_matrices() {
    let text = drawn(&["core-matrix --shape 128x64"]);
    assert!(text.contains("index = c/8 · 1024 + r/8 · 64 + r%8 · 8 + c%8\n"));
    // 2048 bytes to the next 8 columns and 128 to the next 8 rows, in units of 16.
    assert!(text.contains("wgmma    0x0000000800800000"));
    insta::assert_snapshot!(text);
}

#[test]
fn swizzled_tiles() {
    insta::assert_snapshot!(drawn(&[
        "swizzle 128 --shape 16x128 --start 0x400",
        "swizzle 64 --shape 8x16 --dtype tf32",
        "swizzle 32 --shape 8x32 --dtype e4m3",
        "swizzle none --shape 4x33 --dtype f32 --all",
    ]));
}

#[test]
fn fragments_and_tensor_memory() {
    insta::assert_snapshot!(drawn(&[
        "fragment mma a",
        "fragment mma b --dtype tf32",
        "fragment wgmma accumulator --n 64",
        "tensor-memory a --shape 128x128",
        "tensor-memory accumulator --shape 64x8",
    ]));
}

#[test]
fn descriptors() {
    insta::assert_snapshot!(drawn(&[
        "decode instruction 0x08110490",
        "encode instruction --kind mxf4 m=256 n=32 k=96",
        "encode wgmma start=0x400 leading=16 stride=1024 swizzle=128",
        "decode tcgen05 -9223301530659520512",
    ]));
}

#[test]
fn an_invalid_descriptor_is_decoded_and_blamed() {
    let outcome = Sandbox::new().command("layout decode tcgen05 0xe000004000014000").assert().code(1);
    insta::assert_snapshot!(String::from_utf8_lossy(&outcome.get_output().stdout));
}

#[test]
fn what_the_hardware_lacks_is_refused() {
    let sandbox = Sandbox::new();
    let lines = [
        "swizzle 128 --shape 64x40",
        "swizzle 64 --shape 12x64",
        "swizzle 128 --start 128",
        "swizzle none --shape 0x8",
        "core-matrix --shape 4294967295x4294967295",
        "fragment wgmma b",
        "fragment wgmma accumulator --n 12",
        "fragment mma accumulator --dtype bf16",
        "fragment mma a --n 16",
        "tensor-memory a --shape 32x16",
        "tensor-memory a --shape 128x8",
        "encode wgmma lbo=16",
        "encode wgmma --kind f16",
        "encode instruction m=128 n=64",
    ];
    let messages = lines.map(|line| format!("{line}: {}\n", sandbox.fails(2, &format!("layout {line}"))));
    insta::assert_snapshot!(messages.concat());
}
