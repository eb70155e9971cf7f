"""Proving that a function's integers fit the 32 bits that the kernels give them.

Each step gets the interval of its exact values. Sums, products and bitwise operations may pass 32 bits, as their low
bits are still right, but whatever looks at the whole number must be given one that fits.
"""

import functools
from typing import TypeAlias

Interval: TypeAlias = tuple[int, int]

_ALL = (-(2**31), 2**31 - 1)
_MODULAR = frozenset({"add", "sub", "mul", "neg", "and", "or", "xor", "shl", "select", "wrap"})
_INPUTS = ("batch", "head", "query", "key")


@functools.lru_cache(maxsize=1024)
def widest_loads(name: str, text: str, scalars: tuple[int, ...], sizes: tuple[int, ...]) -> int:
    """How many bits, with the sign, the integers in a function's tensors may have.

    `sizes` has the most sequences, heads, queries and keys. If no width will do, it raises `ValueError`.
    """
    steps = [step.split(" ") for step in text.split(";")]
    for bits in range(32, 0, -1) if "load_int" in text else (32,):
        try:
            failure = _overflow(steps, scalars, sizes, (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1))
        except (IndexError, ValueError):
            # The text is from a damaged graph, which the native half says.
            return bits
        if not failure:
            return bits
    raise ValueError(
        f"with {sizes[2]} queries and {sizes[3]} keys, {name} may give {failure}, and its integers have 32 bits; "
        "convert them to floats before they grow, or with .int() if they are meant to wrap"
    )


def _overflow(steps: list[list[str]], scalars: tuple[int, ...], sizes: tuple[int, ...], loaded: Interval) -> str | None:
    # `None` is what is no integer, or one that was made from a float.
    found: list[Interval | None] = []
    for head, *places in steps:
        operation, _, number = head.partition(":")
        operands = [found[int(place)] for place in places][operation == "select" :]
        for operand in operands[1:] if operation == "shl" else () if operation in _MODULAR else operands:
            if operand and not _fits(operand):
                return f"{max(operand, key=abs)} to `{operation}`"
        if operation in ("int", "int_scalar"):
            value = int(number) if operation == "int" else scalars[int(number)]
            found.append((value, value))
        elif operation in _INPUTS:
            found.append((0, max(sizes[_INPUTS.index(operation)] - 1, 0)))
        elif operation == "load_int":
            found.append(loaded)
        else:
            known = [operand for operand in operands if operand]
            found.append(_interval(operation, *known) if known and len(known) == len(operands) else None)
    return None


def _fits(interval: Interval) -> bool:
    return _ALL[0] <= interval[0] and interval[1] <= _ALL[1]


def _interval(operation: str, a: Interval, b: Interval = (0, 0), *others: Interval) -> Interval | None:
    largest, counts = max(-a[0], a[1]), [min(max(count, 0), 64) for count in b]
    match operation:
        case "wrap":
            return a if _fits(a) else _ALL
        case "neg":
            return -a[1], -a[0]
        case "abs":
            return 0, largest
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "sub":
            return a[0] - b[1], a[1] - b[0]
        case "min":
            return min(a[0], b[0]), min(a[1], b[1])
        case "max":
            return max(a[0], b[0]), max(a[1], b[1])
        case "mod":
            return min(b[0] + 1, 0), max(b[1] - 1, 0)
        case "and" if a[0] >= 0 or b[0] >= 0:
            return 0, min(most for least, most in (a, b) if least >= 0)
        case "and" | "or" | "xor":
            size = 1 << max(max(~least, most, 0) for least, most in (a, b)).bit_length()
            return 0 if min(a[0], b[0]) >= 0 else -size, size - 1
        case "floordiv" if b[0] <= 0 <= b[1]:
            return -largest, largest
        case "floordiv":
            ends = [x // y for x in a for y in b]
        case "mul":
            ends = [x * y for x in a for y in b]
        case "shl":
            ends = [x << count for x in a for count in counts]
        case "shr":
            ends = [x >> count for x in a for count in counts]
        case "select":
            ends = [*a, *b]
        case _:
            return None
    return min(ends), max(ends)
