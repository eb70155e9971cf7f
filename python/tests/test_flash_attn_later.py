"""The drop-ins for FlashAttention-3, -4 and vLLM's fork keep their conventions, as do `flash_attn`'s other parts."""

import inspect
import math

import pytest
import torch
from conftest import slow
from formula import assert_gradients, assert_near, assert_results, formula, rotate
from textbook import inputs

from heedful import _native
from heedful.compat import flash_attn_interface as fa3
from heedful.compat import vllm_flash_attn as vllm
from heedful.compat.flash_attn import bert_padding, flash_attn_func
from heedful.compat.flash_attn import cute as fa4
from heedful.compat.flash_attn import flash_attn_interface as fa2
from heedful.compat.flash_attn._later import inputs_of
from heedful.compat.flash_attn.layers import rotary

SCORES = "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap"
HINTS = "num_splits pack_gqa deterministic"
ORDERS = {
    fa3.flash_attn_func: f"q k v {SCORES} {HINTS} sm_margin return_attn_probs",
    fa3.flash_attn_varlen_func: "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k "
    f"{SCORES} {HINTS} sm_margin return_attn_probs",
    fa4.flash_attn_func: f"q k v qv gather_kv_indices softmax_scale causal window_size learnable_sink softcap {HINTS} "
    "score_mod score_mod_bwd mask_mod aux_tensors aux_scalars block_sparse_tensors block_sparse_tensors_bwd return_lse",
}


@pytest.mark.parametrize("function", ORDERS)
def test_the_order_of_the_arguments(function):
    parameters = inspect.signature(function).parameters.values()
    assert " ".join(each.name for each in parameters if each.kind is not each.KEYWORD_ONLY) == ORDERS[function]


def test_sm_margin_reaches_both_passes(monkeypatch):
    margins = []
    for name, at in (("attention", 4), ("backward", 2)):
        native = getattr(_native, name)
        monkeypatch.setattr(_native, name, lambda *a, f=native, at=at: margins.append(a[at]["sm_margin"]) or f(*a))
    q, k, v = leaves("cpu", batch=1)
    rows, slots = integers(q, 0, q.shape[1]), integers(q, 0, k.shape[1])
    fa3.flash_attn_func(q, k, v, sm_margin=1).sum().backward()
    fa3.flash_attn_qkvpacked_func(torch.stack([q] * 3, 2), sm_margin=2)
    fa3.flash_attn_varlen_func(q[0], k[0], v[0], rows, slots, None, None, sm_margin=3)
    fa3.flash_attn_with_kvcache(q, k, v, sm_margin=4)
    vllm.flash_attn_varlen_func(q[0], k[0], v[0], 0, rows, 0, slots, sm_margin=5)
    assert margins == [1, 1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match="sm_margin is -1; give a count of 0 or more"):
        fa3.flash_attn_func(q, k, v, sm_margin=-1)


def integers(like, *numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=like.device)


def leaves(device, **sizes):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return [each.requires_grad_() for each in inputs(device=device, dtype=dtype, **sizes)]


def assert_both_passes(results, expected, *tensors):
    assert_results(results, expected, tensors[0].dtype)
    assert_gradients(results[:1], expected[:1], dict(enumerate(tensors)), tensors[0].dtype)


@pytest.mark.parametrize(
    ("q_len", "causal", "window"), [(37, True, (-1, -1)), (70, False, (-1, -1)), (1, False, (3, 9))]
)
def test_a_chunk_is_counted_from_the_bottom_right(device, q_len, causal, window):
    q, k, v = leaves(device, q_len=q_len)
    position, key = torch.arange(q_len, device=device)[:, None] + 53 - q_len, torch.arange(53, device=device)
    mask = (key >= position - position % 16) & (key < position - position % 16 + 16)
    results = fa3.flash_attn_func(q, k, v, None, causal, window_size=window, attention_chunk=16, return_attn_probs=True)
    ours = tuple(None if side < 0 else side for side in window)
    assert_both_passes(results, formula(q, k, v, causal=causal, window=ours, mask=mask), q, k, v)


