"""FlashMLA's functions, with its parameters in its order."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from heedful._autocast import autocast_inputs
from heedful._dispatch import attend
from heedful._records import V_HEAD_DIM, is_records
from heedful.compat.flash_mla._conventions import attend_directly, cut_short, is_direct, join
from heedful.compat.flash_mla._logits import max_logits


@dataclass
class FlashMLASchedMeta:
    """What calls keep for the next ones. The kernels balance their own work, so it serves any shapes and lengths."""

    page_tables: dict[tuple[int, torch.device], Tensor] = field(default_factory=dict)


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """The `tile_scheduler_metadata` and `num_splits` of `flash_mla_with_kvcache`. The arguments are not used."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decodes from a paged cache whose values are the first `head_dim_v` channels of its keys.

    Args:
        q: `[batch, q_len, heads, head_dim]`.
        k_cache: `[pool, page_size, kv_heads, head_dim]`, or records if `is_fp8_kvcache`.
        block_table: `[batch, pages]`. Neither it nor `cache_seqlens` is used with `indices`.
        indices: `[batch, q_len, top]`: for each key, its page times the page size plus its place there, or -1.
        attn_sink: `[heads]`. It takes its share of the softmax, but is left out of the LSE.
        extra_k_cache: A second cache in the same softmax, of which `extra_indices_in_kvcache` lists the keys.
        topk_length: `[batch]`: how many of the first `indices` count. `extra_topk_length` is the extra cache's.

    Returns:
        The output, `[batch, q_len, heads, head_dim_v]`, and the LSE, `[batch, heads, q_len]`. A query that sees no key
        has zeros and `+inf`.
    """
    meta = tile_scheduler_metadata
    if not isinstance(meta, FlashMLASchedMeta) or num_splits is not None:
        raise TypeError("tile_scheduler_metadata and num_splits must be what get_mla_metadata() returns")
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None):
        raise ValueError("give both extra_k_cache and extra_indices_in_kvcache, or neither")
    if extra_k_cache is None and extra_topk_length is not None:
        raise ValueError("extra_topk_length needs extra_k_cache")
    _check_rank("q", q, "batch", "q_len", "heads", "head_dim")
    k_cache = _cache("k_cache", k_cache, is_fp8_kvcache)

    if indices is None:
        if block_table is None or cache_seqlens is None:
            raise ValueError("give block_table and cache_seqlens, or else indices")
        if topk_length is not None or extra_k_cache is not None:
            raise ValueError("topk_length and extra_k_cache need indices")
        options = {"scale": softmax_scale, "causal": causal, "page_table": block_table, "kv_lengths": cache_seqlens}
        if is_direct(q, k_cache, attn_sink):
            return attend_directly(q, k_cache, _values(k_cache, head_dim_v), options, attn_sink)
        return join([attend(q, k_cache, _values(k_cache, head_dim_v), options, True)], attn_sink)

    if causal:
        raise ValueError("causal must be False with indices, which name slots of the pool and not positions")
    lists = [("indices", k_cache, indices, topk_length)]
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        extra = _cache("extra_k_cache", extra_k_cache, is_fp8_kvcache)
        lists.append(("extra_indices_in_kvcache", extra, extra_indices_in_kvcache, extra_topk_length))
    (batch, q_len, heads, head_dim), parts = q.shape, []
    for name, cache, listed, lengths in lists:
        if listed.shape[:-1] != (batch, q_len):
            raise ValueError(f"{name} has shape {list(listed.shape)}; give [{batch}, {q_len}, top]")
        listed, (keys, table) = cut_short(listed, lengths), _as_one_sequence(cache, meta)
        if len(lists) == 1 and is_direct(q, cache, attn_sink):
            # With the pool as the keys of every sequence, the LSE has the axes that are wanted.
            keys, table = (keys.expand(batch, -1, -1, -1), None) if table is None else (keys, table.expand(batch, -1))
            options = {"scale": softmax_scale, "indices": listed[:, :, None], "page_table": table}
            return attend_directly(q, keys, _values(keys, head_dim_v), options, attn_sink)
        # Every query lists slots of the whole pool, so they are all one sequence.
        rows, listed = (
            q.reshape(1, batch * q_len, heads, head_dim),
            listed.reshape(1, batch * q_len, 1, listed.shape[2]),
        )
        options = {"scale": softmax_scale, "indices": listed, "page_table": table}
        # Autocast has a say in the dtype that the output is rounded to.
        rows, keys, values = autocast_inputs(rows, keys, _values(keys, head_dim_v))
        parts.append(attend(rows, keys, values, options, True, unrounded=len(lists) > 1))
    out, lse = join(parts, attn_sink, lambda lse: lse.view(heads, batch, q_len).transpose(0, 1), rows.dtype)
    return out.view(batch, q_len, heads, head_dim_v), lse


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Top-k sparse prefill, whose values are the first `d_v` channels of `kv`.

    Args:
        q: `[q_len, heads, head_dim]`.
        kv: `[kv_len, kv_heads, head_dim]`.
        indices: `[q_len, kv_heads, top]`. One below 0, or of `kv_len` or more, is none.
        attn_sink: `[heads]`. It takes its share of the softmax, but is left out of the other two results.
        topk_length: `[q_len]`: how many of each query's first `indices` count.

    Returns:
        The output, `[q_len, heads, d_v]`, and each row's greatest score and LSE, `[q_len, heads]`. A query that sees
        no key has zeros, `-inf` and `+inf`. The greatest scores have no gradient, and are computed when they are first
        read, which must be before `q`, `kv`, `indices` or the LSE changes.
    """
    _check_rank("q", q, "q_len", "heads", "head_dim")
    _check_rank("kv", kv, "kv_len", "kv_heads", "head_dim")
    _check_rank("indices", indices, "q_len", "kv_heads", "top")
    indices, keys = cut_short(indices, topk_length), _cache("kv", kv[None], is_fp8=False)
    if is_direct(q, kv, attn_sink):
        # With a sequence for each query, the LSE has the axes that are wanted.
        keys, options = keys.expand(len(q), -1, -1, -1), {"scale": sm_scale, "indices": indices[:, None]}
        out, lse = attend_directly(q[:, None], keys, _values(keys, d_v), options, attn_sink)
        return out.squeeze(1), max_logits(q, kv, indices, sm_scale, lse.permute(2, 1, 0)), lse.squeeze(2)
    options = {"scale": sm_scale, "indices": indices[None]}
    part = attend(q[None], keys, _values(keys, d_v), options, True, joins_gradients=True)
    out, lse = join([part], attn_sink, lambda lse: lse[0].T)
    # The gradient of `out[0]` would be a copy.
    return out.squeeze(0), max_logits(q, kv, indices, sm_scale, part[1]), lse


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """Dense prefill of packed sequences. Returns the output and the LSE, `[tokens, heads]`."""
    options = {"scale": softmax_scale, "causal": causal, "dropout": dropout_p, "deterministic": deterministic}
    out, lse = attend(q, k, v, {**options, "cu_seqlens_q": cu_seqlens_qo, "cu_seqlens_k": cu_seqlens_kv}, True)
    return out, lse.T


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func`, with q, k and v side by side in the channels."""
    q, k, v = qkv.tensor_split((head_dim_qk, 2 * head_dim_qk), -1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, softmax_scale, causal, deterministic
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func`, with k and v side by side in the channels."""
    k, v = kv.tensor_split((head_dim_qk,), -1)
    lengths = cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv
    return flash_attn_varlen_func(q, k, v, *lengths, dropout_p, softmax_scale, causal, deterministic)


def _check_rank(name: str, tensor: Tensor, *axes: str) -> None:
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; give [{', '.join(axes)}]")


def _cache(name: str, cache: Tensor, is_fp8: bool) -> Tensor:
    _check_rank(name, cache, "pool", "page_size", "kv_heads", "head_dim")
    if cache.dtype is torch.int8:
        cache = cache.view(torch.uint8)
    if not (is_records(cache) if is_fp8 else cache.dtype.itemsize > 1):
        wanted = "records of 656 or 584 bytes" if is_fp8 else "q's dtype; only is_fp8_kvcache=True reads records"
        raise ValueError(f"{name} is {cache.dtype} with a last axis of {cache.shape[3]}; give {wanted}")
    return cache


def _values(cache: Tensor, width: int) -> Tensor:
    is_whole = cache.dtype.itemsize == 1
    channels = V_HEAD_DIM if is_whole else cache.shape[3]
    if width == channels:
        return cache
    if is_whole or not 0 < width < channels:
        raise ValueError(f"the values are to be {width} wide, but the cache has {channels} channels for them")
    return cache[..., :width]


def _as_one_sequence(cache: Tensor, meta: FlashMLASchedMeta) -> tuple[Tensor, Tensor | None]:
    """The pool as the keys of one sequence, with a page table if its slots are not evenly spaced."""
    pool, page_size, kv_heads, width = cache.shape
    # A page of V4's records has its scales at its end.
    if width != 584 and cache.stride(0) == page_size * cache.stride(1):
        return cache.view(1, pool * page_size, kv_heads, width), None
    if torch.compiler.is_compiling():
        return cache, torch.arange(pool, dtype=torch.int32, device=cache.device)[None]
    if (pool, cache.device) not in meta.page_tables:
        meta.page_tables[pool, cache.device] = torch.arange(pool, dtype=torch.int32, device=cache.device)[None]
    return cache, meta.page_tables[pool, cache.device]
