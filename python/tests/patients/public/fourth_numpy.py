"""The fourth set's forward kernels in NumPy. Each computes in float32 and returns `q`'s type. See roster.json."""

import numpy as np
from numpy_attention import (
    _attend,
    _band,
    _check_indices,
    _paged,
    _pv,
    _scores,
    _sequences,
    _softmax,
    _topk,
    _varlen,
)
from pairing import _check, _pair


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
