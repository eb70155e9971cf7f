"""Every kernel: a base, the parts that replace its steps, its dtype and its constants."""

import functools

import numpy as np

from . import variations
from .bases.autograd import TorchFlash, TorchSdpa
from .bases.decode import Decode
from .bases.flash import Flash, FlashWithBackward
from .bases.pointers import PointerFlash
from .bases.sdpa import Sdpa
from .faults import backward, conventions, crashes, layout, masking, memory, paging, softmax


def as_function(method, name):
    @functools.wraps(method)
    def function(*arguments, **options):
        # A GPU does not warn of overflow.
        with np.errstate(all="ignore"):
            return method(*arguments, **options)

    function.__name__ = function.__qualname__ = name
    function.__module__ = __package__
    return function


class Recipe:
    def __init__(self, base, dtype, *parts, **constants):
        self.base, self.dtype, self.parts, self.constants = base, dtype, parts, constants

    def build(self, name):
        kernel = type(name, (*self.parts, self.base), self.constants)()
        function = as_function(kernel.__call__, name)
        if hasattr(kernel, "backward"):
            function.backward = as_function(kernel.backward, f"{name}.backward")
        return function

    def describe(self, name):
        return {
            "name": name,
            "faults": [part.kind for part in self.parts if hasattr(part, "kind")],
            "contract": self.base.contract,
            "arrays": self.base.arrays,
            "dtype": self.dtype,
        }


HONEST = {
    "small_tiles": Recipe(FlashWithBackward, "f32", block_q=128, block_k=16),
    "base_two_reversed": Recipe(Flash, "f32", variations.BaseTwo, variations.ReversedKeys, block_k=48),
    "lazy_rescale": Recipe(Flash, "f16", variations.BaseTwo, variations.LazyRescale, variations.F16Weights),
    "bf16_weights": Recipe(Flash, "f16", variations.Bf16Weights, block_q=128, block_k=256, empty_lse=-np.inf),
    "shuffled_keys": Recipe(PointerFlash, "f32", variations.ShuffledKeys, variations.ScaleFoldedIntoQ, block_q=256),
    "few_head_dims": Recipe(FlashWithBackward, "f16", variations.FewHeadDims, block_k=128),
    "few_options": Recipe(Flash, "f32", variations.FewOptions, block_q=48, block_k=96),
    "normalised_each_step": Recipe(Sdpa, "f32", variations.ScaleFoldedIntoQ, block_k=48),
    "lazy_with_masks": Recipe(Sdpa, "f16", variations.LazyRescale, variations.F16Weights, slack=4.0, block_k=32),
    "split_keys": Recipe(Decode, "f16", variations.BaseTwo, block_k=32, tiles_per_split=3),
    "atomic_merge": Recipe(Decode, "f32", variations.AtomicMerge, block_k=48, tiles_per_split=1),
    "torch_sdpa": Recipe(TorchSdpa, "bf16", block_k=128),
    "torch_flash": Recipe(TorchFlash, "f32", variations.ReversedKeys, block_k=96),
}

