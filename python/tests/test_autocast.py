"""`torch.autocast`, under which float32 is computed in 16 bits, on a GPU too."""

import pytest
import torch
from calls import Maker, leaves_of
from formula import assert_gradients, assert_near, formula
from torch.nn.functional import scaled_dot_product_attention as original

import heedful
from heedful.compat.flash_attn import flash_attn_func
from heedful.compat.mps_flash_attn import flash_attention
from heedful.compat.sdpa import scaled_dot_product_attention as drop_in

pytestmark = [pytest.mark.usefixtures("strict"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def heads_first(function, **options):
    return lambda *tensors: function(*(x.transpose(1, 2) for x in tensors), **options).transpose(1, 2)


FUNCTIONS = {
    "attention": heedful.attention,
    "flash_attn": flash_attn_func,
    "mps_flash_attn": heads_first(flash_attention),
    "sdpa": heads_first(drop_in, enable_gqa=True),
}


@pytest.fixture
def call(device):
    """As after a norm in float32 of q and k alone. Converting them loses nothing."""
    tensors = Maker(device, torch.bfloat16).tensors()
    return tensors | {name: tensors[name].float() for name in "qk"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_inputs_are_converted_and_their_gradients_converted_back(device, call, name):
    with torch.autocast(device, torch.bfloat16):
        without_gradients = FUNCTIONS[name](*call.values())
        leaves = leaves_of(call)
        out = FUNCTIONS[name](*call.values())
    assert out.dtype == without_gradients.dtype == torch.bfloat16
    expected, _ = formula(**call)
    assert_near(without_gradients, expected, torch.bfloat16)
    assert_near(out, expected, torch.bfloat16)
    assert_gradients([out], [expected], leaves, torch.bfloat16)


@pytest.mark.parametrize("name", ["attention", "sdpa"])
def test_a_compiled_graph_converts_them_too(device, call, name):
    torch.compiler.reset()
    compiled = torch.compile(FUNCTIONS[name], backend="aot_eager", fullgraph=True)
    with torch.autocast(device, torch.bfloat16):
        out = compiled(*call.values())
    assert out.dtype == torch.bfloat16
    assert_near(out, formula(**call)[0], torch.bfloat16)


def test_a_bias_and_the_lse_stay_in_float32(device, call):
    lowered, bias = [x.bfloat16() for x in call.values()], torch.randn(37, 53, device=device) + 1000
    with torch.autocast(device, torch.bfloat16):
        results = heedful.attention(**call, bias=bias, return_lse=True)
    assert all(map(torch.equal, results, heedful.attention(*lowered, bias=bias, return_lse=True)))


def test_what_is_left_as_it_is():
    q = torch.randn(1, 3, 2, 8)
    exact = heedful.attention(q, q, q)
    with torch.autocast("cpu", torch.bfloat16):
        assert heedful.attention(*[q.half()] * 3).dtype == torch.float16
        assert torch.equal(heedful.attention(q, q, q, out=torch.empty_like(q)), exact)
        cache = torch.zeros_like(q)
        assert torch.equal(heedful.attention(q, cache, cache, kv_lengths=[0], append=heedful.Append(q, None)), exact)
        with pytest.raises(TypeError, match="float64"):
            heedful.attention(*[q.double()] * 3)


def test_the_drop_in_converts_what_the_original_does():
    q, bias = torch.randn(1, 2, 5, 8).half(), torch.randn(5, 5) + 1000
    with torch.autocast("cpu", torch.bfloat16):
        out, expected = drop_in(q, q, q, bias), original(q, q, q, bias)
    assert out.dtype == expected.dtype
    assert_near(out, expected, torch.bfloat16)
