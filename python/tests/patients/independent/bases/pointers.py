"""Loads and stores by address and stride, as a GPU kernel makes them."""

import mmap
from types import SimpleNamespace

import numpy as np

from .flash import Flash


def allocation(view):
    """The addresses of the block that holds a view; all addresses where its owner is unknown."""
    owner = view
    while (parent := owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)) is not None:
        owner = parent
    if isinstance(owner, mmap.mmap | bytes | bytearray):
        owner = np.frombuffer(owner, np.uint8)
    elif not (isinstance(owner, np.ndarray) and owner.flags.owndata):
        return mmap.PAGESIZE, 1 << 56
    return owner.ctypes.data, owner.ctypes.data + owner.nbytes


class Pointer:
    """The address of a view's first element, with no regard for its shape or its read-only flag.

    Beyond the whole allocation, loads give zero and stores are lost. That stands for the slack in a GPU's memory
    pool, and keeps a stray access from wrecking the interpreter's heap.
    """

    def __init__(self, view):
        low, high = allocation(view)
        self.origin = (view.ctypes.data - low) // view.itemsize
        start = view.ctypes.data - self.origin * view.itemsize
        layout = {"data": (start, False), "shape": ((high - start) // view.itemsize,), "typestr": view.dtype.str}
        self.memory = np.asarray(SimpleNamespace(__array_interface__={**layout, "version": 3}))

    def locate(self, offsets, mask):
        index = offsets.astype(np.int64) + self.origin
        return index, mask & (index >= 0) & (index < len(self.memory))

    def load(self, offsets, mask=True):
        index, live = self.locate(offsets, mask)
        return np.where(live, self.memory[np.where(live, index, self.origin)], 0).astype(np.float32)

    def store(self, offsets, values, mask=True):
        index, live = self.locate(offsets, mask)
        self.memory[index[live]] = np.broadcast_to(values, index.shape)[live]


def element_strides(view):
    if any(stride % view.itemsize for stride in view.strides):
        raise ValueError("strides must be whole elements")
    return [stride // view.itemsize for stride in view.strides]


class PointerFlash(Flash):
    index_type = np.int64

    def strides(self, tensor):
        return element_strides(tensor)

    def offsets(self, tensor, heads, rows, strides=None):
        strides = np.array(strides or self.strides(tensor)).astype(self.index_type)
        indices = np.ix_(np.arange(tensor.shape[0]), heads, rows, np.arange(tensor.shape[3]))
        return sum(index.astype(self.index_type) * stride for index, stride in zip(indices, strides, strict=True))

    def load(self, tensor, heads, rows, strides=None):
        return Pointer(tensor).load(self.offsets(tensor, heads, rows, strides), rows[:, None] < tensor.shape[2])
