//! What `run` computes, and what it says.

use std::process::{Command, Stdio};

use insta::assert_snapshot;
use serde_json::json;

use crate::sandbox::{PROGRAM, Sandbox, redacted};
use crate::tensors::Tensor;

#[test]
fn the_sample_runs_and_agrees_with_pytorch() {
    let report = Sandbox::new().succeeds("run --sample");
    redacted(|| assert_snapshot!(report));
}

/// With equal scores and the identity for V, the output row shows which of 8 keys the one query saw.
fn visible_keys(metadata: &[(&str, &str)], flags: &str) -> String {
    let sandbox = Sandbox::new();
    let (q, identity) =
        (Tensor::from_fn(&[1, 8], |_| 0.0), Tensor::from_fn(&[8, 8], |index| f32::from(index % 9 == 0)));
    sandbox.save("x", &[("q", &q), ("k", &identity), ("v", &identity)], metadata);
    let [out, _] = sandbox.compute(&format!("x {flags}"));
    out.values.iter().map(|&weight| if weight > 0.0 { '#' } else { '.' }).collect()
}

#[test]
fn flags_choose_the_mask() {
    for (flags, keys) in [
        ("--causal", "########"),
        ("--causal --anchor top-left", "#......."),
        ("--window 3,0", "....####"),
        ("--window 3,-1", "....####"),
        ("--window 3,", "....####"),
        ("--window -1,2 --anchor top-left", "###....."),
        ("--window ,2 --anchor top-left", "###....."),
    ] {
        assert_eq!(visible_keys(&[], flags), keys, "{flags}");
    }
}

#[test]
fn metadata_chooses_the_mask_unless_a_flag_does() {
    let metadata = [("causal", "True"), ("anchor", "top-left"), ("window", "1,2")];
    for (flags, keys) in [
        ("", "#......."),
        ("--no-causal", "###....."),
        ("--no-causal --window -1,-1", "########"),
        ("--anchor bottom-right", "......##"),
    ] {
        assert_eq!(visible_keys(&metadata, flags), keys, "{flags}");
    }
}

#[test]
fn any_scale_is_taken() {
    let sandbox = Sandbox::new();
    let (q, kv) = (Tensor::from_fn(&[1, 1], |_| 2.0), Tensor::from_fn(&[2, 1], |key| key as f32));
    sandbox.save("x", &[("q", &q), ("k", &kv), ("v", &kv)], &[("scale", "3")]);
    for (flags, scale) in [("", 3.0f32), ("--scale -0.5", -0.5), ("--scale -1e-1", -0.1), ("--scale 0", 0.0)] {
        let [out, _] = sandbox.compute(&format!("x {flags}"));
        out.assert_close(&Tensor::from_fn(&[1, 1], |_| 1.0 / (1.0 + (-2.0 * scale).exp())));
    }
}

#[test]
fn a_wrong_stored_out_is_blamed_and_does_not_fail_the_run() {
    let sandbox = Sandbox::new();
    let [q, k, v, mut out] = ["q", "k", "v", "out"].map(|name| sandbox.load("plain.safetensors", name));
    out.values[17] = f32::NAN;
    sandbox.save("broken", &[("q", &q), ("k", &k), ("v", &v), ("attn.output", &out)], &[]);
    redacted(|| assert_snapshot!(sandbox.succeeds("run broken --check -o result.npz")));
    let report = sandbox.json("run broken --check");
    assert_eq!(report["check"]["passed"], true);
    assert_eq!(report["stored"]["check"]["out"]["failed"], 1);
    assert_eq!(report["stored"]["check"]["out"]["worst"]["given"], "NaN");
}

#[test]
fn a_result_of_ours_that_is_wrong_fails_the_run() {
    // The scores overflow the f32 that kernels sum in, and not the reference's f64.
    let sandbox = Sandbox::new();
    let huge = Tensor::from_fn(&[2, 1], |row| 1e30 * (row + 1) as f32);
    sandbox.save("x", &[("q", &huge), ("k", &huge), ("v", &Tensor::random(&[2, 1], 1))], &[]);
    let outcome = sandbox.command("run x --check --device cpu").assert().code(1);
    assert!(String::from_utf8_lossy(&outcome.get_output().stdout).contains("FAILED: Heedful's result"));
}

#[test]
fn a_stored_out_that_cannot_be_compared_is_explained() {
    let sandbox = Sandbox::new();
    let skipped = |arguments| sandbox.json(&format!("run {arguments} --check"))["stored"]["skipped"].to_string();
    assert_snapshot!(
        skipped("plain.safetensors --dtype bf16"),
        @r#""'out' is f32, and --dtype has converted the inputs to bf16""#
    );
    assert_snapshot!(
        skipped("plain.safetensors --tensor out=q"),
        @r#""'q' has shape [2, 5, 4, 4], which is not the result's""#
    );
}

#[test]
fn the_json_report_states_the_run() {
    let sandbox = Sandbox::new();
    let text = sandbox.succeeds("run views.pt --window 2, --device reference --threads 1 --json report.json -o o.npz");
    assert!(text.starts_with("read "));
    let mut report: serde_json::Value = serde_json::from_slice(&sandbox.read("report.json")).unwrap();
    assert!(report["time"]["seconds"].take().as_f64().unwrap() > 0.0);
    report["time"]["flops_per_second"] = json!(null);
    report["time"]["warm_runs"] = json!(null);
    assert_snapshot!(format!("{report:#}"));
}

#[test]
fn a_closed_pipe_does_not_stop_the_work() {
    let sandbox = Sandbox::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = Command::new(PROGRAM);
    command.current_dir(sandbox.path("")).args(["run", "plain.safetensors", "--check", "-o", "o.safetensors"]);
    let output = command.stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), vec![]));
    sandbox.load("o.safetensors", "out").assert_close(&sandbox.load("plain.safetensors", "out"));
}

#[test]
fn bad_usage_is_status_2_and_help_is_not() {
    let sandbox = Sandbox::new();
    for line in [
        "",
        "run",
        "walk",
        "run --sample q.npy",
        "run q.npy --window 3",
        "run q.npy --window -2,0",
        "run q.npy --threads 0",
    ] {
        sandbox.command(line).assert().code(2).stdout("");
    }
    assert!(sandbox.succeeds("--help").contains("heedful run --sample"));
    assert_eq!(sandbox.succeeds("--version"), format!("heedful {}\n", env!("CARGO_PKG_VERSION")));
}
