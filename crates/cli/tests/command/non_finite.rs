//! NaN and infinities: in the inputs, or made by a conversion.

use serde_json::{Value, json};

use crate::sandbox::Sandbox;
use crate::tensors::Tensor;

const Q: &[usize] = &[2, 8, 4, 4];
const KV: &[usize] = &[2, 8, 2, 4];

/// The status and the JSON report of a causal check of the file `x`.
fn checked(sandbox: &Sandbox, device: &str) -> (i32, Value) {
    let line = format!("run x --layout blhd --causal --check --device {device} --json -");
    let output = sandbox.command(&line).output().unwrap();
    (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap())
}

/// Inputs with a NaN in v, at the last key of the last sequence and KV head.
fn with_a_hidden_nan() -> [Tensor; 3] {
    let mut v = Tensor::random(KV, 3);
    *v.values.last_mut().unwrap() = f32::NAN;
    [Tensor::random(Q, 1), Tensor::random(KV, 2), v]
}

#[test]
fn a_conversion_may_not_make_an_infinity() {
    let sandbox = Sandbox::new();
    let fine = Tensor::from_fn(&[2, 1], |row| [f32::INFINITY, 65519.0][row]);
    let large = Tensor::from_fn(&[2, 1], |row| [f32::INFINITY, -65520.0][row]);
    sandbox.save("x", &[("q", &fine), ("k", &fine), ("v", &large)], &[]);
    assert_eq!(sandbox.refuses("x --dtype f16"), "'v' in x holds -6.552e4, which is infinite in f16; use --dtype f32");
    sandbox.succeeds("run x --dtype bf16");
    sandbox.succeeds("run x --dtype f16 --tensor v=k");

    let mut doubles = sandbox.read("layer.0.v.npy");
    *doubles.last_chunk_mut().unwrap() = 1e300f64.to_be_bytes();
    sandbox.write("v.npy", doubles);
    assert_eq!(
        sandbox.refuses("q.npy key.npy v.npy"),
        "'v' in v.npy holds 1.000e300, which is infinite in f32; scale the tensor down"
    );
}

#[test]
fn agreeing_on_nan_is_counted() {
    let (sandbox, [q, k, v]) = (Sandbox::new(), with_a_hidden_nan());
    sandbox.save("x", &[("q", &q), ("k", &k), ("v", &v)], &[]);
    let (status, report) = checked(&sandbox, "reference");
    assert_eq!((status, &report["check"]["out"]["non_finite"]), (0, &json!(2)));
    assert!(sandbox.succeeds("run x --layout blhd --check").contains(", with 16 NaN or infinite on both sides"));
}

#[test]
fn a_hidden_nan_leaves_the_check_undecided_unless_more_is_wrong() {
    let (sandbox, [mut q, mut k, v]) = (Sandbox::new(), with_a_hidden_nan());
    sandbox.save("x", &[("q", &q), ("k", &k), ("v", &v)], &[]);
    let outcome = sandbox.command("run x --layout blhd --causal --check --device cpu").assert().code(3);
    let text = String::from_utf8_lossy(&outcome.get_output().stdout);
    assert!(text.contains("could not tell: Heedful's result"), "{text}");
    assert!(text.contains("v holds NaN at batch 1, KV head 1, key 7, channel 3"), "{text}");

    // A score of another sequence overflows f32.
    (q.values[0], k.values[0]) = (1e30, 1e30);
    sandbox.save("x", &[("q", &q), ("k", &k), ("v", &v)], &[]);
    let (status, report) = checked(&sandbox, "cpu");
    let suspect = &report["check"]["non_finite_input"];
    assert_eq!((status, &suspect["key"], &suspect["explains_failure"]), (1, &json!(7), &json!(false)));
}

#[test]
fn a_hidden_nan_explains_only_non_finite_elements_of_its_own_sequence_and_kv_head() {
    let (sandbox, [q, k, v]) = (Sandbox::new(), with_a_hidden_nan());
    sandbox.save("x", &[("q", &q), ("k", &k), ("v", &v)], &[]);
    let [right, _] = sandbox.compute("x --layout blhd --causal --device reference");
    for (batch, head, wrong, explained) in
        [(1, 2, f32::NAN, true), (1, 2, 50.0, false), (1, 1, f32::NAN, false), (0, 2, f32::NAN, false)]
    {
        let mut out = right.clone();
        out.values[(batch * 8 * 4 + head) * 4] = wrong;
        sandbox.save("x", &[("q", &q), ("k", &k), ("v", &v), ("out", &out)], &[]);
        let stored = &checked(&sandbox, "reference").1["stored"]["check"];
        assert_eq!(stored["non_finite_input"]["explains_failure"], explained, "{batch}, {head}, {wrong}");
    }
}
