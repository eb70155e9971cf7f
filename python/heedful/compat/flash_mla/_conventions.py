"""Where FlashMLA's lists, sinks and LSE differ from Heedful's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._dispatch import attend
from heedful._merge import merge
from heedful._tracking import demands, is_tracked

# A sink of `+inf` gives zeros. So does this one, with no `inf - inf` on the way.
_GREATEST_SINK = 1e30


def cut_short(indices: Tensor, lengths: Tensor | None) -> Tensor:
    """With -1 from each length on. The first of the three axes of `indices` has the lengths."""
    if lengths is None:
        return indices
    if lengths.shape != indices.shape[:1]:
        raise ValueError(f"a topk_length has shape {list(lengths.shape)}; give [{indices.shape[0]}]")
    ranks = torch.arange(indices.shape[2], dtype=lengths.dtype, device=indices.device)
    return torch.where(ranks < lengths[:, None, None], indices, -1)


def is_direct(q: Tensor, cache: Tensor, sinks: Tensor | None) -> bool:
    """Whether the kernel can follow FlashMLA's conventions itself. Operators and the backward pass need our own LSE."""
    return q.is_cuda and not demands(q, cache, cache) and not is_tracked(q, sinks)


def attend_directly(
    q: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any], sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """What `join` makes of one part, with no further kernel."""
    _check_sinks(sinks, q.shape[2])
    results: tuple[Tensor, Tensor] = attend(q, keys, values, {**options, "sinks": sinks}, True, lse_of_keys=True)
    return results


def join(
    parts: Sequence[tuple[Tensor, Tensor]],
    sinks: Tensor | None,
    arrange: Callable[[Tensor], Tensor] | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The output over one or two caches and the sinks, and the LSE of the caches alone, with `+inf` for no key.

    The kernels' LSE would include the sinks, and taking a large one out again would lose every digit. Two parts
    are unrounded, and their merge has `dtype`.
    """
    out, lse = parts[0]
    if len(parts) > 1 and sinks is None:
        out, lse = _merge_as(dtype, parts, return_lse=True)
    elif sinks is not None:
        _check_sinks(sinks, lse.shape[1])
        logits = sinks.float().clamp(max=_GREATEST_SINK)[:, None].expand(lse.shape).contiguous()
        # One merge of them all rounds only once.
        out = _merge_as(dtype, [*parts, (out.new_zeros(out.shape[-1]).expand(out.shape), logits)], return_lse=False)
        if len(parts) > 1:
            lse = _sum_of_two(lse, parts[1][1])
    return out, _with_positive_infinity(arrange(lse) if arrange else lse)


def _merge_as(dtype: torch.dtype | None, parts: Sequence[tuple[Tensor, Tensor]], return_lse: bool) -> Any:
    """The merge rounds to `dtype` itself, unless autograd or the compiler is watching."""
    first = parts[0][0]
    if dtype is None or dtype == first.dtype:
        return merge(parts, return_lse=return_lse)
    if is_tracked(*[tensor for part in parts for tensor in part]):
        out, lse = merge(parts, return_lse=True)
        return (out.to(dtype), lse) if return_lse else out.to(dtype)
    return merge(parts, return_lse=return_lse, out=first.new_empty(first.shape, dtype=dtype))


def _check_sinks(sinks: Tensor | None, heads: int) -> None:
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(f"attn_sink has shape {list(sinks.shape)}; give [{heads}], one for each head")


def _sum_of_two(first: Tensor, second: Tensor) -> Tensor:
    if not is_tracked(first, second):
        return torch.logaddexp(first, second)
    # Its gradient is NaN where both are -inf.
    is_empty = (first == -math.inf) & (second == -math.inf)
    return torch.logaddexp(first.masked_fill(is_empty, 0.0), second).masked_fill(is_empty, -math.inf)


def _with_positive_infinity(lse: Tensor) -> Tensor:
    """In place of `-inf`. The result is contiguous, in one launch unless autograd or the compiler is watching."""
    if is_tracked(lse):
        return lse.masked_fill(lse == -math.inf, math.inf).contiguous()
    return torch.nan_to_num(lse, math.nan, math.inf, math.inf, out=lse.new_empty(lse.shape))
