"""A mask function that amounts to none of the options, as a block mask if it can be one."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers import masking_utils

from heedful._blocks import block_mask
from heedful.compat._direct import REFUSALS
from heedful.compat._fallback import has_kernels

MaskFunction: TypeAlias = Callable[..., Any]


def evaluate(function: MaskFunction, shape: tuple[int, ...], device: torch.device, needs_vmap: bool) -> dict[str, Any]:
    """The option for a function of queries and slots."""
    batch, _, q_len, kv_len = shape
    # One query's mask is no larger than its padding, and costs each layer's host less than a function does.
    if q_len > 1 and batch > 0 and has_kernels(device):
        try:
            return {"block_mask": block_mask(function, q_len, kv_len, like=torch.empty(0, device=device), batch=batch)}
        except REFUSALS:
            # It does what no kernel can.
            pass
    return {"mask": densely(function, shape, device, needs_vmap)}


def densely(function: MaskFunction, shape: tuple[int, ...], device: torch.device, needs_vmap: bool = True) -> Tensor:
    """Only transformers' own functions are known to broadcast their indices. The others need vmap."""
    batch, _, q_len, kv_len = shape
    options = {"allow_is_causal_skip": False, "use_vmap": needs_vmap, "device": device}
    dense: Tensor = masking_utils.sdpa_mask(batch, q_len, kv_len, 0, 0, function, None, **options)
    return dense


def over_slots(function: MaskFunction, q_offset: int | Tensor, kv_offset: int, keys: Tensor | None) -> MaskFunction:
    """transformers' functions count from the first token so far, know no padding, and are asked about one head."""
    if isinstance(q_offset, Tensor):
        # A static cache advances its own in place.
        q_offset = q_offset.reshape(()).to(torch.int32, copy=True)

    def mask_mod(batch: Any, head: Any, query: Any, slot: Any) -> Any:
        seen = function(batch, torch.zeros_like(head), query + q_offset, slot + kv_offset)
        return seen if keys is None else seen & keys[batch, slot]

    return mask_mod
