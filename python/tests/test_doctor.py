"""The doctor on live kernels."""

import importlib.util
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import on_cuda
from patients import planted
from patients.planted.tiled import Tiled, blocks_transposed
from safetensors.numpy import load_file

import heedful
from heedful.compat.flash_attn import flash_attn_func
from heedful.testing import assert_attention

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "heedful"]
IS_FULL = os.environ.get("HEEDFUL_FULL") == "1"


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


score, peers = load(ROOT / "bench/doctor.py"), load(ROOT / "scripts/doctor_on_peers.py")
PATIENTS = score.patients()
SAMPLE = list(PATIENTS) if IS_FULL else random.Random(1).sample(list(PATIENTS), 16)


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


@pytest.mark.parametrize("target", SAMPLE)
def test_each_planted_fault_is_named_and_its_reproducer_reads_back(target, tmp_path):
    result = score.examine(COMMAND, target, PATIENTS[target], tmp_path)
    assert result.is_named(), json.dumps(result.report["findings"], indent=1)
    for finding in result.report["findings"]:
        assert command("run", finding["reproducer"])[0] == 0
        exit_status, again = command("doctor", finding["reproducer"])
        assert (exit_status, again["findings"][0]["kind"]) == (1, finding["kind"])


@pytest.mark.parametrize(
    ("name", "measured"),
    [
        ("v_tile_transposed_1", "8 × 8 blocks: in place of V[j, c] it takes V[j/8 · 8 + c%8, c/8 · 8 + j%8]"),
        ("p_fragment_permuted_2", "j/16 · 16 + j%2 · 8 + j/2%8"),
        ("no_rescale_2", "within each 32 keys"),
        ("tail_keys_unmasked_2", "as if there were 336 keys"),
        ("scale_wrong_default_3", "At head_dim 16, scores are scaled by 0.177"),
        ("max_init_finite_2", "below about -10"),
        ("gqa_head_map_1", "h % kv_heads"),
    ],
)
def test_the_cause_is_measured(name, measured):
    [finding] = heedful.doctor(getattr(planted, name)).findings
    assert measured in finding.evidence


def test_a_reproducer_is_small_fails_again_and_passes_once_the_kernel_is_mended():
    [finding] = heedful.doctor(planted.v_tile_transposed_1).findings
    tensors = load_file(finding.reproducer)
    assert tensors["v"].shape == (1, 8, 1, 8)
    assert np.array_equal(planted.v_tile_transposed_1(*(tensors[name] for name in "qkv")), tensors["out"])
    assert command("doctor", finding.reproducer, "--python", "patients.planted:v_tile_transposed_1")[0] == 1
    assert command("doctor", finding.reproducer, "--python", "patients.planted:honest_1")[0] == 0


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


def test_what_fits_no_fault_is_unexplained_and_located():
    def kernel(q, k, v):
        out = planted.honest_1(q, k, v)
        out[:, 3:4] += np.sin(7 * out[:, 3:4]) * (q[:, 3:4] != 0)
        return out

    [finding] = heedful.doctor(kernel).findings
    assert finding.kind == "unexplained" and "query 3;" in finding.evidence


def test_conventions_are_findings_against_a_contract_and_notes_without_one():
    report = heedful.doctor(planted.honest_12)
    assert {(finding.kind, finding.convention) for finding in report.findings} == {
        ("axis-order", True),
        ("causal-top-left", True),
    }
    report = heedful.doctor(planted.mask_polarity_1, contract="auto")
    assert report.verdict == "correct" and "axis-order, causal-top-left and mask-polarity" in report.notes[-1]


def test_a_kernel_that_takes_nothing_is_inconclusive():
    def kernel(q, k, v):
        raise NotImplementedError("it needs a TPU")

    with pytest.raises(AssertionError, match=r"(?s)inconclusive.*it needs a TPU"):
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
        (lambda q, k, v, heads: q, {}, ValueError, "nothing is known to pass for heads"),
    ],
)
def test_bad_arguments_are_explained(kernel, options, error, message):
    with pytest.raises(error, match=message):
        heedful.doctor(kernel, **options)


@pytest.mark.parametrize(
    ("kernel", "arrays", "dtype"),
    [
        (heedful.attention, "numpy", "f32"),
        (flash_attn_func, "torch", "bf16"),
        on_cuda(heedful.attention, "torch:cuda", "bf16"),
        on_cuda(flash_attn_func, "torch:cuda", "f16"),
    ],
)
def test_our_own_functions_are_correct(kernel, arrays, dtype):
    report = assert_attention(kernel, arrays=arrays, dtype=dtype)
    assert {status(report, name) for name in ["window", "log-sum-exp", "strides"]} == {"passed"}


@pytest.mark.parametrize(
    ("backend", "arrays", "dtype", "found"),
    [
        ("math", "torch", "f32", []),
        ("flash", "torch", "f32", ["scale-non-positive"]),
        on_cuda("flash", "torch:cuda", "bf16", ["scale-non-positive"]),
        on_cuda("cudnn", "torch:cuda", "bf16", ["mask-finite-sentinel", "scale-non-positive", "bwd-tail-unmasked"]),
    ],
)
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
