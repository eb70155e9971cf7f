"""Packed documents stay apart in models that make their own mask, or mix tokens outside attention."""

import sys

import pytest
import torch
from conftest import slow
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache

from heedful.transformers import _marks, _mixing, _separating

from . import scenes, small
from .scenes import CACHE, assert_same, both, padding, run
from .test_documents import ROWS, alone, hidden, markings, positions, stated

pytestmark = pytest.mark.filterwarnings(
    "error:Heedful", "ignore:Heedful.*padded to the longest", "ignore:Heedful. this model computes with"
)

EXPERTS = {"n_routed_experts": 2, "num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "n_group": 1, "topk_group": 1}
# With fewer heads the indexer's scores tie at zero, and the choice among them depends on the length.
INDEXED = EXPERTS | {"index_topk": 4, "index_n_heads": 32, "index_head_dim": 16, "num_key_value_heads": 4}
INDEXED |= {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "head_dim": 8}
CONVOLVED = EXPERTS | {"layer_types": ["conv", "full_attention"], "head_dim": 16}
HYBRID = EXPERTS | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
DELTA = HYBRID | {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8, "head_dim": 16}
FAMILIES = {
    "layoutlm": {},
    "markuplm": {},
    "mobilebert": {"embedding_size": 16, "intra_bottleneck_size": 64, "num_feedforward_networks": 1},
    "minimax": HYBRID,
    "jamba": EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1, "head_dim": 16},
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa", "axk2", "hy_v4", "mistral_large4_text"), INDEXED),
    **dict.fromkeys(("lfm2", "lfm2_moe", "lfm3"), CONVOLVED),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"), DELTA),
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": MAMBA | HYBRID,
    "nemotron_h": {"layers_block_type": HYBRID["layer_types"], "mamba_num_heads": 8, "mamba_head_dim": 16},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "head_dim": 32, "mamba_d_state": 8, "chunk_size": 8},
}


def sampled(families, *always):
    return [family if family in always else pytest.param(family, marks=slow) for family in families]


def build(family, kind=AutoModel):
    return kind.from_config(small.config(family, **FAMILIES[family]), experts_implementation="eager").eval()


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("family", sampled(FAMILIES, "layoutlm", "deepseek_v32", "lfm2", "mobilebert", "minimax"))
def test_every_marking(family, batch):
    model, ids, rows = build(family), small.tokens()[:batch], ROWS[:batch]
    expected = run(model, "eager", alone, ids, rows)
    for inputs in markings(rows):
        # Like RoBERTa, MarkupLM counts from after its padding token.
        inputs = inputs | {"position_ids": inputs["position_ids"] + (family == "markuplm")}
        assert_same(run(model, "heedful", hidden, ids, **inputs), expected)


@pytest.mark.parametrize("family", ["layoutlm", "deepseek_v32", "lfm2"])
def test_padding_around_documents(family):
    model, ids = build(family), small.tokens()
    real = torch.arange(17) - torch.tensor([[3], [0]])
    real = (real >= 0) & (real < 14)
    padded, marks = (torch.zeros(2, 17).long().masked_scatter(real, each) for each in (ids, positions(ROWS)))
    ours = run(model, "heedful", hidden, padded, attention_mask=real, position_ids=marks)
    assert_same(ours[real], run(model, "eager", alone, ids).flatten(0, 1))


def test_padding_with_no_mask_takes_one_row():
    model, ids, shapes = build("lfm2"), small.tokens(), []
    expected = run(model, "eager", alone, ids)
    model.embed_tokens.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    padded, marks = (torch.nn.functional.pad(each, (0, 6)) for each in (ids, positions(ROWS)))
    assert_same(run(model, "heedful", hidden, padded, position_ids=marks)[:, :14], expected)
    assert shapes == [(7, 10)]


@pytest.mark.filterwarnings("error:Heedful")
@pytest.mark.parametrize("family", ["layoutlm", "lfm2"])
def test_positions_that_repeat_or_pad_start_no_document(family):
    mask = padding("left", 14)
    marks = ((mask.cumsum(1) + 1) // 3 + (mask.cumsum(1) > 1)) * mask
    ours, eager = both(build(family), hidden, small.tokens(), attention_mask=mask, position_ids=marks)
    assert_same(ours[mask.bool()], eager[mask.bool()])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["lfm2", "deepseek_v32"])
def test_generate_takes_padded_prompts_and_refuses_packed_ones(family, cache):
    def generate(model, ids, **inputs):
        return model.generate(ids, max_new_tokens=3, cache_implementation=cache, **inputs)

    model, ids = build(family, AutoModelForCausalLM), small.tokens()
    for kind in ("left", "holes"):
        assert torch.equal(*both(model, generate, ids, attention_mask=padding(kind, 14)))
    with pytest.raises(ValueError, match="cannot keep packed documents apart with a cache"):
        run(model, "heedful", generate, ids, position_ids=positions(ROWS))


def test_a_model_that_was_spread_over_devices_before_it_was_switched():
    model, ids = build("lfm2"), small.tokens()
    expected = run(model, "eager", alone, ids)
    # As accelerate's hooks leave it.
    model._old_forward = _marks._watched.get(type(model), type(model).forward).__get__(model)
    model.forward = lambda *arguments, **keywords: model._old_forward(*arguments, **keywords)
    assert_same(run(model, "heedful", hidden, ids, position_ids=positions(ROWS)), expected)


