"""FlashAttention-4's interface: `from heedful.compat.flash_attn.cute import flash_attn_func`.

Importing this imports PyTorch.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._extras import convert
from heedful.compat.flash_attn._conventions import score_options
from heedful.compat.flash_attn._later import attend_used, check_tensors, given, inputs_of, refuse

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]

# One tensor this wide that is passed as both k and v is the latent cache of MLA, with no part for RoPE.
_LATENT = 512


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    block_sparse_tensors: Any = None,
    block_sparse_tensors_bwd: Any = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`heedful.attention` with the arguments and results of `flash_attn.cute.flash_attn_func`.

    Args:
        q: Queries, `[batch, q_len, heads, head_dim]`.
        k: Keys, `[batch, kv_len, kv_heads, head_dim]`. Fewer KV heads give GQA or MQA.
        v: Values, `[batch, kv_len, kv_heads, v_head_dim]`.
        qv: `[batch, q_len, heads, v_head_dim]`: its product with the values is added to that of q and k, as in MLA.
        gather_kv_indices: `[batch, q_len, top]`: the keys that each query sees, counted from its sequence's first. One
            that names no key, such as -1, is none. It needs no `qv`.
        softmax_scale: The factor on the scores; by default `1 / sqrt(head_dim)`, or with `qv` that of both widths' sum.
        causal: Hides later keys. The last query stands at the last key.
        window_size: A sliding window, `(left, right)`: the keys seen on either side of a query; `None` is no limit.
            A negative side ends short of the query. Sides whose sum is negative are no window.
        learnable_sink: Attention sinks, `[heads]`.
        softcap: Above 0, the `c` that turns each score `s` into `c * tanh(s / c)`.
        num_splits: A hint for the original's scheduler, which has no effect.
        pack_gqa: Likewise.
        deterministic: The backward pass repeats its bits.
        score_mod: It is written in CuTe DSL, and raises `NotImplementedError`. `heedful.attention` takes plain Python.
        score_mod_bwd: Likewise.
        mask_mod: Likewise.
        aux_tensors: Only those functions would read them.
        aux_scalars: Likewise.
        block_sparse_tensors: They raise `NotImplementedError`. `heedful.attention` takes a `block_mask`.
        block_sparse_tensors_bwd: Likewise.
        return_lse: Asks for the LSE.

    Returns:
        `(out, lse)`. `lse` is `None` unless it was asked for or an input requires a gradient. It is
        `[batch, heads, q_len]`, or with `qv` `[batch, q_len, heads]`, and `-inf` for a query that sees no key.
    """
    _refuse_functions(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod)
    _refuse_blocks(block_sparse_tensors=block_sparse_tensors, block_sparse_tensors_bwd=block_sparse_tensors_bwd)
    options = _options(softmax_scale, causal, window_size, softcap)
    options |= given(sinks=learnable_sink, deterministic=deterministic)
    return _attend((q, k, v, qv), options, gather_kv_indices, None, return_lse)


def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    return_lse: bool = False,
    scheduler_metadata: Any = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`flash_attn_func` on sequences of different lengths. The longest and shortest lengths are not needed.

    Args:
        cu_seqlens_q: `[batch + 1]`, if q is packed as `[tokens, heads, head_dim]`. `lse` then has no batch axis.
        cu_seqlens_k: Likewise, for k and v.
        seqused_q: `[batch]`: how many of each sequence's first queries count. The others give zeros.
        seqused_k: Likewise, of its keys.
        page_table: `[batch, pages]`: k and v are `[pool, page_size, kv_heads, head_dim]`, with any page size.
        scheduler_metadata: It has no effect.
        seqlen_k_per_split: Any size asks that no sequence's result depend on its batch, as `deterministic` does.
    """
    _refuse_functions(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod)
    _refuse_blocks(block_sparse_tensors=block_sparse_tensors)
    options = _options(softmax_scale, causal, window_size, softcap)
    options |= given(sinks=learnable_sink, deterministic=deterministic or seqlen_k_per_split is not None)
    options |= given(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, kv_lengths=seqused_k, page_table=page_table)
    return _attend((q, k, v, qv), options, gather_kv_indices, seqused_q, return_lse)


def _refuse_functions(**functions: Any) -> None:
    refuse("it is CuTe DSL; give heedful.attention the function in plain Python", **functions)


def _refuse_blocks(**blocks: Any) -> None:
    refuse("give heedful.attention a block_mask", **blocks)


def _options(scale: float | None, causal: bool, window_size: Sequence[int | None], softcap: float) -> dict[str, Any]:
    try:
        left, right = (None if side is None else operator.index(side) for side in window_size)
    except (TypeError, ValueError):
        raise TypeError(f"window_size is {window_size!r}; give (left, right), with None for no limit") from None
    options = score_options(scale, causal, (-1, -1), softcap, None)
    reach = 0 if causal else right
    if left is None or reach is None or left + reach >= 0:
        options["window"] = left, None if causal else right
    return options


def _attend(
    tensors: tuple[Any, Any, Any, Any], options: dict[str, Any], indices: Any, seqused_q: Any, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    q, k, v, qv = tensors
    check_tensors(v=v)
    if k is v and v.shape[-1] == _LATENT:
        q, k, qv = None, None, q if qv is None else qv
    if q is None and k is None:
        check_tensors(qv=qv)
        inputs = qv, v, v
    else:
        inputs = inputs_of(q, k, v, qv)
    if indices is not None:
        options["indices"] = _slots(inputs[0], indices, options)
    if not (return_lse or any(getattr(each, "requires_grad", False) for each in (*tensors, options.get("sinks")))):
        return attend_used(inputs, options, False, seqused_q=seqused_q), None
    out, lse = attend_used(inputs, options, True, seqused_q=seqused_q)
    return out, lse if qv is None else lse.transpose(-1, -2).contiguous()


def _slots(q: Tensor, indices: Any, options: dict[str, Any]) -> Tensor:
    """The original counts keys from each sequence's first, and Heedful from the first of a packed k."""
    if not isinstance(indices, Tensor) or indices.shape[:-1] != q.shape[:-2]:
        raise ValueError(f"gather_kv_indices must be a tensor of shape {(*q.shape[:-2], 'top')}")
    slots: Tensor = convert(q, "gather_kv_indices", indices, "int32")
    if "cu_seqlens_k" in options:
        starts = convert(q, "cu_seqlens_k", options["cu_seqlens_k"])
        if "cu_seqlens_q" in options:
            rows = torch.arange(q.shape[0], dtype=torch.int32, device=q.device)
            ends = convert(q, "cu_seqlens_q", options["cu_seqlens_q"])[1:].contiguous()
            firsts = starts[torch.bucketize(rows, ends, right=True)][:, None]
        else:
            firsts = starts[:-1, None, None]
        # What falls outside the sequence is none, and so is what wraps round.
        slots = torch.where(slots < 0, -1, slots + firsts)
    return slots.unsqueeze(-2)
