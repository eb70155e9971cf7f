"""Tiled kernels with planted faults, and honest ones. They share no code with the doctor's models of faults."""

import os

import numpy as np

from .fronts import cached, heads_first, paged, sdpa, trainable
from .tiled import (
    CHANCE,
    LOG2_E,
    Tiled,
    as_if_dense,
    as_if_unit_stride,
    blocks_transposed,
    hang,
    reindexed,
    scale_q_in_place,
    segfault,
    store_past_v,
    to_bf16,
    to_f16,
    when,
    with_offsets_of,
)

PATIENTS = []


def plant(faults, *kernels, contract="flash_attn"):
    """Names each kernel after its faults. Every other one takes f16."""
    for kernel in kernels:
        stem = "_and_".join(faults.split()).replace("-", "_") or "honest"
        name = f"{stem}_{1 + sum(each['faults'] == faults.split() for each in PATIENTS)}"
        globals()[name] = kernel
        dtype = "f16" if len(PATIENTS) % 2 else "f32"
        PATIENTS.append(
            {"name": name, "faults": faults.split(), "contract": contract, "arrays": "numpy", "dtype": dtype}
        )


def shuffled(starts):
    return CHANCE.permutation(starts).tolist()


def own_maximum(old, new):
    return np.where(np.isneginf(new), old, new)


def fixed_maximum(value):
    return {"start": value, "maximum": lambda old, new: old}


