"""The cheapest way to the kernels that a forward call allows: straight there, a node of autograd, or an operator."""

from typing import Any

from heedful import _native
from heedful._append import Append, store
from heedful._arrays import is_fp8, torch_of
from heedful._autocast import autocast_inputs
from heedful._blocks import open_block_mask
from heedful._extras import FLOAT_EXTRAS, needs_missing_gradient, take_extras
from heedful._functions import bind_functions, narrow_for_call, take_functions
from heedful._options import FUNCTIONS, GIVEN_SETTINGS, Extras, Settings, flag
from heedful._records import as_fp8, is_records
from heedful._seeds import split_seed
from heedful._tracking import (
    AUTOCAST,
    GRADIENT,
    OPERATOR,
    autograd,
    deliver,
    demands,
    is_dynamo_tracing,
    is_recorded,
    is_tracked,
    refuse_gradients,
)


def attend(
    q: Any,
    k: Any,
    v: Any,
    options: dict[str, Any],
    return_lse: bool = False,
    out: Any = None,
    append: Append | None = None,
    joins_gradients: bool = False,
    lse_of_keys: bool = False,
    refuses_late: bool = False,
    unrounded: bool = False,
) -> Any:
    """`heedful.attention`, with its options in a dictionary that this changes and keeps.

    With `refuses_late`, only a backward pass says that there is no gradient through 8 bits, as in other libraries.
    """
    has_8_bits = getattr(getattr(k, "dtype", None), "itemsize", 0) == 1
    found = demands(q, k, v)
    # A graph's operators take the bytes, since the compiler would copy a whole cache to append to a view of it.
    if has_8_bits and not (found & OPERATOR and is_recorded(torch_of(q))):
        k, v = as_fp8(k, v)
    if found & AUTOCAST and None is out is append:
        q, k, v = autocast_inputs(q, k, v)

    extras: Extras = {}
    settings, functions = options, None
    if options:
        # Most calls have no optional tensor, and should not pay for looking at each option.
        if not GIVEN_SETTINGS.issuperset(options):
            if not FUNCTIONS.isdisjoint(options):
                functions = take_functions(options)
            extras = take_extras(q, options)
        if "dropout" in settings or "seed" in settings:
            split_seed(q, settings, extras)
    if joins_gradients:
        settings["joins_gradients"] = True
    if lse_of_keys:
        settings["lse_of_keys"] = True
    if unrounded:
        settings["unrounded"] = True
    if append is not None:
        refuse_gradients("a call that appends has none", extras)
        q, extras["kv_lengths"] = store(append, q, k, v, extras, settings)
    if functions is not None:
        score_mod, mask_mod, blocks = functions
        if blocks is not None:
            mask_mod = open_block_mask(q, k, blocks, mask_mod, extras, settings)
        if found & OPERATOR and is_dynamo_tracing():
            from heedful._operators import capturing

            if not refuses_late:
                _refuse_gradients_through_8_bits(q, k, v, extras, settings)
            if out is not None:
                refuse_gradients("a call with out has none", {"q": q, "k": k, "v": v, "out": out, **extras})
            return deliver(capturing.attention(q, k, v, score_mod, mask_mod, extras, settings), return_lse, out)
        bind_functions(q, k, score_mod, mask_mod, extras, settings)
        if append is not None:
            refuse_gradients("a call that appends has none", extras)
        if not found & OPERATOR:
            narrow_for_call(q, k, extras, settings)

    if not found and out is None and (not extras or FLOAT_EXTRAS.isdisjoint(extras)):
        return _native.attention(q, k, v, extras, settings, return_lse, out)
    if (has_8_bits or "precision" in settings) and not refuses_late:
        _refuse_gradients_through_8_bits(q, k, v, extras, settings)
    if found & GRADIENT and out is None and not (extras and needs_missing_gradient(extras)):
        try:
            return autograd().attend(
                q, k, v, extras, settings, return_lse is not False and flag("return_lse", return_lse)
            )
        except TypeError:
            # The operator takes more kinds of tensor, or says what is wrong.
            pass
    if not (found & OPERATOR or is_tracked(q, k, v, out, *extras.values())):
        return _native.attention(q, k, v, extras, settings, return_lse, out)

    from heedful import _operators

    if out is not None:
        refuse_gradients("a call with out has none", {"q": q, "k": k, "v": v, "out": out, **extras})
    return deliver(_operators.attention(q, k, v, extras, settings), return_lse, out)


def _refuse_gradients_through_8_bits(q: Any, k: Any, v: Any, extras: Extras, settings: Settings) -> None:
    """The backward pass would refuse too, but far from the call."""
    if settings.get("precision") == "8bit":
        refuse_gradients("there is no gradient through the precision 8bit", {"q": q, "k": k, "v": v, **extras})
    elif is_fp8(k) or is_records(k):
        refuse_gradients("there is no gradient through FP8 tensors", {"q": q, "k": k, "v": v, **extras})
