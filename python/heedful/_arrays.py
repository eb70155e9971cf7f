"""Arrays of any library."""

import sys
from typing import Any, TypeVar

Array = TypeVar("Array")


def namespace(array: Any) -> Any:
    """The module whose functions work on `array`: the one it names, else the package that defines its base class."""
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
