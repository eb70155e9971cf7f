"""What libraries call each option. The keys are the protocol's names."""

from __future__ import annotations

_FLASH = {"causal": "causal", "scale": "softmax_scale", "window": "window_size", "softcap": "softcap"}
_TORCH = {"causal": "is_causal", "scale": "scale", "mask": "attn_mask"}
# A function that takes any keyword gets these. The original `mps_flash_attn` does not define the ends of its window.
CONTRACTS: dict[str, dict[str, str]] = {
    "flash_attn": _FLASH | {"alibi": "alibi_slopes", "lse": "return_attn_probs"},
    "flash_attn_kvcache": _FLASH
    | {"alibi": "alibi_slopes", "lse": "return_softmax_lse", "lengths": "cache_seqlens", "pages": "block_table"},
    "flash_attn_3": _FLASH | {"lse": "return_attn_probs"},
    "flash_attn_4": _FLASH | {"lse": "return_lse", "sinks": "learnable_sink"},
    "flash_mla": {"causal": "causal", "scale": "softmax_scale"},
    "sdpa": _TORCH | {"bias": "attn_mask", "groups": "enable_gqa"},
    "mlx": {"causal": "mask", "scale": "scale", "mask": "mask", "bias": "mask"},
    "mps_flash_attn": _TORCH,
}

# A parameter with one of these names is used under any contract.
ALIASES = {
    option: names.split()
    for option, names in {
        "causal": "causal is_causal",
        "anchor": "anchor",
        "scale": "softmax_scale scale sm_scale scaling",
        "window": "window_size window",
        "left": "window_size_left window_left",
        "right": "window_size_right window_right",
        "chunk": "attention_chunk",
        "softcap": "softcap soft_cap logit_cap logits_soft_cap logit_softcap",
        "alibi": "alibi_slopes",
        "sinks": "sinks sink s_aux learnable_sink attn_sink",
        "mask": "attn_mask mask",
        "bias": "attn_bias bias",
        "lse": "return_attn_probs return_softmax_lse return_lse",
        "groups": "enable_gqa",
        "dropout": "dropout_p dropout",
        "seed": "seed dropout_seed philox_seed",
        "out": "out",
        "lengths": "cache_seqlens kv_lengths seqused_k seq_lens kv_lens context_lens",
        "pages": "block_table page_table block_tables",
        "padding": "cache_leftpad left_padding leftpad_k",
        "entries": "cache_batch_idx",
        "k_new": "k k_new",
        "v_new": "v v_new",
        "cos": "rotary_cos",
        "sin": "rotary_sin",
        "interleaved": "rotary_interleaved",
        "append": "append",
        "q_offsets": "cu_seqlens_q cu_seq_q query_start_loc qo_indptr",
        "k_offsets": "cu_seqlens_k cu_seqlens_kv cu_seq_k",
        "offsets": "cu_seqlens",
        "longest_q": "max_seqlen_q max_q max_query_len max_seqlen",
        "longest_k": "max_seqlen_k max_seqlen_kv max_k",
        "indices": "indices topk_indices topk_idxs topk_idx gather_kv_indices",
        "counts": "topk_length",
        "qv": "qv",
        "v_head_dim": "head_dim_v d_v dv v_head_dim kv_lora_rank",
        "q_scale": "q_descale q_scale",
        "k_scale": "k_descale k_scale",
        "v_scale": "v_descale v_scale",
        "kv_scale": "kv_descale kv_scale",
        "records": "is_fp8_kvcache",
        "schedule": "tile_scheduler_metadata",
    }.items()
}

# What a parameter with no default gets when its option is not in use.
OFF = {"causal": False, "window": (-1, -1), "left": -1, "right": -1, "softcap": 0.0, "chunk": 0, "dropout": 0.0}
OFF |= {"seed": 0, "lse": False, "groups": False, "records": False}

# Parameters that should not change the result, with values to try.
KNOBS: dict[str, tuple[object, ...]] = dict.fromkeys(["num_splits", "num_kv_splits"], (1, 3, 8, 40))
KNOBS |= dict.fromkeys(["deterministic", "pack_gqa", "smooth_k", "warp_specialize"], (False, True))
KNOBS |= dict.fromkeys([f"block_{axis}" for axis in ("m", "n", "q", "k", "kv")], (32, 128))

# These say where and in which axis order to compute, and keep their defaults.
SETTLED = {"layout", "tensor_layout", "device", "threads", "stream", "sm_margin", "num_warps", "num_stages"}
