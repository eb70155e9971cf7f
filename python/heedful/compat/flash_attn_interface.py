"""FlashAttention-3's interface: `from heedful.compat.flash_attn_interface import flash_attn_func`.

Importing this imports PyTorch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._append import Append, Rotary
from heedful._arrays import is_fp8
from heedful._merge import merge
from heedful.compat.flash_attn._conventions import check_scalars, constant, score_options
from heedful.compat.flash_attn._functions import unstack
from heedful.compat.flash_attn._kvcache import append_batch, check_companions, open_cache, store_in_pools
from heedful.compat.flash_attn._later import (
    attend_used,
    check_tensors,
    given,
    inputs_of,
    refuse_context_parallelism,
    shared_options,
)
from heedful.compat.flash_attn.layers.rotary import rotate, token_positions

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """`heedful.attention` with the arguments and results of `flash_attn_interface.flash_attn_func`.

    Args:
        q: Queries, `[batch, q_len, heads, head_dim]`.
        k: Keys, `[batch, kv_len, kv_heads, head_dim]`. Fewer KV heads give GQA or MQA.
        v: Values, `[batch, kv_len, kv_heads, v_head_dim]`.
        softmax_scale: The factor on the scores; by default `1 / sqrt(head_dim)`, or with `qv` that of both widths' sum.
        causal: Hides later keys. The last query stands at the last key.
        qv: `[batch, q_len, heads, v_head_dim]`: its product with the values is added to that of q and k, as in MLA.
            k and v are copied, unless they are slices of one tensor in which each key follows its value.
        q_descale: `[batch, kv_heads]`: what q is multiplied by, if it is FP8.
        k_descale: Likewise, for k.
        v_descale: Likewise, for v.
        window_size: A sliding window, `(left, right)`: the keys seen on either side of a query; -1 is no limit.
        attention_chunk: Above 0, keys form chunks of this size, and a query sees only the one in which it stands.
        softcap: Above 0, the `c` that turns each score `s` into `c * tanh(s / c)`.
        num_splits: A hint for the original's scheduler, which has no effect.
        pack_gqa: Likewise.
        deterministic: The backward pass repeats its bits.
        sm_margin: How many SMs the persistent kernels leave to other streams, in both passes.
        return_attn_probs: Returns `(out, lse)`. `lse` is `-inf` for a query that sees no key.
        s_aux: Attention sinks, `[heads]`, as in vLLM's fork.
        out: A tensor to write the output into.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, None)
    options |= shared_options((q, k, v), (q_descale, k_descale, v_descale), s_aux, deterministic, sm_margin)
    return attend_used(inputs_of(q, k, v, qv), options, return_attn_probs, chunk=attention_chunk, out=out)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on one tensor.

    Args:
        qkv: `[batch, length, 3, heads, head_dim]`, or `[batch, length, num_heads_q + 2 * kv_heads, head_dim]`.
    """
    q, k, v = unstack("qkv", qkv, rank=5, num_heads_q=num_heads_q)
    scores = softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    return flash_attn_func(q, k, v, *scores, 1, None, deterministic, sm_margin, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on packed sequences: q, k and v are `[tokens, heads, head_dim]`, and `lse` `[heads, tokens]`.

    Args:
        cu_seqlens_q: `[batch + 1]`: where each sequence starts in q, and where the last ends. With `None`, q has a
            batch axis.
        cu_seqlens_k: Likewise, for k and v.
        max_seqlen_q: It is not needed.
        max_seqlen_k: Likewise.
        seqused_q: `[batch]`: how many of each sequence's first queries count. The others give zeros.
        seqused_k: Likewise, of its keys.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, None)
    options |= shared_options((q, k, v), (q_descale, k_descale, v_descale), s_aux, deterministic, sm_margin)
    options |= given(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, kv_lengths=seqused_k)
    inputs = inputs_of(q, k, v, qv)
    return attend_used(inputs, options, return_attn_probs, seqused_q=seqused_q, chunk=attention_chunk, out=out)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
) -> Any:
    """Attention over a KV cache, after writing any new tokens into it. Like the original, it gives no gradients.

    Most options are described at `flash_attn_func` or at `heedful.compat.flash_attn.flash_attn_with_kvcache`.

    Args:
        k: New keys. FP8 ones are stored as they are, and others are divided by an FP8 cache's descale.
        page_table: `[batch, pages]`: each sequence's pages, or each entry's if there is a `cache_batch_idx`.
        cu_seqlens_q: `[batch + 1]`, if q is packed.
        cu_seqlens_k_new: Likewise, for the new keys and values.
        rotary_seqlens: `[batch]`: the position of each sequence's first new token; by default `cache_seqlens`.
        scheduler_metadata: It has no effect.
        return_softmax_lse: Returns `(out, lse)` and two empty tensors, where the original has its splits' results.
        cp_world_size: It must be 1.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, None)
    refuse_context_parallelism(cp_world_size)
    check_scalars(rotary_interleaved=rotary_interleaved, num_splits=num_splits, attention_chunk=attention_chunk)
    check_tensors(q=q, k_cache=k_cache, v_cache=v_cache, **given(k=k, v=v))
    check_companions(k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin, cache_seqlens=cache_seqlens)
    if cache_batch_idx is not None and page_table is not None:
        cache_batch_idx, page_table = None, page_table[cache_batch_idx]
    q, batch = constant(q), q.shape[0] if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    caches, tables = open_cache(
        q, (k_cache, v_cache), batch, (cache_seqlens, cache_batch_idx, cache_leftpad, page_table)
    )
    descales = q_descale, k_descale, v_descale
    options |= shared_options((q, *caches), descales, constant(s_aux), num_splits == 1, sm_margin)

    if k is not None and v is not None:
        rotary = None if rotary_cos is None else Rotary(constant(rotary_cos), constant(rotary_sin), rotary_interleaved)
        is_one_position = not causal and options["window"] == (None, None) and attention_chunk <= 0
        if is_fp8(k):
            # It holds each FP8 number exactly.
            k, v = k.bfloat16(), v.bfloat16()
        else:
            tables |= given(k_scale=options.get("k_scale"), v_scale=options.get("v_scale"))
        new = Append(constant(k), constant(v), rotary)
        if cu_seqlens_q is cu_seqlens_k_new is rotary_seqlens is None and q.dtype == k.dtype:
            q = append_batch(new, q, caches, tables, is_one_position)
        else:
            q = _append_apart(new, q, caches, tables, (cu_seqlens_q, cu_seqlens_k_new, rotary_seqlens), is_one_position)

    options |= tables | given(cu_seqlens_q=cu_seqlens_q)
    inputs = inputs_of(q, *caches, constant(qv))
    results = attend_used(inputs, options, return_softmax_lse, chunk=attention_chunk, out=out)
    return (*results, results[1].new_empty(0), results[1].new_empty(0)) if return_softmax_lse else results


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`heedful.merge` of splits. It returns the output and an LSE of shape `[batch, length, heads]`.

    Args:
        out_partial: `[splits, batch, length, heads, head_dim]`.
        lse_partial: `[splits, batch, length, heads]`.
    """
    out = out_partial.new_empty(out_partial.shape[1:], dtype=out_dtype) if out is None else out
    parts = zip(constant(out_partial), constant(lse_partial).transpose(-1, -2).contiguous(), strict=True)
    merged, lse = merge(parts, return_lse=True, out=out)
    return merged, lse.transpose(-1, -2)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *hints: Any,
    **named_hints: Any,
) -> Tensor:
    """One zero, to be passed as `scheduler_metadata`. Heedful's kernels schedule themselves."""
    return cache_seqlens.new_zeros(1, dtype=torch.int32)


def _append_apart(
    new: Append, q: Tensor, caches: tuple[Any, Any], tables: dict[str, Any], packing: Sequence[Any], is_one: bool
) -> Tensor:
    """As `append_batch`, for queries and new keys that are packed apart, or have positions of their own."""
    (q_starts, k_starts, offsets), k = packing, new.k
    if new.rotary is not None:
        offsets = tables["kv_lengths"] if offsets is None else offsets
        cos, sin, interleaved = new.rotary.cos, new.rotary.sin, new.rotary.interleaved
        at_q, at_k = token_positions(q, offsets, q_starts, not is_one), token_positions(k, offsets, k_starts)
        at_q, at_k = at_q.clamp(0, len(cos) - 1), at_k.clamp(0, len(cos) - 1)
        q, k = rotate(q, cos[at_q], sin[at_q], interleaved), rotate(k, cos[at_k], sin[at_k], interleaved)
    _, tables["kv_lengths"] = store_in_pools(Append(k, new.v), k, caches, tables | given(cu_seqlens_q=k_starts))
    return q
