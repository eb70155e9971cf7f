"""From what a function passes to an operation to its values, and the operations that take more than one element."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from heedful._arrays import dtype_name
from heedful._tracing import rows, values
from heedful._tracing.operations import CASTS, POINTWISE, REDUCTIONS, dtype_among
from heedful._tracing.program import Trace
from heedful._tracing.rows import Content
from heedful._tracing.sites import Refusal, current_site
from heedful._tracing.values import LEARNS, Value


class Held:
    """An operand that is part of a trace already."""

    __slots__ = ("content", "trace")

    def __init__(self, trace: Trace, content: Content) -> None:
        self.trace, self.content = trace, content


def content_of(trace: Trace, operand: Any) -> Content:
    if isinstance(operand, Held):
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


def pointwise(trace: Trace, operation: Callable[..., Value], /, *arguments: Any, **keywords: Any) -> Content:
    operands = [_elements(trace, each) for each in arguments]
    return rows.broadcast(operation, operands, {key: _elements(trace, each) for key, each in keywords.items()})


def _row(trace: Trace, operand: Any) -> list[Value]:
    found = rows.elements(content_of(trace, operand))
    return found if isinstance(found, list) else [found]


def refuse_to_stop_gradient(content: Content) -> None:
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
        refuse_to_stop_gradient(content_of(trace, operand))
    return content_of(trace, operand)


def _index(trace: Trace, operand: Any, indices: Any) -> Content:
    given = indices if isinstance(indices, tuple) else (indices,)
    own = [each if each is ... or isinstance(each, slice) else _elements(trace, each) for each in given]
    return rows.index(content_of(trace, operand), own)


def _embedding(trace: Trace, index: Any, weight: Any, **options: Any) -> Content:
    if given := [
        name for name, value in options.items() if name != "norm_type" and value is not None and value is not False
    ]:
        raise Refusal(f"no kernel has its {given[0]}; index its weight")
    return _index(trace, weight, index)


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
    return pointwise(trace, POINTWISE[f"{name}imum"], operand, other)


def _dot(trace: Trace, a: Any, b: Any) -> Content:
    return _reduce("sum", trace, Held(trace, pointwise(trace, POINTWISE["mul"], a, b)))


def _stack(trace: Trace, operands: Any, dim: int = 0, axis: int = 0) -> Content:
    items = [content_of(trace, each) for each in operands]
    if not all(isinstance(each, Value) for each in items):
        raise Refusal("it makes a second axis, and a function computes with one row at most")
    return items  # type: ignore[return-value]


def _cast(name: str | None, trace: Trace, operand: Any) -> Content:
    if name is None:
        return content_of(trace, operand)
    dtype, traits = values.named_dtype(name)
    return pointwise(trace, lambda value: values.cast(value, dtype, traits), operand)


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
    return fill(trace, *arguments, fill_value=Held(trace, values.number(trace, constant)), **keywords)


# The operations that do more than compute with each element.
OTHERS: dict[str, Callable[..., Content]] = {
    "getitem": _index,
    "embedding": _embedding,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "stack": _stack,
    "detach": _detach,
    "tanh, with its own gradient": lambda trace, operand: pointwise(trace, POINTWISE["tanh"], operand),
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
    return name in POINTWISE or name in OTHERS
