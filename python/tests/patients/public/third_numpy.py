"""The third set's forward kernels in NumPy. Each computes in float32 and returns `q`'s type. See roster.json."""

import numpy as np
from numpy_parts import _pv, _qk, _scale, _softmax, _visible, _with_logit
from pairing import _check, _pair


def _scores(q, k, v, softmax_scale):
    _check(q, k, v)
    return _qk(q, k) * _scale(q, softmax_scale)


def _ahead(q_len, k_len):
    """How far each key lies past each row's bottom-right diagonal."""
    return np.arange(k_len) - (np.arange(q_len)[:, None] + k_len - q_len)


def _band(q_len, k_len, causal, window_size=(-1, -1)):
    """The visible keys, [q_len, k_len]."""
    return np.broadcast_to(_visible(np.empty((q_len, k_len), bool), causal, window_size)[0, 0], (q_len, k_len))


def _attend(s, seen, v, dtype, sink=None):
    """The output. The value of a key that `seen` hides from every row is not read."""
    (p, lse), read = _softmax(s, seen), seen.any(0)
    if sink is not None:
        p, _ = _with_logit(p, lse, sink)
    return _pv(p, v if read.all() else np.where(read[:, None, None], v, 0)).astype(dtype)


def _bias(bias, s):
    if bias is None:
        return np.zeros((1, 1, 1, 1), np.float32)
    if bias.dtype.kind != "f":
        raise ValueError("bias must be additive, of a floating type")
    if bias.ndim > 4 or any(n not in (1, m) for n, m in zip(bias.shape[::-1], s.shape[::-1], strict=False)):
        raise ValueError("bias must broadcast to [batch, heads, q_len, k_len]")
    return np.broadcast_to(bias, s.shape)


def _lengths(cache_seqlens, batch, capacity):
    lengths = np.broadcast_to(capacity if cache_seqlens is None else cache_seqlens, (batch,)).tolist()
    if any(not 0 <= n <= capacity for n in lengths):
        raise ValueError("cache_seqlens must lie between 0 and the cache's capacity")
    return lengths


def _paged(q, k, v, block_table, cache_seqlens, softmax_scale, causal, window_size, softcap, tile):
    """Paged attention that loads V up to the next multiple of `tile` slots, within the last page."""
    _check(q, k, v)
    page, out = k.shape[1], np.zeros((*q.shape[:3], v.shape[3]), q.dtype)
    for b, n in enumerate(_lengths(cache_seqlens, len(q), block_table.shape[1] * page)):
        seen = _band(q.shape[1], n, causal, window_size)
        if not seen.any():
            continue
        first = int(seen.any(0).argmax())
        token = np.arange(first, min(n + -n % tile, n + -n % page))
        pages = block_table[b, token // page]
        if pages.min() < 0 or pages.max() >= len(k):
            raise ValueError("block_table names a page outside the cache for a key in use")
        keys, values = k[pages, token % page][None], v[pages, token % page][None]
        s = _scores(q[b : b + 1], keys, values, softmax_scale)
        if softcap > 0:
            s = np.float32(softcap) * np.tanh(s / np.float32(softcap))
        seen = np.pad(seen[:, first:], [(0, 0), (0, first + len(token) - n)])
        out[b] = _pv(_softmax(s, seen)[0], values)[0]
    return out


def _latent_values(kv, head_dim_v):
    if not 0 < head_dim_v <= kv.shape[-1]:
        raise ValueError("head_dim_v must lie between 1 and kv's width")
    return kv[..., :head_dim_v]


def _causal_in_fours(bug, q, k, v, softmax_scale=None, causal=False):
    s = _scores(q, k, v, softmax_scale)
    q_len, k_len = s.shape[2:]
    seen = _band(q_len, k_len, causal)
    if bug and q.dtype == np.float16:
        seen = seen[np.minimum(np.arange(q_len) | 3, q_len - 1)]
    return _attend(s, seen, v, q.dtype)


def _masked_row_mean(bug, q, k, v, bias=None, softmax_scale=None, causal=False):
    s = _scores(q, k, v, softmax_scale)
    bias = _bias(bias, s).astype(np.float32, copy=False)
    if bug:
        bias = np.maximum(bias, np.float32(-1e30))
    return _attend(s + bias, _band(*s.shape[2:], causal), v, q.dtype)


def _window_sentinel_literal(bug, q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1)):
    s = _scores(q, k, v, softmax_scale)
    left, right = window_size[0], 0 if causal else window_size[1]
    if left < 0 and right < 0:
        left = right = np.inf
    if not bug:
        left, right = (np.inf if side < 0 else side for side in (left, right))
    ahead = _ahead(*s.shape[2:])
    return _attend(s, (ahead >= -left) & (ahead <= right), v, q.dtype)


