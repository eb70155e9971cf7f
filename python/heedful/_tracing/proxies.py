"""What a function is called with. A proxy takes the operations of a tensor or an array, and records them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from heedful._arrays import dtype_name, torch_of
from heedful._tracing import rows, values
from heedful._tracing.operations import CASTS, POINTWISE, REDUCTIONS, dtype_among
from heedful._tracing.program import Trace
from heedful._tracing.rows import Content, Part
from heedful._tracing.sites import Refusal, TracingError, current_site, untraceable
from heedful._tracing.values import LEARNS, Value

_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul"
_REFLECTED = {f"r{name}": name for name in _BINARY.split()} | {"rdiv": "truediv"}
_UNKNOWN = "no kernel has it; docs/flex.md lists the operations. Compute a table beforehand, and index that"
_NO_VALUE = "a function is traced once for all scores, so no index or score has a value in Python"


class IndexedArrayError(TracingError):
    """An array whose library cannot be overridden was indexed by a proxy."""


class _NoSuchMethodError(TracingError, AttributeError):
    pass


class Proxy:
    """It stands for a tensor with no axes, or with one short one."""

    __slots__ = ("content", "trace")
    __hash__ = object.__hash__

    def __init__(self, trace: Trace, content: Content) -> None:
        self.trace, self.content = trace, content

    @property
    def shape(self) -> tuple[int, ...]:
        content = self.content
        return content.shape() if isinstance(content, Part) else (len(content),) if isinstance(content, list) else ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> Any:
        return getattr(self.trace.like, "device", "cpu")

    @property
    def dtype(self) -> Any:
        content = self.content[0] if isinstance(self.content, list) else self.content
        if isinstance(content, Part):
            return content.array.dtype
        name = {"index": "int32", "float": "float32"}.get(content.dtype, content.dtype)
        torch = torch_of(self.trace.like)
        return getattr(torch, name) if torch else sys.modules["numpy"].dtype(name)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def where(self, condition: Any, other: Any) -> Proxy:
        return apply("where", (condition, self, other), {})

    def __getattr__(self, name: str) -> Callable[..., Proxy]:
        if name in POINTWISE or name in _OTHERS:
            return lambda *arguments, **keywords: apply(name, (self, *arguments), keywords)
        if name.startswith("_"):
            raise AttributeError(name)
        reason = _NO_VALUE if name in ("item", "tolist", "numpy") else _UNKNOWN
        reason = "it works in place; use the form that returns its result" if name.endswith("_") else reason
        raise untraceable(f"`.{name}`", reason, _NoSuchMethodError)

    def __getitem__(self, indices: Any) -> Proxy:
        return apply("getitem", (self, indices), {})

    def __len__(self) -> int:
        if not self.shape:
            raise untraceable("`len`", "the value has no axes")
        return self.shape[0]

    def __iter__(self) -> Iterator[Proxy]:
        trace = self.trace
        return iter([self[Proxy(trace, values.number(trace, nth))] for nth in range(len(self))])

    def __bool__(self) -> NoReturn:
        remedy = (
            "use where in place of if, & | ~ in place of and, or, not and chained comparisons, and minimum or maximum"
        )
        raise untraceable("`if`, or another test of a value's truth", f"{_NO_VALUE}; {remedy}")

    def __float__(self) -> NoReturn:
        raise untraceable("`float`, or a function of `math`", f"{_NO_VALUE}; use PyTorch's or NumPy's functions")

    def __index__(self) -> NoReturn:
        reason = f"{_NO_VALUE}; convert it with .int(), and index a tensor or an array in place of a list"
        raise untraceable("`int`, `range`, or an index into a list", reason, IndexedArrayError)

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        reason = f"{_NO_VALUE}; index arrays of q's kind that were made outside the function, and cast with .astype"
        raise untraceable("a conversion to a NumPy array", reason, IndexedArrayError)

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **keywords: Any) -> Proxy:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return apply(name, arguments, keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Proxy:
        return apply({"max": "amax", "min": "amin"}.get(function.__name__, function.__name__), arguments, keywords)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords = function.__name__.removeprefix("special_"), dict(keywords or {})
        if qualified := getattr(getattr(function, "overloadpacket", function), "_qualified_op_name", None):
            # attn-gym's soft cap has its own operator, for a cheaper instruction.
            name = "tanh, with its own gradient" if qualified == "approx::tanh" else qualified.removeprefix("aten::")
        if name.endswith("_") and not name.endswith("__") and current_site().is_operator:
            name = name[:-1]
        elif name.startswith("__"):
            name = name.strip("_")
            name = name[1:] if name[0] == "i" and name[1:] in _REFLECTED.values() else name
        keywords.pop("inplace", None)
        for key in ("input", "other", "exponent"):
            if key in keywords and name != "where":
                arguments = (*arguments, keywords.pop(key))
        if name == "where" and function is sys.modules["torch"].Tensor.where:
            arguments = (arguments[1], arguments[0], *arguments[2:])
        return apply(name, arguments, keywords)


def _operator(name: str) -> Callable[..., Proxy]:
    return lambda *operands: apply(name, operands, {})


for _name in (*_REFLECTED, *_BINARY.split(), "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(Proxy, f"__{_name}__", _operator(_name))


def apply(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Proxy:
    if name in _REFLECTED:
        name, arguments = _REFLECTED[name], arguments[::-1]
    try:
        trace = _trace_of((*arguments, *keywords.values()))
        if name in _OTHERS:
            return Proxy(trace, _OTHERS[name](trace, *arguments, **keywords))
        if name not in POINTWISE:
            raise Refusal(_UNKNOWN)
        result = _pointwise(trace, POINTWISE[name], *arguments, **keywords)
        if trace.is_differentiated and not sys.modules["torch"].is_grad_enabled():
            _refuse_to_stop_gradient(result)
        return Proxy(trace, result)
    except (Refusal, TypeError) as error:
        raise untraceable(f"`{'[]' if name == 'getitem' else name}`", error) from None


def _trace_of(arguments: Sequence[Any]) -> Trace:
    for each in arguments:
        for item in each if isinstance(each, (tuple, list)) else (each,):
            if isinstance(item, Proxy):
                return item.trace
    raise Refusal(_UNKNOWN)


def content_of(trace: Trace, operand: Any) -> Content:
    if isinstance(operand, Proxy):
        if operand.trace is not trace:
            raise Refusal("an operand was kept from another call of a function")
        return operand.content
    kind = type(operand).__name__
    if isinstance(operand, (int, float)) or kind == "SymFloat":
        operand = operand if kind == "bool" else int(operand) if isinstance(operand, int) else float(operand)
    elif kind == "SymBool" or isinstance(operand, getattr(sys.modules.get("numpy"), "generic", ())):
        operand = bool(operand) if kind == "SymBool" else operand.item()
    elif hasattr(operand, "__dlpack__"):
        return rows.whole(trace, getattr(operand, "_heedful_original", operand))
    elif kind != "SymInt":
        raise Refusal(f"it was given a {kind}, where a number or an array is expected")
    site = current_site()
    is_literal = kind != "SymInt" and (type(operand), operand) in site.literals
    return values.number(trace, operand, None if is_literal else site.name)


def _elements(trace: Trace, operand: Any) -> Any:
    return operand if operand is None or isinstance(operand, str) else rows.elements(content_of(trace, operand))


def _pointwise(trace: Trace, operation: Callable[..., Value], /, *arguments: Any, **keywords: Any) -> Content:
    operands = [_elements(trace, each) for each in arguments]
    return rows.broadcast(operation, operands, {key: _elements(trace, each) for key, each in keywords.items()})


def _row(trace: Trace, operand: Any) -> list[Value]:
    found = rows.elements(content_of(trace, operand))
    return found if isinstance(found, list) else [found]


def _refuse_to_stop_gradient(content: Content) -> None:
    found = rows.elements(content)
    items = found if isinstance(found, list) else [found]
    if any(each.dtype == "float" and (each.traits & LEARNS or each.trace.is_backward) for each in items):
        raise Refusal(
            "the kernels differentiate every step, so they can neither stop a gradient nor use the backward of an "
            "autograd.Function; detach a captured tensor before indexing it"
        )


def _detach(trace: Trace, operand: Any) -> Content:
    trace.is_repeatable = False
    if trace.is_differentiated or trace.is_backward:
        _refuse_to_stop_gradient(content_of(trace, operand))
    return content_of(trace, operand)


def _index(trace: Trace, operand: Any, indices: Any) -> Content:
    given = indices if isinstance(indices, tuple) else (indices,)
    own = [each if each is ... or isinstance(each, slice) else _elements(trace, each) for each in given]
    return rows.index(content_of(trace, operand), own)


def _unsqueeze(trace: Trace, operand: Any, dim: int) -> Content:
    return rows.index(content_of(trace, operand), [None])


def _squeeze(trace: Trace, operand: Any, dim: int = 0) -> Content:
    row = _row(trace, operand)
    return row[0] if len(row) == 1 else row


def _reduce(name: str, trace: Trace, operand: Any, dim: Any = 0, keepdim: bool = False, axis: Any = 0) -> Content:
    result = REDUCTIONS[name](_row(trace, operand))
    return [result] if keepdim else result


def _extreme(name: str, trace: Trace, operand: Any, other: Any = None) -> Content:
    if other is None:
        return _reduce(f"a{name}", trace, operand)
    if isinstance(other, int):
        raise Refusal(f"it would return indices too; use a{name} to reduce, or clamp")
    return _pointwise(trace, POINTWISE[f"{name}imum"], operand, other)


def _dot(trace: Trace, a: Any, b: Any) -> Content:
    return _reduce("sum", trace, Proxy(trace, _pointwise(trace, POINTWISE["mul"], a, b)))


def _stack(trace: Trace, operands: Any, dim: int = 0, axis: int = 0) -> Content:
    items = [content_of(trace, each) for each in operands]
    if not all(isinstance(each, Value) for each in items):
        raise Refusal("it makes a second axis, and a function computes with one row at most")
    return items  # type: ignore[return-value]


def _cast(name: str | None, trace: Trace, operand: Any) -> Content:
    if name is None:
        return content_of(trace, operand)
    dtype, traits = values.named_dtype(name)
    return _pointwise(trace, lambda value: values.cast(value, dtype, traits), operand)


def _convert(trace: Trace, operand: Any, /, *arguments: Any, **keywords: Any) -> Content:
    return _cast(dtype_among([*arguments, *keywords.values()]), trace, operand)


def _full_like(trace: Trace, like: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> Content:
    filling = _cast(dtype_among([like if dtype is None else dtype]), trace, fill_value)
    return [filling] * len(like) if like.shape else filling  # type: ignore[list-item]


def _new_full(trace: Trace, like: Any, size: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> Content:
    if len(size):
        raise Refusal(f"it makes the shape {list(size)}; give ()")
    return _cast(dtype_name(like) if dtype is None else dtype_among([dtype]), trace, fill_value)


def _filled(fill: Callable[..., Content], constant: int, trace: Trace, /, *arguments: Any, **keywords: Any) -> Content:
    return fill(trace, *arguments, fill_value=Proxy(trace, values.number(trace, constant)), **keywords)


# The operations that do more than compute with each element.
_OTHERS: dict[str, Callable[..., Content]] = {
    "getitem": _index,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "stack": _stack,
    "detach": _detach,
    "tanh, with its own gradient": lambda trace, operand: _pointwise(trace, POINTWISE["tanh"], operand),
    "full_like": _full_like,
    "new_full": _new_full,
    "new_tensor": lambda trace, like, data, **keywords: _new_full(trace, like, (), data, **keywords),
    **{f"{name}_like": functools.partial(_filled, _full_like, nth) for nth, name in enumerate(("zeros", "ones"))},
    **{f"new_{name}": functools.partial(_filled, _new_full, nth) for nth, name in enumerate(("zeros", "ones"))},
    **dict.fromkeys(("to", "type", "type_as", "astype", "clone", "copy", "contiguous"), _convert),
    **dict.fromkeys(("dot", "inner", "matmul"), _dot),
    **{name: functools.partial(_cast, dtype) for name, dtype in CASTS.items()},
    **{name: functools.partial(_reduce, name) for name in REDUCTIONS},
    **{name: functools.partial(_extreme, name) for name in ("min", "max")},
}


def is_known(name: str) -> bool:
    """Whether a library's function of this name is one that a proxy takes."""
    return name in POINTWISE or name in _OTHERS
