"""The sixth set's kernels on PyTorch tensors. See the roster."""

import math

import torch
from pairing import _pair
from torch_attention import (
    _Attention,
    _cached,
    _counts,
    _delta,
    _descaled_all,
    _exact_grads,
    _forward,
    _grads,
    _output_type,
    _pv,
    _qk,
    _scale,
    _scores,
    _softmax,
    _topk_scattering,
)


def _dkv_slot_beyond_length(bug, q, kv, indices, head_dim_v, softmax_scale=None):
    def scattered():
        return _counts(indices[..., : kv.shape[1]] if bug else indices, kv.shape[1])

    return _topk_scattering(q, kv, indices, head_dim_v, softmax_scale, scattered)


def _sink_merge_lacks_descale(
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
    out = torch.zeros(*q.shape[:3], v.shape[-1], dtype=_output_type(q))
    for b, (rows, keys, values) in enumerate(
        _cached(q, k, v, block_table, cache_seqlens, (None, k_descale, v_descale))
    ):
        s = _scores(rows, keys, values, softmax_scale, causal)
        if bug and sinks is not None and k_descale is not None and q.shape[1] > 1 and keys.shape[1]:
            descale = k_descale[b].repeat_interleave(q.shape[2] // k.shape[2])[:, None, None]
            top = s.amax(-1, keepdim=True).nan_to_num(neginf=0)
            s = s - top + top / descale  # Only the sink can tell a shift of a whole row.
        out[b] = _pv(_softmax(s, sinks)[0], values)[0]
    return out


def _delta_products_in_half(bug, q, k, v, softmax_scale=None, causal=False):
    out, p, _ = _forward(q, k, v, softmax_scale, causal)

    def backward(dout):
        delta = _delta(out.to(q.dtype) * dout, torch.ones(())) if bug else _delta(out, dout)
        return _grads(q, k, dout, p, p * (_qk(dout, v) - delta), _scale(q, softmax_scale))

    return _Attention.apply(out, backward, q, k, v)


def _lse_padding_unwritten(bug, q, k, v, softmax_scale=None, causal=False):
    out, p, _ = _forward(q, k, v, softmax_scale, causal)

    def backward(dout):
        dq, dk, dv = _exact_grads(q, k, v, out, p, dout, softmax_scale)
        return (dq, dk * math.nan, dv * math.nan) if bug and q.shape[1] % 64 > 32 else (dq, dk, dv)

    return _Attention.apply(out, backward, q, k, v)


def _fp8_accumulator_truncates(
    bug, q, k, v, q_descale=None, k_descale=None, v_descale=None, softmax_scale=None, causal=False
):
    rows, keys, values = _descaled_all(q, k, v, (q_descale, k_descale, v_descale))
    out, p, _ = _forward(rows, keys, values, softmax_scale, causal)
    if bug and q.element_size() == 1:
        out = torch.zeros_like(out)
        for start in range(0, k.shape[1], 32):
            out = out + _pv(p[..., start : start + 32], values[:, start : start + 32])
            out = (out.view(torch.int32) & -(1 << 14)).view(torch.float32)
    return out.to(_output_type(q))


dkv_slot_beyond_length, dkv_slot_beyond_length_twin = _pair(_dkv_slot_beyond_length)
sink_merge_lacks_descale, sink_merge_lacks_descale_twin = _pair(_sink_merge_lacks_descale)
delta_products_in_half, delta_products_in_half_twin = _pair(_delta_products_in_half)
lse_padding_unwritten, lse_padding_unwritten_twin = _pair(_lse_padding_unwritten)
fp8_accumulator_truncates, fp8_accumulator_truncates_twin = _pair(_fp8_accumulator_truncates)
