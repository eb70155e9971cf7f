"""`aten::scaled_dot_product_attention`.

PyTorch's registry of FlashAttention would not do: SDPA passes that by for cuDNN on Hopper, for masks and on a CPU.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from heedful._switch.choosing import attempt, objection
from heedful._switch.overriding import override
from heedful.compat import sdpa

_NAME = "scaled_dot_product_attention"


def install(undo: ExitStack) -> None:
    override(_NAME, ("AutogradCPU", "CPU", "AutogradCUDA", "CUDA"), _take, undo)


def _take(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    reason = _objection(q, k, attn_mask, is_causal) or objection(q, k, v, attn_mask)
    return attempt(_NAME, reason, _attend, (q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa))


def _objection(q: Tensor, k: Tensor, mask: Tensor | None, is_causal: bool) -> str | None:
    core = torch._C
    if not (core._get_flash_sdp_enabled() or core._get_mem_efficient_sdp_enabled() or core._get_cudnn_sdp_enabled()):
        return "the program asked for the unfused kernel"
    if q.dtype.itemsize == 1 or k.dtype != q.dtype:
        return f"a query of {q.dtype} with keys of {k.dtype}"
    if mask is not None and is_causal:
        return "only some of PyTorch's kernels allow a mask beside is_causal"
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, q.dtype):
        return f"a mask of {mask.dtype}"
    return None


def _attend(*arguments: Any) -> Any:
    out, q = sdpa.attend_plainly(*arguments), arguments[0]
    out = sdpa.attend(*arguments) if out is None else out
    if _would_be_unfused(*arguments[:5]):
        # That output is contiguous, and not kept for the backward pass, so programs may write to it.
        return out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()
    # PyTorch's fused output lies in memory as q does, even with the length outermost, and programs take views of it.
    if q.ndim == 4 and 0 < q.stride(0) < q.stride(2) and q.shape[0] > 1 and out.shape == q.shape:
        return torch.empty_like(q).copy_(out)
    return out


def _would_be_unfused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> bool:
    """In the usual cases. PyTorch's own answer costs too much to ask for."""
    if q.ndim != 4 or q.shape[0] != k.shape[0]:
        return True
    return q.is_cpu and (dropout > 0 or q.shape[-1] != v.shape[-1] or (mask is not None and mask.requires_grad))
