"""A call's `score_mod` and `mask_mod`, from Python's functions to the settings and extras that the kernels read."""

import sys
import weakref
from typing import Any

from heedful._arrays import cast, dtype_name, namespace, torch_of
from heedful._options import LOADED, Extras, Settings, setting
from heedful._tracing import Program, Role, trace, widest_loads

_READY = ("float32", "bool", "int32", "bfloat16", "float16", "int64")

# By the id of a GPU's tensor: a reference to it, its version and address, and the bits that its integers then fitted.
_checked: dict[int, tuple[Any, tuple[int, int], int]] = {}


def take_functions(options: dict[str, Any]) -> tuple[Any, Any, Any] | None:
    """Takes `score_mod`, `mask_mod` and `block_mask` out of `options`, unless all are `None`."""
    score_mod, mask_mod, blocks = (
        options.pop("score_mod", None),
        options.pop("mask_mod", None),
        options.pop("block_mask", None),
    )
    return None if score_mod is None and mask_mod is None and blocks is None else (score_mod, mask_mod, blocks)


def bind_functions(q: Any, k: Any, score_mod: Any, mask_mod: Any, extras: Extras, settings: Settings) -> None:
    """Traces those that are not `None`, and adds them to the call. `mask_mod` may be traced already."""
    if score_mod is not None:
        bind("score", trace("score", score_mod, q, k), q, extras, settings)
    if mask_mod is not None:
        bind("mask", mask_mod if type(mask_mod) is Program else trace("mask", mask_mod, q), q, extras, settings)


def bind(role: Role, program: Program, q: Any, extras: Extras, settings: Settings) -> None:
    # Such as PyTorch's `noop_mask`.
    if program.text in ("score", "bool:1"):
        return
    settings[f"{role}_mod"] = program.text
    if program.scalars:
        settings[f"{role}_scalars"] = program.scalars
    for name, array in zip(LOADED[role], program.tensors, strict=False):
        if role == "mask" and getattr(array, "requires_grad", False):
            array = array.detach()
        if (dtype := dtype_name(array)) not in _READY:
            array = cast(array, "float32" if "float" in dtype else "int32")
        # The layers of a model that spans GPUs share their functions.
        is_moved = torch_of(array) and torch_of(q) and (not array.ndim or (array.is_cuda and q.is_cuda))
        extras[name] = array.to(q.device) if is_moved else array


def has_functions(settings: Settings) -> bool:
    return "score_mod" in settings or "mask_mod" in settings


def score_tensors(extras: Extras) -> list[Any]:
    return [extras[name] for name in LOADED["score"] if name in extras]


def learned_names(settings: Settings) -> list[str]:
    """The score tensors whose gradients a backward pass returns, after all others."""
    bits = settings.get("score_gradients", 0)
    return [name for nth, name in enumerate(LOADED["score"]) if bits >> nth & 1]


def call_sizes(q: Any, k: Any, extras: Extras, settings: Settings) -> tuple[int, ...] | None:
    """The sequences and the heads, and the most queries and keys that the shapes allow a sequence."""
    try:
        length, heads = (-3, -2) if setting(settings, "layout") == "blhd" else (-2, -3)
        shape, keys = q.shape, k.shape[length]
        keys *= extras["page_table"].shape[-1] if "page_table" in extras else 1
        sequences = extras["cu_seqlens_q"].shape[-1] - 1 if "cu_seqlens_q" in extras else shape[0]
        return sequences, shape[heads], shape[length], keys
    except (AttributeError, IndexError):
        # The native half says what is wrong.
        return None


def narrow_for_call(q: Any, k: Any, extras: Extras, settings: Settings) -> None:
    if sizes := call_sizes(q, k, extras, settings):
        narrow(sizes, extras, settings)


def narrow(sizes: tuple[int, ...], extras: Extras, settings: Settings) -> None:
    """Checks that the functions' integers fit 32 bits, and reads each int64 array by its low halves, in place.

    It needs real tensors, so under the compiler the operator does it.
    """
    for role, names in LOADED.items():
        if (text := settings.get(f"{role}_mod")) is None:
            continue
        bits = widest_loads(f"{role}_mod", text, tuple(settings.get(f"{role}_scalars", ())), sizes)
        if "load_int" not in text:
            continue
        for name in filter(extras.__contains__, names):
            array = extras[name]
            if (dtype := dtype_name(array)) == "int64" or (dtype == "int32" and bits < 32):
                _check_integers(role, array, bits)
            if dtype == "int64":
                extras[name] = _low_halves(array)


def _low_halves(array: Any) -> Any:
    if not hasattr(array, "strides") and not torch_of(array):
        return cast(array, "int32")
    return array[..., None].view(namespace(array).int32)[..., int(sys.byteorder == "big")]


def _check_integers(role: str, array: Any, bits: int) -> None:
    least, most = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    if not getattr(array, "is_cuda", False):
        if 0 not in array.shape and not least <= int(array.min()) <= int(array.max()) <= most:
            raise ValueError(_too_wide(role, array, bits))
        return
    # Reading the answer would wait for the GPU, so it is asserted there, as PyTorch does for an index.
    torch, key = sys.modules["torch"], id(array)
    is_seen = not (array.is_inference() or torch.cuda.is_current_stream_capturing())
    stamp = (array._version, array.data_ptr()) if is_seen else None
    if (known := _checked.get(key)) and known[1] == stamp and known[2] <= bits:
        return
    torch._assert_async((array.clamp(least, most) == array).all(), _too_wide(role, array, bits))
    if stamp:
        _checked[key] = weakref.ref(array, lambda _: _checked.pop(key, None)), stamp, bits


def _too_wide(role: str, array: Any, bits: int) -> str:
    return (
        f"{role}_mod reads an array of shape {list(array.shape)} with integers of over {bits} bits, and what it "
        "computes from those must fit 32; renumber them from 0, or convert them to floats"
    )