def _wide_window_not_causal(bug, q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1)):
    s = _scores(q, k, v, softmax_scale)
    left, right = window_size[0], 0 if causal else window_size[1]
    if left >= k.shape[1]:
        left = -1
    if left < 0 and right == 0:  # No local kernel is needed.
        seen = _band(*s.shape[2:], causal if bug else True)
    else:
        seen = _band(*s.shape[2:], False, (left, right))
    return _attend(s, seen, v, q.dtype)


def _kv_heads_tiled(bug, q, k, v, softmax_scale=None, causal=False):
    _check(q, k, v)
    head, kv_heads = np.arange(q.shape[2]), k.shape[2]
    owner = head % kv_heads if bug else head // (len(head) // kv_heads)
    k, v = k[:, :, owner], v[:, :, owner]
    s = _scores(q, k, v, softmax_scale)
    return _attend(s, _band(*s.shape[2:], causal), v, q.dtype)


def _kv_offset_overflow(bug, q, k, v, softmax_scale=None, causal=False):
    def load(x):
        if not bug or x.size <= 2**20:
            return x
        start = np.arange(0, x.size, x.shape[3]) % 2**20
        return np.lib.stride_tricks.sliding_window_view(x.ravel(), x.shape[3])[start].reshape(x.shape)

    k, v = load(k), load(v)
    s = _scores(q, k, v, softmax_scale)
    return _attend(s, _band(*s.shape[2:], causal), v, q.dtype)


