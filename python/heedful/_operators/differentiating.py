"""The backward pass, as three operators with the same arguments.

`heedful::backward` is the kernels' own. `heedful::gradients` costs the host more, and serves the rarer cases: it sums
over pages, it has a derivative, and its results are no list, so that either of PyTorch's `vmap`s can loop over it.
`heedful::paged_backward` is for what neither does: pages together with the gradients of score tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from heedful import _native, _pages
from heedful._functions import learned_names
from heedful._operators import unfused
from heedful._operators.arguments import ATTENTION_SCHEMA, POSITIONS, pack, plain, unpack, unpack_to_run
from heedful._operators.registry import define, new_transposed
from heedful._options import TRANSPOSED, Extras, Settings, setting

_OWN_ARGUMENTS = "Tensor out, Tensor lse, Tensor dout, Tensor? dlse, bool dbias, bool dsinks"
OWN = 6


def backward(
    inputs: Sequence[Tensor],
    extras: Extras,
    settings: Settings,
    results: Sequence[Tensor],
    dlse: Tensor | None,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """For `heedful.backward`."""
    arguments = (*results, dlse, *wanted, *pack(inputs, extras, plain(settings)))
    if "page_table" in extras and not settings.get("score_gradients"):
        return _wanted(_gradients(*arguments), wanted)
    gradients: list[Tensor] = (_paged_backward if "page_table" in extras else _backward)(*arguments)
    return gradients


def differentiate(
    inputs: Sequence[Tensor],
    extras: Extras,
    settings: Settings,
    results: Sequence[Tensor],
    dlse: Tensor | None,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """For autograd, where `out` and `lse` are known to be those of the inputs. The settings are `plain`."""
    out, lse, dout = results
    others = (dout, dlse, *wanted, *pack(inputs, extras, settings))
    is_rare = "page_table" in extras or torch.is_grad_enabled() or _is_batched(dout, dlse)
    if is_rare and not settings.get("score_gradients"):
        # The second derivative makes both again from the inputs, so it must not also flow through them.
        return _wanted(_gradients(out.detach(), lse.detach(), *others), wanted)
    gradients: list[Tensor] = (_paged_backward if "page_table" in extras else _backward)(out, lse, *others)
    return gradients


def _is_batched(*gradients: Tensor | None) -> bool:
    if torch.compiler.is_compiling():
        return False
    is_legacy = torch._C._functorch.is_legacy_batchedtensor
    return torch._C._are_functorch_transforms_active() or any(
        each is not None and is_legacy(each) for each in gradients
    )


def _wanted(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    return [gradient for gradient, is_wanted in zip(gradients, (True, True, True, *wanted), strict=True) if is_wanted]


def _all_five(run: Callable[..., list[Tensor]], *arguments: Any) -> tuple[Tensor, ...]:
    (dq, dk, dv, *others), lse, wanted = run(*arguments), arguments[1], arguments[4:OWN]
    return dq, dk, dv, *[others.pop(0) if is_wanted else lse.new_empty(0) for is_wanted in wanted]


def _run_backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, dbias: bool, dsinks: bool, *arguments: Any
) -> list[Tensor]:
    return _native.backward(*unpack_to_run(arguments), (out, lse, dout), dlse, (dbias, dsinks))


def _fake_backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, dbias: bool, dsinks: bool, *arguments: Any
) -> list[Tensor]:
    inputs, extras, settings = unpack(arguments)
    layout = setting(settings, "layout")
    shapes = [list(tensor.shape) for tensor in inputs]
    if "page_table" in extras:
        sequences, pages = (1, 1, *extras["page_table"].shape)[-2:]
        for shape in shapes[1:]:
            shape[0] = sequences
            shape[1 if layout == "blhd" else 2] *= pages
    if layout in ("bhld->blhd", TRANSPOSED):
        gradients = [new_transposed(out, shape, out.dtype) for shape in shapes]
    else:
        gradients = [out.new_empty(shape) for shape in shapes]
    return gradients + _fake_of_extras(extras, settings, lse, dbias, dsinks)


def _fake_of_extras(extras: Extras, settings: Settings, lse: Tensor, dbias: bool, dsinks: bool) -> list[Tensor]:
    names = ["bias"] * dbias + ["sinks"] * dsinks + learned_names(settings)
    return [lse.new_empty(extras[name].shape) for name in names]


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError(
        "heedful.backward has no derivative; let autograd differentiate heedful.attention twice, with no score_mod"
    )


def _run_contiguous(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, dbias: bool, dsinks: bool, *arguments: Any
) -> list[Tensor]:
    inputs, extras, settings = unpack_to_run(arguments)
    run = _pages.backward if "page_table" in extras else _native.backward
    gradients = run(inputs, extras, settings, (out, lse, dout), dlse, (dbias, dsinks))
    return [gradient.contiguous() for gradient in gradients]


def _fake_contiguous(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, dbias: bool, dsinks: bool, *arguments: Any
) -> list[Tensor]:
    inputs, extras, settings = unpack(arguments)
    return [out.new_empty(tensor.shape) for tensor in inputs] + _fake_of_extras(extras, settings, lse, dbias, dsinks)


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    qkv, extras, ctx.settings = unpack(inputs[OWN:])
    ctx.save_for_backward(*inputs[2:4], *qkv, *extras.values())
    ctx.wanted, ctx.names = inputs[4:OWN], list(extras)


def _differentiate_again(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
    places = (2, 3, OWN, OWN + 1, OWN + 2, *(OWN + POSITIONS[name] for name in ctx.names))
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(cotangents[0].device.type, enabled=False):
        # Views keep the derivatives partial where one tensor is several arguments, or was computed from another.
        tensors: list[Any] = [each if each is None else each.view_as(each) for each in ctx.saved_tensors]
        dout, dlse, q, k, v, *others = tensors
        first = unfused.gradients((q, k, v), dict(zip(ctx.names, others, strict=True)), ctx.settings, dout, dlse)
    pairs = zip(_wanted(first, ctx.wanted), _wanted(cotangents, ctx.wanted), strict=True)
    outputs, weights = zip(*[pair for pair in pairs if pair[0].requires_grad], strict=True)
    needed = {place: each for place, each in zip(places, tensors, strict=True) if ctx.needs_input_grad[place]}
    second = torch.autograd.grad(outputs, list(needed.values()), weights, create_graph=is_recorded, allow_unused=True)
    found = dict(zip(needed, second, strict=True))
    return tuple(found.get(place) for place in range(len(ctx.needs_input_grad)))


_backward = define(
    f"backward({_OWN_ARGUMENTS}, {ATTENTION_SCHEMA}) -> Tensor[]",
    _run_backward,
    _fake_backward,
    _refuse_second_derivative,
)
_paged_backward = define(
    f"paged_backward({_OWN_ARGUMENTS}, {ATTENTION_SCHEMA}) -> Tensor[]",
    _run_contiguous,
    _fake_contiguous,
    _refuse_second_derivative,
)
_gradients = define(
    f"gradients({_OWN_ARGUMENTS}, {ATTENTION_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda *arguments: _all_five(_run_contiguous, *arguments),
    lambda *arguments: _all_five(_fake_contiguous, *arguments),
    _differentiate_again,
    _remember,
)
