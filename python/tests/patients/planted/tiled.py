"""One tiled kernel in NumPy, with a switch at each place where an author could slip."""

import itertools
import os
import signal
import time
from dataclasses import dataclass

import numpy as np

F32 = np.float32
LOG2_E = F32(np.log2(np.e))
# Seeded, so that a test of a race is none itself.
CHANCE = np.random.default_rng(0)


def to_bf16(x):
    bits = np.ascontiguousarray(x, F32).view(np.uint32)
    return np.where(np.isfinite(x), ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(F32), x)


def to_f16(x):
    return x.astype(np.float16).astype(F32)


def same(x):
    return x


def padded(x, rows):
    return np.concatenate([x, np.zeros((len(x), rows - x.shape[1], *x.shape[2:]), x.dtype)], 1)


def owner(x):
    """The flat array that `x` is a view of, and where in it `x` starts."""
    root = x
    while isinstance(root.base, np.ndarray):
        root = root.base
    return root.reshape(-1), (x.ctypes.data - root.ctypes.data) // x.itemsize


def gather(x, shape, strides, wrap=same):
    """What loads at these strides, in elements, get from the memory of `x`. Outside its allocation they get zeros."""
    memory, start = owner(x)
    offsets = sum(np.arange(size).reshape(-1, *[1] * (3 - axis)) * strides[axis] for axis, size in enumerate(shape))
    at = start + wrap(offsets)
    return np.where((at >= 0) & (at < memory.size), memory[np.clip(at, 0, memory.size - 1)], 0).astype(x.dtype)


