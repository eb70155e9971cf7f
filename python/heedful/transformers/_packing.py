"""Keeping packed documents apart. Their marks reach only the layers, so the first layer looks, for all the others."""

import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from heedful.transformers import _bounds
from heedful.transformers._evaluate import evaluate
from heedful.transformers._masking import Masking, spans


class Search:
    """The search for documents in one forward pass, which all its masks share."""

    def __init__(self) -> None:
        self.marks: Tensor | None = None
        self.rows: tuple[int, ...] = ()
        self.first_layer: int | None = None
        self.bounds: Tensor | None = None


_thread = threading.local()


def current_search(*, is_new_pass: bool = False) -> Search:
    """A model makes all its masks before its first layer runs."""
    if torch.compiler.is_compiling():
        return Search()
    search: Search | None = getattr(_thread, "search", None)
    if search is None or (is_new_pass and search.marks is not None):
        search = _thread.search = Search()
    return search


@dataclass
class Packing:
    """A mask in the parts that documents can be combined with.

    Attributes:
        band: The causal mask and the window, or else a block mask or a dense one.
        keys: `[batch, kv_len]`, false at padding.
        end: The slot after the last query's own.
        chunk: The size of the chunks, if that mask is one of chunks.
        positions: The `position_ids` that the model was given, for layers that are given none.
        stated: Its `cu_seq_lens_q`, likewise.
        is_searched: Positions can add nothing: the model was given none, or the mask has their documents already.
        last: The latest bounds, and the options that they came to.
    """

    shape: tuple[int, ...]
    device: torch.device
    search: Search
    band: Masking
    keys: Tensor | None = None
    end: int | Tensor = 0
    chunk: int | None = None
    positions: Tensor | None = None
    stated: Tensor | None = None
    is_searched: bool = False
    last: tuple[Tensor | None, Masking | None] | None = None

    def separate(self, layer: Any, is_causal: bool, stated: Tensor | None, positions: Tensor | None) -> Masking | None:
        """All the options for a call, or `None` if it has no documents to add."""
        marks = stated = self.stated if stated is None else stated
        if marks is None:
            marks = self.positions if positions is None else positions
            if marks is None or self.is_searched:
                return None
        if not self._can_have_documents(layer, is_causal):
            return None
        search, rows = self.search, self.shape[:3]
        # The first layer comes again in the next pass, and by then the same tensor may hold other values.
        # The compiler would make a graph for each layer whose identity it was asked for.
        asker = None if torch.compiler.is_compiling() else id(layer)
        if search.marks is not marks or search.rows != rows or (asker is not None and search.first_layer == asker):
            search.bounds = self._read_positions(marks) if stated is None else self._read_stated(marks, is_causal)
            search.marks, search.rows, search.first_layer = marks, rows, asker
        if self.last is None or self.last[0] is not search.bounds:
            is_uncounted = stated is None and not _bounds.is_counted(marks)
            self.last = (search.bounds, None if search.bounds is None else self._apply(search.bounds, is_uncounted))
        return self.last[1]

    def _can_have_documents(self, layer: Any, is_causal: bool) -> bool:
        batch, _, q_len, kv_len = self.shape
        if batch == 0 or q_len == 0:
            return False
        if "causal" in self.band or (
            is_causal and ("mask" in self.band or "block_mask" in self.band or q_len == kv_len)
        ):
            return q_len <= kv_len
        # Cross attention and the towers for images and sound are handed the keywords that describe the text.
        config = getattr(layer, "config", None)
        return q_len == kv_len and (config is None or hasattr(config, "vocab_size"))

    def _read_stated(self, stated: Tensor, is_causal: bool) -> Tensor:
        batch, _, q_len, kv_len = self.shape
        # A decoder's one row with no earlier keys is what collators describe, and is not worth a wait.
        if not (is_causal and batch == 1 and q_len == kv_len) and _bounds.is_readable(stated):
            _bounds.check_stated(stated, batch, q_len)
        return _bounds.from_stated(stated.to(self.device), batch, q_len)

    def real_queries(self) -> Tensor | None:
        """`[batch, q_len]`, false at padding."""
        return self.keys if self.keys is None or self.shape[2] == self.shape[3] else self.keys[:, self._query_slots()]

    def _read_positions(self, positions: Tensor) -> Tensor | None:
        batch, _, q_len, _ = self.shape
        if not _bounds.are_text_positions(positions, batch, q_len):
            return None
        bounds = _bounds.from_positions(positions.to(self.device), self.real_queries(), batch)
        return None if bounds is None else bounds.to(self.device)

    def _query_slots(self) -> Tensor:
        return torch.arange(-self.shape[2], 0, device=self.device) + self.end

    def _apply(self, bounds: Tensor, is_uncounted: bool) -> Masking:
        _, _, q_len, kv_len = self.shape
        bounds = bounds.to(self.device)
        masking = {**self.band, "cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
        if q_len != kv_len:
            # A row's first document continues the cache, and its last is followed by a static cache's unused slots.
            rows, columns = bounds // q_len, bounds % q_len
            slots = rows * kv_len + torch.where(columns > 0, columns + self.end - q_len, 0)
            ends_row = (columns[1:] == 0) & (bounds[1:] > bounds[:-1])
            lengths = slots[1:] - slots[:-1] - ends_row * (kv_len - self.end)
            masking.update(cu_seqlens_k=slots.int(), kv_lengths=lengths.int())
        # A function counts along the rows, and an empty document for each token would cost the kernels more than one.
        if "block_mask" in self.band or self.chunk is not None or is_uncounted:
            return self._as_function(masking)
        if self.keys is not None and "mask" not in masking:
            masking["mask"] = self.keys[:, None, None, :]
        return masking

    def _as_function(self, masking: Masking) -> Masking:
        """The same options without varlen: each query sees a span of its row."""
        batch, _, q_len, kv_len = self.shape
        blocks, dense, keys = self.band.get("block_mask"), self.band.get("mask"), self.keys
        first, end = spans(masking, batch, q_len, kv_len, self.device)
        has_own_chunks = torch.zeros_like(first, dtype=torch.bool)
        if self.chunk is not None:
            # Each document but a row's first counts its chunks from its own first token.
            has_own_chunks, own = first > 0, self._query_slots()[:, None]
            first = torch.where(has_own_chunks, own - (own - first) % self.chunk, first)
            end = torch.minimum(end, own + 1)
        table = torch.stack([each.int() for each in (first, end, has_own_chunks)]).view(3, batch, q_len)

        def mask_mod(row: Any, head: Any, query: Any, slot: Any) -> Any:
            seen = (slot >= table[0, row, query]) & (slot < table[1, row, query])
            if blocks is not None or dense is not None:
                shown = dense[row, 0, query, slot] if blocks is None else blocks.mask_mod(row, head, query, slot)  # type: ignore[index]
                seen = seen & (shown | (table[2, row, query] != 0))
            return seen if keys is None else seen & keys[row, slot]

        return evaluate(mask_mod, self.shape, self.device, needs_vmap=blocks is not None)


def across(stated_q: Tensor, stated_k: Tensor, q_len: int, kv_len: int) -> Masking:
    """For one row of cross attention: the stated documents if they cover both sides, and otherwise one document."""
    stated_q, stated_k = stated_q.flatten(), stated_k.flatten()
    fits = (stated_q[-1] == q_len) & (stated_k[-1] == kv_len)
    is_later = torch.arange(stated_q.shape[0], device=stated_q.device) > 0
    return {
        "cu_seqlens_q": torch.where(fits, stated_q, is_later * q_len).int(),
        "cu_seqlens_k": torch.where(fits, stated_k, is_later * kv_len).int(),
    }
