"""The backward pass of a call with a paged KV cache.

The kernels give each sequence's slots a gradient of their own, for the whole width of the table. That can be many times
the pool, where entries are unused or pages shared. So sequences are taken a few at a time, and summed into the pool's.
"""

import math
from collections.abc import Sequence
from typing import Any

from heedful import _native
from heedful._arrays import cast, namespace, torch_of
from heedful._functions import learned_names
from heedful._options import EXTRAS, HEADS_FIRST, Extras, Settings, setting

# The slots of one launch are no more than the pool's, or than hold this many elements, which keep a GPU busy.
_LEAST_ELEMENTS = 1 << 22

# The rank at which each extra has an axis of sequences, or of q's batch entries, as its first.
_PER_SEQUENCE = {name: extra.sequence_rank for name, extra in EXTRAS.items() if extra.sequence_rank}
_PER_SCORE = [name for name, extra in EXTRAS.items() if extra.is_per_score]
_PER_ENTRY = dict.fromkeys([*_PER_SCORE, "indices"], 4)


def backward(
    inputs: Sequence[Any], extras: Extras, settings: Settings, results: Sequence[Any], dlse: Any, wanted: Sequence[bool]
) -> list[Any]:
    """Like the native function, but the gradients of k and v have the pools' shapes."""
    q, k, v = inputs
    dropout, deterministic, layout = (setting(settings, name) for name in ("dropout", "deterministic", "layout"))
    is_packed = "cu_seqlens_q" in extras
    spans: Sequence[slice | None] = [None]
    if _is_regular(q, k, extras, results):
        page_size = k.shape[1 if layout == "blhd" else 2]
        extras = extras if wanted[0] else _without_unfilled_columns(extras, page_size)
        sequences, columns = extras["page_table"].shape
        step = max(1, max(k.shape[0], _LEAST_ELEMENTS // math.prod(k.shape[1:])) // columns)
        # Which weights are dropped depends on a row's batch entry, and a part of the batch would renumber those.
        # Likewise for a function that asks which sequence it is in.
        asks = any("batch" in settings.get(name, "") for name in ("score_mod", "mask_mod"))
        if step < sequences and (is_packed or not dropout) and not asks:
            spans = [slice(start, min(start + step, sequences)) for start in range(0, sequences, step)]

    pools = _Pool(k, layout, deterministic), _Pool(v, layout, deterministic)
    # The other gradients: a part for each span if they have the batch's axis, and else one sum.
    is_batched = [not is_packed, *([_has_batch(extras["bias"], 4)] if wanted[0] else []), *[False] * wanted[1]]
    is_batched += [False] * len(learned_names(settings))
    parts: list[list[Any]] = [[] for _ in is_batched]
    for span in spans:
        own_q, own, own_results, own_dlse = q, extras, results, dlse
        if span and is_packed:
            own = _of_packed_span(extras, span, page_size)
            if wanted[1]:
                own_results, own_dlse = _of_rows(results, dlse, extras["cu_seqlens_q"], span, layout)
        elif span:
            own_q, own_results, own_dlse = (
                q[span],
                [each[span] for each in results],
                dlse if dlse is None else dlse[span],
            )
            own = extras | {name: extras[name][span] for name in _with_batch(extras, _PER_SEQUENCE | _PER_ENTRY)}
        dq, dk, dv, *others = _native.backward((own_q, k, v), own, settings, own_results, own_dlse, wanted)
        pools[0].add(dk, own["page_table"])
        pools[1].add(dv, own["page_table"])
        del dk, dv
        for so_far, gradient, has_batch in zip(parts, (dq, *others), is_batched, strict=True):
            so_far.append(so_far.pop() + gradient if so_far and not has_batch else gradient)
    dq, *others = (each[0] if len(each) == 1 else namespace(q).concatenate(each) for each in parts)
    return [dq, pools[0].total(), pools[1].total(), *others]


def _is_regular(q: Any, k: Any, extras: Extras, results: Sequence[Any]) -> bool:
    """Whether the arrays can be cut by sequence. If not they are empty, or the native half says what is wrong."""
    table, pool = (tuple(getattr(array, "shape", ())) for array in (extras["page_table"], k))
    if len(table) != 2 or len(pool) != 4 or 0 in table or 0 in pool:
        return False
    leading = [(extras[name], table[0]) for name in ("kv_lengths", "left_padding") if name in extras]
    if "cu_seqlens_q" in extras:
        leading.append((extras["cu_seqlens_q"], table[0] + 1))
    else:
        leading += [(array, table[0]) for array in (q, *results)]
    return all(tuple(getattr(array, "shape", ()))[:1] == (size,) for array, size in leading)


def _has_batch(array: Any, rank: int) -> bool:
    return getattr(array, "ndim", None) == rank and array.shape[0] > 1


def _with_batch(extras: Extras, ranks: dict[str, int]) -> list[str]:
    return [name for name, rank in ranks.items() if _has_batch(extras.get(name), rank)]


def _without_unfilled_columns(extras: Extras, page_size: int) -> Extras:
    """Reading the lengths on a GPU would wait for it."""
    lengths, table = extras.get("kv_lengths"), extras["page_table"]
    if lengths is None or getattr(lengths, "is_cuda", False):
        return extras
    columns, slots = max(1, -(-int(lengths.max()) // page_size)), table.shape[1] * page_size
    terms = [name for name in _PER_SCORE if tuple(getattr(extras.get(name), "shape", ()))[-1:] == (slots,)]
    return (
        extras | {name: extras[name][..., : columns * page_size] for name in terms} | {"page_table": table[:, :columns]}
    )


def _of_packed_span(extras: Extras, span: slice, page_size: int) -> Extras:
    """q stays whole. The rows before the span's make a first sequence with no keys, and those after it have none."""
    table = extras["page_table"]
    library = namespace(table)
    extras = {"kv_lengths": 0 * table[:, 0] + table.shape[1] * page_size} | extras
    spans = dict.fromkeys(_with_batch(extras, _PER_SEQUENCE), span) | {"cu_seqlens_q": slice(span.start, span.stop + 1)}
    return extras | {
        name: library.concatenate([0 * extras[name][:1], extras[name][own]]) for name, own in spans.items()
    }


def _of_rows(results: Sequence[Any], dlse: Any, starts: Any, span: slice, layout: str) -> tuple[Sequence[Any], Any]:
    """With zeros as the gradients of the other packed rows, which have the sinks in their softmax even with no key."""
    out, lse, dout = results
    library = namespace(lse)
    rows = library.arange(lse.shape[-1], **({"device": lse.device} if torch_of(lse) else {}))
    is_own = (rows >= starts[span.start]) & ((rows < starts[span.stop]) | (span.stop + 1 == len(starts)))
    dout = library.where(
        is_own[:, None] if layout in HEADS_FIRST else is_own[:, None, None], dout, library.zeros_like(dout)
    )
    return (out, lse, dout), dlse if dlse is None else library.where(is_own, dlse, library.zeros_like(dlse))


class _Pool:
    """The gradient of a pool. It is summed in float32, since sequences may share a page."""

    def __init__(self, pool: Any, layout: str, deterministic: bool) -> None:
        self._pool, self._is_heads_first, self._deterministic = pool, layout != "blhd", deterministic
        self._sums: Any = None

    def add(self, gradient: Any, page_table: Any) -> None:
        library, (pages, *page) = namespace(gradient), self._pool.shape
        places = library.reshape(page_table, (-1,))
        # Entries that name no page have only zeros to add. They go to one more page, which is dropped: selecting the
        # others would read the table on the host.
        places = library.where((places >= 0) & (places < pages), places, pages)
        if self._is_heads_first:
            by_column = library.reshape(gradient, (*gradient.shape[:2], page_table.shape[-1], *page[1:]))
            gradient = library.swapaxes(by_column, 1, 2)
        terms = cast(library.reshape(gradient, (places.shape[0], *page)), "float32")

        if torch_of(gradient) is None:
            import numpy as np

            self._sums = np.zeros((pages + 1, *page), np.float32) if self._sums is None else self._sums
            np.add.at(self._sums, np.from_dlpack(places).astype(np.intp), np.from_dlpack(terms))
            return
        self._sums = terms.new_zeros((pages + 1, *page)) if self._sums is None else self._sums
        if self._deterministic and gradient.is_cuda:
            # It sorts, where `index_add_` uses atomics. On the CPU it is the other way round.
            self._sums.index_put_((places,), terms, accumulate=True)
        else:
            self._sums.index_add_(0, places, terms)

    def total(self) -> Any:
        sums = self._sums[:-1]
        return cast(sums if torch_of(sums) else namespace(self._pool).asarray(sums), self._pool.dtype)
