"""Streams, graphs and memory on a GPU."""

import contextlib
import functools
import itertools
import os
import subprocess
import sys

import pytest
import torch
from calls import Maker, leaves_of
from formula import assert_gradients, assert_near, formula, rotate
from textbook import assert_attention, inputs

import heedful
from heedful import _native
from heedful.compat.flash_attn import flash_attn_with_kvcache

pytestmark = pytest.mark.cuda

MIB = 2**20
BF16 = Maker("cuda", torch.bfloat16)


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


@pytest.mark.hardware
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


@pytest.mark.parametrize("q_len", [1, 3000], ids=["decode", "prefill"])
@pytest.mark.hardware
def test_work_in_a_green_context_is_ordered_with_its_producers(q_len):
    green = pytest.importorskip("torch.cuda.green_contexts").GreenContext.create(num_sms=16, device_id=0)
    q, k, v = inputs(batch=1, q_len=q_len, kv_len=4096, device="cuda")
    late_v, out = torch.zeros_like(v), torch.empty_like(q)
    torch.cuda.synchronize()
    green.set_context()
    try:
        # Loading a kernel may wait.
        heedful.attention(q, k, late_v, out=out)
        occupy_stream()
        late_v.copy_(v)
        heedful.attention(q, k, late_v, out=out)
        torch.cuda.synchronize()
    finally:
        green.pop_context()
    assert_attention(out, q, k, v)


def test_with_no_ptx_compiler_the_gpu_is_unusable_and_the_drop_in_falls_back():
    def python(*arguments):
        environment = os.environ | {"CUDA_DISABLE_PTX_JIT": "1", "HEEDFUL_STRICT": "0"}
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=True)

    # The driver's cache on disk then holds these kernels.
    heedful.attention(*torch.ones(3, 1, 1, 1, 64, device="cuda", dtype=torch.float16))
    rows = [row.split(maxsplit=2) for row in python("-m", "heedful", "devices").stdout.splitlines()]
    assert [row[1] for row in rows if row[0].startswith("cuda")] == ["unusable"]
    source = """
import torch
from heedful.compat.sdpa import scaled_dot_product_attention
print(scaled_dot_product_attention(*torch.ones(3, 1, 1, 1, 64, dtype=torch.float16).cuda()).cpu().sum().item())
"""
    ran = python("-c", source)
    assert ran.stdout == "64.0\n"
    assert "CUDA_DISABLE_PTX_JIT" in ran.stderr


@pytest.mark.hardware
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


@pytest.mark.hardware
def test_more_sequences_than_a_grid_axis_holds():
    q, k, v = inputs(batch=2**14 + 1, q_len=2, kv_len=3, device="cuda")
    assert_attention(heedful.attention(q, k, v), q, k, v)


@pytest.mark.hardware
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


@pytest.mark.hardware
def test_the_workspace_comes_from_pytorchs_allocator_and_goes_back():
    def bytes_so_far():
        counts = torch.cuda.memory_stats()
        return counts["allocated_bytes.all.allocated"], counts["allocated_bytes.all.freed"]

    # They start at odd addresses, so they are copied through the workspace.
    q, k, v = (x[..., 1:65] for x in inputs(q_len=300, kv_len=500, head_dim=72, device="cuda"))
    out, before = q.new_empty(q.shape), bytes_so_far()
    heedful.attention(q, k, v, causal=True, out=out)
    taken, returned = (now - then for now, then in zip(bytes_so_far(), before, strict=True))
    assert k.nbytes + v.nbytes <= taken <= returned
    assert_attention(out, q, k, v, causal=True)


@pytest.mark.hardware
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


def test_what_has_no_kernel_raises():
    with pytest.raises(NotImplementedError, match="cannot run this"):
        heedful.attention(*inputs(device="cuda", head_dim=520))
    q, k, v = inputs(device="cuda", head_dim=512)
    out = heedful.attention(q.requires_grad_(), k, v)
    with pytest.raises(NotImplementedError, match="cannot run this"):
        out.sum().backward()


