"""The options that hide keys."""

from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from heedful.transformers._evaluate import densely

# Keywords of `heedful.attention`. With `cu_seqlens`, which count through the rows laid end to end, `kv_lengths` has an
# entry for each document, and a mask is still laid out by rows. A block mask comes with no other.
Masking: TypeAlias = dict[str, Any]


def moved(masking: Masking, device: torch.device) -> Masking:
    if (blocks := masking.get("block_mask")) is not None and blocks.table.device != device:
        if blocks.table.is_cuda and device.type == "cuda":
            return {"block_mask": replace(blocks, table=blocks.table.to(device))}
        masking = without_function(masking)
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in masking.items()}


def without_function(masking: Masking) -> Masking:
    """With a dense mask in place of a block mask."""
    if (blocks := masking.get("block_mask")) is None:
        return masking
    return {"mask": densely(blocks.mask_mod, (blocks.table.shape[0], 1, *blocks.lengths), blocks.table.device)}


def visible(masking: Masking, batch: int, q_len: int, kv_len: int, device: torch.device) -> Tensor:
    """Booleans that broadcast to `[batch, heads, q_len, kv_len]`: true where a query sees a key."""
    masking, slots = without_function(masking), torch.arange(kv_len, device=device)
    first, end = spans(masking, batch, q_len, kv_len, device)
    seen = (slots >= first) & (slots < end)
    return seen & masking["mask"] if "mask" in masking else seen


def spans(masking: Masking, batch: int, q_len: int, kv_len: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The first slot of its row that each query sees, masks aside, and the one after its last.

    Both broadcast to `[batch, 1, q_len, 1]`.
    """
    if "cu_seqlens_q" in masking:
        queries = torch.arange(batch * q_len, device=device).view(batch, 1, q_len, 1)
        document = torch.bucketize(queries, masking["cu_seqlens_q"], right=True) - 1
        starts, row = masking["cu_seqlens_k"], queries // q_len * kv_len
        first = starts[document] - row
        end = first + masking["kv_lengths"][document] if "kv_lengths" in masking else starts[document + 1] - row
        positions = queries + end - masking["cu_seqlens_q"][document + 1]
    else:
        zero = torch.zeros((1, 1, 1, 1), dtype=torch.int64, device=device)
        first = masking["left_padding"].view(-1, 1, 1, 1) if "left_padding" in masking else zero
        end = masking["kv_lengths"].view(-1, 1, 1, 1) if "kv_lengths" in masking else zero + kv_len
        # Left padding would move a top-left anchor, so a band never comes with both.
        shift = 0 if masking.get("anchor") == "top-left" else end - q_len
        positions = torch.arange(q_len, device=device)[:, None] + shift

    left, right = masking.get("window", (None, None))
    right = 0 if masking.get("causal") else right
    return (
        first if left is None else torch.maximum(first, positions - left),
        end if right is None else torch.minimum(end, positions + right + 1),
    )
