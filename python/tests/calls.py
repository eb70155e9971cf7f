"""Calls that between them use every option."""

import math

import torch


class Maker:
    """Tensors for one device and dtype."""

    def __init__(self, device, dtype):
        self.device, self.dtype = device, dtype

    def normal(self, *shape, dtype=None):
        return torch.randn(shape, device=self.device).to(dtype or self.dtype)

    def floats(self, *shape):
        return self.normal(*shape, dtype=torch.float32)

    def integers(self, numbers):
        return torch.tensor(numbers, dtype=torch.int32, device=self.device)

    def tensors(self, q=(2, 37), kv=(2, 53), head_dim=64, v_head_dim=None, **options):
        """Keywords for `heedful.attention`, with 4 heads on 2."""
        k, v = self.normal(*kv, 2, head_dim), self.normal(*kv, 2, v_head_dim or head_dim)
        return {"q": self.normal(*q, 4, head_dim), "k": k, "v": v, **options}

    def packed(self, **options):
        """Sequences with no queries, no keys, more queries than keys, and more than a tile."""
        starts = {"cu_seqlens_q": [0, 0, 3, 8, 20, 150], "cu_seqlens_k": [0, 8, 8, 11, 31, 171]}
        return self.tensors((150,), (171,), **{name: self.integers(at) for name, at in starts.items()}, **options)

    def paged(self, page_size, q=(3, 5), lengths=(40, 0, 21), **options):
        """Shuffled pages, of which the first and the last sequence share their first. Unused entries are -1."""
        columns = -(-48 // page_size)
        table = torch.randperm(3 * columns + 2, device=self.device)[: 3 * columns].view(3, columns).int()
        table[2, 0] = table[0, 0]
        for row, length in zip(table, lengths, strict=True):
            row[-(-length // page_size) :] = -1
        tables = {"page_table": table, "kv_lengths": self.integers(lengths)}
        return self.tensors(q, (3 * columns + 2, page_size), **tables, **options)

    def angles(self, positions, pairs, dtype=None):
        angles = 2 * math.pi * torch.rand(positions, pairs, device=self.device)
        return angles.cos().to(dtype or self.dtype), angles.sin().to(dtype or self.dtype)


def hiding_a_row(mask):
    mask[..., 3, :] = False
    return mask


CALLS = {
    "plain": lambda m: m.tensors(),
    "causal with empty rows": lambda m: m.tensors(kv=(2, 20), causal=True),
    "window top-left": lambda m: m.tensors(window=(9, 2), anchor="top-left", scale=0.2),
    "narrow v": lambda m: m.tensors(head_dim=192, v_head_dim=128, causal=True),
    "softcap": lambda m: m.tensors(softcap=1.5),
    "alibi": lambda m: m.tensors(alibi_slopes=m.floats(4).abs() / 8),
    "alibi per sequence": lambda m: m.tensors(alibi_slopes=m.floats(2, 4).abs() / 8, causal=True),
    "bias": lambda m: m.tensors(bias=m.normal(2, 4, 37, 53)),
    "f32 bias per head": lambda m: m.tensors(bias=m.floats(4, 37, 53), causal=True),
    "bias per key": lambda m: m.tensors(bias=m.floats(53)),
    "mask": lambda m: m.tensors(mask=hiding_a_row(m.floats(37, 53) > 0)),
    "padding mask": lambda m: m.tensors(mask=m.floats(2, 1, 1, 53) > -0.5),
    "sinks": lambda m: m.tensors(sinks=m.floats(4) + 2, window=(7, 0)),
    "lengths": lambda m: m.tensors(kv_lengths=m.integers([50, 9]), left_padding=m.integers([5, 0]), causal=True),
    "packed": lambda m: m.packed(causal=True),
    "packed deterministic": lambda m: m.packed(window=(20, 20), deterministic=True),
    "pages of 1": lambda m: m.paged(1, causal=True),
    "pages of 16": lambda m: m.paged(16, deterministic=True),
    "prefill and decode": lambda m: m.paged(7, q=(20,), cu_seqlens_q=m.integers([0, 19, 19, 20]), causal=True),
    "all scores": lambda m: m.tensors(
        softcap=5.0,
        alibi_slopes=m.floats(4).abs() / 8,
        bias=m.normal(2, 1, 37, 53),
        mask=m.floats(4, 37, 53) > -1,
        sinks=m.floats(4),
        causal=True,
    ),
}


def leaves_of(call):
    """Makes what has a gradient ask for it."""
    return {name: call[name].requires_grad_() for name in ("q", "k", "v", "bias", "sinks") if name in call}
