"""Mistakes in masks, loop bounds and tails."""

import math

import numpy as np

from ..bases.steps import zero_padded


class FiniteFill:
    kind = "mask-finite-sentinel"

    def hide(self, scores, visible):
        return np.where(visible, scores, self.sentinel)


class FinitePenalty:
    kind = "mask-finite-sentinel"

    def hide(self, scores, visible):
        return np.where(visible, scores, scores + self.sentinel)


class UnguardedTop:
    kind = "masked-tile-nan"

    def subtrahend(self, top):
        return top


class EvenPathHasNoBand:
    """The fast path for whole tiles leaves out the bounds check, and the band with it."""

    kind = "mask-dropped"

    def reach(self, call, causal, window):
        if call.q_len % self.block_q == 0 and call.kv_len % self.block_k == 0:
            return math.inf, math.inf
        return super().reach(call, causal, window)


class ShortQueryPathHasNoMask:
    kind = "mask-dropped"

    def expand_mask(self, call, mask):
        return super().expand_mask(call, mask if call.q_len > 8 else None)


class PaddingCounts:
    kind = "tail-keys-unmasked"

    def exists(self, call, keys):
        return keys >= 0


class LoopEndsAtRowIndex:
    """The mask is anchored at the last key, but the loop's bound is not."""

    kind = "tile-range-short"

    def key_end(self, call, rows):
        return min(call.kv_len, rows[-1] + call.right + 1)


class PartialSplitLost:
    kind = "tile-range-short"

    def splits(self, call):
        splits = super().splits(call)
        return splits[: max(1, sum(map(len, splits)) // self.tiles_per_split)]


class FixedChannelBlock:
    kind = "head-dim-truncated"

    def load(self, tensor, heads, rows):
        return zero_padded(super().load(tensor[..., : self.block_d], heads, rows), len(rows), tensor.shape[3])


class PartialChannelStepLost:
    kind = "head-dim-truncated"

    def dot(self, q, k):
        channels = max(1, q.shape[-1] // self.block_d) * self.block_d
        return super().dot(q[..., :channels], k[..., :channels])


class GridRoundedDown:
    kind = "output-unwritten"

    def query_tiles(self, call):
        return super().query_tiles(call)[: max(1, call.q_len // self.block_q)]


class GridForgetsBatch:
    """The grid has a program for each head, where it needs one for each head of each batch entry."""

    kind = "output-unwritten"

    def store(self, target, tile):
        super().store(target[:1], tile[:1])
