"""A layer of MLA, under the names that vLLM calls. It imports nothing of vLLM's.

The sequences with few queries come first in a batch, and attend to the latent cache as it is. For the others it is
less work to project keys and values for each head, a chunk of the cache at a time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from heedful._dispatch import attend
from heedful._merge import merge
from heedful.compat.flash_attn._later import refuse
from heedful.vllm._cache import FP8, halves, scales, typed, write
from heedful.vllm._step import Step


@dataclass
class Chunk:
    """Some of the tokens that the prefilling sequences had before this step: their places, and `cu_seqlens_k`."""

    pages: Tensor
    rows: Tensor
    starts: Tensor


@dataclass
class Prefill:
    starts: Tensor
    chunked_context: list[Chunk]


@dataclass
class LatentStep:
    """The batch of one step. vLLM's layer reads these names, and splits the queries by them."""

    num_actual_tokens: int
    num_decodes: int
    num_decode_tokens: int
    num_prefills: int
    slot_mapping: Tensor
    causal: bool
    decode: Step | None
    prefill: Prefill | None

    @classmethod
    def of(cls, batch: Any, decodes: int, page_size: int, chunk_size: int, most_decoded: int = 0) -> "LatentStep":
        """The first `decodes` sequences of vLLM's `CommonAttentionMetadata` attend to the latent cache."""
        step, prefills = Step.of(batch, page_size), batch.num_reqs - decodes
        tokens = int(batch.query_start_loc_cpu[decodes]) if prefills else step.num_actual_tokens
        starts, lengths, table = step.query_start_loc, step.seq_lens, step.block_table
        step.cut(batch, decodes, tokens, most_decoded)
        prefill = None
        if prefills:
            on_host = batch.seq_lens_cpu_upper_bound[: batch.num_reqs] - batch.query_start_loc_cpu[: len(starts)].diff()
            most, cached = int(on_host[decodes:].clamp(min=0).sum()), (lengths - starts.diff())[decodes:].clamp(min=0)
            chunks = _chunks(cached, most, table[decodes:], page_size, chunk_size)
            prefill = Prefill(starts[decodes:] - starts[decodes], list(chunks))
        counts = (step.num_actual_tokens, decodes, tokens, prefills)
        return cls(*counts, step.slot_mapping, step.causal, step if decodes else None, prefill)


def _chunks(lengths: Tensor, most: int, table: Tensor, page_size: int, size: int) -> Iterator[Chunk]:
    """The host knows only that there are at most `most` tokens. Those beyond the last belong to no sequence."""
    starts = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    for first in range(0, most, size):
        tokens = torch.arange(first, min(first + size, most), dtype=torch.int32, device=lengths.device)
        sequence = torch.searchsorted(starts[1:-1], tokens, right=True)
        slot = torch.where(tokens < starts[-1], tokens - starts[sequence], 0)
        yield Chunk(table[sequence, slot // page_size], slot % page_size, (starts - first).clamp_(0, len(tokens)))


class LatentAttention:
    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        kv_cache_dtype: str,
        attn_type: str,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Callable[[Tensor], tuple[Tensor, Any]],
        **others: Any,
    ) -> None:
        refuse("its vLLM backend has no such option for MLA", **others)
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, float(scale)
        self.kv_lora_rank, self.qk_nope_head_dim, self.v_head_dim = kv_lora_rank, qk_nope_head_dim, v_head_dim
        self.kv_cache_dtype, self.kv_b_proj = kv_cache_dtype, kv_b_proj

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            # The two parts of a row go in one launch, as keys and values would.
            parts = halves(typed(kv_cache, kv_cache_dtype)[:, :, None], self.kv_lora_rank)
            factors = {} if skip_scale else scales(kv_cache_dtype, k_scale, k_scale)
            write((kv_c_normed[:, None], k_pe), parts, slot_mapping.flatten(), factors)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: LatentStep, layer: Any
    ) -> tuple[Tensor, None]:
        step, k = attn_metadata.decode, typed(kv_c_and_k_pe_cache, self.kv_cache_dtype)[:, :, None]
        assert step is not None
        options = {"scale": self.scale, "causal": step.causal}
        options |= scales(self.kv_cache_dtype, layer._k_scale, layer._k_scale)
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        out = q.new_empty((*q.shape[:2], self.kv_lora_rank))
        for run in step.runs:
            run.attend(q, k, k[..., : self.kv_lora_rank], options, out)
        return out, None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: LatentStep,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        refuse("it does not quantise its output", output_scale=output_scale)
        prefill, out = attn_metadata.prefill, output.view(-1, self.num_heads, self.v_head_dim)
        assert prefill is not None
        options = {"scale": self.scale, "cu_seqlens_q": prefill.starts}
        among_new = options | {"cu_seqlens_k": prefill.starts, "causal": attn_metadata.causal}
        _, lse = attend(q, *self._project(kv_c_normed, k_pe), among_new, True, out)
        merged = out
        for chunk in prefill.chunked_context:
            cached = self._gather(kv_c_and_k_pe_cache, chunk, k_scale, q.dtype)
            latent, rotary = halves(cached, self.kv_lora_rank)
            part = attend(q, *self._project(latent, rotary[:, None]), options | {"cu_seqlens_k": chunk.starts}, True)
            merged, lse = merge([(merged, lse), part], return_lse=True)
        if merged is not out:
            out.copy_(merged)

    def _gather(self, cache: Tensor, chunk: Chunk, scale: Tensor, dtype: torch.dtype) -> Tensor:
        if self.kv_cache_dtype not in FP8:
            return cache[chunk.pages, chunk.rows]
        stored = typed(cache.view(torch.uint8)[chunk.pages, chunk.rows], self.kv_cache_dtype)
        return (stored.float() * scale).to(dtype)

    def _project(self, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's keys and values."""
        k, v = halves(
            self.kv_b_proj(latent.contiguous())[0].view(len(latent), self.num_heads, -1), self.qk_nope_head_dim
        )
        return torch.cat((k, rotary.expand(-1, self.num_heads, -1)), -1), v
