"""The fifth set's forward kernels in NumPy. Each computes in float32 and returns `q`'s type. See roster.json."""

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


def _window_unmasked_loop(
    bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False, window_size=(-1, -1)
):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal, window_size)
    if bug and causal and window_size[0] >= 0:
        for seen in bands:
            for row in range(0, len(seen), 16):
                position = row + seen.shape[1] - len(seen)
                first, last = max(position - window_size[0], 0) // 32, max(position + 1, 0) // 32
                seen[row : row + 16, first * 32 : last * 32] = True  # The tiles that are taken to need no mask.
    return _paged(q, k, v, block_table, softmax_scale, out, bands)


def _masked_tile_max_zero(bug, q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1)):
    seen = _band(q.shape[1], k.shape[1], causal, window_size)
    s = np.where(seen, _scores(q, k, v, softmax_scale), np.float32(-np.inf))
    top = s.max(-1, keepdims=True, initial=-np.inf)
    for row in range(0, len(seen) if bug else 0, 128):
        rows = slice(row, row + 128)
        if seen[rows].any():  # Key tiles are visited from right to left.
            first_visited = np.flatnonzero(seen[rows].any(0))[-1] // 128 * 128
            blind = ~seen[rows, first_visited:].any(1, keepdims=True)
            top[:, :, rows] = np.where(blind, np.maximum(top[:, :, rows], 0), top[:, :, rows])
    p = np.exp(s - np.where(top == -np.inf, np.float32(0), top))
    p[p < np.finfo(np.float32).tiny] = 0
    total = p.sum(-1, keepdims=True)
    return _pv(p / np.where(total == 0, np.float32(1), total), v, seen).astype(q.dtype)


