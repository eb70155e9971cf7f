"""FlexAttention's interface: `from heedful.compat.flex_attention import flex_attention, create_block_mask`.

Importing this imports PyTorch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask, and_masks, noop_mask, or_masks

from heedful import _blocks, _lists
from heedful._dispatch import attend
from heedful.compat import _fallback
from heedful.compat._heads_first import layout_of

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "and_masks",
    "create_block_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]

# With scores this many times as large, the LSE is their maximum but for `log(kv_len)`, which then rounds away.
_SHARPNESS = 2.0**30


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """`heedful.attention` with the arguments and results of `torch.nn.attention.flex_attention.flex_attention`.

    It is as fast without `torch.compile` as with it. Tensors that Heedful has no kernel for go to PyTorch's function,
    with one warning for each reason, or with `HEEDFUL_STRICT=1` raise `NotImplementedError`.

    Args:
        query: `[batch, heads, q_len, head_dim]`.
        key: `[batch, kv_heads, kv_len, head_dim]`. Its batch may be 1.
        value: `[batch, kv_heads, kv_len, v_head_dim]`, likewise.
        score_mod: A function of `(score, batch, head, query, key)` that returns the new score.
        block_mask: From `create_block_mask`, be that this module's or PyTorch's, or from `BlockMask.from_kv_blocks`.
        scale: The factor on the scores; by default `1 / sqrt(head_dim)`.
        enable_gqa: Allows GQA: `kv_heads` may be any divisor of `heads`.
        return_lse: Returns `(out, lse)`.
        kernel_options: They tune PyTorch's kernels, and are ignored.
        return_aux: Returns `(out, AuxOutput(lse, max_scores))`. `max_scores` costs a second pass, and has no gradient.

    Returns:
        `[batch, heads, q_len, v_head_dim]`. A query that sees no key gives zeros, and an LSE of `-inf`.
    """
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        raise TypeError("query, key and value must be tensors; heedful.attention takes other arrays too")
    options = (score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, return_aux)
    return _fallback.run(attend_flexibly, _original, (query, key, value, None), options)


def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """`heedful.block_mask` with the arguments and result of `torch.nn.attention.flex_attention.create_block_mask`.

    It stores nothing for each query and key. The result is a `BlockMask` that makes its lists when they are first read.

    Args:
        mask_mod: A function of `(batch, head, query, key)` that is true where the query sees the key.
        B: The batch size, or `None` if the function ignores it.
        H: The query heads, likewise.
        Q_LEN: The queries.
        KV_LEN: The keys.
        device: By default the current accelerator, or else the CPU.
        BLOCK_SIZE: The queries and the keys of a block, as one number or two.
        _compile: It is ignored.
        separate_full_blocks: With `False`, every block that is not empty counts as partial.
        compute_dq_write_order: It serves PyTorch's kernels, and is ignored.
        dq_kv_order: Likewise.
    """
    like = torch.empty(0, device=(torch.accelerator.current_accelerator(True) or "cpu") if device is None else device)
    if like.device.type not in ("cpu", "cuda"):
        return theirs.create_block_mask(mask_mod, B, H, Q_LEN, KV_LEN, like.device, BLOCK_SIZE)
    queries, keys = _blocks.as_pair(BLOCK_SIZE)
    if min(queries, keys) < 1:
        raise ValueError(f"BLOCK_SIZE is {BLOCK_SIZE}; give sizes of 1 or more")
    size = _lists.table_size(queries), _lists.table_size(keys)
    batch, heads = 1 if B is None else B, 1 if H is None else H
    made = _blocks.block_mask(mask_mod, Q_LEN, KV_LEN, like=like, batch=batch, heads=heads, block_size=size)
    if not separate_full_blocks:
        made.table = _blocks.without_full_blocks(made.table)
    return _lists.LazyBlockMask(made=made, BLOCK_SIZE=(queries, keys))


def attend_flexibly(q: Tensor, k: Tensor, v: Tensor, _: Any, score_mod: Any, block_mask: Any, *others: Any) -> Any:
    """`flex_attention`, with no fallback."""
    scale, enable_gqa, return_lse, _, return_aux = others
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"query, key and value have {q.ndim}, {k.ndim} and {v.ndim} axes; give each 4")
    (batch, heads, q_len, _), (kv_batch, kv_heads, kv_len, _) = q.shape, k.shape
    if heads != kv_heads and not enable_gqa:
        raise ValueError(f"query has {heads} heads and key has {kv_heads}; for GQA, set enable_gqa=True")
    if return_lse and return_aux is not None:
        raise ValueError("both return_lse and return_aux are given; give return_aux=AuxRequest(lse=True) alone")
    if isinstance(block_mask, BlockMask) and tuple(block_mask.seq_lengths) != (q_len, kv_len):
        raise ValueError(
            f"block_mask was created for the lengths {tuple(block_mask.seq_lengths)}, but the call has {q_len} queries "
            f"and {kv_len} keys; create it again"
        )
    if kv_batch != batch and kv_batch == v.shape[0] == 1:
        k, v = k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1)

    wants_lse = bool(return_lse if return_aux is None else return_aux.lse)
    options = {"score_mod": score_mod, "block_mask": block_mask, "scale": scale, "layout": layout_of(q)}
    results = attend(q, k, v, {**options}, wants_lse)
    out, lse = results if wants_lse else (results, None)
    if return_aux is None:
        return (out, lse) if return_lse else out
    return out, AuxOutput(lse, _max_scores(q, k, v, options) if return_aux.max_scores else None)


def _max_scores(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
    score_mod = options["score_mod"]

    def sharpened(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (score if score_mod is None else score_mod(score, batch, head, query, key)) * _SHARPNESS

    with torch.no_grad():
        return attend(q, k, v, {**options, "score_mod": sharpened}, True)[1] / _SHARPNESS


def _original(q: Tensor, k: Tensor, v: Tensor, _: None, *options: Any) -> Any:
    return theirs.flex_attention(q, k, v, *options[:-1], return_aux=options[-1])
