"""The drop-in for FlashMLA has its results and conventions, and gradients too."""

import math

import pytest
import torch
from listed import FP8, close, counts, formula, lists, records

from heedful._dispatch import attend
from heedful.compat import flash_mla
from heedful.compat.flash_mla import _conventions, flash_mla_interface

SINKS = (0.5, -math.inf, math.inf, 30.0)


def normal(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def theirs(lse):
    return lse.masked_fill(lse == -math.inf, math.inf)


def shortened(indices, lengths):
    indices = indices.clone()
    for row, length in zip(indices, lengths.tolist(), strict=True):
        row[..., length:] = -1
    return indices


def test_dense_decoding(device):
    q, cache = normal(3, 2, 4, 576, device=device), normal(6, 8, 1, 576, device=device)
    table, lengths = torch.randperm(6).view(3, 2).int().to(device), torch.tensor([0, 1, 13]).int().to(device)
    plan = flash_mla.get_mla_metadata(lengths, 8, 1)
    out, lse = flash_mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *plan, causal=True)
    keys, ends = cache[table].flatten(1, 2), lengths.cpu()[:, None] + torch.tensor([-1, 0])
    expected = formula(q, keys, keys[..., :512], torch.arange(16) < ends[..., None, None])
    close(out, expected[0])
    close(lse, theirs(expected[1]).mT, 1e-3)


@pytest.mark.parametrize(
    ("width", "spare", "dtype", "has_extra", "has_sinks"),
    [
        (576, 0, FP8, False, False),
        (576, 656, torch.int8, False, True),
        (512, 536, torch.uint8, True, True),
        (512, 0, FP8, True, False),
    ],
)
def test_sparse_decoding(device, width, spare, dtype, has_extra, has_sinks):
    q, (cache, keys) = normal(3, 2, 4, width, device=device), records(4, 5, width, device, spare)
    indices, lengths = lists(3, 2, 7, slots=20, device=device), torch.tensor([7, 0, 3], device=device).int()
    options = {"indices": indices, "topk_length": lengths, "softmax_scale": 0.03, "is_fp8_kvcache": True}
    keys, times = keys.flatten(0, 1), counts(shortened(indices, lengths), 20)
    if has_extra:
        (extra, more), listed = records(3, 2, width, device), lists(3, 2, 4, slots=6, device=device)
        options |= {"extra_k_cache": extra, "extra_indices_in_kvcache": listed, "extra_topk_length": lengths + 1}
        keys = torch.cat([keys, more.flatten(0, 1)])
        times = torch.cat([times, counts(shortened(listed, lengths + 1), 6)], 2)
    sinks, plan = torch.tensor(SINKS, device=device) if has_sinks else None, flash_mla.get_mla_metadata()
    keys = keys.expand(3, -1, -1, -1)
    expected = formula(q, keys, keys[..., :512], times[:, :, None], 0.03, sinks)
    for _ in range(2):
        out, lse = flash_mla.flash_mla_with_kvcache(
            q, cache.view(dtype), None, None, 512, *plan, attn_sink=sinks, **options
        )
        close(out, expected[0])
        close(lse, theirs(expected[1]).mT, 1e-3)
        assert out.is_contiguous()
        assert lse.is_contiguous()


@pytest.mark.parametrize(("width", "has_sinks"), [(576, False), (512, True)])
def test_sparse_prefill_and_its_gradients(device, width, has_sinks):
    q, kv = (normal(*shape, width, device=device).requires_grad_() for shape in ((5, 4), (11, 1)))
    indices, lengths = lists(5, 1, 9, slots=11, device=device), torch.tensor([9, 9, 0, 4, 8], device=device).int()
    sinks = torch.tensor([0.5, -math.inf, 2.0, 30.0], device=device, requires_grad=True) if has_sinks else None
    out, greatest, lse = flash_mla.flash_mla_sparse_fwd(q, kv, indices, 0.03, attn_sink=sinks, topk_length=lengths)
    times = counts(shortened(indices, lengths), 11)
    expected = [x[0] for x in formula(q[None], kv[None], kv[None, ..., :512], times[None], 0.03, sinks)]
    close(out, expected[0])
    close(lse, theirs(expected[1]), 1e-3)
    close(greatest, expected[2], 1e-4)

    dout, inputs = normal(*out.shape), (q, kv, sinks)[: 2 + has_sinks]
    losses = ((x.cpu() * dout).sum() + y.cpu().nan_to_num(0, 0, 0).sum() for x, y in ((out, lse), expected[:2]))
    for given, right in zip(*(torch.autograd.grad(loss, inputs) for loss in losses), strict=True):
        close(given / right.abs().max(), right / right.abs().max())


