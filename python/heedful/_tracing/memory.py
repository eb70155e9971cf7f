"""Knowing, without calling a function, that it would be traced as before.

Its fingerprint has its code and the value of each outer variable that the code reads, through attributes and into the
functions that it calls. A tensor is there by its shape and dtype, so a lambda that each step makes anew around new
tensors is still traced once. A function that reaches anything else has no fingerprint, and is traced in every call.
"""

import functools
import math
import sys
from types import CodeType, FunctionType, MethodType
from typing import Any

from heedful._tracing.operands import is_known
from heedful._tracing.sites import instructions

_PLAIN = frozenset({int, bool, str, type(None), type(...)})
_PURE_BUILTINS = (abs, all, any, bool, enumerate, float, int, isinstance, len, max, min, range, reversed, sum, zip)
_PURE = {id(each) for each in (*_PURE_BUILTINS, *vars(math).values()) if callable(each)}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_IMPURE = ("IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "LOAD_NAME")
# With a longer fingerprint, tracing is no slower. It also ends a function that reaches itself.
_LONGEST = 256


class _Unknown(Exception):
    pass


class _Reads:
    """The outer variables that some code reads, each as its name or its cell's number, and then attributes."""

    __slots__ = ("cells", "globals", "is_pure", "of_self")

    def __init__(self, code: CodeType) -> None:
        self.is_pure = True
        paths: dict[tuple[bool, str, tuple[str, ...]], None] = {}
        self._gather(code, set(code.co_freevars), paths)
        self.globals = [(name, path) for is_global, name, path in paths if is_global]
        local = [(name, path) for is_global, name, path in paths if not is_global]
        self.cells = [(code.co_freevars.index(name), path) for name, path in local if name in code.co_freevars]
        # Where `*args` takes the object, as in a decorator, any of it may be read.
        self.of_self = [path for name, path in local if name == code.co_varnames[0]] if code.co_argcount else [()]

    def _gather(self, code: CodeType, outer: set[str], paths: dict[tuple[bool, str, tuple[str, ...]], None]) -> None:
        steps = instructions(code)
        for place, step in enumerate(steps):
            if step.opname in _IMPURE or (step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in outer):
                self.is_pure = False
            if isinstance(step.argval, CodeType):
                self._gather(step.argval, outer, paths)
            elif any(word in step.opname for word in ("LOAD_GLOBAL", "LOAD_FAST", "DEREF")):
                *others, name = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                path: tuple[str, ...] = ()
                while place + len(path) + 1 < len(steps) and steps[place + len(path) + 1].opname in _ATTRIBUTES:
                    path += (steps[place + len(path) + 1].argval,)
                paths.update({(False, other, ()): None for other in others})
                paths[step.opname == "LOAD_GLOBAL", name, path] = None


_reads = functools.lru_cache(maxsize=1024)(_Reads)


def fingerprint(function: Any) -> tuple[tuple[Any, ...], list[Any]] | None:
    """With the tensors that it reaches, in order."""
    marks, tensors = list[Any](), list[Any]()
    try:
        _mark(function, (), marks, tensors)
    except (_Unknown, AttributeError, LookupError, ValueError):
        # If a variable is missing, the function itself will say so.
        return None
    return tuple(marks), tensors


def _mark(value: Any, path: tuple[str, ...], marks: list[Any], tensors: list[Any]) -> None:
    torch: Any = sys.modules.get("torch")
    for name in path:
        if type(value) in (tuple, list, dict, int, float) or (torch and _is_tensors_own(torch, value, name)):
            break
        value = getattr(value, name)
    kind = type(value)
    if kind in _PLAIN:
        marks += kind, value
    elif kind is float:
        marks += kind, value.hex()
    elif torch and (kind is torch.Tensor or kind is torch.nn.Parameter):
        # Two variables that are one tensor are traced as one.
        first = next((nth for nth, each in enumerate(tensors) if each is value), -1) if tensors else -1
        marks += first, value.dtype, value.shape, value.device, value.requires_grad
        tensors.append(value)
    elif id(value) in _PURE or (torch and _is_pure_in_torch(torch, value)):
        marks.append(value)
    elif len(marks) > _LONGEST:
        raise _Unknown
    elif kind is FunctionType:
        _mark_function(value, marks, tensors)
    elif kind is tuple or kind is list or kind is dict:
        marks += kind, len(value)
        for each in value.items() if kind is dict else value:
            _mark(each, (), marks, tensors)
    elif kind is MethodType and type(value.__func__) is FunctionType:
        marks.append(kind)
        for own in _mark_function(value.__func__, marks, tensors).of_self:
            _mark(value.__self__, own, marks, tensors)
    elif kind is functools.partial:
        marks.append(kind)
        _mark((value.func, value.args, value.keywords), (), marks, tensors)
    else:
        raise _Unknown


def _mark_function(function: Any, marks: list[Any], tensors: list[Any]) -> _Reads:
    reads = _reads(function.__code__)
    if not reads.is_pure or function.__dict__:
        raise _Unknown
    marks.append(reads)
    for nth, path in reads.cells:
        _mark(function.__closure__[nth].cell_contents, path, marks, tensors)
    scope = function.__globals__
    for name, path in reads.globals:
        _mark(scope[name] if name in scope else function.__builtins__[name], path, marks, tensors)
    if function.__defaults__ or function.__kwdefaults__:
        _mark((function.__defaults__, function.__kwdefaults__), (), marks, tensors)
    return reads


def _is_tensors_own(torch: Any, value: Any, name: str) -> bool:
    """What a function does with those, the tracer sees."""
    return isinstance(value, torch.Tensor) and hasattr(torch.Tensor, name)


def _is_pure_in_torch(torch: Any, value: Any) -> bool:
    if type(value) is torch.dtype or value is torch.finfo or value is torch.iinfo:
        return True
    home = getattr(value, "__module__", None)
    return home in ("torch", "torch._C._nn", "torch.nn.functional") and is_known(getattr(value, "__name__", ""))