@pytest.mark.parametrize("family", ["layoutlm", "lfm2"])
def test_gradients_under_checkpointing(family):
    model, ids, weights = build(family), small.tokens(), torch.randn(2, 14, 64)
    model.gradient_checkpointing_enable()
    for layer in model.modules():
        layer.training = hasattr(layer, "gradient_checkpointing")

    @torch.enable_grad()
    def gradient(model, scene, **inputs):
        loss = (scene(model, ids, **inputs) * weights).sum()
        return torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]

    ours = run(model, "heedful", gradient, hidden, position_ids=positions(ROWS))
    assert_same(ours, run(model, "eager", gradient, alone))


def test_every_result_has_the_callers_shape():
    model, ids = build("minimax"), small.tokens()

    def results(model, ids, **inputs):
        out = model(
            inputs_embeds=model.embed_tokens(ids), output_hidden_states=True, output_router_logits=True, **inputs
        )
        return out.hidden_states[1].flatten(0, 1), out.router_logits[1]

    documents = ids.flatten().split([size for row in ROWS for size in row])
    expected = zip(*(run(model, "eager", results, document[None]) for document in documents), strict=True)
    with pytest.warns(UserWarning, match="MiniMaxModel mixes tokens outside .* padded to the longest"):
        ours = run(model, "heedful", results, ids, position_ids=positions(ROWS))
    for found, parts in zip(ours, expected, strict=True):
        assert_same(found, torch.cat(parts))


def test_a_cache_or_a_dense_mask_is_refused():
    model, ids = build("lfm2"), small.tokens()
    for inputs in ({CACHE: DynamicCache(config=model.config)}, {"attention_mask": torch.zeros(2, 1, 14, 14)}):
        with pytest.raises(ValueError, match="cannot keep packed documents apart with a cache or a mask"):
            run(model, "heedful", hidden, ids, **stated(ROWS), **inputs)


@torch.no_grad()
@pytest.mark.parametrize("way", sampled(["trace", "compile"], "trace"))
def test_a_graph_that_meets_documents_fails(way):
    model, ids, whole = build("lfm2"), small.tokens(), torch.arange(14).repeat(2, 1)
    expected = run(model, "eager", hidden, ids)
    if way == "trace":
        graph = make_fx(lambda marks: run(model, "heedful", hidden, ids, position_ids=marks))(whole)
    else:
        compiled, _ = scenes.compiled(model, True)

        def graph(marks):
            return hidden(compiled, ids, position_ids=marks)

    assert_same(graph(whole), expected)
    with pytest.raises(RuntimeError, match="a graph cannot keep its packed documents apart"):
        graph(positions(ROWS))


@slow
@torch.no_grad()
@pytest.mark.parametrize(("family", "marking", "fullgraph"), [("layoutlm", 2, True), ("lfm2", 3, False)])
def test_compiled(family, marking, fullgraph):
    model, ids = build(family), small.tokens()
    packings = [ROWS, [[14], [2, 6, 2, 4]]]
    expected = [run(model, "eager", alone, ids, rows) for rows in packings]
    compiled, _ = scenes.compiled(model, fullgraph)
    for rows, each in zip(packings, expected, strict=True):
        assert_same(hidden(compiled, ids, **markings(rows)[marking]), each)


def heeding(function, mark, axis):
    """Stands in for a CUDA kernel: transformers' own function, on each document that its `mark` gives."""

    def kernel(*arguments, **keywords):
        marks = keywords.pop(mark)
        sizes = (marks.diff() if mark == "cu_seqlens" else marks[0].bincount()).tolist()
        keywords.pop("seq_idx", None)

        def cut(value, index):
            is_tokens = isinstance(value, torch.Tensor) and value.ndim > 2 and value.shape[axis] == sum(sizes)
            return value.split(sizes, axis)[index] if is_tokens else value

        parts = [
            function(*(cut(each, index) for each in arguments), **{n: cut(each, index) for n, each in keywords.items()})
            for index in range(len(sizes))
        ]
        return (torch.cat([part[0] for part in parts], axis), None) if mark == "cu_seqlens" else torch.cat(parts, axis)

    return kernel


@pytest.mark.skipif(not _mixing._IS_RECENT, reason="older models are not trusted with the marks")
@pytest.mark.filterwarnings("error:Heedful")
@pytest.mark.parametrize("family", sampled(_mixing._HEEDING, "deepseek_v32", "qwen3_next", "bamba"))
def test_layers_that_heed_the_marks_are_handed_them_and_no_padding(family, monkeypatch):
    model, ids = build(family), small.tokens()[:1]
    expected, module = run(model, "eager", alone, ids, ROWS[:1]), sys.modules[type(model).__module__]
    kernels = {"causal_conv1d_fn": ("seq_idx", 2), "mamba2_chunk_scan": ("seq_idx", 1)}
    for name, how in (kernels | {"torch_chunk_gated_delta_rule": ("cu_seqlens", 1)}).items():
        if hasattr(module, name):
            monkeypatch.setattr(module, name, heeding(getattr(module, name), *how))
    monkeypatch.setattr(_mixing, "_INSTALLED", set(_mixing._HEEDING[family]))
    monkeypatch.setattr(_separating, "heeds_marks", lambda model, is_cuda: _mixing.heeds_marks(model, True))
    assert_same(run(model, "heedful", hidden, ids, position_ids=positions(ROWS[:1])), expected)