@pytest.mark.parametrize("layout", ["packed", "batch", "pages"])
def test_only_the_used_queries_and_keys_count(device, layout):
    q, k, v = leaves(device, batch=3, q_len=9, kv_len=16)
    used_q, used_k = [4, 0, 9], [16, 5, 7]
    options = {"seqused_q": integers(q, *used_q), "seqused_k": integers(q, *used_k), "causal": True, "return_lse": True}
    if layout == "packed":
        options |= {"cu_seqlens_q": integers(q, 0, 9, 18, 27), "cu_seqlens_k": integers(q, 0, 16, 32, 48)}
        out, lse = fa4.flash_attn_varlen_func(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), **options)
        out, lse = out.view(q.shape), lse.view(4, 3, 9).transpose(0, 1)
    elif layout == "pages":
        pools = [each.view(6, 8, 2, 64) for each in (k, v)]
        out, lse = fa4.flash_attn_varlen_func(q, *pools, page_table=integers(q, *range(6)).view(3, 2), **options)
    else:
        out, lse = fa4.flash_attn_varlen_func(q, k, v, **options)
    rows, keys = torch.arange(9, device=device)[:, None], torch.arange(16, device=device)
    mask = torch.stack([(rows < m) & (keys <= rows + n - m) for m, n in zip(used_q, used_k, strict=True)])[:, None]
    assert_both_passes((out, lse), formula(q, k, v, mask=mask), q, k, v)


def test_qv_adds_a_product_with_the_values_and_each_has_its_scale_and_lse(device):
    (q, k, _), (qv, _, v) = leaves(device, head_dim=32), leaves(device)
    joined = torch.cat([q, qv], -1), torch.cat([k, v], -1), v
    assert_both_passes(fa3.flash_attn_func(q, k, v, qv=qv, return_attn_probs=True), formula(*joined), q, k, v, qv)
    out, lse = fa4.flash_attn_func(q, k, v, qv)
    assert_results((out, lse.transpose(1, 2)), formula(*joined), q.dtype)
    starts, used = integers(q, 0, 37, 74), integers(q, 53, 53)
    out = vllm.flash_attn_varlen_func(q.flatten(0, 1), k, v, 37, starts, 53, None, used, qv.flatten(0, 1))
    assert_near(out, formula(*joined, scale=32**-0.5)[0].flatten(0, 1), q.dtype)


def test_the_two_parts_of_a_latent_cache_are_not_copied():
    cache, q, qv = torch.randn(2, 8, 1, 48), torch.randn(2, 1, 4, 16), torch.randn(2, 1, 4, 32)
    _, keys, values = inputs_of(q, cache[..., 32:], cache[..., :32], qv)
    assert keys.data_ptr() == values.data_ptr() == cache.data_ptr() and torch.equal(keys, cache)
    assert torch.equal(inputs_of(q, cache[..., :16], cache[..., 16:], qv)[1], cache.roll(-16, -1))


@pytest.mark.parametrize(
    ("window", "causal", "nearest", "furthest"),
    [
        ((None, None), True, -99, 0),
        ((-1, -1), False, -99, 99),
        ((-1, -1), True, -99, 0),
        ((5, 7), True, -5, 0),
        ((5, -2), False, -5, -2),
        ((-3, None), False, 3, 99),
    ],
)
def test_the_windows_of_version_4(window, causal, nearest, furthest):
    q, k, v = leaves("cpu")
    sinks, ahead = torch.randn(4, requires_grad=True), torch.arange(53) - torch.arange(16, 53)[:, None]
    results = fa4.flash_attn_func(q, k, v, None, None, None, causal, window, sinks)
    expected = formula(q, k, v, sinks=sinks, mask=(ahead >= nearest) & (ahead <= furthest))
    assert_both_passes(results, expected, q, k, v, sinks)
    assert fa4.flash_attn_func(q.detach(), k.detach(), v.detach())[1] is None


@pytest.mark.parametrize("name", ["score_mod", "mask_mod", "block_sparse_tensors"])
def test_what_cannot_be_honoured_is_named(name):
    with pytest.raises(NotImplementedError, match=name):
        fa4.flash_attn_func(*inputs(), **{name: object()})


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("is_packed", [False, True])
def test_new_keys_with_lengths_and_positions_of_their_own(device, causal, is_packed):
    q, k, v = (each.detach() for each in leaves(device, q_len=3, kv_len=2))
    caches = [each.detach() for each in leaves(device, kv_len=16)[1:]]
    angles, filled, offsets = torch.randn(20, 8, device=device), [5, 9], integers(q, 2, 11)
    cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
    steps, expected = torch.arange(3, device=device), [each.clone() for each in caches]
    for index, start in enumerate(filled):
        expected[0][index, start : start + 2] = rotate(k[index], cos, sin, offsets[index] + steps[:2], True)
        expected[1][index, start : start + 2] = v[index]
    turned = rotate(q, cos, sin, offsets[:, None] + steps * causal, True)

    options = {"cache_seqlens": integers(q, *filled), "rotary_seqlens": offsets, "causal": causal}
    if is_packed:
        options |= {"cu_seqlens_q": integers(q, 0, 3, 6), "cu_seqlens_k_new": integers(q, 0, 2, 4)}
        q, k, v = (each.flatten(0, 1) for each in (q, k, v))
    out, _, *rest = fa3.flash_attn_with_kvcache(q, *caches, k, v, None, cos, sin, **options, return_softmax_lse=True)
    torch.testing.assert_close(caches, expected)
    assert_near(
        out.view(turned.shape), formula(turned, *expected, kv_lengths=integers(q, 7, 11), causal=causal)[0], q.dtype
    )
    assert len(rest) == 2


