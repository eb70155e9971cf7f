"""The masks and scores of the package attn-gym, unedited, beside PyTorch's eager FlexAttention."""

import pytest
import torch
import torch.nn.functional as F
from formula import assert_near
from torch.nn.attention import flex_attention as theirs

from heedful.compat.flex_attention import create_block_mask, flex_attention

masks, mods = (pytest.importorskip(f"attn_gym.{name}") for name in ("masks", "mods"))
pytestmark = [pytest.mark.usefixtures("strict"), pytest.mark.filterwarnings("ignore")]

LENGTH, HEADS = 128, 2


def offsets():
    return masks.document_mask.length_to_offsets([40, 3, 60, 25], "cpu")


def tiles():
    return torch.rand(1, HEADS, 8, 8).argsort()[..., :3].int()


def graph():
    return torch.rand(1, LENGTH, LENGTH) < 0.03


MASKS = {
    "causal": lambda: masks.causal_mask,
    "sliding window": lambda: masks.generate_sliding_window(20),
    "dilated": lambda: masks.generate_dilated_sliding_window(30, 3),
    "global": lambda: masks.generate_global_sliding_window(5, torch.rand(LENGTH) < 0.1),
    "prefix": lambda: masks.generate_prefix_lm_mask(70),
    "documents": lambda: masks.generate_doc_mask_mod(masks.generate_prefix_lm_mask(9), offsets()),
    "packed documents": lambda: masks.generate_packed_causal_doc_mask_mod(offsets()),
    "shared prefix": lambda: masks.generate_shared_prefix_mask_mod(offsets(), torch.tensor([0, 0, 2, 2])),
    "batchify": lambda: masks.batchify_mask_mod(masks.causal_mask, 48),
    "block diffusion": lambda: masks.generate_block_diffusion_mask(64, 8),
    "flamingo": lambda: masks.generate_vision_cross_attention_mask_mod(torch.tensor([[0, 50], [40, 120]]), 64),
    "jetspec tree": lambda: masks.generate_jetspec_tree_causal_mask_mod(
        10, masks.build_tree_ancestor_matrix([node // 3 for node in range(LENGTH)], "cpu")
    ),
    "jetspec training": lambda: masks.generate_jetspec_training_mask_mod(30, 7),
    "natten": lambda: masks.generate_natten(16, 8, 5, 3),
    "tiled natten": lambda: masks.generate_tiled_natten(16, 8, 5, 3, 4, 2),
    "morton natten": lambda: masks.generate_morton_natten(16, 8, 5, 3),
    "sta 2d": lambda: masks.generate_sta_mask_mod_2d((10, 12), (6, 4), (2, 2), 5),
    "sta 3d": lambda: masks.generate_sta_mask_mod_3d((5, 4, 6), (3, 2, 4), (1, 2, 2), 5),
    "svg spatial": lambda: masks.generate_spatial_head_mask_mod(8, 6, 20, 2, True, 16),
    "svg temporal": lambda: masks.generate_temporal_head_mask_mod(8, 6, 20, 2),
    "vsa": lambda: masks.generate_vsa_mask_mod(tiles(), 16, torch.randint(9, 17, (8,))),
}
SCORES = {
    "alibi": lambda: mods.generate_alibi_bias(HEADS),
    "soft cap": lambda: mods.generate_tanh_softcap(2),
    "approximate soft cap": lambda: mods.generate_tanh_softcap(2, approx=True),
    "sandwich": lambda: mods.generate_sandwich_bias(HEADS, LENGTH, 16),
    "gelu": lambda: mods.generate_activation_score_mod(),
    "relu": lambda: mods.generate_activation_score_mod(F.relu),
    "silu": lambda: mods.generate_activation_score_mod(F.silu),
    "graphormer spatial": lambda: mods.generate_graphormer_spatial_bias(
        torch.randn(HEADS, 6), mods.shortest_path_distances(graph(), 4)
    ),
    "graphormer edge": lambda: mods.generate_graphormer_edge_bias(
        torch.randn(HEADS, 4, 3), *mods.shortest_path_edge_types(graph(), torch.randint(3, (1, LENGTH, LENGTH)), 4)
    ),
    "mla": lambda: mods.generate_mla_rope_score_mod(
        torch.randn(1, HEADS, LENGTH, 16), torch.randn(1, 1, LENGTH, 16), HEADS, 0.25
    ),
}


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    """Else PyTorch's function would start its compiler for each case."""
    monkeypatch.setattr(theirs, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def check(our_options, their_options):
    q, k, v = torch.randn(3, 1, HEADS, LENGTH, 16)
    assert_near(flex_attention(q, k, v, **our_options), theirs.flex_attention(q, k, v, **their_options))


@pytest.mark.parametrize("build", MASKS.values(), ids=MASKS)
def test_masks(build):
    arguments = (build(), 1, HEADS, LENGTH, LENGTH, "cpu", 64)
    check({"block_mask": create_block_mask(*arguments)}, {"block_mask": theirs.create_block_mask(*arguments)})


@pytest.mark.parametrize("build", SCORES.values(), ids=SCORES)
def test_scores(build):
    options = {"score_mod": build()}
    check(options, options)


def test_block_masks_that_are_given_as_lists():
    chosen, sizes = tiles(), torch.randint(14, 17, (8,))
    vsa, causal = masks.generate_vsa_mask_mod(chosen, 16, sizes), masks.causal_mask
    for blocks, mask_mod in (
        (masks.create_vsa_block_mask(chosen, 16, 8, sizes), vsa),
        (masks.create_vsa_flash_block_mask(chosen, 16, 8, 8, sizes), vsa),
        (masks.causal.create_causal_block_mask_fast(None, None, LENGTH, LENGTH, "cpu", 64), causal),
    ):
        # The eager function reads no lists, so it is given the function that they stand for.
        check(
            {"block_mask": blocks}, {"block_mask": theirs.create_block_mask(mask_mod, 1, HEADS, LENGTH, LENGTH, "cpu")}
        )