def _fixed_softmax_shift(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    for b, seen in enumerate(bands):
        keys, values = _gather(k, v, block_table[b], seen)
        s = _scores(q[b : b + 1], keys, values, softmax_scale)
        if bug and len(seen) == 1:
            p = np.exp(s - np.float32(10))
            p = p / p.sum(-1, keepdims=True)
        else:
            p = _softmax(s, seen)[0]
        out[b] = _pv(p, values, seen)[0]
    return out


def _rescale_is_one(bug, q, k, v, softmax_scale=None, causal=False):
    s, seen = _scores(q, k, v, softmax_scale), _band(q.shape[1], k.shape[1], causal)
    if bug and len(seen) == 1:
        s = s - np.maximum.accumulate(s, -1)  # Each weight keeps the maximum of its own step.
    return _pv(_softmax(s, seen)[0], v, seen).astype(q.dtype)


def _topk_slot_early_exit(bug, q, kv, indices, head_dim_v, softmax_scale=None):
    _check_indices(q, kv, indices, head_dim_v)
    if bug:
        position = np.arange(q.shape[1]) + kv.shape[1] - q.shape[1]
        indices = np.where(np.arange(indices.shape[3]) // 16 * 16 <= position[:, None, None], indices, -1)
    return _topk(q, kv, indices, head_dim_v, softmax_scale)


def _mla_causal_dropped(bug, q, kv, head_dim_v, cache_seqlens=None, softmax_scale=None, causal=False):
    v = _latent_values(kv, head_dim_v)
    _check(q, kv, v)
    out = np.zeros((*q.shape[:3], head_dim_v), q.dtype)
    for b, n in enumerate(_lengths(cache_seqlens, len(q), kv.shape[1])):
        seen = _band(q.shape[1], n, False if bug else causal)
        out[b] = _attend(q[b : b + 1], kv[b : b + 1, :n], v[b : b + 1, :n], softmax_scale, seen)[0][0]
    return out


def _window_split_span(
    bug, q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False, window_size=(-1, -1)
):
    def band(q_len, k_len):
        seen, left = _band(q_len, k_len, causal, window_size), window_size[0]
        chunks = -(-min(k_len, left + 128) // 128)
        if bug and not causal and left >= 0 and chunks > 1:
            start = np.maximum(np.arange(q_len) // 128 * 128 + k_len - q_len - left, 0)
            seen &= np.arange(k_len) < start[:, None] + chunks * 128
        return seen

    return _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, band)[0]


def _page_stride_assumed(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    def view(x):
        assumed = x.shape[1] * x.strides[1]
        if not bug or not 0 < assumed < x.strides[0]:  # Never step outside the buffer.
            return x
        return np.lib.stride_tricks.as_strided(x, strides=(assumed, *x.strides[1:]), writeable=False)

    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    return _paged(q, view(k), view(v), block_table, softmax_scale, out, bands)


def _sink_first_token_only(bug, q, k, v, block_table, cache_seqlens, sinks=None, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    sink = np.full((q.shape[2], q.shape[1], 1), -np.inf, np.float32)
    if sinks is not None:
        if sinks.shape != (q.shape[2],):
            raise ValueError("sinks must be [heads]")
        sink[:, : 1 if bug else None] = sinks[:, None, None]
    return _paged(q, k, v, block_table, softmax_scale, out, bands, sink)


def _softcap_after_mask(bug, q, k, v, bias=None, softmax_scale=None, causal=False, softcap=0.0):
    def cap(x):
        return np.float32(softcap) * np.tanh(x / np.float32(softcap)) if softcap else x

    s, seen = _scores(q, k, v, softmax_scale), _band(q.shape[1], k.shape[1], causal)
    if softcap < 0 or (bias is not None and bias.dtype.kind != "f"):
        raise ValueError("softcap must not be negative, and bias must be additive, of a floating type")
    bias = np.broadcast_to(np.float32(0) if bias is None else bias.astype(np.float32), s.shape)
    if bug and softcap:
        s, seen = cap(np.where(seen, s + bias, np.float32(-np.inf))), np.ones_like(seen)
    else:
        s = cap(s) + bias
    return _pv(_softmax(s, seen)[0], v, seen).astype(q.dtype)


def _causal_top_left(bug, q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False):
    def band(q_len, k_len):
        return np.tri(q_len, k_len, dtype=bool) if bug and causal else _band(q_len, k_len, causal)

    return _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, band)[0]


def _combine_row_stride(bug, q, k, v, softmax_scale=None, causal=False):
    out = _attend(q, k, v, softmax_scale, _band(q.shape[1], k.shape[1], causal))[0]
    batch, q_len, heads, dim = out.shape
    swapped = q_len == 1 and heads > k.shape[2]
    if not (bug and q_len <= 16 and k.shape[1] >= 256 and not swapped):
        return out
    rows = out.reshape(batch * q_len * heads, dim)
    stored = np.zeros_like(rows)
    for row in range(len(rows)):
        target = row // 8 * 8 + row % 8 * heads
        if target < len(rows):
            stored[target] = rows[row]
    return stored.reshape(out.shape)


def _value_tiles_stored_at_zero(bug, q, k, v, softmax_scale=None, causal=False):
    out = _attend(q, k, v, softmax_scale, _band(q.shape[1], k.shape[1], causal))[0]
    if not (bug and q.shape[1] == 1 and v.shape[3] > 128):
        return out
    last, stored = out[..., (v.shape[3] - 1) // 128 * 128 :], np.zeros_like(out)
    stored[..., : last.shape[3]] = last
    return stored


def _empty_row_lse_positive(bug, q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1)):
    seen = _band(q.shape[1], k.shape[1], causal, window_size)
    out, lse = _attend(q, k, v, softmax_scale, seen)
    lse[..., ~seen.any(1)] = np.inf if bug else -np.inf
    return out, lse


def _decode_lse_first_head(bug, q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False):
    out, lse = _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, lambda m, n: _band(m, n, causal))
    if bug and np.diff(cu_seqlens_q).max(initial=0) == 1:
        lse[np.arange(q.shape[1]) % (q.shape[1] // k.shape[1]) != 0] = 0  # Never written.
    return out, lse


rescale_is_one, rescale_is_one_twin = _pair(_rescale_is_one)
page_stride_assumed, page_stride_assumed_twin = _pair(_page_stride_assumed)
decode_lse_first_head, decode_lse_first_head_twin = _pair(_decode_lse_first_head)
masked_tile_max_zero, masked_tile_max_zero_twin = _pair(_masked_tile_max_zero)
mla_causal_dropped, mla_causal_dropped_twin = _pair(_mla_causal_dropped)
softcap_after_mask, softcap_after_mask_twin = _pair(_softcap_after_mask)
value_tiles_stored_at_zero, value_tiles_stored_at_zero_twin = _pair(_value_tiles_stored_at_zero)
window_unmasked_loop, window_unmasked_loop_twin = _pair(_window_unmasked_loop)
combine_row_stride, combine_row_stride_twin = _pair(_combine_row_stride)
causal_top_left, causal_top_left_twin = _pair(_causal_top_left)
empty_row_lse_positive, empty_row_lse_positive_twin = _pair(_empty_row_lse_positive)
topk_slot_early_exit, topk_slot_early_exit_twin = _pair(_topk_slot_early_exit)
window_split_span, window_split_span_twin = _pair(_window_split_span)
fixed_softmax_shift, fixed_softmax_shift_twin = _pair(_fixed_softmax_shift)
sink_first_token_only, sink_first_token_only_twin = _pair(_sink_first_token_only)
