"""Kernels with sinks, varlen, indices, MLA, FP8 and dropout: each honest, and with faults planted one at a time."""

from . import own, peers

PATIENTS = []


def plant(make, faults, contract="flash_attn", dtype="f32", unknown=""):
    """`faults` has the kind of each slip. The `unknown` parameters are set to None."""
    flags = [f"--set={name}=None" for name in unknown.split()]
    for slip, kinds in [("", []), *((slip, [kind]) for slip, kind in faults.items())]:
        name = "_".join([make.__name__, *slip.replace("'", "").split()])
        globals()[name] = make(frozenset([slip]))
        PATIENTS.append(
            {"name": name, "faults": kinds, "contract": contract, "arrays": "numpy", "dtype": dtype, "flags": flags}
        )


plant(
    own.training,
    {
        "cap after mask": "cap-after-mask",
        "cap before scale": "cap-wrong",
        "sink scaled": "sink-wrong",
        "sink's gradient negated": "sink-wrong",
        "no sinks backward": "bwd-options-differ",
        "no slope of the cap": "bwd-options-differ",
        "no window backward if causal": "bwd-options-differ",
        "another seed backward": "dropout-not-replayed",
        "dropout has no gain": "dropout-wrong",
        "one dropout for all heads": "dropout-wrong",
    },
)
plant(
    own.encoder,
    {
        "first sequence's slopes": "alibi-wrong",
        "bias in base two": "masked-tile-nan",
        "window wraps": "index-overflow",
        "one seed for all calls": "dropout-wrong",
    },
)
plant(own.packed, {"all keys are the longest": "varlen-misread", "stops at an empty sequence": "varlen-misread"})
plant(own.top_k, {"none is key 0": "indices-misread", "stops at the first none": "indices-misread"})
plant(own.fp8_cache, {"k's scale for v": "scales-misapplied"})
plant(own.quantising, {"weights unscaled": "weights-underflow", "short accumulator": "accumulator-low-precision"})
plant(own.one_width, {"sees the next key": "window-off-by-one"})
plant(own.any_width, {"stores 384 channels": "head-dim-truncated"})

plant(
    peers.flash_attn_3,
    {"first descales": "scales-misapplied", "weights unscaled": "weights-underflow"},
    "flash_attn_3",
    "f16",
)
plant(
    peers.flash_attn_3_kvcache,
    {"no left padding": "cache-misread", "always interleaved": "append-wrong"},
    "flash_attn_3",
    "f16",
    "cu_seqlens_k_new rotary_seqlens scheduler_metadata",
)
plant(
    peers.flash_attn_4,
    {"sink per split": "sink-per-split"},
    "flash_attn_4",
    "f16",
    "score_mod score_mod_bwd mask_mod aux_tensors aux_scalars block_sparse_tensors block_sparse_tensors_bwd",
)
plant(
    peers.flash_mla_decode,
    {"first scale of a record": "scales-misapplied"},
    "flash_mla",
    "f16",
    "extra_k_cache extra_indices_in_kvcache extra_topk_length",
)
plant(peers.flash_mla_prefill, {"no topk_length": "indices-misread"}, "flash_mla", "f16")
