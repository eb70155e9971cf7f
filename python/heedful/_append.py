"""New tokens for a KV cache."""

from dataclasses import dataclass
from typing import Any

from heedful import _native
from heedful._extras import convert
from heedful._options import Extras, Settings
from heedful._tracking import is_tracked, refuse_gradients


@dataclass(slots=True)
class Rotary:
    """The angles of RoPE, the rotary embedding. It turns the first `2 * pairs` channels, and leaves the others.

    Attributes:
        cos: `[positions, pairs]`.
        sin: Like `cos`.
        interleaved: Pair `i` is channels `2i` and `2i + 1`, as in GPT-J, rather than `i` and `i + pairs`, as in Llama.
    """

    cos: Any
    sin: Any
    interleaved: bool = False


@dataclass(slots=True)
class Append:
    """New keys and values, which `heedful.attention` writes into its KV cache after each sequence's `kv_lengths`.

    Attributes:
        k: `[sequences, new_len, kv_heads, head_dim]`, or packed as a varlen q is.
        v: Likewise. `None` where the cache's values are a slice of its keys' channels, as in MLA, and for records.
        rotary: Applies RoPE to the new keys and q. A sequence's new token `i` has the position `kv_lengths + i`.
        slot_mapping: `[tokens]`, as in vLLM: where each token of k and v, which are then `[tokens, kv_heads, width]`,
            goes instead. Slot `s` is row `s % page_size` of page `s // page_size`, and a negative one is padding.
            `kv_lengths` must then count the new tokens already. It cannot go with `rotary`.
    """

    k: Any
    v: Any
    rotary: Rotary | None = None
    slot_mapping: Any = None


def store(append: Append, q: Any, k: Any, v: Any, extras: Extras, settings: Settings) -> tuple[Any, Any]:
    """Writes into the caches k and v. Returns q, rotated if that is asked for, and the new lengths."""
    if not isinstance(append, Append) or not isinstance(append.rotary, (Rotary, type(None))):
        raise TypeError("append must be a heedful.Append, whose rotary is a heedful.Rotary or None")
    if "kv_lengths" not in extras:
        raise ValueError("append needs kv_lengths, the slots that each sequence has filled before the call")
    if "cu_seqlens_k" in extras:
        raise ValueError("append needs a cache with a batch axis or pages, not one packed by cu_seqlens_k")
    if append.v is None and ("k_scale" in extras) != ("v_scale" in extras):
        raise ValueError("an append with no v stores the values as part of the keys; give v_scale the same as k_scale")
    if append.slot_mapping is None:
        return _write(append, q, k, v, extras, settings)
    store_mapped(append, k, v, extras, settings)
    return q, extras["kv_lengths"]


def store_mapped(append: Append, k: Any, v: Any, extras: Extras, settings: Settings) -> None:
    """Writes by the slot mapping, which needs no queries and of the extras only the scales."""
    tables: Extras = {name: extras[name] for name in ("k_scale", "v_scale") if name in extras}
    tables["slot_mapping"] = convert(k, "slot_mapping", append.slot_mapping, "int32")
    if append.rotary is not None:
        raise ValueError("rotary cannot be combined with slot_mapping, which gives no positions")
    _write(append, append.k, k, v, tables, settings)


def _write(append: Append, q: Any, k: Any, v: Any, extras: Extras, settings: Settings) -> tuple[Any, Any]:
    cos = sin = rotary = None
    if append.rotary is not None:
        cos, sin = convert(q, "cos", append.rotary.cos, "like q"), convert(q, "sin", append.rotary.sin, "like q")
        rotary = (cos, sin, append.rotary.interleaved)
    if not is_tracked(q, k, v, append.k, append.v, cos, sin):
        return _native.append(q, (k, v), (append.k, append.v), extras, rotary, settings)

    from heedful import _operators

    named = {"q": q, "k": k, "v": v, "append.k": append.k, "append.v": append.v, "cos": cos, "sin": sin}
    refuse_gradients("a call that appends has none", named)
    return _operators.append(q, (k, v), (append.k, append.v), extras, rotary, settings)
