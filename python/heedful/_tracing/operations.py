"""What a function may call, by the names that Python's operators, PyTorch and NumPy give it."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from heedful._tracing import values as v
from heedful._tracing.sites import Refusal
from heedful._tracing.values import Operand, Value, is_below, real, select

# Below this, three terms of a series are nearer than a function of `1 + x` or a difference from 1 is.
_SMALL = 2.0**-6


def _scaled(operation: str, a: Value, b: Value, *, alpha: Value | None = None) -> Value:
    return v.arithmetic(operation, a, b if alpha is None else b * alpha)


def _divide(a: Value, b: Value, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return v.floor_divide(a, b)
    if "float" in (a.dtype, b.dtype):
        return v.rounded("trunc", a / b)
    quotient = v.floor_divide(a, b)
    return quotient + (is_below(quotient, 0) & v.truth(v.remainder(a, b)))


def _clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    """At a limit the whole gradient is x's, where `maximum` would share it."""
    for limit, name in ((min, "max"), (max, "min")):
        if limit is not None and (x.traits | limit.traits) & (v.LEARNS | v.SCORE):
            x = select(is_below(x, limit) if name == "max" else is_below(limit, x), limit, x)
        elif limit is not None:
            x = v.arithmetic(name, x, limit)
    return x


def _sign(x: Value) -> Value:
    return v.cast(select(v.compare("lt", x, 0), -1, v.compare("lt", 0, x)), x.dtype)


def _near_zero(x: Value, second: float, third: float, elsewhere: Value) -> Value:
    """A function that begins `x + second * x**2 + third * x**3`. A gate times a long distance needs its digits."""
    if x.dtype != "float":
        return elsewhere
    return select(is_below(_magnitude(x), _SMALL), ((x * third + second) * x + 1) * x, elsewhere)


def _log1p(x: Value) -> Value:
    return _near_zero(x, -1 / 2, 1 / 3, real("log", x + 1.0))


def _expm1(x: Value) -> Value:
    return _near_zero(x, 1 / 2, 1 / 6, real("exp", x) - 1)


def _fmod(a: Value, b: Value) -> Value:
    if "float" not in (a.dtype, b.dtype):
        return a - _divide(a, b, rounding_mode="trunc") * b
    return select(is_below(a, 0), -1.0, 1.0) * v.remainder(select(is_below(a, 0), a * -1.0, a), _magnitude(b))


