"""Packed documents give what each gives alone, however they are marked."""

import itertools

import pytest
import torch
from conftest import slow
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import AutoConfig, AutoModel, DynamicCache, StaticCache
from transformers.masking_utils import create_causal_mask, sliding_window_overlay

from heedful.transformers import _forward, attention_forward

from . import scenes, small
from .scenes import CACHE, assert_nothing_dense, assert_same, both, padding, run

pytestmark = pytest.mark.filterwarnings("error:Heedful")

ROWS = [[3, 10, 1], [9, 5]]
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 2.0},
    "llama4_text": {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 32},
    "modernbert": {"local_attention": 6, "head_dim": 16},
    "bert": {},
}


def build(family, **changes):
    return AutoModel.from_config(small.config(family, **FAMILIES.get(family, {}), **changes)).eval()


def hidden(model, ids, **inputs):
    return model(ids, **inputs).last_hidden_state


def alone(model, ids, rows=ROWS):
    documents = ids.flatten().split([size for row in rows for size in row])
    return torch.cat([hidden(model, document[None]) for document in documents], dim=1).view(*ids.shape, -1)


def positions(rows):
    return torch.stack([torch.cat([torch.arange(size) for size in row]) for row in rows])


def stated(rows):
    bounds = torch.tensor([0, *itertools.accumulate(size for row in rows for size in row)], dtype=torch.int32)
    return {"position_ids": positions(rows), "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}


def markings(rows):
    marked = {"position_ids": positions(rows)}
    ones = {"attention_mask": torch.ones_like(marked["position_ids"])}
    return [marked | {"use_cache": False}, marked, marked | ones, stated(rows), stated(rows) | ones]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_marking(family, batch, calls):
    model, ids, rows = build(family), small.tokens()[:batch], ROWS[:batch]
    expected = run(model, "eager", alone, ids, rows)
    for inputs in markings(rows):
        assert_same(run(model, "heedful", hidden, ids, **inputs), expected)
    assert_nothing_dense(calls)


@pytest.mark.parametrize("family", ["gemma2", "modernbert"])
def test_gradients_under_checkpointing(family):
    model, ids, weights = build(family).train(), small.tokens(), torch.randn(2, 14, 64)
    model.gradient_checkpointing_enable()

    @torch.enable_grad()
    def gradient(model, scene, **inputs):
        return torch.autograd.grad((scene(model, ids, **inputs) * weights).sum(), model.get_input_embeddings().weight)[
            0
        ]

    expected = run(model, "eager", gradient, alone)
    assert_same(run(model, "heedful", gradient, hidden, **markings(ROWS)[2]), expected)


@pytest.mark.parametrize("filler", [0, 1])
@pytest.mark.parametrize("family", FAMILIES)
def test_padding_around_documents(family, filler):
    model, ids = build(family), small.tokens()
    real = torch.arange(17) - torch.tensor([[3], [0]])
    real = (real >= 0) & (real < 14)
    padded, marks = (torch.full((2, 17), filler).masked_scatter(real, each) for each in (ids, positions(ROWS)))
    ours = run(model, "heedful", hidden, padded, attention_mask=real, position_ids=marks)
    assert_same(ours[real], run(model, "eager", alone, ids).flatten(0, 1))


@pytest.mark.parametrize("kind", ["left", "right", "holes"])
def test_the_positions_of_padding_and_gaps_start_no_document(kind, calls):
    mask = padding(kind, 14)
    marks = (2 * (mask.cumsum(1) - 1)).masked_fill(mask == 0, 0)
    ours, eager = both(build("gemma2"), hidden, small.tokens(), attention_mask=mask, position_ids=marks)
    assert_same(ours[mask.bool()], eager[mask.bool()])
    assert not any("cu_seqlens_q" in call for call in calls)


@pytest.mark.parametrize("falls_back", [False, True])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("family", ["gemma2", "llama4_text"])
def test_a_first_document_continues_the_cache(family, static, falls_back, monkeypatch):
    model, ids = build(family), small.tokens()
    expected = run(model, "eager", alone, ids)
    if falls_back:
        monkeypatch.setattr(_forward, "attempt", lambda *_: None)
        monkeypatch.setattr(_forward, "run", lambda ours, theirs, arrays, options, **_: theirs(*arrays, *options))
    cache = StaticCache(config=model.config, max_cache_len=20) if static else DynamicCache(config=model.config)
    for part in (slice(2), slice(2, None)):
        ours = run(model, "heedful", hidden, ids[:, part], position_ids=positions(ROWS)[:, part], **{CACHE: cache})
        assert_same(ours, expected[:, part])


def test_an_images_positions_start_no_document_and_the_texts_do():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    model, ids = build("qwen2_vl_text", rope_parameters=rope, hidden_size=256), small.tokens()
    grid = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1]])
    spatial = torch.cat((grid, torch.arange(2, 12).expand(3, -1)), dim=1)[:, None].expand(-1, 2, -1)
    assert_same(*both(model, hidden, ids, position_ids=spatial))
    packed = run(model, "heedful", hidden, ids, position_ids=positions(ROWS).expand(4, -1, -1))
    assert_same(packed, run(model, "eager", alone, ids))


def test_the_texts_bounds_do_not_cut_an_image():
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModel.from_config(AutoConfig.for_model("clip_vision_model", image_size=4, patch_size=2, **shape))
    bounds = torch.tensor([0, 3, 10])
    assert_same(*both(model, hidden, torch.randn(2, 3, 4, 4), cu_seq_lens_q=bounds, cu_seq_lens_k=bounds))


