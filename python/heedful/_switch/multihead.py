"""The fast path of `nn.MultiheadAttention` and `nn.TransformerEncoder` in inference. Their other path calls SDPA.

Turning it off would change results: it leaves padding out. It also reads a mask of floats as booleans, where this adds
it, as the other path does and as PyTorch documents.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from heedful._dispatch import attend
from heedful._switch.choosing import attempt, objection
from heedful._switch.overriding import override

# The `mask_type` of a mask of shape `[batch, keys]`.
_PADDING = 1


def install(undo: ExitStack) -> None:
    override("_native_multi_head_attention", ("CPU", "NestedTensorCPU", "CUDA", "NestedTensorCUDA"), _take, undo)


def _take(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    reason: str | None
    if need_weights:
        reason = "need_weights is set, and Heedful stores no weights"
    elif not (query is key is value and query.dim() == 3 and query.size(2) == embed_dim and embed_dim % heads == 0):
        reason = "it is not self-attention over a batch"
    elif query.is_nested and mask is not None:
        reason = "a mask on nested tensors"
    else:
        like = in_weight.detach().view(1, -1, heads, embed_dim // heads)
        reason = objection(like, like, like)
    weights = in_weight, in_bias, out_weight, out_bias
    return attempt("MultiheadAttention", reason, _attend, (query, heads, weights, mask, mask_type))


def _attend(x: Any, heads: int, weights: tuple[Tensor, ...], mask: Tensor | None, mask_type: int | None) -> Any:
    options: dict[str, Any] = {}
    if mask is not None:
        mask = mask[:, None, None] if mask_type == _PADDING else mask
        options = {"bias": mask} if mask.is_floating_point() else {"mask": mask == 0}
    if not x.is_nested:
        return _attend_tokens(x, heads, weights, options), None

    x = x.contiguous()
    layout = sizes, _, _ = x._nested_tensor_size(), x._nested_tensor_strides(), x._nested_tensor_storage_offsets()
    starts = torch.nn.functional.pad(sizes[:, 0].cumsum(0, dtype=torch.int32), (1, 0)).to(x.device, non_blocking=True)
    tokens = x.values().view(-1, x.size(2))
    out = _attend_tokens(tokens, heads, weights, {"cu_seqlens_q": starts, "cu_seqlens_k": starts})
    return torch._nested_view_from_buffer(out.view(-1), *layout), None


def _attend_tokens(x: Tensor, heads: int, weights: tuple[Tensor, ...], options: dict[str, Any]) -> Tensor:
    with torch.no_grad():
        q, k, v = linear(x, *weights[:2]).view(*x.shape[:-1], 3, heads, x.shape[-1] // heads).unbind(-3)
        return linear(attend(q, k, v, options).flatten(-2), *weights[2:])
