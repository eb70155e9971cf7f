"""Choosing what newly allocated host memory holds."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_M_PERTURB = -6
_MALLOPT = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
# NumPy and glibc each keep blocks under this size to themselves, and hand them out again as they were left.
_CACHED_BYTES = 2048


@contextlib.contextmanager
def holding(byte: int) -> Iterator[None]:
    """Within this, `numpy.empty` gives memory full of `byte`, and with glibc so does every larger `malloc`."""
    originals = {name: getattr(np, name) for name in ("empty", "empty_like")}
    for name, allocate in originals.items():
        setattr(np, name, _filling(allocate, byte))
    if _MALLOPT:
        # It fills allocations with the complement of the low byte, and zero would switch it off.
        _MALLOPT(_M_PERTURB, 0x100 | (byte ^ 0xFF))
    try:
        yield
    finally:
        if _MALLOPT:
            _MALLOPT(_M_PERTURB, 0)
        for name, allocate in originals.items():
            setattr(np, name, allocate)


def _filling(allocate: Callable[..., Any], byte: int) -> Callable[..., Any]:
    def empty(*arguments: Any, **options: Any) -> Any:
        array = allocate(*arguments, **options)
        is_plain = type(array) is np.ndarray and array.dtype.kind in "fiuV" and not array.dtype.hasobject
        if is_plain and (array.nbytes < _CACHED_BYTES or not _MALLOPT):
            ctypes.memset(array.ctypes.data, byte, array.nbytes)
        return array

    return empty
