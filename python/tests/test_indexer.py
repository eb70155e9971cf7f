"""`heedful.indexer`, against the formula in PyTorch. Small integers keep every score exact."""

import numpy as np
import pytest
import torch

import heedful
import heedful.operators

FP8 = torch.float8_e4m3fn


def integers(*shape):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def tensors(batch=2, q_len=9, kv_len=40):
    return integers(batch, q_len, 4, 16), integers(batch, kv_len, 1, 16), integers(batch, q_len, 4)


def formula(q, k, weights, top, scales=1.0, visible=None):
    """`visible` is how many keys each query sees."""
    scores = (torch.einsum("bqhd,bkd->bqhk", q, k[:, :, 0]).relu() * weights[..., None]).sum(2) * scales
    if visible is not None:
        scores = scores.masked_fill(torch.arange(k.shape[1]) >= visible[..., None], -torch.inf)
    scores, slots = (part[..., :top] for part in scores.sort(descending=True, stable=True))
    slots = slots.masked_fill(scores.isinf(), k.shape[1]).sort().values
    return slots.masked_fill(slots == k.shape[1], -1).int()[:, :, None]


@pytest.mark.parametrize("device", ["cpu", "reference", "emu:sm_90a"])
@pytest.mark.parametrize(
    ("options", "visible"),
    [
        ({}, None),
        ({"causal": True}, torch.arange(32, 41)),
        ({"causal": True, "anchor": "top-left"}, torch.arange(1, 10)),
        ({"causal": True, "compress_ratio": 4, "q_start": 0}, torch.tensor([0, 0, 0, 1, 1, 1, 1, 2, 2])),
        (
            {"causal": True, "compress_ratio": 4, "q_start": [18, 101]},
            (torch.tensor([[19], [102]]) + torch.arange(9)) // 4,
        ),
        ({"kv_lengths": [3, 30]}, torch.tensor([[3], [30]])),
    ],
)
def test_it_lists_the_best_of_the_visible_keys(options, visible, device):
    (q, k, weights), scales = tensors(), integers(2, 40)
    found = heedful.indexer(q.to(FP8), k.to(FP8), weights, 6, k_scale=scales, device=device, **options)
    assert torch.equal(found, formula(q, k, weights, 6, scales[:, None], visible))


def test_autocast_gives_q_and_k_one_dtype():
    q, k, weights = tensors()
    with torch.autocast("cpu"):
        indices = heedful.indexer(q.bfloat16(), k, weights, 6)
    assert torch.equal(indices, formula(q, k, weights, 6))


def test_numpy_arrays():
    q, k, weights = tensors()
    found = heedful.indexer(q.numpy(), k.numpy(), weights.double().numpy(), np.int64(6), causal=True, q_start=2)
    assert found.dtype == np.int32
    assert np.array_equal(found, formula(q, k, weights, 6, visible=torch.arange(3, 12)))


def test_pages_with_their_scales_behind_their_keys():
    (q, k, weights), scales, table = tensors(), integers(2, 40, 1, 1), torch.randperm(10).view(2, 5)
    cache = torch.zeros(10, 8 * (16 + 4), dtype=torch.uint8)
    keys, k_scale = cache[:, :128].view(FP8).view(10, 8, 1, 16), cache[:, 128:].view(torch.float32)[..., None, None]
    keys.view(torch.uint8)[table], k_scale[table] = (
        k.to(FP8).view(torch.uint8).view(2, 5, 8, 1, 16),
        scales.view(2, 5, 8, 1, 1),
    )
    found = heedful.indexer(q.bfloat16(), keys, weights.bfloat16(), 6, k_scale=k_scale, page_table=table)
    assert torch.equal(found, formula(q, k, weights, 6, scales.view(2, 1, 40)))


def test_packed_lists_go_straight_into_attention():
    q, k, weights = tensors()
    varlen = {"cu_seqlens_q": [0, 9, 18], "cu_seqlens_k": [0, 40, 80]}
    packed = [x.flatten(0, 1) for x in (q, k, weights)]
    out = heedful.attention(packed[0], packed[1], packed[1], indices=heedful.indexer(*packed, 6, **varlen), **varlen)
    expected = heedful.attention(q, k, k, indices=formula(q, k, weights, 6))
    torch.testing.assert_close(out, expected.flatten(0, 1))


def test_one_graph_serves_every_length_and_position():
    def select(q, k, weights, start):
        return heedful.indexer(q, k, weights, 6, k_scale=2.0, causal=True, compress_ratio=2, q_start=start)

    graphs = []
    compiled = torch.compile(
        select, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for q_len, kv_len, start in ((9, 40, 11), (7, 50, 30)):
        q, k, weights = tensors(2, q_len, kv_len)
        expected = formula(q, k, weights, 6, visible=(start + 1 + torch.arange(q_len)) // 2)
        assert torch.equal(compiled(q.requires_grad_(), k, weights, start), expected)
    assert len(graphs) == 1


def test_the_operator_and_the_profiler():
    with torch.profiler.profile() as profile:
        heedful.indexer(*tensors(), 6)
    assert "heedful.indexer" in {event.name for event in profile.events()}
    torch.library.opcheck(torch.ops.heedful.indexer, (*tensors(), 6, 1, *[None] * 7, True, "top-left", "auto", None))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"top": -1}, ValueError, "top is -1"),
        ({"q_start": 2**40, "causal": True}, ValueError, "q_start is 1099511627776"),
        ({"q_start": True, "causal": True}, TypeError, "q_start has the type bool"),
        ({"top": 2.0}, TypeError, "top has the type float"),
        ({"k": torch.zeros(2, 40, 2, 16)}, ValueError, "all heads share one key"),
        ({"weights": torch.zeros(2, 4, 9)}, ValueError, "weights has shape"),
        ({"k_scale": torch.zeros(2, 39)}, ValueError, "k_scale has shape"),
        ({"compress_ratio": 4}, ValueError, "needs causal"),
        ({"compress_ratio": 4, "causal": True}, ValueError, "needs q_start"),
        ({"q_start": [1, 2, 3], "causal": True}, ValueError, "q_start has shape"),
        (
            {"q": torch.zeros(2, 9, 65, 16), "weights": torch.zeros(2, 9, 65), "device": "emu:sm_90a"},
            NotImplementedError,
            "at most 64",
        ),
    ],
)
def test_bad_input_is_named(change, error, words):
    with pytest.raises(error, match=words):
        heedful.indexer(**dict(zip(("q", "k", "weights"), tensors(), strict=True)) | {"top": 6} | change)


@pytest.mark.cuda
def test_a_cuda_graph_replays_with_new_lengths():
    q, k, weights = tensors(2, 3, 40_000)
    given, lengths = (q.cuda().to(FP8), k.cuda().to(FP8), weights.cuda()), torch.zeros(2, dtype=torch.int32).cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = heedful.indexer(*given, 512, k_scale=0.5, kv_lengths=lengths)
    for used in torch.tensor([[40_000, 9], [700, 33_000]]):
        lengths.copy_(used)
        graph.replay()
        assert torch.equal(found.cpu(), formula(q, k, weights, 512, visible=used[:, None]))
