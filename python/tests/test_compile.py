"""The operators under `torch.library.opcheck`, `torch.compile` and `torch.export`."""

import importlib

import numpy as np
import pytest
import torch
from calls import CALLS, Maker, leaves_of
from conftest import on_cuda, sample, slow
from formula import assert_gradients, assert_near, formula
from recorder import Recorder
from textbook import run_python
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import heedful
from heedful._options import TRANSPOSED
from heedful.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from heedful.compat.mps_flash_attn import flash_attention
from heedful.compat.sdpa import scaled_dot_product_attention as drop_in

pytestmark = [pytest.mark.usefixtures("strict"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def compile_whole(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def opcheck(recorder, expected, **options):
    ours = [(operator, args) for operator, args in recorder.calls if operator.namespace == "heedful"]
    assert [operator.name() for operator, _ in ours] == [f"heedful::{name}" for name in expected]
    for operator, args in ours:
        is_backward = operator.name() in ("heedful::backward", "heedful::gradients")
        arguments = [x.detach() if is_backward and torch.is_tensor(x) else x for x in args]
        torch.library.opcheck(operator, arguments, **options)


def passes_of(call):
    return ["attention", "gradients" if "page_table" in call else "backward"]


def training_step(call):
    leaves = leaves_of(call)
    with Recorder() as recorder:
        torch.autograd.grad(heedful.attention(**call | {"deterministic": True}).square().sum(), leaves.values())
    return recorder


@pytest.mark.parametrize("name", sample(["all scores", "packed", "prefill and decode"], 2))
def test_opcheck_of_attention_and_backward(make, name):
    call = CALLS[name](make)
    opcheck(training_step(call), passes_of(call))


@pytest.mark.parametrize("name", CALLS)
def test_the_compiler_is_told_every_results_shape_and_strides(name):
    call = CALLS[name](Maker("cpu", torch.bfloat16))
    opcheck(training_step(call), passes_of(call), test_utils="test_faketensor")


@pytest.mark.parametrize("name", ["narrow v", "packed", "pages of 16"])
@pytest.mark.parametrize("layout", ["bhld->blhd", TRANSPOSED])
def test_the_compiler_is_told_them_where_only_the_inputs_have_heads_first(name, layout):
    call = CALLS[name](Maker("cpu", torch.bfloat16)) | {"layout": layout}
    call |= {name: call[name].transpose(-3, -2).contiguous() for name in "qkv"}
    opcheck(training_step(call), passes_of(call), test_utils="test_faketensor")


def test_opcheck_of_merge_append_and_search(make):
    parts = [(make.normal(2, 5, 4, 64).requires_grad_(), make.floats(2, 4, 5).requires_grad_()) for _ in range(2)]
    with Recorder() as recorder:
        heedful.merge(parts)
    opcheck(recorder, ["merge"])
    q, k, v = make.tensors((2, 3)).values()
    new, tables = (make.normal(2, 3, 2, 64), make.normal(2, 3, 2, 64)), (make.integers([4, 9]), None, None)
    arguments = (q, k, v, *new, *tables, *make.angles(53, 16), False, "blhd", "auto", None)
    torch.library.opcheck(torch.ops.heedful.append.default, arguments)
    for axis in (None, -2):
        torch.library.opcheck(torch.ops.heedful.search.default, (q.transpose(0, 3), axis, True))


def test_one_compiled_graph_serves_every_length(make):
    def layer(q, k, v, lengths):
        return heedful.attention(q, k, v, kv_lengths=lengths, causal=True, window=(30, None), softcap=4.0)

    compiled = compile_whole(layer, dynamic=True)
    for stance, q_len in [("default", 37), ("fail_on_recompile", 11)]:
        call = make.tensors((2, q_len), (2, q_len + 16))
        leaves, lengths = leaves_of(call), make.integers([q_len, q_len + 9])
        with torch.compiler.set_stance(stance):
            out = compiled(*call.values(), lengths.long())
        expected, _ = formula(**call, kv_lengths=lengths, causal=True, window=(30, None), softcap=4.0)
        assert_near(out, expected, make.dtype)
        assert_gradients([out], [expected], leaves, make.dtype)


def heads_first(*tensors):
    return [tensor.transpose(1, 2) for tensor in tensors]


def merged(q, k, v):
    return heedful.merge([heedful.attention(q, k[:, s], v[:, s], return_lse=True) for s in (slice(9), slice(9, None))])


def packed(q, k, v):
    starts = [torch.arange(3, dtype=torch.int32, device=q.device) * x.shape[1] for x in (q, k)]
    return flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *starts, q.shape[1], k.shape[1], causal=True)


def by_hand(q, k, v):
    with torch.no_grad():
        out, lse = heedful.attention(q, k, v, return_lse=True)
        return heedful.backward(q, k, v, out, lse, out).k


FUNCTIONS = {
    "sdpa": lambda q, k, v: drop_in(*heads_first(q, k, v), k[0, :, 0, 0] > -1, enable_gqa=True),
    "sdpa broadcast": lambda q, k, v: drop_in(*heads_first(q, k[:1, :, :1], v[:1, :, :1]), is_causal=True),
    "mps_flash_attn": lambda q, k, v: flash_attention(*heads_first(q, k, v), True, window_size=9),
    "flash_attn": lambda q, k, v: flash_attn_func(q, k, v, causal=True, window_size=(9, -1)),
    "flash_attn varlen": packed,
    "flash_attn kvcache": lambda q, k, v: flash_attn_with_kvcache(q, k, v, cache_seqlens=k.shape[1] - 3),
    "merge": merged,
    "backward": by_hand,
    "argmax": lambda q, k, v: (heedful.argmax(q, 1) - heedful.argmin(k)).float(),
}


# Only the choice of whether to fall back is traced differently on a GPU.
@pytest.mark.parametrize(("device", "name"), [*(("cpu", name) for name in FUNCTIONS), on_cuda("cuda", "sdpa")])
def test_every_function_compiles_once_for_all_lengths(make, name):
    compiled = compile_whole(FUNCTIONS[name], dynamic=True)
    for stance, q_len in [("default", 37), ("fail_on_recompile", 11)]:
        leaves = leaves_of(make.tensors((2, q_len), (2, q_len + 16)))
        with torch.compiler.set_stance(stance):
            out = compiled(*leaves.values())
        expected = FUNCTIONS[name](*leaves.values())
        assert_near(out, expected, make.dtype)
        assert out.requires_grad == expected.requires_grad
        if out.requires_grad:
            assert_gradients([out], [expected], leaves, make.dtype)


SCALED = {
    "attention": lambda q, number: heedful.attention(q, q, q, scale=number, softcap=number),
    "sdpa": lambda q, number: drop_in(q, q, q, scale=number),
    "flash_attn": lambda q, number: flash_attn_func(q, q, q, softmax_scale=number),
}


@pytest.mark.parametrize("function", SCALED.values(), ids=SCALED)
def test_a_compiled_call_takes_a_numpy_scale(function):
    q, compiled = torch.randn(2, 3, 4, 8), compile_whole(function)
    for scale in 1 / np.sqrt([8, 2]):
        assert torch.equal(compiled(q, scale), function(q, scale))


def test_a_compiled_decode_step_appends(make):
    def step(q, k, v, new, lengths, angles):
        return heedful.attention(q, k, v, kv_lengths=lengths, append=heedful.Append(*new, heedful.Rotary(*angles)))

    q, k, v = make.tensors((2, 1)).values()
    others = (make.normal(2, 2, 1, 2, 64).unbind(), make.integers([4, 9]), make.angles(53, 16))
    caches = k.clone(), v.clone()
    out = compile_whole(step)(q, *caches, *others)
    assert all(map(torch.equal, (out, *caches), (step(q, k, v, *others), k, v)))


def test_a_compiled_append_with_no_values_needs_them_to_lie_in_the_keys():
    def step(q, k, v):
        return heedful.attention(q, k, v, kv_lengths=[4], append=heedful.Append(q, None))

    q, cache = torch.randn(1, 1, 1, 8), torch.randn(1, 9, 1, 8)
    for values in (cache, cache[..., :4]):
        assert torch.equal(compile_whole(step)(q, cache, values), step(q, cache, values))
    for values in (cache.clone(), cache[..., :4].clone()):
        torch.compiler.reset()
        with pytest.raises(ValueError, match="a slice of k's channels"):
            torch.compile(step, backend="eager")(q, cache, values)


@pytest.mark.parametrize(
    ("device", "options"),
    [
        pytest.param("cpu", {}, id="cpu"),
        pytest.param("cpu", {"backend": "inductor"}, id="cpu-inductor", marks=slow),
        on_cuda("cuda", {"backend": "inductor", "mode": "reduce-overhead"}, id="cuda-inductor-graphs"),
    ],
)
def test_compiled_dropout_follows_the_seed_and_repeats_under_checkpointing(make, options):
    def layer(q, k, identity):
        return checkpoint(heedful.attention, q, k, identity, dropout=0.5, use_reentrant=False)

    compiled = compile_whole(layer, **options)
    q, k, _ = make.tensors((1, 64), (1, 64)).values()
    identity = torch.eye(64, device=make.device, dtype=make.dtype)[None, :, None].repeat(1, 1, 2, 1).requires_grad_()

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        out = compiled(q, k, identity)
        weights = out.detach().clone()
        (dv,) = torch.autograd.grad(out, identity, torch.ones_like(out))
        assert_near(dv[0, :, :, 0], weights[0].double().unflatten(1, (2, 2)).sum((0, 2)).T, make.dtype)
        assert abs((weights == 0).float().mean() - 0.5) < 0.03
        return weights

    # With CUDA graphs the first step warms up and the second records.
    step(), step()
    runs = []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append([step(), step()])
    assert not torch.equal(*runs[0])
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=slow), on_cuda("cuda")])
def test_inductor_trains_a_layer_under_autocast_at_any_length(device):
    def layer(qkv):
        q, k, v = (2 * qkv).permute(2, 0, 3, 1, 4)
        with torch.autocast(device, torch.bfloat16):
            return drop_in(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    compiled = compile_whole(layer, "inductor", dynamic=True)
    for stance, length in [("default", 37), ("fail_on_recompile", 150)]:
        qkv = (torch.randn(2, length, 3, 4, 64, device=device) / 2).bfloat16().float().requires_grad_()
        with torch.compiler.set_stance(stance):
            out = compiled(qkv)
        expected = formula(*(2 * qkv).unbind(2), causal=True)[0].flatten(2)
        assert_near(out, expected, torch.bfloat16)
        assert_gradients([out], [expected], {"qkv": qkv}, torch.bfloat16)


@pytest.mark.parametrize("name", ["causal", "deterministic", "return_lse"])
def test_a_word_is_no_flag_when_compiled_either(name):
    torch.compiler.reset()
    attend = torch.compile(lambda q: heedful.attention(q, q, q, **{name: "no"}), backend="eager")
    with pytest.raises(TypeError, match=f"{name} is .*give True or False"):
        attend(torch.randn(1, 2, 1, 8))


def test_traced_and_exported_graphs_hold_the_call():
    class Layer(torch.nn.Module):
        def forward(self, q):
            return drop_in(q, q, q, is_causal=True)

    q, longer = torch.randn(2, 3, 5, 8), torch.randn(2, 3, 9, 8)
    exported = torch.export.export(Layer(), (q,), dynamic_shapes=[{2: torch.export.Dim.DYNAMIC}]).module()
    for graph in (exported, make_fx(Layer())(q)):
        assert "heedful.attention" in graph.code
        assert torch.equal(graph(longer), Layer()(longer))


def test_the_operator_takes_the_arguments_that_saved_graphs_hold():
    importlib.import_module("heedful.operators")
    q, k, v = Maker("cpu", torch.float32).tensors().values()
    settings = (True, 9, 0, None, "bottom-right", 20.0, 0.0, 0, False, "blhd", "auto", None)
    out, _ = torch.ops.heedful.attention.default(q, k, v, *[None] * 10, *settings)
    assert_near(out, formula(q, k, v, causal=True, window=(9, 0), softcap=20.0)[0])
    by_name, _ = torch.ops.heedful.attention.default(q, k, v, causal=True, left=9, right=0, softcap=20.0)
    assert torch.equal(by_name, out)


@slow
def test_the_first_call_may_be_a_compiled_one():
    printed = run_python("""
        import heedful, torch
        q = torch.ones(1, 2, 1, 4)
        print(torch.compile(lambda q: heedful.attention(q, q, q), backend="eager", fullgraph=True)(q).sum().item())
    """)
    assert printed == "8.0"
