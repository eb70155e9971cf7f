"""Ways of generating and training that reorder, crop or recompute what attention sees."""

import pytest
import torch
from conftest import slow
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM, CompileConfig

from . import scenes, small
from .scenes import assert_nothing_dense, assert_same, both, padding, run

pytestmark = pytest.mark.filterwarnings("error:Heedful")


def generate(model, ids, mask, **settings):
    """The logits of each step, on which all later steps depend."""
    fixed = {"min_new_tokens": 5, "max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(ids, attention_mask=mask, do_sample=False, **fixed, **settings).logits)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3},
        {"num_beams": 3, "cache_implementation": "static"},
        {"prefill_chunk_size": 4},
        {"prefill_chunk_size": 4, "cache_implementation": "static"},
        {"use_cache": False},
    ],
    ids=str,
)
def test_generating(settings, calls):
    assert_same(*both(small.build("gemma2"), generate, small.tokens(9), padding("left", 9), **settings))
    assert_nothing_dense(calls)


def test_guessed_tokens_are_checked_and_cropped(calls):
    ids = small.tokens(4)[:1].repeat(1, 3)
    assert_same(*both(small.build("llama"), generate, ids, torch.ones_like(ids), prompt_lookup_num_tokens=3))
    assert_nothing_dense(calls)


def test_generate_compiles_its_step():
    model, ids, mask, graphs = small.build("gemma2"), small.tokens(9), padding("left", 9), []
    expected = run(model, "eager", generate, ids, mask)
    config = CompileConfig(fullgraph=True, mode=None, backend=lambda graph, inputs: graphs.append(graph) or graph)
    # Otherwise it compiles only on a GPU.
    config._compile_all_devices = True
    torch.compiler.reset()
    ours = run(model, "heedful", generate, ids, mask, cache_implementation="static", compile_config=config)
    assert_same(ours, expected)
    assert {graph.code.count("heedful.attention") for graph in graphs} == {small.LAYERS}
    # A sliding cache counts its tokens in an int, which the first graph takes for a constant.
    assert len(graphs) <= 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_beams_with_cross_attention(cache, calls):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    shape = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = AutoConfig.for_model("bart", vocab_size=small.VOCABULARY, d_model=32, init_std=0.3, **shape)
    model = AutoModelForSeq2SeqLM.from_config(config).eval()
    assert_same(*both(model, generate, small.tokens(), padding("right", 14), num_beams=2, cache_implementation=cache))
    assert len(calls) == 1 + 5 * 2
    assert_nothing_dense(calls)


CHUNKED = {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 64}


def test_chunked_attention_is_a_block_mask(calls):
    assert_same(*both(small.build("llama4_text", **CHUNKED), scenes.whole, small.tokens(), padding("left", 14)))
    assert ["block_mask" in call for call in calls] == [True, False]
    assert_nothing_dense(calls)


def test_an_images_tokens_see_each_other_with_no_dense_mask(calls):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = small.config("gemma3_text", sliding_window=3, layer_types=["sliding_attention", "full_attention"])
    parts = {"text_config": text.to_dict(), "vision_config": {"image_size": 4, "patch_size": 2, **sizes}}
    model = AutoModel.from_config(AutoConfig.for_model("gemma3", mm_tokens_per_image=4, image_token_index=2, **parts))
    torch.nn.init.normal_(model.multi_modal_projector.mm_input_projection_weight)
    ids, mask = small.tokens(), padding("left", 14)
    ids[:, 8:12] = 2
    inputs = {"pixel_values": torch.randn(2, 3, 4, 4), "token_type_ids": (ids == 2).long(), "attention_mask": mask}
    assert_same(*both(model.eval(), lambda model: model(ids, **inputs).last_hidden_state[mask.bool()]))
    assert ["block_mask" in call for call in calls] == [False, True, True]
    assert_nothing_dense(calls)


def test_a_decoder_made_bidirectional(calls):
    model, ids = small.build("llama", is_causal=False), small.tokens()
    assert_same(*both(model, lambda model: model(ids).logits))
    assert ["causal" in call for call in calls] == [False] * small.LAYERS


def gradient(model, ids, **inputs):
    model.zero_grad()
    with torch.enable_grad():
        model(ids, use_cache=False, **inputs).logits[:, 3:].logsumexp(-1).sum().backward()
    return model.get_input_embeddings().weight.grad


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_packed_documents(reentrant, calls):
    model = small.build("gemma2").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(*both(model, gradient, small.tokens(), position_ids=scenes.packed_positions(14)))
    assert ["cu_seqlens_q" in call for call in calls] == [True] * 2 * small.LAYERS


# Whatever the attention, transformers' layers set a variable, which the compiler otherwise forbids in a checkpoint.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
@pytest.mark.parametrize("family", ["mistral", pytest.param("llama4_text", marks=slow)])
def test_compiled_training_with_checkpointing_and_any_length(family):
    model = small.build(family, **({"num_hidden_layers": 1} if family == "mistral" else CHUNKED)).train()
    model.gradient_checkpointing_enable()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((14, "default"), (11, "fail_on_recompile")):
        ids, mask = small.tokens(length), padding("left", length)
        expected = run(model, "eager", gradient, ids, attention_mask=mask)
        with torch.compiler.set_stance(stance):
            assert_same(run(compiled, "heedful", gradient, ids, attention_mask=mask), expected)
