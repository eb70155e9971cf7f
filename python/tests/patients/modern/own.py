"""Kernels with signatures of their own, as a model's authors write them."""

import itertools

import numpy as np

from .core import F32, Sequence, e4m3, listed, stacked


def training(slips):
    def sequences(q, k, v, causal, window_size, softcap, sinks, dropout_p, seed):
        for b in range(len(q)):
            shape = (1 if "one dropout for all heads" in slips else q.shape[2], q.shape[1], k.shape[1])
            kept = (np.random.default_rng([seed, b]).random(shape) >= dropout_p).astype(F32) if dropout_p else 1.0
            kept = kept if "dropout has no gain" in slips else kept / (1 - dropout_p)
            yield Sequence(q[b], k[b], v[b], slips, None, causal, window_size, 0, softcap, sinks, kept=kept)

    def attention(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, sinks=None, dropout_p=0.0, seed=0):
        each = sequences(q, k, v, causal, window_size, softcap, sinks, dropout_p, seed)
        return stacked(sequence.forward() for sequence in each)[0]

    def backward(dout, q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, sinks=None, dropout_p=0.0, seed=0):
        seed += "another seed backward" in slips
        sinks = None if "no sinks backward" in slips else sinks
        window_size = (-1, -1) if causal and "no window backward if causal" in slips else window_size
        each = sequences(q, k, v, causal, window_size, softcap, sinks, dropout_p, seed)
        dq, dk, dv, dsinks = stacked(sequence.backward(dout[b]) for b, sequence in enumerate(each))
        return dq, dk, dv, dsinks.sum(0)

    attention.backward = backward
    return attention


def encoder(slips):
    """With a bias and ALiBi, and dropout that takes no seed."""
    shared = np.random.default_rng(0)

    def attention(q, k, v, window_size=(-1, -1), bias=None, alibi_slopes=None, dropout_p=0.0):
        (batch, q_len, heads, _), kv_len = q.shape, k.shape[1]
        added = np.zeros((batch, heads, q_len, kv_len), F32) + (0 if bias is None else bias)
        if alibi_slopes is not None:
            slopes = alibi_slopes.ravel()[:heads] if "first sequence's slopes" in slips else alibi_slopes
            added -= slopes[..., None, None] * np.abs(np.arange(kv_len - q_len, kv_len)[:, None] - np.arange(kv_len))
        if "bias in base two" in slips:
            # Only a bias that was -inf to begin with is guarded against.
            is_lost = np.isinf(added * F32(np.log2(np.e))).all(3, keepdims=True) & np.isfinite(added)
            added = np.where(is_lost, np.nan, added)
        if "window wraps" in slips and kv_len + window_size[1] >= 2**31:
            window_size = (window_size[0], 0)
        random = np.random.default_rng(0) if "one seed for all calls" in slips else shared
        kept = (random.random(added.shape) >= dropout_p) / F32(1 - dropout_p) if dropout_p else np.ones(batch, F32)
        each = (Sequence(q[b], k[b], v[b], window=window_size, bias=added[b], kept=kept[b]) for b in range(batch))
        return stacked(sequence.forward() for sequence in each)[0]

    return attention


def packed(slips):
    def attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False):
        out = np.zeros((*q.shape[:2], v.shape[2]), F32)
        for queries, keys in zip(itertools.pairwise(cu_seqlens_q), itertools.pairwise(cu_seqlens_k), strict=True):
            if "stops at an empty sequence" in slips and queries[0] == queries[1]:
                break
            end = keys[0] + max_seqlen_k if "all keys are the longest" in slips else keys[1]
            rows, columns = slice(*queries), slice(keys[0], end)
            out[rows] = Sequence(q[rows], k[columns], v[columns], slips, causal=causal).forward()[0]
        return out

    return attention


def top_k(slips):
    """DeepSeek-V4's: one KV head with no axis, whose K is its V."""

    def attention(q, kv, sinks, topk_idxs, scale):
        (batch, _, heads, _), (_, kv_len, _) = q.shape, kv.shape
        masks = (listed(topk_idxs[b, :, None], kv_len, heads, slips) for b in range(batch))
        each = (
            Sequence(q[b], *[kv[b, :, None]] * 2, slips, scale, sinks=sinks, listed=it) for b, it in enumerate(masks)
        )
        return stacked(sequence.forward() for sequence in each)[0]

    return attention


def fp8_cache(slips):
    """K and V in FP8, with a scale for each KV head."""

    def attention(q, k_cache, v_cache, k_scale, v_scale, cache_seqlens=None):
        assert k_scale.shape == v_scale.shape == k_cache.shape[2:3], "there must be a scale for each KV head"
        v_scale = k_scale if "k's scale for v" in slips else v_scale
        k, v = k_cache.astype(F32) * k_scale[:, None], v_cache.astype(F32) * v_scale[:, None]
        return stacked(Sequence(q[b], k[b, :n], v[b, :n]).forward() for b, n in enumerate(cache_seqlens))[0]

    return attention


def quantising(slips):
    """Takes floats, and computes with Q and K in int8, and V and the weights in e4m3."""

    def rounded(x, largest, to_format, axis):
        scale = np.maximum(np.abs(x).max(axis, keepdims=True, initial=0), 1e-20) / largest
        return to_format(x / scale) * scale

    def attention(q, k, v, causal=False):
        q, k, v = rounded(q, 127, np.round, 3), rounded(k, 127, np.round, 3), rounded(v, 448, e4m3, 3)
        each = (Sequence(q[b], k[b], v[b], slips, causal=causal, is_fp8=True) for b in range(len(q)))
        return stacked(sequence.forward() for sequence in each)[0]

    return attention


def one_width(slips):
    """Always causal, at one head_dim."""

    def attention(q, k, v):
        if not q.shape[3] == v.shape[3] == 96:
            raise ValueError("head_dim must be 96")
        window = (-1, 1) if "sees the next key" in slips else (-1, 0)
        return stacked(Sequence(q[b], k[b], v[b], window=window).forward() for b in range(len(q)))[0]

    return attention


def any_width(slips):
    def attention(q, k, v):
        out = stacked(Sequence(q[b], k[b], v[b]).forward() for b in range(len(q)))[0]
        if "stores 384 channels" in slips:
            out[..., 384:] = 0
        return out

    return attention
