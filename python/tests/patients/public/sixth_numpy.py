"""The sixth set's forward kernels in NumPy. Each computes in float32 and returns `q`'s type. See the roster."""

import numpy as np
from numpy_attention import (
    _attend,
    _band,
    _bias,
    _biased,
    _check_dense,
    _latent_values,
    _lengths,
    _output,
    _paged,
    _restrided,
    _scores,
    _sequences,
    _varlen,
    _visible,
)
from pairing import _pair


def _first_boundary_only(bug, q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False):
    if bug and len(cu_seqlens_q) == len(cu_seqlens_k) > 3:
        cu_seqlens_q, cu_seqlens_k = cu_seqlens_q[[0, 1, -1]], cu_seqlens_k[[0, 1, -1]]
    return _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, lambda m, n: _band(m, n, causal))[0]


def _values_use_key_strides(bug, q, k, v, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    if bug and q.shape[1] == 1 and k.shape == v.shape:
        v = _restrided(v, (k.strides[0], v.strides[1], k.strides[2], v.strides[3]))
    return _attend(q, k, v, softmax_scale, seen)[0]


def _mla_scale_counts_values(bug, q, kv, head_dim_v, cache_seqlens=None, softmax_scale=None, causal=False):
    v = _latent_values(kv, head_dim_v)
    _check_dense(q, kv, v)
    if bug and softmax_scale is None:
        softmax_scale = (q.shape[3] + head_dim_v) ** -0.5
    out = np.zeros((*q.shape[:3], head_dim_v), q.dtype)
    for b, n in enumerate(_lengths(cache_seqlens, len(q), kv.shape[1])):
        seen = _band(q.shape[1], n, causal)
        out[b] = _attend(q[b : b + 1], kv[b : b + 1, :n], v[b : b + 1, :n], softmax_scale, seen)[0][0]
    return out


def _page_number_truncated(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    if bug and q.shape[1] <= 4:
        block_table = block_table % 256
    return _paged(q, k, v, block_table, softmax_scale, out, bands)


def _head_block_crosses_group(bug, q, k, v, block_table, cache_seqlens, softmax_scale=None, causal=False):
    out, bands = _sequences(q, k, v, block_table, cache_seqlens, causal)
    group = q.shape[2] // k.shape[2]
    if bug and q.shape[1] == 1 and group > 16:
        owner = np.arange(q.shape[2]) // 16 // -(-group // 16)
        k, v = k[:, :, owner], v[:, :, owner]
    return _paged(q, k, v, block_table, softmax_scale, out, bands)


def _head_shuffle_one_short(bug, q, k, v, softmax_scale=None, causal=False):
    out, heads = _attend(q, k, v, softmax_scale, _visible(q, k, v, causal))[0], q.shape[2]
    dealt = heads - 1 if bug else heads
    shares = dealt // 8 + (np.arange(8) < dealt % 8)
    computed = (shares.cumsum() - shares)[np.arange(heads) % 8] + np.arange(heads) // 8
    out[:, :, ~np.isin(np.arange(heads), computed)] = 0
    return out


def _causal_only_with_bias(bug, q, k, v, bias=None, softmax_scale=None, causal=False):
    return _biased(q, k, v, bias, softmax_scale, _visible(q, k, v, causal and not (bug and bias is None)))


def _alibi_over_query_length(bug, q, k, v, alibi_slopes=None, softmax_scale=None, causal=False):
    s = _scores(q, k, v, softmax_scale)
    if alibi_slopes is not None:
        if alibi_slopes.shape not in (s.shape[:2], s.shape[1:2]):
            raise ValueError("alibi_slopes must be [heads] or [batch, heads]")
        q_len, k_len = s.shape[2], 1 if bug and s.shape[2] == 1 else s.shape[3]
        distance = np.abs(np.arange(k_len) - np.arange(k_len - q_len, k_len)[:, None]).astype(np.float32)
        s = s - alibi_slopes.astype(np.float32)[..., None, None] * distance
    return _output(q, s, v, _visible(q, k, v, causal))


def _group_shares_first_bias(bug, q, k, v, bias=None, softmax_scale=None, causal=False):
    seen, group = _visible(q, k, v, causal), q.shape[2] // k.shape[2]
    if bug and bias is not None and q.shape[1] == 1 and group > 1:
        bias = _bias(bias, (len(q), q.shape[2], *seen.shape))[:, ::group].repeat(group, 1)
    return _biased(q, k, v, bias, softmax_scale, seen)


def _causal_row_divided(bug, q, k, v, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    if bug and q.shape[2]:
        seen = seen[np.arange(q.shape[1]) // (q.shape[2] // k.shape[2])]
    return _attend(q, k, v, softmax_scale, seen)[0]


def _bias_row_stride_assumed(bug, q, k, v, bias=None, softmax_scale=None, causal=False):
    if bug and bias is not None and bias.ndim >= 2 and bias.strides[-2]:
        bias = _restrided(bias, (*bias.strides[:-2], bias.shape[-1] * bias.strides[-1], bias.strides[-1]))
    return _biased(q, k, v, bias, softmax_scale, _visible(q, k, v, causal))


def _channel_stride_ignored(bug, q, k, v, softmax_scale=None, causal=False):
    if bug:
        q, k, v = (_restrided(x, (*x.strides[:-1], x.itemsize)) for x in (q, k, v))
    return _attend(q, k, v, softmax_scale, _visible(q, k, v, causal))[0]


def _bias_not_broadcast(bug, q, k, v, bias=None, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    if bug and bias is not None:
        lead = (1, 1, *bias.shape[:-2])[-2:]
        stored = _bias(bias, (*lead, *seen.shape)).reshape(lead[0] * lead[1], *seen.shape)
        read = np.zeros((len(q) * q.shape[2], *seen.shape), np.float32)
        read[: len(stored)] = stored[: len(read)]
        bias = read.reshape(len(q), q.shape[2], *seen.shape)
    return _biased(q, k, v, bias, softmax_scale, seen)


def _lone_kv_head_stride(bug, q, k, v, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    if bug and q.shape[1] <= 8 and k.shape[2] == 1:
        k, v = (_restrided(x, (x.strides[2], *x.strides[1:])) for x in (k, v))
    return _attend(q, k, v, softmax_scale, seen)[0]


def _lse_of_centred_keys(bug, q, k, v, softmax_scale=None, causal=False):
    seen = _visible(q, k, v, causal)
    if bug and k.shape[1]:
        k = k - k.mean(1, np.float32, keepdims=True)
    return _attend(q, k, v, softmax_scale, seen)


first_boundary_only, first_boundary_only_twin = _pair(_first_boundary_only)
values_use_key_strides, values_use_key_strides_twin = _pair(_values_use_key_strides)
mla_scale_counts_values, mla_scale_counts_values_twin = _pair(_mla_scale_counts_values)
page_number_truncated, page_number_truncated_twin = _pair(_page_number_truncated)
head_block_crosses_group, head_block_crosses_group_twin = _pair(_head_block_crosses_group)
head_shuffle_one_short, head_shuffle_one_short_twin = _pair(_head_shuffle_one_short)
causal_only_with_bias, causal_only_with_bias_twin = _pair(_causal_only_with_bias)
alibi_over_query_length, alibi_over_query_length_twin = _pair(_alibi_over_query_length)
group_shares_first_bias, group_shares_first_bias_twin = _pair(_group_shares_first_bias)
causal_row_divided, causal_row_divided_twin = _pair(_causal_row_divided)
bias_row_stride_assumed, bias_row_stride_assumed_twin = _pair(_bias_row_stride_assumed)
channel_stride_ignored, channel_stride_ignored_twin = _pair(_channel_stride_ignored)
bias_not_broadcast, bias_not_broadcast_twin = _pair(_bias_not_broadcast)
lone_kv_head_stride, lone_kv_head_stride_twin = _pair(_lone_kv_head_stride)
lse_of_centred_keys, lse_of_centred_keys_twin = _pair(_lse_of_centred_keys)
