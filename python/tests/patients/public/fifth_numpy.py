"""The fifth set's forward kernels in NumPy. Each computes in float32 and returns `q`'s type. See roster.json."""

import numpy as np
from numpy_attention import (
    _attend,
    _band,
    _check_indices,
    _gather,
    _latent_values,
    _lengths,
    _paged,
    _pv,
    _scores,
    _sequences,
    _softmax,
    _topk,
    _varlen,
)
from pairing import _check, _pair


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
