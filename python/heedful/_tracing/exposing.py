"""Letting a function index NumPy's arrays with proxies.

NumPy asks nothing of an index but its value. So a function that fails there is traced again as a copy, in which each
array that it can reach is a view that knows proxies. The function and what it captures are left as they are.
"""

import functools
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from heedful._tracing.proxies import Proxy, apply


class _Array(np.ndarray[Any, Any]):
    _heedful_original: Any

    def __getitem__(self, indices: Any) -> Any:
        if any(isinstance(each, Proxy) for each in (indices if isinstance(indices, tuple) else (indices,))):
            return apply("getitem", (self, indices), {})
        return super().__getitem__(indices)


class _Object:
    """Another object, whose attributes and results are exposed when they are asked for."""

    def __init__(self, inner: Any) -> None:
        self.__inner = inner

    def __getattr__(self, name: str) -> Any:
        return expose(getattr(self.__inner, name))

    def __getitem__(self, key: Any) -> Any:
        return expose(self.__inner[key])

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        inner = self.__inner
        function = _copy(inner) if isinstance(inner, FunctionType) else self.__getattr__("__call__")
        return expose(function(*arguments, **keywords))

    def __bool__(self) -> bool:
        return bool(self.__inner)

    def __eq__(self, other: object) -> bool:
        return bool(self.__inner == (other.__inner if isinstance(other, _Object) else other))

    def __hash__(self) -> int:
        return hash(self.__inner)


def expose(value: Any) -> Any:
    kind = type(value)
    if kind is np.ndarray:
        view = value.view(_Array)
        view._heedful_original = value
        return view
    if kind in (tuple, list):
        return kind(map(expose, value))
    if kind is dict:
        return {key: expose(each) for key, each in value.items()}
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make(map(expose, value))
    if kind is MethodType:
        return functools.partial(expose(value.__func__), expose(value.__self__))
    if kind is functools.partial:
        return functools.partial(expose(value.func), *expose(value.args), **expose(value.keywords))
    home = str(value.__name__ if kind is type(np) else getattr(value, "__module__", "")).partition(".")[0]
    is_opaque = isinstance(value, (type, int, float, str, Proxy, _Object, _Array)) or home in ("numpy", "math")
    return _Object(value) if not is_opaque and (hasattr(value, "__dict__") or hasattr(value, "__slots__")) else value


def _copy(function: FunctionType) -> FunctionType:
    scope = function.__globals__
    scope = scope | {name: expose(scope[name]) for name in _names(function.__code__) if name in scope}
    cells = tuple(map(_cell, function.__closure__ or ()))
    copy = FunctionType(function.__code__, scope, function.__name__, expose(function.__defaults__), cells)
    copy.__kwdefaults__ = expose(function.__kwdefaults__)
    return copy


def _cell(cell: CellType) -> CellType:
    try:
        return CellType(expose(cell.cell_contents))
    except ValueError:
        # Its variable has no value yet.
        return cell


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*[_names(each) for each in code.co_consts if isinstance(each, CodeType)])
