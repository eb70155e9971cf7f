"""The two passes round the ring. Each step starts a transfer, computes, and only then waits for the transfer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import heedful
from heedful._settings import Window
from heedful.distributed._blocks import Block, blocks
from heedful.distributed._ring import Ring


@dataclass(frozen=True, slots=True)
class Call:
    """A call's arguments, other than its tensors.

    Attributes:
        band: The window, with any causal mask as its right side.
        options: The keywords that every block shares.
    """

    ring: Ring
    band: Window
    options: dict[str, Any]

    def blocks(self, q: Tensor, hops: int) -> list[Block]:
        """The work on the keys that have come so many hops."""
        return blocks(self.ring.rank, self.ring.source(hops), self.ring.size, q.shape[1], self.band)

    def keywords(self, block: Block, sinks: Tensor | None) -> dict[str, Any]:
        return {"window": block.window, "anchor": "top-left", "sinks": sinks if block.is_first else None} | self.options


def forward(call: Call, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp of this rank's queries."""
    batch, length, heads, _ = q.shape
    out = q.new_empty((batch, length, heads, v.shape[3]), dtype=torch.float32)
    lse = out.new_empty((batch, heads, length))

    def attend(block: Block, kv: list[Tensor]) -> None:
        rows, (k, v) = block.rows, (x[:, block.keys] for x in kv)
        part = heedful.attention(q[:, rows], k, v, return_lse=True, **call.keywords(block, sinks))
        if not block.is_first:
            # The running result stays in f32, so that its error does not grow with the number of ranks.
            so_far = out[:, rows], lse[..., rows].contiguous()
            part = heedful.merge([so_far, (part[0].float(), part[1])], return_lse=True)
        out[:, rows], lse[..., rows] = part

    kv = [k, v]
    for hops in range(call.ring.size):
        with call.ring.passing_on(kv if hops < call.ring.size - 1 else []) as arrived:
            for block in call.blocks(q, hops):
                attend(block, kv)
        kv = arrived
    return out.to(q.dtype), lse


def backward(
    call: Call,
    inputs: tuple[Tensor, Tensor, Tensor],
    sinks: Tensor | None,
    results: tuple[Tensor, Tensor],
    dout: Tensor,
    dlse: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of this rank's q, k and v, and its queries' share of that of the sinks.

    The sums of dk and dv follow their keys one step behind, so that they too travel while a rank computes. A rank's
    work on its own keys needs no transfer, and is split to cover the keys' first hop and the sums' last.
    """
    (q, *own_kv), (out, lse), ring = inputs, results, call.ring
    dq, own_sums = _zeros(q), [_zeros(x) for x in own_kv]
    dsinks = None if sinks is None else _zeros(sinks)

    def add_shares(work: list[Block], kv: list[Tensor], sums: list[Tensor]) -> None:
        for block in work:
            rows, (k, v) = block.rows, (x[:, block.keys] for x in kv)
            share = heedful.backward(
                *(q[:, rows], k, v, out[:, rows], lse[..., rows].contiguous(), dout[:, rows]),
                dlse=None if dlse is None else dlse[..., rows].contiguous(),
                **call.keywords(block, sinks),
            )
            dq[:, rows].add_(share.q)
            sums[0][:, block.keys].add_(share.k)
            sums[1][:, block.keys].add_(share.v)
            if dsinks is not None and share.sinks is not None:
                dsinks.add_(share.sinks)

    own_work = call.blocks(q, 0)
    with ring.passing_on(own_kv) as kv:
        add_shares(own_work[:1], own_kv, own_sums)

    sums: list[Tensor] = []
    for hops in range(1, ring.size):
        onward = kv if hops < ring.size - 1 else []
        with ring.passing_on(onward + sums) as arrived:
            sums = [_zeros(x) for x in kv]
            add_shares(call.blocks(q, hops), kv, sums)
        kv, earlier = arrived[: len(onward)], arrived[len(onward) :]
        for ours, theirs in zip(sums, earlier, strict=False):
            ours.add_(theirs)

    with ring.passing_on(sums) as arrived:
        add_shares(own_work[1:], own_kv, own_sums)
    dk, dv = (ours.add_(theirs).to(q.dtype) for ours, theirs in zip(own_sums, arrived, strict=True))
    return dq.to(q.dtype), dk, dv, dsinks


def _zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.float32)
