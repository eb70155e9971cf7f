"""`heedful::merge`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful import _native
from heedful._operators.arguments import PLACEMENT_SCHEMA, pack_placement, unpack_placement
from heedful._operators.registry import define, lse_like
from heedful._options import HEADS_FIRST, Settings


def merge(outs: list[Tensor], lses: list[Tensor], settings: Settings) -> tuple[Tensor, Tensor]:
    if not all(isinstance(array, Tensor) for array in outs + lses):
        raise TypeError("the first part's out is a torch.Tensor but another array is not; give only tensors")
    results: tuple[Tensor, Tensor] = _merge(outs, lses, *pack_placement(settings))
    return results


def _run(outs: list[Tensor], lses: list[Tensor], *where: Any) -> Any:
    return _native.merge(outs, lses, unpack_placement(where), True, None)


def _fake(outs: list[Tensor], lses: list[Tensor], layout: str, *_: Any) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape), lse_like(outs[0], layout)


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    outs, lses, ctx.layout, *_ = inputs
    ctx.save_for_backward(*outs, *lses)


def _differentiate(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    outs, lses = saved[: len(saved) // 2], torch.stack(saved[len(saved) // 2 :])

    def swap(rows: Tensor) -> Tensor:
        """Between the axis order of an LSE and that of an output."""
        return rows if ctx.layout in HEADS_FIRST else rows.mT

    # A part that saw no key may hold anything, and a row where none did has no softmax.
    is_empty = lses == -math.inf
    shares = lses.masked_fill(is_empty.all(0), 0.0).softmax(0).masked_fill(is_empty, 0.0)
    wide = dout.float()
    dshares = torch.stack([swap((wide * out).sum(-1)) for out in outs]).masked_fill(is_empty, 0.0)
    dlses = shares * (dshares - (shares * dshares).sum(0) + dlse)
    douts = [(swap(share)[..., None] * wide).to(dout.dtype) for share in shares]
    return douts, list(dlses.masked_fill(is_empty, 0.0)), None, None, None


_merge = define(
    f"merge(Tensor[] outs, Tensor[] lses, {PLACEMENT_SCHEMA}) -> (Tensor, Tensor)",
    _run,
    _fake,
    _differentiate,
    _remember,
)
