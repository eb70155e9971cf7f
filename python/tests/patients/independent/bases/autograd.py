"""PyTorch kernels with a backward pass, under the `sdpa` and `flash_attn` contracts."""

import functools
import importlib
import math

import numpy as np

from .sdpa import check_grouping
from .steps import Launcher


class LazyTorch:
    """Importing PyTorch takes seconds, and the NumPy kernels do not need it."""

    def __getattr__(self, name):
        return getattr(importlib.import_module("torch"), name)


torch = LazyTorch()


@functools.cache
def attention_function():
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, kernel, call, q, k, v):
            out, top, total = kernel.forward_pass(call, q, k, v)
            ctx.kernel, ctx.call = kernel, call
            ctx.save_for_backward(q, k, v, out, top, total)
            lse = (top + total.log())[..., 0]
            ctx.mark_non_differentiable(lse)
            return out.to(q.dtype), lse

        @staticmethod
        def backward(ctx, dout, _):
            return None, None, *ctx.kernel.backward_pass(ctx.call, dout.float(), *ctx.saved_tensors)

    return Attention


class TorchTiles(Launcher):
    """Two passes over the keys: the first finds each row's maximum and sum online, the second weighs the values."""

    arrays = "torch"

    def load(self, call, tensor, key):
        tile = tensor[:, :, key : key + self.block_k].float()[:, torch.from_numpy(call.kv_head)]
        return torch.nn.functional.pad(tile, (0, 0, 0, self.block_k - tile.shape[2]))

    def load_v(self, call, v, key):
        return self.load(call, v, key)

    def dot(self, q, k):
        return q.float() @ k.mT

    def hidden(self, mask):
        return ~mask

    def scores(self, call, q, k, key, visible):
        scores = self.dot(q, k) * call.scale
        if call.mask is not None:
            mask = call.mask.expand(*q.shape[:3], call.kv_len)[..., key : key + self.block_k]
            real = scores[..., : mask.shape[3]]
            if mask.dtype == torch.bool:
                real.masked_fill_(self.hidden(mask), -math.inf)
            else:
                real += mask
        shown = visible(call, np.arange(call.q_len), np.arange(key, key + self.block_k))
        return scores.masked_fill(torch.from_numpy(~shown), -math.inf)

    def tiles(self, call, q, k, visible):
        for key in () if self.is_empty(call) else self.key_tiles(call, np.arange(call.q_len)):
            k_tile = self.load(call, k, key)
            yield key, k_tile, self.scores(call, q, k_tile, key, visible)

    def weights(self, scores, top, total):
        return (scores - top.nan_to_num(math.nan, neginf=0)).exp() / total.masked_fill(total == 0, 1)

    def forward_pass(self, call, q, k, v):
        total = torch.zeros(*q.shape[:3], 1)
        top = total - math.inf
        for _, _, scores in self.tiles(call, q, k, self.visible):
            before, top = top, top.maximum(scores.amax(-1, keepdim=True))
            base = top.nan_to_num(math.nan, neginf=0)
            total = total * (before - base).exp() + (scores - base).exp().sum(-1, keepdim=True)
        out = torch.zeros(*q.shape[:3], v.shape[3])
        for key, _, scores in self.tiles(call, q, k, self.visible):
            out += self.weights(scores, top, total).to(v.dtype).float() @ self.load_v(call, v, key)
        return out, top, total

    def visible_in_backward(self, call, rows, keys):
        return self.visible(call, rows, keys)

    def sum_groups(self, call, per_head):
        return per_head.unflatten(1, (call.kv_heads, -1)).sum(2)

    def backward_pass(self, call, dout, q, k, v, out, top, total):
        dq, dk, dv = (torch.zeros(tensor.shape) for tensor in (q, k, v))
        delta = (dout * out).sum(-1, keepdim=True)
        for key, k_tile, scores in self.tiles(call, q, k, self.visible_in_backward):
            weights = self.weights(scores, top, total)
            dscores = weights * (dout @ self.load_v(call, v, key).mT - delta) * call.scale
            dq += dscores @ k_tile
            count = min(self.block_k, call.kv_len - key)
            dk[:, :, key : key + count] = self.sum_groups(call, dscores.mT @ q.float())[:, :, :count]
            dv[:, :, key : key + count] = self.sum_groups(call, weights.mT @ dout)[:, :, :count]
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)


class TorchSdpa(TorchTiles):
    contract = "sdpa"

    def __call__(self, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
        check_grouping(query, key, enable_gqa)
        if attn_mask is not None and attn_mask.requires_grad:
            raise NotImplementedError("the gradient of attn_mask is not supported")
        call = self.plan(query.shape, *key.shape[1:3], scale, is_causal, dropout_p=dropout_p, mask=attn_mask)
        return attention_function().apply(self, call, query, key, value)[0]


class TorchFlash(TorchTiles):
    contract = "flash_attn"

    def __call__(
        self, q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), return_attn_probs=False
    ):
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        call = self.plan(q.shape, *k.shape[1:3], softmax_scale, causal, window_size, dropout_p, mask=None)
        out, lse = attention_function().apply(self, call, q, k, v)
        out = out.transpose(1, 2).contiguous()
        return (out, lse, None) if return_attn_probs else out
