"""Arrays of shape `[..., heads, length, head_dim]`, broadcast as in PyTorch and folded into the kernels' four axes."""

import math
from typing import Any

from heedful._arrays import namespace, torch_of
from heedful._attention import attention


def check_arrays(**arrays: Any) -> None:
    for name, array in arrays.items():
        if not hasattr(array, "ndim"):
            raise TypeError(f"{name} has the type {type(array).__qualname__}; give a tensor or an array")


def attend_broadcast(q: Any, k: Any, v: Any, is_grouped: bool, options: dict[str, Any]) -> Any:
    """`options` are keywords of `heedful.attention`. Unless `is_grouped`, heads broadcast like any other axis."""
    rank = max(q.ndim, k.ndim, v.ndim)
    if rank == 4 and q.ndim == k.ndim == v.ndim:
        (batch, heads, _, _), (k_batch, k_heads, _, _), (v_batch, v_heads, _, _) = q.shape, k.shape, v.shape
        if batch == k_batch == v_batch and k_heads == v_heads and (is_grouped or k_heads == heads or k_heads == 1):
            return _attend_in_memory_order(q, k, v, options)

    given = q, k, v
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise _misfit(given, "give each at least 2 axes (length, head_dim)")
    q, k, v = (_with_rank(array, max(rank, 4)) for array in (q, k, v))
    batch = [_common(sizes) for sizes in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True)]
    q_heads, k_heads, v_heads = q.shape[-3], k.shape[-3], v.shape[-3]
    heads = q_heads if is_grouped else _common((q_heads, k_heads, v_heads))
    if any(size is None for size in batch):
        raise _misfit(given, "their batch axes must be equal, or 1")
    if heads is None or any(own != heads and (own == 0 or heads % own != 0) for own in (k_heads, v_heads)):
        raise _misfit(given, "their heads must be equal or 1, or with enable_gqa divide the query's")

    kv_heads = k_heads if k_heads == v_heads else heads
    q, k, v = (_fold(_repeat_heads(x, count), batch) for x, count in ((q, heads), (k, kv_heads), (v, kv_heads)))
    terms = {name: _fold_term(options[name], batch) for name in ("mask", "bias") if name in options}
    out = attention(q, k, v, layout="bhld", **(options | terms))
    return out.reshape((*batch, *out.shape[1:])[-rank:])


def _attend_in_memory_order(q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
    """PyTorch's kernels order the output as q lies in memory, so that a model joins its heads without a copy."""
    if torch_of(q) and torch_of(k) and torch_of(v) and 0 < q.stride(1) < q.stride(2):
        return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)
    return attention(q, k, v, layout="bhld", **options)


def _misfit(given: tuple[Any, ...], remedy: str) -> ValueError:
    q, k, v = (tuple(array.shape) for array in given)
    return ValueError(f"query is {q}, key {k} and value {v}; {remedy}")


def _with_rank(array: Any, rank: int) -> Any:
    return array if array.ndim >= rank else array[(None,) * (rank - array.ndim)]


def _common(sizes: tuple[Any, ...]) -> Any:
    """The size that these broadcast to, or `None`."""
    others = [size for size in sizes if size != 1] or [1]
    return others[0] if all(size == others[0] for size in others) else None


def _repeat_heads(array: Any, heads: int) -> Any:
    *batch, own, length, head_dim = array.shape
    if own == heads:
        return array
    repeated = namespace(array).broadcast_to(array[..., None, :, :], (*batch, own, heads // own, length, head_dim))
    return repeated.reshape((*batch, heads, length, head_dim))


def _fold(array: Any, batch: list[Any]) -> Any:
    """With one batch axis. It is a copy only where no stride could step through them all."""
    rest = array.shape[-3:]
    return namespace(array).broadcast_to(array, (*batch, *rest)).reshape((math.prod(batch), *rest))


def _fold_term(term: Any, batch: list[Any]) -> Any:
    """A mask or a bias, which the kernels broadcast themselves."""
    term = _with_rank(term, len(batch) + 3)
    own = term.shape[:-3]
    if len(own) > len(batch) or any(size != 1 and size != whole for size, whole in zip(own, batch, strict=True)):
        raise ValueError(f"attn_mask has the batch axes {tuple(own)}; give ones that broadcast to {tuple(batch)}")
    return _fold(term, list(own) if all(size == 1 for size in own) else batch)
