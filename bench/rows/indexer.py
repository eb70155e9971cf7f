"""DeepSeek's indexer, beside the same in compiled PyTorch. Rows may be added, but never changed or dropped."""

from functools import partial

import torch
from torch import Tensor

import heedful
from rows.row import FP8, Row, Rows, normal, passes

WIDTH = 128
PAGE = 64
# PyTorch stores every head's products, so it takes so many at a time: 1 GiB.
PRODUCTS = 1 << 29


def in_pytorch(q: Tensor, k: Tensor, weights: Tensor, scales: Tensor, positions: Tensor, top: int) -> Tensor:
    products = torch.unflatten(q.bfloat16().flatten(1, 2) @ k.bfloat16().mT, 1, q.shape[1:3])
    scores = (products.float().relu() * weights[..., None]).sum(2) * scales[:, None]
    is_later = torch.arange(k.shape[1], device=k.device) > positions[:, None]
    return scores.masked_fill(is_later, -torch.inf).topk(top, sorted=False).indices.int()


def share_of_other_keys(got: Tensor, expected: Tensor) -> float:
    """`expected` is sorted."""
    places = torch.searchsorted(expected, got).clamp(max=got.shape[-1] - 1)
    return float((expected.gather(-1, places) != got).float().mean())


def indexer(
    b: int, queries: int, n: int, h: int, top: int, q_dtype: torch.dtype = FP8, k_dtype: torch.dtype = FP8
) -> Row:
    """The last queries of causal sequences. In decoding, Heedful's keys are in shuffled pages and PyTorch's are not."""
    q, k = normal(b, queries, h, WIDTH).to(q_dtype), normal(b, n, WIDTH).to(k_dtype)
    weights, scales = normal(b, queries, h, dtype=torch.float32), 0.5 + torch.rand(b, n, device="cuda")
    pool, pool_scales, table = k[:, :, None], scales, None
    if queries < PAGE:
        order = torch.randperm(b * n // PAGE, device="cuda")
        pool = k.view(torch.uint8).view(len(order), PAGE, 1, -1)[order].view(k_dtype)
        pool_scales, table = scales.view(-1, PAGE)[order], order.argsort().int().view(b, -1)

    torch._dynamo.config.recompile_limit = 99
    compiled, each = torch.compile(in_pytorch, dynamic=False), max(PRODUCTS // (b * h * n), 1)
    positions = torch.arange(n - queries, n, device="cuda")
    strips = list(
        zip(torch.split(q, each, 1), torch.split(weights, each, 1), torch.split(positions, each), strict=True)
    )

    def theirs() -> Tensor:
        lists = [compiled(q, k, weights, scales, positions, top) for q, weights, positions in strips]
        return torch.cat(lists, 1) if len(lists) > 1 else lists[0]

    def ours() -> Tensor:
        return heedful.indexer(q, pool, weights, top, k_scale=pool_scales, page_table=table, causal=True)[:, :, 0]

    return Row(
        passes({"ours": ours, "torch": theirs}),
        flops=2.0 * b * queries * (n - (queries - 1) / 2) * h * WIDTH,
        bytes=k.nbytes + scales.nbytes,
        unit="GB/s" if queries < PAGE else "TFLOP/s",
        distance=share_of_other_keys,
    )


ROWS: Rows = {
    "indexer/prefill-h64": partial(indexer, 1, 4096, 32768, 64, 2048),
    "indexer/prefill-h32": partial(indexer, 1, 4096, 32768, 32, 2048),
    "indexer/prefill-bf16": partial(indexer, 1, 2048, 32768, 64, 512, torch.bfloat16, torch.bfloat16),
    "indexer/decode-h64": partial(indexer, 64, 1, 32768, 64, 2048),
    "indexer/decode-h32-draft-2": partial(indexer, 32, 2, 32768, 32, 512),
    "indexer/decode-b4-bf16-q": partial(indexer, 4, 1, 32768, 64, 512, torch.bfloat16),
    "indexer/decode-bf16": partial(indexer, 32, 1, 32768, 32, 512, torch.bfloat16, torch.bfloat16),
}
