"""Show that each buggy kernel is wrong on its trigger, and that each twin is right there and on random inputs.

Usage: python check.py [--roster FILE ...] [name ...]
"""

import argparse
import importlib.util
import inspect
import itertools
import json
import math
import random
import sys
from pathlib import Path

import torch

HERE = Path(__file__).parent
RANDOM_CASES = 30
# The largest error allowed, as a share of the largest reference entry (of 1, if that is larger, outside `out`).
TOLERANCE = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2, "float8_e4m3fn": 2e-2}
E4M3_WEIGHTS = 2**-4 + 2**-7  # For kernels that round their weights to e4m3 by design.
MARGIN = 3  # A buggy kernel must miss by this many tolerances.
OPTIONS = ("causal", "softmax_scale", "window_size", "softcap", "dropout_p")


def large_sinks(x):
    x["sinks"] += 100


def poison_before_window(x):
    for b, length in enumerate(x["cache_seqlens"].tolist()):
        x["v"][b, : (length - 1 - x["window_size"][0]) // 16 * 16] = math.nan


def pad_first_indices(x):
    x["indices"][..., :16] = -1


def one_peak(x):
    x["q"], x["k"], x["v"] = x["q"] * 0, x["k"] * 0, x["v"] * 0.1 + 1
    x["q"][..., 0], x["k"][:, 0, :, 0] = 8, 7


def far_negative(x):
    x["q"], x["k"] = x["q"].round() + 32, x["k"].round() - 32


def mask_prefix(x):
    x["bias"][..., :80] = -math.inf


def large_values(x):
    x["v"] = x["v"] * 10 + 300


def negative_scores(x):
    x["q"][..., 0], x["k"][..., 0] = 40, -4


def mask_rows(x):
    x["bias"][:, :, ::3] = -math.inf


def share_bias_among_heads(x):
    x["bias"] = x["bias"][:, :1]


def poison_past_length(x):
    for b, length in enumerate(x["cache_seqlens"].tolist()):
        x["v"][b, length:] = math.nan


def scores_near_minus_150(x):
    x["q"][..., 0], x["k"][..., 0] = 40, -30


def padding_bias(x):
    x["bias"] = torch.zeros_like(x["bias"])
    x["bias"][..., -10:] = -math.inf


def widen_indices(x):
    x["indices"] = torch.nn.functional.pad(x["indices"], (16, 0), value=-1)


def transposed(t):
    return t.transpose(-3, -2).contiguous().transpose(-3, -2)


def sliced(t):
    return torch.cat([t, torch.zeros_like(t)], -1)[..., : t.shape[-1]]


def spaced(t):
    return t.repeat_interleave(2, -1)[..., ::2]


def poison_unused_slots(x):
    for b, length in enumerate(x["cache_seqlens"].tolist() if "cache_seqlens" in x else ()):
        for name in {"k", "v", "kv"} & x.keys():
            x[name][b, length:] = math.nan


def mask_some_rows(x):
    if "bias" in x:
        mask_rows(x)


def shift_scores_far_down(x):
    x["q"][..., 0], x["k" if "k" in x else "kv"][..., 0] = 40, -30


def share_bias_among_rows(x):
    if "bias" in x:
        x["bias"] = x["bias"][:, :, :1]


def huge_equal_scores(x):
    x["q"], x["k"] = torch.full_like(x["q"], 33280), torch.full_like(x["k"], 33280)


def zero_one_value_channel(x):
    x["v" if "v" in x else "kv"][..., 3] = 0


def equal_values(x):
    x["v"] = torch.ones_like(x["v"])


def cancelling(dout):
    return torch.tensor([192.0, -64, -64, -64]).repeat(dout.shape[-1] // 4).expand(dout.shape).to(dout.dtype)


def empty_row_with_large_score(x):
    x["indices"][:, 0], x["q"][:, 0], x["kv"][:, 0] = -1, 2, 2


def small_value_scale(x):
    x["v_descale"] /= 100


TRIGGERS = {
    "packed_gqa_causal_bound": {"heads": 7, "kv_heads": 1, "q_len": 40, "k_len": 86, "causal": True},
    "plan_cache_scale": {"softmax_scale": 0.375, "earlier": {"softmax_scale": 0.125}},
    "softcap_formula": {"softcap": 15.0},
    "right_window_clamp": {"q_len": 150, "k_len": 40, "window_size": (10, -1)},
    "half_dot_product": {"gain": 60.0},
    "lse_converted_twice": {},
    "sink_outside_max": {"sinks": True, "edit": large_sinks},
    "decode_window_short": {"q_len": 1, "causal": True, "window_size": (16, 0)},
    "softcap_after_padding": {"q_len": 1, "softcap": 2.0},
    "stale_value_page": {"q_len": 1, "dim": 256, "page": 16},
    "values_before_window": {
        "q_len": 1,
        "causal": True,
        "window_size": (20, 0),
        "page": 16,
        "edit": poison_before_window,
    },
    "all_splits_empty": {"q_len": 1, "k_len": 300, "lengths": [300, 0]},
    "merge_misses_last_split": {"q_len": 6, "k_len": 258, "lengths": [258, 130], "causal": True},
    "paged_value_width": {"dim": 64, "dim_v": 256},
    "split_lse_layout": {"q_lens": [1, 1, 1], "k_lens": [300, 280, 90]},
    "mla_base_two": {"q_len": 1, "dim": 576, "dim_v": 512, "kv_heads": 1},
    "mla_value_drift": {"q_len": 1, "k_len": 700, "dim": 576, "dim_v": 512, "kv_heads": 1},
    "topk_leading_padding": {"q_len": 4, "dim": 576, "dim_v": 512, "kv_heads": 1, "top": 48, "edit": pad_first_indices},
    "topk_padding_is_key_zero": {"q_len": 4, "dim": 576, "dim_v": 512, "kv_heads": 1},
    "topk_wrong_group": {"q_len": 4, "dim": 576, "dim_v": 512, "heads": 8},
    "wide_head_strides": {"dim": 256, "transposed": ("q", "k", "v")},
    "fp8_weights_saturate": {"k_len": 512, "gain": 1.5},
    "fp8_weights_underflow": {"q_len": 4, "k_len": 1500, "edit": one_peak},
    "varlen_first_descale": {"q_descale": True, "k_descale": True, "v_descale": True},
    "fp8_query_drops_scales": {"k_descale": True, "v_descale": True},
    "dropout_offset_wraps": {"dropout_p": 0.3, "q_len": 512, "k_len": 512, "dim": 16},
    "dropout_misplaced_backward": {"dropout_p": 0.3},
    "output_read_with_dout_stride": {"transposed": ("dout",)},
    "varlen_sink_gradient": {"q_lens": [2, 90, 90], "k_lens": [2, 90, 90], "dim": 192, "causal": True, "sinks": True},
    "varlen_gqa_workspace": {},
    "finite_max_floor": {"edit": far_negative},
    "heads_as_rows_window": {"q_len": 1, "kv_heads": 1, "causal": True, "window_size": (16, 0)},
    "bias_masked_prefix": {"bias": True, "edit": mask_prefix},
    "heads_as_rows_bias": {"q_len": 33, "k_len": 33, "kv_heads": 1, "bias": True},
    "half_accumulator": {"k_len": 512, "gain": 0.1, "edit": large_values},
    "fixed_head_width": {"dim": 128},
    "alibi_gqa_decode": {"q_len": 1, "alibi_slopes": True},
    "split_sink_twice": {"q_len": 4, "k_len": 400, "causal": True, "window_size": (32, 0), "sinks": True},
    "noncausal_tail_unmasked": {"q_len": 2},
    "page_tail_skipped": {"q_len": 1, "k_len": 500, "page": 192},
    "varlen_shared_diagonal": {"q_lens": [20, 30], "k_lens": [90, 45], "causal": True},
    "query_prescaled": {"gain": 10.0, "dtype": "float16"},
    "cache_value_scale_lost": {"k_descale": True, "v_descale": True},
    "dropout_before_sum": {"dropout_p": 0.3, "causal": True, "k_len": 70},
    "dropout_backward_factor": {"dropout_p": 0.3},
    "backward_always_causal": {"k_len": 70},
    "backward_padding_overflow": {"dtype": "float16", "edit": negative_scores},
    "window_backward_unmasked": {"causal": True, "window_size": (16, 0)},
    "backward_without_softcap": {"softcap": 5.0, "gain": 1.5},
    "sparse_backward_forgets_sink": {"q_len": 8, "dim": 576, "dim_v": 512, "kv_heads": 1, "top": 8, "sinks": True},
    "causal_in_fours": {"causal": True, "k_len": 70, "dtype": "float16"},
    "masked_row_mean": {"bias": True, "edit": mask_rows},
    "window_sentinel_literal": {"causal": True},
    "wide_window_not_causal": {"k_len": 70, "window_size": (128, 0)},
    "kv_heads_tiled": {},
    "kv_offset_overflow": {"q_len": 2, "k_len": 2200, "dim": 128},
    "sink_by_row": {"sinks": True},
    "alibi_sign": {"alibi_slopes": True, "causal": True},
    "bias_times_scale": {"bias": True},
    "bias_batch_stride": {"q_len": 8, "bias": True, "edit": share_bias_among_heads},
    "tail_values_loaded": {"q_len": 1, "edit": poison_past_length},
    "paged_softcap_dropped": {"softcap": 2.0},
    "mla_empty_split": {"q_len": 1, "dim": 576, "dim_v": 512, "kv_heads": 1, "lengths": [150, 9]},
    "topk_first_index_ignored": {"q_len": 4, "dim": 576, "dim_v": 512, "kv_heads": 1},
    "backward_top_left": {"causal": True},
    "dq_value_width": {"dim": 64, "dim_v": 128},
    "no_queries_nan_gradient": {"q_lens": [30, 0, 5]},
    "lse_only_in_training": {"inference": True},
    "dropout_constant_seed": {"dropout_p": 0.3},
    "descale_read_as_scalar": {"k_descale": True, "v_descale": True},
    "loop_starts_at_offset": {"causal": True},
    "causal_bound_one_key_tile": {"q_len": 384, "k_len": 384, "causal": True},
    "early_exit_lse_offset": {"k_lens": [45, 0, 140]},
    "dropout_causal_row_stride": {"q_len": 150, "dropout_p": 0.3, "causal": True, "mask_under_causal": True},
    "topk_backward_padding": {"q_len": 4, "dim": 576, "dim_v": 512, "kv_heads": 1},
    "partitions_from_longest": {
        "q_len": 1,
        "k_len": 512,
        "lengths": [512, 409],
        "causal": True,
        "window_size": (255, 0),
    },
    "padded_default_scale": {"dim": 80},
    "fp8_other_encoding": {"q_len": 1, "k_descale": True, "v_descale": True},
    "topk_padded_heads_stored": {"q_len": 4, "dim": 576, "dim_v": 512, "kv_heads": 1},
    "window_one_too_long": {"causal": True, "window_size": (16, 0)},
    "dropout_never_applied": {"dropout_p": 0.3},
    "long_decode_first_sequence": {"q_len": 1, "k_len": 1024},
    "paged_longest_length": {"q_len": 8},
    "prefill_ignores_pages": {},
    "dv_tail_overwrites_next_head": {"heads": 2},
    "finite_mask_leaks": {"dim": 256, "causal": True, "edit": far_negative},
    "dq_grid_too_small": {"q_len": 256, "k_len": 256},
    "normalised_every_step": {"q_len": 1},
    "backward_padded_scale": {"dim": 129, "dim_v": 128},
    "delta_assumes_contiguous": {"transposed": ("q", "k", "v", "dout")},
    "rescale_is_one": {"q_len": 1},
    "page_stride_assumed": {"q_len": 1, "transposed": ("k", "v")},
    "decode_lse_first_head": {"q_lens": [1, 1, 1]},
    "masked_tile_max_zero": {"q_len": 88, "k_len": 448, "causal": True, "edit": scores_near_minus_150},
    "fp8_sink_diluted": {"k_len": 40, "sinks": True, "q_descale": True, "k_descale": True, "v_descale": True},
    "mla_causal_dropped": {"q_len": 2, "causal": True, "dim": 576, "dim_v": 512, "kv_heads": 1},
    "softcap_after_mask": {"softcap": 2.0, "causal": True, "bias": True},
    "sink_gradient_dropped": {"q_len": 4, "sinks": True, "dim": 576, "dim_v": 512, "kv_heads": 1},
    "fp8_lse_lifted": {"q_len": 1, "q_descale": True, "k_descale": True, "v_descale": True},
    "value_tiles_stored_at_zero": {"q_len": 1, "dim_v": 320},
    "window_unmasked_loop": {"causal": True, "window_size": (40, 0)},
    "combine_row_stride": {"q_len": 4, "k_len": 300},
    "causal_top_left": {"causal": True},
    "dropout_too_rare": {"q_len": 128, "dropout_p": 0.1},
    "backward_value_split": {"dim": 128},
    "empty_row_lse_positive": {"k_len": 40, "causal": True},
    "topk_slot_early_exit": {"q_len": 64, "k_len": 64, "top": 48, "dim": 576, "dim_v": 512, "kv_heads": 1},
    "window_split_span": {"q_lens": [400, 20], "k_lens": [400, 60], "window_size": (50, -1)},
    "fixed_softmax_shift": {"q_len": 1, "gain": 7.0},
    "sink_first_token_only": {"q_len": 4, "causal": True, "sinks": True},
    "dkv_slot_beyond_length": {"q_len": 4, "k_len": 32, "edit": widen_indices, "dim": 576, "dim_v": 512, "kv_heads": 1},
    "first_boundary_only": {},
    "values_use_key_strides": {"q_len": 1, "transposed": ("v",)},
    "sink_merge_lacks_descale": {"k_len": 40, "sinks": True, "k_descale": True, "v_descale": True},
    "delta_products_in_half": {"dtype": "float16", "edit": large_values, "dout_gain": 100.0},
    "mla_scale_counts_values": {"q_len": 1, "dim": 576, "dim_v": 512, "kv_heads": 1},
    "page_number_truncated": {"q_len": 1, "k_len": 2400},
    "head_block_crosses_group": {"q_len": 1, "heads": 48},
    "head_shuffle_one_short": {"heads": 12},
    "causal_only_with_bias": {"causal": True},
    "alibi_over_query_length": {"q_len": 1, "alibi_slopes": True, "causal": True},
    "group_shares_first_bias": {"q_len": 1, "bias": True},
    "lse_padding_unwritten": {"q_len": 40},
    "causal_row_divided": {"causal": True},
    "bias_row_stride_assumed": {"bias": True, "layouts": {"bias": sliced}},
    "channel_stride_ignored": {"layouts": {"k": spaced}},
    "fp8_accumulator_truncates": {"q_len": 2, "k_len": 8192, "gain": 0.5, "edit": large_values},
    "bias_not_broadcast": {"bias": True, "edit": share_bias_among_heads},
    "lone_kv_head_stride": {"q_len": 1, "kv_heads": 1},
    "lse_of_centred_keys": {},
    "softcap_exponentials_overflow": {"softcap": 2.0, "gain": 8.0},
    "scale_compounds_per_tile": {},
    "bias_batch_meets_kv_heads": {"bias": True, "edit": share_bias_among_heads},
    "decode_chunk_limit": {"q_len": 1, "k_len": 2200},
    "dkv_updates_lost": {"q_len": 8, "dim": 576, "dim_v": 512, "kv_heads": 1},
    "keyless_tile_zeroes_neighbour": {"k_lens": [45, 0, 140], "causal": True},
    "merge_rotates_heads": {"heads": 7, "kv_heads": 1, "q_len": 100, "k_len": 300, "causal": True},
    "empty_cache_shifts_splits": {"q_len": 1, "k_len": 600, "lengths": [0, 600]},
    "dk_stored_in_key_layout": {"transposed": ("k",)},
    "head_blocks_rounded_down": {"q_len": 1, "heads": 71, "kv_heads": 1, "page": 64},
    "dout_assumed_contiguous": {"transposed": ("dout",)},
    "row_sum_takes_neighbour": {"q_descale": True, "k_descale": True, "v_descale": True},
    "folded_heads_next_token": {"q_len": 4, "heads": 32, "dim": 576, "dim_v": 512, "kv_heads": 1},
    "head_offset_floored": {},
    "dkv_grid_from_queries": {},
    "sink_not_exponentiated": {"sinks": True},
    "key_loop_from_queries": {},
    "sink_meets_unwritten_max": {"sinks": True},
    "dropout_also_on_output": {"dropout_p": 0.3},
    "dv_uses_key_chunks": {"dim": 128, "dim_v": 96},
    "right_window_copies_left": {"window_size": (40, 9)},
    "decode_forgets_window": {"q_len": 1, "causal": True, "window_size": (32, 0)},
    "first_token_exits_early": {"q_len": 1, "k_len": 300, "lengths": [300, 1]},
    "scale_argument_ignored": {"softmax_scale": 0.2},
    "splits_overlap": {"q_len": 1},
    "causal_bound_lacks_prefix": {"causal": True},
    "sink_in_every_tile": {"sinks": True},
    "dropout_tile_unfilled": {"q_len": 40, "dropout_p": 0.3},
    "split_lse_unmerged": {"q_len": 1, "k_len": 600},
    "keyless_tiles_unwritten": {"q_len": 150, "k_len": 40, "causal": True},
    "last_sequence_unscheduled": {},
    "zero_bias_tile_skipped": {"q_len": 128, "bias": True, "edit": padding_bias},
    "full_page_reads_one_more": {"q_len": 1, "lengths": [150, 64]},
    "merge_not_normalised": {"q_len": 1, "k_len": 600},
    "causal_discards_mask": {"causal": True, "bias": True},
    "page_pairs_adjacent": {"q_len": 1},
    "causal_last_tile_only": {"q_len": 70, "k_len": 560, "causal": True},
    "capped_sink_scaled": {"sinks": True, "softcap": 20.0},
    "alibi_padding_rows_overflow": {"q_len": 70, "k_len": 600, "causal": True, "alibi_slopes": True},
    "bias_column_wraps": {"q_len": 16, "k_len": 1300, "bias": True},
    "output_through_e4m3": {"k_descale": True, "v_descale": True, "edit": small_value_scale},
    "lse_strides_ignored": {},
    "zero_value_channel": {"edit": zero_one_value_channel},
    "prefix_merge_base_two": {"k_len": 300, "causal": True},
    "topk_tail_unmasked_backward": {
        "q_len": 4,
        "dtype": "float16",
        "edit": shift_scores_far_down,
        "dim": 576,
        "dim_v": 512,
        "kv_heads": 1,
    },
    "mla_always_causal": {"q_len": 2, "k_len": 10, "dim": 576, "dim_v": 512, "kv_heads": 1},
    "sinks_read_as_halves": {"sinks": True},
    "sink_meets_empty_tile": {"q_len": 4, "causal": True, "window_size": (20, 0), "sinks": True},
    "sink_gradient_rounded": {"sinks": True, "dtype": "bfloat16", "edit": equal_values, "edit_dout": cancelling},
    "last_page_unmasked": {"q_len": 1, "k_len": 64, "page": 128},
    "lse_in_base_two": {},
    "float32_runs_in_half": {"gain": 2.0},
    "split_lse_lacks_head_stride": {"q_len": 1, "k_len": 600},
    "softcap_gradient_tail": {"softcap": 2.0},
    "padded_group_wrong_head": {"heads": 6},
    "window_looks_only_ahead": {"window_size": (16, 16)},
    "empty_row_stand_in_overflows": {
        "q_len": 4,
        "edit": empty_row_with_large_score,
        "dim": 576,
        "dim_v": 512,
        "kv_heads": 1,
    },
    "varlen_merge_folds_on_first": {"k_lens": [45, 300, 140]},
    "bias_row_offset_wraps": {"q_len": 600, "k_len": 600, "bias": True},
    "running_sum_in_bfloat16": {"q_len": 2, "k_len": 16384, "gain": 0.1, "dtype": "bfloat16"},
    "topk_stale_plan": {
        "q_len": 4,
        "earlier": {"indices": torch.arange(1, 33).repeat(4, 1).tril().sub(1)[:, None].expand(2, 4, 1, 32).numpy()},
        "dim": 576,
        "dim_v": 512,
        "kv_heads": 1,
    },
    "narrow_values_skipped": {"q_len": 1, "dim": 32},
    "bias_row_not_broadcast": {"bias": True, "edit": share_bias_among_rows},
    "softmax_rows_left_over": {"dim": 80},
    "fp8_cache_drops_sinks": {"q_len": 1, "k_len": 40, "sinks": True, "k_descale": True, "v_descale": True},
    "masked_row_poisons_gradients": {"bias": True, "edit": mask_rows},
    "mla_masked_split_nan": {"q_len": 8, "k_len": 260, "causal": True, "dim": 576, "dim_v": 512, "kv_heads": 1},
    "window_by_whole_pages": {"q_len": 1, "causal": True, "window_size": (32, 0)},
    "early_exit_stays_set": {"q_len": 330, "causal": True},
    "split_statistics_overlap": {"q_len": 1, "k_len": 1100, "dtype": "float16"},
    "bias_chunk_overstepped": {"q_len": 1, "heads": 64, "bias": True},
    "window_start_fills_face": {"q_len": 1, "causal": True, "window_size": (38, 0)},
    "window_only_skips_tiles": {"causal": True, "window_size": (32, 0)},
    "store_by_key_width": {"q_len": 1, "dim": 192, "dim_v": 128},
    "alibi_inside_cap": {"alibi_slopes": True, "softcap": 5.0, "causal": True},
    "gqa_backward_ungrouped": {},
    "dropout_row_offset_wraps": {"q_len": 600, "k_len": 600, "dim": 16, "dropout_p": 0.3},
    "page_of_one_packed": {"page": 1, "dtype": "float16"},
    "normalised_weights_subnormal": {"q_len": 1, "k_len": 512, "k_descale": True, "v_descale": True},
    "fused_exponent_residue": {"edit": huge_equal_scores},
}
# Empty sequences and rows with no keys, on which the twins of the fifth and later sets are checked too.
EDGES = [
    {"q_len": 0, "q_lens": [0, 0, 0], "sinks": True},
    {"k_len": 0, "k_lens": [0, 0, 0], "sinks": True},
    {"q_len": 1, "k_len": 0, "q_lens": [1, 1, 0], "k_lens": [0, 3, 2]},
    {"k_len": 3, "k_lens": [3, 0, 9], "lengths": [3, 0], "causal": True, "window_size": (1, 0)},
]
# Awkward but valid calls, for the twins of the sixth and later sets.
STRAINS = [
    {"edit": poison_unused_slots, "q_len": 1, "k_len": 600, "lengths": [257, 0]},
    {"edit": poison_unused_slots, "q_len": 70, "lengths": [33, 150], "causal": True},
    {"edit": mask_some_rows, "bias": True, "causal": True},
    {"edit": shift_scores_far_down, "q_len": 9, "k_len": 300, "causal": True},
    {"gain": 5.0, "softcap": 0.5, "sinks": True, "k_len": 300},
    {"softmax_scale": 0.0, "causal": True, "sinks": True, "alibi_slopes": True},
    {"softmax_scale": -0.2, "causal": True, "softcap": 5.0},
    {"q_len": 200, "k_len": 20, "window_size": (2**31 - 1, 2**31 - 1), "heads": 34},
    {"bias": True, "layouts": {"q": spaced, "k": sliced, "v": spaced, "kv": spaced, "bias": sliced, "dout": spaced}},
]
EXTRA_CASES = {"fifth": EDGES, **dict.fromkeys(("sixth", "seventh", "eighth"), EDGES + STRAINS)}
# Long rows, broadcast biases and zero channels, for the twins of the ninth and later sets.
REACHES = [
    {"q_len": 3, "k_len": 1100, "dtype": "float16", "causal": True, "sinks": True, "window_size": (74, 0)},
    {"edit": share_bias_among_rows, "bias": True},
    {"edit": zero_one_value_channel, "page": 1},
]
EXTRA_CASES |= dict.fromkeys(("ninth", "tenth"), EDGES + STRAINS + REACHES)


def load(path):
    file, name = path.split(":")
    spec = importlib.util.spec_from_file_location(Path(file).stem, HERE / file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)


def build(entry, names, case, seed):
    """A call's arguments as tensors, with every cache still in [batch, len, heads, dim] order."""
    torch.manual_seed(seed)
    batch, heads, kv_heads = case.get("batch", 2), case.get("heads", 4), case.get("kv_heads", 2)
    q_len, k_len, dim = case.get("q_len", 70), case.get("k_len", 150), case.get("dim", 64)
    dim_v, gain = case.get("dim_v", dim), case.get("gain", 1.0)
    x = {name: case[name] for name in OPTIONS if name in case and name in names}
    rows, keys = (batch, q_len), (batch, k_len)
    if "cu_seqlens_q" in names:
        q_lens, k_lens = case.get("q_lens", [30, 70, 5]), case.get("k_lens", [45, 70, 140])
        batch, rows, keys = len(q_lens), (sum(q_lens),), (sum(k_lens),)
        x["cu_seqlens_q"] = torch.tensor([0, *itertools.accumulate(q_lens)], dtype=torch.int32)
        x["cu_seqlens_k"] = torch.tensor([0, *itertools.accumulate(k_lens)], dtype=torch.int32)
    x["q"] = torch.randn(*rows, heads, dim) * gain
    if "kv" in names:
        x["kv"], x["head_dim_v"] = torch.randn(*keys, kv_heads, dim) * gain, dim_v
    else:
        x["k"], x["v"] = torch.randn(*keys, kv_heads, dim) * gain, torch.randn(*keys, kv_heads, dim_v)
    if "cache_seqlens" in names:
        lengths = case.get("lengths", [k_len - i * k_len // (2 * batch) for i in range(batch)])
        x["cache_seqlens"] = torch.tensor(lengths, dtype=torch.int32)
    if "indices" in names:
        indices = torch.rand(batch, q_len, kv_heads, k_len).argsort(-1)[..., : case.get("top", 32)]
        x["indices"] = indices.masked_fill(torch.rand(indices.shape) < 0.25, -1).int()
    extras = {
        "bias": lambda: torch.randn(batch, heads, q_len, k_len),
        "sinks": lambda: torch.randn(heads) + 2,
        "alibi_slopes": lambda: 2 ** (-8 * torch.arange(1, heads + 1) / heads),
        **dict.fromkeys(("q_descale", "k_descale", "v_descale"), lambda: 0.25 + torch.rand(batch, kv_heads)),
    }
    x.update({name: make() for name, make in extras.items() if name in names and case.get(name)})
    if "edit" in case:
        case["edit"](x)
    dtype = case.get("dtype", entry["dtypes"][0])
    for name in ("q", "k", "v", "kv"):
        if name in x:
            x[name] = x[name].to(getattr(torch, dtype if name == "q" else entry.get("kv_dtype", dtype)))
    training = entry["backward"] and not case.get("inference")
    dout = torch.randn(*rows, heads, dim_v).mul(case.get("dout_gain", 1.0)).to(x["q"].dtype) if training else None
    return x, case["edit_dout"](dout) if "edit_dout" in case else dout, dtype


def differentiable(x):
    return [name for name in ("q", "k", "v", "kv", "sinks") if name in x]


def reference(x, dout, keep):
    """Attention in float64, one sequence at a time, with gradients by autograd."""
    x = {name: t.double() if torch.is_tensor(t) and t.is_floating_point() else t for name, t in x.items()}
    if dout is not None:
        for name in differentiable(x):
            x[name].requires_grad_()
    all_k, all_v = (x["kv"], x["kv"][..., : x["head_dim_v"]]) if "kv" in x else (x["k"], x["v"])
    packed = "cu_seqlens_q" in x
    outs, lses = [], []
    for b in range(len(x["cu_seqlens_q"]) - 1 if packed else len(x["q"])):
        if packed:
            rows, keys = (slice(*x[name][b : b + 2].tolist()) for name in ("cu_seqlens_q", "cu_seqlens_k"))
        else:
            rows, keys = b, (b, slice(int(x["cache_seqlens"][b]) if "cache_seqlens" in x else None))
        q, k, v = x["q"][rows], all_k[keys], all_v[keys]
        (q_len, heads, dim), k_len = q.shape, len(k)
        owner = torch.arange(heads) // (heads // k.shape[1])
        q, k, v = (
            t * x[name][b, owner, None] if name in x else t
            for t, name in ((q, "q_descale"), (k[:, owner], "k_descale"), (v[:, owner], "v_descale"))
        )
        s = torch.einsum("ihd,jhd->hij", q, k) * x.get("softmax_scale", dim**-0.5)
        if x.get("softcap"):
            s = x["softcap"] * torch.tanh(s / x["softcap"])
        ahead = torch.arange(k_len) - (torch.arange(q_len)[:, None] + k_len - q_len)
        if "bias" in x:
            s = s + x["bias"][b]
        if "alibi_slopes" in x:
            s = s - x["alibi_slopes"][:, None, None] * ahead.abs()
        left, right = x.get("window_size", (-1, -1))
        hidden = ((ahead > 0) & x.get("causal", False)) | ((ahead < -left) & (left >= 0))
        hidden = hidden | ((ahead > right) & (right >= 0))
        if "indices" in x:
            hidden = hidden | ~(x["indices"][b][..., None] == torch.arange(k_len)).any(2).transpose(0, 1)[owner]
        sink = x.get("sinks", torch.full((heads,), -math.inf, dtype=torch.float64))
        s = torch.cat([s.masked_fill(hidden, -math.inf), sink[:, None, None].expand(heads, q_len, 1)], -1)
        empty = (s == -math.inf).all(-1, keepdim=True)
        p = s.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)[..., :-1]
        if keep is not None:
            p = p * keep[b] / (1 - x["dropout_p"])
        # A key that no query sees is never read, whatever its slot holds.
        unread = (s[..., :-1] == -math.inf).all(1).T[..., None]
        outs.append(torch.einsum("hij,jhd->ihd", p, v.masked_fill(unread, 0)))
        lses.append(s.detach().logsumexp(-1))
    want = {"out": torch.cat(outs) if packed else torch.stack(outs)}
    want["lse"] = torch.cat(lses, 1) if packed else torch.stack(lses)
    if dout is not None:
        grads = torch.autograd.grad(want["out"], [x[name] for name in differentiable(x)], dout.double())
        want.update({"d" + name: g for name, g in zip(differentiable(x), grads, strict=True)})
    return want


def paginate(x, page):
    """Deal k and v into shuffled pages."""
    batch, k_len = x["k"].shape[:2]
    per_sequence = -(-k_len // page)
    table = torch.randperm(batch * per_sequence + 2)[2:].view(batch, per_sequence)
    token = torch.arange(k_len)
    for name in ("k", "v"):
        pool = torch.randn(batch * per_sequence + 2, page, *x[name].shape[2:])
        pool[table[:, token // page], token % page] = x[name].float()
        x[name] = pool.to(x[name].dtype)
    x["block_table"] = table.int()


def run(entry, kernel, x, dout, case, seed):
    x = {name: t.clone() if torch.is_tensor(t) else t for name, t in x.items()} | {"dout": dout}
    if "block_table" in inspect.signature(kernel).parameters:
        paginate(x, case.get("page", 16))
    for name, layout in (dict.fromkeys(case.get("transposed", ()), transposed) | case.get("layouts", {})).items():
        if x.get(name) is not None:
            x[name] = layout(x[name])
    dout = x.pop("dout")
    if entry["framework"] == "numpy":
        x = {name: t.numpy() if torch.is_tensor(t) else t for name, t in x.items()}
    if dout is not None:
        for name in differentiable(x):
            x[name].requires_grad_()
    if "earlier" in case:
        kernel(**x | case["earlier"])
    torch.manual_seed(seed)
    result = kernel(**x)
    got = dict(zip(("out", "lse"), result, strict=True)) if isinstance(result, tuple) else {"out": result}
    if dout is not None:
        grads = torch.autograd.grad(got["out"], [x[name] for name in differentiable(x)], dout)
        got.update({"d" + name: g for name, g in zip(differentiable(x), grads, strict=True)})
    return {name: torch.as_tensor(t).detach().double() for name, t in got.items()}


def dropout_mask(kernel, x, seed):
    """Read the mask off the kernel with flat scores and one-hot values; say too whether it looks random."""
    q, k, rate = x["q"].float(), x["k"].float(), x["dropout_p"]
    batch, k_len, kv_heads, _ = k.shape
    v = torch.eye(k_len)[None, :, None].expand(batch, k_len, kv_heads, k_len)
    torch.manual_seed(seed)
    keep, again = ((kernel(q * 0, k, v, dropout_p=rate) > 0).transpose(1, 2) for _ in range(2))
    fair = abs(keep.double().mean() - (1 - rate)) <= 6 * math.sqrt(rate * (1 - rate) / keep.numel())
    masks = keep.flatten(0, 1).flatten(1)
    distinct = masks.shape[1] < 256 or len({mask.numpy().tobytes() for mask in masks}) == len(masks)
    fresh = keep.numel() < 256 or not torch.equal(keep, again)
    return keep, bool(fair) and distinct and fresh


def error(got, want, floor):
    finite = want.isfinite()
    if got.shape != want.shape or not got[finite].isfinite().all() or not (got[~finite] == want[~finite]).all():
        return math.inf
    return float((got - want)[finite].abs().max() / want[finite].abs().max().clamp(min=floor)) if finite.any() else 0.0


def miss(entry, kernel, case, seed):
    """The worst error, in tolerances, and where it is."""
    x, dout, dtype = build(entry, inspect.signature(kernel).parameters, case, seed)
    keep = None
    if x.get("dropout_p"):
        keep, sound = dropout_mask(kernel, x, seed)
        if not sound:
            return math.inf, "dropout mask"
        if case.get("mask_under_causal"):  # The mask that the causal call itself draws.
            keep, _ = dropout_mask(lambda *args, **kwargs: kernel(*args, **kwargs, causal=True), x, seed)
    got, want = run(entry, kernel, x, dout, case, seed), reference(x, dout, keep)
    tolerance = E4M3_WEIGHTS if entry.get("rounds_weights_to_e4m3") else TOLERANCE[dtype]
    return max(
        (error(t, want[name].detach(), 1e-3 if name == "out" else 1.0) / tolerance, name) for name, t in got.items()
    )


def random_case(entry, rng):
    batch, kv_heads = rng.choice([1, 2, 3]), rng.choice([1, 1, 2])
    dim, dim_v = rng.choice([(16, 16), (64, 64), (64, 64), (80, 80), (128, 128), (192, 128), (256, 256)])
    k_len = rng.choice([7, 33, 64, 129, 200, 300] + ([] if entry["backward"] else [1]))
    case = {
        "batch": batch,
        "kv_heads": kv_heads,
        "heads": kv_heads * rng.choice([1, 2, 3, 7]),
        "q_len": rng.choice([1, 1, 5, 33, 65, 130]),
        "k_len": k_len,
        "q_lens": [rng.choice([1, 9, 70])] + [rng.choice([0, 1, 40, 130]) for _ in range(batch - 1)],
        "k_lens": [k_len] + [rng.choice([0, 5, 128, 150]) for _ in range(batch - 1)],
        "lengths": [rng.choice([k_len, rng.randint(0, k_len)]) for _ in range(batch)],
        "dim": dim,
        "dim_v": dim_v,
        "dtype": rng.choice(entry["dtypes"]),
        "gain": rng.choice([0.5, 1.0, 1.5]),
        "page": rng.choice([1, 16, 48, 192, 256]),
        "top": rng.choice([1, 16, 50]),
        "causal": rng.random() < 0.5,
        "window_size": rng.choice([(-1, -1), (0, 0), (17, 0), (40, 9), (5, -1), (-1, 12)]),
        "softcap": rng.choice([0.0, 2.0, 30.0]),
        "dropout_p": rng.choice([0.0, 0.1, 0.5]),
        "transposed": rng.choice([(), (), ("q", "k", "v", "kv", "dout")]),
    }
    if rng.random() < 0.5:
        case["softmax_scale"] = rng.uniform(0.3, 1.5) * dim**-0.5
    for name in ("bias", "sinks", "alibi_slopes", "q_descale", "k_descale", "v_descale"):
        case[name] = rng.random() < 0.7
    return case


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--roster", action="append", type=Path, help="read this in place of roster.json; repeatable")
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    torch.set_num_threads(1)
    entries = (entry for path in args.roster or [HERE / "roster.json"] for entry in json.loads(path.read_text()))
    roster = [entry for entry in entries if not args.names or entry["name"] in args.names]
    failures = 0
    for entry in roster:
        name, buggy, twin = entry["name"], load(entry["buggy"]), load(entry["twin"])
        wrong, where = miss(entry, buggy, TRIGGERS[name], 0)
        mended, _ = miss(entry, twin, TRIGGERS[name], 0)
        rng = random.Random(name)
        worst = max(miss(entry, twin, random_case(entry, rng), seed) for seed in range(RANDOM_CASES))
        for case in EXTRA_CASES.get(entry["twin"].split("_")[0], ()):
            worst = max(worst, miss(entry, twin, case, 0))
        ok = wrong > MARGIN and mended <= 1 and worst[0] <= 1
        failures += not ok
        print(
            f"{'ok  ' if ok else 'FAIL'} {name:30} buggy {wrong:9.3g} ({where}), "
            f"twin {mended:.2f}, twin at random {worst[0]:.2f} ({worst[1]})"
        )
    print(f"{len(roster) - failures} of {len(roster)} pass; errors are in tolerances")
    return 1 if failures or not roster else 0


if __name__ == "__main__":
    sys.exit(main())
