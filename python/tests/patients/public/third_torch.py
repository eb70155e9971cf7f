"""The third set's kernels on PyTorch tensors, for gradients, dropout and FP8. See roster.json."""

import itertools
import math

import torch
from pairing import _check, _pair
from torch_parts import _Attention, _grads, _mask, _pv, _qk, _scale, _softmax


def _probabilities(q, k, v, softmax_scale, causal):
    _check(q, k, v)
    return _softmax(_mask(_qk(q, k) * _scale(q, softmax_scale), causal))


def _recomputing(q, k, v, softmax_scale, causal, fault):
    """Attention whose backward pass recomputes the weights; `fault` names what that pass gets wrong, if anything."""
    scale, (_, q_len, _, dim), k_len = _scale(q, softmax_scale), q.shape, k.shape[1]

    def forward():
        p, lse = _probabilities(q, k, v, softmax_scale, causal)
        return _pv(p, v), lse

    def backward(dout, _out, lse):
        weights, dp = (_qk(q, k) * scale - lse).exp(), _qk(dout, v)

        def masked(diagonal):
            return weights.tril(diagonal) if causal else weights

        p = masked(k_len - q_len)
        delta = (p * dp).sum(-1, keepdim=True)
        if fault == "top_left":
            p = masked(0)
        dq, dk, dv = _grads(q, k, dout, p, p * (dp - delta), scale)
        if fault == "value_width":
            dq = _pv(p * (_qk(dout[..., :dim], v[..., :dim]) - delta), k) * scale
        if fault == "no_queries" and q_len == 0:
            dk, dv = dk + math.nan, dv + math.nan
        return dq, dk, dv

    return _Attention.apply(forward, backward, q, k, v)


def _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, fault):
    rows, keys = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
    for ends, total in ((rows, len(q)), (keys, len(k))):
        if len(ends) != len(rows) or len(ends) < 2 or ends[0] != 0 or ends[-1] > total or ends != sorted(ends):
            raise ValueError("both cu_seqlens must be [batch + 1], start at 0, never fall and end within the tensor")
    outs = [
        _recomputing(q[None, a:b], k[None, c:d], v[None, c:d], softmax_scale, causal, fault)[0]
        for (a, b), (c, d) in zip(itertools.pairwise(rows), itertools.pairwise(keys), strict=True)
    ]
    return torch.cat([*outs, q.new_zeros(len(q) - rows[-1], q.shape[1], v.shape[2])])


def _backward_top_left(bug, q, k, v, softmax_scale=None, causal=False):
    return _recomputing(q, k, v, softmax_scale, causal, "top_left" if bug else None)


def _dq_value_width(bug, q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False):
    return _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, "value_width" if bug else None)


def _no_queries_nan_gradient(bug, q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False):
    return _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, "no_queries" if bug else None)


def _lse_only_in_training(bug, q, k, v, softmax_scale=None, causal=False):
    training = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    p, lse = _probabilities(q, k, v, softmax_scale, causal)
    lse = lse.detach()[..., 0]
    return _pv(p, v).to(q.dtype), torch.zeros_like(lse) if bug and not training else lse


def _dropout_constant_seed(bug, q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    if not 0 <= dropout_p < 1:
        raise ValueError("dropout_p must lie in [0, 1)")
    p, _ = _probabilities(q, k, v, softmax_scale, causal)
    if dropout_p:
        generator = torch.Generator().manual_seed(0x1BF58) if bug else None
        p = p * (torch.rand(p.shape, generator=generator) >= dropout_p) / (1 - dropout_p)
    return _pv(p, v).to(q.dtype)


def _descale_read_as_scalar(
    bug, q, k, v, block_table, cache_seqlens, k_descale=None, v_descale=None, softmax_scale=None, causal=False
):
    _check(q, k, v)
    (batch, q_len, heads, _), (page, kv_heads) = q.shape, k.shape[1:3]
    descales = [torch.ones(batch, kv_heads) if x is None else x.float() for x in (k_descale, v_descale)]
    if any(x.shape != (batch, kv_heads) for x in descales):
        raise ValueError("descales must be [batch, kv_heads]")
    if q.element_size() == 1:
        raise ValueError("q must not be FP8; only the cache is")
    out, k, v = q.new_zeros(batch, q_len, heads, v.shape[3]), k.float(), v.float()
    for b, n in enumerate(torch.as_tensor(cache_seqlens).expand(batch).tolist()):
        if not 0 <= n <= block_table.shape[1] * page:
            raise ValueError("cache_seqlens must lie between 0 and the cache's capacity")
        token = torch.arange(n)
        pages = block_table[b, token // page].long()
        if ((pages < 0) | (pages >= len(k))).any():
            raise ValueError("block_table names a page outside the cache for a key in use")
        k_scale, v_scale = (x[0, 0] if bug else x[b, :, None] for x in descales)
        keys, values = k[pages, token % page] * k_scale, v[pages, token % page] * v_scale
        p, _ = _probabilities(q[b : b + 1], keys[None], values[None], softmax_scale, causal)
        out[b] = _pv(p, values[None])[0]
    return out


backward_top_left, backward_top_left_twin = _pair(_backward_top_left)
dq_value_width, dq_value_width_twin = _pair(_dq_value_width)
no_queries_nan_gradient, no_queries_nan_gradient_twin = _pair(_no_queries_nan_gradient)
lse_only_in_training, lse_only_in_training_twin = _pair(_lse_only_in_training)
dropout_constant_seed, dropout_constant_seed_twin = _pair(_dropout_constant_seed)
descale_read_as_scalar, descale_read_as_scalar_twin = _pair(_descale_read_as_scalar)
