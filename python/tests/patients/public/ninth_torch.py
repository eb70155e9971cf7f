"""The ninth set's kernels on PyTorch tensors. See the roster."""

import math

import torch
from pairing import _pair
from torch_attention import (
    _Attention,
    _delta,
    _exact_grads,
    _forward,
    _grads,
    _paged,
    _pv,
    _qk,
    _scale,
    _scores,
    _softmax,
    _spread,
    _subnormals_rounded,
    _topk,
    _topk_adding,
)


def _output_through_e4m3(
    bug, q, k, v, block_table, cache_seqlens, k_descale=None, v_descale=None, softmax_scale=None, causal=False
):
    out = _paged(q, k, v, block_table, cache_seqlens, (None, k_descale, v_descale), softmax_scale, causal)[0]
    return _subnormals_rounded(out.float()).to(out.dtype) if bug else out


def _lse_strides_ignored(bug, q, k, v, softmax_scale=None, causal=False):
    out, p, lse = _forward(q, k, v, softmax_scale, causal)

    def backward(dout):
        weights = p
        if bug:
            misread = lse.transpose(1, 2).reshape(lse.shape)
            weights = (_scores(q, k, v, softmax_scale, causal) - misread.masked_fill(misread.isinf(), math.inf)).exp()
        return _exact_grads(q, k, v, out, weights, dout, softmax_scale)

    return _Attention.apply(out, backward, q, k, v)


def _topk_tail_unmasked_backward(bug, q, kv, indices, head_dim_v, softmax_scale=None):
    def stray():
        lse = _topk(q, kv, indices, head_dim_v, softmax_scale)[1]
        weights = (-lse).exp().masked_fill(lse == -math.inf, 0).to(q.dtype)
        return (weights.float() * 0).transpose(1, 2).expand(q.shape), torch.zeros(kv.shape)

    return _topk_adding(q, kv, indices, head_dim_v, softmax_scale, stray if bug and indices.shape[-1] % 64 else None)


def _sink_gradient_rounded(bug, q, k, v, sinks=None, softmax_scale=None, causal=False):
    with torch.no_grad():
        p, lse = _softmax(_scores(q, k, v, softmax_scale, causal), sinks)
        out = _pv(p, v)

    def backward(dout):
        grads = _exact_grads(q, k, v, out, p, dout, softmax_scale)
        if sinks is None:
            return grads
        dtype = q.dtype if bug else torch.float32
        share = (sinks.float()[:, None, None] - lse.masked_fill(lse == -math.inf, 0)).exp().transpose(1, 2)
        return *grads, -(share.to(dtype) * out.to(dtype) * dout.to(dtype)).float().sum((0, 1, 3))

    return _Attention.apply(out, backward, q, k, v, *([] if sinks is None else [sinks]))


def _softcap_gradient_tail(bug, q, k, v, softmax_scale=None, causal=False, softcap=0.0):
    if not 0 <= softcap < math.inf:
        raise ValueError("softcap must be finite and not negative")
    with torch.no_grad():
        s = _scores(q, k, v, softmax_scale, causal)
        bent = (s / softcap).tanh() if softcap else torch.zeros_like(s)
        p, _ = _softmax(torch.where(s == -math.inf, s, softcap * bent) if softcap else s)
        out = _pv(p, v)

    def backward(dout):
        slope = 1 - bent**2
        if bug:
            slope[..., k.shape[1] // 64 * 64 :] = 1
        return _grads(q, k, dout, p, p * (_qk(dout, v) - _delta(out, dout)) * slope, _scale(q, softmax_scale))

    return _Attention.apply(out, backward, q, k, v)


def _empty_row_stand_in_overflows(bug, q, kv, indices, head_dim_v, softmax_scale=None):
    def stray():
        empty = _spread((indices < 0).all(-1, keepdim=True), q.shape[2]) > 0
        ds = (_qk(q, kv[:, :1]) * _scale(q, softmax_scale)).exp().masked_fill(~empty, 0) * 0
        dq, dkv, _ = _grads(q, kv[:, :1], q, ds, ds, 1.0)
        return dq, torch.nn.functional.pad(dkv, (0, 0, 0, 0, 0, kv.shape[1] - 1))

    return _topk_adding(q, kv, indices, head_dim_v, softmax_scale, stray if bug and kv.shape[1] else None)


def _running_sum_in_bfloat16(bug, q, k, v, softmax_scale=None, causal=False):
    s = _scores(q, k, v, softmax_scale, causal)
    p, lse = _softmax(s)
    if bug and q.dtype == torch.bfloat16 and k.shape[1]:
        true = (lse - s.amax(-1, keepdim=True)).exp().nan_to_num(0)
        p, total = p * true, torch.zeros_like(true, dtype=q.dtype)
        for chunk in p.split(32, -1):
            total = (total + chunk.sum(-1, keepdim=True)).to(q.dtype)
        p = p / total.masked_fill(total == 0, 1)
    return _pv(p, v).to(q.dtype)


output_through_e4m3, output_through_e4m3_twin = _pair(_output_through_e4m3)
lse_strides_ignored, lse_strides_ignored_twin = _pair(_lse_strides_ignored)
topk_tail_unmasked_backward, topk_tail_unmasked_backward_twin = _pair(_topk_tail_unmasked_backward)
sink_gradient_rounded, sink_gradient_rounded_twin = _pair(_sink_gradient_rounded)
softcap_gradient_tail, softcap_gradient_tail_twin = _pair(_softcap_gradient_tail)
empty_row_stand_in_overflows, empty_row_stand_in_overflows_twin = _pair(_empty_row_stand_in_overflows)
running_sum_in_bfloat16, running_sum_in_bfloat16_twin = _pair(_running_sum_in_bfloat16)