def _softplus(x: Value, beta: Operand = 1.0, threshold: Operand = 20.0) -> Value:
    return select(is_below(threshold, x * beta), x, _log1p(real("exp", x * beta)) / beta)


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (real("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (real("erf", x * math.sqrt(0.5)) + 1)


def _elu(x: Value, alpha: Operand = 1.0) -> Value:
    return select(is_below(0, x), x, _expm1(x) * alpha)


def _leaky_relu(x: Value, negative_slope: Operand = 0.01) -> Value:
    return select(is_below(0, x), x, x * negative_slope)


def _magnitude(x: Value) -> Value:
    return v.signed("abs", v.cast(x, "float"))


def _logical(operation: str, a: Value, b: Value) -> Value:
    return v.bitwise(operation, v.truth(a), v.truth(b))


# These take and give one element at a time. Names that are separated by spaces mean the same.
_POINTWISE: dict[str, Callable[..., Value]] = {
    "add": partial(_scaled, "add"),
    "sub subtract": partial(_scaled, "sub"),
    "mul multiply": partial(v.arithmetic, "mul"),
    "truediv true_divide div divide": _divide,
    "floordiv floor_divide": v.floor_divide,
    "mod remainder": v.remainder,
    "fmod": _fmod,
    "pow power": v.power,
    "square": lambda x: x * x,
    "reciprocal": partial(v.divide, 1.0),
    "neg negative": partial(v.signed, "neg"),
    "pos positive": lambda x: x,
    "abs absolute": partial(v.signed, "abs"),
    "fabs": _magnitude,
    "sign sgn": _sign,
    "minimum": partial(v.arithmetic, "min"),
    "maximum": partial(v.arithmetic, "max"),
    "clamp clip": lambda x, min=None, max=None, a_min=None, a_max=None: _clamp(x, min or a_min, max or a_max),
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "lerp": lambda start, end, weight: start + (end - start) * weight,
    "where": lambda condition, input, other: select(condition, input, other),
    "masked_fill": lambda x, mask, value: select(mask, v.cast(value, x.dtype), x),
    "lt less": partial(v.compare, "lt"),
    "le less_equal": partial(v.compare, "le"),
    "gt greater": lambda a, b: v.compare("lt", b, a),
    "ge greater_equal": lambda a, b: v.compare("le", b, a),
    "eq equal": partial(v.compare, "eq"),
    "ne not_equal": partial(v.compare, "ne"),
    "isnan": lambda x: is_below(x, x, "ne"),
    "isinf": lambda x: is_below(_magnitude(x), math.inf, "eq"),
    "isneginf": lambda x: is_below(x, -math.inf, "eq"),
    "isfinite": lambda x: is_below(_magnitude(x), math.inf),
    **{f"{name} bitwise_{name}": partial(v.bitwise, name) for name in ("and", "or", "xor")},
    **{f"logical_{name}": partial(_logical, name) for name in ("and", "or", "xor")},
    "invert bitwise_not": v.invert,
    "logical_not": lambda x: v.invert(v.truth(x)),
    "lshift left_shift bitwise_left_shift": partial(v.bitwise, "shl"),
    "rshift right_shift bitwise_right_shift": partial(v.bitwise, "shr"),
    **{name: partial(v.rounded, name) for name in ("floor", "ceil", "trunc")},
    "round rint": partial(v.rounded, "round"),
    "frac": lambda x: x - v.rounded("trunc", x),
    **{name: partial(real, name) for name in ("exp", "exp2", "log", "log2", "sqrt", "tanh", "sin", "cos", "erf")},
    "sigmoid expit": partial(real, "sigmoid"),
    "expm1": _expm1,
    "log1p": _log1p,
    "log10": lambda x: real("log2", x) * math.log10(2),
    "rsqrt": lambda x: v.divide(1.0, real("sqrt", x)),
    "hypot": lambda a, b: real("sqrt", v.power(a, 2.0) + v.power(b, 2.0)),
    "tan": lambda x: real("sin", x) / real("cos", x),
    "sinh": lambda x: _near_zero(x, 0.0, 1 / 6, (real("exp", x) - real("exp", x * -1.0)) * 0.5),
    "cosh": lambda x: (real("exp", x) + real("exp", x * -1.0)) * 0.5,
    "erfc": lambda x: 1 - real("erf", x),
    "relu": lambda x: select(is_below(x, 0, "le"), 0, x),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "gelu": _gelu,
    "silu": lambda x: x * real("sigmoid", x),
    "softplus": _softplus,
    "softsign": lambda x: x / (_magnitude(x) + 1),
    "log_sigmoid": lambda x: -_softplus(x * -1.0),
}
POINTWISE = {name: operation for names, operation in _POINTWISE.items() for name in names.split()}


def _sum(items: list[Value]) -> Value:
    return reduce(Value.__add__, [each if each.dtype == "float" else v.cast(each, "int64") for each in items])


def _extreme(operation: str, items: list[Value]) -> Value:
    return reduce(partial(v.arithmetic, operation), items)


# These take the elements of a short row.
REDUCTIONS: dict[str, Callable[[list[Value]], Value]] = {
    "sum": _sum,
    "mean": lambda items: _sum(items) / len(items),
    "any": lambda items: reduce(Value.__or__, map(v.truth, items)),
    "all": lambda items: reduce(Value.__and__, map(v.truth, items)),
    "amin": partial(_extreme, "min"),
    "amax": partial(_extreme, "max"),
}

_CASTS = {"long": "int64", "int": "int32", "short": "int16", "char": "int8", "byte": "uint8", "bool": "bool"}
CASTS = _CASTS | {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16"}


def dtype_among(arguments: list[Any]) -> str | None:
    """The name of the dtype that the arguments of `to`, `astype` and the like ask for, if they ask for one."""
    for each in arguments:
        each = each if isinstance(each, type) else getattr(each, "dtype", each)
        if isinstance(each, type):
            return {"float": "float64", "int": "int64", "bool_": "bool"}.get(each.__name__, each.__name__)
        if type(each).__module__.startswith(("torch", "numpy")) and hasattr(each, "itemsize"):
            return str(each).rpartition(".")[2]
        if isinstance(each, str) and each.startswith(("bool", "int", "uint", "float", "bfloat", "complex")):
            return each
        if isinstance(each, str) and not each.startswith(("cpu", "cuda")):
            raise Refusal(f"it does not know the dtype {each!r}")
    return None
