"""The eighth set's kernels on PyTorch tensors. See the roster."""

import math

import torch
from pairing import _pair
from torch_attention import (
    _Attention,
    _check_rate,
    _delta,
    _exact_grads,
    _forward,
    _grads,
    _pv,
    _qk,
    _scale,
    _scores,
    _softmax,
)


def _dropout_tile_unfilled(bug, q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    _check_rate(dropout_p)
    _, p, _ = _forward(q, k, v, softmax_scale, causal)
    keep = (torch.rand(p.shape) >= dropout_p) / (1 - dropout_p) if dropout_p else 1.0
    out = _pv(p * keep, v.detach())

    def backward(dout):
        ds = p * (_qk(dout, v) * keep - _delta(out, dout))
        dq, dk, dv = _grads(q, k, dout, p * keep, ds, _scale(q, softmax_scale))
        return dq, dk, dv * math.nan if bug and dropout_p and 0 < q.shape[1] < 64 else dv

    return _Attention.apply(out, backward, q, k, v)


def _alibi_padding_rows_overflow(bug, q, k, v, alibi_slopes=None, softmax_scale=None, causal=False):
    q_len, k_len = q.shape[1], k.shape[1]
    with torch.no_grad():
        s, key = _scores(q, k, v, softmax_scale, causal), torch.arange(k_len)
        if alibi_slopes is not None:
            if alibi_slopes.shape not in (s.shape[:2], s.shape[1:2]):
                raise ValueError("alibi_slopes must be [heads] or [batch, heads]")
            slopes = alibi_slopes.float().expand(s.shape[:2])[..., None, None]
            s = s - slopes * (key - torch.arange(k_len - q_len, k_len)[:, None]).abs()
        p, _ = _softmax(s)
        out = _pv(p, v)

    def backward(dout):
        dq, dk, dv = _exact_grads(q, k, v, out, p, dout, softmax_scale)
        if bug and causal and alibi_slopes is not None and q_len % 64:
            unmasked = key // 64 * 64 + 63 <= k_len - q_len % 64
            weights = (slopes * key).exp().masked_fill(~unmasked, 0)
            padding = _grads(q[:, :1] * 0, k, dout[:, :1] * 0, weights, weights * 0, 1.0)
            dk, dv = dk + padding[1], dv + padding[2]
        return dq, dk, dv

    return _Attention.apply(out, backward, q, k, v)


dropout_tile_unfilled, dropout_tile_unfilled_twin = _pair(_dropout_tile_unfilled)
alibi_padding_rows_overflow, alibi_padding_rows_overflow_twin = _pair(_alibi_padding_rows_overflow)
