"""The doctor on live kernels."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import FULL, on_cuda, sample, slow
from patients import modern, planted
from patients.planted.tiled import Tiled, as_if_dense, blocks_transposed
from safetensors.numpy import load_file

import heedful
from heedful.compat.flash_attn import flash_attn_func, flash_attn_with_kvcache
from heedful.testing import assert_attention

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "heedful"]


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


score, peers = load(ROOT / "bench/doctor.py"), load(ROOT / "scripts/doctor_on_peers.py")
PATIENTS = score.patients()


def command(*arguments):
    """The exit status, and the report or else the complaint."""
    finished = subprocess.run([*COMMAND, *map(str, arguments), "--json", "-"], capture_output=True, text=True)
    return finished.returncode, json.loads(finished.stdout) if finished.stdout else finished.stderr


def kinds(report):
    return [finding.kind for finding in report.findings]


def status(report, name):
    return next(check.status for check in report.checks if check.name == name)


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


def case(target):
    missed = PATIENTS[target].get("missed")
    marks = [pytest.mark.xfail(reason=missed, strict=True)] if missed else []
    return pytest.param(target, id=target.rpartition("/")[2], marks=marks)


# The public bugs, and FlashMLA's wide stand-ins, take too long for a sample.
QUICK = [target for target in PATIENTS if "collection" not in PATIENTS[target] and "flash_mla" not in target]


@pytest.mark.parametrize("target", [*map(case, PATIENTS if FULL else sample(QUICK, 8))])
def test_each_planted_fault_is_named_and_its_reproducer_reads_back(target, tmp_path):
    result = score.examine(COMMAND, target, PATIENTS[target], tmp_path)
    assert result.is_named(), json.dumps(result.report["findings"], indent=1)
    for finding in (each for each in result.report["findings"] if each["reproducer"]):
        assert command("run", finding["reproducer"])[0] == 0
        exit_status, again = command("doctor", finding["reproducer"])
        assert (exit_status, again["findings"][0]["kind"]) == (1, finding["kind"])


def test_a_gradient_that_is_a_few_percent_too_large_is_named():
    def attention(q, k, v):
        return planted.honest_11(q, k, v)

    def backward(dout, q, k, v):
        dq, dk, dv = planted.honest_11.backward(dout, q, k, v)
        return dq, 1.06 * dk, dv

    attention.backward = backward
    [finding] = heedful.doctor(attention).findings
    assert finding.kind == "bwd-scale" and "dK is 1.06" in finding.evidence


@pytest.mark.parametrize(
    "name", sample(["gqa_head_map_1", "max_init_finite_2", "strides_ignored_1", "writes_out_of_bounds_1"], 1)
)
def test_a_reproducer_fails_for_the_same_reason_until_the_kernel_is_mended(name):
    [finding] = heedful.doctor(getattr(planted, name)).findings
    exit_status, report = command("doctor", finding.reproducer, "--python", f"patients.planted:{name}")
    assert (exit_status, [each["kind"] for each in report["findings"]]) == (1, [finding.kind])
    assert command("doctor", finding.reproducer, "--python", "patients.planted:honest_1")[0] == 0


@pytest.mark.parametrize(
    ("name", "measured"),
    sample(
        [
            ("v_tile_transposed_1", "8 × 8 blocks: in place of V[j, c] it takes V[j/8 · 8 + c%8, c/8 · 8 + j%8]"),
            ("p_fragment_permuted_2", "j/16 · 16 + j%2 · 8 + j/2%8"),
            ("no_rescale_2", "within each 32 keys"),
            ("tail_keys_unmasked_2", "as if there were 336 keys"),
            ("scale_wrong_default_3", "At head_dim 16, scores are scaled by 0.177"),
            ("max_init_finite_2", "below about -10"),
            ("gqa_head_map_1", "h % kv_heads"),
        ],
        3,
    ),
)
def test_the_cause_is_measured(name, measured):
    [finding] = heedful.doctor(getattr(planted, name)).findings
    assert measured in finding.evidence


def test_a_reproducer_is_small_and_holds_what_the_kernel_gives():
    tensors = load_file(heedful.doctor(planted.v_tile_transposed_1).findings[0].reproducer)
    assert tensors["v"].shape == (1, 8, 1, 8)
    assert np.array_equal(planted.v_tile_transposed_1(*(tensors[name] for name in "qkv")), tensors["out"])


def test_nan_on_a_mac_is_traced_to_reads_past_the_end_and_other_causes_are_ruled_out():
    kernel = Tiled(overread="v", top_left=True, head_dims=(32,))

    def flash_attention(query, key, value, is_causal=False, scale=None, window_size=0):
        q, k, v = (tensor.transpose(0, 2, 1, 3) for tensor in (query, key, value))
        return kernel(q, k, v, scale, is_causal).transpose(0, 2, 1, 3)

    report = heedful.doctor(flash_attention, contract="mps_flash_attn", dtype="f16")
    assert kinds(report) == ["reads-past-length"]
    assert "NaN just outside v" in report.findings[0].evidence and "all 5 queries" in report.findings[0].evidence
    for cause in ["overlapping inputs", "inputs unchanged", "unwritten memory", "repeated calls"]:
        assert status(report, cause) == "passed"
    assert "head_dim must be one of (32,)" in report.limits[0]


def test_a_crash_is_a_finding_and_stops_no_other_check(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, sys\n"
        "from patients.planted import lse_base_1\n"
        "def kernel(q, k, v, return_attn_probs=False):\n"
        "    print('heedful: done')\n"
        "    if 0 in q.shape + k.shape:\n"
        "        print('validation failed: a buffer of length 0', file=sys.stderr, flush=True)\n"
        "        os.abort()\n"
        "    return lse_base_1(q, k, v, return_attn_probs=return_attn_probs)\n"
    )
    report = heedful.doctor(f"{tmp_path}/mine.py:kernel")
    assert kinds(report) == ["lse-base", "zero-length"]
    assert "SIGABRT" in report.findings[1].evidence and "a buffer of length 0" in report.findings[1].evidence
    assert status(report, "repeated calls") == "passed"


def test_a_hang_in_this_process_is_a_finding():
    def kernel(q, k, v):
        while k.shape[1] == 0:
            pass
        return planted.honest_1(q, k, v)

    [finding] = heedful.doctor(kernel, timeout=3).findings
    assert finding.kind == "zero-length" and "does not return" in finding.evidence


def test_an_interrupt_ends_the_examination():
    def kernel(q, k, v):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        heedful.doctor(kernel)


def untiled(weigh):
    """Attention with `weigh` in place of the softmax."""

    def kernel(q, k, v):
        assert k.shape[1] > 0 and q.shape[1] > 0 and q.shape[2] == k.shape[2]
        q, k, v = (tensor.transpose(0, 2, 1, 3) for tensor in (q, k, v))
        return (weigh(q @ k.swapaxes(2, 3) / q.shape[3] ** 0.5) @ v).transpose(0, 2, 1, 3)

    return kernel


def softmax(scores, of_max=3, of_sum=3):
    weights = np.exp(scores - scores.max(of_max, keepdims=True))
    return weights / weights.sum(of_sum, keepdims=True)


def checked_softmax(scores):
    weights = np.exp(scores) / np.exp(scores).sum(3, keepdims=True)
    assert np.isfinite(weights).all(), "NaN in the weights"
    return weights


def stacked_tiles(scores):
    np.stack(np.split(scores, range(64, scores.shape[3], 64), 3))
    return softmax(scores)


def narrow_only(q, k, v):
    if q.shape[3] > 128:
        raise ValueError(f"head_dim {q.shape[3]} is out of range")
    return planted.honest_1(q, k, v)


def test_a_refusal_is_told_from_an_accident():
    assert heedful.doctor(narrow_only).verdict == "correct"
    assert kinds(heedful.doctor(untiled(stacked_tiles))) == ["refusal-or-crash"]


def test_a_parameter_that_is_never_exercised_makes_the_verdict_inconclusive():
    def kernel(q, k, v, causal_mask=False, window=0, softcap=0.0, indices=None):
        assert not softcap and indices is None, "that is not supported"
        return modern.one_width(q, k, v)

    report = heedful.doctor(kernel)
    assert report.verdict == "inconclusive" and "nothing was passed for: causal_mask, window" in report.notes[0]
    assert (report.coverage["unexercised"], report.coverage["refused"]) == (
        ["causal_mask", "window", "indices"],
        ["softcap"],
    )
    assert report.coverage["widths"] == [[96, 96]] and report.coverage["pairs"] > 100


def test_fixed_keywords_and_built_in_options_are_held_to(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from patients.planted import honest_1\n"
        "def kernel(q, k, v, recent):\n"
        "    assert q.shape[3] == 56, 'head_dim must be 56'\n"
        "    return honest_1(q, k, v, 0.1, window_size=(recent - 1, 0), softcap=5.0)\n"
    )
    settings = {"shapes": [{"head_dim": 56}], "scale": 0.1, "softcap": 5.0, "fixed": {"recent": 40}}
    assert assert_attention(f"{tmp_path}/mine.py:kernel", window=(39, 0), **settings).coverage["fixed"] == ["recent"]


@slow
def test_a_fault_at_the_users_shape_is_found_and_a_refusal_of_it_is_inconclusive():
    def kernel(q, k, v):
        assert len(q) < 20 and q.shape[3] == v.shape[3] == 32, "that is not supported"
        out = planted.honest_1(q, k, v)
        out[:, :, 40:] *= (q.shape[2], k.shape[1]) != (48, 90)
        return out

    report = heedful.doctor(kernel, shapes=[{"heads": 48, "kv_heads": 8, "head_dim": 32, "q_len": 4, "kv_len": 90}])
    assert kinds(report) == ["output-unwritten"] and "heads 40 to 47" in report.findings[0].evidence
    report = heedful.doctor(kernel, shapes=[{"batch": 20, "head_dim": 32}])
    assert report.verdict == "inconclusive" and "no result for batch 20" in report.notes[-1]


@slow
def test_scales_that_may_be_misindexed_leave_a_doubt():
    def kernel(q, k, v, k_scale, v_scale):
        return planted.honest_1(q, k.astype(np.float32) * k_scale.flat[0], v.astype(np.float32) * v_scale.flat[0])

    assert heedful.doctor(kernel).verdict == "inconclusive"
    assert heedful.doctor(kernel, fp8_scales="tensor").verdict == "correct"
    assert kinds(heedful.doctor(kernel, fp8_scales="head")) == ["scales-misapplied"]


@slow
def test_the_strides_of_dout_are_varied():
    def kernel(q, k, v):
        return planted.honest_11(q, k, v)

    kernel.backward = lambda dout, q, k, v: planted.honest_11.backward(as_if_dense(dout), q, k, v)
    [finding] = heedful.doctor(kernel).findings
    assert finding.kind == "strides-ignored" and "a dout that is" in finding.evidence


@slow
def test_a_kernel_with_no_switch_may_be_held_to_no_mask():
    assert kinds(heedful.doctor(modern.one_width, causal=False)) == ["mask-unasked"]


@slow
@pytest.mark.parametrize(("seed", "found"), [(3, []), (None, ["dropout-wrong"])])
def test_dropout_may_repeat_itself_only_if_its_seed_is_fixed(seed, found):
    def attention(q, k, v, dropout_p=0.0, seed=None):
        return modern.training(q, k, v, dropout_p=dropout_p, seed=seed or 0)

    assert kinds(heedful.doctor(attention, fixed={"seed": seed})) == found


def public(name, tmp_path):
    [target] = [target for target in PATIENTS if target.endswith(f":{name}")]
    return score.examine(COMMAND, target, PATIENTS[target], tmp_path).report


@slow
def test_nan_before_the_window_is_noted_only_where_it_reaches_the_output(tmp_path):
    for name, is_noted in [("values_before_window", True), ("values_before_window_twin", False)]:
        report = public(name, tmp_path)
        assert report["verdict"] == "correct"
        assert any("before the window" in note for note in report["notes"]) == is_noted
        assert "lse" not in report["coverage"]["exercised"]


@slow
def test_an_lse_of_plus_infinity_for_an_empty_row_is_noted_and_no_fault(tmp_path):
    for name, is_noted in [("empty_row_lse_positive", True), ("empty_row_lse_positive_twin", False)]:
        report = public(name, tmp_path)
        assert report["verdict"] == "correct"
        assert any("breaks a merge by LSE" in note for note in report["notes"]) == is_noted


@slow
def test_a_sink_that_overflows_is_measured_and_hides_no_other_check(tmp_path):
    report = public("sink_outside_max", tmp_path)
    [finding] = report["findings"]
    assert "log-sum-exp overflows once the sink is about 8" in finding["evidence"]
    assert {check["name"]: check["status"] for check in report["checks"]}["options in pairs"] == "passed"


@slow
def test_faults_that_can_be_avoided_hide_no_other():
    def kernel(q, k, v, cache_seqlens, k_descale=None, v_descale=None):
        if q.shape[3] == 128:
            raise IndexError("a crash at one width")
        out = modern.flash_attn_3_kvcache(q, k, v, cache_seqlens=cache_seqlens, k_descale=k_descale)
        return out + 0 * v.astype(np.float32).sum((1, 2, 3))[:, None, None, None]

    report = heedful.doctor(kernel, contract="flash_attn_3", arrays="numpy", dtype="f16")
    assert kinds(report) == ["refusal-or-crash", "reads-past-length", "scales-misapplied"], report


@slow
def test_an_lse_of_nan_is_a_fault_where_no_key_is_visible():
    def kernel(q, k, v, causal=False):
        out, lse, _ = planted.honest_1(q, k, v, causal=causal, return_attn_probs=True)
        return out, np.where(np.isinf(lse), np.nan, lse)

    [finding] = heedful.doctor(kernel).findings
    assert finding.kind == "lse-wrong" and "sees no key" in finding.evidence


def bent_row(q, k, v):
    out = planted.honest_1(q, k, v)
    out[:, 3:4] += np.sin(7 * out[:, 3:4])
    return out


@pytest.mark.parametrize(
    ("kernel", "kind", "said"),
    sample(
        [
            (bent_row, "unexplained", "(query 3;"),
            (lambda q, k, v: planted.honest_1(q, k, v) + 0.5, "unexplained", "no weighted sum of V"),
            (lambda q, k, v: planted.honest_1(q, k, v) * 1.2, "normaliser-wrong", "right weights times 1.2"),
            (lambda q, k, v: planted.honest_1(q, k, v) * 0.8, "normaliser-wrong", "right weights times 0.8"),
            (lambda q, k, v: planted.honest_1(q, np.abs(k), v), "unexplained", "elements of the output are wrong"),
            (lambda q, k, v: planted.honest_1(q, v, k), "unexplained", "no weighted sum of V"),
            (lambda q, k, v: q * np.nan, "unexplained", "NaN"),
            (Tiled(slip=(-3, 0)), "mask-misread", "along another diagonal"),
            (lambda q, k, v, causal=False: planted.honest_1(q, k, v, causal=True), "mask-unasked", "causal"),
            (untiled(lambda scores: np.exp(scores - scores.max(3, keepdims=True))), "no-softmax", "not divided"),
            (untiled(lambda scores: softmax(scores, 2, 2)), "normaliser-wrong", "has the right weights times"),
            (untiled(lambda scores: softmax(scores, (2, 3))), "max-shared", "The other queries"),
            (untiled(checked_softmax), "no-max-subtraction", "above about 8"),
        ],
        4,
    ),
)
def test_a_strange_fault_is_not_taken_for_a_known_one(kernel, kind, said):
    report = heedful.doctor(kernel)
    assert kinds(report) == [kind] and said in report.findings[0].evidence, report


def test_conventions_are_findings_against_a_contract_and_notes_without_one():
    report = heedful.doctor(planted.honest_12)
    assert {(finding.kind, finding.convention) for finding in report.findings} == {
        ("axis-order", True),
        ("causal-top-left", True),
    }
    report = heedful.doctor(planted.mask_polarity_1, contract="auto")
    assert report.verdict == "correct" and "axis-order, causal-top-left and mask-polarity" in report.notes[-1]


def test_a_kernel_with_one_length_and_tall_tiles_is_examined_on_long_squares():
    def attention(q, k, v):
        if q.shape[1] < 64 or q.shape[3] != 64:
            raise NotImplementedError("it takes 64 queries or more, and a head_dim of 64")
        return planted.honest_1(q, k[:, : q.shape[1]], v[:, : q.shape[1]])

    report = heedful.doctor(attention, arrays="numpy")
    [finding] = report.findings
    assert finding.kind == "tile-range-short" and "takes the queries' length for that of the keys" in finding.evidence
    assert {check.name: check.status for check in report.checks}["rescaling and merging"] == "passed"


def test_a_kernel_that_takes_nothing_is_inconclusive():
    def kernel(q, k, v):
        raise NotImplementedError("it needs a TPU")

    with pytest.raises(AssertionError, match=r"(?s)inconclusive.*it\s+needs\s+a\s+TPU"):
        assert_attention(kernel, arrays="numpy")


def test_assert_attention_raises_with_the_report():
    with pytest.raises(AssertionError, match=r"(?s)faulty \(v-tile-transposed\).*16 × 16 blocks"):
        assert_attention(Tiled(arrange_v=blocks_transposed(16)))


@pytest.mark.parametrize(
    ("kernel", "options", "error", "message"),
    [
        (3, {}, TypeError, "give a function"),
        ("no_such_module:f", {}, ValueError, "No module named 'no_such_module'"),
        (flash_attn_func, {"contract": "mine"}, ValueError, "flash_attn_kvcache"),
        (flash_attn_func, {"arrays": "jax"}, ValueError, "numpy, torch"),
        (flash_attn_func, {"dtype": "f8"}, ValueError, "'f8' for dtype"),
        (flash_attn_func, {"shapes": [{"width": 3}]}, ValueError, "NAME is one of batch"),
        (flash_attn_func, {"shapes": [{"heads": 3, "kv_heads": 2}]}, ValueError, "a multiple of kv_heads"),
        (flash_attn_func, {"softcap": -1.0}, ValueError, "the soft cap is"),
        (flash_attn_func, {"fixed": {"mine": 1}}, ValueError, "no parameter mine"),
        ("module:function", {"fixed": {"mine": print}}, ValueError, "is no literal"),
        (lambda q, k: q, {}, ValueError, "must be q, k and v"),
        (lambda q, k, v, heads: q, {}, ValueError, "nothing is known to pass for heads"),
    ],
)
def test_bad_arguments_are_explained(kernel, options, error, message):
    with pytest.raises(error, match=message):
        heedful.doctor(kernel, **options)


def test_a_paged_kernel_that_takes_no_lengths_gets_only_its_own_pages():
    def paged(q, k, v, page_table=None):
        return heedful.attention(q, k, v, page_table=page_table)

    assert status(assert_attention(paged, contract="flash_attn", arrays="numpy", dtype="f32"), "pages") == "passed"


@pytest.mark.parametrize(
    ("kernel", "contract", "arrays", "dtype", "checks"),
    [
        (heedful.attention, "flash_attn", "numpy", "f32", ["bias", "boolean mask", "cache lengths", "pages"]),
        (flash_attn_func, "flash_attn", "torch", "bf16", ["gradients"]),
        (flash_attn_with_kvcache, "flash_attn_kvcache", "numpy", "f16", ["cache lengths", "pages"]),
        on_cuda(heedful.attention, "flash_attn", "torch:cuda", "bf16", ["bias", "boolean mask", "gradients"]),
        on_cuda(flash_attn_func, "flash_attn", "torch:cuda", "f16", ["gradients"]),
        on_cuda(flash_attn_with_kvcache, "flash_attn_kvcache", "torch:cuda", "bf16", ["cache lengths", "pages"]),
    ],
)
@pytest.mark.hardware
def test_our_own_functions_are_correct(kernel, contract, arrays, dtype, checks):
    # The doctor does not model a user's functions, lists of blocks, or a choice of precision.
    unmodelled = dict.fromkeys(["score_mod", "mask_mod", "block_mask"]) | {"index_block": 1, "precision": "exact"}
    fixed = unmodelled if kernel is heedful.attention else {}
    report = assert_attention(kernel, contract=contract, arrays=arrays, dtype=dtype, fixed=fixed)
    assert {status(report, name) for name in ["window", "log-sum-exp", "strides", "ALiBi", "soft cap", *checks]} == {
        "passed"
    }


@pytest.mark.parametrize(
    ("backend", "arrays", "dtype", "found"),
    [
        ("math", "torch", "f32", []),
        ("flash", "torch", "f32", ["scale-non-positive"]),
        on_cuda("flash", "torch:cuda", "bf16", ["scale-non-positive"]),
        on_cuda("cudnn", "torch:cuda", "bf16", ["mask-finite-sentinel", "scale-non-positive", "bwd-tail-unmasked"]),
    ],
)
@pytest.mark.hardware
def test_the_faults_of_pytorch_are_found(backend, arrays, dtype, found):
    if not torch.__version__.startswith("2.11."):
        pytest.skip("these are the faults of PyTorch 2.11")
    report = heedful.doctor(getattr(peers, backend), contract="sdpa", arrays=arrays, dtype=dtype)
    assert kinds(report) == found
    assert status(report, "gradients") != "not testable"


def test_the_empty_row_of_mlx_is_found():
    mx = pytest.importorskip("mlx.core", reason="MLX is not installed")
    report = heedful.doctor(mx.fast.scaled_dot_product_attention, contract="mlx", arrays="mlx")
    assert kinds(report) == ["empty-row-nan"] and "the mean of" in report.findings[0].evidence
