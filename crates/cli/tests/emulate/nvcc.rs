//! CUDA C++, built with the flags that the command prints.

use std::process::Command;

use serde_json::{Value, json};

use crate::workshop::{HEEDFUL, Workshop};

crate::tests![
    a_tile_lands_and_reading_it_early_is_a_race,
    weights_in_tensor_memory_must_be_packed,
    the_runtime_api_works,
    each_missing_wait_is_found,
    a_build_under_the_emulator_needs_no_flags,
    a_whole_grid_synchronises,
    ten_patterns_of_access_are_counted,
    every_packing_of_a_fatbin_is_read,
];

fn nvcc() -> String {
    std::env::var("NVCC").unwrap_or("nvcc".into())
}

pub(crate) fn is_installed() -> bool {
    Command::new(nvcc()).arg("--version").output().is_ok()
}

fn build(source: &str) -> Workshop {
    let workshop = Workshop::new();
    workshop.tool(&nvcc(), &format!("{} {source} -o program", workshop.nvcc_flags()));
    workshop
}

fn a_tile_lands_and_reading_it_early_is_a_race() {
    let workshop = build("tile.cu");
    let outcome = workshop.emulate("-- ./program").expect(0, &[]);
    assert_eq!(outcome.says("rearrange(param_0=&buffer").stdout, "right\n");

    let outcome = workshop.emulate("--explain -- ./program").expect(0, &[]);
    let layouts = outcome.report["layouts"].as_array().unwrap();
    let formulas: Vec<_> = layouts.iter().map(|layout| layout["formulas"][0]["is"].as_str().unwrap()).collect();
    assert_eq!(formulas, ["r · 16 + c", "c/8 · 1024 + r/8 · 64 + r%8 · 8 + c%8"]);
    let drawing = workshop.tool(HEEDFUL, layouts[1]["command"].as_str().unwrap().strip_prefix("heedful ").unwrap());
    let formula = "index = c/8 · 1024 + r/8 · 64 + r%8 · 8 + c%8";
    assert!(drawing.contains(formula), "{drawing}");
    outcome.says(formula).says("8 × 8 core matrices");

    // Each element holds its index.
    let outcome = workshop.emulate("--print tile.cu:34 --print-as u16 -- ./program").expect(0, &[]);
    let whole: Vec<Vec<_>> = (0..128).map(|row| (64 * row..64 * row + 64).collect()).collect();
    assert_eq!(outcome.says("u16[128, 64], from 0 to 8191").report["launches"][0]["tiles"][0]["values"], json!(whole));

    let outcome = workshop.emulate("-- ./program hastily");
    assert!(outcome.status == 1 && outcome.report["findings"][0]["kind"] == "race", "{}", outcome.stderr);
    outcome.says("tile.cu:").says("= box[i];");
}

fn weights_in_tensor_memory_must_be_packed() {
    let workshop = Workshop::new();
    let flags = workshop.tool(HEEDFUL, "emulate --arch sm_100a --nvcc-flags");
    workshop.tool(&nvcc(), &format!("{flags} packing.cu -o program"));
    let emulate = |way: &str| workshop.emulate(&format!("--arch sm_100a --explain -- ./program {way}"));

    let outcome = emulate("").expect(0, &[]).says("no findings").says("lane = r;  column = c/2;  byte = c%2 · 2");
    assert_eq!(outcome.stdout, "right\n");

    // The sums that the last product leaves in tensor memory are what is then stored.
    let flags = "--print packing.cu:85 --print packing.cu:89 --print-columns 128";
    let report = workshop.emulate(&format!("--arch sm_100a {flags} -- ./program")).expect(0, &[]).report;
    let [sums, stored] = [0, 1].map(|index| &report["launches"][0]["tiles"][index]["values"]);
    assert!(sums[127][127].is_f64() && sums == stored);

    for (way, status, message) in [
        ("unpacked", 1, "A lies one element to a 32-bit column"),
        ("f32", 1, "halves of f32 words"),
        ("ones", 0, "each column holds 0x00003f80"),
    ] {
        let outcome = emulate(way).expect(status, &["layout"][..status as usize]).says(message);
        let instruction = |site: usize| outcome.report["findings"][0]["sites"][site]["ptx"]["text"].as_str().unwrap();
        assert!(instruction(0).contains("tcgen05.mma") && instruction(1).contains("tcgen05.st"), "{}", outcome.stderr);
        assert_eq!(outcome.stdout, "wrong\n");
    }
}

fn each_missing_wait_is_found() {
    let workshop = build("waits.cu");
    workshop.emulate("-- ./program").expect(0, &[]).says("no findings");
    for (left_out, status, words) in [
        ("default", 1, "the kernel `produce` writes memory that `cudaMemset` writes on another stream"),
        ("event", 1, "the kernel `consume` reads memory that the kernel `produce` writes on another stream"),
        ("download", 1, "the host uses memory that `cudaMemcpyAsync` writes"),
        ("upload", 1, "the host writes memory that `cudaMemcpyAsync` reads"),
        ("managed", 1, "the host uses memory that the kernel `consume` writes"),
        ("trap", 1, "error[invalid-call]"),
        ("polling", 0, "which the host may have polled"),
    ] {
        let outcome = workshop.emulate(&format!("-- ./program {left_out}"));
        assert_eq!((outcome.status, &outcome.report["child_status"]), (status, &json!(0)), "{}", outcome.stderr);
        outcome.says(words);
    }
}

