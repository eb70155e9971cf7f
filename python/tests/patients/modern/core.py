"""One sequence's attention with every option, in NumPy. `slips` names the faults that it is to have."""

from dataclasses import dataclass

import numpy as np

F32 = np.float32


def e4m3(x):
    step = np.exp2(np.maximum(np.floor(np.log2(np.maximum(np.abs(x), 1e-30))), -6) - 3)
    return np.clip(np.round(x / step) * step, -448, 448).astype(F32)


def truncated(x):
    """To the 13 bits of mantissa that an FP8 tensor core's accumulator has."""
    return (np.ascontiguousarray(x, F32).view(np.uint32) & 0xFFFFFC00).view(F32)


def heads_first(x, heads):
    """`[length, kv_heads, channels]` as f32, with a copy for each query head."""
    return np.repeat(x.astype(F32).swapaxes(0, 1), heads // x.shape[1], 0)


@dataclass
class Sequence:
    q: object
    k: object
    v: object
    slips: frozenset = frozenset()
    scale: float | None = None
    causal: bool = False
    window: tuple = (-1, -1)
    chunk: int = 0
    softcap: float = 0.0
    sinks: object = None
    # Booleans, `[heads or 1, q_len, kv_len]`.
    listed: object = True
    # What each weight is multiplied by under dropout.
    kept: object = 1.0
    splits: int = 1
    is_fp8: bool = False
    bias: object = 0.0

    def __post_init__(self):
        self.heads, self.kv_heads = self.q.shape[1], self.k.shape[1]
        self.q, self.k, self.v = (heads_first(x, self.heads) for x in (self.q, self.k, self.v))
        self.scale = F32(self.q.shape[2] ** -0.5 if self.scale is None else self.scale)

    def visible(self):
        q_len, kv_len = self.q.shape[1], self.k.shape[1]
        position, key = np.arange(q_len)[:, None] + kv_len - q_len, np.arange(kv_len)
        left, right = (1 << 30 if side is None or side < 0 else side for side in self.window)
        seen = (key >= position - left) & (key <= position + (0 if self.causal else right)) & self.listed
        return seen & (key // self.chunk == position // self.chunk) if self.chunk else seen

    def capped(self, scores):
        return F32(self.softcap) * np.tanh(scores / F32(self.softcap)) if self.softcap else scores

    def scores(self):
        scores = self.q @ self.k.mT * self.scale
        if "cap after mask" in self.slips:
            return self.capped(np.where(self.visible(), scores, -np.inf))
        if "cap before scale" in self.slips and self.scale:
            return np.where(self.visible(), self.capped(scores / self.scale) * self.scale, -np.inf)
        return np.where(self.visible(), self.capped(scores) + self.bias, -np.inf)

    def softmax(self):
        """The weights before they are divided, their sum with the sink's, and the LSE."""
        scores = self.scores()
        sinks = np.full(self.heads, -np.inf, F32) if self.sinks is None else np.asarray(self.sinks, F32)
        sinks = sinks[:, None, None] * (self.scale if "sink scaled" in self.slips and self.scale > 0 else 1)
        top = np.nan_to_num(np.maximum(scores.max(2, keepdims=True, initial=-np.inf), sinks), neginf=0)
        weights = np.exp(scores - top)
        counted = self.splits if "sink per split" in self.slips else 1
        total = weights.sum(2, keepdims=True) + counted * np.exp(sinks - top)
        return weights, np.maximum(total, 1e-37), (top + np.log(total))[..., 0]

    def forward(self):
        weights, total, lse = self.softmax()
        weights = weights * self.kept
        if self.is_fp8:
            gain = 1 if "weights unscaled" in self.slips else 256
            top = np.maximum(weights.max(2, keepdims=True, initial=0), 1e-30)
            weights = e4m3(weights / top * gain) / gain * top
        if "short accumulator" not in self.slips:
            return (weights @ self.v / total).swapaxes(0, 1), lse
        sums = np.zeros((*weights.shape[:2], self.v.shape[2]), F32)
        for at in range(0, weights.shape[2], 32):
            sums = truncated(sums + weights[..., at : at + 32] @ self.v[:, at : at + 32])
        return (sums / total).swapaxes(0, 1), lse

    def backward(self, dout):
        """dq, dk, dv and the sinks' gradient."""
        weights, total, _ = self.softmax()
        p, dout = weights / total, heads_first(dout, self.heads)
        dp = dout @ self.v.mT * self.kept
        delta = (p * dp).sum(2, keepdims=True)
        ds = p * (dp - delta) * self.scale
        if self.softcap and "no slope of the cap" not in self.slips:
            ds = ds * (1 - (self.capped(self.q @ self.k.mT * self.scale) / self.softcap) ** 2)
        by_kv_head = (ds.mT @ self.q, (p * self.kept).mT @ dout)
        dk, dv = (x.reshape(self.kv_heads, self.heads // self.kv_heads, *x.shape[1:]).sum(1) for x in by_kv_head)
        dsinks = -((1 - p.sum(2, keepdims=True)) * delta).sum((1, 2))
        dsinks = -dsinks if "sink's gradient negated" in self.slips else dsinks
        return *(x.swapaxes(0, 1) for x in (ds @ self.k, dk, dv)), dsinks


def listed(indices, kv_len, heads, slips=frozenset()):
    """`[q_len, kv_heads or 1, top]` as a mask. Any index outside the keys is none."""
    indices = np.maximum(indices, 0) if "none is key 0" in slips else indices
    if "stops at the first none" in slips:
        indices = np.where(np.minimum.accumulate(indices, 2) < 0, -1, indices)
    mask = np.zeros((*indices.shape[:2], kv_len + 1), bool)
    np.put_along_axis(mask, np.where((indices < 0) | (indices > kv_len), kv_len, indices), True, 2)
    return np.repeat(mask[..., :kv_len].swapaxes(0, 1), heads // indices.shape[1], 0)


def stacked(results):
    return tuple(np.stack(part) for part in zip(*results, strict=True))


def joined(results):
    """Packed sequences' outputs, and their LSE as `[heads, tokens]`."""
    outs, lses = zip(*results, strict=True)
    return np.concatenate(outs), np.concatenate(lses, 1)