@pytest.mark.parametrize("is_rotated", [False, True])
@pytest.mark.parametrize("dtypes", ["fp8 fp8", "bf16 fp8", "bf16 bf16"])
def test_new_tokens_in_an_fp8_cache(device, dtypes, is_rotated):
    fp8 = torch.float8_e4m3fn
    q_dtype, new_dtype = (fp8 if name == "fp8" else torch.bfloat16 for name in dtypes.split())
    q, k, v = (each.detach().bfloat16() for each in leaves(device, q_len=2, kv_len=2))
    q, k, v = q.to(q_dtype), k.to(new_dtype), v.to(new_dtype)
    caches = [each.detach().to(fp8) for each in leaves(device, kv_len=8)[1:]]
    # Quarter turns round nothing.
    angles, steps = torch.randint(4, (8, 8), device=device) * (math.pi / 2 * is_rotated), torch.arange(3, 5)
    cos, sin = angles.cos().round().bfloat16(), angles.sin().round().bfloat16()
    expected, factor = [each.float() for each in caches], 1 if new_dtype == fp8 else 2
    for cache, new in zip(expected, (rotate(k.float(), cos, sin, steps, True), v), strict=True):
        cache[:, 3:5] = (new.float() * factor).to(fp8).float()

    half = torch.full((2, k.shape[2]), 0.5, device=device)
    options = {"rotary_cos": cos, "rotary_sin": sin} if is_rotated else {}
    options |= {"cache_seqlens": 3, "q_descale": half, "k_descale": half, "v_descale": half, "causal": True}
    out = fa3.flash_attn_with_kvcache(q, *caches, k, v, **options)
    assert all(torch.equal(cache.float(), right) for cache, right in zip(caches, expected, strict=True))
    turned = rotate(q.float(), cos, sin, steps, True) * (0.5 if q_dtype == fp8 else 1)
    right = formula(turned, *(each[:, :5] / 2 for each in expected), causal=True)[0]
    torch.testing.assert_close(out.cpu().double(), right.cpu(), rtol=0, atol=0.08 if q_dtype == fp8 else 0.02)


def test_the_pool_of_values_may_be_that_of_keys_shifted_by_a_page(device):
    q, k, v = (each.detach() for each in leaves(device, q_len=1, kv_len=1))
    pool, table = leaves(device, batch=8, kv_len=4)[1].detach(), integers(q, 4, 0, 2, 6).view(2, 2)
    apart, options = pool.clone(), {"cache_seqlens": integers(q, 5, 2), "page_table": table}
    out = fa3.flash_attn_with_kvcache(q, pool[:-1], pool[1:], k, v, **options)
    apart[0, 1], apart[1, 1], apart[2, 2], apart[3, 2] = k[0, 0], v[0, 0], k[1, 0], v[1, 0]
    assert torch.equal(pool, apart)
    assert_near(out, formula(q, apart[:-1], apart[1:], kv_lengths=integers(q, 6, 3), page_table=table)[0], q.dtype)


def test_descales_multiply_fp8_tensors_and_no_others():
    q, k, v = inputs(dtype=torch.float8_e4m3fn)
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), torch.rand(3, 2, 2) + 0.5, strict=True))
    factors = [each[:, None, :, None] for each in descales.values()]
    meant = q.float() * factors[0].repeat_interleave(2, 2), k.float() * factors[1], v.float() * factors[2]
    out = fa3.flash_attn_func(q, k, v, **descales)
    assert out.dtype == torch.bfloat16
    assert_near(out, formula(*meant)[0], torch.bfloat16)
    assert torch.equal(fa3.flash_attn_func(*meant, **descales), fa3.flash_attn_func(*meant))
    tracked = fa3.flash_attn_func(q.requires_grad_(), k, v, **descales)
    assert torch.equal(tracked, out)
    with pytest.raises(NotImplementedError, match="FP8"):
        tracked.sum().backward()


