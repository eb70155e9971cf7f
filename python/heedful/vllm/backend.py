"""The classes that vLLM loads: what the backend supports, and how each step's batch reaches the layers.

They serve vLLM 0.26 and 0.36, each of which calls only the hooks that it knows.
"""

# vLLM's types are not followed, so its base classes are `Any`.
# mypy: disable-error-code="misc"

from collections.abc import Sized
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import CUDAGraphMode, get_current_vllm_config_or_none
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend, MLACommonMetadataBuilder
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    MLAAttentionImpl,
    MultipleOf,
)
from vllm.v1.attention.backends import utils

from heedful.vllm._cache import FP8
from heedful.vllm._dense import DenseAttention
from heedful.vllm._latent import LatentAttention, LatentStep
from heedful.vllm._step import Step


def __getattr__(name: str) -> type:
    """vLLM has one name for a plug-in's backend, and wants another class for a model with MLA."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    return HeedfulMLABackend if model is not None and model.use_mla else HeedfulBackend


class _Common:
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any, **named: Any
    ) -> str | None:
        if kv_cache_dtype in FP8:
            return "Heedful takes an FP8 KV cache only under a 16-bit model" if dtype.itemsize != 2 else None
        if kv_cache_dtype not in (None, "auto", str(dtype).removeprefix("torch.")):
            return f"Heedful takes a KV cache in FP8 or in the model's {dtype}, and not in {kv_cache_dtype}"
        return None


def _most_decoded(config: Any) -> int:
    """For `Step.of`. vLLM settles its mode of graphs after it has made the builders."""
    drafts = config.speculative_config
    are_lengths_unknown = (
        # A graph that is captured with one query for each sequence then replays any batch.
        config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
        # With these two, the device decides them.
        or getattr(drafts, "enable_adaptive_verification", False)
        or config.cache_config.kv_sharing_fast_prefill
    )
    return 0 if are_lengths_unknown else 1 + int(config.num_speculative_tokens)


class HeedfulBackend(_Common, AttentionBackend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type:
        return HeedfulImpl

    @staticmethod
    def get_builder_cls() -> type:
        return HeedfulBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return (num_blocks, num_kv_heads, block_size, 2 * head_size)

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        """Any order will do for the kernels, so it is the one that vLLM or its KV connector wants."""
        if utils.get_kv_cache_layout() == "HND":
            return (1, 2, 0, 3, 4) if include_num_layers_dimension else (0, 1, 2, 3)
        return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 512

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ("decoder", "encoder", "encoder_only", "encoder_decoder")

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


class HeedfulImpl(DenseAttention, AttentionImpl):
    supports_dcp = False

    def __init__(self, *arguments: Any, **named: Any) -> None:
        named["deterministic"] = bool(envs.VLLM_BATCH_INVARIANT)
        super().__init__(*arguments, **named)


class HeedfulBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # The sequences that decode then come first.
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        page_size, most_decoded = self.kv_cache_spec.block_size, _most_decoded(self.vllm_config)
        return Step.of(common_attn_metadata, page_size, most_decoded, int(common_prefix_len))

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A step holds only views of the tensors that vLLM has updated."""

    def use_cascade_attention(
        self,
        common_prefix_len: int,
        query_lens: Sized,
        *,
        use_alibi: bool,
        use_sliding_window: bool,
        use_local_attention: bool,
        **others: Any,
    ) -> bool:
        """It costs two more launches a layer, and the step's CUDA graph. The bounds are not measured."""
        needs_positions = use_alibi or use_sliding_window or use_local_attention
        return not needs_positions and common_prefix_len >= 256 and len(query_lens) >= 8


class HeedfulMLABackend(_Common, MLACommonBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return HeedfulMLAImpl

    @staticmethod
    def get_builder_cls() -> type:
        return HeedfulMLABuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 576


class HeedfulMLAImpl(LatentAttention, MLAAttentionImpl):
    supports_dcp = supports_pcp = False

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False


class HeedfulMLABuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # With DeepSeek's widths, projecting a cached token is the work that about 170 queries save by it.
        self._init_reorder_batch_threshold(128, supports_spec_as_decode=True)
        # vLLM sets memory aside for projecting this many.
        self._chunk_size = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(vllm_config)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> LatentStep:
        decodes, *_ = utils.split_decodes_and_prefills(common_attn_metadata, self.reorder_batch_threshold)
        page_size, most_decoded = self.kv_cache_spec.block_size, _most_decoded(self.vllm_config)
        return LatentStep.of(common_attn_metadata, decodes, page_size, self._chunk_size, most_decoded)
