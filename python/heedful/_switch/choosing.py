"""Which of PyTorch's calls Heedful takes. The speeds behind these rules are in docs/performance.md."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from heedful._switch.activation import is_everywhere, note
from heedful._tracking import is_dynamo_tracing, is_recorded, run_while_compiling
from heedful.compat import _fallback


def objection(q: Any, k: Any, v: Any, mask: Any = None) -> str | None:
    """Why Heedful leaves a call on these tensors to PyTorch, whichever function it is of."""
    if _is_exporting():
        return "an exported graph should run without Heedful"
    if (obstacle := _fallback.obstacle((q, k, v, mask))) is not None:
        return f"Heedful cannot run {obstacle}"
    return _doubt(q.get_device())


def attempt(name: str, reason: str | None, ours: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Our result, or `None` if there is a reason against it or Heedful refuses. Either way, the call is counted."""
    result = None
    if reason is None:
        try:
            result = ours(*arguments)
        except (NotImplementedError, TypeError, ValueError) as error:
            # If the call is simply wrong, PyTorch says so in the words that the program expects.
            reason = f"Heedful refused it ({str(error).splitlines()[0]})"
    if not (is_recorded(torch) or torch._guards.TracingContext.try_get()):
        note(name, reason)
    elif is_dynamo_tracing() or not torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL):
        # Dynamo comes to each call first, and its back end again.
        note(f"{name}, traced", reason)
    return result


@run_while_compiling
def _is_exporting() -> bool:
    # Asked directly, Dynamo always says yes.
    return torch.compiler.is_exporting()


@run_while_compiling
def _doubt(ordinal: int) -> str | None:
    hardware = _unmeasured(ordinal)
    return None if hardware is None or is_everywhere() else f"Heedful is not known to be as fast on {hardware}"


@functools.cache
def _unmeasured(ordinal: int) -> str | None:
    """The name of that GPU, or for -1 of the CPU, unless Heedful was measured to be ahead on its kind."""
    if ordinal < 0:
        return None if torch.backends.cpu.get_cpu_capability().startswith("AVX") else "a CPU with no AVX2"
    major, minor = torch.cuda.get_device_capability(ordinal)
    return None if major == 9 else f"sm_{major}{minor}"
