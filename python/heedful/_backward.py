"""`heedful.backward`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic

from heedful import _native, _pages
from heedful._arrays import Array, dtype_name, torch_of
from heedful._blocks import open_block_mask
from heedful._extras import take_extras
from heedful._functions import bind, bind_functions, has_functions, narrow_for_call, take_functions
from heedful._options import Extras, Keywords, Settings, show_keywords
from heedful._seeds import split_seed
from heedful._tracing import trace
from heedful._tracking import OPERATOR, demands, is_dynamo_tracing, is_tracked

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, slots=True)
class Gradients(Generic[Array]):
    """The gradient of each input, in that input's shape.

    Attributes:
        q: In q's dtype, as are `k` and `v`. Rows and slots that the call did not use have zeros.
        bias: float32, if there was a bias.
        sinks: float32, if there were sinks.
        captured: Each float array that the `score_mod` indexed, with its float32 gradient. One that the function
            computed from another, as by `table.T`, is an array of its own.
    """

    q: Array
    k: Array
    v: Array
    bias: Array | None
    sinks: Array | None
    captured: tuple[tuple[Array, Array], ...] = ()


def backward(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    dout: Array,
    *,
    dlse: Array | None = None,
    **options: Unpack[Keywords],
) -> Gradients[Array]:
    """Computes the gradients of a call of `heedful.attention`, for arrays that have no autograd.

    Pass the call's inputs and options as they were, and its `seed` if it had dropout.

    Weights are rebuilt from `lse`, or found again from the scores where float32 rounds that too coarsely. Where `out`
    and `lse` are those of a longer row of keys, as after `heedful.merge`, the gradients are these keys' share of the
    whole.

    Args:
        out: The call's output.
        lse: Its LSE (log-sum-exp).
        dout: The gradient of the output.
        dlse: The gradient of the LSE, float32, if the loss depends on it.
    """
    settings: Settings = {**options}
    if settings.get("seed") is None and settings.get("dropout"):
        raise ValueError("dropout needs the seed that the forward call had; give both calls one")
    functions = take_functions(settings)
    if functions is not None and is_dynamo_tracing():
        # Dynamo cannot follow the tracing, nor know beforehand which arrays get gradients.
        eager: Gradients[Array] = torch_of(q).compiler.disable(backward)(q, k, v, out, lse, dout, dlse=dlse, **options)
        return eager
    score_mod, mask_mod, blocks = functions or (None, None, None)
    extras = take_extras(q, settings)
    split_seed(q, settings, extras)
    bias, sinks = extras.get("bias"), extras.get("sinks")
    if blocks is not None:
        mask_mod = open_block_mask(q, k, blocks, mask_mod, extras, settings)
    bind_functions(q, k, None, mask_mod, extras, settings)
    learned = [] if score_mod is None else _bind_score_mod(q, score_mod, extras, settings)

    run: Any = _pages.backward if "page_table" in extras else _native.backward
    if demands(q, k, v) & OPERATOR or is_tracked(q, k, v, out, lse, dout, dlse, bias, sinks, *learned):
        from heedful import _operators

        run = _operators.backward
    elif has_functions(settings):
        narrow_for_call(q, k, extras, settings)
    wanted = (bias is not None, sinks is not None)
    dq, dk, dv, *others = run((q, k, v), extras, settings, (out, lse, dout), dlse, wanted)
    dbias, dsinks = (others.pop(0) if is_wanted else None for is_wanted in wanted)
    return Gradients(dq, dk, dv, dbias, dsinks, tuple(zip(learned, others, strict=True)))


def _bind_score_mod(q: Any, score_mod: Any, extras: Extras, settings: Settings) -> list[Any]:
    """Returns the float arrays that it reads, and asks for their gradients."""
    program = trace("score", score_mod, q, is_backward=True)
    bind("score", program, q, extras, settings)
    learned = {nth: array for nth, array in enumerate(program.tensors) if "float" in dtype_name(array)}
    if learned:
        settings["score_gradients"] = sum(1 << nth for nth in learned)
    return list(learned.values())


show_keywords(backward)
