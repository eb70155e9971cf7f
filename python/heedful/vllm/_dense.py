"""A layer of ordinary attention, under the names that vLLM calls. It imports nothing of vLLM's."""

from typing import Any

import torch
from torch import Tensor

from heedful._dispatch import attend
from heedful._merge import merge
from heedful.compat.flash_attn._later import given, refuse
from heedful.vllm._cache import halves, scales, typed, write
from heedful.vllm._step import Step

_WITHOUT_CACHE = ("encoder", "encoder_only")


class DenseAttention:
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        deterministic: bool = False,
        **others: Any,
    ) -> None:
        refuse("its vLLM backend has no such option", **others)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype, self.attn_type = float(scale), kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        # The weights are copied into it later. In any other dtype, each call would convert it.
        self.sinks = sinks
        if sinks is not None:
            sinks.data = sinks.data.float()
        slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        # vLLM's window counts the query's own position. Under `causal` the right side has no effect.
        window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        self._options = given(scale=self.scale, softcap=logits_soft_cap or None, alibi_slopes=slopes, window=window)
        self._options |= given(deterministic=deterministic or None)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        # There is no cache yet while vLLM measures its memory.
        if self.attn_type not in _WITHOUT_CACHE and kv_cache.numel():
            write((key, value), self._caches(kv_cache), slot_mapping, self._scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        refuse("it does not quantise its output", output_scale=output_scale, output_block_scale=output_block_scale)
        if (step := attn_metadata) is None:
            return output.zero_()
        tokens, starts = step.num_actual_tokens, step.query_start_loc
        own = given(sinks=self.sinks)
        if self.attn_type in _WITHOUT_CACHE:
            own |= {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
            attend(query[:tokens], key[:tokens], value[:tokens], self._options | own, False, output[:tokens])
            return output

        k, v = self._caches(kv_cache)
        options = self._options | self._scales(layer)
        own["causal"] = step.causal
        # A window and ALiBi need positions, which the queries lose when they attend to the prefix as one sequence.
        if not step.common_prefix_len or "window" in options or "alibi_slopes" in options:
            for run in step.runs:
                run.attend(query, k, v, options | own, output)
            return output

        q, pages = query[:tokens], step.common_prefix_len // k.shape[1]
        shared, lse = attend(q[None], k, v, options | {"page_table": step.block_table[:1, :pages]}, True)
        own |= {"cu_seqlens_q": starts, "kv_lengths": step.suffix_lens, "page_table": step.block_table[:, pages:]}
        merge([(shared[0], lse[0]), attend(q, k, v, options | own, True)], out=output[:tokens])
        return output

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's is `[pool, kv_heads, page_size, keys and values]`, with any strides."""
        return halves(typed(kv_cache, self.kv_cache_dtype).transpose(1, 2), self.head_size)

    def _scales(self, layer: Any) -> dict[str, Any]:
        return scales(self.kv_cache_dtype, layer._k_scale, layer._v_scale)
