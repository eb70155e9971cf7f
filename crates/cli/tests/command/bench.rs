//! What `bench` times and reports. No test depends on how fast it is.

use insta::assert_snapshot;

use crate::sandbox::Sandbox;

#[test]
fn one_shape_is_timed_and_checked() {
    let sandbox = Sandbox::new();
    let shape = "--batch 2 --heads 4 --kv-heads 2 --q-len 16 --head-dim 8 --causal --backward";
    let table = sandbox.succeeds(&format!("bench --device cpu {shape} --json report.json"));
    insta::with_settings!({filters => [(r"cpu \(.*", "cpu …"), (r" +[\d.]+ (µs|ms|s|\w+/s)", " …")]}, {
        assert_snapshot!(table, @r"
        f32 on cpu …

        shape   pass     batch  heads  queries    keys  dim    mask     time          rate    traffic  check
        given   forward      2    4/2       16      16    8  causal … … …     ok
        given   backward     2    4/2       16      16    8  causal … … …     ok
        ");
    });

    let report: serde_json::Value = serde_json::from_slice(&sandbox.read("report.json")).unwrap();
    let [row, backward] = &report["rows"].as_array().unwrap()[..] else { panic!("{report:#}") };
    assert_eq!(row["check"]["passed"], true);
    assert_eq!(row["check"]["lse"]["compared"], 2 * 4 * 3);
    assert_eq!(backward["check"]["dk"]["compared"], 2 * 2 * 3 * 8);
    let flops = row["time"]["flops_per_second"].as_f64().unwrap() * row["time"]["seconds"].as_f64().unwrap();
    assert_eq!(flops.round(), f64::from(2 * 4 * (16 * 17 / 2) * 4 * 8));
}

#[test]
fn an_impossible_shape_is_refused() {
    let sandbox = Sandbox::new();
    assert_snapshot!(
        sandbox.fails(2, "bench --heads 3 --kv-heads 2"),
        @"q has 3 heads, which is not a multiple of the 2 heads of k and v"
    );
    assert!(sandbox.fails(2, "bench --device cpu --batch 1000000000 --q-len 100000").contains("not enough memory"));
}
