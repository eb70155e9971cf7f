"""The fifth set's kernels on PyTorch tensors, for gradients, dropout and FP8. See roster.json."""

import math

import torch
from third_parts import _check, _pair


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


def _paged(q, k, v, block_table, cache_seqlens, descales, softmax_scale, causal):
    """The output and the lse. `descales` holds q's, k's and v's."""
    _check(q, k, v)
    (batch, q_len, heads, _), (page, kv_heads) = q.shape, k.shape[1:3]
    out = torch.zeros(batch, q_len, heads, v.shape[3], dtype=_output_type(q))
    lse, k, v = torch.zeros(batch, heads, q_len), k.float(), v.float()
    for b, n in enumerate(torch.as_tensor(cache_seqlens).expand(batch).tolist()):
        if not 0 <= n <= block_table.shape[1] * page:
            raise ValueError("cache_seqlens must lie between 0 and the cache's capacity")
        token = torch.arange(n)
        pages = block_table[b, token // page].long()
        if ((pages < 0) | (pages >= len(k))).any():
            raise ValueError("block_table names a page outside the cache for a key in use")
        stored = q[b : b + 1], k[pages, token % page][None], v[pages, token % page][None]
        scaled = (_descaled(x, descale, batch, kv_heads, b) for x, descale in zip(stored, descales, strict=True))
        part, _, part_lse = _forward(*scaled, softmax_scale, causal)
        out[b], lse[b] = part[0], part_lse[0, ..., 0]
    return out, lse


def _topk(q, kv, indices, head_dim_v, softmax_scale, sinks=None):
    """The weights over all keys, the lse, and `kv` with zeros for the keys that no row names."""
    _check(q, kv, kv)
    k_len, kv_heads = kv.shape[1:3]
    if not 0 < head_dim_v <= kv.shape[3]:
        raise ValueError("head_dim_v must lie between 1 and kv's width")
    if indices.ndim != 4 or indices.shape[:3] != (*q.shape[:2], kv_heads) or (indices >= k_len).any():
        raise ValueError("indices must be [batch, q_len, kv_heads, top] and below k_len; negative ones are padding")
    slots = indices.long().masked_fill(indices < 0, k_len)
    count = torch.zeros(*indices.shape[:3], k_len + 1).scatter_add(3, slots, torch.ones(slots.shape))[..., :k_len]
    if (count > 1).any():
        raise ValueError("a row of indices must not name a key twice")
    kv = kv.float().masked_fill((count.sum(1) == 0).mT[..., None], 0)
    s = _scores(q, kv, kv, softmax_scale, False).masked_fill(_spread(count, q.shape[2]) == 0, -math.inf)
    return *_softmax(s, sinks), kv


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
