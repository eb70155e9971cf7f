"""The node that autograd records for a call.

A small step of training takes the host longer than the GPU, and each trip through PyTorch's dispatcher costs more than
our launch. So both passes go straight to the kernels unless something has to see them as operators.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from heedful import _native
from heedful._functions import score_tensors
from heedful._options import Extras, Settings

_is_tracing: Any = getattr(torch._C, "_is_tracing", None) or torch.jit.is_tracing  # type: ignore[attr-defined]


def attend(q: Any, k: Any, v: Any, extras: Extras, settings: Settings, return_lse: bool) -> Any:
    """Raises `TypeError` for tensors that are not plain memory, and where only an operator can be recorded."""
    if _are_functorch_transforms_active() or _is_tracing():
        raise TypeError("torch.func and torch.jit.trace need Heedful's operators")
    if "window" in settings and type(window := settings["window"]) is not tuple and window is not None:
        # It may be a list, which its owner is free to change before the backward pass.
        settings = _native.plain_settings(settings)
    call = (_native.attention, extras, settings, False, return_lse)
    if not extras:
        return record(q, k, v, None, None, call)
    if "score_mod" in settings:
        return record(q, k, v, extras.get("bias"), extras.get("sinks"), call, *score_tensors(extras))
    return record(q, k, v, extras.get("bias"), extras.get("sinks"), call)


class HeedfulAttention(torch.autograd.Function):
    """`call` has what computes the pass, the extras, the settings, whether they are `plain`, and `return_lse`.

    The score tensors come after it.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Any, sinks: Any, call: tuple[Any, ...], *_: Any
    ) -> Any:
        run, extras, settings, is_plain, return_lse = call
        out, lse = run(q, k, v, extras, settings, True, None)
        if extras:
            # Checkpointing needs the same order when it recomputes, which it may do by way of the operator.
            names = sorted(extras)
            ctx.to_save = out, lse, q, k, v, *map(extras.get, names)
            ctx.call = names, settings, is_plain, extras.get("seed")
        else:
            ctx.to_save = out, lse, q, k, v
            ctx.call = None, settings, is_plain, None
        if not return_lse:
            return out
        # Else an unused LSE would cost a kernel that fills its gradient with zeros.
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        names, settings, is_plain, seed = ctx.call
        out, lse, inputs, wanted, learns = saved[0], saved[1], saved[2:5], needs[3:5], needs[6:]
        extras = {}
        if names:
            for nth, name in enumerate(names, 5):
                extras[name] = saved[nth]
            if seed is not None:
                # A selective checkpoint may keep the result and draw the seed again, from a generator in another state.
                extras["seed"] = seed
        if learns:
            settings = {**settings, "score_gradients": sum(1 << nth for nth, each in enumerate(learns) if each)}
        if "unrounded" in settings:
            # The backward pass is that of a call that rounds.
            settings = {name: value for name, value in settings.items() if name != "unrounded"}
            out, dout = out.to(inputs[0].dtype), dout if dout is None else dout.to(inputs[0].dtype)
        results = out, lse, torch.zeros_like(out) if dout is None else dout

        gradients = None
        if not (is_dynamo_compiling() or _len_torch_dispatch_stack() or is_grad_enabled() or "page_table" in extras):
            try:  # noqa: SIM105
                gradients = _native.backward(inputs, extras, settings, results, dlse, wanted)
            except (TypeError, ValueError):
                # The dispatcher knows what to do with a gradient that is batched, or in some other way not memory.
                pass
        if gradients is None:
            from heedful import _operators

            settings = settings if is_plain else _operators.plain(settings)
            gradients = _operators.differentiate(inputs, extras, settings, results, dlse, wanted)
        if len(gradients) == 3 and not learns:
            return gradients[0], gradients[1], gradients[2], None, None, None
        others = iter(gradients[3:])
        return *gradients[:3], *[next(others) if is_needed else None for is_needed in needs[3:]]


# `Function.apply` without its part in Python, which serves only `torch.func`.
record: Any = super(torch.autograd.Function, HeedfulAttention).apply
# Likewise for the node's, which only looks `backward` up. It runs on a thread where the interpreter is always cold.
HeedfulAttention._backward_cls.apply = HeedfulAttention.backward  # type: ignore[attr-defined]
