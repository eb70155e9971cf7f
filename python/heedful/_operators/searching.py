"""`heedful::search`, whose indices have no derivative."""

import torch
from torch import Tensor

from heedful import _native
from heedful._operators.registry import define


def search(values: Tensor, axis: int | None, largest: bool) -> Tensor:
    indices: Tensor = _search(values.detach(), axis, largest)
    return indices


def _fake(values: Tensor, axis: int | None, largest: bool) -> Tensor:
    return torch.empty_like(values.argmax(axis), memory_format=torch.contiguous_format)


_search = define("search(Tensor values, int? axis, bool largest) -> Tensor", _native.search, _fake)
