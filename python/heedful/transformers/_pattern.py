"""Recognising those of transformers' mask functions that are cheaper as options than as a block mask.

It describes a mask as a tree of closures over indices. Each is known here by its code object, which nothing else
shares, and its parameters are read from its cells. The compiler cannot look into a closure, so there a function is
known by the operations that it runs.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

from heedful._tracing.operands import is_known
from heedful.transformers._evaluate import MaskFunction

_AND = masking_utils.and_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_SAME_DOCUMENT = masking_utils.packed_sequence_mask_function(None).__code__
# Older releases lay the documents over the plain function.
_remap = getattr(masking_utils, "remap_positions_for_packed_sequence", None)
_ON_POSITIONS = _remap(None, None).__code__ if _remap else object()


@dataclass(frozen=True)
class Pattern:
    """A query sees the keys of its own document that lie in a band around it.

    Attributes:
        left: How many keys before its own it sees, if there is a limit.
        right: Likewise, after. A causal mask has 0.
        documents: `[batch, length]`, the number of each token's packed document.
    """

    left: int | None = None
    right: int | None = None
    documents: torch.Tensor | None = None


def recognise(function: MaskFunction, hints: dict[str, Any], device: torch.device) -> Pattern | None:
    """What `function` computes, or `None` if any part of it is unknown."""
    pattern = _read(function)
    # Only the functions that a model lays over transformers' own need vmap.
    if pattern is None and torch.compiler.is_compiling() and not hints.get("use_vmap"):
        return _match(function, hints.get("local_size"), device)
    return pattern


def may_be_traced(function: MaskFunction, hints: dict[str, Any], device: torch.device) -> bool:
    """Whether to try. Under the compiler a failure would come too late to be caught, so there it must be known."""
    if not (hints.get("use_vmap") and torch.compiler.is_compiling()):
        return True
    # What another model lays over transformers' functions may not even run without vmap.
    if not type(hints.get("config")).__module__.startswith("transformers.models."):
        return False
    steps = _trace(function, torch.zeros(1, dtype=torch.long, device=device)).steps
    return all(is_known(step.strip("_")) for step in steps if isinstance(step, str) and step != "__get__")


def chunk_size(hints: dict[str, Any]) -> int | None:
    """The size of the chunks, if a mask that is not recognised is one of chunks."""
    size: int | None = hints.get("local_size")
    is_chunked = size == getattr(hints.get("config"), "attention_chunk_size", None) and not hints.get("use_vmap")
    return size if is_chunked else None


def _read(function: MaskFunction) -> Pattern | None:
    if function is masking_utils.causal_mask_function:
        return Pattern(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    if torch.compiler.is_compiling():
        return None

    code = getattr(function, "__code__", None)
    if code is _WINDOW:
        # The size counts the query's own key.
        size = _cell(function, "sliding_window")
        return Pattern(left=size - 1) if size > 0 else None
    if code is _TWO_SIDED_WINDOW:
        reach = _cell(function, "sliding_window")
        return Pattern(reach, reach) if reach >= 0 else None
    if code is not _AND:
        return None

    parts = _cell(function, "mask_functions")
    codes = [getattr(part, "__code__", None) for part in parts]
    if codes[1:] != [_SAME_DOCUMENT]:
        return _intersect(parts)
    # A document is a run of consecutive positions, so within one they are as far apart as the indices are.
    band = _intersect([_cell(parts[0], "mask_function") if codes[0] is _ON_POSITIONS else parts[0]])
    return band and replace(band, documents=_cell(parts[1], "packed_sequence_mask"))


def _intersect(functions: list[MaskFunction]) -> Pattern | None:
    lefts, rights = [], []
    for function in functions:
        band = _read(function)
        if band is None or band.documents is not None:
            return None
        lefts += [] if band.left is None else [band.left]
        rights += [] if band.right is None else [band.right]
    return Pattern(min(lefts, default=None), min(rights, default=None))


def _cell(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


class _Trace(TorchFunctionMode):
    """The operations that a mask function runs, with their integers, and the last table that it looks into."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self.table: torch.Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.steps += [function.__name__, *(each for each in arguments if isinstance(each, int))]
        if function.__name__ == "__getitem__" and arguments[0].ndim == 2:
            self.table = arguments[0]
        return function(*arguments, **keywords or {})


def _trace(function: MaskFunction, index: torch.Tensor) -> _Trace:
    trace = _Trace()
    with trace:
        function(index, index, index, index)
    return trace


def _match(function: MaskFunction, size: int | None, device: torch.device) -> Pattern | None:
    """Builds each function that transformers might have built, and looks for one that runs the same operations."""
    if size is None:
        bands = [(masking_utils.causal_mask_function, Pattern(right=0))]
        bands += [(masking_utils.bidirectional_mask_function, Pattern())]
    elif size > 0:
        bands = [(masking_utils.sliding_window_causal_mask_function(size), Pattern(size - 1, 0))]
        bands += [(masking_utils.sliding_window_bidirectional_mask_function(size), Pattern(size, size))]
    else:
        return None

    index = torch.zeros(1, dtype=torch.long, device=device)
    trace = _trace(function, index)
    for candidate, band in bands:
        if trace.table is not None:
            documents = masking_utils.packed_sequence_mask_function(trace.table)
            candidate = masking_utils.and_masks(_remap(candidate, trace.table) if _remap else candidate, documents)
        if _trace(candidate, index).steps == trace.steps:
            return Pattern(band.left, band.right, trace.table)
    return None
