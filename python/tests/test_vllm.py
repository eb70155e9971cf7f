"""The layers of the vLLM backend, called as vLLM calls them. `vllm_engine` has the tests that need vLLM itself."""

import itertools
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest
import torch
from calls import Maker
from formula import assert_near, formula

import heedful.vllm
from heedful.vllm._dense import DenseAttention
from heedful.vllm._latent import LatentAttention, LatentStep
from heedful.vllm._step import Step

PAGE = 16
# Each sequence's cached and new tokens: a decode, drafts, a chunk of a prefill, a whole one, and padding.
MIXED = [(40, 1), (33, 4), (20, 21), (0, 18), (0, 0)]
PADDING = 3


@pytest.fixture
def make(device):
    return Maker(device, torch.bfloat16)


def batch_of(make, sequences, shared_pages=0):
    """As vLLM's `CommonAttentionMetadata`, with tokens that pad it to the size of a graph."""
    table = torch.randperm(3 * len(sequences)).view(-1, 3)
    table[:, :shared_pages] = table[0, :shared_pages].clone()
    starts, lengths = [0, *itertools.accumulate(new for _, new in sequences)], [sum(each) for each in sequences]
    slots = [
        int(pages[slot // PAGE]) * PAGE + slot % PAGE
        for pages, (cached, new) in zip(table, sequences, strict=True)
        for slot in range(cached, cached + new)
    ]
    return SimpleNamespace(
        num_reqs=len(sequences),
        num_actual_tokens=starts[-1] + PADDING,
        query_start_loc=make.integers(starts),
        query_start_loc_cpu=torch.tensor(starts),
        seq_lens=make.integers(lengths),
        seq_lens_cpu_upper_bound=torch.tensor(lengths) + 2,
        max_seq_len=max(lengths),
        block_table_tensor=make.integers(table.tolist()),
        slot_mapping=make.integers(slots + [-1] * PADDING).long(),
        causal=True,
    )


def tables_of(batch):
    return {"cu_seqlens_q": batch.query_start_loc, "kv_lengths": batch.seq_lens, "page_table": batch.block_table_tensor}


def stored(cache, new, batch):
    """A copy of a cache whose first axes are pages and rows."""
    cache, slots = cache.clone(), batch.slot_mapping[:-PADDING]
    cache[slots // PAGE, slots % PAGE] = new[:-PADDING]
    return cache


def quantised(tensor, scale):
    """On the host, where PyTorch's conversions need no kernel."""
    return (tensor.float() / scale).cpu().to(torch.float8_e4m3fn).view(torch.uint8).to(tensor.device)


def widened(stored, scale):
    return stored.cpu().view(torch.float8_e4m3fn).float().to(stored.device) * scale


def run_dense(attention, layer, tokens, cache, step):
    attention.do_kv_cache_update(layer, *tokens[1:], cache.transpose(1, 2), step.slot_mapping)
    return attention.forward(layer, *tokens, cache.transpose(1, 2), step, torch.empty_like(tokens[0]))


def dense_inputs(make, batch):
    tokens = make.normal(batch.num_actual_tokens, 8, 64).split([4, 2, 2], 1)
    layer = SimpleNamespace(
        _k_scale=torch.full((2,), 0.5, device=make.device), _v_scale=torch.full((), 0.25, device=make.device)
    )
    return layer, tokens, make.normal(3 * batch.num_reqs, PAGE, 2, 128)


OPTIONS = {
    "plain": lambda m: ({}, {}),
    "window": lambda m: ({"sliding_window": 9}, {"window": (8, 8)}),
    "soft cap and sinks": lambda m: (
        {"logits_soft_cap": 1.5, "sinks": (sinks := m.normal(4) + 2)},
        {"softcap": 1.5, "sinks": sinks},
    ),
    "ALiBi": lambda m: ({"alibi_slopes": (slopes := m.floats(4).abs() / 8).tolist()}, {"alibi_slopes": slopes}),
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("way", ["causal", "not causal", "cascade"])
def test_a_mixed_batch(make, options, way):
    theirs, ours = OPTIONS[options](make)
    shared_pages = int(way == "cascade")
    batch = batch_of(make, MIXED[:3] if shared_pages else MIXED, shared_pages)
    batch.causal = way != "not causal"
    layer, tokens, cache = dense_inputs(make, batch)
    expected = stored(cache, torch.cat(tokens[1:], -1), batch)
    with torch.device(make.device):
        attention = DenseAttention(4, 64, 0.2, 2, **theirs)

    out = run_dense(attention, layer, tokens, cache, Step.of(batch, PAGE, 1, shared_pages * PAGE))
    assert torch.equal(cache, expected)
    exact, _ = formula(tokens[0], *expected.chunk(2, -1), scale=0.2, causal=batch.causal, **tables_of(batch), **ours)
    assert_near(out[:-PADDING], exact[:-PADDING], make.dtype)


# The sequences, the most queries of one that decodes, and how many sequences each call takes with no `cu_seqlens_q`.
RUNS = {
    "decodes": ([(40, 1), (3, 1), (17, 1)], 1, [3]),
    "drafts": ([(40, 4), (3, 4)], 4, [2]),
    "one prefill": ([(20, 21)], 1, [1]),
    "decodes before prefills": ([(40, 1), (3, 1), (20, 21), (9, 1)], 1, [2, None]),
    "uneven drafts": ([(40, 2), (3, 4)], 4, [None]),
    "a prefill first": ([(20, 21), (3, 1)], 1, [None]),
    "lengths that the host does not know": ([(40, 1), (3, 1)], 0, [None]),
}


@pytest.mark.parametrize(("sequences", "most_decoded", "runs"), RUNS.values(), ids=RUNS)
def test_even_sequences_get_a_call_of_their_own(make, sequences, most_decoded, runs):
    batch = batch_of(make, sequences)
    layer, tokens, cache = dense_inputs(make, batch)
    batch.num_actual_tokens -= PADDING
    step = Step.of(batch, PAGE, most_decoded)
    assert [None if "cu_seqlens_q" in run.tables else len(run.tables["kv_lengths"]) for run in step.runs] == runs

    out = run_dense(DenseAttention(4, 64, 0.2, 2), layer, tokens, cache, step)
    exact, _ = formula(tokens[0], *cache.chunk(2, -1), scale=0.2, causal=True, **tables_of(batch))
    assert_near(out[:-PADDING], exact[:-PADDING], make.dtype)


def test_with_batch_invariance_a_decoded_token_has_the_bits_of_its_prefill(device):
    make, attention = Maker(device, torch.float32), DenseAttention(4, 64, 0.2, 2, deterministic=True)
    whole, last = batch_of(make, [(0, 45)]), batch_of(make, [(44, 1)])
    last.block_table_tensor, last.num_actual_tokens = whole.block_table_tensor, 1
    layer, tokens, cache = dense_inputs(make, whole)
    prefilled = run_dense(attention, layer, tokens, cache, Step.of(whole, PAGE, 1))[44:45]
    decoded, step = torch.empty_like(prefilled), Step.of(last, PAGE, 1)
    attention.forward(layer, tokens[0][44:45], None, None, cache.transpose(1, 2), step, decoded)
    assert torch.equal(decoded, prefilled)


def test_an_fp8_cache(make):
    batch = batch_of(make, MIXED)
    layer, tokens, cache = dense_inputs(make, batch)
    scales = torch.tensor([0.5, 0.25], device=make.device).repeat_interleave(64)
    cache = quantised(cache, scales)
    expected = stored(cache, quantised(torch.cat(tokens[1:], -1), scales), batch)

    out = run_dense(DenseAttention(4, 64, 0.2, 2, kv_cache_dtype="fp8"), layer, tokens, cache, Step.of(batch, PAGE))
    assert torch.equal(cache, expected)
    exact, _ = formula(tokens[0], *widened(expected, scales).chunk(2, -1), scale=0.2, causal=True, **tables_of(batch))
    assert_near(out, exact, make.dtype)


def test_an_encoder_has_no_cache(make):
    batch = batch_of(make, [(0, 5), (0, 30)])
    (layer, tokens, _), starts = dense_inputs(make, batch), batch.query_start_loc
    attention = DenseAttention(4, 64, 0.2, 2, sliding_window=9, attn_type="encoder_only")
    out = run_dense(attention, layer, tokens, make.normal(0, 0, 0), Step.of(batch, PAGE))
    assert_near(
        out, formula(*tokens, scale=0.2, window=(8, 8), cu_seqlens_q=starts, cu_seqlens_k=starts)[0], make.dtype
    )


@pytest.mark.cuda
def test_a_graph_of_one_batch_replays_any_other():
    make, attention = Maker("cuda", torch.bfloat16), DenseAttention(4, 64, 0.2, 2)
    batch, other = batch_of(make, [(0, 9), (0, 9), (0, 9), (0, 9), (0, 8)]), batch_of(make, MIXED)
    # As vLLM says while it captures.
    batch.max_seq_len = 3 * PAGE
    layer, tokens, cache = dense_inputs(make, batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run_dense(attention, layer, tokens, cache, Step.of(batch, PAGE))

    for name in ("query_start_loc", "seq_lens", "block_table_tensor", "slot_mapping"):
        getattr(batch, name).copy_(getattr(other, name))
    expected = stored(cache, torch.cat(tokens[1:], -1), other)
    graph.replay()
    assert_near(
        out, formula(tokens[0], *expected.chunk(2, -1), scale=0.2, causal=True, **tables_of(other))[0], make.dtype
    )


@pytest.mark.cuda
def test_a_graph_of_drafts_replays_fewer_sequences():
    make, attention = Maker("cuda", torch.bfloat16), DenseAttention(4, 64, 0.2, 2)
    batch, other = batch_of(make, [(0, 2)] * 3), batch_of(make, [(40, 2), (7, 2), (0, 0)])
    layer, tokens, cache = dense_inputs(make, batch)
    batch.num_actual_tokens, batch.max_seq_len = 6, 3 * PAGE
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention.forward(layer, *tokens, cache.transpose(1, 2), Step.of(batch, PAGE, 2), tokens[0].clone())

    for name in ("query_start_loc", "seq_lens", "block_table_tensor"):
        getattr(batch, name).copy_(getattr(other, name))
    graph.replay()
    exact, _ = formula(tokens[0], *cache.chunk(2, -1), scale=0.2, causal=True, **tables_of(other))
    assert_near(out[:6], exact[:6], make.dtype)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("decodes", [0, 2])
def test_mla_gives_the_same_absorbed_and_projected_in_chunks(make, kv_cache_dtype, decodes):
    batch, layer = batch_of(make, MIXED), SimpleNamespace(_k_scale=torch.full((), 0.5, device=make.device))
    weights = make.floats(2, 128 + 128, 512) / 512**0.5

    def project(latent):
        return (latent.float()[:, None, None] * weights).sum(-1).flatten(1).to(latent.dtype), None

    widths = {
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "qk_head_dim": 192,
        "v_head_dim": 128,
    }
    heads = {"num_heads": 2, "num_kv_heads": 1, "head_size": 576, "q_lora_rank": None, "attn_type": "decoder"}
    attention = LatentAttention(scale=0.1, kv_cache_dtype=kv_cache_dtype, kv_b_proj=project, **widths, **heads)
    q, new, cache = (make.normal(*shape) for shape in [(47, 2, 192), (47, 576), (15, PAGE, 576)])
    # Both ways then see the same new tokens.
    new = widened(quantised(new, 0.5), 0.5).to(new.dtype)
    exact_cache = stored(cache, new, batch)
    if kv_cache_dtype == "fp8":
        cache, exact_cache = quantised(cache, 0.5), widened(quantised(exact_cache, 0.5), 0.5)
    absorbed = torch.cat(((q[..., :128, None] * weights[:, :128]).sum(-2), q[..., 128:]), -1).to(q.dtype)
    k = exact_cache[:, :, None]
    exact, _ = formula(absorbed, k, k[..., :512], scale=0.1, causal=True, **tables_of(batch))

    step, parts = LatentStep.of(batch, decodes, PAGE, 16, 1), (new[:, :512], new[:, None, 512:])
    attention.do_kv_cache_update(*parts, cache, batch.slot_mapping, kv_cache_dtype, layer._k_scale)
    first = step.num_decode_tokens
    if decodes:
        out, _ = attention.forward_mqa(absorbed[:first].split([512, 64], -1), cache, step, layer)
        assert_near(out, exact[:first], make.dtype)
    out = make.normal(47 - first, 2 * 128)
    attention.forward_mha(q[first:], *(part[first:] for part in parts), cache, step, layer._k_scale, out)
    assert_near(out, (exact[first:, :, None] * weights[:, 128:]).sum(-1).flatten(1), make.dtype)


def test_what_the_backend_cannot_honour_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="dual_chunk_attention_config"):
        DenseAttention(4, 64, 0.2, dual_chunk_attention_config={})
    with pytest.raises(NotImplementedError, match="output_scale"):
        DenseAttention(4, 64, 0.2).forward(*[None] * 7, output_scale=torch.ones(()))
    with pytest.raises(NotImplementedError, match="a causal flag for each sequence"):
        Step.of(SimpleNamespace(causal=torch.ones(2)), PAGE)
    with pytest.raises(NotImplementedError, match="rswa_prefix_lens"):
        Step.of(SimpleNamespace(causal=True, rswa_prefix_lens=torch.ones(2)), PAGE)


def test_the_wheel_declares_the_plug_in():
    (entry,) = entry_points(group="vllm.general_plugins", name="heedful")
    assert entry.load() is heedful.vllm.register
