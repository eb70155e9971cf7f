"""Reference attention in PyTorch, with the parts of its backward pass, descales, pages and top-k."""

import math

import torch
from pairing import _check


def _scale(q, softmax_scale):
    return q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale


def _spread(x, heads):
    """[batch, len, kv_heads, dim] as float32 [batch, heads, len, dim]."""
    return x.float().transpose(1, 2).repeat_interleave(heads // x.shape[2], 1)


def _qk(q, k):
    return q.float().transpose(1, 2) @ _spread(k, q.shape[2]).mT


def _pv(p, v):
    return (p @ _spread(v, p.shape[1])).transpose(1, 2).contiguous()


def _softmax(s, sinks=None):
    """The weights and the lse, which keeps its last axis. Masked scores are -inf."""
    if sinks is not None and sinks.shape != s.shape[1:2]:
        raise ValueError("sinks must be [heads]")
    sink = torch.tensor(-math.inf) if sinks is None else sinks.float()[:, None, None]
    s = torch.cat([s, sink.expand(*s.shape[:3], 1)], -1)
    top = s.detach().amax(-1, keepdim=True)
    top = top.masked_fill(top == -math.inf, 0)
    p = (s - top).exp()
    total = p.sum(-1, keepdim=True)
    return p[..., :-1] / total.masked_fill(total == 0, 1), top + total.detach().log()


def _scores(q, k, v, softmax_scale, causal):
    """Scaled and masked scores in float32, [batch, heads, q_len, k_len]."""
    if not q.ndim == k.ndim == v.ndim == 4 or len(q) != len(k):
        raise ValueError("q, k and v must be [batch, len, heads, dim], with one batch size")
    _check(q, k, v)
    s, q_len, k_len = _qk(q, k) * _scale(q, softmax_scale), q.shape[1], k.shape[1]
    return s.masked_fill(torch.ones(q_len, k_len, dtype=torch.bool).triu(k_len - q_len + 1), -math.inf) if causal else s


class _Attention(torch.autograd.Function):
    """Gives `out` in the first input's type, and `backward(dout)` as the inputs' gradients."""

    @staticmethod
    def forward(ctx, out, backward, *inputs):
        ctx.gradients, ctx.dtypes = backward, [x.dtype for x in inputs]
        return out.to(inputs[0].dtype, copy=True)

    @staticmethod
    def backward(ctx, dout):
        return None, None, *(g.to(dtype) for g, dtype in zip(ctx.gradients(dout), ctx.dtypes, strict=True))


def _grads(q, k, dout, p, ds, scale):
    """dq, dk and dv from the weights that met the values and the scores' gradient."""

    def per_key(weights, rows):
        each = weights.mT @ rows.float().transpose(1, 2)
        return each.unflatten(1, (k.shape[2], q.shape[2] // k.shape[2])).sum(2).transpose(1, 2).contiguous()

    return _pv(ds, k) * scale, per_key(ds, q) * scale, per_key(p, dout)


def _delta(out, dout):
    return (out * dout.float()).sum(-1).transpose(1, 2)[..., None]


@torch.no_grad()
def _forward(q, k, v, softmax_scale, causal):
    """The float32 output, the weights and the lse."""
    p, lse = _softmax(_scores(q, k, v, softmax_scale, causal))
    return _pv(p, v), p, lse


def _check_rate(dropout_p):
    if not 0 <= dropout_p < 1:
        raise ValueError("dropout_p must lie in [0, 1)")


def _descaled(x, descale, batch, kv_heads, b=None):
    """`x` in float32 times its descale; `b` names the sequence when `x` holds only one."""
    if descale is None:
        return x.float()
    if descale.shape != (batch, kv_heads):
        raise ValueError("descales must be [batch, kv_heads]")
    descale = descale.float() if b is None else descale[b : b + 1].float()
    return x.float() * descale.repeat_interleave(x.shape[2] // kv_heads, 1)[:, None, :, None]


def _output_type(q):
    return torch.bfloat16 if q.element_size() == 1 else q.dtype


def _cached(q, k, v, block_table, cache_seqlens, descales):
    """Each paged sequence's q, k and v, descaled, as a batch of one. `descales` holds q's, k's and v's."""
    if not q.ndim == k.ndim == v.ndim == 4 or block_table.ndim != 2 or len(block_table) != len(q):
        raise ValueError("q, k and v must have four axes, and block_table must be [batch, pages]")
    _check(q, k, v)
    batch, (page, kv_heads), k, v = len(q), k.shape[1:3], k.float(), v.float()
    for b, n in enumerate(torch.as_tensor(cache_seqlens).expand(batch).tolist()):
        if not 0 <= n <= block_table.shape[1] * page:
            raise ValueError("cache_seqlens must lie between 0 and the cache's capacity")
        token = torch.arange(n)
        pages = block_table[b, token // page].long()
        if ((pages < 0) | (pages >= len(k))).any():
            raise ValueError("block_table names a page outside the cache for a key in use")
        stored = q[b : b + 1], k[pages, token % page][None], v[pages, token % page][None]
        yield [_descaled(x, descale, batch, kv_heads, b) for x, descale in zip(stored, descales, strict=True)]


def _paged(q, k, v, block_table, cache_seqlens, descales, softmax_scale, causal):
    """The output and the lse."""
    batch, q_len, heads, _ = q.shape
    out, lse = torch.zeros(batch, q_len, heads, v.shape[3], dtype=_output_type(q)), torch.zeros(batch, heads, q_len)
    for b, scaled in enumerate(_cached(q, k, v, block_table, cache_seqlens, descales)):
        part, _, part_lse = _forward(*scaled, softmax_scale, causal)
        out[b], lse[b] = part[0], part_lse[0, ..., 0]
    return out, lse


def _counts(indices, k_len):
    """How often each row names each key, [batch, q_len, kv_heads, k_len]."""
    slots = indices.long().masked_fill(indices < 0, k_len)
    return torch.zeros(*indices.shape[:3], k_len + 1).scatter_add(3, slots, torch.ones(slots.shape))[..., :k_len]


def _topk(q, kv, indices, head_dim_v, softmax_scale, sinks=None):
    """The weights over all keys, the lse, and `kv` with zeros for the keys that no row names."""
    _check(q, kv, kv)
    k_len, kv_heads = kv.shape[1:3]
    if not 0 < head_dim_v <= kv.shape[3]:
        raise ValueError("head_dim_v must lie between 1 and kv's width")
    if indices.ndim != 4 or indices.shape[:3] != (*q.shape[:2], kv_heads) or (indices >= k_len).any():
        raise ValueError("indices must be [batch, q_len, kv_heads, top] and below k_len; negative ones are padding")
    count = _counts(indices, k_len)
    if (count > 1).any():
        raise ValueError("a row of indices must not name a key twice")
    kv = kv.float().masked_fill((count.sum(1) == 0).mT[..., None], 0)
    s = _scores(q, kv, kv, softmax_scale, False).masked_fill(_spread(count, q.shape[2]) == 0, -math.inf)
    return *_softmax(s, sinks), kv


def _descaled_all(q, k, v, descales):
    """A dense call's q, k and v in float32, descaled."""
    _check(q, k, v)
    return [_descaled(x, descale, len(q), k.shape[2]) for x, descale in zip((q, k, v), descales, strict=True)]


def _exact_grads(q, k, v, out, p, dout, softmax_scale):
    return _grads(q, k, dout, p, p * (_qk(dout, v) - _delta(out, dout)), _scale(q, softmax_scale))


def _topk_scattering(q, kv, indices, head_dim_v, softmax_scale, scattered):
    """Top-k attention whose dkv takes only the terms in `scattered()`, a mask shaped as `_counts` is."""
    with torch.no_grad():
        p, _, keys = _topk(q, kv, indices, head_dim_v, softmax_scale)
        out, scale = _pv(p, keys[..., :head_dim_v]), _scale(q, softmax_scale)

    def backward(dout):
        ds, kept = p * (_qk(dout, keys[..., :head_dim_v]) - _delta(out, dout)), _spread(scattered(), q.shape[2])
        _, dkv, dv = _grads(q, keys, dout, p * kept, ds * kept, scale)
        dkv[..., :head_dim_v] += dv
        return _pv(ds, keys) * scale, dkv

    return _Attention.apply(out, backward, q, kv)


def _topk_adding(q, kv, indices, head_dim_v, softmax_scale, stray):
    """Top-k attention with `stray()`, unless that is None, added to dq and dkv."""
    out = _topk_scattering(q, kv, indices, head_dim_v, softmax_scale, lambda: _counts(indices, kv.shape[1]))
    return out if stray is None else out + _Attention.apply(torch.zeros(out.shape), lambda _: stray(), q, kv)


def _subnormals_rounded(x):
    """float32 `x` with the entries below e4m3's smallest normal number rounded as e4m3 rounds them."""
    return torch.where(x.abs() < 2**-6, (x * 2**9).round() / 2**9, x)
