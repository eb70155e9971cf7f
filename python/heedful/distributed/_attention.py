"""`ring_attention`: its arguments, and its place in autograd."""

from __future__ import annotations

import inspect
import sys
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import heedful
from heedful._arrays import is_fp8
from heedful._autocast import autocast_inputs
from heedful._options import HEADS_FIRST, Layout, Window
from heedful.distributed import _passes
from heedful.distributed._ring import Facts, Ring
from heedful.distributed._shards import facts_of, require_tensors, require_two_chunks

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Options(TypedDict, total=False):
    """The keywords that do not decide the type of the result."""

    group: ProcessGroup | None
    causal: bool
    window: Window | None
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    deterministic: bool
    layout: Layout


@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[_Options]
) -> Tensor: ...
@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    layout: Layout = "blhd",
    return_lse: bool = False,
    **unsupported: object,
) -> Any:
    """Computes this rank's shard of `heedful.attention` over a sequence that the ranks of `group` hold between them.

    Every rank of the group makes the same call, and later runs its backward pass. Keys and values go round the ranks
    while each computes, so memory follows the length of a shard, not that of the sequence.

    Args:
        q: This rank's queries, in the order that `shard` gives: `[batch, shard_len, heads, head_dim]`.
        k: Its keys, `[batch, shard_len, kv_heads, head_dim]`.
        v: Its values.
        group: By default, all processes.
        causal: As for `heedful.attention` on the whole sequence, as are the other options.
        sinks: The same on every rank. Its gradient is that from this rank's queries, to be summed like any weight's.

    Returns:
        The output for this rank's queries, or `(output, lse)`.

    Raises:
        ValueError: The ranks' shapes, dtypes or options differ, or another rank refused its arguments.
        NotImplementedError: An option of `heedful.attention` that is not listed here was given, or FP8 tensors.
        RuntimeError: Another rank died or failed.
    """
    # Before they travel, and so that both passes see the same values.
    q, k, v = autocast_inputs(q, k, v)
    shared = {"scale": scale, "softcap": softcap, "deterministic": deterministic}
    options: dict[str, Any] = {"causal": causal, "window": window, "sinks": sinks, "layout": layout, **shared}

    def run() -> tuple[Tensor, Tensor]:
        ring = Ring(group)
        facts = ring.agree(lambda: _describe(q, k, v, options, return_lse, unsupported))
        if ring.size == 1:
            alone: tuple[Tensor, Tensor] = heedful.attention(q, k, v, return_lse=True, **options)
            return alone
        inputs = (x if layout == "blhd" else x.transpose(1, 2) for x in (q, k, v))
        schedule = _passes.Schedule(ring, _band(causal, window), shared)
        out, lse = _RingAttention.apply(schedule, facts, *inputs, sinks)  # type: ignore[no-untyped-call]
        return out.transpose(1, 2).contiguous() if layout in HEADS_FIRST else out, lse

    # The compiler must leave the order of transfers and kernels alone. A decorator would import it for everyone.
    out, lse = torch.compiler.disable(run)() if torch.compiler.is_compiling() else run()  # type: ignore[no-untyped-call]
    return (out, lse) if return_lse else out


def _describe(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], return_lse: bool, unsupported: dict[str, object]
) -> Facts:
    """Checks this rank's arguments, and returns what must be the same on every rank."""
    for name in unsupported:
        if name in inspect.signature(heedful.attention).parameters:
            raise NotImplementedError(f"ring_attention does not take {name}; leave it out")
        raise TypeError(f"ring_attention() got an unexpected keyword argument {name!r}")
    tensors = {"q": q, "k": k, "v": v} | ({} if options["sinks"] is None else {"sinks": options["sinks"]})
    require_tensors(**tensors)
    if is_fp8(k):
        raise NotImplementedError(f"ring_attention does not take FP8 tensors, and k is {k.dtype}; widen them")
    if any(x.dim() != 4 for x in (q, k, v)):
        raise ValueError(f"q, k and v have {q.dim()}, {k.dim()} and {v.dim()} axes; give 4 each")

    # A call on no tokens finds what a kernel would refuse, while no transfer is under way.
    axis = 1 if options["layout"] == "blhd" else 2
    with torch.no_grad():
        heedful.attention(
            q.narrow(axis, 0, 0), k.narrow(axis, 0, 0), v.narrow(axis, 0, 0), return_lse=return_lse, **options
        )
    q_len, k_len, v_len = (x.shape[axis] for x in (q, k, v))
    if k_len != v_len:
        raise ValueError(f"k has {k_len} tokens but v has {v_len}; give as many")
    if _band(options["causal"], options["window"]) != (None, None):
        if q_len != k_len:
            raise ValueError(f"q has {q_len} tokens but k has {k_len}; a causal mask or a window needs as many")
        require_two_chunks(q_len)

    return {
        "the call": "ring_attention",
        **facts_of(q=q, k=k, v=v),
        "layout": options["layout"],
        **{name: bool(options[name]) for name in ("causal", "deterministic")},
        "window": _band(False, options["window"]),
        **{name: None if options[name] is None else float(options[name]) for name in ("scale", "softcap")},
        "having sinks": "sinks" in tensors,
        "needing a gradient": torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values()),
    }


def _band(causal: bool, window: Window | None) -> Window:
    """The window, with any causal mask as its right side."""
    sides = (None, None) if window is None else window
    left, right = (None if side is None else min(int(side), sys.maxsize) for side in sides)
    return left, 0 if causal else right


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, schedule: _passes.Schedule, facts: Facts, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        with schedule.ring.failing_together():
            result = _passes.forward(schedule, q, k, v, sinks)
        lse = result.base + result.rest
        ctx.schedule, ctx.facts, ctx.is_coarse = schedule, facts, _passes.watch_coarseness(lse, q.dtype)
        ctx.save_for_backward(q, k, v, sinks, *result)
        ctx.set_materialize_grads(False)
        return result.out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        def describe() -> Facts:
            if torch.is_grad_enabled():
                raise NotImplementedError("Heedful has no second derivative of attention; leave out create_graph")
            return {**ctx.facts, "the call": "the backward pass of ring_attention"}

        q, k, v, sinks, *saved = ctx.saved_tensors
        result = _passes.Result(*saved)
        ctx.schedule.ring.agree(describe)
        with ctx.schedule.ring.failing_together():
            dout = torch.zeros_like(result.out) if dout is None else dout
            return None, None, *_passes.backward(ctx.schedule, (q, k, v), sinks, result, ctx.is_coarse(), dout, dlse)
