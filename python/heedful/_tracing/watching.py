"""Seeing whether a function computes with tensors besides indexing them. Importing this imports PyTorch."""

from typing import Any

from torch.overrides import TorchFunctionMode

from heedful._tracing.program import Trace
from heedful._tracing.proxies import Proxy

# What a fingerprint has, or what no proxy depends on.
_FORESEEN = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "requires_grad", "device", "is_cuda"}
)


class Watcher(TorchFunctionMode):
    """Such a result, as of `table.T` or `length.item()`, would be stale in the next call."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if Proxy not in types and name not in _FORESEEN:
            self._trace.is_repeatable = False
        return function(*arguments, **keywords or {})
