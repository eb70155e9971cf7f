"""Inputs, and attention in float64 by PyTorch's plain operations, which shares nothing with Heedful."""

import math
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

SAMPLE = Path(__file__).parents[2] / "samples" / "smollm2.safetensors"


def inputs(batch=2, q_len=37, kv_len=53, heads=4, kv_heads=2, head_dim=64, device="cpu", dtype=torch.float16):
    shapes = [(q_len, heads), (kv_len, kv_heads), (kv_len, kv_heads)]
    return [torch.randn(batch, *shape, head_dim, device=device).to(dtype) for shape in shapes]


def exact(q, k, v, causal=False, window=None, scale=None, anchor="bottom-right"):
    """The output and the log-sum-exp of `blhd` tensors."""
    group = q.shape[2] // k.shape[2]
    q, k, v = q.double(), k.double().repeat_interleave(group, 2), v.double().repeat_interleave(group, 2)
    q_len, kv_len = q.shape[1], k.shape[1]
    position = torch.arange(q_len, device=q.device) + (kv_len - q_len if anchor == "bottom-right" else 0)
    ahead = torch.arange(kv_len, device=q.device) - position[:, None]
    left, right = (math.inf if side is None else side for side in window or (None, None))
    hidden = (ahead < -left) | (ahead > (0 if causal else right))

    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = scores.masked_fill(hidden, -math.inf)
    return torch.einsum("bhij,bjhd->bihd", scores.softmax(-1).nan_to_num(0.0), v), scores.logsumexp(-1)


def assert_attention(result, q, k, v, **options):
    """Checks an output, or an `(output, lse)`, for inputs whose scores are of order 1."""
    out, lse = result if isinstance(result, tuple) else (result, None)
    expected, expected_lse = exact(q, k, v, **options)
    assert (out.shape, out.dtype, out.device) == (expected.shape, q.dtype, q.device)

    # The weights and the output are each rounded to the dtype by half an eps at most, and f32 sums err too.
    limits = torch.finfo(q.dtype)
    relative = 1.5 * limits.eps + 2**-16
    tolerance = relative * exact(q, k, v.abs(), **options)[0] + limits.smallest_normal * limits.eps
    wrong = ~((out.double() - expected).abs() <= tolerance)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.numel()} elements are wrong, first {wrong.nonzero()[0].tolist()}"

    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=relative)


def run_python(source):
    """What a new interpreter prints."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()


def run_command(*arguments):
    command = [sys.executable, "-m", "heedful", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
