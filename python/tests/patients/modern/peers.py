"""Stand-ins with the signatures of FlashAttention-3 and -4 and FlashMLA, and their rules about shapes."""

import itertools

import numpy as np

from .core import F32, Sequence, joined, listed, stacked


def demand(condition, rule):
    if not condition:
        raise ValueError(rule)


def hopper(slips, q, k, v, qv, descales, b, scale, **options):
    """One sequence. `b` is its row of the descales."""
    is_fp8 = q.itemsize == 1
    demand(q.itemsize < 4 and q.dtype == k.dtype == v.dtype, "q, k and v must all be f16, bf16 or FP8")
    if qv is None:
        demand(q.shape[2] in (64, 128, 256) and v.shape[2] == q.shape[2], "head_dim must be 64, 128 or 256")
    else:
        demand(q.shape[2] == 64 and v.shape[2] == 512 and not is_fp8, "qv needs 64 channels and 512 in V")
        q, k = np.concatenate([q, qv], 2), np.concatenate([k, v], 2)
    if is_fp8:
        ones = np.ones(k.shape[1], F32)
        of_q, of_k, of_v = (ones if each is None else each[0 if "first descales" in slips else b] for each in descales)
        of_q = np.repeat(of_q, q.shape[1] // k.shape[1])
        q, k, v = (x.astype(F32) * factor[:, None] for x, factor in ((q, of_q), (k, of_k), (v, of_v)))
    return Sequence(q, k, v, slips, scale, is_fp8=is_fp8, **options).forward()


def flash_attn_3(slips):
    def flash_attn_func(
        q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
        window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
        sm_margin=0, return_attn_probs=False,
    ):  # fmt: skip
        options = {"causal": causal, "window": window_size, "chunk": attention_chunk, "softcap": softcap}
        descales, qv = (q_descale, k_descale, v_descale), [None] * len(q) if qv is None else qv
        results = stacked(
            hopper(slips, q[b], k[b], v[b], qv[b], descales, b, softmax_scale, **options) for b in range(len(q))
        )
        return results if return_attn_probs else results[0]

    return flash_attn_func


def rotated(x, positions, cos, sin, interleaved):
    pairs, x = cos.shape[1], x.astype(F32)
    a, b = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    cos, sin = cos[positions, None], sin[positions, None]
    x[..., a], x[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., a] * sin + x[..., b] * cos
    return x.astype(cos.dtype)


def flash_attn_3_kvcache(slips):
    def flash_attn_with_kvcache(
        q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
        cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None, cu_seqlens_k_new=None,
        max_seqlen_q=None, rotary_seqlens=None, q_descale=None, k_descale=None, v_descale=None, softmax_scale=None,
        causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0.0, rotary_interleaved=True,
        scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, return_softmax_lse=False,
    ):  # fmt: skip
        demand(page_table is None or cache_leftpad is None, "pages do not support left padding")
        options = {"causal": causal, "window": window_size, "chunk": attention_chunk, "softcap": softcap}
        rows = range(len(q)) if cu_seqlens_q is None else [slice(*ends) for ends in itertools.pairwise(cu_seqlens_q)]
        results, size = [], k_cache.shape[1]
        for b, (row, filled) in enumerate(zip(rows, cache_seqlens, strict=True)):
            first = 0 if cache_leftpad is None or "no left padding" in slips else cache_leftpad[b]
            slots, queries = np.arange(first, filled + (0 if k is None else k.shape[1])), q[row]
            entry = np.full_like(slots, b if cache_batch_idx is None else cache_batch_idx[b])
            at = (entry, slots) if page_table is None else (page_table[b, slots // size], slots % size)
            if k is not None:
                new, steps = k[b], np.arange(k.shape[1])
                if rotary_cos is not None:
                    angles = rotary_cos, rotary_sin, rotary_interleaved or "always interleaved" in slips
                    new = rotated(new, filled + steps, *angles)
                    queries = rotated(queries, filled + steps * (causal or window_size != (-1, -1)), *angles)
                newest = tuple(each[len(slots) - len(steps) :] for each in at)
                k_cache[newest], v_cache[newest] = new, v[b]
            inputs = queries, k_cache[at], v_cache[at], None if qv is None else qv[row]
            results.append(hopper(slips, *inputs, (q_descale, k_descale, v_descale), b, softmax_scale, **options))
        results = stacked(results) if cu_seqlens_q is None else joined(results)
        return results if return_softmax_lse else results[0]

    return flash_attn_with_kvcache


def flash_attn_4(slips):
    def flash_attn_func(
        q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False, window_size=(None, None),
        learnable_sink=None, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False, score_mod=None,
        score_mod_bwd=None, mask_mod=None, aux_tensors=None, aux_scalars=None, block_sparse_tensors=None,
        block_sparse_tensors_bwd=None, return_lse=False,
    ):  # fmt: skip
        demand(-1 not in window_size, "a side with no limit must be None")
        demand(learnable_sink is None or learnable_sink.dtype == q.dtype, "the sinks must have q's dtype")
        options = {"causal": causal, "window": window_size, "softcap": softcap, "sinks": learnable_sink}
        masks, qv = [True] * len(q), [None] * len(q) if qv is None else qv
        if gather_kv_indices is not None:
            demand(
                gather_kv_indices.ndim == 3 and gather_kv_indices.shape[2] % 128 == 0, "topk must be a multiple of 128"
            )
            masks = [listed(each[:, None], k.shape[1], 1) for each in gather_kv_indices]
        out, lse = stacked(
            hopper(
                slips, q[b], k[b], v[b], qv[b], None, b, softmax_scale, listed=masks[b], splits=num_splits, **options
            )
            for b in range(len(q))
        )
        return out, lse if return_lse else None

    return flash_attn_func


def get_mla_metadata(*_):
    return {}, None


def latent(slips, q, kv, d_v, scale, sinks, **options):
    """The LSE leaves the sinks out, and is +inf where there is no key."""
    demand(q.itemsize == 2 and kv.shape[1:] == (1, 576) and d_v == 512, "it takes 16 bits, and one KV head of 576/512")
    out, lse = Sequence(q, kv, kv[..., :d_v], slips, scale, **options).forward()
    out = out if sinks is None else out / (1 + np.exp(np.minimum(sinks - lse.T, 80)))[..., None]
    return out, np.where(np.isneginf(lse), np.inf, lse)


def unpacked(records, slips):
    data, raw = records[..., :512].astype(F32).reshape(-1, 4, 128), records.view(np.uint8)
    scales = np.ascontiguousarray(raw[..., 512:528]).view(F32).reshape(-1, 4, 1)
    rotary = (np.ascontiguousarray(raw[..., 528:]).view(np.uint16).astype(np.uint32) << 16).view(F32)
    scales = scales[:, :1] if "first scale of a record" in slips else scales
    return np.concatenate([(data * scales).reshape(*records.shape[:3], 512), rotary], 3)


def flash_mla_decode(slips):
    def flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits=None,
        softmax_scale=None, causal=False, is_fp8_kvcache=False, indices=None, attn_sink=None, extra_k_cache=None,
        extra_indices_in_kvcache=None, topk_length=None, extra_topk_length=None,
    ):  # fmt: skip
        demand(not tile_scheduler_metadata and num_splits is None, "the schedule must be new")
        tile_scheduler_metadata["shape"] = q.shape
        demand(k_cache.shape[1:] == (64, 1, 656 if is_fp8_kvcache else 576), "pages must be 64 × 1 × 576")
        demand(is_fp8_kvcache == (indices is not None), "the FP8 cache must go with indices")
        demand(indices is None or (q.shape[2] in (64, 128) and not causal), "indices need 64 heads, and no mask")
        pool, results = (unpacked(k_cache, slips) if is_fp8_kvcache else k_cache).reshape(-1, 1, 576), []
        for b, length in enumerate(cache_seqlens):
            if indices is None:
                slots, mask = block_table[b, np.arange(length) // 64] * 64 + np.arange(length) % 64, True
            else:
                lists = indices[b, :, None, : None if topk_length is None else topk_length[b]]
                slots = np.unique(lists[lists >= 0])
                mask = listed(lists, len(pool), 1)[..., slots]
            results.append(
                latent(slips, q[b], pool[slots], head_dim_v, softmax_scale, attn_sink, causal=causal, listed=mask)
            )
        return stacked(results)

    return flash_mla_with_kvcache


def flash_mla_prefill(slips):
    def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None):
        demand(q.ndim == 3 and q.shape[1] in (64, 128) and indices.shape[2] % 128 == 0, "it takes 64 heads")
        if topk_length is not None and "no topk_length" not in slips:
            indices = np.where(np.arange(indices.shape[2]) < topk_length[:, None, None], indices, -1)
        out, lse = latent(slips, q, kv, d_v, sm_scale, attn_sink, listed=listed(indices, len(kv), 1))
        return out, np.zeros_like(lse.T), lse.T * F32(np.log2(np.e))

    return flash_mla_sparse_fwd
