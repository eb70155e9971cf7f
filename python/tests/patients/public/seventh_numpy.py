"""The seventh set's forward kernels in NumPy. Each computes in float32 and returns `q`'s type. See the roster."""

import numpy as np
from numpy_attention import (
    _attend,
    _band,
    _biased,
    _capped,
    _check_indices,
    _gather,
    _merge,
    _output,
    _paged,
    _pv,
    _restrided,
    _scores,
    _sequences,
    _sinks,
    _softmax,
    _splits,
    _topk,
    _varlen,
    _visible,
)
from pairing import _pair


def _softcap_exponentials_overflow(
    bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False, softcap=0.0
):
    def ratio(x):
        return (np.exp(x) - np.exp(-x)) / (np.exp(x) + np.exp(-x))

    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    for b, seen in enumerate(bands):
        keys, values = _gather(k, v, block_table[b], seen)
        s = _capped(_scores(q[b : b + 1], keys, values, softmax_scale), softcap, ratio if bug else np.tanh)
        out[b] = _output(q, s, values, seen)[0]
    return out


def _scale_compounds_per_tile(bug, q, k, v, softmax_scale=None, causal=False):
    s = _scores(q, k, v, softmax_scale)
    if bug:
        s = s * (np.log2(np.e) ** (np.arange(k.shape[1]) // 64)).astype(np.float32)
    return _output(q, s, v, _visible(q, k, v, causal))


def _bias_batch_meets_kv_heads(bug, q, k, v, bias=None, softmax_scale=None, causal=False):
    seen, group = _visible(q, k, v, causal), q.shape[2] // k.shape[2]
    if bug and group > 1 and bias is not None and bias.ndim == 4 and bias.shape[:2] == (k.shape[2], 1):
        bias = bias.swapaxes(0, 1).repeat(group, 1)
    return _biased(q, k, v, bias, softmax_scale, seen)


def _decode_chunk_limit(bug, q, k, v, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    if bug and q.shape[1] == 1:
        seen[:, 2048:] = False
    return _attend(q, k, v, softmax_scale, seen)[0]


def _keyless_tile_zeroes_neighbour(bug, q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False):
    out, lse = _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, lambda m, n: _band(m, n, causal))
    for b in np.flatnonzero(np.diff(cu_seqlens_k) == 0) if bug and causal else ():
        start, end = cu_seqlens_q[b : b + 2].tolist()
        rows = slice(start, end + (start - end) % 128)
        out[rows], lse[:, rows] = 0, -np.inf
    return out, lse


def _merge_rotates_heads(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    out, group, merged = _paged(q, k, v, block_table, softmax_scale, out, bands), q.shape[2] // k.shape[2], 0
    for b, seen in enumerate(bands if bug and causal and group else ()):
        (q_len, k_len), row = seen.shape, np.arange(len(seen) * group)
        row = row[np.minimum(k_len - q_len - -(row // 128 + 1) * 128 // group, k_len) > 256]
        heads = out[b].reshape(q_len, k.shape[2], group, v.shape[3])
        results = heads[row // group, :, row % group]
        heads[row // group, :, row % group] = 0
        heads[row // group, :, (merged + np.arange(len(row))) % group] = results
        merged += len(row)
    return out


def _empty_cache_shifts_splits(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    splits = _splits(q, k, v, block_table, softmax_scale, bands)
    listed, start = [part for parts in splits for part in parts], 0
    for b, parts in enumerate(splits):
        if bug and q.shape[1] == 1 and len(listed) > len(splits) and not bands[b].size:
            continue
        out[b] = _merge(listed[start : start + len(parts)])[0]
        start += len(parts)
    return out


def _head_blocks_rounded_down(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    out, block = _paged(q, k, v, block_table, softmax_scale, out, bands), max(16, k.shape[1])
    if bug and q.shape[1] == 1 and q.shape[2] // k.shape[2] > block:
        out[:, :, q.shape[2] // block * block :] = 0
    return out


def _folded_heads_next_token(bug, q, kv, indices, head_dim_v, softmax_scale=None):
    _check_indices(q, kv, indices, head_dim_v)
    folds, tokens = q.shape[2] // 16, len(q) * q.shape[1]
    if not (bug and kv.shape[2] == 1 and folds > 1 and q.shape[2] % 16 == 0 and tokens):
        return _topk(q, kv, indices, head_dim_v, softmax_scale)
    rows, parts = indices.reshape(tokens, indices.shape[3]), []
    for fold, heads in enumerate(np.split(q, folds, 2)):
        borrowed = rows[(np.arange(tokens) * folds + fold) % tokens].reshape(indices.shape)
        parts.append(_topk(heads, kv, borrowed, head_dim_v, softmax_scale))
    return np.concatenate(parts, 2)


def _head_offset_floored(bug, q, k, v, softmax_scale=None, causal=False):
    def read(x):
        interleaved = x.shape[2] > 1 and x.strides[2] < x.strides[1]
        return _restrided(x, (x.strides[1], x.strides[1], 0, x.strides[3])) if bug and interleaved else x

    seen = _visible(q, k, v, causal)
    return _attend(read(q), read(k), read(v), softmax_scale, seen)[0]


def _sink_not_exponentiated(bug, q, k, v, sinks=None, softmax_scale=None, causal=False):
    s, seen, sink = _scores(q, k, v, softmax_scale), _visible(q, k, v, causal), _sinks(sinks, q.shape[2])
    if not bug or sinks is None:
        return _output(q, s, v, seen, sink)
    p, lse = _softmax(s, seen)
    share = np.where(seen.any(1)[:, None], 1 / (1 + sink * np.exp(-lse[..., None])), 0)
    return _pv(p * share, v, seen).astype(q.dtype)


def _key_loop_from_queries(bug, q, k, v, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    if bug and not causal:
        seen[:, -(-q.shape[1] // 128) * 128 :] = False
    return _attend(q, k, v, softmax_scale, seen)[0]


def _sink_meets_unwritten_max(bug, q, k, v, sinks=None, softmax_scale=None, causal=False):
    s, seen, sink = _scores(q, k, v, softmax_scale), _visible(q, k, v, causal), _sinks(sinks, q.shape[2])
    if bug:
        sink = sink + s.max(-1, keepdims=True, where=seen, initial=-np.inf)
    return _output(q, s, v, seen, sink)


softcap_exponentials_overflow, softcap_exponentials_overflow_twin = _pair(_softcap_exponentials_overflow)
scale_compounds_per_tile, scale_compounds_per_tile_twin = _pair(_scale_compounds_per_tile)
bias_batch_meets_kv_heads, bias_batch_meets_kv_heads_twin = _pair(_bias_batch_meets_kv_heads)
decode_chunk_limit, decode_chunk_limit_twin = _pair(_decode_chunk_limit)
keyless_tile_zeroes_neighbour, keyless_tile_zeroes_neighbour_twin = _pair(_keyless_tile_zeroes_neighbour)
merge_rotates_heads, merge_rotates_heads_twin = _pair(_merge_rotates_heads)
empty_cache_shifts_splits, empty_cache_shifts_splits_twin = _pair(_empty_cache_shifts_splits)
head_blocks_rounded_down, head_blocks_rounded_down_twin = _pair(_head_blocks_rounded_down)
folded_heads_next_token, folded_heads_next_token_twin = _pair(_folded_heads_next_token)
head_offset_floored, head_offset_floored_twin = _pair(_head_offset_floored)
sink_not_exponentiated, sink_not_exponentiated_twin = _pair(_sink_not_exponentiated)
key_loop_from_queries, key_loop_from_queries_twin = _pair(_key_loop_from_queries)
sink_meets_unwritten_max, sink_meets_unwritten_max_twin = _pair(_sink_meets_unwritten_max)
