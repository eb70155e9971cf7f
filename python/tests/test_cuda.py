"""Streams, graphs and memory on a GPU."""

import pytest
import torch
from textbook import assert_attention, inputs

import heedful

pytestmark = pytest.mark.cuda

MIB = 2**20


def occupy_stream():
    """Keeps the current stream busy for about a quarter of a second."""
    torch.cuda._sleep(500_000_000)


@pytest.fixture
def tensors():
    """Inputs whose kernel is loaded, since loading one may wait for the whole device."""
    q, k, v = inputs(q_len=300, kv_len=500, device="cuda")
    heedful.attention(q, k, v)
    heedful.attention(q, k, v, return_lse=True)
    torch.cuda.synchronize()
    return q, k, v


def test_work_is_queued_on_the_current_stream_and_not_awaited(tensors):
    q, k, v = tensors
    late_v, out = torch.zeros_like(v), torch.empty_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        # PyTorch's first allocation for a stream may itself wait.
        heedful.attention(q, k, late_v, out=out)
        occupy_stream()
        # On any other stream the kernel would read the zeros.
        late_v.copy_(v)
        heedful.attention(q, k, late_v, out=out)
        assert not side.query()
    side.synchronize()
    assert_attention(out, q, k, v)


def test_two_streams_at_once():
    # Few tiles and many keys, so that both kernels fit on the chip and overlap.
    cases = [inputs(batch=1, q_len=256, kv_len=16384, device="cuda") for _ in range(2)]
    alone = [heedful.attention(*case) for case in cases]
    torch.cuda.synchronize()
    streams, outs = [torch.cuda.Stream(), torch.cuda.Stream()], [[], []]
    for stream in streams:
        with torch.cuda.stream(stream):
            occupy_stream()
    for _ in range(10):
        for stream, case, results in zip(streams, cases, outs, strict=True):
            with torch.cuda.stream(stream):
                results.append(heedful.attention(*case))
    torch.cuda.synchronize()
    for case, expected, results in zip(cases, alone, outs, strict=True):
        assert_attention(expected, *case)
        assert all(torch.equal(out, expected) for out in results)


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "offset"])
def test_a_captured_graph_replays_on_new_values(offset):
    q, k, v = (x[..., offset : offset + 64] for x in inputs(q_len=300, kv_len=500, head_dim=72, device="cuda"))
    heedful.attention(q, k, v, causal=True, return_lse=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = heedful.attention(q, k, v, causal=True, return_lse=True)
    for _ in range(3):
        for tensor in (q, k, v):
            tensor.normal_()
        graph.replay()
        assert_attention(result, q, k, v, causal=True)


def test_a_kernels_first_use_may_be_under_capture():
    # No other test has this head_dim.
    q, k, v = inputs(head_dim=192, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = heedful.attention(q, k, v)
    graph.replay()
    assert_attention(out, q, k, v)


@pytest.mark.parametrize("head_dim", [1, 33, 100, 256])
def test_any_head_dim(head_dim):
    q, k, v = inputs(head_dim=head_dim, device="cuda", dtype=torch.bfloat16)
    assert_attention(heedful.attention(q, k, v, causal=True), q, k, v, causal=True)


def test_more_sequences_than_a_grid_axis_holds():
    q, k, v = inputs(batch=2**14 + 1, q_len=2, kv_len=3, device="cuda")
    assert_attention(heedful.attention(q, k, v), q, k, v)


def test_memory_beyond_inputs_and_outputs_at_128k_tokens():
    shape = {"batch": 1, "heads": 8, "kv_heads": 2, "head_dim": 128, "device": "cuda", "dtype": torch.bfloat16}
    q, k, v = inputs(q_len=2**17, kv_len=2**17, **shape)
    out = torch.empty_like(q)
    heedful.attention(q[:, :1024], k[:, :1024], v[:, :1024], causal=True)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    allocated, (free, _) = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()

    heedful.attention(q, k, v, causal=True, out=out)
    # While the kernel runs, the driver's count also shows what did not come from PyTorch.
    assert free - torch.cuda.mem_get_info()[0] < 64 * MIB
    assert torch.cuda.max_memory_allocated() - allocated < 64 * MIB
    assert_attention(out[:, -8:], q[:, -8:], k, v, causal=True)


def test_work_goes_to_the_tensors_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    q, k, v = inputs(device="cuda:1")
    assert_attention(heedful.attention(q, k, v), q, k, v)
    assert torch.cuda.current_device() == 0


def test_host_tensors_visit_a_gpu_that_is_asked_for():
    q, k, v = inputs()
    out = heedful.attention(q, k, v, device="cuda")
    assert torch.equal(out, heedful.attention(q.cuda(), k.cuda(), v.cuda()).cpu())


def test_devices_are_never_mixed_or_replaced(tensors):
    q, k, v = tensors
    with pytest.raises(ValueError, match="q is on cuda:0 but v is on cpu"):
        heedful.attention(q, k, v.cpu())
    with pytest.raises(ValueError, match="q is on cuda:0 but out is on cpu"):
        heedful.attention(q, k, v, out=q.cpu())
    for device in ("cpu", "reference", "cuda:1"):
        with pytest.raises(ValueError, match=f"device is '{device}' but the arrays are on cuda:0"):
            heedful.attention(q, k, v, device=device)


@pytest.mark.parametrize("options", [{"dtype": torch.float32}, {"head_dim": 264}], ids=str)
def test_what_has_no_kernel_raises(options):
    with pytest.raises(NotImplementedError, match="cannot run this"):
        heedful.attention(*inputs(device="cuda", **options))
