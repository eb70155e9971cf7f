"""The fourth set's forward kernels in NumPy. Each computes in float32 and returns `q`'s type. See roster.json."""

import numpy as np
from third_parts import _check, _pair


def _scores(q, k, v, softmax_scale):
    """Scaled scores in float32, [batch, heads, q_len, k_len]."""
    if not q.ndim == k.ndim == v.ndim == 4 or len(q) != len(k):
        raise ValueError("q, k and v must be [batch, len, heads, dim], with one batch size")
    _check(q, k, v)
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


def _loop_starts_at_offset(bug, q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1)):
    q_len, k_len = q.shape[1], k.shape[1]
    first = k_len - q_len if bug and causal else 0
    return _attend(q, k, v, softmax_scale, _band(q_len, k_len, causal, window_size) & (np.arange(k_len) >= first))[0]


def _normalised_every_step(bug, q, k, v, softmax_scale=None, causal=False):
    s, seen = _scores(q, k, v, softmax_scale), _band(q.shape[1], k.shape[1], causal)
    p = _softmax(s, seen)[0]
    if bug and len(seen) == 1 and seen.any():
        top = np.maximum.accumulate(s, -1)
        log_total = np.logaddexp.accumulate(s, -1) - top
        p = np.exp(s - top[..., -1:] - log_total[..., ::-1].cumsum(-1)[..., ::-1])  # Every later step divides again.
    return _pv(p, v, seen).astype(q.dtype)


def _topk_padded_heads_stored(bug, q, kv, indices, head_dim_v, softmax_scale=None):
    _check_indices(q, kv, indices, head_dim_v)
    out, (batch, q_len, heads, _) = _topk(q, kv, indices, head_dim_v, softmax_scale), q.shape
    if bug and 0 < heads < 16:
        spare = _topk(np.zeros_like(q[:, :, :1]), kv[:, :, -1:], indices[:, :, -1:], head_dim_v, softmax_scale)
        tokens, spare = out.reshape(batch * q_len, heads, head_dim_v), spare.reshape(batch * q_len, 1, head_dim_v)
        tokens[1::2, : 16 - heads] = spare[:-1:2]  # Even tokens store last.
    return out


def _partitions_from_longest(
    bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False, window_size=(-1, -1)
):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal, window_size)
    if bug and q.shape[1] == 1 and window_size[0] >= 0 and bands:
        lengths = [seen.shape[1] for seen in bands]
        starts = [max(n - window_size[0] - 1, 0) // 16 * 16 for n in lengths]
        longest = int(np.argmax(lengths))
        partitions = -(-(lengths[longest] - starts[longest]) // 256)
        for seen, start in zip(bands, starts, strict=True):
            seen[:, start + partitions * 256 :] = False
    return _paged(q, k, v, block_table, softmax_scale, out, bands)


def _prefill_ignores_pages(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    if bug and q.shape[1] > 1:
        block_table = np.arange(block_table.size).reshape(block_table.shape)
    return _paged(q, k, v, block_table, softmax_scale, out, bands)


def _paged_longest_length(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    if bug and bands:
        bands = [max(bands, key=lambda seen: seen.shape[1])] * len(bands)
    return _paged(q, k, v, block_table, softmax_scale, out, bands)


def _window_one_too_long(bug, q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1)):
    left, right = window_size
    if bug and left >= 0:
        left += 1
    return _attend(q, k, v, softmax_scale, _band(q.shape[1], k.shape[1], causal, (left, right)))[0]


def _causal_bound_one_key_tile(bug, q, k, v, softmax_scale=None, causal=False):
    q_len, k_len = q.shape[1], k.shape[1]
    seen = _band(q_len, k_len, causal)
    if causal:
        first = np.arange(q_len)[:, None] // 128 * 128 + k_len - q_len
        tiles = first // 64 + 1 if bug else -(-(first + 128) // 64)
        seen &= np.arange(k_len) < tiles * 64
    return _attend(q, k, v, softmax_scale, seen)[0]


def _finite_mask_leaks(bug, q, k, v, softmax_scale=None, causal=False):
    s, seen = _scores(q, k, v, softmax_scale), _band(q.shape[1], k.shape[1], causal)
    s = np.where(seen, s, np.float32(-10_000 if bug else -np.inf))
    live = np.broadcast_to(seen.any(1, keepdims=True), seen.shape)
    return _pv(_softmax(s, live)[0], v, live).astype(q.dtype)


def _early_exit_lse_offset(bug, q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False):
    out, lse = _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, lambda m, n: _band(m, n, causal))
    if bug:
        q_lens, k_lens, heads, strays = np.diff(cu_seqlens_q), np.diff(cu_seqlens_k), q.shape[1], []
        for b, (m, n) in enumerate(zip(q_lens.tolist(), k_lens.tolist(), strict=True)):
            seen = _band(m, n, causal)
            for start in range(0, m, 64):
                if not seen[start : start + 64].any():
                    rows = np.arange(start, min(start + 64, m))
                    lse[:, cu_seqlens_q[b] + rows] = 0  # Never written.
                    strays.append((b * heads + np.arange(heads)[:, None]) * q_lens.max() + rows)
        for at in strays:
            lse.flat[at[at < lse.size]] = -np.inf
    return out, lse


def _padded_default_scale(bug, q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False):
    _check(q, k, v)
    if softmax_scale is None:
        dim = q.shape[-1]
        softmax_scale = (dim + -dim % 64 if bug else dim) ** -0.5
    return _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, lambda m, n: _band(m, n, causal))[0]


def _long_decode_first_sequence(bug, q, k, v, softmax_scale=None, causal=False):
    if bug and q.shape[1] == 1 and q.shape[2] > k.shape[2] and k.shape[1] >= 1024:
        k, v = np.broadcast_to(k[:1], k.shape), np.broadcast_to(v[:1], v.shape)
    return _attend(q, k, v, softmax_scale, _band(q.shape[1], k.shape[1], causal))[0]


loop_starts_at_offset, loop_starts_at_offset_twin = _pair(_loop_starts_at_offset)
causal_bound_one_key_tile, causal_bound_one_key_tile_twin = _pair(_causal_bound_one_key_tile)
early_exit_lse_offset, early_exit_lse_offset_twin = _pair(_early_exit_lse_offset)
partitions_from_longest, partitions_from_longest_twin = _pair(_partitions_from_longest)
padded_default_scale, padded_default_scale_twin = _pair(_padded_default_scale)
topk_padded_heads_stored, topk_padded_heads_stored_twin = _pair(_topk_padded_heads_stored)
window_one_too_long, window_one_too_long_twin = _pair(_window_one_too_long)
long_decode_first_sequence, long_decode_first_sequence_twin = _pair(_long_decode_first_sequence)
paged_longest_length, paged_longest_length_twin = _pair(_paged_longest_length)
prefill_ignores_pages, prefill_ignores_pages_twin = _pair(_prefill_ignores_pages)
finite_mask_leaks, finite_mask_leaks_twin = _pair(_finite_mask_leaks)
normalised_every_step, normalised_every_step_twin = _pair(_normalised_every_step)
