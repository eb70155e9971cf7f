"""What travels from a model's mask function to its attention layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from heedful.transformers._masking import Masking, moved, visible
from heedful.transformers._notice import warn_once
from heedful.transformers._packing import Packing


class Mask:
    """A `[batch, 1, q_len, kv_len]` mask that is described, not stored.

    Some models slice their mask, extend it, or add it to scores of their own. To them this is the tensor that eager
    attention would have had, made on first use. They may write to it, so from then on that tensor is the mask.
    """

    ndim = 4

    def __init__(self, masking: Masking, packing: Packing, dtype: torch.dtype, device: torch.device) -> None:
        self.masking = masking
        self.packing = packing
        self.shape = packing.shape
        self.dtype = dtype
        self.device = device
        self.stored: Tensor | None = None
        # A copy for another device, which has the documents that the first layer found.
        self.is_separated = False

    def separated(self, layer: Any, is_causal: bool, stated: Tensor | None, positions: Tensor | None) -> Masking:
        """The options, with the packed documents that a layer's keywords mark."""
        masking = None if self.is_separated else self.packing.separate(layer, is_causal, stated, positions)
        if masking is None:
            return self.masking
        return masking if self.device == self.packing.device else moved(masking, self.device)

    def tensor(self) -> Tensor:
        """0 where a query sees a key, and the dtype's least number elsewhere."""
        if self.stored is None:
            warn_once(
                "this model computes with its attention mask, which therefore becomes dense; "
                "any attention that it does not pass through AttentionInterface does not use Heedful"
            )
            batch, _, q_len, kv_len = self.shape
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            seen = visible(self.separated(None, False, None, None), batch, q_len, kv_len, self.device)
            self.stored = zeros.masked_fill(~seen, torch.finfo(self.dtype).min)
        return self.stored

    def to(self, *arguments: Any, **keywords: Any) -> "Mask | Tensor":
        """Stays a description when only moved, as happens between the layers of a model that spans devices."""
        if self.stored is not None or not arguments or not isinstance(arguments[0], (torch.device, str, int)):
            return self.tensor().to(*arguments, **keywords)
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **keywords)
        if (target.dtype, target.device) == (self.dtype, self.device):
            return self
        # Each later layer gets copies of the documents' marks too, and would not know them for those already read.
        last = self.packing.last
        mask = Mask(moved((last and last[1]) or self.masking, target.device), self.packing, target.dtype, target.device)
        mask.is_separated = last is not None
        return mask

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def contiguous(self) -> "Mask":
        return self

    def __getitem__(self, index: Any) -> "Mask | Tensor":
        """Stays a description when cut to its last queries, or to as many keys as it has."""
        is_box = isinstance(index, tuple) and len(index) == self.ndim and all(isinstance(cut, slice) for cut in index)
        if is_box and self.stored is None:
            shape = tuple(_tail_length(cut, size) for cut, size in zip(index, self.shape, strict=True))
            if shape == self.shape:
                return self
            batch, _, _, kv_len = self.shape
            if shape[2] and shape == (batch, 1, shape[2], kv_len) and self._follows_the_last_query():
                return Mask(self.masking, replace(self.packing, shape=shape, last=None), self.dtype, self.device)
        return self.tensor()[index]

    def _follows_the_last_query(self) -> bool:
        is_dense = "mask" in self.masking and self.masking["mask"].shape[2] != 1
        return not is_dense and self.masking.keys().isdisjoint(("anchor", "cu_seqlens_q", "block_mask"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a mask has no attribute {name!r}")
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        arguments, keywords = tree_map_only(Mask, Mask.tensor, (arguments, keywords or {}))
        return function(*arguments, **keywords)


def _tail_length(cut: slice, size: int) -> int:
    """How many elements a slice takes if they are the last ones, and otherwise 0."""
    start, stop, step = cut.indices(size)
    return stop - start if (stop, step) == (size, 1) else 0


def _delegate(name: str) -> Callable[..., Any]:
    return lambda mask, *arguments: getattr(mask.tensor(), name)(*arguments)


# Python looks for operators on the class, never through `__getattr__`.
for _name in (
    *("setitem", "eq", "ne", "lt", "le", "gt", "ge", "neg"),
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv"),
):
    setattr(Mask, f"__{_name}__", _delegate(f"__{_name}__"))
