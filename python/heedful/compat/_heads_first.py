"""Arrays of shape `[..., heads, length, head_dim]`, broadcast as in PyTorch and folded into the kernels' four axes."""

import math
from collections.abc import Sequence
from typing import Any

from heedful._arrays import namespace, torch_of, unbroadcast
from heedful._dispatch import attend
from heedful._options import TRANSPOSED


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
            return attend(q, k, v, {**options, "layout": layout_of(q) if torch_of(q) else "bhld"})

    given = q, k, v
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise _misfit(given, "give each at least 2 axes (length, head_dim)")
    q, k, v = [_with_rank(array, max(rank, 4)) for array in given]
    (*q_batch, q_heads), (*k_batch, k_heads), (*v_batch, v_heads) = q.shape[:-2], k.shape[:-2], v.shape[:-2]
    batch = q_batch
    if not q_batch == k_batch == v_batch:
        batch = [_common(sizes) for sizes in zip(q_batch, k_batch, v_batch, strict=True)]
    heads = q_heads if is_grouped else _common((q_heads, k_heads, v_heads))
    if any(size is None for size in batch):
        raise _misfit(given, "their batch axes must be equal, or 1")
    if heads is None or any(own != heads and (own == 0 or heads % own != 0) for own in (k_heads, v_heads)):
        raise _misfit(given, "their heads must be equal or 1, or with enable_gqa divide the query's")

    kv_heads = k_heads if k_heads == v_heads else heads
    if (q_heads, k_heads, v_heads) != (heads, kv_heads, kv_heads):
        q, k, v = _repeat_heads(q, heads), _repeat_heads(k, kv_heads), _repeat_heads(v, kv_heads)
    terms: dict[str, Any] = {name: _checked_term(options[name], batch) for name in ("mask", "bias") if name in options}
    out = _attend_folded((q, k, v), terms, batch, options)
    return out if rank >= 4 else out.reshape(tuple(out.shape)[-rank:])


def layout_of(q: Any) -> str:
    """PyTorch's kernels order the output as q lies in memory, so that a model joins its heads without a copy."""
    if q.is_contiguous():
        return "bhld"
    strides = q.stride()
    return TRANSPOSED if 0 < strides[1] < strides[2] else "bhld"


def _attend_folded(inputs: Sequence[Any], terms: dict[str, Any], batch: list[Any], options: dict[str, Any]) -> Any:
    """All the arrays have the batch's rank, and three more axes."""
    q_size = math.prod(batch) * math.prod(inputs[0].shape[-3:]) if terms else 0
    if any(_copied_by_folding(term, batch) > q_size for term in terms.values()):
        # No stride steps through a term that only some batch axes share, and its copy could be as large as the scores.
        axis = min((axis for axis, size in enumerate(batch) if size > 1), key=lambda axis: batch[axis])
        rest, arrays = batch[:axis] + batch[axis + 1 :], (*inputs, *terms.values())
        steps = zip(*(_unstack(array, axis, batch[axis]) for array in arrays), strict=True)
        outs = [_attend_folded(each[:3], dict(zip(terms, each[3:], strict=True)), rest, options) for each in steps]
        return namespace(outs[0]).stack(outs, axis)

    q, k, v = (_fold(array, batch) for array in inputs)
    folded = {name: _fold_term(term, batch) for name, term in terms.items()}
    out = attend(q, k, v, {**options, **folded, "layout": "bhld"})
    return out if len(batch) == 1 else out.reshape((*batch, *out.shape[1:]))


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
    *own, heads, length, width = array.shape
    if own != batch:
        array = namespace(array).broadcast_to(array, (*batch, heads, length, width))
    return array if len(batch) == 1 else array.reshape((math.prod(batch), heads, length, width))


def _unstack(array: Any, axis: int, count: int) -> Sequence[Any]:
    # The gradient of `unbind` is one copy, where that of each index would fill a whole array with zeros.
    parts = array.unbind(axis) if torch_of(array) else list(namespace(array).moveaxis(array, axis, 0))
    return list(parts) * (count // len(parts))


def _checked_term(term: Any, batch: list[Any]) -> Any:
    """A mask or a bias, with the batch's rank."""
    term = _with_rank(term, len(batch) + 3)
    own = term.shape[:-3]
    if len(own) > len(batch) or any(size != 1 and size != whole for size, whole in zip(own, batch, strict=True)):
        raise ValueError(f"attn_mask has the batch axes {tuple(own)}; give ones that broadcast to {tuple(batch)}")
    return term


def _copied_by_folding(term: Any, batch: list[Any]) -> Any:
    """How many elements `_fold_term` would store only to repeat them."""
    shape = unbroadcast(term).shape
    entries = math.prod(shape[:-3])
    return 0 if entries == 1 else (math.prod(batch) - entries) * math.prod(shape[-3:])


def _fold_term(term: Any, batch: list[Any]) -> Any:
    """The kernels broadcast it themselves."""
    stored = unbroadcast(term)
    own = list(stored.shape[:-3])
    folded = _fold(stored, own if all(size == 1 for size in own) else batch)
    return namespace(term).broadcast_to(folded, (folded.shape[0], *term.shape[-3:]))