def element_strides(x):
    return [stride // x.itemsize for stride in x.strides]


@dataclass
class Tiled:
    """Called as `flash_attn_func`. With no argument it is right."""

    tile: int = 64
    q_tile: int = 128
    # Legitimate differences.
    base2: bool = False
    splits: int = 1
    lazy: float = 0.0
    round_weights: object = same
    order: object = same
    head_dims: tuple = ()
    # Loading.
    load: object = same
    load_kv: object = same
    kv_head: object = lambda head, heads, kv_heads: head // (heads // kv_heads)
    channels: object = same
    overread: str = ""
    # Scores.
    default_scale: object = lambda dim: dim**-0.5
    uses_scale: bool = True
    round_scores: object = same
    bias_factor: object = lambda scale: 1.0
    # Masks.
    top_left: bool = False
    slip: tuple = (0, 0)
    sentinel: float = -np.inf
    masks_tail: bool = True
    masks_when: object = lambda q_len, kv_len, dim: True
    last_tile: object = None
    # The online softmax.
    start: float = -np.inf
    maximum: object = np.maximum
    guards_max: bool = True
    guards_sum: bool = True
    rescales: tuple = (True, True)
    arrange_p: object = same
    arrange_v: object = same
    round_sums: object = same
    fresh: object = np.zeros
    merge: object = lambda m, total: np.exp(m - np.nan_to_num(m.max(0), neginf=0)) * total
    lse_factor: float = 1.0
    # Storing.
    stored_rows: object = same
    stored_heads: object = same
    arrange_out: object = same
    before: object = lambda kernel, q, k, v: None
    loses_tile: float = 0.0

    def __call__(
        self, q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, return_attn_probs=False
    ):
        out, lse = self.run(q, k, v, softmax_scale, causal, window_size, softcap)
        return (out, lse, None) if return_attn_probs else out

    def run(self, q, k, v, scale, causal, window, softcap=0.0, bias=None, length=None):
        if self.head_dims and q.shape[3] not in self.head_dims:
            raise ValueError(f"head_dim must be one of {self.head_dims}")
        self.before(self, q, k, v)
        (batch, q_len, heads, dim), kv_len = q.shape, k.shape[1] if length is None else length
        scale = self.default_scale(dim) if scale is None or not self.uses_scale else scale
        k, v = (self.whole_tiles(self.load_kv(self.load(x)), kv_len, name) for x, name in ((k, "k"), (v, "v")))
        sources = [self.kv_head(head, heads, k.shape[2]) for head in range(heads)]
        out, lse = np.empty((batch, q_len, heads, v.shape[3]), q.dtype), np.zeros((batch, heads, q_len), F32)
        q, k, v = (x.astype(F32).transpose(0, 2, 1, 3) for x in (self.load(q), k[:, :, sources], v[:, :, sources]))
        left, right = (side if side >= 0 else 1 << 30 for side in (window[0], 0 if causal else window[1]))
        if not self.masks_when(q_len, kv_len, dim):
            left, right, bias = 1 << 30, 1 << 30, None

        for first in range(0, self.stored_rows(q_len), self.q_tile):
            rows = np.arange(first, min(first + self.q_tile, q_len))
            position = rows[:, None] + (0 if self.top_left else kv_len - q_len)
            end = min(kv_len, position.max() + right + self.slip[1] + 1)
            end = self.last_tile(end, rows, causal) if self.last_tile else end

            def scores(keys, rows=rows, position=position):
                kept = self.channels(dim)
                s = self.round_scores(q[:, :, rows, :kept] @ k[:, :, keys, :kept].swapaxes(2, 3)) * F32(scale)
                s = F32(softcap) * np.tanh(s / F32(softcap)) if softcap else s
                if bias is not None:
                    s = s + bias[:, :, rows][..., np.minimum(keys, kv_len - 1)] * F32(self.bias_factor(scale))
                seen = (keys >= position - left - self.slip[0]) & (keys <= position + right + self.slip[1])
                s = np.where(seen, s, F32(self.sentinel))
                return np.where(keys < kv_len, s, F32(-np.inf)) if self.masks_tail else s

            starts = list(range(0, max(end, 0), self.tile))
            each = max(1, -(-len(starts) // self.splits))
            shape = (batch, heads, len(rows), v.shape[3])
            parts = [
                self.stream(scores, v, starts[at : at + each], shape) for at in range(0, max(len(starts), 1), each)
            ]
            o, m, total = (np.stack(part) for part in zip(*parts, strict=True))
            top = np.nan_to_num(m.max(0), neginf=0)
            shares = self.merge(m, total) if len(parts) > 1 else np.ones_like(total)
            o = (o * shares[..., None]).sum(0) / np.maximum(shares.sum(0), 1e-37)[..., None]
            stored = self.stored_heads(heads)
            out[:, rows, :stored] = self.arrange_out(o).transpose(0, 2, 1, 3)[:, :, :stored]
            lse[:, :, rows] = (top + np.log((np.exp(m - top) * total).sum(0))) * self.lse_factor
        return out, lse

    def whole_tiles(self, x, length, name):
        rows = -(-length // self.tile) * self.tile
        if name in self.overread:
            return gather(x, (len(x), rows, *x.shape[2:]), element_strides(x))
        return padded(x[:, :length], rows)

    def stream(self, scores, v, starts, shape):
        """The normalised output of some tiles, with its maximum and its sum."""
        exp = (lambda x: np.exp2(x * LOG2_E)) if self.base2 else np.exp
        m, total, acc = np.full(shape[:3], self.start, F32), np.zeros(shape[:3], F32), self.fresh(shape, F32)
        for start in self.order(starts):
            keys = np.arange(start, start + self.tile)
            s = scores(keys)
            new = self.maximum(m, s.max(3))
            new = np.where(new > m + self.lazy, new, m) if self.lazy else new
            safe = np.where(np.isneginf(new), F32(0), new) if self.guards_max else new
            p, alpha = self.round_weights(exp(s - safe[..., None])), exp(m - safe)
            total = (total * alpha if self.rescales[1] else total) + p.sum(3)
            acc = acc * alpha[..., None] if self.rescales[0] else acc
            if self.loses_tile and start and CHANCE.random() < self.loses_tile:
                keys = keys - self.tile
            acc, m = self.round_sums(acc + self.arrange_p(p) @ self.arrange_v(v[:, :, keys])), new
        return acc / (np.where(total > 0, total, F32(1)) if self.guards_sum else total)[..., None], m, total


def blocks_transposed(size):
    """Transposes each whole block of the last two axes."""

    def arrange(x):
        x = x.copy()
        for row, column in itertools.product(*(range(0, n - size + 1, size) for n in x.shape[-2:])):
            block = x[..., row : row + size, column : column + size]
            block[...] = block.swapaxes(-1, -2).copy()
        return x

    return arrange


def reindexed(axis, source):
    """Takes index `source(i)` in place of `i`, where there is one."""

    def arrange(x):
        index = np.arange(x.shape[axis])
        return np.take(x, np.where(source(index) < len(index), source(index), index), axis)

    return arrange


def as_if_dense(x):
    return gather(x, x.shape, element_strides(np.empty(x.shape, x.dtype)))


def as_if_unit_stride(x):
    return gather(x, x.shape, [*element_strides(x)[:3], 1])


def with_offsets_of(dtype):
    return lambda x: gather(x, x.shape, element_strides(x), lambda offsets: offsets.astype(dtype).astype(np.int64))


def scale_q_in_place(kernel, q, k, v):
    q *= 2
    kernel.load = lambda x: x / 2 if x is q else x


def store_past_v(kernel, q, k, v):
    memory, start = owner(v)
    end = start + sum((size - 1) * stride for size, stride in zip(v.shape, element_strides(v), strict=True)) + 1
    if v.size and v.shape[1] % kernel.tile:
        memory[end : end + 16] = 7


def when(test, action):
    return lambda kernel, q, k, v: action() if test(q.shape[1], k.shape[1], q.shape[3]) else None


def segfault():
    os.kill(os.getpid(), signal.SIGSEGV)


def hang():
    while True:
        time.sleep(1)
