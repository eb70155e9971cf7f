"""Mistakes in merging splits and in finding pages."""

import numpy as np


class SplitsWeighedByTopAlone:
    """Each split's output is already divided by its sum, and the merge does not put the sum back."""

    kind = "split-merge-wrong"

    def share(self, parts, top):
        return self.exp(parts.top - top)

    def merge(self, parts):
        state = super().merge(parts)
        shares = self.share(parts, self.subtrahend(state.top))
        state.acc = (self.normalised(parts) * shares).sum(0) / shares.sum(0) * state.total
        return state


class SplitsWeighedInWrongBase(SplitsWeighedByTopAlone):
    def share(self, parts, top):
        return np.exp2(parts.top - top + np.log(parts.total))


class OneLookUpPerTile:
    """Takes the pages of a tile to follow each other in the pool."""

    kind = "page-table-wrong"

    def pages(self, call, keys):
        onward = keys // call.page_size - keys[:1] // call.page_size
        return (super().pages(call, keys[:1]) + onward) % len(call.k)


class TableRowFromOwnLength:
    """Steps through the table by the sequence's number of pages instead of by the table's width."""

    kind = "page-table-wrong"

    def pages(self, call, keys):
        used = -(-call.kv_len // call.page_size)
        return call.table.ravel()[call.entry * used + keys // call.page_size] % len(call.k)
