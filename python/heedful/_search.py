"""`heedful.argmax` and `heedful.argmin`: their signatures and documentation. The work is in `crates/python`."""

from typing import Any

from heedful import _native
from heedful._arrays import Array, torch_of
from heedful._tracking import is_recorded


def argmax(values: Array, /, axis: int | None = None) -> Array:
    """Finds where the largest value lies along an axis.

    The first of equal values wins, and the first NaN wins over all numbers. The work is done where the array lives; on
    a GPU it is queued on PyTorch's current stream.

    Args:
        values: A NumPy array, a PyTorch tensor or an array with DLPack, of float32, float16 or bfloat16, with any rank
            and strides.
        axis: The axis to search, counted from the end if negative. `None` searches the flattened array.

    Returns:
        int64 indices, as an array of the same kind without that axis. An array of rank 0 gives 0.

    Raises:
        TypeError: `values` is of the wrong kind or dtype.
        ValueError: There is no such axis, or it is empty.
    """
    indices: Array = _search(values, axis, True)
    return indices


def argmin(values: Array, /, axis: int | None = None) -> Array:
    """Like `argmax`, for the smallest value. The first NaN wins here too."""
    indices: Array = _search(values, axis, False)
    return indices


def _search(values: Any, axis: int | None, largest: bool) -> Any:
    torch = torch_of(values)
    if torch is None or not is_recorded(torch):
        return _native.search(values, axis, largest)

    from heedful import _operators

    return _operators.search(values, axis, largest)
