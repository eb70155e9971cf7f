"""The eighth set's forward kernels in NumPy. Each computes in float32 and returns `q`'s type. See the roster."""

import numpy as np
from numpy_attention import (
    _attend,
    _band,
    _bias,
    _biased,
    _capped,
    _merge,
    _output,
    _paged,
    _scores,
    _sequences,
    _sinks,
    _splits,
    _varlen,
    _visible,
)
from pairing import _pair


def _right_window_copies_left(bug, q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1)):
    left, right = window_size
    return _attend(q, k, v, softmax_scale, _visible(q, k, v, causal, (left, left if bug else right)))[0]


def _decode_forgets_window(bug, q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1)):
    if bug and q.shape[1] == 1:
        window_size = (-1, -1)
    return _attend(q, k, v, softmax_scale, _visible(q, k, v, causal, window_size))[0]


def _first_token_exits_early(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    if bug and q.shape[1] == 1 and any(seen.size > 256 for seen in bands):
        bands = [seen & (seen.size > 1) for seen in bands]
    return _paged(q, k, v, block_table, softmax_scale, out, bands)


def _scale_argument_ignored(bug, q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False):
    scale = None if bug else softmax_scale
    return _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, scale, lambda m, n: _band(m, n, causal))[0]


def _splits_overlap(bug, q, k, v, softmax_scale=None, causal=False):
    s, seen = _scores(q, k, v, softmax_scale), _visible(q, k, v, causal)
    if bug and q.shape[1] == 1 and 4 <= k.shape[1] < 512:
        place = np.arange(k.shape[1]) - np.arange(4)[:, None] * (k.shape[1] // 4)
        s = s + np.log(((place >= 0) & (place < 128)).sum(0, np.float32))
    return _output(q, s, v, seen)


def _causal_bound_lacks_prefix(bug, q, k, v, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    if bug and causal:
        seen &= np.arange(k.shape[1]) // 64 <= np.arange(q.shape[1])[:, None] // 64
    return _attend(q, k, v, softmax_scale, seen)[0]


def _sink_in_every_tile(bug, q, k, v, sinks=None, softmax_scale=None, causal=False):
    seen, sink = _visible(q, k, v, causal), _sinks(sinks, q.shape[2])
    q_len, k_len = seen.shape
    if bug and q_len > 1:
        end = np.minimum(np.arange(q_len)[:, None] // 64 * 64 + 64 + k_len - q_len, k_len) if causal else k_len
        sink = sink + np.log(np.maximum(-(-end // 16), 1))
    return _attend(q, k, v, softmax_scale, seen, sink)[0]


def _split_lse_unmerged(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    lse = np.zeros((len(q), q.shape[2], q.shape[1]), np.float32)
    splits = _splits(q, k, v, block_table, softmax_scale, bands)
    listed = [part for parts in splits for part in parts]
    for b, parts in enumerate(splits):
        out[b], lse[b] = _merge(parts)
        if bug and q.shape[1] == 1:
            lse[b] = listed[b][1][0]
    return out, lse


def _keyless_tiles_unwritten(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    out, group = _paged(q, k, v, block_table, softmax_scale, out, bands), q.shape[2] // k.shape[2]
    for b, seen in enumerate(bands if bug and causal and group else ()):
        row = np.arange(len(seen))[:, None] * group + np.arange(q.shape[2]) % group
        out[b, seen.shape[1] - len(seen) + (row // 128 + 1) * 128 // group < 0] = 1
    return out


def _last_sequence_unscheduled(bug, q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False):
    out = _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, lambda m, n: _band(m, n, causal))[0]
    if bug and len(cu_seqlens_q) > 1:
        out[cu_seqlens_q[-2] :] = 0
    return out


def _zero_bias_tile_skipped(bug, q, k, v, bias=None, softmax_scale=None, causal=False):
    s = _scores(q, k, v, softmax_scale)
    added = _bias(bias, s.shape)
    s = s + added
    if bug and bias is not None:
        rows, keys = s.shape[2] // 128, s.shape[3] // 64
        tiles = added[..., : rows * 128, : keys * 64].reshape(*s.shape[:2], rows, 128, keys, 64)
        s[..., : rows * 128, : keys * 64][~tiles.any((3, 5)).repeat(128, 2).repeat(64, 3)] = -np.inf
    return _output(q, s, v, _visible(q, k, v, causal))


def _full_page_reads_one_more(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    page = k.shape[1]
    for b, seen in enumerate(bands if bug and q.shape[1] == 1 else ()):
        if 0 < seen.size < block_table.shape[1] * page and seen.size % page == 0:
            bands[b] = _band(1, seen.size + page, causal)
    return _paged(q, k, v, block_table, softmax_scale, out, bands)


def _merge_not_normalised(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    for b, parts in enumerate(_splits(q, k, v, block_table, softmax_scale, bands)):
        out[b] = _merge(parts, normalise=not (bug and q.shape[1] == 1))[0]
    return out


def _causal_discards_mask(bug, q, k, v, bias=None, softmax_scale=None, causal=False):
    return _biased(q, k, v, None if bug and causal else bias, softmax_scale, _visible(q, k, v, causal))


def _page_pairs_adjacent(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    if bug and q.shape[1] == 1:
        column = np.arange(block_table.shape[1])
        block_table = block_table[:, column // 2 * 2] + column % 2
    return _paged(q, k, v, block_table, softmax_scale, out, bands)


def _causal_last_tile_only(bug, q, k, v, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    if bug and causal:
        q_len, k_len = seen.shape
        end = np.minimum(np.arange(q_len)[:, None] // 32 * 32 + 32 + k_len - q_len, k_len)
        seen |= np.arange(k_len) < (end - 1) // 512 * 512
    return _attend(q, k, v, softmax_scale, seen)[0]


def _capped_sink_scaled(bug, q, k, v, sinks=None, softmax_scale=None, causal=False, softcap=0.0):
    s, sink = _capped(_scores(q, k, v, softmax_scale), softcap), _sinks(sinks, q.shape[2])
    if bug and softcap and sinks is not None:
        sink = sink * (q.shape[3] ** -0.5 if softmax_scale is None else softmax_scale)
    return _output(q, s, v, _visible(q, k, v, causal), sink)


def _bias_column_wraps(bug, q, k, v, bias=None, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    q_len, k_len = seen.shape
    if bug and bias is not None and q_len > 8 and k_len > 1024:
        at = np.arange(q_len)[:, None] * k_len + (np.arange(k_len) + 1024) % 2048 - 1024
        bias = _bias(bias, (len(q), q.shape[2], q_len, k_len)).reshape(len(q), q.shape[2], seen.size)
        bias = bias[:, :, at % seen.size]
    return _biased(q, k, v, bias, softmax_scale, seen)


right_window_copies_left, right_window_copies_left_twin = _pair(_right_window_copies_left)
decode_forgets_window, decode_forgets_window_twin = _pair(_decode_forgets_window)
first_token_exits_early, first_token_exits_early_twin = _pair(_first_token_exits_early)
scale_argument_ignored, scale_argument_ignored_twin = _pair(_scale_argument_ignored)
splits_overlap, splits_overlap_twin = _pair(_splits_overlap)
causal_bound_lacks_prefix, causal_bound_lacks_prefix_twin = _pair(_causal_bound_lacks_prefix)
sink_in_every_tile, sink_in_every_tile_twin = _pair(_sink_in_every_tile)
split_lse_unmerged, split_lse_unmerged_twin = _pair(_split_lse_unmerged)
keyless_tiles_unwritten, keyless_tiles_unwritten_twin = _pair(_keyless_tiles_unwritten)
last_sequence_unscheduled, last_sequence_unscheduled_twin = _pair(_last_sequence_unscheduled)
zero_bias_tile_skipped, zero_bias_tile_skipped_twin = _pair(_zero_bias_tile_skipped)
full_page_reads_one_more, full_page_reads_one_more_twin = _pair(_full_page_reads_one_more)
merge_not_normalised, merge_not_normalised_twin = _pair(_merge_not_normalised)
causal_discards_mask, causal_discards_mask_twin = _pair(_causal_discards_mask)
page_pairs_adjacent, page_pairs_adjacent_twin = _pair(_page_pairs_adjacent)
causal_last_tile_only, causal_last_tile_only_twin = _pair(_causal_last_tile_only)
capped_sink_scaled, capped_sink_scaled_twin = _pair(_capped_sink_scaled)
bias_column_wraps, bias_column_wraps_twin = _pair(_bias_column_wraps)
