"""Right numbers in wrong places."""

import numpy as np

from ..bases.pointers import element_strides
from ..bases.steps import round_up, zero_padded


class ValueBlocksTransposed:
    """A matrix load without its transpose flag."""

    kind = "v-tile-transposed"

    def load_v(self, call, keys):
        v, side = super().load_v(call, keys), self.fragment
        padded = zero_padded(v, len(keys), round_up(v.shape[-1], side))
        blocks = padded.reshape(*v.shape[:-2], len(keys) // side, side, -1, side)
        return blocks.swapaxes(-1, -3).reshape(padded.shape)[..., : v.shape[-1]]


class WeightRegistersExchanged:
    """The second and third of the four 8 x 8 registers in a 16 x 16 operand trade places."""

    kind = "p-fragment-permuted"

    def weigh(self, weights, v):
        registers = weights.reshape(*weights.shape[:-2], -1, 2, 8, self.block_k // 16, 2, 8)
        return super().weigh(registers.swapaxes(-2, -5).reshape(weights.shape), v)


class WeightPairsPackedBackwards:
    kind = "p-fragment-permuted"

    def weigh(self, weights, v):
        return super().weigh(weights[..., np.arange(self.block_k) ^ 1], v)


class ThreadRowsStoredAdjacent:
    """A thread holds rows r and r + 8 of a fragment, and stores them as 2r and 2r + 1."""

    kind = "output-permuted"

    def store(self, target, tile):
        fragments = tile.reshape(*tile.shape[:2], -1, 2, 8, tile.shape[3])
        super().store(target, fragments.swapaxes(3, 4).reshape(tile.shape))


class OutputReshapedNotTransposed:
    kind = "output-permuted"

    def output_view(self, out):
        return out.reshape(self.heads_first(out).shape)


class HeadModulo:
    kind = "gqa-head-map"

    def head_map(self, heads, kv_heads):
        return np.arange(heads) % kv_heads


class HeadOverKvCount:
    kind = "gqa-head-map"

    def head_map(self, heads, kv_heads):
        if heads == kv_heads:
            return np.arange(heads)
        return np.minimum(np.arange(heads) // kv_heads, kv_heads - 1)


class AssumesDense:
    kind = "strides-ignored"

    def strides(self, tensor):
        _, heads, length, channels = tensor.shape
        return [length * heads * channels, channels, heads * channels, 1]


class ValuesTakeKeyStrides:
    kind = "strides-ignored"

    def prepare(self, q, k, v, *options):
        if k.shape != v.shape:
            raise ValueError("k and v must have the same shape")
        return super().prepare(q, k, v, *options)

    def load_v(self, call, keys):
        return self.load(call.v, call.kv_head, keys, element_strides(call.k))
