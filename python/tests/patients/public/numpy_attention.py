"""Reference attention in NumPy for each layout: dense, paged, packed, latent and top-k."""

import numpy as np
from pairing import _check


def _scores(q, k, v, softmax_scale):
    """Scaled scores in float32, [batch, heads, q_len, k_len]."""
    _check_dense(q, k, v)
    (batch, q_len, heads, dim), (k_len, kv_heads) = q.shape, k.shape[1:3]
    rows = q.astype(np.float32).swapaxes(1, 2).reshape(batch, kv_heads, heads // kv_heads * q_len, dim)
    s = (rows @ k.astype(np.float32).transpose(0, 2, 3, 1)).reshape(batch, heads, q_len, k_len)
    return s * np.float32(dim**-0.5 if softmax_scale is None else softmax_scale)


def _band(q_len, k_len, causal, window_size=(-1, -1)):
    """The visible keys, [q_len, k_len]."""
    ahead = np.arange(k_len) - (np.arange(q_len)[:, None] + k_len - q_len)
    left, right = window_size[0], 0 if causal else window_size[1]
    return ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))


def _softmax(s, seen, sink=-np.inf):
    """The weights and the lse. `sink` broadcasts to [..., q_len, 1]."""
    s, sink = np.where(seen, s, np.float32(-np.inf)), np.asarray(sink, np.float32)
    top = np.maximum(s.max(-1, keepdims=True, initial=-np.inf), sink)
    top = np.where(top == -np.inf, np.float32(0), top)
    p = np.exp(s - top)
    total = p.sum(-1, keepdims=True) + np.exp(sink - top)
    return p / np.where(total == 0, np.float32(1), total), (top + np.log(total))[..., 0]


