"""Tracing a function under `torch.compile`, whose Dynamo cannot follow our proxies. Importing this imports Dynamo.

Dynamo records the function on tensors with no axes, as the subgraph of a higher-order operator, and finds and guards
what it captures. Whoever runs that graph then calls the subgraph, now with proxies. So all that a back end or an
exported graph sees is our plain operator, with the function's text.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables import higher_order_ops
from torch._higher_order_ops.base_hop import BaseHOP
from torch.overrides import TorchFunctionMode

from heedful import _operators
from heedful._blocks import check_unused
from heedful._functions import bind
from heedful._operators.attending import with_plain_settings
from heedful._options import Extras, Settings
from heedful._tracing import Role, begin, finish
from heedful._tracing.sites import TracingError

_allow_in_graph: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.allow_in_graph
_uncompiled: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable

# It is false while Dynamo records.
_has_proxies = contextvars.ContextVar("has_proxies", default=False)


def attention(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Any, mask_mod: Any, extras: Extras, settings: Settings
) -> Any:
    plain = _operators.plain(settings)

    def subgraph() -> Any:
        return _attention(q, k, v, extras, plain, _call("score", score_mod, q, k), _call("mask", mask_mod, q, k))

    return _with_proxies(subgraph)


def block_mask(like: Tensor, mask_mod: Any, settings: Settings, sizes: Sequence[int], left_out: tuple[str, ...]) -> Any:
    plain = _operators.plain(settings)
    return _with_proxies(lambda: _block_mask(like, plain, sizes, left_out, _call("mask", mask_mod, like, like)))


def _call(role: Role, function: Any, q: Tensor, k: Tensor) -> Any:
    """One of its arguments, which knows its trace, and its result."""
    if function is None:
        return None
    arguments = _arguments(role, q, k)
    return arguments[-1], function(*(arguments if role == "score" else arguments[1:]))


@_allow_in_graph
def _arguments(role: Role, q: Tensor, k: Tensor) -> tuple[Any, ...]:
    if _has_proxies.get():
        return tuple(begin(q, k, role == "score"))
    return tuple(q.new_empty((), dtype=dtype) for dtype in (torch.float32, *[torch.int32] * 4))


def _bound(like: Tensor, extras: Extras, settings: Settings, calls: dict[Role, Any]) -> tuple[Extras, Settings]:
    extras, settings = dict(extras), dict(settings)
    for role, call in calls.items():
        if call is not None and _has_proxies.get():
            bind(role, finish(role, call[0].trace, call[1]), like, extras, settings)
    return extras, settings


@_allow_in_graph
def _attention(q: Tensor, k: Tensor, v: Tensor, extras: Extras, settings: Settings, score: Any, mask: Any) -> Any:
    results = with_plain_settings(q, k, v, *_bound(q, extras, settings, {"score": score, "mask": mask}))
    if not _has_proxies.get() and score is not None and getattr(score[1], "requires_grad", False):
        # Dynamo must know that a captured tensor makes them need gradients.
        return tuple(each + score[1].sum() for each in results)
    return results


@_allow_in_graph
def _block_mask(like: Tensor, settings: Settings, sizes: Sequence[int], left_out: tuple[str, ...], mask: Any) -> Any:
    extras, settings = _bound(like, {}, settings, {"mask": mask})
    check_unused(left_out, settings)
    return _operators.block_mask(like, extras, settings, sizes)


class _WithProxies(BaseHOP):
    def __call__(self, subgraph: Any, *operands: Any, **keywords: Any) -> Any:
        return _run(subgraph, operands)


@_uncompiled
def _run(subgraph: Any, operands: Sequence[Any]) -> Any:
    token = _has_proxies.set(True)
    try:
        return subgraph(*operands)
    except TracingError:
        if not isinstance(subgraph, torch.fx.GraphModule):
            raise
        # This adds the user's line to the same error.
        return torch.fx.Interpreter(subgraph).run(*operands)
    finally:
        _has_proxies.reset(token)


class _IndexWithoutReading(TorchFunctionMode):
    """PyTorch would read the value of an index with no axes, which Dynamo's tensors lack. Any gives the same shape."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is not Tensor.__getitem__:
            return function(*arguments, **keywords or {})
        indices = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
        return arguments[0][tuple(0 if isinstance(each, Tensor) and not each.ndim else each for each in indices)]


class _Recorder(higher_order_ops.BaseHOPVariable):
    _HOP_NAME = "a score_mod or a mask_mod"
    # Its inputs may be views of one tensor, since no back end sees it.
    supports_aliasing = True

    def _call_function(self, *arguments: Any, **keywords: Any) -> Any:
        with _IndexWithoutReading():
            return super()._call_function(*arguments, **keywords)


_with_proxies = _WithProxies("heedful_with_proxies")
higher_order_ops._hop_name_to_variable_class[_with_proxies.__name__] = _Recorder
