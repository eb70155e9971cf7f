"""Mistakes in the scale, the running maximum and the width of the arithmetic."""

import numpy as np


class ScaleFromPaddedDim:
    kind = "scale-wrong-default"

    def default_scale(self, head_dim):
        return (1 << (head_dim - 1).bit_length()) ** -0.5


class ScaleWithoutRoot:
    kind = "scale-wrong-default"

    def default_scale(self, head_dim):
        return 1 / head_dim


class ScaleNotPassedOn:
    kind = "scale-arg-ignored"

    def scale(self, given, head_dim):
        return self.default_scale(head_dim)


class BiasBeforeScale:
    kind = "bias-scaled"

    def biased_scores(self, call, q, k, bias):
        return (self.dot(q, k) + bias) * call.scale


class AlibiInRawUnits:
    kind = "bias-scaled"

    def alibi(self, call, rows, keys):
        return super().alibi(call, rows, keys) * call.scale


class FiniteFirstTop:
    kind = "max-init-finite"
    first_top = 0.0

    def start(self, rows, value_dim):
        state = super().start(rows, value_dim)
        state.top[...] = self.first_top
        return state


class FixedOffset(FiniteFirstTop):
    kind = "no-max-subtraction"

    def next_top(self, top, tile_top):
        return top


class TopOfTileAlone:
    kind = "max-not-running"

    def next_top(self, top, tile_top):
        return np.where(tile_top == -np.inf, top, tile_top)


class OutputNotRescaled:
    kind = "no-rescale"

    def accumulate(self, state, decay, weights, v):
        state.acc += self.weigh(weights, v)
        state.total = state.total * decay + weights.sum(-1, keepdims=True)


class NothingRescaled:
    kind = "no-rescale"

    def accumulate(self, state, decay, weights, v):
        super().accumulate(state, 1, weights, v)


class F16Scores:
    kind = "score-low-precision"

    def dot(self, q, k):
        return super().dot(q, k).astype(np.float16).astype(np.float32)


class ScoresInInputType:
    kind = "score-low-precision"

    def dot(self, q, k):
        return super().dot(q, k).to(q.dtype).float()


class F16Accumulator:
    kind = "accumulator-low-precision"

    def accumulate(self, state, decay, weights, v):
        super().accumulate(state, decay, weights, v)
        state.acc = state.acc.astype(np.float16).astype(np.float32)
