"""Shows each fault that the doctor reports in FlashAttention-3, FlashAttention-4 and FlashMLA, with no part of Heedful.

    python scripts/confirm_specialists.py

It needs a Hopper GPU, and the libraries of `bench/install-peers` on `PYTHONPATH`. Each line sets a result beside the
formula's in float64, or beside the value that is due.
"""

import math
import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

FA3, FA4, MLA = "fa3_fwd_interface", "flash_attn.cute", "sgl_kernel.flash_mla"


def normal(*shape: int) -> Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def integers(values: Any) -> Tensor:
    return torch.tensor(values, device="cuda", dtype=torch.int32)


def error(out: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool = False) -> str:
    q, k, v = (tensor.double().transpose(1, 2) for tensor in (q, k, v))
    scores = q @ k.mT * scale
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return f"largest error {(out - (scores.softmax(-1) @ v).transpose(1, 2)).abs().max().item():.3g}"


def scales() -> None:
    q, k, v = normal(3, 1, 128, 1, 128)
    latent_q, cache = normal(2, 1, 128, 1, 576)
    for scale in (0.05, -0.05):
        for name in (FA3, FA4):
            out = import_module(name).flash_attn_func(q, k, v, softmax_scale=scale, causal=True)
            out = out[0] if isinstance(out, tuple) else out
            print(f"{name}, causal with scale {scale}: {error(out, q, k, v, scale, causal=True)}")
        out = mla_decode(latent_q, cache, softmax_scale=scale)
        print(f"{MLA}, decode with scale {scale}: {error(out, latent_q, cache, cache[..., :512], scale)}")


def fa3_accumulator() -> None:
    """Every weight is 1, so the output is the mean of V."""
    keys = 1 << 15
    zeros, v = torch.zeros(2, 1, keys, 1, 64, device="cuda")
    v[:, : keys // 64], v[:, -keys // 64 :], v[:, keys // 64 : -keys // 64] = 256, 256, 0.25
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        out = import_module(FA3).flash_attn_func(*(tensor.to(dtype) for tensor in (zeros[:, :16], zeros, v)))
        print(f"{FA3}, {dtype}, small values beside large ones: {out.mean().item():.4g}, where {v.mean():.4g} is due")


def fa3_cache() -> None:
    q, (k, v) = normal(1, 1, 2, 64), normal(2, 1, 512, 1, 64)
    for filler in (1e4, math.nan):
        v[:, 37:] = filler
        out = import_module(FA3).flash_attn_with_kvcache(q, k, v, cache_seqlens=integers([37]))
        print(f"{FA3}, {filler} in the unused part of the V cache: {error(out, q, k[:, :37], v[:, :37], 0.125)}")


def fa4_sinks() -> None:
    zeros = normal(1, 1, 1, 128) * 0
    for sink in (80, 101):
        _, lse = import_module(FA4).flash_attn_func(
            zeros, zeros, zeros, learnable_sink=zeros.new_full((1,), sink), return_lse=True
        )
        print(f"{FA4}, a score of 0 and a sink of {sink}: the LSE is {lse.item():.4g}, where {sink} is due")


def mla_decode(q: Tensor, keys: Tensor, **options: Any) -> Any:
    mla, pages = import_module(MLA), keys.view(-1, 64, 1, keys.shape[-1])
    table, lengths = integers([list(range(len(pages)))]), integers([keys.shape[1]])
    return mla.flash_mla_with_kvcache(q, pages, table, lengths, 512, *mla.get_mla_metadata(), **options)[0]


def mla_decode_of_512() -> None:
    mla_decode(normal(1, 1, 16, 512), normal(1, 64, 1, 512))


def mla_sparse(queries: int) -> Any:
    indices = integers([0, 1] + [-1] * 126).repeat(queries, 1, 1)
    return import_module(MLA).flash_mla_sparse_fwd(normal(queries, 64, 576) * 0, normal(2, 1, 576), indices, 1.0)


def mla_sparse_of_no_query() -> None:
    mla_sparse(0)


def apart(call: Callable[[], None]) -> None:
    """In a process of its own, which it may end."""
    ended = subprocess.run([sys.executable, __file__, call.__name__], capture_output=True, text=True, check=False)
    last_line = (ended.stdout + ended.stderr).strip().rpartition("\n")[2]
    print(f"{call.__name__}: exit status {ended.returncode}: {last_line}")


def main() -> None:
    torch.manual_seed(0)
    scales()
    fa3_accumulator()
    fa3_cache()
    fa4_sinks()
    print(f"{MLA}, sparse, two scores of 0: the LSE is {mla_sparse(1)[2].mean():.4g}, where ln 2 is 0.6931")
    apart(mla_decode_of_512)
    apart(mla_sparse_of_no_query)


if __name__ == "__main__":
    globals()[sys.argv[1] if sys.argv[1:] else "main"]()
