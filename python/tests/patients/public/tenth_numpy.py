"""The tenth set's forward kernels in NumPy. Each computes in float32 and returns `q`'s type. See the roster."""

import numpy as np
from numpy_attention import (
    _attend,
    _band,
    _bias,
    _biased,
    _capped,
    _check_dense,
    _check_indices,
    _latent,
    _output,
    _paged,
    _pv,
    _scores,
    _sequences,
    _softmax,
    _topk,
    _visible,
)
from pairing import _pair

_LAST_PLAN = {}


def _topk_stale_plan(bug, q, kv, indices, head_dim_v, softmax_scale=None):
    _check_dense(q, kv, kv)
    _check_indices(q, kv, indices, head_dim_v)
    if bug:
        key, slot = (indices.shape, min(kv.shape[1], indices.shape[3])), np.arange(indices.shape[3])
        if _LAST_PLAN.get("key") != key:
            _LAST_PLAN.update(key=key, used=np.where(indices >= 0, slot + 1, 0).max(-1, keepdims=True, initial=0))
        indices = np.where(slot < _LAST_PLAN["used"], indices, -1)
    return _topk(q, kv, indices, head_dim_v, softmax_scale)


def _narrow_values_skipped(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    if bug and q.shape[1] == 1 and v.shape[3] // 16 // 4 == 0:
        return out
    return _paged(q, k, v, block_table, softmax_scale, out, bands)


def _bias_row_not_broadcast(bug, q, k, v, bias=None, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    if bug and bias is not None and bias.size and bias.ndim > 1 and bias.shape[-2] == 1:
        rows = bias.reshape(-1, bias.shape[-1])
        at = np.arange(len(rows)).reshape(bias.shape[:-1]) + np.arange(q.shape[1])
        bias = np.concatenate([rows, np.zeros_like(rows[:1])])[np.minimum(at, len(rows))]
    return _biased(q, k, v, bias, softmax_scale, seen)


def _softmax_rows_left_over(bug, q, k, v, softmax_scale=None, causal=False):
    s, seen = _scores(q, k, v, softmax_scale), _visible(q, k, v, causal)
    p, (subgroups, rest) = _softmax(s, seen)[0], divmod(q.shape[3], 16)
    if bug and not rest and 4 <= subgroups <= 16:
        missed = np.arange(q.shape[1]) % 16 >= 16 // subgroups * subgroups
        p[:, :, missed] = np.where(seen, s, np.float32(0))[:, :, missed]
    return _pv(p, v, seen).astype(q.dtype)


def _mla_masked_split_nan(bug, q, kv, head_dim_v, cache_seqlens=None, softmax_scale=None, causal=False):
    out, bands = _latent(q, kv, head_dim_v, cache_seqlens, softmax_scale, causal)
    for b, seen in enumerate(bands if bug and q.shape[1] <= 8 else ()):
        if seen.shape[1] > 64:
            out[b, ~seen[:, ::64].all(1)] = np.nan
    return out


def _window_by_whole_pages(
    bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False, window_size=(-1, -1)
):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal, window_size)
    for seen in bands if bug and q.shape[1] == 1 else ():
        if seen.size:
            start = seen[0].argmax()
            seen[0, start - start % k.shape[1] : start] = True
    return _paged(q, k, v, block_table, softmax_scale, out, bands)


def _early_exit_stays_set(bug, q, k, v, softmax_scale=None, causal=False):
    out = _attend(q, k, v, softmax_scale, _visible(q, k, v, causal))[0]
    batch, q_len, heads, _ = q.shape
    if bug and causal and q_len - k.shape[1] >= 64:
        pair = np.arange(batch)[:, None, None] * heads + np.arange(heads)
        out[pair * -(-q_len // 64) + np.arange(q_len)[:, None] // 64 >= 32] = 0
    return out


def _split_statistics_overlap(bug, q, k, v, softmax_scale=None, causal=False):
    s, seen = _scores(q, k, v, softmax_scale), _visible(q, k, v, causal)
    k_len = k.shape[1]
    if not (bug and q.itemsize == 2 and q.shape[1] <= 8 and k_len >= 1024 and s.size):
        return _output(q, s, v, seen)
    s = np.pad(np.where(seen, s, -np.inf), [(0, 0)] * 3 + [(0, -k_len % 32)], constant_values=-np.inf)
    s = s.reshape(*s.shape[:3], -1, 32)
    tops = s.max(3, keepdims=True)
    p = np.exp(s - tops)
    sums, half = p.sum(3, keepdims=True), tops.size // 2
    tops = np.concatenate([sums.ravel()[half:], tops.ravel()[half:]]).reshape(tops.shape)
    weights = np.exp(tops - tops.max(-1, keepdims=True))
    p = p * weights / (sums * weights).sum(-1, keepdims=True)
    return _pv(p.reshape(*s.shape[:3], -1)[..., :k_len], v, seen).astype(q.dtype)


def _bias_chunk_overstepped(bug, q, k, v, bias=None, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    heads, k_len = q.shape[2], k.shape[1]
    if bug and bias is not None and not causal and q.shape[1] == 1 and k_len:
        chunk, place = np.divmod(np.arange(k_len), 64)
        bias = _bias(bias, (len(q), heads, 1, k_len))[..., (chunk * 64 * -(-heads // 32) + place) % k_len]
    return _biased(q, k, v, bias, softmax_scale, seen)


def _window_start_fills_face(
    bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False, window_size=(-1, -1)
):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal, window_size)
    for seen in bands if bug and q.shape[1] == 1 else ():
        if seen.size and (start := seen[0].argmax()) % 32 == 15:
            seen[0, start] = False
    return _paged(q, k, v, block_table, softmax_scale, out, bands)


def _window_only_skips_tiles(
    bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False, window_size=(-1, -1)
):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal, window_size)
    if bug and q.shape[1] > 1 and window_size[0] >= 0:
        for b, (q_len, k_len) in enumerate([seen.shape for seen in bands]):
            start = np.arange(q_len)[:, None] // 128 * 128 + k_len - q_len - window_size[0]
            bands[b] = _band(q_len, k_len, causal, (-1, window_size[1])) & (np.arange(k_len) >= start)
    return _paged(q, k, v, block_table, softmax_scale, out, bands)


def _store_by_key_width(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    out, width = _paged(q, k, v, block_table, softmax_scale, out, bands), v.shape[3]
    if bug and q.shape[1] == 1 and 0 < width < q.shape[3]:
        beyond = np.roll(v[..., : q.shape[3] - width], -1, 2)
        spill = _paged(q, k, beyond, block_table, softmax_scale, np.zeros_like(out[..., : beyond.shape[3]]), bands)
        out.reshape(-1, width)[1:, : beyond.shape[3]] = spill.reshape(-1, beyond.shape[3])[:-1]
    return out


def _alibi_inside_cap(bug, q, k, v, alibi_slopes=None, softmax_scale=None, causal=False, softcap=0.0):
    s, penalty = _scores(q, k, v, softmax_scale), np.float32(0)
    if alibi_slopes is not None:
        if alibi_slopes.shape not in (s.shape[:2], s.shape[1:2]):
            raise ValueError("alibi_slopes must be [heads] or [batch, heads]")
        q_len, k_len = s.shape[2:]
        distance = np.abs(np.arange(k_len) - np.arange(k_len - q_len, k_len)[:, None]).astype(np.float32)
        penalty = alibi_slopes.astype(np.float32)[..., None, None] * distance
    s = _capped(s - penalty, softcap) if bug else _capped(s, softcap) - penalty
    return _output(q, s, v, _visible(q, k, v, causal))


def _page_of_one_packed(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    if bug and k.shape[1] == 1 and k.itemsize == 2:
        k, v = (np.concatenate([x, np.zeros_like(x)], 1) for x in (k, v))
    return _paged(q, k, v, block_table, softmax_scale, out, bands)


def _fused_exponent_residue(bug, q, k, v, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    if not bug:
        return _attend(q, k, v, softmax_scale, seen)[0]
    factor = np.float32((q.shape[3] ** -0.5 if softmax_scale is None else softmax_scale) / np.log(2))
    exact = np.where(seen, _scores(q, k, v, 1.0).astype(np.float64) * float(factor), -np.inf)
    top = exact.max(-1, keepdims=True, initial=np.finfo(np.float32).min).astype(np.float32)
    p = np.exp2((exact - top).astype(np.float32))
    total = p.sum(-1, keepdims=True)
    return _pv(p / np.where(total == 0, np.float32(1), total), v, seen).astype(q.dtype)


topk_stale_plan, topk_stale_plan_twin = _pair(_topk_stale_plan)
narrow_values_skipped, narrow_values_skipped_twin = _pair(_narrow_values_skipped)
bias_row_not_broadcast, bias_row_not_broadcast_twin = _pair(_bias_row_not_broadcast)
softmax_rows_left_over, softmax_rows_left_over_twin = _pair(_softmax_rows_left_over)
mla_masked_split_nan, mla_masked_split_nan_twin = _pair(_mla_masked_split_nan)
window_by_whole_pages, window_by_whole_pages_twin = _pair(_window_by_whole_pages)
early_exit_stays_set, early_exit_stays_set_twin = _pair(_early_exit_stays_set)
split_statistics_overlap, split_statistics_overlap_twin = _pair(_split_statistics_overlap)
bias_chunk_overstepped, bias_chunk_overstepped_twin = _pair(_bias_chunk_overstepped)
window_start_fills_face, window_start_fills_face_twin = _pair(_window_start_fills_face)
window_only_skips_tiles, window_only_skips_tiles_twin = _pair(_window_only_skips_tiles)
store_by_key_width, store_by_key_width_twin = _pair(_store_by_key_width)
alibi_inside_cap, alibi_inside_cap_twin = _pair(_alibi_inside_cap)
page_of_one_packed, page_of_one_packed_twin = _pair(_page_of_one_packed)
fused_exponent_residue, fused_exponent_residue_twin = _pair(_fused_exponent_residue)
