"""`heedful::attention`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful import _native
from heedful._arrays import is_fp8
from heedful._extras import CONSTANT_EXTRAS
from heedful._functions import score_tensors
from heedful._operators.arguments import ATTENTION_SCHEMA, pack, plain, unpack, unpack_to_run
from heedful._operators.node import HeedfulAttention
from heedful._operators.registry import LIBRARY, define, lse_like, new_transposed
from heedful._options import TRANSPOSED, Extras, Settings, setting
from heedful._records import as_fp8, v_head_dim
from heedful._tracking import refuse_gradients

_DEVICE_KEYS = (torch.DispatchKey.CUDA, torch.DispatchKey.CPU)


def attention(q: Any, k: Any, v: Any, extras: Extras, settings: Settings) -> tuple[Tensor, Tensor]:
    return with_plain_settings(q, k, v, extras, plain(settings))


def with_plain_settings(q: Any, k: Any, v: Any, extras: Extras, settings: Settings) -> tuple[Tensor, Tensor]:
    refuse_gradients("Heedful has none for it", {name: extras.get(name) for name in CONSTANT_EXTRAS})
    results: tuple[Tensor, Tensor] = _attention(*pack((q, k, v), extras, settings))
    return results


def _run(*arguments: Any) -> Any:
    (q, k, v), extras, settings = unpack_to_run(arguments)
    if k.dtype is torch.uint8:
        k, v = as_fp8(k, v)
    return _native.attention(q, k, v, extras, settings, True, None)


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    (q, _, v), _, settings = unpack(arguments)
    layout = setting(settings, "layout")
    rows = q.transpose(-3, -2) if layout == "bhld->blhd" else q
    dtype = torch.float32 if setting(settings, "unrounded") else torch.bfloat16 if is_fp8(q) else q.dtype
    shape = (*rows.shape[:-1], v_head_dim(v))
    out = new_transposed(q, shape, dtype) if layout == TRANSPOSED else q.new_empty(shape, dtype=dtype)
    return out, lse_like(out, layout)


def _record(keys: Any, *arguments: Any) -> Any:
    """In place of `register_autograd`, whose cost grows with the square of the arguments: to 0.4 ms for these."""
    # Each trip through the dispatcher converts all the arguments twice, so one that would only come back is left out.
    is_direct = _is_device_next(keys.raw_repr())
    if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
        return _run(*arguments) if is_direct else _redispatch(keys, arguments)
    inputs, extras, settings = (unpack_to_run if is_direct else unpack)(arguments)
    run = _native.attention if is_direct else lambda *_: _redispatch(keys, arguments)
    call = (run, extras, settings, True, True)
    learned = score_tensors(extras) if "score_mod" in settings else ()
    return HeedfulAttention.apply(*inputs, extras.get("bias"), extras.get("sinks"), call, *learned)  # type: ignore[no-untyped-call]


@functools.cache
def _is_device_next(raw_keys: int) -> bool:
    """Whether nothing stands between autograd and the kernel. Each question to a set of keys costs a microsecond."""
    keys = torch.DispatchKeySet.from_raw_repr(raw_keys) & torch._C._after_autograd_keyset
    return keys.highestPriorityTypeId() in _DEVICE_KEYS


def _redispatch(keys: Any, arguments: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return _attention.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


_attention = define(f"attention({ATTENTION_SCHEMA}) -> (Tensor, Tensor)", _run, _fake)
LIBRARY.impl(_attention, _record, "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