def test_vllms_call_with_pages_sinks_and_out(device):
    q, k, v = (each.detach() for each in leaves(device, batch=4, q_len=2, kv_len=16))
    q, sinks = q.flatten(0, 1), torch.randn(4, device=device).to(q.dtype)
    starts, used, table = integers(q, 0, 5, 8), integers(q, 20, 2), integers(q, 3, 1, 0, -1).view(2, 2)
    tables = {"cu_seqlens_q": starts, "kv_lengths": used, "page_table": table, "causal": True}
    call, out = (q, k, v, 5, starts, 20, None, used), torch.empty_like(q)
    options = {"causal": True, "block_table": table, "return_softmax_lse": True}
    hint = vllm.get_scheduler_metadata(2, 5, 20, 4, 2, 64, used, page_size=16)
    results = vllm.flash_attn_varlen_func(*call, **options, out=out, s_aux=sinks, scheduler_metadata=hint, fa_version=3)
    assert results[0] is out
    assert_results(results, formula(q, k, v, sinks=sinks, **tables), q.dtype)
    empty = [vllm.flash_attn_varlen_func(*call, **options, fa_version=each)[1][0, 5] for each in (2, 3)]
    assert empty == [math.inf, -math.inf]
    with pytest.raises(NotImplementedError, match="cp_world_size"):
        vllm.flash_attn_varlen_func(*call, **options, cp_world_size=2)


@slow
def test_they_compile():
    def call(q, k, v, used):
        first = fa3.flash_attn_func(q, k, v, qv=q, attention_chunk=16, causal=True)
        return first + fa4.flash_attn_varlen_func(q, k, v, seqused_q=used, seqused_k=used, window_size=(9, 0))[0]

    q, k, v = leaves("cpu")
    runs = torch.compile(call, backend="aot_eager", fullgraph=True), call
    outs = [run(q, k, v, integers(q, 20, 37)) for run in runs]
    torch.testing.assert_close(*[(out, torch.autograd.grad(out.square().sum(), (q, k, v))) for out in outs])


def test_splits_combine_and_heads_may_share_an_axis():
    q, k, v = inputs(q_len=53, dtype=torch.float32)
    parts = [fa3.flash_attn_func(q, k[:, at], v[:, at], return_attn_probs=True) for at in (slice(9), slice(9, None))]
    out, lse = fa3.flash_attn_combine(torch.stack([o for o, _ in parts]), torch.stack([each.mT for _, each in parts]))
    assert_results((out, lse.mT), formula(q, k, v), q.dtype)
    assert_near(fa3.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), num_heads_q=4), out)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_two_passes_of_version_2_called_apart(dropout):
    q, k, v = leaves("cpu", q_len=60)
    options = dropout, 0.2, True, -1, -1, 0.0, None
    out, lse, probs, state = fa2._wrapped_flash_attn_forward(q, k, v, *options, True)
    dout, found = torch.randn_like(out), [torch.empty_like(each) for each in (q, k, v)]
    fa2._wrapped_flash_attn_backward(dout, q, k, v, out, lse, *found, *options, False, state)
    kept = probs[..., :60, :53] >= 0 if dropout else None
    expected = formula(q, k, v, scale=0.2, causal=True, kept=kept, dropout=dropout)[0]
    for ours, exact in zip((out, *found), (expected, *torch.autograd.grad(expected, (q, k, v), dout)), strict=True):
        assert_near(ours, exact)
    assert fa2.flash_attn_func is flash_attn_func and lse[0, 0, 0] == math.inf


def test_padding_comes_off_and_goes_back():
    x, mask = torch.randn(2, 4, 3), torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]])
    unused = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0]])
    tokens, indices, starts, longest, used = bert_padding.unpad_input(x, mask, unused)
    assert (indices.tolist(), starts.tolist(), longest, used.tolist()) == ([1, 2, 3, 4, 5, 6], [0, 3, 6], 3, [2, 3])
    assert torch.equal(bert_padding.pad_input(tokens, indices, 2, 4), x * (mask + unused)[..., None])
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_in_each_form(interleaved):
    qkv, positions = torch.randn(2, 5, 3, 2, 16, requires_grad=True), torch.arange(5) + 3
    angles = torch.arange(9.0)[:, None] * 100 ** -(torch.arange(4) / 4)
    cos, sin, original = angles.cos(), angles.sin(), qkv.detach().clone()
    turned = rotary.RotaryEmbedding(8, 100, interleaved)(qkv, seqlen_offset=3)
    expected = torch.cat([rotate(original[:, :, :2], cos, sin, positions[:, None], interleaved), original[:, :, 2:]], 2)
    torch.testing.assert_close([turned, qkv], [expected, expected])
    # A rotation's transpose undoes it.
    torch.testing.assert_close(torch.autograd.grad(turned, qkv, expected)[0], original)

    tokens, starts, offsets = original[0, :, 0], torch.tensor([0, 2, 2, 5]), torch.tensor([1, 0, 4])
    packed = rotary.apply_rotary_emb(tokens, cos, sin, interleaved, False, offsets, starts, 3)
    torch.testing.assert_close(packed, rotate(tokens, cos, sin, torch.tensor([1, 2, 4, 5, 6]), interleaved))