def from_two_caches(q, cache, extra, indices, listed, sinks=None):
    options = {"is_fp8_kvcache": cache.dtype.itemsize == 1, "indices": indices, "attn_sink": sinks}
    options |= {"extra_k_cache": extra, "extra_indices_in_kvcache": listed}
    return flash_mla.flash_mla_with_kvcache(q, cache, None, None, 512, *flash_mla.get_mla_metadata(), **options)


@pytest.mark.parametrize("has_sinks", [False, True])
def test_two_caches_are_as_accurate_as_one(device, has_sinks, top=40):
    # A query of zeros has exact weights, so one cache's only error is that of rounding the output once.
    q, (cache, keys) = normal(2, 1, 4, 512, device=device) * 0, records(8, 8, 512, device)
    indices, listed = lists(2, 1, top, slots=64, device=device), torch.randint(64, (2, 1, 30), device=device).int()
    both, sinks = torch.cat([indices, listed], 2), torch.tensor(SINKS, device=device) if has_sinks else None
    keys = keys.flatten(0, 1).expand(2, -1, -1, -1)
    expected = formula(q, keys, keys, counts(both, 64)[:, :, None], None, sinks)[0]
    out = from_two_caches(q, cache, cache, indices, listed, sinks)[0]
    assert out.dtype == q.dtype
    assert (out.cpu() - expected).norm() <= 1.001 * (expected.bfloat16() - expected).norm()


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_cuda_kernels_leave_two_caches_unrounded(monkeypatch, arch):
    monkeypatch.setattr(flash_mla_interface, "attend", emulating(arch))
    # The longer lists are cut into parts.
    for top in (40, 1100):
        test_two_caches_are_as_accurate_as_one("cpu", has_sinks=top == 40, top=top)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_two_caches_have_gradients(device, is_compiled):
    shapes, sinks = ((2, 1, 4), (2, 4, 1), (3, 2, 1)), torch.tensor([0.5, -math.inf, 2.0, 30.0], device=device)
    q, cache, extra = (normal(*shape, 512, device=device) for shape in shapes)
    inputs = [each.requires_grad_() for each in (q, cache, extra, sinks)]
    indices, listed = lists(2, 1, 9, slots=8, device=device), lists(2, 1, 7, slots=6, device=device)
    keys = torch.cat([cache.flatten(0, 1), extra.flatten(0, 1)]).expand(2, -1, -1, -1)
    expected = formula(q, keys, keys, torch.cat([counts(indices, 8), counts(listed, 6)], 2)[:, :, None], None, sinks)[0]
    step = torch.compile(from_two_caches, fullgraph=True, backend="aot_eager") if is_compiled else from_two_caches
    out, dout = step(q, cache, extra, indices, listed, sinks)[0], normal(*expected.shape)
    with torch.no_grad():
        assert torch.equal(out, from_two_caches(q, cache, extra, indices, listed, sinks)[0])
    close(out, expected)
    for given, right in zip(
        *(torch.autograd.grad((x.cpu() * dout).sum(), inputs) for x in (out, expected)), strict=True
    ):
        close(given / right.abs().max(), right / right.abs().max())


def emulating(arch):
    def emulated(q, k, v, options, *others, **keywords):
        return attend(q, k, v, {**options, "device": f"emu:{arch}"}, *others, **keywords)

    return emulated


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_cuda_kernels_follow_the_conventions_themselves(monkeypatch, arch):
    monkeypatch.setattr(flash_mla_interface, "is_direct", lambda *_: True)
    with pytest.raises(NotImplementedError, match="only CUDA has lse_of_keys"):
        test_dense_decoding("cpu")
    monkeypatch.setattr(_conventions, "attend", emulating(arch))
    test_dense_decoding("cpu")
    test_sparse_decoding("cpu", 576, 0, FP8, has_extra=False, has_sinks=False)
    test_sparse_decoding("cpu", 512, 536, FP8, has_extra=False, has_sinks=True)
    test_sparse_prefill("cpu")


