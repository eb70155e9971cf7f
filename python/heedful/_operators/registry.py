"""Defining an operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from heedful._options import HEADS_FIRST

# Its registrations last as long as it does.
LIBRARY = torch.library.Library("heedful", "DEF")  # type: ignore[no-untyped-call]


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    differentiate: Callable[..., Any] | None = None,
    remember: Callable[..., None] | None = None,
) -> Any:
    """Registers an operator for every device, and returns it."""
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    operator = getattr(torch.ops.heedful, name).default
    torch.library.register_fake(operator, fake, lib=LIBRARY)
    if differentiate is not None:
        torch.library.register_autograd(operator, differentiate, setup_context=remember, lib=LIBRARY)
    return operator


def lse_like(out: torch.Tensor, layout: str) -> torch.Tensor:
    """An empty LSE for this output."""
    *batch, first, second, _ = out.shape
    shape = (*batch, first, second) if layout in HEADS_FIRST else (*batch, second, first)
    return out.new_empty(shape, dtype=torch.float32)


def new_transposed(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor with heads before length, and in memory after it."""
    *batch, heads, length, width = shape
    return like.new_empty((*batch, length, heads, width), dtype=dtype).transpose(-3, -2)
