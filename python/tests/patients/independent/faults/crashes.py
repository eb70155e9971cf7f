"""Kernels that do not come back. Call them in a child process."""

import ctypes
import os

from ..bases.steps import round_up


class LoopTestsAtItsEnd:
    """Counts down to tile 0, which it never meets when there are no keys."""

    kind = "zero-length"

    def is_empty(self, call):
        return 0 in (call.batch, call.heads, call.q_len)

    def key_tiles(self, call, rows):
        key = round_up(call.kv_len, self.block_k)
        while True:
            key -= self.block_k
            yield key
            if key == 0:
                return


class LaunchesEmptyGrid:
    kind = "zero-length"

    def launch(self, call, out):
        if not self.query_tiles(call):
            os.abort()
        return super().launch(call, out)


class SharedMemoryExceeded:
    kind = "refusal-or-crash"

    def load_q(self, call, rows):
        q = super().load_q(call, rows)
        if (len(rows) + 2 * self.block_k) * call.head_dim * call.q.itemsize > 64 * 1024:
            os.abort()
        return q


class MisalignedVectorLoad:
    """Loads keys 16 bytes at a time, which faults unless each row is a whole number of vectors."""

    kind = "refusal-or-crash"

    def pack_keys(self, key):
        if key.shape[3] * key.itemsize % 16:
            ctypes.string_at(0)
        return super().pack_keys(key)
