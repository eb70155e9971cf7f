//! Launches that flags describe.

use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::workshop::Workshop;

crate::tests![
    the_example_shows_a_race,
    a_kernel_runs_on_tensor_files,
    layouts_are_told_in_a_tensors_declared_rows,
    flags_that_do_not_suit_the_kernel_are_refused
];

const TRANSPOSE: &str = "--ptx stages.ptx --kernel transpose --block 3,2";

fn the_example_shows_a_race() {
    let outcome = Workshop::new().emulate("--example").expect(1, &["race"]);
    assert_eq!(outcome.report["findings"][0]["sites"].as_array().unwrap().len(), 2);
    assert!(outcome.report["child_status"].is_null());
    outcome.says("st.shared.f32").says("ld.shared.f32");
}

fn a_kernel_runs_on_tensor_files() {
    let workshop = Workshop::new();
    let values = [1f32, 2.0, 3.0, 4.0, 5.0, 6.0].map(f32::to_le_bytes);
    let tensor = TensorView::new(Dtype::F32, vec![2, 3], values.as_flattened()).unwrap();
    fs::write(workshop.path("x.safetensors"), safetensors::serialize([("x", tensor)], None).unwrap()).unwrap();
    let launch = |more: &str| {
        workshop.emulate(&format!("{TRANSPOSE} --input x.safetensors --arg x --arg y --arg 2 --arg 3 --arg 2 {more}"))
    };

    let outcome = launch("--empty y=f32[3,2] -o out.safetensors").expect(0, &[]);
    assert_eq!(outcome.stdout, "y f32[3, 2] = [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]\n");
    let saved = fs::read(workshop.path("out.safetensors")).unwrap();
    let expected = [1f32, 4.0, 2.0, 5.0, 3.0, 6.0].map(f32::to_le_bytes);
    assert_eq!(SafeTensors::deserialize(&saved).unwrap().tensor("y").unwrap().data(), expected.as_flattened());

    launch("--zeros y=f32[5]").expect(1, &["out-of-bounds"]).says("`y`");
}

fn layouts_are_told_in_a_tensors_declared_rows() {
    let workshop = Workshop::new();
    let ptx = ".version 8.0
        .target sm_80
        .address_size 64
        .entry keep(.param .u64 x) {
            .shared .b32 tile[32];
            .reg .b32 %id, %word, %place;
            .reg .b64 %x;
            ld.param.u64 %x, [x];
            mov.u32 %id, %tid.x;
            mad.wide.u32 %x, %id, 4, %x;
            ld.global.b32 %word, [%x];
            mov.u32 %place, tile;
            mad.lo.u32 %place, %id, 4, %place;
            st.shared.b32 [%place], %word;
        }";
    fs::write(workshop.path("keep.ptx"), ptx).unwrap();
    let launch = |flags: &str| workshop.emulate(&format!("--ptx keep.ptx --block 32 --arg x {flags}")).expect(0, &[]);
    launch("--explain --zeros x=bytes[128]").says("32 elements of 4 bytes").says("index = i");
    let report = launch("--explain --zeros x=f16[4,16]").says("index = r · 16 + c").report;
    assert_eq!((&report["layouts"][0]["shape"], &report["launches"][0]["layouts"]), (&json!([4, 16]), &json!([0])));
    assert_eq!(launch("--zeros x=f16[4,16]").report["layouts"], json!([]));
}

fn flags_that_do_not_suit_the_kernel_are_refused() {
    let workshop = Workshop::new();
    fs::write(workshop.path("program"), b"\x7fELF\x02\x01").unwrap();
    let five = |last: &str| format!("{TRANSPOSE} --zeros x=f32[6] --arg x --arg x --arg 2 --arg 3 --arg {last}");
    for (flags, words) in [
        ("--ptx stages.ptx".into(), "choose one with --kernel"),
        ("--ptx stages.ptx --kernel gemm".into(), "give one with --block"),
        ("--ptx stages.ptx --kernel absent".into(), "no kernel named `absent`"),
        ("--ptx program".into(), "is compiled code, not PTX"),
        ("--ptx .".into(), "not a regular file"),
        ("--ptx absent.ptx".into(), "cannot read absent.ptx"),
        (format!("{TRANSPOSE} --arg 1"), "u32 pitch) but was given 1"),
        (five("0.5"), "does not suit `pitch`"),
        (five("4294967296"), "does not suit `pitch`"),
        (five("x"), "does not suit `pitch`"),
        (five("hex:00"), "`pitch` was given 1 bytes"),
        (five("2").replace("--arg x", "--arg z"), "no buffer is named `z`"),
        (five("2").replace("[6]", "[99999999999,99999999999]"), "cannot allocate"),
        ("--grid 2 -- true".into(), "cannot be used with"),
    ] {
        workshop.emulate(&flags).expect(2, &[]).says(words);
    }
    workshop.emulate("--ptx check.h").expect(1, &["invalid-call"]).says("check.h:");
}
