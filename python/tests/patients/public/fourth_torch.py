"""The fourth set's kernels on PyTorch tensors, for gradients, dropout and FP8. See roster.json."""

import math

import torch
from pairing import _pair
from torch_attention import (
    _Attention,
    _check_rate,
    _delta,
    _forward,
    _grads,
    _paged,
    _pv,
    _qk,
    _scale,
    _scores,
    _softmax,
    _spread,
    _topk,
)


def _fp8_other_encoding(
    bug, q, k, v, block_table, cache_seqlens, k_descale=None, v_descale=None, softmax_scale=None, causal=False
):
    if bug and k.dtype == v.dtype == torch.float8_e4m3fn:
        k, v = k.float() / 2, v.float() / 2  # The same bits under an exponent bias of 8 rather than 7.
    return _paged(q, k, v, block_table, cache_seqlens, (None, k_descale, v_descale), softmax_scale, causal)[0]


def _dropout_causal_row_stride(bug, q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    _check_rate(dropout_p)
    _, p, _ = _forward(q, k, v, softmax_scale, causal)
    q_len, k_len = p.shape[2:]
    keep = (torch.rand(p.shape) >= dropout_p) / (1 - dropout_p) if dropout_p else torch.ones(p.shape)
    forward_keep = keep
    if bug and causal:
        row = torch.arange(q_len)[:, None]
        stride = (row // 64 * 64 + 64 + k_len - q_len).clamp(0, k_len)
        forward_keep = keep.flatten(2)[:, :, row * stride + torch.arange(k_len)]
    out = _pv(p * forward_keep, v.detach())

    def backward(dout):
        ds = p * (_qk(dout, v) * keep - _delta(out, dout))
        return _grads(q, k, dout, p * keep, ds, _scale(q, softmax_scale))

    return _Attention.apply(out, backward, q, k, v)


def _dropout_never_applied(bug, q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    _check_rate(dropout_p)
    p, _ = _softmax(_scores(q, k, v, softmax_scale, causal))
    if dropout_p and not bug:
        p = p * (torch.rand(p.shape) >= dropout_p) / (1 - dropout_p)
    return _pv(p, v).to(q.dtype)


def _backward_padded_scale(bug, q, k, v, softmax_scale=None, causal=False):
    out, _, lse = _forward(q, k, v, softmax_scale, causal)

    def backward(dout):
        dim = q.shape[3]
        scale = (dim + -dim % 16) ** -0.5 if bug and softmax_scale is None else _scale(q, softmax_scale)
        p = (_scores(q, k, v, scale, causal) - lse.masked_fill(lse == -math.inf, 0)).exp()
        return _grads(q, k, dout, p, p * (_qk(dout, v) - _delta(out, dout)), scale)

    return _Attention.apply(out, backward, q, k, v)


def _dq_grid_too_small(bug, q, k, v, softmax_scale=None, causal=False):
    out, p, _ = _forward(q, k, v, softmax_scale, causal)

    def backward(dout):
        dq, dk, dv = _grads(q, k, dout, p, p * (_qk(dout, v) - _delta(out, dout)), _scale(q, softmax_scale))
        programs = -(-max(q.shape[1], k.shape[1]) // 128)
        dq[:, programs * (64 if bug else 128) :] = 0
        return dq, dk, dv

    return _Attention.apply(out, backward, q, k, v)


def _delta_assumes_contiguous(bug, q, k, v, softmax_scale=None, causal=False):
    out, p, _ = _forward(q, k, v, softmax_scale, causal)

    def read(x, like):
        """`x`, laid out as `like` is, read as though it were contiguous."""
        return x.permute(sorted(range(4), key=lambda axis: -like.stride(axis))).reshape(x.shape) if bug else x

    def backward(dout):
        ds = p * (_qk(dout, v) - _delta(read(out, q), read(dout, dout)))
        return _grads(q, k, dout, p, ds, _scale(q, softmax_scale))

    return _Attention.apply(out, backward, q, k, v)


def _dv_tail_overwrites_next_head(bug, q, k, v, softmax_scale=None, causal=False):
    out, p, _ = _forward(q, k, v, softmax_scale, causal)

    def backward(dout):
        dq, dk, dv = _grads(q, k, dout, p, p * (_qk(dout, v) - _delta(out, dout)), _scale(q, softmax_scale))
        if bug:
            dv[:, : -k.shape[1] % 64, 1:] = 0
        return dq, dk, dv

    return _Attention.apply(out, backward, q, k, v)


def _topk_backward_padding(bug, q, kv, indices, head_dim_v, softmax_scale=None):
    with torch.no_grad():
        p, lse, keys = _topk(q, kv, indices, head_dim_v, softmax_scale)
        out, scale = _pv(p, keys[..., :head_dim_v]), _scale(q, softmax_scale)

    def backward(dout):
        delta = _delta(out, dout)
        dq, dkv, dv = _grads(q, keys, dout, p, p * (_qk(dout, keys[..., :head_dim_v]) - delta), scale)
        dkv[..., :head_dim_v] += dv
        if bug and kv.shape[1]:
            stray = kv[:, -1:].roll(1, 0)  # Row -1: the previous sequence's last.
            lanes = _spread((indices < 0).sum(-1, keepdim=True), q.shape[2])
            ds = lanes * (_qk(q, stray) * scale - lse).exp() * (_qk(dout, stray[..., :head_dim_v]) - delta)
            dq = dq + _pv(ds.masked_fill(lanes == 0, 0), stray) * scale
        return dq, dkv

    return _Attention.apply(out, backward, q, kv)


dropout_causal_row_stride, dropout_causal_row_stride_twin = _pair(_dropout_causal_row_stride)
topk_backward_padding, topk_backward_padding_twin = _pair(_topk_backward_padding)
fp8_other_encoding, fp8_other_encoding_twin = _pair(_fp8_other_encoding)
dropout_never_applied, dropout_never_applied_twin = _pair(_dropout_never_applied)
dv_tail_overwrites_next_head, dv_tail_overwrites_next_head_twin = _pair(_dv_tail_overwrites_next_head)
dq_grid_too_small, dq_grid_too_small_twin = _pair(_dq_grid_too_small)
backward_padded_scale, backward_padded_scale_twin = _pair(_backward_padded_scale)
delta_assumes_contiguous, delta_assumes_contiguous_twin = _pair(_delta_assumes_contiguous)
