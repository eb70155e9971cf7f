"""The `sdpa` contract: all query rows at once, a ragged last tile, and an output that is normalised at every step."""

import numpy as np

from .steps import OnlineSoftmax


def check_grouping(query, key, enable_gqa):
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        raise ValueError("query and key differ in their number of heads: pass enable_gqa=True")


class Sdpa(OnlineSoftmax):
    contract = "sdpa"

    def __call__(self, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
        check_grouping(query, key, enable_gqa)
        call = self.plan(query.shape, *key.shape[1:3], scale, is_causal, dropout_p=dropout_p)
        state = self.start(query.shape[:3], value.shape[3])
        if not self.is_empty(call):
            mask = self.expand_mask(call, attn_mask)
            self.attend(call, state, query.astype(np.float32), self.pack_keys(key), value, mask)
        return np.where(state.seen, state.acc, 0).astype(query.dtype)

    def expand_mask(self, call, mask):
        mask = np.asarray(True if mask is None else mask)
        return np.broadcast_to(mask, (*mask.shape[:-2], call.q_len, call.kv_len))

    def pack_keys(self, key):
        return key.astype(np.float32)

    def allowed(self, mask):
        return mask

    def biased_scores(self, call, q, k, bias):
        return self.scaled_dot(call, q, k) + bias

    def attend(self, call, state, q, k, v, mask):
        rows = np.arange(call.q_len)
        for key in self.key_tiles(call, rows):
            tile = slice(key, min(key + self.block_k, call.kv_len))
            k_tile, mask_tile = k[:, call.kv_head, tile], mask[..., tile]
            if mask.dtype == bool:
                scores, allowed = self.scaled_dot(call, q, k_tile), self.allowed(mask_tile)
            else:
                scores, allowed = (
                    self.biased_scores(call, q, k_tile, mask_tile.astype(np.float32)),
                    mask_tile != -np.inf,
                )
            visible = allowed & self.visible(call, rows, np.arange(tile.start, tile.stop))
            self.step(state, scores, visible, v[:, call.kv_head, tile].astype(np.float32))

    def accumulate(self, state, decay, weights, v):
        kept = state.total * decay
        state.total = kept + weights.sum(-1, keepdims=True)
        divisor = np.where(state.total == 0, 1, state.total)
        state.acc = state.acc * (kept / divisor) + self.weigh(weights, v) / divisor
