"""Exact attention, as fast as the hardware allows, on NumPy arrays, PyTorch tensors and anything with DLPack."""

from heedful._append import Append, Rotary
from heedful._attention import attention
from heedful._backward import Gradients, backward
from heedful._blocks import BlockMask, block_mask
from heedful._doctor import Report, doctor
from heedful._indexer import indexer
from heedful._merge import merge
from heedful._native import VERSION as _VERSION
from heedful._search import argmax, argmin
from heedful._switch import activate, deactivate
from heedful._switch.activation import Activation

__all__ = [
    "Activation",
    "Append",
    "BlockMask",
    "Gradients",
    "Report",
    "Rotary",
    "activate",
    "argmax",
    "argmin",
    "attention",
    "backward",
    "block_mask",
    "deactivate",
    "doctor",
    "indexer",
    "merge",
]
__version__: str = _VERSION
