"""Warnings that every layer of every step would otherwise repeat."""

import warnings

import torch

given: set[str] = set()


# The compiler cannot trace a warning. It runs this once, while tracing, and leaves it out of the graph.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn_once(message: str) -> None:
    if message not in given:
        warnings.warn(f"Heedful: {message}", stacklevel=2)
        given.add(message)
