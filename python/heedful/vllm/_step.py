"""The batch of one step, cut into the calls that each layer makes. It imports nothing of vLLM's.

No tensor is read from the device, so a CUDA graph can capture any batch.
"""

from dataclasses import dataclass
from typing import Any

import numpy
from torch import Tensor

from heedful._dispatch import attend
from heedful.compat.flash_attn._later import refuse


@dataclass
class Run:
    """Neighbouring sequences, which one call takes.

    Attributes:
        tables: The call's `kv_lengths` and `page_table`, and `cu_seqlens_q` unless they all have as many queries. That
            spares a launch, and lets the decoding kernel start the longest sequences first.
    """

    tokens: slice
    tables: dict[str, Tensor]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], out: Tensor) -> None:
        q, out = q[self.tokens], out[self.tokens]
        if "cu_seqlens_q" not in self.tables:
            shape = (self.tables["kv_lengths"].shape[0], -1, q.shape[1])
            q, out = q.view(*shape, q.shape[2]), out.view(*shape, out.shape[2])
        attend(q, k, v, options | self.tables, False, out)


@dataclass
class Step:
    """What all layers share. vLLM's wrappers of a backend read and set these names."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    runs: list[Run]
    # For a cascade: the slots that all sequences share, which are whole pages, and how many each has after them.
    common_prefix_len: int = 0
    suffix_lens: Tensor | None = None

    @classmethod
    def of(cls, batch: Any, page_size: int, most_decoded: int = 0, common_prefix_len: int = 0) -> "Step":
        """From vLLM's `CommonAttentionMetadata`.

        Args:
            most_decoded: The most queries of a sequence that decodes, or 0 if the host's query lengths may not be those
                that the kernels will meet.
        """
        if isinstance(batch.causal, Tensor):
            raise NotImplementedError("Heedful does not take a causal flag for each sequence")
        refuse("its vLLM backend has no such mask", rswa_prefix_lens=getattr(batch, "rswa_prefix_lens", None))
        count, tokens = batch.num_reqs, batch.num_actual_tokens
        starts, lengths = batch.query_start_loc[: count + 1], batch.seq_lens[:count]
        # The table's width is the kernels' only hint of how far to split the keys.
        table = batch.block_table_tensor[:count, : max(1, -(-int(batch.max_seq_len) // page_size))]
        step = cls(tokens, starts, lengths, table, batch.slot_mapping, bool(batch.causal), [], common_prefix_len)
        if common_prefix_len:
            step.suffix_lens = (lengths - common_prefix_len).clamp_(min=0)
        step.cut(batch, count, tokens, most_decoded)
        return step

    def cut(self, batch: Any, count: int, tokens: int, most_decoded: int) -> None:
        """Makes the runs of the first `count` sequences, which with any padding have these `tokens`."""
        even, first = _even_start(batch, count, tokens, most_decoded) if most_decoded and count else (0, 0)
        self.runs = []
        if even:
            tables = {"kv_lengths": self.seq_lens[:even], "page_table": self.block_table[:even]}
            self.runs.append(Run(slice(first), tables))
        if even < count:
            starts = self.query_start_loc[even : count + 1]
            tables = {"kv_lengths": self.seq_lens[even:count], "page_table": self.block_table[even:count]}
            self.runs.append(Run(slice(first, tokens), tables | {"cu_seqlens_q": starts - first if even else starts}))


def _even_start(batch: Any, count: int, tokens: int, most_decoded: int) -> tuple[int, int]:
    """The sequences and tokens that get a call with no `cu_seqlens_q`: all, none, or the decodes before a prefill."""
    lengths = numpy.diff(batch.query_start_loc_cpu.numpy()[: count + 1])
    each, longest = int(lengths[0]), int(lengths.max())
    if each == longest == lengths.min() and count * each == tokens > 0:
        return count, tokens
    if not 0 < each <= most_decoded < longest:
        return 0, 0
    decodes = int((lengths != each).argmax())
    return decodes, decodes * each
