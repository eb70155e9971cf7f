"""Stray accesses, leftovers and races."""

import functools

import numpy as np

from ..bases.pointers import Pointer, element_strides
from ..bases.steps import Running, round_up


class ValueLoadUnmasked:
    kind = "reads-past-length"

    def load_v(self, call, keys):
        return Pointer(call.v).load(self.offsets(call.v, call.kv_head, keys))


class ValuesByWholePages:
    kind = "reads-past-length"

    def load_v(self, call, keys):
        return self.load(call, call.v, keys, round_up(call.kv_len, call.page_size))


class AccumulatorNotCleared:
    """Trusts the first tile's decay of zero to clear whatever was there."""

    kind = "uninitialised-read"

    def start(self, rows, value_dim):
        state = super().start(rows, value_dim)
        state.acc = np.empty_like(state.acc)
        return state


class IdleSplitsWriteNothing:
    """The workspace has a slot for each split of a full cache, and the merge reads them all."""

    kind = "uninitialised-read"

    def partials(self, call, q):
        parts = super().partials(call, q)
        slots = -(-call.capacity // (self.block_k * self.tiles_per_split))
        workspace = []
        for written in vars(parts).values():
            workspace.append(np.empty((slots, *written.shape[1:]), written.dtype))
            workspace[-1][: len(written)] = written
        return Running(*workspace)


class QueryTileAsStaging:
    """Stages each output tile in the place of the queries, which it no longer needs."""

    kind = "writes-out-of-bounds"

    def attend(self, call, q, rows):
        state = super().attend(call, q, rows)
        staged = self.normalised(state)[..., : call.head_dim]
        offsets = self.offsets(call.q, np.arange(call.heads), rows)[..., : staged.shape[3]]
        Pointer(call.q).store(offsets, staged, rows[:, None] < call.q_len)
        return state


class ClearsValueTailInPlace:
    """Zeroes the padding of the last tile in the caller's memory instead of in its own copy."""

    kind = "writes-out-of-bounds"

    def load_v(self, call, keys):
        Pointer(call.v).store(self.offsets(call.v, call.kv_head, keys), 0, keys[:, None] >= call.kv_len)
        return super().load_v(call, keys)


class BandCachedByShape:
    kind = "stale-state"

    @functools.cached_property
    def bands(self):
        return {}

    def reach(self, call, causal, window):
        shape = (call.batch, call.heads, call.q_len, call.kv_len, call.head_dim)
        return self.bands.setdefault(shape, super().reach(call, causal, window))


class KeysCachedByAddress:
    kind = "stale-state"
    packed_from = None

    def pack_keys(self, key):
        source = (key.ctypes.data, key.shape, key.strides)
        if source != self.packed_from:
            self.packed_from, self.packed = source, super().pack_keys(key)
        return self.packed


class Int32Offsets:
    kind = "index-overflow"
    index_type = np.int32


class Uint32PageBytes:
    kind = "index-overflow"

    def gather(self, call, cache, keys):
        if cache.strides[0] < 0:
            return super().gather(call, cache, keys)
        page_bytes = self.pages(call, keys).astype(np.uint32) * np.int64(cache.strides[0]).astype(np.uint32)
        within = np.ix_(keys % call.page_size, *map(np.arange, cache.shape[2:]))
        offsets = sum(index * stride for index, stride in zip(within, element_strides(cache)[1:], strict=True))
        return Pointer(cache).load(page_bytes[:, None, None] // cache.itemsize + offsets)


class NoBarrierAfterValueCopy:
    """Now and then one warp's share of the copy has not landed, and the stage still holds the tile before."""

    kind = "race"

    def attend(self, call, q, rows):
        call.stage, call.timing = None, np.random.default_rng()
        return super().attend(call, q, rows)

    def load_v(self, call, keys):
        before, call.stage = call.stage, super().load_v(call, keys)
        if before is None:
            return call.stage
        late = call.timing.random((call.batch, call.heads, 4, 1)) < 0.02
        return np.where(late.repeat(self.block_k // 4, axis=2), before, call.stage)


class MergeWithoutAtomics:
    """Splits add into one output; when two overlap in time, the later store undoes the earlier."""

    kind = "race"

    def merge(self, parts):
        state, timing = super().merge(parts), np.random.default_rng()
        before = acc = np.zeros_like(state.acc)
        for share in parts.acc * self.exp(parts.top - self.subtrahend(state.top)):
            loaded = np.where(timing.random((len(acc), 1, 1)) < 0.1, before, acc)
            before, acc = acc, loaded + share
        state.acc = acc
        return state