PAIRS_SWAPPED = reindexed(3, lambda j: j ^ 1)
INTERLEAVED = reindexed(3, lambda j: j // 16 * 16 + j % 2 * 8 + j % 16 // 2)
MODULO = {"kv_head": lambda head, heads, kv_heads: head % kv_heads}
UNRESCALED = {"rescales": (False, True)}
FLOORED = {"last_tile": lambda end, rows, causal: end if causal or end < 32 else end // 32 * 32, "tile": 32}

plant(
    "",
    Tiled(),
    Tiled(tile=16, q_tile=64),
    Tiled(tile=48, q_tile=48, base2=True),
    Tiled(tile=256, round_weights=to_bf16),
    Tiled(tile=32, round_weights=to_f16, lazy=5.5),
    Tiled(splits=4),
    Tiled(tile=32, splits=3, round_weights=to_bf16, base2=True),
    Tiled(order=reversed),
    Tiled(tile=32, order=shuffled, round_weights=to_bf16),
    Tiled(tile=128, lazy=8.0, head_dims=(32, 128)),
    trainable(tile=48),
)
plant("", sdpa(), sdpa(tile=32, splits=2, round_weights=to_f16), contract="sdpa")
plant("", paged(), paged(tile=16, splits=8), contract="flash_attn_kvcache")

plant("causal-top-left", Tiled(top_left=True), Tiled(top_left=True, tile=16, splits=2))
plant("window-off-by-one", Tiled(slip=(-1, 0)), Tiled(slip=(1, 0), tile=32), Tiled(slip=(0, 1), tile=128))
plant("lse-base", Tiled(lse_factor=LOG2_E, base2=True), Tiled(lse_factor=1 / LOG2_E, tile=32))
plant("empty-row-nan", Tiled(guards_sum=False), Tiled(sentinel=-1e30, tile=32))
plant("mask-polarity", sdpa(true_hides=True), sdpa(true_hides=True, tile=16), contract="sdpa")
plant("axis-order", heads_first(), heads_first(tile=32, head_dims=(64,)))

plant(
    "scale-wrong-default",
    Tiled(default_scale=lambda dim: 1.0),
    Tiled(default_scale=lambda dim: 1 / dim, tile=32),
    Tiled(default_scale=lambda dim: (-(-dim // 32) * 32) ** -0.5),
)
plant("scale-arg-ignored", Tiled(uses_scale=False), Tiled(uses_scale=False, tile=128, base2=True))
plant(
    "bias-scaled",
    sdpa(bias_factor=lambda scale: abs(scale) or 1),
    sdpa(bias_factor=lambda _: 1 / LOG2_E),
    contract="sdpa",
)
plant("no-max-subtraction", Tiled(**fixed_maximum(0.0)), Tiled(**fixed_maximum(20.0), tile=32))
plant("max-init-finite", Tiled(start=0.0), Tiled(start=-1e4, tile=32), Tiled(start=-5e4, tile=128))
plant("max-not-running", Tiled(maximum=own_maximum), Tiled(maximum=own_maximum, tile=256))
plant(
    "no-rescale",
    Tiled(**UNRESCALED),
    Tiled(rescales=(False, False), tile=32),
    Tiled(**UNRESCALED, tile=256, order=reversed),
)

plant("mask-finite-sentinel", Tiled(sentinel=-1e4), Tiled(sentinel=-1e6, tile=32))
plant("masked-tile-nan", Tiled(guards_max=False), Tiled(guards_max=False, tile=256))
plant(
    "mask-dropped",
    Tiled(masks_when=lambda q_len, kv_len, dim: dim <= 128),
    Tiled(masks_when=lambda q_len, kv_len, dim: q_len > 4, tile=32),
)
plant(
    "tail-keys-unmasked",
    Tiled(masks_tail=False, tile=16),
    Tiled(masks_tail=False, tile=48),
    Tiled(masks_tail=False, tile=256),
)
plant(
    "tile-range-short",
    Tiled(last_tile=lambda end, rows, causal: min(end, rows[-1] + 1) if causal else end),
    Tiled(**FLOORED),
)
plant(
    "head-dim-truncated", Tiled(channels=lambda dim: min(dim, 128)), Tiled(channels=lambda dim: min(dim, 32), tile=32)
)
plant(
    "output-unwritten",
    Tiled(stored_rows=lambda rows: rows if rows < 32 else rows // 32 * 32, q_tile=32),
    Tiled(stored_heads=lambda heads: min(heads, 3)),
)
plant(
    "zero-length",
    Tiled(before=when(lambda q, kv, dim: kv == 0, hang)),
    Tiled(before=when(lambda q, kv, dim: q == 0, os.abort)),
)
plant(
    "refusal-or-crash",
    Tiled(before=when(lambda q, kv, dim: dim == 96, segfault)),
    Tiled(before=when(lambda q, kv, dim: kv % 16 and kv > 64, lambda: [][0])),
)

plant(
    "v-tile-transposed",
    *(Tiled(arrange_v=blocks_transposed(size), tile=tile) for size, tile in [(8, 64), (16, 48), (32, 32)]),
)
plant(
    "p-fragment-permuted",
    Tiled(arrange_p=PAIRS_SWAPPED),
    Tiled(arrange_p=INTERLEAVED, tile=32),
    Tiled(arrange_p=blocks_transposed(8)),
)
plant(
    "output-permuted",
    Tiled(arrange_out=reindexed(2, lambda i: i ^ 8)),
    Tiled(arrange_out=reindexed(2, lambda i: i ^ 64), tile=32),
    Tiled(arrange_out=reindexed(3, lambda c: c ^ 2)),
)
plant("gqa-head-map", Tiled(**MODULO), Tiled(kv_head=lambda head, heads, kv_heads: min(head, kv_heads - 1), tile=32))
plant("strides-ignored", Tiled(load=as_if_dense), Tiled(load_kv=as_if_unit_stride, tile=32))

plant("score-low-precision", Tiled(round_scores=to_f16), Tiled(round_scores=to_bf16, tile=32))
plant("accumulator-low-precision", Tiled(round_sums=to_f16), Tiled(round_sums=to_bf16, tile=128))
plant("reads-past-length", Tiled(overread="v"), Tiled(overread="kv", tile=16))
plant("uninitialised-read", Tiled(fresh=np.empty), Tiled(fresh=np.empty, tile=32, splits=2))
plant("writes-out-of-bounds", Tiled(before=scale_q_in_place), Tiled(before=store_past_v, tile=32))
plant(
    "stale-state",
    cached(lambda q, k: k.shape, "k"),
    cached(lambda q, k: q.shape, "causal"),
    cached(lambda q, k: 0, "softmax_scale"),
)
plant("index-overflow", Tiled(load_kv=with_offsets_of(np.int32)), Tiled(load=with_offsets_of(np.uint32), tile=32))
plant("race", Tiled(loses_tile=0.01), Tiled(loses_tile=0.3, tile=32))

plant("bwd-tail-unmasked", trainable(masks_tail=False), trainable(masks_tail=False, tile=48))
plant("bwd-head-reduction", trainable(group_first=True), trainable(reduce=lambda x: x[:, :, -1], tile=32))
plant(
    "split-merge-wrong",
    Tiled(splits=2, merge=lambda m, total: (total > 0).astype(np.float32)),
    Tiled(splits=4, tile=32, merge=lambda m, total: np.exp(m - np.nan_to_num(m.max(0), neginf=0))),
    Tiled(splits=3, merge=lambda m, total: total),
)
plant(
    "page-table-wrong",
    paged(pages=lambda table, sequence: table[0]),
    paged(pages=lambda table, sequence: np.minimum(table[sequence, 0] + np.arange(table.shape[1]), table.max())),
    paged(counted=lambda length, size: -(-length // size) * size),
    contract="flash_attn_kvcache",
)

plant("v-tile-transposed causal-top-left", Tiled(arrange_v=blocks_transposed(8), top_left=True))
plant("v-tile-transposed no-rescale", Tiled(arrange_v=blocks_transposed(16), **UNRESCALED))
plant("p-fragment-permuted tail-keys-unmasked", Tiled(arrange_p=PAIRS_SWAPPED, masks_tail=False))
plant("scale-wrong-default gqa-head-map", Tiled(default_scale=lambda dim: 1.0, **MODULO))
plant("no-rescale window-off-by-one", Tiled(**UNRESCALED, slip=(-1, 0), tile=32))
plant("tail-keys-unmasked lse-base", Tiled(masks_tail=False, tile=48, lse_factor=LOG2_E))
plant("output-permuted max-init-finite", Tiled(arrange_out=reindexed(2, lambda i: i ^ 16), start=0.0))
plant("axis-order score-low-precision", heads_first(round_scores=to_f16))
plant("race strides-ignored", Tiled(loses_tile=0.005, load=as_if_dense))
plant("tile-range-short head-dim-truncated", Tiled(**FLOORED, channels=lambda dim: min(dim, 64)))
