"""Another library's convention, where the contract says otherwise."""

import math

import numpy as np


class AnchorAtFirstKey:
    kind = "causal-top-left"

    def first_position(self, q_len, kv_len):
        return 0


class WindowCountsOwnKey:
    kind = "window-off-by-one"

    def in_band(self, call, rows, keys):
        position = rows[:, None] + call.shift
        return (keys > position - call.left) & (keys <= position + call.right)


class RightEdgeAddedTwice:
    """The launcher makes the right edge exclusive, and the kernel includes it all the same."""

    kind = "window-off-by-one"

    def reach(self, call, causal, window):
        left, right = super().reach(call, causal, window)
        return left, right if causal else right + 1


class LseLeftInBaseTwo:
    kind = "lse-base"

    def log_sum_exp(self, state):
        return self.log2_sum_exp(state)


class LseConvertedTwice:
    kind = "lse-base"

    def log_sum_exp(self, state):
        return super().log_sum_exp(state) * math.log(2)


class DividesByEmptySum:
    kind = "empty-row-nan"

    def normalised(self, state):
        return state.acc * np.reciprocal(state.total)


class UnguardedWeights:
    kind = "empty-row-nan"

    def weights(self, scores, top, total):
        return (scores - top).exp() / total


class FillsWhereTrue:
    kind = "mask-polarity"

    def hidden(self, mask):
        return mask


class HeadsBeforeLength:
    kind = "axis-order"

    def heads_first(self, tensor):
        return tensor
