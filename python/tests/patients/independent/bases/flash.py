"""The `flash_attn` contract: query tiles outside, zero-padded key tiles inside, hidden tiles skipped."""

import numpy as np

from .steps import OnlineSoftmax, round_up, zero_padded

MMA_ROWS = 16


class Flash(OnlineSoftmax):
    contract = "flash_attn"
    block_q = 64

    def __call__(
        self,
        q,
        k,
        v,
        dropout_p=0.0,
        softmax_scale=None,
        causal=False,
        window_size=(-1, -1),
        softcap=0.0,
        alibi_slopes=None,
        deterministic=False,
        return_attn_probs=False,
    ):
        call = self.prepare(q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
        out = np.zeros((*q.shape[:3], v.shape[3]), q.dtype)
        lse = self.launch(call, self.output_view(out))
        return (out, lse, None) if return_attn_probs else out

    def heads_first(self, tensor):
        return tensor.swapaxes(1, 2)

    def output_view(self, out):
        return self.heads_first(out)

    def prepare(self, q, k, v, dropout_p, scale, causal, window, softcap, slopes):
        q, k, v = map(self.heads_first, (q, k, v))
        if slopes is not None:
            slopes = np.asarray(slopes, np.float32)[..., None, None]
        return self.plan(
            q.shape, *k.shape[1:3], scale, causal, window, dropout_p, q=q, k=k, v=v, cap=float(softcap), slopes=slopes
        )

    def launch(self, call, out):
        lse = np.full(call.q.shape[:3], self.empty_lse, np.float32)
        if self.is_empty(call):
            return lse
        for row in self.query_tiles(call):
            count = min(self.block_q, call.q_len - row)
            rows = np.arange(row, row + round_up(count, MMA_ROWS))
            state = self.attend(call, self.load_q(call, rows), rows)
            self.store(out[:, :, row : row + count], self.normalised(state))
            lse[:, :, row : row + count] = self.log_sum_exp(state)[:, :, :count]
        return lse

    def query_tiles(self, call):
        return range(0, call.q_len, self.block_q)

    def load(self, tensor, heads, rows):
        return zero_padded(tensor[:, heads, rows[0] : rows[-1] + 1], len(rows))

    def load_q(self, call, rows):
        return self.load(call.q, np.arange(call.heads), rows)

    def load_k(self, call, keys):
        return self.load(call.k, call.kv_head, keys)

    def load_v(self, call, keys):
        return self.load(call.v, call.kv_head, keys)

    def store(self, target, tile):
        target[...] = tile[:, :, : target.shape[2]]

    def alibi(self, call, rows, keys):
        return -call.slopes * np.abs(rows[:, None] + call.shift - keys).astype(np.float32)

    def scores(self, call, q, k, rows, keys):
        scores = self.scaled_dot(call, q, k)
        if call.cap > 0:
            scores = call.cap * np.tanh(scores / call.cap)
        return scores if call.slopes is None else scores + self.alibi(call, rows, keys)

    def attend(self, call, q, rows):
        state = self.start(q.shape[:3], call.v.shape[3])
        for key in self.key_tiles(call, rows):
            keys = np.arange(key, key + self.block_k)
            scores = self.scores(call, q, self.load_k(call, keys), rows, keys)
            self.step(state, scores, self.visible(call, rows, keys), self.load_v(call, keys))
        return state


class FlashWithBackward(Flash):
    """Recomputes each tile's weights from the log-sum-exp."""

    def backward(
        self,
        dout,
        q,
        k,
        v,
        dropout_p=0.0,
        softmax_scale=None,
        causal=False,
        window_size=(-1, -1),
        softcap=0.0,
        alibi_slopes=None,
        deterministic=False,
        return_attn_probs=False,
    ):
        call = self.prepare(q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
        gradients = tuple(np.zeros(tensor.shape, tensor.dtype) for tensor in (q, k, v))
        if not self.is_empty(call):
            self.launch_backward(call, self.heads_first(dout).astype(np.float32), *map(self.heads_first, gradients))
        return gradients

    def launch_backward(self, call, dout, dq, dk, dv):
        out = np.zeros_like(dout)
        lse = self.launch(call, out)[..., None]
        delta = (dout * out).sum(-1, keepdims=True)
        rows = np.arange(call.q_len)
        q = self.load_q(call, rows)
        dq_sum = np.zeros_like(q)
        for key in range(0, call.kv_len, self.block_k):
            keys = np.arange(key, key + self.block_k)
            k, v = self.load_k(call, keys), self.load_v(call, keys)
            scores = self.scores(call, q, k, rows, keys)
            weights = np.where(self.visible_in_backward(call, rows, keys), np.exp(scores - lse), 0)
            dscores = weights * (self.dot(dout, v) - delta) * call.scale
            if call.cap > 0:
                dscores *= 1 - np.tanh(self.scaled_dot(call, q, k) / call.cap) ** 2
            dq_sum += dscores @ k
            for target, left, right in ((dk, dscores, q), (dv, weights, dout)):
                self.store(target[:, :, key : key + self.block_k], self.sum_groups(call, left.swapaxes(2, 3) @ right))
        dq[...] = dq_sum

    def visible_in_backward(self, call, rows, keys):
        return self.visible(call, rows, keys)

    def sum_groups(self, call, per_head):
        return per_head.reshape(call.batch, call.kv_heads, -1, *per_head.shape[2:]).sum(2)