def test_sparse_prefill(device):
    q, kv = normal(3, 4, 512, device=device), normal(11, 1, 512, device=device)
    indices, sinks = lists(3, 1, 9, slots=11, device=device), torch.tensor(SINKS, device=device)
    out, greatest, lse = flash_mla.flash_mla_sparse_fwd(q, kv, indices, 0.03, attn_sink=sinks)
    expected = [x[0] for x in formula(q[None], kv[None], kv[None], counts(indices, 11)[None], 0.03, sinks)]
    close(out, expected[0])
    close(lse, theirs(expected[1]), 1e-3)
    close(greatest, expected[2], 1e-4)
    assert out.is_contiguous()
    assert lse.is_contiguous()


def test_the_greatest_scores_are_never_those_of_changed_inputs(device):
    with torch.inference_mode():
        q, kv = normal(3, 2, 512, device=device), normal(7, 1, 512, device=device)
        indices = lists(3, 1, 5, slots=7, device=device)
        read, unread = (flash_mla.flash_mla_sparse_fwd(q, kv, indices, 0.1)[1] for _ in range(2))
        before = read.tolist()
        kv.neg_()
        assert read.tolist() == before
        assert unread.shape == (3, 2)
        with pytest.raises(RuntimeError, match=r"max_logits .* has changed"):
            unread + 1


def test_both_sparse_functions_compile_whole(device):
    q, (cache, keys) = normal(2, 1, 4, 512, device=device), records(2, 4, 512, device)
    indices, sinks = lists(2, 1, 5, slots=8, device=device), torch.tensor(SINKS, device=device)
    plan = flash_mla.get_mla_metadata()

    def step(q):
        return (
            *flash_mla.flash_mla_with_kvcache(q, cache, None, None, 512, *plan, None, False, True, indices, sinks),
            *flash_mla.flash_mla_sparse_fwd(q[:, 0], keys.flatten(0, 1), indices, 0.05),
        )

    for given, expected in zip(torch.compile(step, fullgraph=True, backend="aot_eager")(q), step(q), strict=True):
        close(given, expected, 0)


def test_dense_prefill(device):
    qkv, starts = normal(9, 2, 192 * 2 + 128, device=device), torch.tensor([0, 4, 9], device=device).int()
    q, k, v = qkv.split((192, 192, 128), 2)
    document = torch.arange(9) >= 4
    expected = formula(
        q[None], k[None], v[None], (document[:, None] == document).tril()[None, :, None].expand(1, 9, 2, 9)
    )
    for out, lse in (
        flash_mla.flash_attn_varlen_func(q, k, v, starts, starts, 5, 5, causal=True),
        flash_mla.flash_attn_varlen_kvpacked_func(q, qkv[..., 192:], starts, starts, 5, 5, 192, causal=True),
        flash_mla.flash_attn_varlen_qkvpacked_func(qkv, starts, 5, 192, causal=True),
    ):
        close(out, expected[0][0])
        close(lse, expected[1][0], 1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"causal": True}, "causal must be False"),
        ({"is_fp8_kvcache": False}, "only is_fp8_kvcache=True reads records"),
        ({"head_dim_v": 576}, "512 channels"),
        ({"indices": None}, "give block_table and cache_seqlens"),
        ({"indices": torch.zeros(1, 2, 3).int()}, r"give \[2, 1, top\]"),
        ({"topk_length": torch.ones(3).int()}, r"topk_length has shape \[3\]"),
        ({"attn_sink": torch.ones(1)}, "one for each head"),
        ({"extra_indices_in_kvcache": torch.zeros(2, 1, 3).int()}, "give both"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"head_dim_v": 512, "is_fp8_kvcache": True, "indices": lists(2, 1, 3, slots=8)} | changes
    arguments["tile_scheduler_metadata"] = flash_mla.get_mla_metadata()[0]
    with pytest.raises(ValueError, match=message):
        flash_mla.flash_mla_with_kvcache(normal(2, 1, 4, 576), records(2, 4, 576)[0], None, None, **arguments)
