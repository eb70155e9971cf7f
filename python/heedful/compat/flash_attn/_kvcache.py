"""`flash_attn_with_kvcache`."""

import numbers
from collections.abc import Sequence
from typing import Any

from heedful._append import Append, Rotary, store
from heedful._arrays import is_fp8, namespace, torch_of
from heedful._dispatch import attend
from heedful._extras import convert
from heedful._options import SCALES, Extras
from heedful.compat.flash_attn._conventions import check_scalars, constant, score_options, their_lse


def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over a KV cache, after writing any new tokens into it. Like the original, it gives no gradients.

    The options that it shares with `flash_attn_func` are described there.

    Args:
        q: Queries, `[batch, q_len, heads, head_dim]`.
        k_cache: `[entries, slots, kv_heads, head_dim]`, or a pool of pages of any size if there is a `block_table`.
            Under a 16-bit q it may be FP8, with a scale of 1.
        v_cache: Likewise.
        k: New keys, `[batch, new_len, kv_heads, head_dim]`, written after `cache_seqlens`.
        v: New values.
        rotary_cos: `[positions, pairs]`: RoPE for the new keys and q. Query `i` has the position `cache_seqlens + i`
            under `causal` or a window, and otherwise `cache_seqlens`.
        rotary_sin: Likewise.
        cache_seqlens: An int or `[batch]`: the slots that are filled before the call. By default all are.
        cache_batch_idx: `[batch]`: each sequence's entry in the cache. By default they are the first ones.
        cache_leftpad: `[batch]`: how many of each sequence's first slots hold no key.
        block_table: `[batch, pages]`: each sequence's pages.
        rotary_interleaved: Pairs are neighbouring channels, rather than one from each half.
        num_splits: With 1, no sequence's result depends on its batch. Otherwise Heedful chooses the split-K.
        return_softmax_lse: Returns `(out, lse)`. `lse` is `+inf` for a query that sees no key.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    check_scalars(rotary_interleaved=rotary_interleaved, num_splits=num_splits, return_softmax_lse=return_softmax_lse)
    _check_arrays(q=q, k_cache=k_cache, v_cache=v_cache)
    check_companions(k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin, cache_seqlens=cache_seqlens)
    q, given = constant(q), (cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    caches, tables = open_cache(q, (k_cache, v_cache), q.shape[0], given)
    if k is not None:
        rotary = None
        if rotary_cos is not None:
            rotary = Rotary(constant(rotary_cos), constant(rotary_sin), bool(rotary_interleaved))
        is_one_position = not causal and options["window"] == (None, None)
        q = append_batch(Append(constant(k), constant(v), rotary), q, caches, tables, is_one_position)

    options |= tables
    options["deterministic"] = bool(num_splits == 1)
    if not return_softmax_lse:
        return attend(q, *caches, options)
    out, lse = attend(q, *caches, options, return_lse=True)
    return out, their_lse(lse)


def open_cache(q: Any, caches: tuple[Any, Any], batch: int, given: Sequence[Any]) -> tuple[tuple[Any, Any], Extras]:
    """The entries in use, and the options for what is `given`: their lengths, indices, left padding and pages."""
    tables, k_cache, v_cache = _tables(q, batch, *given), constant(caches[0]), constant(caches[1])
    if "page_table" not in tables and k_cache.shape[0] > batch:
        return (k_cache[:batch], v_cache[:batch]), tables
    return (k_cache, v_cache), tables


def append_batch(new: Append, q: Any, caches: tuple[Any, Any], tables: Extras, is_one_position: bool) -> Any:
    """Stores the tokens and adds them to the lengths in `tables`. Returns q, rotated if that is asked for."""
    library, (batch, q_len, heads, head_dim) = namespace(q), q.shape
    # As heads of one token, the queries all have its position.
    is_folded = is_one_position and new.rotary is not None and q_len > 1
    tokens = library.reshape(q, (batch, 1, q_len * heads, head_dim)) if is_folded else q
    tokens, tables["kv_lengths"] = store_in_pools(new, tokens, caches, tables)
    return library.reshape(tokens, q.shape) if is_folded else tokens


def store_in_pools(new: Append, q: Any, caches: tuple[Any, Any], tables: Extras) -> tuple[Any, Any]:
    """`store`, where the pools of pages may overlap. transformers' values are its keys' pool, shifted by a page."""
    try:
        return store(new, q, *caches, tables, {})
    except ValueError as error:
        if "page_table" not in tables or "v_cache overlaps k_cache" not in str(error):
            raise
    shared = {name: table for name, table in tables.items() if name not in SCALES}
    of_k, of_v = (shared | ({"k_scale": tables[name]} if name in tables else {}) for name in ("k_scale", "v_scale"))
    store(Append(new.v, None), new.v, caches[1], caches[1], of_v, {})
    return store(Append(new.k, None, new.rotary), q, caches[0], caches[0], of_k, {})


def _check_arrays(**arrays: Any) -> None:
    for name, array in arrays.items():
        if (shape := getattr(array, "shape", None)) is None:
            raise TypeError(f"{name} has the type {type(array).__qualname__}; give an array")
        if len(shape) != 4:
            raise ValueError(f"{name} has {len(shape)} axes; give it 4 (batch, length, heads, head_dim)")
        if array.dtype != arrays["q"].dtype and not is_fp8(array):
            raise TypeError(f"{name} is {array.dtype}; give a cache in q's dtype, {arrays['q'].dtype}, or in FP8")


_COMPANIONS = (
    *(("k", "v"), ("v", "k"), ("k", "cache_seqlens")),
    *(("rotary_cos", "rotary_sin"), ("rotary_sin", "rotary_cos"), ("rotary_cos", "k")),
)


def check_companions(**given: Any) -> None:
    for name, needed in _COMPANIONS:
        if given[name] is not None and given[needed] is None:
            raise ValueError(f"{name} needs {needed}")


def _tables(
    q: Any, batch: int, cache_seqlens: Any, cache_batch_idx: Any, cache_leftpad: Any, block_table: Any
) -> Extras:
    if cache_batch_idx is not None and block_table is not None:
        raise ValueError("cache_batch_idx cannot go with block_table; index the table's rows instead")
    if isinstance(cache_seqlens, numbers.Integral):
        torch = torch_of(q)
        # Filled on the device, so that a graph can capture it.
        cache_seqlens = q.new_full((batch,), cache_seqlens, dtype=torch.int32) if torch else [cache_seqlens] * batch
    given = (
        ("cache_seqlens", "kv_lengths", cache_seqlens),
        ("cache_leftpad", "left_padding", cache_leftpad),
        ("block_table", "page_table", block_table),
        ("cache_batch_idx", "page_table", cache_batch_idx),
    )
    extras = {ours: convert(q, theirs, value, "int32") for theirs, ours, value in given if value is not None}
    if cache_batch_idx is not None:
        if getattr(extras["page_table"], "ndim", None) != 1:
            raise ValueError("cache_batch_idx is not a vector; give one entry of the cache for each sequence")
        # Each entry of the cache is one long page.
        extras["page_table"] = extras["page_table"][:, None]
    return extras
