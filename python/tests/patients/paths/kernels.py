"""A kernel for serving and one for training. Each has one `slip`, and only in the calls that take one `path`."""

import itertools

import numpy as np

from ..modern.core import F32, Sequence

SPLIT = 256


def is_on(path, q_len, kv_len, group, dim):
    conditions = {
        "decode": q_len == 1,
        "speculative": 1 < q_len <= 8,
        "prefill": q_len > 32,
        "gqa": group > 1,
        "long": kv_len >= 1024,
        "wide": dim == 128,
    }
    return all(conditions[name] for name in path.split())


def in_splits(sequence, slip):
    """Split-K, and the merge. The output is `[q_len, heads, channels]`."""
    scores = sequence.scores()
    if slip == "last key lost":
        scores[..., -1:] = -np.inf
    starts = range(0, max(scores.shape[2], 1), SPLIT)
    parts = [scores[..., at : at + SPLIT + 16 * (slip == "splits overlap")] for at in starts]
    tops = np.stack([part.max(2, keepdims=True, initial=-np.inf) for part in parts])
    if slip != "empty split":
        tops = np.nan_to_num(tops, neginf=-1e30)
    weights = [np.exp(part - top) for part, top in zip(parts, tops, strict=True)]
    sums = np.stack([each.sum(2, keepdims=True) for each in weights])
    outs = np.stack([each @ sequence.v[:, at : at + each.shape[2]] for each, at in zip(weights, starts, strict=True)])
    if slip == "first head's maxima":
        tops = tops[:, :1]
    gains = np.exp(tops - tops.max(0))
    total = (sums if slip == "sum not rescaled" else gains * sums).sum(0) + (slip == "one added to the sum")
    lse = (tops.max(0) + np.log(total))[..., 0]
    if slip == "lse of zero when empty":
        lse = np.where(np.isinf(lse), 0, lse)
    return ((gains * outs).sum(0) / np.maximum(total, 1e-37)).swapaxes(0, 1), lse


def serving(slip="", path=""):
    def attention(q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False, window_size=(-1, -1)):
        (batch, q_len, heads, dim), (_, size, kv_heads, _) = q.shape, k.shape
        has = slip if is_on(path, q_len, max(cache_seqlens, default=0), heads // kv_heads, dim) else ""
        out, lse = np.zeros((batch, q_len, heads, v.shape[3]), F32), np.zeros((batch, heads, q_len), F32)
        for b in range(batch):
            tokens = np.arange(cache_seqlens[b])
            pages = block_table[b, tokens // size]
            in_order = (block_table[b, 0] + tokens // size) % len(k)
            keys = k[in_order if has == "k's pages in order" else pages, tokens % size]
            values = v[pages, tokens % size]
            if has == "first kv head's values":
                values = values[:, [0] * kv_heads]
            queries = q[b, [0] * q_len] if has == "first query" else q[b]
            scale = (dim**-0.5 if softmax_scale is None else softmax_scale) * (0.7 if has == "scaled" else 1)
            left, right = window_size
            left += 16 * (has == "window of whole pages" and left >= 0)
            sequence = Sequence(queries, keys, values, scale=scale, causal=causal)
            sequence.window = (left, right)
            out[b], lse[b] = in_splits(sequence, has)
        return out, lse

    return np.errstate(all="ignore")(attention)


def gradients(sequence, dout, slip):
    weights, total, lse = sequence.softmax()
    p, dout = weights / total, dout.astype(F32).swapaxes(0, 1)
    dp = dout @ sequence.v.mT
    delta = (p * dp).sum(2, keepdims=True)
    if slip == "first head's delta":
        delta = delta[:1]
    if slip == "first head's lse":
        p = p * np.exp(np.nan_to_num(lse - lse[:1], nan=0))[..., None]
    ds = p * (dp - delta) * sequence.scale
    q_len, kv_len = p.shape[1:]
    of_dq = ds * (np.arange(kv_len) < max(kv_len // 64, 1) * 64) if slip == "dq loses the last tile" else ds
    # As though the queries started at the first key.
    rows = np.arange(q_len)[:, None] >= np.arange(kv_len) // 64 * 64 if slip == "dk starts late" else True
    rows = rows | (not sequence.causal)
    each = ((ds * rows).mT @ sequence.q, (p * rows).mT @ dout)
    each = (x.reshape(sequence.kv_heads, sequence.heads // sequence.kv_heads, *x.shape[1:]) for x in each)
    dk, dv = (x.sum(1) for x in each)
    if slip == "dv's tail not stored":
        dv[:, max(kv_len // 64, 1) * 64 :] = 0
    return tuple(x.swapaxes(0, 1) for x in (of_dq @ sequence.k, dk, dv))


def training(slip="", path=""):
    def sequences(q, k, v, cu_seqlens_q, cu_seqlens_k, causal):
        longest = (np.diff(offsets).max(initial=0) for offsets in (cu_seqlens_q, cu_seqlens_k))
        has = slip if is_on(path, *longest, q.shape[1] // k.shape[1], q.shape[2]) else ""
        for rows, keys in zip(itertools.pairwise(cu_seqlens_q), itertools.pairwise(cu_seqlens_k), strict=True):
            rows, keys = slice(*rows), slice(*keys)
            yield rows, keys, Sequence(q[rows], k[keys], v[keys], causal=causal), has

    def attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=False):
        out = np.zeros((*q.shape[:2], v.shape[2]), F32)
        for rows, _, sequence, has in reversed(list(sequences(q, k, v, cu_seqlens_q, cu_seqlens_k, causal))):
            if has == "whole tiles stored":
                out[rows.stop : rows.stop + (rows.start - rows.stop) % 64] = 0
            out[rows] = sequence.forward()[0]
        return out

    def backward(dout, q, k, v, cu_seqlens_q, cu_seqlens_k, causal=False):
        dq, dk, dv = (np.zeros(x.shape, F32) for x in (q, k, v))
        for rows, keys, sequence, has in sequences(q, k, v, cu_seqlens_q, cu_seqlens_k, causal):
            read = slice(rows.stop - rows.start) if has == "dout has no offset" else rows
            dq[rows], dk[keys], dv[keys] = gradients(sequence, dout[read], has)
        return dq, dk, dv

    attention.backward = np.errstate(all="ignore")(backward)
    return attention
