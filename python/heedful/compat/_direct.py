"""A small step takes the host longer than the GPU, so the plainest calls are first tried with no preparation."""

from typing import Any

from heedful import _native
from heedful._options import Extras, Settings
from heedful._seeds import draw_seed
from heedful._tracking import GRADIENT, autograd
from heedful.compat._limits import WIDEST_VALUES_ON_GPU

# Where a call raises one of these, the long way converts it, falls back, or says what is wrong in the caller's words.
REFUSALS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def attempt(demanded: int, q: Any, k: Any, v: Any, extras: Extras, settings: Settings) -> Any:
    """The output, or `None`. `demanded` is from `demands`. Dropout has its seed, and a bias counts in `demanded`."""
    try:
        if not demanded:
            return _native.attention(q, k, v, extras, settings, False, None)
        if demanded == GRADIENT and (q.is_cpu or q.shape[-1] <= WIDEST_VALUES_ON_GPU >= v.shape[-1]):
            return autograd().attend(q, k, v, extras, settings, False)
    except REFUSALS:
        pass
    return None


def usual_seed(demanded: int, q: Any, k: Any, v: Any) -> Any:
    """A seed for dropout, or `None` unless these are plain tensors that the kernels take with or without gradients."""
    is_usual = demanded <= GRADIENT and _native.usual_place((q, k, v, None), WIDEST_VALUES_ON_GPU) is not None
    return draw_seed(q) if is_usual else None