def test_a_graph_replays_append_and_paged_decode_with_new_lengths():
    sequences, page_size, pages = 4, 16, 80
    table = torch.randperm(sequences * pages, device="cuda").view(sequences, pages).int()
    call = BF16.tensors((sequences, 1), (sequences * pages, page_size), 128, page_table=table)
    new, lengths = BF16.normal(2, sequences, 1, 2, 128), BF16.integers([0] * sequences)
    rotary = heedful.Rotary(*BF16.angles(pages * page_size, 64))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = heedful.attention(**call, kv_lengths=lengths, append=heedful.Append(*new, rotary))
        lengths += 1

    for restart in ([0, 15, 127, 1200], None, None, [1279, 3, 0, 640]):
        if restart:
            lengths.copy_(torch.tensor(restart))
        call["q"].normal_()
        new.normal_()
        slots, caches = lengths[:, None].long(), {name: call[name].clone() for name in "kv"}
        q, k = (rotate(tokens, rotary.cos, rotary.sin, slots, False) for tokens in (call["q"], new[0]))
        places = table.gather(1, slots // page_size).long(), slots % page_size
        caches["k"][places], caches["v"][places] = k, new[1]
        graph.replay()
        assert_near(out, formula(**call | caches | {"q": q}, kv_lengths=lengths)[0], torch.bfloat16)
        assert_near(call["k"][places], k, torch.bfloat16)
        assert torch.equal(call["v"], caches["v"])


def test_dropout_changes_on_each_replay_and_its_backward_pass_follows():
    q, k, _ = BF16.tensors((1, 64), (1, 64)).values()
    identity = torch.eye(64, device="cuda", dtype=q.dtype)[None, :, None].repeat(1, 1, 2, 1).requires_grad_()

    def step():
        out = heedful.attention(q, k, identity, dropout=0.5)
        return out.detach(), torch.autograd.grad(out.sum(), identity)[0]

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    graph, outs = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        weights, dv = step()
    for seed in (5, None, 5):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        outs.append(weights.clone())
        assert_near(dv[0, :, :, 0], weights[0].double().unflatten(1, (2, 2)).sum((0, 2)).T, torch.bfloat16)
    assert not torch.equal(outs[0], outs[1])
    assert torch.equal(outs[0], outs[2])


@pytest.mark.parametrize("is_captured", [False, True])
def test_steps_with_dropout_share_their_plans_and_not_their_masks(is_captured, monkeypatch):
    q, k, _ = BF16.tensors((1, 64), (1, 64)).values()
    identity = torch.eye(64, device="cuda", dtype=q.dtype)[None, :, None].repeat(1, 1, 2, 1).requires_grad_()
    dout, steps, results = torch.ones_like(q), 3, {}
    weights, dvs = q.new_empty(steps, *q.shape), q.new_empty(steps, *identity.shape)

    class Recycling(torch.Tensor):
        """Gives each step the memory of the last, as PyTorch's allocator does, and the emulator's does not."""

        __torch_function__ = torch._C._disabled_torch_function_impl

        def new_empty_strided(self, shape, strides, dtype):
            new = torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
            return results.setdefault(next(Recycling.turns), new).detach()

    seed = torch.empty(2, dtype=torch.int32, device="cuda")
    monkeypatch.setattr(torch, "randint", functools.partial(torch.randint, out=seed))

    def step(nth):
        """How many of its two passes found a plan."""
        before, Recycling.turns = _native.plans_reused(), itertools.count()
        out = heedful.attention(q.as_subclass(Recycling), k, identity, dropout=0.5)
        weights[nth], dvs[nth] = out.detach(), torch.autograd.grad(out, identity, dout)[0]
        return _native.plans_reused() - before

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(0)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph) if is_captured else contextlib.nullcontext():
        reused = [step(nth) for nth in range(steps)]
    assert reused[1:] == [2, 2]

    masks = []
    for _ in range(1 + is_captured):
        if is_captured:
            graph.replay()
        masks += [(each != 0).cpu() for each in weights]
        for each, dv in zip(weights, dvs, strict=True):
            assert_near(dv[0, :, :, 0], each[0].double().unflatten(1, (2, 2)).sum((0, 2)).T, torch.bfloat16)
    assert all(0.45 < (one != other).float().mean() < 0.55 for one, other in itertools.combinations(masks, 2))


