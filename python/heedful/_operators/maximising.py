"""`heedful::max_logits`: each row's greatest score under `indices`, by gathering keys."""

import math

import torch
from torch import Tensor

from heedful._operators.registry import define

# The gathered keys of one step have at most so many elements, unless one query's have more.
_STEP_ELEMENTS = 1 << 26


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def compute(q: Tensor, kv: Tensor, indices: Tensor, scale: float, lse: Tensor) -> Tensor:
    (q_len, heads, width), (kv_len, kv_heads, _), top = q.shape, kv.shape, indices.shape[2]
    greatest, sums = (q.new_full((q_len, heads), -math.inf, dtype=torch.float32) for _ in range(2))
    indices, kv_head = indices.expand(q_len, kv_heads, top), torch.arange(kv_heads, device=q.device)[:, None]
    step = max(1, _STEP_ELEMENTS // max(1, kv_heads * top * width))
    for start in range(0, q_len if kv_len and top else 0, step):
        rows = slice(start, start + step)
        is_key = (indices[rows] >= 0) & (indices[rows] < kv_len)
        keys = kv[indices[rows].where(is_key, 0), kv_head].float()
        with torch.autocast(q.device.type, enabled=False):
            scores = torch.unflatten(q[rows].float(), 1, (kv_heads, -1)) @ keys.mT * scale
        scores = scores.where(is_key[:, :, None], -math.inf).flatten(1, 2)
        greatest[rows], sums[rows] = scores.amax(2), scores.logsumexp(2)
    # A row with no key has an infinite LSE, of either sign.
    sums, lse = (each.masked_fill(each.isinf(), math.inf) for each in (sums, lse))
    # Version counters would miss what other libraries' kernels write, and inference mode has none.
    if not is_capturing(q) and not torch.allclose(sums, lse[0].T, rtol=1e-2, atol=1e-2, equal_nan=True):
        raise RuntimeError(
            "max_logits is computed when first read, but an input or the LSE has changed; read it sooner"
        )
    return greatest


max_logits = define(
    "max_logits(Tensor q, Tensor kv, Tensor indices, float scale, Tensor lse) -> Tensor",
    compute,
    lambda q, *_: q.new_empty(q.shape[:2], dtype=torch.float32),
)