def test_a_dense_mask_is_cut_by_stated_bounds_and_not_by_positions():
    model, ids = build("llama"), small.tokens()
    mask = torch.full((14, 14), torch.finfo(torch.float32).min).triu(1).expand(2, 1, -1, -1)
    assert_same(*both(model, hidden, ids, attention_mask=mask, position_ids=positions(ROWS)))
    ours = run(model, "heedful", hidden, ids, attention_mask=mask, **stated(ROWS))
    assert_same(ours, run(model, "eager", alone, ids))


@pytest.mark.parametrize(("keys", "expected"), [([0, 1, 4], [[1, 0, 0, 0], [0, 1, 1, 1]]), ([0, 1, 2], [[1] * 4] * 2)])
def test_cross_attention_takes_bounds_that_cover_both_sides(keys, expected):
    q, v = torch.zeros(1, 1, 2, 4), torch.eye(4).view(1, 1, 4, 4)
    bounds = {"cu_seq_lens_q": torch.tensor([0, 1, 2]), "cu_seq_lens_k": torch.tensor(keys)}
    out, _ = attention_forward(torch.nn.Module(), q, v, v, None, **bounds)
    assert (out[0, :, 0] > 0).int().tolist() == expected


def test_a_model_that_computes_with_its_mask_finds_the_documents_in_it():
    model, ids = build("doge"), small.tokens()
    expected = run(model, "eager", alone, ids)
    with pytest.warns(UserWarning, match="computes with its attention mask"):
        for inputs in markings(ROWS):
            assert_same(run(model, "heedful", hidden, ids, **inputs), expected)


def test_bounds_for_other_tokens_are_refused():
    with pytest.raises(ValueError, match="goes from 0 to 14, but the layer has 2 rows of 14 queries"):
        run(build("llama"), "heedful", hidden, small.tokens(), **stated(ROWS[:1]))


@pytest.mark.parametrize("family", ["llama", "modernbert"])
def test_a_buffer_of_marks_may_be_filled_again(family):
    model, ids = build(family), small.tokens()[:1]
    with torch.inference_mode():
        marks = torch.arange(14)[None]
        for row in ROWS:
            marks.copy_(positions([row]))
            assert_same(run(model, "heedful", hidden, ids, position_ids=marks), run(model, "eager", alone, ids, [row]))


def test_a_trace_serves_other_documents(calls):
    model, ids = build("llama"), small.tokens()
    expected = run(model, "eager", alone, ids)
    graph = make_fx(lambda marks: run(model, "heedful", hidden, ids, position_ids=marks))(torch.arange(14).repeat(2, 1))
    assert_same(graph(positions(ROWS)), expected)
    assert_nothing_dense(calls)


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "marking", "fullgraph"),
    [
        ("llama", 0, True),
        ("llama", 2, False),
        *(pytest.param(*case, True, marks=slow) for case in [("gemma2", 0), ("modernbert", 2), ("llama", 4)]),
    ],
)
def test_one_compiled_graph_serves_any_documents_with_no_dense_mask(family, marking, fullgraph):
    model, ids = build(family), small.tokens()
    packings = [ROWS, [[14], [2, 6, 2, 4]]]
    expected = [run(model, "eager", alone, ids, rows) for rows in packings]
    compiled, graphs = scenes.compiled(model, fullgraph)
    for rows, each in zip(packings, expected, strict=True):
        assert_same(hidden(compiled, ids, **markings(rows)[marking]), each)
    [graph] = graphs
    assert len(graph) == small.LAYERS
    assert all(call["mask"] is None or call["mask"].meta["example_value"].shape[2] == 1 for call in graph)


@slow
@torch.no_grad()
def test_compiled_chunks_start_again_in_each_document():
    model, ids = build("llama4_text"), small.tokens()
    expected = run(model, "eager", alone, ids)
    compiled, _ = scenes.compiled(model)
    for inputs in markings(ROWS)[::2]:
        assert_same(hidden(compiled, ids, **inputs), expected)


@torch.no_grad()
@pytest.mark.parametrize(
    ("overlay", "is_dense"),
    [(sliding_window_overlay(3), False), (lambda b, h, q, kv: torch.gcd(q, kv) < 2, True)],
    ids=["traceable", "untraceable"],
)
def test_under_the_compiler_a_models_overlay_is_dense_only_if_it_must_be(overlay, is_dense):
    config, embeddings = small.config("llama", attn_implementation="heedful"), torch.zeros(2, 14, 1)
    q, v = torch.zeros(2, 1, 14, 8), torch.eye(14).expand(2, 1, -1, -1)

    def weights():
        mask = create_causal_mask(config, embeddings, None, None, and_mask_function=overlay)
        return attention_forward(torch.nn.Module(), q, q, v, mask)[0], "mask" in mask.masking

    torch.compiler.reset()
    seen, was_dense = torch.compile(weights, fullgraph=True, backend="eager")()
    indices = torch.arange(14)
    assert torch.equal(seen[0, :, 0] > 0, overlay(0, 0, indices[:, None], indices).tril())
    assert was_dense == is_dense


@torch.no_grad()
def test_the_compiler_does_not_mistake_other_masks_for_documents():
    config, embeddings = small.config("llama", attn_implementation="heedful"), torch.zeros(2, 14, 1)
    blocks = torch.tensor([-1] * 4 + [0] * 4 + [-1] * 6).repeat(2, 1)
    q, v = torch.zeros(2, 1, 14, 8), torch.eye(14).expand(2, 1, -1, -1)

    def weights(marks):
        mask = create_causal_mask(config, embeddings, None, None, marks, block_sequence_ids=blocks)
        return attention_forward(torch.nn.Module(), q, q, v, mask)[0]

    compiled = torch.compile(weights, fullgraph=True, backend="eager")(positions(ROWS))
    assert compiled[0, 4, 0].nonzero().flatten().tolist() == [3, 4, 5, 6, 7]
    assert_same(compiled, weights(positions(ROWS)))
