"""What travels from a model's mask function to its attention layers."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from heedful.transformers._notice import warn_once

# Those keywords of `heedful.attention` that hide keys. Cumulative lengths count through the whole batch.
Hiding: TypeAlias = dict[str, Any]


class Mask:
    """A `[batch, 1, q_len, kv_len]` mask that is described, not stored.

    Some models slice their mask, extend it, or add it to scores of their own. To them this is the tensor that eager
    attention would have had, made on first use. They may write to it, so from then on that tensor is the mask.
    """

    ndim = 4

    def __init__(self, hiding: Hiding, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.hiding = hiding
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.stored: Tensor | None = None

    def tensor(self) -> Tensor:
        """0 where a query sees a key, and the dtype's least number elsewhere."""
        if self.stored is None:
            warn_once(
                "this model computes with its attention mask, which therefore becomes dense; "
                "any attention that it does not pass through AttentionInterface does not use Heedful"
            )
            batch, _, q_len, kv_len = self.shape
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            seen = visible(self.hiding, batch, q_len, kv_len, self.device)
            self.stored = zeros.masked_fill(~seen, torch.finfo(self.dtype).min)
        return self.stored

    def to(self, *arguments: Any, **keywords: Any) -> "Mask | Tensor":
        """Stays a description when only moved, as happens between the layers of a model that spans devices."""
        if self.stored is not None or not arguments or not isinstance(arguments[0], (torch.device, str, int)):
            return self.tensor().to(*arguments, **keywords)
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **keywords)
        return Mask(moved(self.hiding, target.device), self.shape, target.dtype, target.device)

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
                return Mask(self.hiding, shape, self.dtype, self.device)
        return self.tensor()[index]

    def _follows_the_last_query(self) -> bool:
        is_dense = "mask" in self.hiding and self.hiding["mask"].shape[2] != 1
        return not (is_dense or "anchor" in self.hiding or "cu_seqlens_q" in self.hiding)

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


def moved(hiding: Hiding, device: torch.device) -> Hiding:
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in hiding.items()}


def visible(hiding: Hiding, batch: int, q_len: int, kv_len: int, device: torch.device) -> Tensor:
    """Booleans that broadcast to `[batch, heads, q_len, kv_len]`: true where a query sees a key."""
    slots = torch.arange(kv_len, device=device)
    seen: Tensor = torch.ones((1, 1, 1, kv_len), dtype=torch.bool, device=device)
    end = kv_len
    if "kv_lengths" in hiding:
        end = hiding["kv_lengths"].view(-1, 1, 1, 1)
        seen = seen & (slots < end)
    if "left_padding" in hiding:
        seen = seen & (slots >= hiding["left_padding"].view(-1, 1, 1, 1))

    # Left padding would move a top-left anchor, so a band never comes with both.
    positions = torch.arange(q_len, device=device)[:, None] + (0 if hiding.get("anchor") == "top-left" else end - q_len)
    left, right = hiding.get("window", (None, None))
    right = 0 if hiding.get("causal") else right
    if left is not None:
        seen = seen & (slots >= positions - left)
    if right is not None:
        seen = seen & (slots <= positions + right)

    if "cu_seqlens_q" in hiding:
        tokens = torch.arange(batch * q_len, device=device)
        documents = torch.bucketize(tokens, hiding["cu_seqlens_q"], right=True).view(batch, 1, q_len, 1)
        seen = seen & (documents == documents.mT)
    return seen & hiding["mask"] if "mask" in hiding else seen
