"""Whether PyTorch must see a call. If so it goes through `_operators`, which costs the host more."""

import sys
from typing import Any

from heedful._settings import flag


def is_plain(q: Any, k: Any, v: Any) -> bool:
    """A quick way to know of most calls that they are neither tracked nor under autocast. A no proves nothing."""
    torch: Any = sys.modules.get("torch")
    tensor: Any = getattr(torch, "Tensor", ())
    if not isinstance(q, tensor):
        return True
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_any_autocast_enabled():
        return False
    try:
        return not ((q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled())
    except AttributeError:
        return False


def is_tracked(first: Any, *others: Any) -> bool:
    """Whether these are tensors that are being traced, or of which one needs a gradient."""
    torch: Any = sys.modules.get("torch")
    if not isinstance(first, getattr(torch, "Tensor", ())):
        return False
    if torch.is_grad_enabled():
        for array in (first, *others):
            if getattr(array, "requires_grad", False):
                return True
    return is_recorded(torch)


def is_recorded(torch: Any) -> bool:
    """Whether the compiler or `make_fx` is making a graph, from which a kernel that it did not see would be missing."""
    if torch.compiler.is_compiling():
        return True
    core = torch._C
    return core._len_torch_dispatch_stack() > 0 and bool(core._get_dispatch_mode(core._TorchDispatchModeKey.PROXY))


def is_traced_scalar(value: Any) -> bool:
    """Whether this is a NumPy scalar as the compiler shows it: an array with no axes."""
    ndarray: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
    if not isinstance(value, ndarray) or value.ndim != 0:
        return False
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return compiler is not None and bool(compiler.is_compiling())


def refuse_gradients(reason: str, arrays: dict[str, Any]) -> None:
    """Raises rather than drop the gradient of one of `arrays`."""
    for name, array in arrays.items():
        if getattr(array, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
            raise NotImplementedError(
                f"{name} requires a gradient, but {reason}; call under torch.no_grad(), or pass {name}.detach()"
            )


def deliver(results: tuple[Any, Any], return_lse: bool, out: Any) -> Any:
    """What the caller asked for, of an operator's new output and log-sum-exp."""
    return_lse = flag("return_lse", return_lse)
    output = results[0] if out is None else out.copy_(results[0])
    return (output, results[1]) if return_lse else output
