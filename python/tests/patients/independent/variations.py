"""Legitimate ways in which kernels differ."""

import math

import numpy as np

from .bases.steps import LOG2E


class BaseTwo:
    exp = np.exp2

    def step(self, state, scores, visible, v):
        super().step(state, scores * LOG2E, visible, v)

    def log2_sum_exp(self, state):
        return np.where(state.seen, state.top + np.log2(state.total), self.empty_lse)[..., 0]

    def log_sum_exp(self, state):
        return self.log2_sum_exp(state) * math.log(2)


class LazyRescale:
    """Moves the maximum only when a tile exceeds it by more than `slack`."""

    slack = 8.0

    def next_top(self, top, tile_top):
        return np.where(tile_top - top > self.slack, tile_top, top)


class F16Weights:
    def weigh(self, weights, v):
        return super().weigh(weights.astype(np.float16).astype(np.float32), v)


class Bf16Weights:
    def weigh(self, weights, v):
        bits = weights.view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
        return super().weigh(rounded.view(np.float32), v)


class ReversedKeys:
    def key_tiles(self, call, rows):
        return super().key_tiles(call, rows)[::-1]


class ShuffledKeys:
    def key_tiles(self, call, rows):
        return np.random.default_rng(rows[0]).permutation(super().key_tiles(call, rows)).tolist()


class ScaleFoldedIntoQ:
    def scaled_dot(self, call, q, k):
        return self.dot(q * call.scale, k)


class AtomicMerge:
    """Splits are added up in the order in which they finish, so the last bit differs from run to run."""

    def splits(self, call):
        splits = super().splits(call)
        return [splits[index] for index in np.random.default_rng().permutation(len(splits))]


class FewHeadDims:
    def prepare(self, q, k, v, *options):
        if q.shape[3] not in (16, 32, 64, 128) or v.shape[3] != q.shape[3]:
            raise AssertionError("head_dim must be 16, 32, 64 or 128, and the same for q, k and v")
        return super().prepare(q, k, v, *options)


class FewOptions:
    def prepare(self, *arguments):
        call = super().prepare(*arguments)
        if call.cap or call.slopes is not None or call.left != math.inf or call.right not in (0, math.inf):
            raise NotImplementedError("softcap, alibi_slopes and window_size are not supported")
        if call.head_dim % 8:
            raise ValueError(f"head_dim must be a multiple of 8, not {call.head_dim}")
        return call
