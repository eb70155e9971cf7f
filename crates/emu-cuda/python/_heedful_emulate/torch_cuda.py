"""PyTorch may ask about the emulated device, but cannot keep tensors there: its own kernels are machine code."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from . import libcuda


def _refuse() -> NoReturn:
    libcuda.unsupported(
        "PyTorch's CUDA tensors cannot be emulated, since its own kernels are machine code",
        "keep tensors on the CPU, where Triton kernels take them as they are;"
        " `triton.runtime.driver.active.get_active_torch_device()` names the right device here and on a GPU",
    )


def _name(device: Any = None) -> str:
    name = ctypes.create_string_buffer(256)
    libcuda.call("cuDeviceGetName", name, len(name), 0)
    return name.value.decode()


def _capability(device: Any = None) -> tuple[int, int]:
    return libcuda.attribute(libcuda.MAJOR), libcuda.attribute(libcuda.MINOR)


def _properties(device: Any = None) -> SimpleNamespace:
    major, minor = _capability()
    return SimpleNamespace(
        name=_name(),
        major=major,
        minor=minor,
        warp_size=32,
        total_memory=libcuda.result("cuDeviceTotalMem_v2", 0),
        multi_processor_count=libcuda.attribute(libcuda.MULTIPROCESSORS),
        max_threads_per_multi_processor=libcuda.attribute(libcuda.THREADS_PER_MULTIPROCESSOR),
        regs_per_multiprocessor=libcuda.attribute(libcuda.MAX_REGISTERS),
        shared_memory_per_block_optin=libcuda.attribute(libcuda.SHARED_PER_BLOCK),
        shared_memory_per_multiprocessor=libcuda.attribute(libcuda.SHARED_PER_MULTIPROCESSOR),
        L2_cache_size=libcuda.attribute(libcuda.L2_BYTES),
    )


def install() -> None:
    """Makes a script that chooses its device choose the CPU, and tells one that insists on CUDA what to do."""
    replacements: dict[str, Any] = {
        "_lazy_init": _refuse,
        "is_available": lambda: False,
        "device_count": lambda: 0,
        "current_device": lambda: 0,
        "synchronize": lambda device=None: None,
        "get_device_name": _name,
        "get_device_capability": _capability,
        "get_device_properties": _properties,
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
