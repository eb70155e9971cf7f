"""`heedful.activate` puts Heedful under PyTorch and under other packages' names, and `deactivate` undoes that."""

import contextlib
import importlib.metadata
import importlib.util
import sys

import pytest
import torch
from conftest import sample, slow
from torch import nn
from torch.nn.attention import SDPBackend, current_flash_attention_impl, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import heedful
from heedful._switch.packages import PACKAGES

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:The PyTorch API of nested")


@contextlib.contextmanager
def activated():
    try:
        yield heedful.activate(everywhere=True)
    finally:
        heedful.deactivate()


def observed(function, *inputs):
    """The results and gradients, and whether the profiler saw Heedful."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = function(*inputs)
        results = list(results) if isinstance(results, tuple) else [results]
        if results[0].requires_grad:
            learned = [each for each in inputs if getattr(each, "requires_grad", False)]
            results += torch.autograd.grad(results[0].float().square().sum(), learned)
    return results, any("heedful" in event.name for event in profile.events())


def assert_taken(function, *inputs, reference=None, tolerance=2e-5):
    expected, is_ours = observed(reference or function, *inputs)
    assert not is_ours
    with activated() as activation:
        results, is_ours = observed(function, *inputs)
    assert is_ours and not activation.left, str(activation)
    torch.testing.assert_close(results, expected, atol=tolerance, rtol=tolerance)
    return results, expected


def heads_first(device="cpu", kv_heads=4, **options):
    shapes = (4, 24), (kv_heads, 40), (kv_heads, 40)
    return [torch.randn(2, *shape, 16, device=device, **options).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("case", ["plain", "causal", "gqa", "mask", "bias", "three axes", "inference"])
def test_an_sdpa_that_was_bound_before_is_taken(device, case):
    q, k, v = heads_first(device, 2 if case == "gqa" else 4)
    bias = torch.randn(24, 40, device=device, requires_grad=True)
    mask = (bias > 0) & (torch.arange(24, device=device) != 3)[:, None]
    calls = {
        "plain": sdpa,
        "causal": lambda *inputs: sdpa(*inputs, is_causal=True, scale=0.3),
        "gqa": lambda *inputs: sdpa(*inputs, enable_gqa=True),
        "mask": lambda *inputs: sdpa(*inputs, mask),
        "bias": sdpa,
        "three axes": lambda q, k, v: sdpa(q[0], k[0], v[0]).add_(1),
        "inference": torch.inference_mode()(sdpa),
    }
    assert_taken(calls[case], q, k, v, *[bias] * (case == "bias"))


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1)])
def test_the_output_lies_in_memory_as_pytorchs_does(order):
    q = torch.randn(*[(2, 4, 24)[axis] for axis in order], 16).permute(*map(order.index, range(3)), 3)
    [out], [expected] = assert_taken(sdpa, q, q, q)
    assert out.stride() == expected.stride()


def test_autocast_converts_what_it_would_have():
    assert_taken(torch.autocast("cpu")(sdpa), *heads_first(), tolerance=4e-2)


@pytest.mark.parametrize(
    ("reason", "call"),
    [
        ("float64", lambda q: sdpa(*[q.double()] * 3)),
        ("unfused", lambda q: sdpa_kernel(SDPBackend.MATH)(sdpa)(q, q, q)),
        ("torch.func", lambda q: torch.func.grad(lambda q: sdpa(q, q, q).sum())(q)),
        ("need_weights", lambda q: torch.no_grad()(MULTIHEAD)(*[q[0]] * 3)),
    ],
)
def test_what_is_left_has_pytorchs_bits_and_a_reason(reason, call):
    q = heads_first()[0]
    expected = call(q)
    with activated() as activation:
        torch.testing.assert_close(call(q), expected, atol=0, rtol=0)
    assert not activation.taken and reason in str(activation)


MULTIHEAD = nn.MultiheadAttention(16, 2, batch_first=True).eval()


def test_a_wrong_call_gets_pytorchs_error():
    q, k, v = heads_first(kv_heads=2)
    with activated(), pytest.raises(RuntimeError, match="must match"):
        sdpa(q, k, v)


def test_hardware_that_was_not_measured_is_left_unless_asked_for(monkeypatch):
    monkeypatch.setattr("heedful._switch.choosing._unmeasured", lambda _: "sm_100")
    try:
        activation = heedful.activate()
        assert not observed(sdpa, *heads_first())[1] and "not known to be as fast on sm_100" in str(activation)
        assert heedful.activate(everywhere=True) is activation and observed(sdpa, *heads_first())[1]
    finally:
        heedful.deactivate()


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("masks", ["none", "padding", "holes", "causal", "both"])
def test_the_encoder_gives_what_it_gave_on_either_path(device, is_training, masks):
    layer = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).to(device).train(is_training)
    places = torch.arange(12, device=device)
    padding, causal = places >= places[[11, 5, 8], None], places > places[:, None]
    options = {
        "none": {},
        "padding": {"src_key_padding_mask": padding},
        "holes": {"src_key_padding_mask": padding.flip(1)},
        "causal": {"mask": causal},
        "both": {"mask": causal, "src_key_padding_mask": padding},
    }[masks]
    with torch.set_grad_enabled(is_training):
        assert_taken(lambda x: encoder(x, **options), torch.randn(3, 12, 32, device=device, requires_grad=is_training))


def test_the_fast_path_adds_a_mask_of_floats_as_the_other_does(device):
    layer = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0, batch_first=True).to(device).eval()
    places = torch.arange(12.0, device=device)
    alibi, x = -(places - places[:, None]).abs() / 8, torch.randn(3, 12, 32, device=device)
    slow = layer(x, src_mask=alibi).detach()
    with torch.no_grad():
        assert_taken(lambda x: layer(x, src_mask=alibi), x, reference=lambda x: slow)


def packed_by_sdpa(q, k, v, starts):
    pieces = zip(*[each.transpose(0, 1).tensor_split(starts[1:-1], 1) for each in (q, k, v)], strict=True)
    return torch.cat([sdpa(*piece, is_causal=True) for piece in pieces], 1).transpose(0, 1)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_varlen_attn(device, backend):
    inputs = [torch.randn(30, 2, 16, device=device, requires_grad=True) for _ in "qkv"]
    starts = torch.tensor([0, 7, 30], dtype=torch.int32, device=device)

    def call(*inputs):
        return varlen_attn(*inputs, starts, starts, 23, 23, window_size=(-1, 0))

    call = torch.compile(call, backend=backend, fullgraph=True) if backend else call
    assert_taken(call, *inputs, reference=lambda *inputs: packed_by_sdpa(*inputs, [0, 7, 30]))


@pytest.mark.parametrize(
    ("backend", "dynamic"), [(None, None), *sample([("aot_eager", False), ("aot_eager", True)], 1)]
)
def test_flex_attention(device, backend, dynamic):
    blocks = create_block_mask(lambda b, h, i, j: j <= i + 3, None, None, 24, 40, device=device)
    ahead = torch.arange(40.0, device=device) - torch.arange(24, device=device)[:, None]
    function = torch.compile(flex_attention, backend=backend, fullgraph=True, dynamic=dynamic, disable=not backend)
    assert_taken(
        lambda *inputs: function(*inputs, lambda score, b, h, i, j: score + (j - i) / 8, blocks),
        *heads_first(device),
        reference=lambda *inputs: sdpa(*inputs, (ahead / 8).masked_fill(ahead > 3, -torch.inf)),
    )


@slow
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_score_that_heedful_cannot_trace_is_left(backend):
    def call(*inputs):
        return flex_attention(*inputs, lambda score, *_: torch.lgamma(score.abs() + 1), return_aux=AuxRequest(lse=True))

    inputs = [each.detach() for each in heads_first()]
    expected = call(*inputs)
    with activated() as activation:
        results = (torch.compile(call, backend=backend, fullgraph=True) if backend else call)(*inputs)
    torch.testing.assert_close(results, expected)
    assert "lgamma" in str(activation)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=slow)])
def test_a_compiled_sdpa_follows_the_switch(backend, mode):
    torch.compiler.reset()
    compiled = torch.compile(lambda q, k, v: sdpa(q * 2, k, v, is_causal=True) + 1, backend=backend, fullgraph=True)
    with mode():
        inputs = heads_first()
        assert_taken(compiled, *inputs)
        assert not observed(compiled, *inputs)[1]


def test_an_exported_graph_does_not_need_heedful():
    class Model(nn.Module):
        def forward(self, q):
            return sdpa(q, q, q)

    with activated():
        program = torch.export.export(Model(), (torch.randn(1, 2, 8, 16),))
        assert "heedful" not in str(program.graph) + str(program.run_decompositions().graph)


@pytest.mark.parametrize("package", PACKAGES)
def test_each_alias_imports_and_has_metadata(package):
    version, modules = PACKAGES[package]
    with activated():
        assert importlib.metadata.version(package.replace("_", "-")) == version
        for name, ours in modules.items():
            drop_in = ours and importlib.import_module(f"heedful.compat.{ours}")
            assert importlib.import_module(name).__version__ == version
            for public in getattr(drop_in, "__all__", ()):
                assert getattr(sys.modules[name], public) is getattr(drop_in, public)
        assert not list(importlib.metadata.distributions(name=package, path=[]))


def test_an_installed_original_is_hidden_lends_its_other_modules_and_comes_back(tmp_path, monkeypatch):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "__init__.py").write_text("flash_attn_func = 'theirs'")
    (tmp_path / "flash_attn" / "losses.py").write_text("from flash_attn import flash_attn_func")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)
    original = importlib.import_module("flash_attn")
    with activated():
        assert importlib.import_module("flash_attn.losses").flash_attn_func.__module__.startswith("heedful")
    assert sys.modules.pop("flash_attn") is original and "flash_attn.losses" not in sys.modules


def test_deactivate_undoes_all():
    def state():
        tables = ("scaled_dot_product_attention", "_native_multi_head_attention", "_flash_attention_forward")
        dispatch = [torch._C._dispatch_dump_table(f"aten::{name}") for name in tables]
        found = importlib.util.find_spec("mps_flash_attn"), list(sys.meta_path)
        return dispatch, found, flex_attention.__code__, current_flash_attention_impl()

    before = state()
    with activated():
        assert all(now != then for now, then in zip(state(), before, strict=True))
    assert state() == before
    heedful.deactivate()