fn the_runtime_api_works() {
    let outcome = build("runtime.cu").emulate("-- ./program").expect(0, &[]);
    let mut lines: Vec<_> = outcome.stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["block a has -3 and 0.5", "block b has -3 and 0.5", "right"]);
    outcome.says("scale<0>(param_0={&buffer").says("grid 1×2, block 1, cluster 1×2, shared 100001: ok");
}

fn a_build_under_the_emulator_needs_no_flags() {
    let workshop = Workshop::new();
    let build = "-gencode arch=compute_90a,code=sm_90a -cudart static tile.cu -lcuda -o program";
    std::fs::write(workshop.path("build"), format!("{} {build} && ./program", nvcc())).unwrap();
    let outcome = workshop.emulate("--explain -- sh build").expect(0, &[]).says("tile.cu:25");
    assert_eq!(outcome.stdout, "right\n");
}

/// The counts are worked out from the rules in the manual. `scripts/profile_on_gpu.py` asks a GPU.
fn ten_patterns_of_access_are_counted() {
    // Every kernel first fills its tile, with so many stores that have no conflict.
    const FILLING: u64 = 64;
    let workshop = build("traffic.cu");
    let outcome = workshop.emulate("--profile -- ./program").expect(0, &[]);
    let totals = |launch: &Value| {
        [("shared", "cost"), ("shared", "ideal"), ("global", "cost"), ("global", "ideal")].map(|(memory, field)| {
            let lines = launch["traffic"].as_array().unwrap().iter().filter(|line| line["memory"] == memory);
            lines.map(|line| line[field].as_u64().unwrap()).sum::<u64>() - FILLING * u64::from(memory == "shared")
        })
    };
    let counted = outcome.kernels().into_iter().zip(outcome.report["launches"].as_array().unwrap().iter().map(totals));
    let expected = [
        ("adjacent", [1, 1, 8, 8]),
        ("column", [32, 1, 36, 8]),
        ("broadcast", [2, 1, 5, 5]),
        ("store_stride_2", [2, 1, 13, 8]),
        ("load_64_in_pairs", [1, 1, 8, 8]),
        ("load_128_stride_2", [8, 4, 32, 16]),
        ("ldmatrix_rows_128_apart", [32, 4, 16, 16]),
        ("stmatrix_swizzled", [3, 3, 4, 4]),
        ("cp_async_stride_2", [33, 5, 36, 20]),
        ("atomics", [4, 1, 16, 4]),
    ];
    assert_eq!(counted.collect::<Vec<_>>(), expected);
    let line = include_str!("programs/traffic.cu").lines().position(|line| line.contains("tile[32 * lane]")).unwrap();
    let place = format!("traffic.cu:{} ", line + 1);
    let is_shown = |text: &str| text.contains(&place) && text.ends_with("32 for 1, lanes 128 bytes apart");
    assert!(outcome.stderr.lines().any(is_shown), "{}", outcome.stderr);
    outcome.says("shared memory: 65 requests, 96 wavefronts, 31 from bank conflicts");

    assert_eq!(workshop.emulate("-- ./program").report["launches"][1]["traffic"], json!([]));
}

fn a_whole_grid_synchronises() {
    let workshop = build("groups.cu");
    assert_eq!(workshop.emulate("-- ./program").expect(0, &[]).stdout, format!("{}\n", 4 * (64..128).sum::<i32>() + 6));
    assert_eq!(workshop.emulate("-- ./program 5 hastily").says("error[race]").says("*parts[threadIdx.x]").status, 1);
    workshop.emulate("-- ./program 3000").expect(1, &["invalid-call"]).says("only 2112 can run at once");
}

fn every_packing_of_a_fatbin_is_read() {
    let workshop = Workshop::new();
    let flags = workshop.nvcc_flags();
    let folder = flags.split_whitespace().find(|flag| flag.starts_with("-L")).unwrap();
    workshop.tool("cc", &format!("stages.c -o stages {folder} -lcuda -lm"));
    std::fs::rename(workshop.path("stages.ptx"), workshop.path("source.ptx")).unwrap();
    let emulate = |flags: &str| {
        workshop.tool(&nvcc(), &format!("-fatbin source.ptx -o stages.ptx {flags}"));
        workshop.emulate("-- ./stages")
    };
    for mode in ["none", "speed", "size"] {
        emulate(&format!("-arch=sm_80 --compress-mode={mode}")).expect(0, &[]);
    }
    emulate("-gencode arch=compute_80,code=sm_80").expect(3, &["unsupported"]).says("machine code and no PTX");
}
