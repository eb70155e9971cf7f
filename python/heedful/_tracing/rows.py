"""What a proxy holds: one value, a short row of them, or a captured array of which some indices are still to come."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from heedful._arrays import dtype_name, torch_of
from heedful._tracing import values
from heedful._tracing.program import Trace
from heedful._tracing.sites import Refusal
from heedful._tracing.values import Value

# Each element of a row is a step for every score.
_LONGEST = 256


class Part(NamedTuple):
    """An array, with an index or `None` for each axis."""

    trace: Trace
    array: Any
    indices: tuple[Value | None, ...]

    def shape(self) -> tuple[int, ...]:
        return tuple(size for size, index in zip(self.array.shape, self.indices, strict=True) if index is None)


Content: TypeAlias = "Value | list[Value] | Part"


def whole(trace: Trace, array: Any) -> Content:
    torch = torch_of(array)
    # PyTorch lets the host's scalars meet a GPU's tensors. Reading one waits for nothing.
    is_scalar = torch and type(array) is torch.Tensor and not (array.ndim or array.is_cuda or array.requires_grad)
    if is_scalar and getattr(trace.like, "is_cuda", False) and not torch.compiler.is_compiling():
        trace.is_repeatable = False
        dtype, traits = values.named_dtype(dtype_name(array))
        return values.cast(values.number(trace, array.item(), id(array)), dtype, traits)
    return _settled(Part(trace, array, (None,) * array.ndim))


def elements(content: Content) -> Value | list[Value]:
    if not isinstance(content, Part):
        return content
    shape = content.shape()
    if len(shape) > 1 or not 0 < shape[0] <= _LONGEST:
        raise Refusal(
            f"it computes with {list(shape)} elements for each score; index the array down to one element, or to one "
            f"row of up to {_LONGEST}"
        )
    return [_load(_indexed(content, [values.number(content.trace, nth)])) for nth in range(shape[0])]


def broadcast(operation: Callable[..., Value], arguments: Sequence[Any], keywords: dict[str, Any]) -> Content:
    """Applies `operation` to each element. The operands have been through `elements`."""
    lengths = {len(each) for each in (*arguments, *keywords.values()) if type(each) is list}
    if not lengths:
        return operation(*arguments, **keywords)
    if len(lengths - {1}) > 1:
        raise Refusal(f"its rows have the lengths {sorted(lengths)}, which do not broadcast")

    def pick(each: Any, nth: int) -> Any:
        return each[nth % len(each)] if type(each) is list else each

    return [
        operation(*[pick(each, nth) for each in arguments], **{key: pick(each, nth) for key, each in keywords.items()})
        for nth in range(max(lengths))
    ]


def index(content: Content, indices: list[Any]) -> Content:
    """`content[*indices]`, each of which is a value, a row, a slice, `...` or `None`."""
    if None in indices:
        rest = index(content, [each for each in indices if each is not None])
        if not isinstance(rest, Value) or indices.count(None) > 1:
            raise Refusal("it makes a second axis, and a function computes with one row at most")
        return [rest]
    rank = len(content.shape()) if isinstance(content, Part) else int(isinstance(content, list))
    if ... in indices:
        place = indices.index(...)
        indices[place : place + 1] = [slice(None)] * (rank - len(indices) + 1)
    if len(indices) > rank:
        raise Refusal(f"it gives {len(indices)} indices to {rank} axes")
    if isinstance(content, Part):
        if list not in map(type, indices):
            return _settled(_indexed(content, indices))
        return broadcast(lambda *own: _load(_indexed(content, own)), indices, {})
    if isinstance(content, Value) or not indices:
        return content
    own: Any = indices[0] if isinstance(indices[0], slice) else getattr(indices[0], "number", None)
    if own is None:
        raise Refusal("a row that was computed takes only a number as its index; index the captured array itself")
    chosen: Content = content[own]
    return chosen


def _indexed(part: Part, indices: Sequence[Any]) -> Part:
    array, known = part.array, list(part.indices)
    for axis, each in zip([axis for axis, known in enumerate(known) if known is None], indices, strict=False):
        if isinstance(each, slice):
            array = array if each == slice(None) else array[(slice(None),) * axis + (each,)]
            continue
        if not isinstance(each, Value) or each.dtype in ("bool", "float"):
            raise Refusal("an index must be an integer; convert it with .int()")
        if type(each.number) is int and not -array.shape[axis] <= each.number < array.shape[axis]:
            raise Refusal(f"the index {each.number} is outside an axis of {array.shape[axis]}")
        known[axis] = each
    return Part(part.trace, array, tuple(known))


def _settled(part: Part) -> Content:
    return part if None in part.indices else _load(part)


def _load(part: Part) -> Value:
    trace, array, indices = part
    if len(indices) > 4:
        raise Refusal(f"the array has {len(indices)} axes, and 4 is the most; flatten some, and compute their index")
    steps = [each.as_step("index") for each in indices if each is not None]
    if len(steps) < len(indices):
        raise Refusal("it makes a second axis, and a function computes with one row at most")
    dtype, traits = values.named_dtype(dtype_name(array))
    if getattr(array, "requires_grad", False) or (trace.is_backward and dtype == "float"):
        traits |= values.LEARNS
    return Value(trace, dtype, trace.push_given(f"load_{values.kind_of(dtype)}", id(array), array, *steps), traits)