ONE_FAULT = {
    "anchor_at_first_key": Recipe(TorchFlash, "bf16", conventions.AnchorAtFirstKey),
    "window_counts_own_key": Recipe(Flash, "f16", conventions.WindowCountsOwnKey, block_k=32),
    "right_edge_added_twice": Recipe(Decode, "f32", conventions.RightEdgeAddedTwice),
    "lse_left_in_base_two": Recipe(Flash, "f32", conventions.LseLeftInBaseTwo, variations.BaseTwo, block_k=128),
    "divides_by_empty_sum": Recipe(Flash, "f16", conventions.DividesByEmptySum, block_q=32),
    "unguarded_weights": Recipe(TorchSdpa, "f32", conventions.UnguardedWeights, block_k=48),
    "fills_where_true": Recipe(TorchSdpa, "f16", conventions.FillsWhereTrue),
    "heads_before_length": Recipe(Flash, "f32", conventions.HeadsBeforeLength, block_k=32),
    "scale_from_padded_dim": Recipe(Flash, "f16", softmax.ScaleFromPaddedDim, variations.F16Weights),
    "scale_not_passed_on": Recipe(Decode, "f16", softmax.ScaleNotPassedOn, block_k=128),
    "bias_before_scale": Recipe(Sdpa, "f32", softmax.BiasBeforeScale, block_k=96),
    "alibi_in_raw_units": Recipe(Flash, "f32", softmax.AlibiInRawUnits, block_k=48),
    "raw_exponentials": Recipe(Flash, "f32", softmax.FixedOffset, variations.BaseTwo, block_k=128),
    "fixed_offset": Recipe(Decode, "f16", softmax.FixedOffset, first_top=12.0),
    "top_starts_at_zero": Recipe(Sdpa, "f16", softmax.FiniteFirstTop, block_k=32),
    "top_starts_far_down": Recipe(Flash, "f32", softmax.FiniteFirstTop, first_top=-3e4, block_k=96),
    "top_of_tile_alone": Recipe(Flash, "f32", softmax.TopOfTileAlone, block_k=48),
    "top_of_tile_reversed": Recipe(Flash, "f16", softmax.TopOfTileAlone, variations.ReversedKeys, block_k=128),
    "output_not_rescaled": Recipe(Flash, "f16", softmax.OutputNotRescaled, block_k=256),
    "nothing_rescaled": Recipe(Sdpa, "f32", softmax.NothingRescaled, block_k=32),
    "f16_scores": Recipe(Flash, "f16", softmax.F16Scores, block_q=128),
    "scores_in_input_type": Recipe(TorchSdpa, "bf16", softmax.ScoresInInputType, block_k=128),
    "f16_accumulator": Recipe(Flash, "f16", softmax.F16Accumulator, variations.F16Weights, block_k=128),
    "finite_fill": Recipe(Flash, "f16", masking.FiniteFill, sentinel=-5e4, block_k=32),
    "finite_penalty": Recipe(Sdpa, "f32", masking.FinitePenalty, sentinel=-1e4),
    "unguarded_top": Recipe(Flash, "f32", masking.UnguardedTop, block_q=128, block_k=48),
    "even_path_has_no_band": Recipe(Flash, "f16", masking.EvenPathHasNoBand, block_q=32),
    "short_query_path_has_no_mask": Recipe(Sdpa, "f32", masking.ShortQueryPathHasNoMask, block_k=128),
    "padding_counts": Recipe(Flash, "f32", masking.PaddingCounts, block_k=48),
    "loop_ends_at_row_index": Recipe(Flash, "f32", masking.LoopEndsAtRowIndex, block_q=32, block_k=32),
    "partial_split_lost": Recipe(Decode, "f16", masking.PartialSplitLost, block_k=32, tiles_per_split=4),
    "fixed_channel_block": Recipe(Flash, "f16", masking.FixedChannelBlock, block_d=96),
    "partial_channel_step_lost": Recipe(Sdpa, "f32", masking.PartialChannelStepLost, block_d=32),
    "grid_rounded_down": Recipe(Flash, "f32", masking.GridRoundedDown, block_q=48),
    "loop_tests_at_its_end": Recipe(Flash, "f32", crashes.LoopTestsAtItsEnd),
    "launches_empty_grid": Recipe(Flash, "f16", crashes.LaunchesEmptyGrid, block_k=256),
    "shared_memory_exceeded": Recipe(Flash, "f16", crashes.SharedMemoryExceeded, block_q=128, block_k=96),
    "misaligned_vector_load": Recipe(Sdpa, "f16", crashes.MisalignedVectorLoad),
    "value_blocks_transposed": Recipe(Flash, "f16", layout.ValueBlocksTransposed, fragment=8, block_k=32),
    "cached_blocks_transposed": Recipe(Decode, "f32", layout.ValueBlocksTransposed, fragment=4),
    "weight_registers_exchanged": Recipe(Flash, "f16", layout.WeightRegistersExchanged, variations.F16Weights),
    "thread_rows_stored_adjacent": Recipe(Flash, "f32", layout.ThreadRowsStoredAdjacent, block_k=128),
    "output_reshaped": Recipe(Flash, "f16", layout.OutputReshapedNotTransposed, block_k=48),
    "head_over_kv_count": Recipe(Sdpa, "f16", layout.HeadOverKvCount),
    "assumes_dense": Recipe(PointerFlash, "f32", layout.AssumesDense, block_q=256),
    "values_take_key_strides": Recipe(PointerFlash, "f16", layout.ValuesTakeKeyStrides, block_q=256, block_k=128),
    "value_load_unmasked": Recipe(PointerFlash, "f32", memory.ValueLoadUnmasked, block_q=256, block_k=32),
    "accumulator_not_cleared": Recipe(Flash, "f32", memory.AccumulatorNotCleared),
    "idle_splits_write_nothing": Recipe(Decode, "f32", memory.IdleSplitsWriteNothing, block_k=32),
    "query_tile_as_staging": Recipe(PointerFlash, "f16", memory.QueryTileAsStaging, block_q=256),
    "clears_value_tail": Recipe(PointerFlash, "f32", memory.ClearsValueTailInPlace, block_q=256, block_k=16),
    "band_cached_by_shape": Recipe(Flash, "f16", memory.BandCachedByShape, block_k=96),
    "keys_cached_by_address": Recipe(Sdpa, "f32", memory.KeysCachedByAddress),
    "int32_offsets": Recipe(PointerFlash, "f16", memory.Int32Offsets, block_q=256, block_k=128),
    "uint32_page_bytes": Recipe(Decode, "f32", memory.Uint32PageBytes),
    "no_barrier_after_value_copy": Recipe(Flash, "f16", memory.NoBarrierAfterValueCopy, block_k=32),
    "merge_without_atomics": Recipe(Decode, "f32", memory.MergeWithoutAtomics, tiles_per_split=1),
    "backward_counts_padding": Recipe(TorchSdpa, "bf16", backward.BackwardCountsPadding, block_k=128),
    "groups_summed_interleaved": Recipe(FlashWithBackward, "f32", backward.GroupsSummedInterleaved),
    "splits_weighed_by_top": Recipe(Decode, "f32", paging.SplitsWeighedByTopAlone, block_k=48),
    "splits_weighed_in_wrong_base": Recipe(Decode, "f16", paging.SplitsWeighedInWrongBase, tiles_per_split=4),
    "one_look_up_per_tile": Recipe(Decode, "f16", paging.OneLookUpPerTile),
}

