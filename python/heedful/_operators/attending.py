"""`heedful::attention` and `heedful::backward`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful import _native
from heedful._extras import Extras
from heedful._operators.registry import LIBRARY, SETTINGS, define, flatten, lse_like, unflatten
from heedful._pages import add_to_pool
from heedful._settings import Settings
from heedful._tracking import refuse_gradients

# Those with a gradient come first, in the order of the backward pass's results.
_EXTRAS = (
    *("bias", "sinks", "mask", "alibi_slopes", "seed"),
    *("cu_seqlens_q", "cu_seqlens_k", "kv_lengths", "left_padding", "page_table"),
)
_TENSORS = 3 + len(_EXTRAS)
_ARGUMENTS = ", ".join(["Tensor q, Tensor k, Tensor v", *(f"Tensor? {name}" for name in _EXTRAS), SETTINGS])
_DEVICE_KEYS = (torch.DispatchKey.CUDA, torch.DispatchKey.CPU)


def attention(q: Any, k: Any, v: Any, extras: Extras, settings: Settings) -> tuple[Tensor, Tensor]:
    refuse_gradients("Heedful has none for it", {"alibi_slopes": extras.get("alibi_slopes")})
    results: tuple[Tensor, Tensor] = _attention(*_pack(q, k, v, extras, settings))
    return results


def backward(
    inputs: Sequence[Tensor],
    extras: Extras,
    settings: Settings,
    results: Sequence[Tensor],
    dlse: Tensor | None,
    wanted: Sequence[bool],
) -> list[Tensor]:
    q, k, v = inputs
    gradients: list[Tensor] = _backward(*results, dlse, *wanted, *_pack(q, k, v, extras, settings))
    return gradients


def _pack(q: Tensor, k: Tensor, v: Tensor, extras: Extras, settings: Settings) -> tuple[Any, ...]:
    for name, array in {"k": k, "v": v, **extras}.items():
        if not isinstance(array, Tensor):
            raise TypeError(f"q is a torch.Tensor but {name} has the type {type(array).__qualname__}; give a tensor")
    return q, k, v, *[extras.get(name) for name in _EXTRAS], *flatten(settings)


def _unpack(arguments: Sequence[Any]) -> tuple[Sequence[Tensor], Extras, Any]:
    extras = {name: tensor for name, tensor in zip(_EXTRAS, arguments[3:], strict=False) if tensor is not None}
    return arguments[:3], extras, unflatten(arguments[_TENSORS:])


def _run_attention(*arguments: Any) -> Any:
    (q, k, v), extras, settings = _unpack(arguments)
    return _native.attention(q, k, v, extras, settings, True, None)


def _fake_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    (q, _, v), _, (*_, layout, _, _) = _unpack(arguments)
    out = q.new_empty((*q.shape[:-1], v.shape[-1]))
    return out, lse_like(out, layout)


def _run_backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, dbias: bool, dsinks: bool, *arguments: Any
) -> list[Tensor]:
    return _native.backward(*_unpack(arguments), (out, lse, dout), dlse, (dbias, dsinks))


def _fake_backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, dbias: bool, dsinks: bool, *arguments: Any
) -> list[Tensor]:
    inputs, extras, (*_, layout, _, _) = _unpack(arguments)
    shapes = [list(tensor.shape) for tensor in inputs]
    if "page_table" in extras:
        sequences, pages = (1, 1, *extras["page_table"].shape)[-2:]
        for shape in shapes[1:]:
            shape[0] = sequences
            shape[1 if layout == "blhd" else 2] *= pages
    wanted = [extras[name] for name, is_wanted in (("bias", dbias), ("sinks", dsinks)) if is_wanted]
    return [out.new_empty(shape) for shape in shapes] + [lse.new_empty(tensor.shape) for tensor in wanted]


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    dout = torch.zeros_like(out) if dout is None else dout
    wanted = ctx.needs_input_grad[3:5]
    dq, dk, dv, *others = _backward(out, lse, dout, dlse, *wanted, *tensors, *ctx.settings)
    if (table := tensors[-1]) is not None:
        *_, deterministic, layout, _, _ = ctx.settings
        dk, dv = (
            add_to_pool(gradient, tensors[index], table, layout, deterministic) if ctx.needs_input_grad[index] else None
            for index, gradient in ((1, dk), (2, dv))
        )
    gradients = (dq, dk, dv, *[others.pop(0) if is_wanted else None for is_wanted in wanted])
    return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments_and_keys: Any) -> Any:
        arguments = arguments_and_keys[:-1]
        results = _below_autograd(arguments_and_keys[-1], arguments)
        ctx.save_for_backward(*results, *arguments[:_TENSORS])
        ctx.settings = arguments[_TENSORS:]
        # Else an unused log-sum-exp would cost a kernel that fills its gradient with zeros.
        ctx.set_materialize_grads(False)
        return results

    backward = staticmethod(_differentiate)


def _record(keys: Any, *arguments: Any) -> Any:
    """In place of `register_autograd`, whose cost grows with the square of the arguments: to 0.4 ms for these."""
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments[:_TENSORS]):
        return _Attention.apply(*arguments, keys)  # type: ignore[no-untyped-call]
    return _below_autograd(keys, arguments)


def _below_autograd(keys: Any, arguments: Sequence[Any]) -> Any:
    keys = keys & torch._C._after_autograd_keyset
    # Each trip through the dispatcher converts all the arguments twice, so one that would only come back is left out.
    if keys.highestPriorityTypeId() in _DEVICE_KEYS:
        return _run_attention(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return _attention.redispatch(keys, *arguments)


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError("Heedful has no second derivative of attention")


_attention = define(f"attention({_ARGUMENTS}) -> (Tensor, Tensor)", _run_attention, _fake_attention)
LIBRARY.impl(_attention, _record, "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
_backward = define(
    f"backward(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, bool dbias, bool dsinks, {_ARGUMENTS}) -> Tensor[]",
    _run_backward,
    _fake_backward,
    _refuse_second_derivative,
)
