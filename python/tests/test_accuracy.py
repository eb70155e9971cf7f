"""Heedful's error beside that of PyTorch's kernels, and its tolerance's verdict on them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from textbook import SAMPLE, exact, inputs, run_command
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import heedful

# Each is causal, with `blhd` tensors of one length.
DATA = {
    "normal": lambda: inputs(q_len=300, kv_len=300, dtype=torch.float32),
    "large scores": lambda: [7 * x for x in inputs(batch=1, q_len=300, kv_len=300, head_dim=128, dtype=torch.float32)],
    "real model": lambda: [load_file(SAMPLE)[name].transpose(1, 2) for name in "qkv"],
}


def pytorch(backend, q, k, v):
    # Not every back end groups heads.
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def backends(device, dtype):
    if device == "cpu":
        return [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
    half_only = [] if dtype == torch.float32 else [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    return [SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION, *half_only]


@pytest.mark.parametrize("data", DATA)
def test_our_error_is_at_most_twice_that_of_pytorchs_fused_kernel(kind, data):
    q, k, v = (tensor.to(**kind) for tensor in DATA[data]())
    expected, _ = exact(q, k, v, causal=True)

    def error(out):
        return float((out.double() - expected).square().mean().sqrt())

    ours = error(heedful.attention(q, k, v, causal=True))
    is_flash = q.is_cpu or q.dtype != torch.float32
    theirs = error(pytorch(SDPBackend.FLASH_ATTENTION if is_flash else SDPBackend.EFFICIENT_ATTENTION, q, k, v))
    rounding = error(expected.to(q.dtype))
    print(f"RMS error: ours {ours:.3g}, PyTorch's {theirs:.3g}, rounding alone {rounding:.3g}")
    assert ours <= 2 * theirs + rounding


def verdict(folder, **tensors):
    """What `heedful run --check` reports of the stored output."""
    path = folder / "case.safetensors"
    save_file({name: tensor.contiguous().cpu() for name, tensor in tensors.items()}, path)
    finished = run_command("run", path, "--layout", "blhd", "--causal", "--check", "--device", "cpu", "--json", "-")
    assert finished.stdout, finished.stderr
    report = json.loads(finished.stdout)
    assert report["check"]["passed"], report["check"]
    assert report["stored"]["check"]["out"]["compared"] == tensors["out"].numel()
    return report["stored"]["check"]


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_tolerance_accepts_every_pytorch_back_end(tmp_path, device, dtype, data):
    q, k, v = (tensor[:, :400].to(device, dtype) for tensor in DATA[data]())
    for backend in backends(device, dtype):
        check = verdict(tmp_path, q=q, k=k, v=v, out=pytorch(backend, q, k, v))
        assert check["passed"], (backend, check)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_tolerance_rejects_one_dropped_key(tmp_path, dtype):
    q, k, v = inputs(q_len=256, kv_len=256, dtype=dtype)
    # This window hides the first key from the last query, and nothing else.
    out, _ = exact(q, k, v, causal=True, window=(254, 0))
    check = verdict(tmp_path, q=q, k=k, v=v, out=out.to(dtype))
    assert not check["passed"]
    assert check["out"]["worst"]["query"] == 255
