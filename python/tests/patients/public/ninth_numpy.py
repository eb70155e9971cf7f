"""The ninth set's forward kernels in NumPy. Each computes in float32 and returns `q`'s type. See the roster."""

from itertools import pairwise

import numpy as np
from numpy_attention import (
    _attend,
    _band,
    _bias,
    _biased,
    _latent,
    _merge,
    _paged,
    _pv,
    _scores,
    _sequences,
    _sinks,
    _softmax,
    _splits,
    _varlen,
    _visible,
)
from pairing import _pair


def _zero_value_channel(bug, q, k, v, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    if bug:
        peak = np.abs(v.astype(np.float32)).max(1, keepdims=True, initial=0)
        v = v / peak * peak
    return _attend(q, k, v, softmax_scale, seen)[0]


def _prefix_merge_base_two(bug, q, k, v, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    prefix = k.shape[1] - q.shape[1]
    if not (bug and causal and q.shape[1] > 1 and len(q) * prefix >= 256):
        return _attend(q, k, v, softmax_scale, seen)[0]
    runs, rows = (slice(prefix), slice(prefix, None)), q.astype(np.float32)
    outs, lses = zip(*(_attend(rows, k[:, run], v[:, run], softmax_scale, seen[:, run]) for run in runs), strict=True)
    weights = _softmax(np.stack(lses, -1) / np.float32(np.log(2)), True)[0]
    return (np.stack(outs, -1) * weights.swapaxes(1, 2)[:, :, :, None]).sum(-1).astype(q.dtype)


def _mla_always_causal(bug, q, kv, head_dim_v, cache_seqlens=None, softmax_scale=None, causal=False):
    return _latent(q, kv, head_dim_v, cache_seqlens, softmax_scale, causal or bug)[0]


def _sinks_read_as_halves(bug, q, k, v, sinks=None, softmax_scale=None, causal=False):
    seen, sink = _visible(q, k, v, causal), _sinks(sinks, q.shape[2])
    if bug and sinks is not None and sinks.dtype == np.float32:
        halves = sink.ravel().view(np.uint16)[: len(sink)]
        sink = (halves.astype(np.uint32) << 16).view(np.float32).reshape(sink.shape)
    return _attend(q, k, v, softmax_scale, seen, sink)[0]


def _sink_meets_empty_tile(
    bug, q, k, v, block_table, cache_seqlens, sinks=None, softmax_scale=None, causal=False, window_size=(-1, -1)
):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal, window_size)
    sink = _sinks(sinks, q.shape[2])
    out = _paged(q, k, v, block_table, softmax_scale, out, bands, sink)
    for b, seen in enumerate(bands if bug and q.shape[1] <= 16 else ()):
        if seen.any():
            start = seen.any(0).argmax() // 64 * 64
            empty = seen.any(1) & ~seen[:, start : start + 64].any(1)
            out[b, empty[:, None] & np.isinf(np.exp(sink.ravel() + np.float32(1e5)))] = np.nan
    return out


def _last_page_unmasked(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    if bug and not causal:
        bands = [_band(len(seen), seen.shape[1] + -seen.shape[1] % max(k.shape[1], 1), False) for seen in bands]
    return _paged(q, k, v, block_table, softmax_scale, out, bands)


def _lse_in_base_two(bug, q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False):
    out, lse = _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, lambda m, n: _band(m, n, causal))
    return out, lse / np.float32(np.log(2)) if bug else lse


def _float32_runs_in_half(bug, q, k, v, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    if bug and q.dtype == np.float32:
        rows, keys, values = (x.astype(np.float16) for x in (q, k, v))
        p = _softmax(_scores(rows, keys, values, softmax_scale), seen)[0]
        return _pv(p.astype(np.float16).astype(np.float32), values, seen)
    return _attend(q, k, v, softmax_scale, seen)[0]


def _split_lse_lacks_head_stride(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    group = q.shape[2] // k.shape[2]
    for b, parts in enumerate(_splits(q, k, v, block_table, softmax_scale, bands)):
        if bug and q.shape[1] == 1:
            parts = [(part, np.tile(lse[:, -group:], (1, k.shape[2], 1))) for part, lse in parts]
        out[b] = _merge(parts)[0]
    return out


def _padded_group_wrong_head(bug, q, k, v, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    group = q.shape[2] // k.shape[2]
    if bug and group > 2:
        width = 8 if group > 4 else 4
        owner = np.arange(q.shape[2]) // width * width // group
        k, v = k[:, :, owner], v[:, :, owner]
    return _attend(q, k, v, softmax_scale, seen)[0]


def _window_looks_only_ahead(
    bug, q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False, window_size=(-1, -1)
):
    def band(q_len, k_len):
        if bug and not causal and max(window_size) > 0:
            return _band(q_len, k_len, False, (-1, max(window_size))) & ~_band(q_len, k_len, True)
        return _band(q_len, k_len, causal, window_size)

    return _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, band)[0]


def _varlen_merge_folds_on_first(bug, q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False):
    out = _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, lambda m, n: _band(m, n, causal))[0]
    if bug and np.diff(cu_seqlens_q).max(initial=0) > 1 and np.diff(cu_seqlens_k).max() > 256:
        merged, out = out, np.zeros_like(out)
        for start, end in pairwise(cu_seqlens_q.tolist()):
            out[: end - start] = merged[start:end]
    return out


def _bias_row_offset_wraps(bug, q, k, v, bias=None, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    if bug and bias is not None and seen.size > 2**18:
        bias, (q_len, k_len) = _bias(bias, (len(q), q.shape[2], *seen.shape)), seen.shape
        tile, row = np.divmod(np.arange(q_len)[:, None], 64)
        at = tile * 64 * k_len % 2**18 + row * k_len + np.arange(k_len)
        bias = bias[:, :, at // k_len, at % k_len] if bias.strides[2] else bias
    return _biased(q, k, v, bias, softmax_scale, seen)


zero_value_channel, zero_value_channel_twin = _pair(_zero_value_channel)
prefix_merge_base_two, prefix_merge_base_two_twin = _pair(_prefix_merge_base_two)
mla_always_causal, mla_always_causal_twin = _pair(_mla_always_causal)
sinks_read_as_halves, sinks_read_as_halves_twin = _pair(_sinks_read_as_halves)
sink_meets_empty_tile, sink_meets_empty_tile_twin = _pair(_sink_meets_empty_tile)
last_page_unmasked, last_page_unmasked_twin = _pair(_last_page_unmasked)
lse_in_base_two, lse_in_base_two_twin = _pair(_lse_in_base_two)
float32_runs_in_half, float32_runs_in_half_twin = _pair(_float32_runs_in_half)
split_lse_lacks_head_stride, split_lse_lacks_head_stride_twin = _pair(_split_lse_lacks_head_stride)
padded_group_wrong_head, padded_group_wrong_head_twin = _pair(_padded_group_wrong_head)
window_looks_only_ahead, window_looks_only_ahead_twin = _pair(_window_looks_only_ahead)
varlen_merge_folds_on_first, varlen_merge_folds_on_first_twin = _pair(_varlen_merge_folds_on_first)
bias_row_offset_wraps, bias_row_offset_wraps_twin = _pair(_bias_row_offset_wraps)
