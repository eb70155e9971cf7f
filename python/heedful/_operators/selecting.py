"""`heedful::indexer`, whose lists have no derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful import _native
from heedful._operators.arguments import plain
from heedful._operators.registry import define
from heedful._options import SETTINGS, Extras, Settings

_EXTRAS = ("k_scale", "q_start", "cu_seqlens_q", "cu_seqlens_k", "kv_lengths", "left_padding", "page_table")
_SETTINGS = ("causal", "anchor", "device", "threads")


def indexer(inputs: Sequence[Any], extras: Extras, settings: Settings, top: int, compress_ratio: int, /) -> Any:
    settings = plain(settings)
    with torch.no_grad():
        return _indexer(*inputs, top, compress_ratio, *map(extras.get, _EXTRAS), *map(settings.get, _SETTINGS))


def _run(q: Tensor, k: Tensor, weights: Tensor, top: int, compress_ratio: int, *others: Any) -> Any:
    extras = {name: tensor for name, tensor in zip(_EXTRAS, others, strict=False) if tensor is not None}
    settings = dict(zip(_SETTINGS, others[len(_EXTRAS) :], strict=True))
    return _native.indexer((q, k, weights), extras, settings, top, compress_ratio)


def _fake(q: Tensor, k: Tensor, weights: Tensor, top: int, *_: Any) -> Tensor:
    return q.new_empty((*q.shape[:-2], 1, top), dtype=torch.int32)


_OPTIONS = [f"Tensor? {name}" for name in _EXTRAS] + [f"{SETTINGS[name].schema_type} {name}" for name in _SETTINGS]
_indexer = define(
    f"indexer(Tensor q, Tensor k, Tensor weights, SymInt top, int compress_ratio, {', '.join(_OPTIONS)}) -> Tensor",
    _run,
    _fake,
)
