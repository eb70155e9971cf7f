"""Arrays of any library."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Array = TypeVar("Array")


def namespace(array: Any) -> Any:
    """The module whose functions work on `array`: the one it names, else the package that defines its base class."""
    if torch := torch_of(array):
        return torch
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    for base in reversed(type(array).__mro__):
        package = sys.modules.get(base.__module__.partition(".")[0])
        if hasattr(package, "from_dlpack"):
            return package
    raise TypeError(
        f"a {type(array).__qualname__} has no __array_namespace__ and its package no from_dlpack, so no result of its "
        "kind can be made; convert the arrays with numpy.from_dlpack or torch.from_dlpack"
    )


def torch_of(array: object) -> Any:
    """The module `torch` if `array` is one of its tensors, else `None`. It is never imported here."""
    torch = sys.modules.get("torch")
    # Another thread may be half way through importing it.
    return torch if isinstance(array, getattr(torch, "Tensor", ())) else None


def dtype_name(array: Any) -> str:
    """Such as `"float32"`, in any library; `"None"` for what has no dtype."""
    if type(array) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return _numpy_name(array.dtype)
    return str(getattr(array, "dtype", None)).rpartition(".")[2]


@functools.lru_cache(maxsize=64)
def _numpy_name(dtype: Any) -> str:
    """NumPy takes as long to print a dtype as we do for a small call."""
    return str(dtype).rpartition(".")[2]


def is_fp8(array: Any) -> bool:
    return dtype_name(array).startswith("float8")


def cast(array: Any, dtype: Any) -> Any:
    """`array` with another dtype, which is the library's own or the name of one. What is broadcast stays so."""
    library = namespace(array)
    if isinstance(dtype, str):
        dtype = getattr(library, dtype, None) or getattr(library, f"{dtype}_")
    if torch_of(array):
        return array if array.dtype == dtype else elementwise(array, lambda stored: stored.to(dtype))
    if hasattr(array, "astype"):
        return elementwise(array, lambda stored: stored.astype(dtype))
    return library.astype(array, dtype)


def elementwise(array: Any, function: Callable[[Any], Any]) -> Any:
    """`function(array)`, computed and stored only once along the axes that `array` is broadcast over."""
    stored = unbroadcast(array)
    result = function(stored)
    return result if stored is array else namespace(result).broadcast_to(result, array.shape)


def unbroadcast(array: Any) -> Any:
    """With a size of 1 on the axes whose stride is 0, unless autograd must give each element a gradient of its own."""
    torch = torch_of(array)
    if torch is None:
        strides = getattr(array, "strides", None) or ()
    elif array.is_nested or array.layout != torch.strided or (array.requires_grad and torch.is_grad_enabled()):
        return array
    else:
        strides = array.stride()
    is_broadcast = [stride == 0 and array.shape[axis] > 1 for axis, stride in enumerate(strides)]
    return array[tuple(slice(1 if each else None) for each in is_broadcast)] if any(is_broadcast) else array


def on_host(like: Any, numbers: Any) -> Any:
    """Nested lists of numbers as an array of `like`'s kind, in host memory."""
    torch = torch_of(like)
    return torch.tensor(numbers, device="cpu") if torch else namespace(like).asarray(numbers)


def beside(like: Any, array: Any) -> Any:
    """A host array on `like`'s device, without waiting for that."""
    return array.to(like.device, non_blocking=True) if torch_of(like) else array