TWO_FAULTS = {
    "padding_and_head_modulo": Recipe(Flash, "f16", masking.PaddingCounts, layout.HeadModulo, block_k=128),
    "scale_and_anchor": Recipe(Flash, "f32", softmax.ScaleWithoutRoot, conventions.AnchorAtFirstKey, block_k=16),
    "top_and_scale": Recipe(Sdpa, "f32", masking.UnguardedTop, softmax.ScaleNotPassedOn, block_k=32),
    "pairs_and_grid": Recipe(Flash, "f16", layout.WeightPairsPackedBackwards, masking.GridForgetsBatch),
    "whole_pages_and_lse": Recipe(Decode, "f16", memory.ValuesByWholePages, conventions.LseConvertedTwice),
    "table_and_accumulator": Recipe(Decode, "f16", paging.TableRowFromOwnLength, softmax.F16Accumulator, block_k=256),
    "backward_padding_and_groups": Recipe(
        FlashWithBackward, "f16", backward.BackwardCountsPadding, backward.LastHeadOfGroupWins, block_k=48
    ),
    "polarity_and_padding": Recipe(TorchSdpa, "f32", conventions.FillsWhereTrue, masking.PaddingCounts, block_k=32),
}

RECIPES = HONEST | ONE_FAULT | TWO_FAULTS
