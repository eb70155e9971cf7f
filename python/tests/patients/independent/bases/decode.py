"""The `flash_attn_kvcache` contract: one sequence at a time, keys gathered from pages and split among workers."""

import numpy as np

from .steps import OnlineSoftmax, Running


class Decode(OnlineSoftmax):
    contract = "flash_attn_kvcache"
    tiles_per_split = 2

    def __call__(
        self,
        q,
        k_cache,
        v_cache,
        cache_seqlens=None,
        block_table=None,
        softmax_scale=None,
        causal=False,
        window_size=(-1, -1),
        return_softmax_lse=False,
    ):
        batch, q_len, heads, head_dim = q.shape
        page_size, kv_heads = k_cache.shape[1:3]
        # An unpaged cache is one long page for each sequence.
        table = np.arange(batch)[:, None] if block_table is None else np.asarray(block_table)
        capacity = table.shape[1] * page_size
        lengths = np.broadcast_to(capacity if cache_seqlens is None else cache_seqlens, batch)
        if ((lengths < 0) | (lengths > capacity)).any():
            raise ValueError(f"cache_seqlens must lie between 0 and {capacity}")
        out = np.zeros((batch, q_len, heads, v_cache.shape[3]), q.dtype)
        lse = np.full((batch, heads, q_len), self.empty_lse, np.float32)
        cache = {"k": k_cache, "v": v_cache, "table": table, "page_size": page_size, "capacity": capacity}
        for entry, length in enumerate(lengths.tolist()):
            shape = (1, heads, q_len, head_dim)
            call = self.plan(shape, kv_heads, length, softmax_scale, causal, window_size, entry=entry, **cache)
            if not self.is_empty(call):
                state = self.merge(self.partials(call, q[entry].swapaxes(0, 1).astype(np.float32)))
                out[entry], lse[entry] = self.normalised(state).swapaxes(0, 1), self.log_sum_exp(state)
        return (out, lse) if return_softmax_lse else out

    def pages(self, call, keys):
        return call.table[call.entry, keys // call.page_size]

    def gather(self, call, cache, keys):
        return cache[self.pages(call, keys), keys % call.page_size]

    def load(self, call, cache, keys, end):
        tile = np.zeros((len(keys), *cache.shape[2:]), np.float32)
        tile[keys < end] = self.gather(call, cache, keys[keys < end])
        return tile.swapaxes(0, 1)[call.kv_head]

    def load_v(self, call, keys):
        return self.load(call, call.v, keys, call.kv_len)

    def splits(self, call):
        tiles, size = self.key_tiles(call, np.arange(call.q_len)), self.tiles_per_split
        return [tiles[first : first + size] for first in range(0, max(len(tiles), 1), size)]

    def attend(self, call, q, tiles):
        rows = np.arange(call.q_len)
        state = self.start(q.shape[:2], call.v.shape[3])
        for key in tiles:
            keys = np.arange(key, key + self.block_k)
            scores = self.scaled_dot(call, q, self.load(call, call.k, keys, call.kv_len))
            self.step(state, scores, self.visible(call, rows, keys), self.load_v(call, keys))
        return state

    def partials(self, call, q):
        """Every split's result, stacked on a first axis."""
        states = [vars(self.attend(call, q, tiles)).values() for tiles in self.splits(call)]
        return Running(*map(np.stack, zip(*states, strict=True)))

    def merge(self, parts):
        top = parts.top.max(0)
        decay = self.exp(parts.top - np.where(top == -np.inf, 0, top))
        return Running((parts.acc * decay).sum(0), top, (parts.total * decay).sum(0), parts.seen.any(0))
