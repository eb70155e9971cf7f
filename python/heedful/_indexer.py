"""`heedful.indexer`."""

import numbers
import operator
from typing import Any

from heedful import _native
from heedful._arrays import Array, namespace, torch_of
from heedful._autocast import autocast_inputs
from heedful._extras import INT32, convert
from heedful._options import Anchor, Device
from heedful._tracking import is_recorded


def indexer(
    q: Array,
    k: Array,
    weights: Array,
    top: int,
    *,
    k_scale: Any = None,
    causal: bool = False,
    anchor: Anchor = "bottom-right",
    compress_ratio: int = 1,
    q_start: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    kv_lengths: Any = None,
    left_padding: Any = None,
    page_table: Any = None,
    device: Device = "auto",
    threads: int | None = None,
) -> Array:
    """Selects each query's best keys, as DeepSeek's lightning indexer does, for `heedful.attention(indices=)`.

    The score of a key is `k_scale * sum(weights * relu(q @ key))`, over the query's heads. The scores of all queries
    are never in memory together. There is no gradient. Autocast converts q and k as for `heedful.attention`.

    Args:
        q: `[batch, q_len, heads, head_dim]`, in k's dtype, or in 16 bits if that is FP8. If it has scales of its own,
            multiply the weights by them.
        k: `[batch, kv_len, 1, head_dim]`, or with a `page_table` `[pool, page_size, 1, head_dim]`.
        weights: `[batch, q_len, heads]`, of any sign. They are used in float32.
        top: The length of each list.
        k_scale: A number for each key, shaped like k without its last two axes.
        causal: Hides the keys after a query's position.
        anchor: As for `heedful.attention`.
        compress_ratio: The tokens that each key is pooled from, as in V4. A query sees a key once it is complete: at
            position `p`, the first `(p + 1) // compress_ratio`. It needs `q_start`, or the anchor `"top-left"`.
        q_start: The position of each sequence's first query in tokens, in place of the anchor: `[sequences]` or an int.
        cu_seqlens_q: As for `heedful.attention`. q, the weights and the result then need no batch axis.
        cu_seqlens_k: As for `heedful.attention`.
        kv_lengths: As for `heedful.attention`. It counts keys, also where they are pooled.
        left_padding: As for `heedful.attention`.
        page_table: As for `heedful.attention`.
        device: As for `heedful.attention`.
        threads: As for `heedful.attention`.

    Returns:
        int32 `[batch, q_len, 1, top]`: the selected slots in rising order, and then -1. Of equal scores the lower slot
        wins, and a score with a term that is not finite beats every number.
    """
    torch = torch_of(q)
    is_traced = torch is not None and is_recorded(torch)
    if not is_traced:
        top, compress_ratio = _count("top", top, 0), _count("compress_ratio", compress_ratio, 1)
        if isinstance(q_start, numbers.Number):
            q_start = _count("q_start", q_start, INT32[0])
    q, k, _ = autocast_inputs(q, k, k)
    if torch and isinstance(q_start, (numbers.Integral, torch.SymInt)):
        # Filled on the device, so that a graph can capture it.
        q_start = torch.full((1,), q_start, dtype=torch.int32, device=q.device)
    integers = {
        "q_start": [q_start] if isinstance(q_start, numbers.Integral) else q_start,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "kv_lengths": kv_lengths,
        "left_padding": left_padding,
        "page_table": page_table,
    }
    extras = {name: convert(q, name, value, "int32") for name, value in integers.items() if value is not None}
    if k_scale is not None:
        extras["k_scale"] = _without_last_axes(convert(q, "k_scale", k_scale), k)
    inputs = q, k, convert(q, "weights", weights, "float32")
    settings = {"causal": causal, "anchor": anchor, "device": device, "threads": threads}
    run = _native.indexer
    if is_traced:
        from heedful import _operators

        run = _operators.indexer
    indices: Array = run(inputs, extras, settings, top, compress_ratio)
    return indices


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} has the type {type(value).__qualname__}; give an int")
    if not least <= operator.index(value) <= INT32[1]:
        raise ValueError(f"{name} is {value}; give an int from {least} to {INT32[1]}")
    return operator.index(value)


def _without_last_axes(scale: Any, k: Any) -> Any:
    """Quantising with `keepdim` leaves those of k's head and channels."""
    while getattr(scale, "ndim", 0) > max(getattr(k, "ndim", 4) - 2, 0) and scale.shape[-1] == 1:
        scale = namespace(scale).squeeze(scale, -1)
    return scale
