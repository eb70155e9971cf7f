"""What a text model needs, beyond the mask interface, to keep packed documents apart."""

import importlib.util
import sys
from typing import Any, Literal, TypeAlias

import transformers
from torch import nn
from transformers import PreTrainedModel

# `bounds`: it makes its own mask, so its attention must be told them. `rows`: it mixes tokens outside our attention.
Need: TypeAlias = Literal["nothing", "bounds", "rows"]

# Any other type of layer is taken to mix tokens, which at worst costs padding.
_PLAIN_LAYERS = {
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "reference_sliding_attention",
    "moe",
    "mlp",
}
_MIXERS = ("Mixer", "Indexer", "Compressor", "NGram")

# The models that pass a collator's marks to every layer that mixes tokens, and the packages whose CUDA kernels heed
# them. Other models drop the marks on the way without a word, and these are not known to keep them before 5.27.
_HEEDING = {
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa", "axk2", "hy_v4", "mistral_large4_text"), ()),
    **dict.fromkeys(("lfm2", "lfm2_moe", "lfm3"), ("causal_conv1d",)),
    **dict.fromkeys(("bamba", "falcon_h1", "granitemoehybrid", "nemotron_h", "zamba2"), ("causal_conv1d", "mamba_ssm")),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"), ("causal_conv1d", "fla")),
}
_IS_RECENT = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
_INSTALLED = {name for names in _HEEDING.values() for name in names if importlib.util.find_spec(name)}


def need_of(model: Any, calls_heedful: bool) -> Need:
    config = model.config
    has_mixers = not _PLAIN_LAYERS.issuperset(getattr(config, "layer_types", None) or ()) or _has_mixer(model)
    # MobileBERT embeds each token with its neighbours.
    if not calls_heedful or has_mixers or getattr(config, "trigram_input", False):
        return "rows"
    names = (name for base in type(model).__mro__ if base not in PreTrainedModel.__mro__ for name in _globals(base))
    return "nothing" if any(name.startswith("create_") and "mask" in name for name in names) else "bounds"


def heeds_marks(model: Any, is_cuda: bool) -> bool:
    """Whether `cu_seq_lens_q` and `seq_idx` keep the documents of one unpadded row apart in all its layers."""
    packages = _HEEDING.get(model.config.model_type)
    return _IS_RECENT and packages is not None and all(is_cuda and name in _INSTALLED for name in packages)


def _has_mixer(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv1d) or any(word in type(module).__name__ for word in _MIXERS):
        return True
    return any(_has_mixer(child) for child in module.children() if not _is_tower(child))


def _is_tower(module: nn.Module) -> bool:
    """Whether it is for images or sound, and never sees the text."""
    config = getattr(module, "config", None)
    return isinstance(module, PreTrainedModel) or (config is not None and not hasattr(config, "vocab_size"))


def _globals(model_class: type) -> dict[str, Any]:
    return getattr(sys.modules.get(model_class.__module__), "__dict__", {})
