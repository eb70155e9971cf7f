"""Exact attention, as fast as the hardware allows, on NumPy arrays, PyTorch tensors and anything with DLPack."""

from heedful._attention import attention
from heedful._doctor import Report, doctor
from heedful._native import VERSION as _VERSION
from heedful._search import argmax, argmin

__all__ = ["Report", "argmax", "argmin", "attention", "doctor"]
__version__: str = _VERSION
