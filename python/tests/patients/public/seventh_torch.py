"""The seventh set's kernels on PyTorch tensors. See the roster."""

import math

import torch
from pairing import _pair
from torch_attention import (
    _Attention,
    _check_rate,
    _counts,
    _descaled_all,
    _exact_grads,
    _forward,
    _output_type,
    _pv,
    _scores,
    _softmax,
    _topk_scattering,
)


def _dkv_updates_lost(bug, q, kv, indices, head_dim_v, softmax_scale=None):
    def scattered():
        count = _counts(indices, kv.shape[1])
        return count * (count.cumsum(1) == count.sum(1, keepdim=True)) if bug else count

    return _topk_scattering(q, kv, indices, head_dim_v, softmax_scale, scattered)


def _dk_stored_in_key_layout(bug, q, k, v, softmax_scale=None, causal=False):
    out, p, _ = _forward(q, k, v, softmax_scale, causal)

    def backward(dout):
        dq, dk, dv = _exact_grads(q, k, v, out, p, dout, softmax_scale)
        if bug and all(k.stride()):
            dk = dk.permute(sorted(range(4), key=lambda axis: -k.stride(axis))).reshape(k.shape)
        return dq, dk, dv

    return _Attention.apply(out, backward, q, k, v)


def _dout_assumed_contiguous(bug, q, k, v, softmax_scale=None, causal=False):
    out, p, _ = _forward(q, k, v, softmax_scale, causal)

    def backward(dout):
        if bug and dout.numel():
            span = sum((n - 1) * step for n, step in zip(dout.shape, dout.stride(), strict=True)) + 1
            dout = dout.as_strided((span,), (1,))[torch.arange(dout.numel()) % span].view(dout.shape)
        return _exact_grads(q, k, v, out, p, dout, softmax_scale)

    return _Attention.apply(out, backward, q, k, v)


def _row_sum_takes_neighbour(
    bug, q, k, v, q_descale=None, k_descale=None, v_descale=None, softmax_scale=None, causal=False
):
    rows, keys, values = _descaled_all(q, k, v, (q_descale, k_descale, v_descale))
    s = _scores(rows, keys, values, softmax_scale, causal)
    p, lse = _softmax(s)
    if bug and q.element_size() == 1 and k.shape[1]:
        total = (lse - s.amax(-1, keepdim=True)).exp().nan_to_num(0)
        other = torch.nn.functional.pad(total, (0, 0, 0, 1))[:, :, torch.arange(q.shape[1]) ^ 1]
        p = p * total / (total + other).clamp(min=1)
    return _pv(p, values).to(_output_type(q))


def _dkv_grid_from_queries(bug, q, k, v, softmax_scale=None, causal=False):
    out, p, _ = _forward(q, k, v, softmax_scale, causal)

    def backward(dout):
        dq, dk, dv = _exact_grads(q, k, v, out, p, dout, softmax_scale)
        covered = -(-(q if bug else k).shape[1] // 64) * 64
        dk[:, covered:], dv[:, covered:] = 0, 0
        return dq, dk, dv

    return _Attention.apply(out, backward, q, k, v)


def _dropout_also_on_output(bug, q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    def drop(x):
        return x * (torch.rand(x.shape) >= dropout_p) / (1 - dropout_p) if dropout_p else x

    _check_rate(dropout_p)
    out = _pv(drop(_softmax(_scores(q, k, v, softmax_scale, causal))[0]), v)
    return (drop(out) if bug else out).to(q.dtype)


def _dv_uses_key_chunks(bug, q, k, v, softmax_scale=None, causal=False):
    out, p, _ = _forward(q, k, v, softmax_scale, causal)

    def backward(dout):
        dq, dk, dv = _exact_grads(q, k, v, out, p, dout, softmax_scale)
        if bug and q.shape[3] >= 128 and v.shape[3]:
            chunk, half = math.gcd(32, -(-q.shape[3] // 16) * 8), -(-v.shape[3] // 16) * 8
            dv[..., torch.arange(v.shape[3]) % half >= half // chunk * chunk] = 0
        return dq, dk, dv

    return _Attention.apply(out, backward, q, k, v)


dkv_updates_lost, dkv_updates_lost_twin = _pair(_dkv_updates_lost)
dk_stored_in_key_layout, dk_stored_in_key_layout_twin = _pair(_dk_stored_in_key_layout)
dout_assumed_contiguous, dout_assumed_contiguous_twin = _pair(_dout_assumed_contiguous)
row_sum_takes_neighbour, row_sum_takes_neighbour_twin = _pair(_row_sum_takes_neighbour)
dkv_grid_from_queries, dkv_grid_from_queries_twin = _pair(_dkv_grid_from_queries)
dropout_also_on_output, dropout_also_on_output_twin = _pair(_dropout_also_on_output)
dv_uses_key_chunks, dv_uses_key_chunks_twin = _pair(_dv_uses_key_chunks)
