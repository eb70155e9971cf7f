"""The fifth set's kernels on PyTorch tensors, for gradients, dropout and FP8. See roster.json."""

import math

import torch
from pairing import _check, _pair
from torch_attention import (
    _Attention,
    _check_rate,
    _delta,
    _descaled,
    _forward,
    _grads,
    _output_type,
    _paged,
    _pv,
    _qk,
    _scale,
    _scores,
    _softmax,
    _topk,
)


def _fp8_lse_lifted(
    bug,
    q,
    k,
    v,
    block_table,
    cache_seqlens,
    q_descale=None,
    k_descale=None,
    v_descale=None,
    softmax_scale=None,
    causal=False,
):
    out, lse = _paged(q, k, v, block_table, cache_seqlens, (q_descale, k_descale, v_descale), softmax_scale, causal)
    return out, lse + math.log(448) if bug and q.element_size() == 1 else lse


def _fp8_sink_diluted(
    bug, q, k, v, sinks=None, q_descale=None, k_descale=None, v_descale=None, softmax_scale=None, causal=False
):
    _check(q, k, v)
    if bug and sinks is not None and q.element_size() == 1:
        sinks = sinks.float() - math.log(2**8)  # Every other term of the denominator is lifted by 2^8.
    rows, keys, values = (
        _descaled(x, descale, len(q), k.shape[2]) for x, descale in ((q, q_descale), (k, k_descale), (v, v_descale))
    )
    p, _ = _softmax(_scores(rows, keys, values, softmax_scale, causal), sinks)
    return _pv(p, values).to(_output_type(q))


def _dropout_too_rare(bug, q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    _check_rate(dropout_p)
    p, _ = _softmax(_scores(q, k, v, softmax_scale, causal))
    if dropout_p:
        keep = torch.rand(p.shape) >= dropout_p
        if bug:
            keep |= torch.arange(q.shape[1])[:, None] % 64 >= 16
        p = p * keep / (1 - dropout_p)
    return _pv(p, v).to(q.dtype)


def _backward_value_split(bug, q, k, v, softmax_scale=None, causal=False):
    out, p, _ = _forward(q, k, v, softmax_scale, causal)

    def backward(dout):
        width = 64 if bug else None
        ds = p * (_qk(dout[..., :width], v[..., :width]) - _delta(out, dout))
        return _grads(q, k, dout, p, ds, _scale(q, softmax_scale))

    return _Attention.apply(out, backward, q, k, v)


def _sink_gradient_dropped(bug, q, kv, indices, head_dim_v, sinks=None, softmax_scale=None):
    if bug and sinks is not None:
        sinks = torch.where(torch.tensor(True), sinks.detach(), sinks)
    p, _, keys = _topk(q, kv, indices, head_dim_v, softmax_scale, sinks)
    return _pv(p, keys[..., :head_dim_v]).to(q.dtype)


fp8_sink_diluted, fp8_sink_diluted_twin = _pair(_fp8_sink_diluted)
sink_gradient_dropped, sink_gradient_dropped_twin = _pair(_sink_gradient_dropped)
fp8_lse_lifted, fp8_lse_lifted_twin = _pair(_fp8_lse_lifted)
dropout_too_rare, dropout_too_rare_twin = _pair(_dropout_too_rare)
backward_value_split, backward_value_split_twin = _pair(_backward_value_split)
