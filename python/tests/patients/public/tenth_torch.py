"""The tenth set's kernels on PyTorch tensors. See the roster."""

import torch
from pairing import _pair
from torch_attention import (
    _Attention,
    _cached,
    _check_rate,
    _delta,
    _exact_grads,
    _forward,
    _grads,
    _output_type,
    _pv,
    _qk,
    _scale,
    _scores,
    _softmax,
    _subnormals_rounded,
)


def _fp8_cache_drops_sinks(
    bug,
    q,
    k,
    v,
    block_table,
    cache_seqlens,
    sinks=None,
    k_descale=None,
    v_descale=None,
    softmax_scale=None,
    causal=False,
):
    if bug and q.shape[1] == 1 and k.element_size() == 1:
        sinks = None
    out = torch.zeros(*q.shape[:3], v.shape[-1], dtype=_output_type(q))
    for b, (rows, keys, values) in enumerate(
        _cached(q, k, v, block_table, cache_seqlens, (None, k_descale, v_descale))
    ):
        out[b] = _pv(_softmax(_scores(rows, keys, values, softmax_scale, causal), sinks)[0], values)[0]
    return out


def _masked_row_poisons_gradients(bug, q, k, v, bias=None, softmax_scale=None, causal=False):
    s = _scores(q, k, v, softmax_scale, causal)
    if bias is not None:
        if (
            not bias.is_floating_point()
            or bias.ndim > 4
            or any(n not in (1, m) for n, m in zip(bias.shape[::-1], s.shape[::-1], strict=False))
        ):
            raise ValueError("bias must be additive and broadcast to [batch, heads, q_len, k_len]")
        s = s + bias.float()
    return _pv(s.softmax(-1) if bug else _softmax(s)[0], v).to(q.dtype)


def _gqa_backward_ungrouped(bug, q, k, v, softmax_scale=None, causal=False):
    out, p, _ = _forward(q, k, v, softmax_scale, causal)

    def backward(dout):
        if not bug or not len(q):
            return _exact_grads(q, k, v, out, p, dout, softmax_scale)
        pairs = len(k) * k.shape[2]
        at = torch.arange(len(q) * q.shape[2]).view(len(q), -1) % pairs
        keys, values = (x.transpose(1, 2).flatten(0, 1)[at].transpose(1, 2) for x in (k, v))
        dq, *rest = _exact_grads(q, keys, values, _pv(p, values), p, dout, softmax_scale)
        return dq, *(g.transpose(1, 2).flatten(0, 1)[:pairs].unflatten(0, (len(k), -1)).transpose(1, 2) for g in rest)

    return _Attention.apply(out, backward, q, k, v)


def _dropout_row_offset_wraps(bug, q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    _check_rate(dropout_p)
    _, p, _ = _forward(q, k, v, softmax_scale, causal)
    keep = used = (torch.rand(p.shape) >= dropout_p) / (1 - dropout_p) if dropout_p else 1.0
    q_len, k_len = p.shape[2:]
    if bug and dropout_p and q_len * k_len > 2**18:
        row = torch.arange(q_len)[:, None]
        used = keep.flatten(2)[:, :, row // 64 * 64 * k_len % 2**18 + row % 64 * k_len + torch.arange(k_len)]
    out = _pv(p * used, v.detach())

    def backward(dout):
        ds = p * (_qk(dout, v) * keep - _delta(out, dout))
        return _grads(q, k, dout, p * keep, ds, _scale(q, softmax_scale))

    return _Attention.apply(out, backward, q, k, v)


def _normalised_weights_subnormal(
    bug, q, k, v, block_table, cache_seqlens, k_descale=None, v_descale=None, softmax_scale=None, causal=False
):
    out = torch.zeros(*q.shape[:3], v.shape[-1], dtype=_output_type(q))
    for b, (rows, keys, values) in enumerate(
        _cached(q, k, v, block_table, cache_seqlens, (None, k_descale, v_descale))
    ):
        p, _ = _softmax(_scores(rows, keys, values, softmax_scale, causal))
        for part in p.split(256, -1) if bug and q.shape[1] == 1 else ():
            mass = part.sum(-1, keepdim=True).clamp(min=1e-30)
            part.copy_(_subnormals_rounded(part / mass) * mass)
        out[b] = _pv(p, values)[0]
    return out


fp8_cache_drops_sinks, fp8_cache_drops_sinks_twin = _pair(_fp8_cache_drops_sinks)
masked_row_poisons_gradients, masked_row_poisons_gradients_twin = _pair(_masked_row_poisons_gradients)
gqa_backward_ungrouped, gqa_backward_ungrouped_twin = _pair(_gqa_backward_ungrouped)
dropout_row_offset_wraps, dropout_row_offset_wraps_twin = _pair(_dropout_row_offset_wraps)
normalised_weights_subnormal, normalised_weights_subnormal_twin = _pair(_normalised_weights_subnormal)