def _pv(p, v, seen):
    """Weights times values, [batch, q_len, heads, dim]. The value of a key that no row sees is not read."""
    (batch, heads, q_len, k_len), (kv_heads, dim) = p.shape, v.shape[2:]
    v = np.where(seen.any(0)[:, None, None], v.astype(np.float32), np.float32(0))
    out = p.reshape(batch, kv_heads, heads // kv_heads * q_len, k_len) @ v.swapaxes(1, 2)
    return np.ascontiguousarray(out.reshape(batch, heads, q_len, dim).swapaxes(1, 2))


def _attend(q, k, v, softmax_scale, seen, sink=-np.inf):
    """The output and the lse."""
    p, lse = _softmax(_scores(q, k, v, softmax_scale), seen, sink)
    return _pv(p, v, seen).astype(q.dtype), lse


def _lengths(cache_seqlens, batch, capacity):
    lengths = np.broadcast_to(capacity if cache_seqlens is None else cache_seqlens, (batch,)).tolist()
    if any(not 0 <= n <= capacity for n in lengths):
        raise ValueError("cache_seqlens must lie between 0 and the cache's capacity")
    return lengths


def _sequences(q, k, v, block_table, cache_seqlens, causal, window_size=(-1, -1)):
    """Check a paged call. Gives its output, zeroed, and each sequence's visible keys."""
    if not q.ndim == k.ndim == v.ndim == 4 or block_table.ndim != 2 or len(block_table) != len(q):
        raise ValueError("q, k and v must have four axes, and block_table must be [batch, pages]")
    _check(q, k, v)
    lengths = _lengths(cache_seqlens, len(q), block_table.shape[1] * k.shape[1])
    bands = [_band(q.shape[1], n, causal, window_size) for n in lengths]
    for row, seen in zip(block_table, bands, strict=True):
        pages = row[np.flatnonzero(seen.any(0)) // k.shape[1]]
        if ((pages < 0) | (pages >= len(k))).any():
            raise ValueError("block_table names a page outside the cache for a key in use")
    return np.zeros((*q.shape[:3], v.shape[3]), q.dtype), bands


def _gather(k, v, row, seen):
    """One sequence's keys and values as a batch of one, with zeros for those that no query sees."""
    token, page = np.flatnonzero(seen.any(0)), k.shape[1]
    keys, values = (np.zeros((1, seen.shape[1], *x.shape[2:]), x.dtype) for x in (k, v))
    pages = row[token // page] % max(len(k), 1)
    keys[0, token], values[0, token] = k[pages, token % page], v[pages, token % page]
    return keys, values


def _paged(q, k, v, block_table, softmax_scale, out, bands, sink=-np.inf):
    for b, seen in enumerate(bands):
        out[b] = _attend(q[b : b + 1], *_gather(k, v, block_table[b], seen), softmax_scale, seen, sink)[0][0]
    return out


def _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, band):
    """Packed attention with `band(q_len, k_len)` as each sequence's visible keys: the output and the lse."""
    if not q.ndim == k.ndim == v.ndim == 3:
        raise ValueError("q, k and v must be [total, heads, dim]")
    _check(q, k, v)
    rows, keys = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
    for ends, total in ((rows, len(q)), (keys, len(k))):
        if len(ends) != len(rows) or not ends or ends[0] != 0 or ends[-1] > total or ends != sorted(ends):
            raise ValueError("both cu_seqlens must be [batch + 1], start at 0, never fall and end within the tensor")
    out, lse = np.zeros((*q.shape[:2], v.shape[2]), q.dtype), np.full((q.shape[1], len(q)), -np.inf, np.float32)
    for a, b, c, d in zip(rows, rows[1:], keys, keys[1:], strict=False):
        part, part_lse = _attend(q[None, a:b], k[None, c:d], v[None, c:d], softmax_scale, band(b - a, d - c))
        out[a:b], lse[:, a:b] = part[0], part_lse[0]
    return out, lse


def _latent_values(kv, head_dim_v):
    if not 0 < head_dim_v <= kv.shape[-1]:
        raise ValueError("head_dim_v must lie between 1 and kv's width")
    return kv[..., :head_dim_v]


def _check_indices(q, kv, indices, head_dim_v):
    _check(q, kv, _latent_values(kv, head_dim_v))
    if indices.ndim != 4 or indices.shape[:3] != (*q.shape[:2], kv.shape[2]) or (indices >= kv.shape[1]).any():
        raise ValueError("indices must be [batch, q_len, kv_heads, top] and below k_len; negative ones are padding")
    ordered = np.sort(indices, -1)
    if ((ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)).any():
        raise ValueError("a row of indices must not name a key twice")


def _topk(q, kv, indices, head_dim_v, softmax_scale):
    (batch, q_len, heads, dim), (k_len, kv_heads) = q.shape, kv.shape[1:3]
    scale = np.float32(dim**-0.5 if softmax_scale is None else softmax_scale)
    out = np.zeros((batch, q_len, heads, head_dim_v), q.dtype)
    for b in range(batch if k_len else 0):
        for start in range(0, q_len, 32):
            rows, chosen = q[b, start : start + 32].astype(np.float32), indices[b, start : start + 32]
            keys = kv[b][np.maximum(chosen, 0), np.arange(kv_heads)[:, None]].astype(np.float32, copy=False)
            keys[chosen < 0] = 0
            s = rows.reshape(len(rows), kv_heads, heads // kv_heads, dim) @ keys.swapaxes(-1, -2)
            p = _softmax(s * scale, chosen[:, :, None] >= 0)[0]
            out[b, start : start + 32] = (p @ keys[..., :head_dim_v]).reshape(len(rows), heads, head_dim_v)
    return out


def _check_dense(q, k, v):
    if not q.ndim == k.ndim == v.ndim == 4 or len(q) != len(k):
        raise ValueError("q, k and v must be [batch, len, heads, dim], with one batch size")
    _check(q, k, v)


def _visible(q, k, v, causal, window_size=(-1, -1)):
    """Check a dense call. Gives its visible keys."""
    _check_dense(q, k, v)
    return _band(q.shape[1], k.shape[1], causal, window_size)


def _output(q, s, v, seen, sink=-np.inf):
    """The output, in `q`'s type, from the final scores."""
    return _pv(_softmax(s, seen, sink)[0], v, seen).astype(q.dtype)


def _bias(bias, shape):
    """`bias` in float32, broadcast to the scores' shape; zeros for None."""
    if bias is not None and bias.dtype.kind != "f":
        raise ValueError("bias must be additive, of a floating type")
    return np.broadcast_to(np.float32(0) if bias is None else bias.astype(np.float32, copy=False), shape)


def _biased(q, k, v, bias, softmax_scale, seen):
    s = _scores(q, k, v, softmax_scale)
    return _output(q, s + _bias(bias, s.shape), v, seen)


def _sinks(sinks, heads):
    """The sinks as [heads, 1, 1]; -inf for None."""
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError("sinks must be [heads]")
    return np.full((heads, 1, 1), -np.inf, np.float32) if sinks is None else sinks.astype(np.float32)[:, None, None]


def _capped(s, softcap, tanh=np.tanh):
    if not 0 <= softcap < np.inf:
        raise ValueError("softcap must be finite and not negative")
    return np.float32(softcap) * tanh(s / np.float32(softcap)) if softcap else s


def _restrided(x, strides):
    """`x`'s memory read under other strides, in bytes. Reads wrap round within the span that `x` covers."""
    if not x.size or tuple(strides) == x.strides or min(*x.strides, *strides) < 0:
        return x
    span = sum((n - 1) * step for n, step in zip(x.shape, x.strides, strict=True)) // x.itemsize + 1
    at = sum(i * (step // x.itemsize) for i, step in zip(np.indices(x.shape, sparse=True), strides, strict=True))
    return np.lib.stride_tricks.as_strided(x, (span,), (x.itemsize,), writeable=False)[at % span]


def _splits(q, k, v, block_table, softmax_scale, bands, size=256):
    """For each paged sequence, the float32 (output, lse) of each run of `size` keys. An empty sequence has one."""
    splits = []
    for b, seen in enumerate(bands):
        rows, (keys, values) = q[b : b + 1].astype(np.float32), _gather(k, v, block_table[b], seen)
        runs = [slice(start, start + size) for start in range(0, max(seen.shape[1], 1), size)]
        splits.append([_attend(rows, keys[:, run], values[:, run], softmax_scale, seen[:, run]) for run in runs])
    return splits


def _merge(parts, normalise=True):
    """One sequence's output and lse from its splits."""
    outs, lses = (np.stack([x[0] for x in column], -1) for column in zip(*parts, strict=True))
    weights, lse = _softmax(lses, True)
    if not normalise:
        weights = weights / np.maximum(weights.max(-1, keepdims=True), np.finfo(np.float32).tiny)
    return (outs * weights.swapaxes(0, 1)[:, :, None]).sum(-1), lse


def _latent(q, kv, head_dim_v, cache_seqlens, softmax_scale, causal):
    """Latent attention: the output and each sequence's visible keys."""
    v = _latent_values(kv, head_dim_v)
    _check_dense(q, kv, v)
    out = np.zeros((*q.shape[:3], head_dim_v), q.dtype)
    bands = [_band(q.shape[1], n, causal) for n in _lengths(cache_seqlens, len(q), kv.shape[1])]
    for b, seen in enumerate(bands):
        keys = slice(b, b + 1), slice(seen.shape[1])
        out[b] = _attend(q[b : b + 1], kv[keys], v[keys], softmax_scale, seen)[0][0]
    return out, bands
