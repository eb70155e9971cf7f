"""Exact attention, as fast as the hardware allows, on NumPy arrays, PyTorch tensors and anything with DLPack."""

from heedful._attention import attention
from heedful._native import VERSION as _VERSION
from heedful._search import argmax, argmin

__all__ = ["argmax", "argmin", "attention"]
__version__: str = _VERSION
