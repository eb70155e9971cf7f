"""The arrays of a call besides q, k and v, from what people pass to what the kernels read."""

import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

from heedful._arrays import beside, cast, dtype_name, elementwise, is_fp8, namespace, on_host, torch_of
from heedful._options import EXTRAS, GIVEN_SETTINGS, SCALES, Elements, Extras, Keywords
from heedful._tracking import is_traced_scalar, refuse_gradients

INT32 = (-(2**31), 2**31 - 1)
_FLOATS = ("float", "bfloat")

# The extras that can require a gradient, and those of them for which there is none.
FLOAT_EXTRAS = frozenset(name for name, extra in EXTRAS.items() if extra.has_gradient or extra.elements == "float32")
CONSTANT_EXTRAS = tuple(name for name, extra in EXTRAS.items() if name in FLOAT_EXTRAS and not extra.has_gradient)


def take_extras(q: Any, options: dict[str, Any]) -> Extras:
    """Takes the optional tensors out of `options`, which leaves the settings.

    Those that are not `None` become arrays of q's kind in the kernels' dtypes. What is right already is not copied.
    """
    extras = {}
    for name in [*options]:
        if name in GIVEN_SETTINGS:
            continue
        if name not in _GIVEN_EXTRAS:
            raise TypeError(f"got an unexpected keyword argument {name!r}; help(heedful.attention) lists the options")
        if (value := options.pop(name)) is not None:
            extras[name] = convert(q, name, value)
            if name in SCALES:
                _check_scale(name, extras[name])
    return extras


def _check_scale(name: str, scale: Any) -> None:
    forms = "a number, or an array with no axes, [kv_heads] or [sequences, kv_heads]"
    if not hasattr(scale, "__dlpack__"):
        raise TypeError(f"{name} has the type {type(scale).__qualname__}; give {forms}")
    # The kernels read the last two axes, so they would take the heads of `[1, 1, kv_heads, 1]` for sequences.
    if getattr(scale, "ndim", 0) > 2:
        raise ValueError(f"{name} has shape {list(scale.shape)}; give {forms}")


def needs_missing_gradient(extras: Extras) -> bool:
    for name in extras:  # noqa: SIM110, since a generator costs several times as much
        if name in CONSTANT_EXTRAS and getattr(extras[name], "requires_grad", False):
            return True
    return False


def convert(q: Any, name: str, value: Any, elements: Elements | None = None) -> Any:
    """`value` as an array of q's kind with these `elements`, which by default are those of the extra `name`."""
    elements = elements or EXTRAS[name].elements
    torch: Any = sys.modules.get("torch")
    # Each layer of a model passes the same few tensors, which should not pay for the rules.
    if type(value) is getattr(torch, "Tensor", None) and value.dtype is getattr(torch, _READY_DTYPES[elements]):
        return value
    rule = _RULES[elements]
    if name in SCALES and _is_number(value):
        # Filled on the device, so that a graph can capture it.
        torch = torch_of(q)
        return q.new_full((), float(value), dtype=torch.float32) if torch else cast(on_host(q, [value]), "float32")
    if not isinstance(value, (list, tuple)):
        # The native half says what is wrong with anything else.
        return rule(q, name, value) if hasattr(value, "dtype") and hasattr(value, "__dlpack__") else value
    if rule in (_float32, _like_q):
        _refuse_listed_gradients(name, value)
    try:
        array = on_host(q, value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeError(f"{name} cannot be made into an array: {error}") from None
    if rule in (_float32, _like_q):
        # PyTorch has rounded floats to its default dtype, which may be narrower.
        torch = torch_of(q)
        array = torch.tensor(value, dtype=torch.float32, device="cpu") if torch else cast(array, "float32")
    return beside(q, rule(q, name, cast(array, "int32") if 0 in array.shape and rule is _integers else array))


def _is_number(value: Any) -> bool:
    return (isinstance(value, numbers.Real) and not isinstance(value, bool)) or is_traced_scalar(value)


def _refuse_listed_gradients(name: str, items: Sequence[Any]) -> None:
    """Making an array of a list reads only the numbers out of its tensors."""
    for index, item in enumerate(items):
        if isinstance(item, (list, tuple)):
            _refuse_listed_gradients(f"{name}[{index}]", item)
        elif not isinstance(item, (int, float)):
            refuse_gradients("a list has none (torch.stack keeps it)", {f"{name}[{index}]": item})


def _integers(q: Any, name: str, array: Any) -> Any:
    dtype = dtype_name(array)
    if dtype == "int32":
        return array
    if not dtype.startswith(("int", "uint")):
        raise TypeError(f"{name} is {array.dtype}; give integers")
    # Wrapping round would turn a number that is far too large into one that looks right.
    if dtype in ("int64", "uint64"):
        # PyTorch cannot clip uint64.
        array = namespace(array).clip(array if dtype == "int64" else cast(array, "int64"), *INT32)
    return cast(array, "int32")


def _float32(q: Any, name: str, array: Any) -> Any:
    dtype = dtype_name(array)
    if not dtype.startswith(_FLOATS):
        remedy = "give floats, and booleans as mask" if name == "bias" else "give floats"
        raise TypeError(f"{name} is {array.dtype}; {remedy}")
    return array if dtype == "float32" else cast(array, "float32")


def _like_q(q: Any, name: str, array: Any) -> Any:
    if is_fp8(q):
        return array if dtype_name(array) == "bfloat16" else _float32(q, name, array)
    is_like_q = array.dtype is getattr(q, "dtype", None) or dtype_name(array) == dtype_name(q)
    return array if is_like_q else _float32(q, name, array)


def _booleans(q: Any, name: str, array: Any) -> Any:
    dtype = dtype_name(array)
    if dtype.startswith(_FLOATS):
        raise TypeError(f"{name} is {array.dtype}; give booleans, true to attend, and numbers to add as bias")
    return elementwise(array, lambda stored: stored != 0) if dtype.startswith(("int", "uint")) else array


_RULES: dict[Elements, Callable[[Any, str, Any], Any]] = {
    "int32": _integers,
    "bool": _booleans,
    "float32": _float32,
    "like q": _like_q,
}
# A dtype that each rule leaves as it is.
_READY_DTYPES = {"int32": "int32", "bool": "bool", "float32": "float32", "like q": "float32"}
_GIVEN_EXTRAS = frozenset(EXTRAS.keys() & Keywords.__annotations__.keys())
