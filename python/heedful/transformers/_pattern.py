"""Recognising transformers' mask functions.

It describes a mask as a tree of closures over indices. Each is known here by its code object, which nothing else
shares, and its parameters are read from its cells.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from transformers import masking_utils

MaskFunction: TypeAlias = Callable[..., Any]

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


def recognise(function: MaskFunction) -> Pattern | None:
    """What `function` computes, or `None` if any part of it is unknown."""
    if function is masking_utils.causal_mask_function:
        return Pattern(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    # The compiler cannot look into a closure.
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


def promised_window(hints: dict[str, Any]) -> Pattern | None:
    """The plain window that transformers' other arguments vouch for, where the function cannot be looked into.

    It allows a mask to be skipped only if nothing was laid over the window, or over the chunks.
    """
    size, config = hints.get("local_size"), hints.get("config")
    if size is None or size < 1 or size != getattr(config, "sliding_window", None):
        return None
    if size == getattr(config, "attention_chunk_size", None):
        return None
    if hints.get("allow_is_causal_skip"):
        return Pattern(size - 1, 0)
    return Pattern(size, size) if hints.get("allow_is_bidirectional_skip") else None


def _intersect(functions: list[MaskFunction]) -> Pattern | None:
    lefts, rights = [], []
    for function in functions:
        band = recognise(function)
        if band is None or band.documents is not None:
            return None
        lefts += [] if band.left is None else [band.left]
        rights += [] if band.right is None else [band.right]
    return Pattern(min(lefts, default=None), min(rights, default=None))


def _cell(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
