"""The tiled kernel behind other signatures, and with a backward pass."""

import numpy as np

from .tiled import F32, Tiled, padded


def sdpa(true_hides=False, **switches):
    kernel = Tiled(top_left=True, **switches)

    def attention(query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
        bias = attn_mask
        if bias is not None:
            bias = np.where(bias != true_hides, 0, kernel.sentinel) if bias.dtype == bool else bias
            bias = np.broadcast_to(bias.astype(F32), (*query.shape[:3], key.shape[2]))
        q, k, v = (x.transpose(0, 2, 1, 3) for x in (query, key, value))
        return kernel.run(q, k, v, scale, is_causal, (-1, -1), bias=bias)[0].transpose(0, 2, 1, 3)

    return attention


def heads_first(**switches):
    kernel = Tiled(**switches)

    def attention(q, k, v, softmax_scale=None, causal=False):
        return kernel(*(x.transpose(0, 2, 1, 3) for x in (q, k, v)), softmax_scale, causal).transpose(0, 2, 1, 3)

    return attention


def paged(pages=lambda table, sequence: table[sequence], counted=lambda length, size: length, **switches):
    kernel = Tiled(**switches)

    def attention(q, k_cache, v_cache, cache_seqlens=None, block_table=None, softmax_scale=None, causal=False):
        out = np.empty_like(q, order="C")
        for sequence, length in enumerate(cache_seqlens):
            k, v = (x[sequence : sequence + 1] for x in (k_cache, v_cache))
            if block_table is not None:
                k, v = (x[pages(block_table, sequence)].reshape(1, -1, *x.shape[2:]) for x in (k_cache, v_cache))
                length = counted(length, k_cache.shape[1])
            one = slice(sequence, sequence + 1)
            out[one] = kernel.run(q[one], k, v, softmax_scale, causal, (-1, -1), length=int(length))[0]
        return out

    return attention


def cached(key, what, **switches):
    """Keeps `what` from the first call that had the same `key`."""
    kernel, plans = Tiled(**switches), {}

    def attention(q, k, v, softmax_scale=None, causal=False):
        arguments = {"k": k.copy(), "softmax_scale": softmax_scale, "causal": causal}
        arguments[what] = plans.setdefault(key(q, k), arguments[what])
        return kernel(q, v=v, **arguments)

    return attention


def trainable(tile=64, masks_tail=True, reduce=lambda x: x.sum(2), group_first=False, **switches):
    kernel = Tiled(tile=tile, **switches)

    def attention(q, k, v, softmax_scale=None, causal=False):
        return kernel(q, k, v, softmax_scale, causal)

    def backward(dout, q, k, v, softmax_scale=None, causal=False):
        out, lse = kernel.run(q, k, v, softmax_scale, causal, (-1, -1))
        (batch, q_len, heads, dim), (kv_len, kv_heads) = q.shape, k.shape[1:3]
        scale = F32(dim**-0.5 if softmax_scale is None else softmax_scale)
        rows = -(-kv_len // tile) * tile
        k, v = (np.repeat(padded(x, rows), heads // kv_heads, 2) for x in (k, v))
        q, k, v, out, dout = (x.astype(F32).transpose(0, 2, 1, 3) for x in (q, k, v, out, dout))
        dq, dk, dv, delta = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v), (out * dout).sum(3, keepdims=True)
        for start in range(0, rows, tile):
            keys = np.arange(start, start + tile)
            seen = (keys < kv_len) | (not masks_tail)
            seen = seen & (keys <= np.arange(q_len)[:, None] + kv_len - q_len) if causal else seen
            p = np.where(seen, np.exp(q @ k[:, :, keys].swapaxes(2, 3) * scale - lse[..., None]), 0)
            ds = p * (dout @ v[:, :, keys].swapaxes(2, 3) - delta) * scale
            dq += ds @ k[:, :, keys]
            dk[:, :, keys], dv[:, :, keys] = ds.swapaxes(2, 3) @ q, p.swapaxes(2, 3) @ dout

        def by_kv_head(x):
            if group_first:
                return x.reshape(batch, heads // kv_heads, kv_heads, rows, dim).swapaxes(1, 2)
            return x.reshape(batch, kv_heads, heads // kv_heads, rows, dim)

        dk, dv = (reduce(by_kv_head(x))[:, :, :kv_len] for x in (dk, dv))
        return tuple(x.transpose(0, 2, 1, 3) for x in (dq, dk, dv))

    attention.backward = backward
    return attention