def _sink_by_row(bug, q, k, v, sinks=None, softmax_scale=None, causal=False):
    s = _scores(q, k, v, softmax_scale)
    batch, heads, q_len, k_len = s.shape
    sink = None
    if sinks is not None:
        if sinks.shape != (heads,):
            raise ValueError("sinks must be [heads]")
        row = np.arange(batch * heads * q_len).reshape(batch, heads, q_len)
        sink = sinks[(row if bug else row // max(q_len, 1)) % heads]
    return _attend(s, _band(q_len, k_len, causal), v, q.dtype, sink)


def _alibi_sign(bug, q, k, v, alibi_slopes=None, softmax_scale=None, causal=False):
    s = _scores(q, k, v, softmax_scale)
    if alibi_slopes is not None:
        if alibi_slopes.shape not in (s.shape[1:2], s.shape[:2]):
            raise ValueError("alibi_slopes must be [heads] or [batch, heads]")
        distance = np.abs(_ahead(*s.shape[2:])).astype(np.float32)
        s = s + alibi_slopes.astype(np.float32)[..., None, None] * (distance if bug else -distance)
    return _attend(s, _band(*s.shape[2:], causal), v, q.dtype)


def _bias_times_scale(bug, q, k, v, bias=None, softmax_scale=None, causal=False):
    s = _scores(q, k, v, softmax_scale)
    bias = _bias(bias, s).astype(np.float32, copy=False)
    s = s + (bias * _scale(q, softmax_scale) if bug else bias)
    return _attend(s, _band(*s.shape[2:], causal), v, q.dtype)


def _bias_batch_stride(bug, q, k, v, bias=None, softmax_scale=None, causal=False):
    s = _scores(q, k, v, softmax_scale)
    bias = _bias(bias, s)
    if bug and q.shape[1] <= 8 and q.shape[2] > 1 and bias.strides[1] == 0:
        bias = bias[:1]  # (batch * heads + head) * 0
    return _attend(s + bias.astype(np.float32, copy=False), _band(*s.shape[2:], causal), v, q.dtype)


def _tail_values_loaded(
    bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False, window_size=(-1, -1)
):
    return _paged(q, k, v, block_table, cache_seqlens, softmax_scale, causal, window_size, 0.0, 32 if bug else 1)


def _paged_softcap_dropped(
    bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0
):
    if softcap < 0:
        raise ValueError("softcap must not be negative")
    return _paged(q, k, v, block_table, cache_seqlens, softmax_scale, causal, window_size, 0.0 if bug else softcap, 1)


def _mla_empty_split(bug, q, kv, head_dim_v, cache_seqlens=None, softmax_scale=None, causal=False):
    v, splits = _latent_values(kv, head_dim_v), 16
    out = np.zeros((*q.shape[:3], head_dim_v), q.dtype)
    for b, n in enumerate(_lengths(cache_seqlens, len(q), kv.shape[1])):
        values = v[b : b + 1, :n]
        s, seen = _scores(q[b : b + 1], kv[b : b + 1, :n], values, softmax_scale), _band(q.shape[1], n, causal)
        parts = []
        for i in range(splits):
            keys = slice(i * n // splits, (i + 1) * n // splits)
            p = _softmax(s[..., keys], seen[:, keys])[0]
            part = _pv(p, values[:, keys])
            if bug and keys.start == keys.stop:
                part = part + np.float32(np.nan)  # 0 * (1 / 0)
            parts.append(part)
        # Each split's weight is its share of the row's softmax.
        p = _softmax(s, seen)[0].swapaxes(1, 2)
        weights = [p[..., i * n // splits : (i + 1) * n // splits].sum(-1, keepdims=True) for i in range(splits)]
        out[b] = sum(weight * part for weight, part in zip(weights, parts, strict=True))[0]
    return out


def _topk_first_index_ignored(bug, q, kv, indices, head_dim_v, softmax_scale=None):
    v = _latent_values(kv, head_dim_v)
    _check(q, kv, v)
    (batch, q_len, heads, dim), (k_len, kv_heads) = q.shape, kv.shape[1:3]
    if indices.ndim != 4 or indices.shape[:3] != (batch, q_len, kv_heads) or (indices >= k_len).any():
        raise ValueError("indices must be [batch, q_len, kv_heads, top] and below k_len; negative ones are padding")
    ordered = np.sort(indices, -1)
    if ((ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)).any():
        raise ValueError("a row of indices must not name a key twice")
    if k_len == 0:
        return np.zeros((batch, q_len, heads, head_dim_v), q.dtype)
    if bug:
        indices = indices.copy()
        indices[..., :1] = 0
    out = np.empty((batch, q_len, heads, head_dim_v), q.dtype)
    for b in range(batch):
        for start in range(0, q_len, 32):
            rows, chosen = q[b, start : start + 32].astype(np.float32), indices[b, start : start + 32]
            keys = kv[b][np.maximum(chosen, 0), np.arange(kv_heads)[:, None]].astype(np.float32, copy=False)
            keys[chosen < 0] = 0
            s = rows.reshape(len(rows), kv_heads, heads // kv_heads, dim) @ keys.swapaxes(-1, -2)
            p = _softmax(s * _scale(q, softmax_scale), chosen[:, :, None] >= 0)[0]
            out[b, start : start + 32] = (p @ keys[..., :head_dim_v]).reshape(len(rows), heads, head_dim_v)
    return out


causal_in_fours, causal_in_fours_twin = _pair(_causal_in_fours)
masked_row_mean, masked_row_mean_twin = _pair(_masked_row_mean)
window_sentinel_literal, window_sentinel_literal_twin = _pair(_window_sentinel_literal)
wide_window_not_causal, wide_window_not_causal_twin = _pair(_wide_window_not_causal)
kv_heads_tiled, kv_heads_tiled_twin = _pair(_kv_heads_tiled)
kv_offset_overflow, kv_offset_overflow_twin = _pair(_kv_offset_overflow)
sink_by_row, sink_by_row_twin = _pair(_sink_by_row)
alibi_sign, alibi_sign_twin = _pair(_alibi_sign)
bias_times_scale, bias_times_scale_twin = _pair(_bias_times_scale)
bias_batch_stride, bias_batch_stride_twin = _pair(_bias_batch_stride)
tail_values_loaded, tail_values_loaded_twin = _pair(_tail_values_loaded)
paged_softcap_dropped, paged_softcap_dropped_twin = _pair(_paged_softcap_dropped)
mla_empty_split, mla_empty_split_twin = _pair(_mla_empty_split)
topk_first_index_ignored, topk_first_index_ignored_twin = _pair(_topk_first_index_ignored)
