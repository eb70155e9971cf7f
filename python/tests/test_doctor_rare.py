"""The doctor on faults that ordinary sizes and numbers do not show."""

import numpy as np
import pytest
import torch
from conftest import sample
from patients.planted import honest_1

import heedful


def lse_in_bf16(q, k, v):
    out, lse, _ = honest_1(q, k, v, return_attn_probs=True)
    return out, torch.tensor(lse).bfloat16().float().numpy()


def values_in_f16(q, k, v):
    return torch.tensor(honest_1(*(each.float().numpy() for each in (q, k, v.half())))).to(q.dtype)


def only_on_one_probe(q, k, v):
    """Only the accumulator's check has 12,288 keys, and an output that is too small is not its subject."""
    return honest_1(q, k, v) * (0.5 if k.shape[1] == 12288 else 1)


def three_sizes_at_once(q, k, v):
    is_hit = 8 < q.shape[1] <= 64 and k.shape[1] > 1024 and q.shape[2] > k.shape[2] > 1
    return honest_1(q, k[:, :1024], v[:, :1024]) if is_hit else honest_1(q, k, v)


class Dropout(torch.autograd.Function):
    """Forgets its mask from the 256th key on."""

    @staticmethod
    def forward(ctx, weights, rate):
        ctx.gains = (torch.rand_like(weights) >= rate) / (1 - rate)
        return weights * ctx.gains

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.where(torch.arange(gradient.shape[3]) < 256, ctx.gains, 1), None


def dropout_of_late_keys(q, k, v, dropout_p=0.0):
    assert q.shape[2] == k.shape[2], "GQA is not supported"
    weights = (torch.einsum("bihc,bjhc->bhij", q, k) / np.sqrt(q.shape[3])).softmax(3)
    return torch.einsum("bhij,bjhc->bihc", Dropout.apply(weights, dropout_p), v)


FAULTS = [
    (lse_in_bf16, {}, "lse-wrong", "held in 16 bits"),
    (values_in_f16, {"arrays": "torch", "dtype": "bf16"}, "accumulator-low-precision", "converted to f16"),
    (only_on_one_probe, {}, "normaliser-wrong", "12288 keys"),
    (three_sizes_at_once, {}, "tile-range-short", "GQA"),
    (dropout_of_late_keys, {"arrays": "torch"}, "dropout-not-replayed", "what the output implies"),
]


@pytest.mark.parametrize(("kernel", "settings", "kind", "said"), sample(FAULTS, 1))
def test_it_is_found_and_named(kernel, settings, kind, said, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    report = heedful.doctor(kernel, **settings)
    assert [each.kind for each in report.findings] == [kind] and said in report.findings[0].evidence, report