@contextlib.contextmanager
def never_waiting():
    """Fails if the block waits for the stream, whether through PyTorch or not."""
    occupy_stream()
    busy = torch.cuda.current_stream().record_event()
    yield
    assert not busy.query()


@pytest.mark.hardware
def test_no_option_waits_for_the_gpu():
    call = BF16.paged(16, sinks=BF16.normal(4), bias=BF16.normal(5, 48), mask=BF16.floats(48) > -1, dropout=0.1)
    call |= {"kv_lengths": call["kv_lengths"].long(), "left_padding": [1, 0, 0], "alibi_slopes": [0.5] * 4}
    leaves, cache = leaves_of(call).values(), BF16.tensors((2, 3))
    new = (*BF16.normal(2, 2, 3, 2, 64), *BF16.angles(53, 16))

    def step():
        part = heedful.attention(**call, return_lse=True)
        torch.autograd.grad(heedful.merge([part, part]).sum(), leaves)
        flash_attn_with_kvcache(*cache.values(), *new, cache_seqlens=7, return_softmax_lse=True)

    # Loading a kernel, and the allocator's first blocks, may wait.
    step()
    torch.cuda.synchronize()
    with never_waiting():
        step()


@pytest.mark.hardware
def test_memory_is_linear_forward_and_backward_at_128k_tokens():
    def train(length):
        call = BF16.tensors((1, length), (1, length), 128, causal=True)
        leaves, dout = leaves_of(call), torch.randn_like(call["q"])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gradients = torch.autograd.grad(heedful.attention(**call), leaves.values(), dout)
        return leaves, dout, gradients, torch.cuda.max_memory_allocated() - before

    quarter = train(2**15)[-1]
    leaves, dout, gradients, peak = train(2**17)
    assert peak <= 4 * quarter + 16 * MIB
    # The results are 3 times q's bytes, and sums of the gradients in f32 at most 6 more.
    assert peak <= 10 * dout.nbytes

    # The last queries' gradients, and the last keys', depend on no other query.
    expected, _ = formula(leaves["q"][:, -8:], leaves["k"], leaves["v"], causal=True)
    for given, exact in zip(
        gradients, torch.autograd.grad(expected, leaves.values(), dout[:, -8:].double()), strict=True
    ):
        assert_near(given[:, -8:], exact[:, -8:], torch.bfloat16)


@pytest.mark.parametrize("page_size", [1, 16, 256])
def test_a_page_more_than_two_to_the_31_elements_into_its_pool(page_size):
    # K and V are halves of one pool, of which only the last pages are ever touched.
    columns, first = 256 // page_size, 2**31 // (page_size * 2 * 2 * 128) + 1
    pool = torch.empty(first + columns, page_size, 2, 2, 128, device="cuda", dtype=torch.bfloat16)
    pool[first:].normal_()
    table, lengths = torch.randperm(columns, device="cuda").int()[None], BF16.integers([200])
    q, new, near = BF16.normal(1, 1, 4, 128), BF16.normal(2, 1, 1, 2, 128), pool[first:].clone()
    outs = [
        heedful.attention(q, *pages.unbind(2), page_table=own, kv_lengths=lengths, append=heedful.Append(*new))
        for pages, own in [(pool, table + first), (near, table)]
    ]
    assert torch.equal(pool[first:], near)
    for out in outs:
        assert_near(out, formula(q, *near.unbind(2), page_table=table, kv_lengths=lengths + 1)[0], torch.bfloat16)


def test_lengths_and_pages_that_point_outside_spoil_no_other_sequence():
    call = BF16.paged(16, lengths=(40, 30, 21))
    expected, _ = formula(**call)
    call["kv_lengths"][1], call["page_table"][1] = 2**31 - 1, BF16.integers([2**30, -7, 11])
    assert_near(heedful.attention(**call)[::2], expected[::2], torch.bfloat16)


@pytest.mark.hardware
def test_gradients_over_many_tiles():
    call = BF16.tensors((2, 700), (2, 900), 128, causal=True)
    leaves = leaves_of(call)
    assert_gradients(heedful.attention(**call, return_lse=True), formula(**call), leaves, torch.bfloat16)
