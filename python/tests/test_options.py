"""Every option, forward and backward, against the formula."""

import math

import numpy as np
import pytest
import torch
from calls import CALLS, Maker, leaves_of
from conftest import on_cuda
from formula import assert_gradients, assert_near, assert_results, formula

import heedful

each_call = pytest.mark.parametrize("build", CALLS.values(), ids=CALLS)


@each_call
@pytest.mark.parametrize(
    ("place", "dtype", "device"),
    [
        pytest.param("cpu", torch.float32, "reference", id="reference"),
        pytest.param("cpu", torch.float32, "auto", id="cpu-f32"),
        pytest.param("cpu", torch.bfloat16, "auto", id="cpu-bf16"),
        on_cuda("cuda", torch.bfloat16, "auto", id="cuda-bf16"),
    ],
)
def test_results_and_gradients(build, place, dtype, device):
    call = build(Maker(place, dtype))
    direct = heedful.attention(**call, return_lse=True, device=device)
    leaves = leaves_of(call)
    results, expected = heedful.attention(**call, return_lse=True, device=device), formula(**call)
    assert all(map(torch.equal, direct, results))
    assert_results(results, expected, dtype)
    assert_gradients(results, expected, leaves, dtype)


@pytest.mark.parametrize("name", ["all scores", "packed", "prefill and decode"])
def test_heads_before_length(make, name):
    call = CALLS[name](make)
    leaves = leaves_of(call)
    swapped = {name: call[name].transpose(-3, -2) for name in "qkv"}
    out, lse = heedful.attention(**call | swapped, layout="bhld", return_lse=True)
    assert out.is_contiguous()
    results, expected = (out.transpose(-3, -2), lse), formula(**call)
    assert_results(results, expected, make.dtype)
    assert_gradients(results, expected, leaves, make.dtype)


@pytest.mark.parametrize("name", ["all scores", "packed", "pages of 16", "bias per key"])
@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.clone], ids=["numpy", "torch"])
def test_the_backward_function(name, convert):
    call = CALLS[name](Maker("cpu", torch.float32))
    arrays = {name: convert(value) if torch.is_tensor(value) else value for name, value in call.items()}
    leaves = leaves_of(call)
    out, lse = heedful.attention(**arrays, return_lse=True)
    dout, dlse = torch.randn(out.shape), torch.randn(lse.shape[::-1]).permute(*range(lse.ndim)[::-1])
    gradients = heedful.backward(**arrays, out=out, lse=lse, dout=convert(dout), dlse=convert(dlse))

    expected = torch.autograd.grad(formula(**call), leaves.values(), (dout.double(), dlse.double()))
    for name, exact in zip(leaves, expected, strict=True):
        assert type(getattr(gradients, name)) is type(out)
        assert_near(torch.as_tensor(getattr(gradients, name)), exact, name=name)
    assert all(getattr(gradients, name) is None for name in {"bias", "sinks"} - set(leaves))


def test_packed_tokens_may_keep_a_batch_axis_and_end_in_padding(make):
    call = make.packed(causal=True)
    expected, expected_lse = formula(**call)
    q = torch.cat([call["q"], make.normal(9, 4, 64) * math.nan])[None]
    out, lse = heedful.attention(**call | {"q": q, "k": call["k"][None]}, return_lse=True)
    assert_results((out[0, :150], lse[0, :, :150]), (expected, expected_lse), make.dtype)
    assert (out[0, 150:] == 0).all()
    assert (lse[0, :, 150:] == -math.inf).all()


def test_packed_tokens_into_a_given_out(make):
    call = make.packed()
    out = torch.empty_like(call["q"])
    assert heedful.attention(**call, out=out) is out
    assert_near(out, formula(**call)[0], make.dtype)


def test_one_wide_kv_head_whose_values_are_part_of_its_keys(make):
    cache, lengths = make.normal(2, 200, 1, 576), make.integers([200, 77])
    call = {"q": make.normal(2, 1, 16, 576), "k": cache, "v": cache[..., :512], "kv_lengths": lengths}
    assert_results(heedful.attention(**call, return_lse=True), formula(**call), make.dtype)


SPELLINGS = {
    "kv_lengths": [torch.Tensor.long, torch.Tensor.tolist, lambda x: x.to(torch.uint8), lambda x: tuple(x.tolist())],
    "page_table": [torch.Tensor.long, torch.Tensor.tolist, lambda x: x.T.contiguous().T],
    "alibi_slopes": [torch.Tensor.bfloat16, torch.Tensor.double, torch.Tensor.tolist],
    "sinks": [torch.Tensor.bfloat16, torch.Tensor.half, torch.Tensor.tolist],
    "bias": [torch.Tensor.half, torch.Tensor.double],
    "mask": [torch.Tensor.long, torch.Tensor.tolist],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_what_people_pass_is_converted(make, name):
    def eighths(*shape):
        return (8 * make.floats(*shape)).round() / 8

    extras = {"alibi_slopes": eighths(4).abs(), "sinks": eighths(4), "bias": eighths(5, 48), "mask": eighths(48) > -1}
    call = make.paged(16, **extras)
    expected = heedful.attention(**call)
    for respell in SPELLINGS[name]:
        given = call | {name: respell(call[name])}
        assert torch.equal(heedful.attention(**given), expected)
        if make.device == "cpu":
            arrays = {key: x.numpy() if torch.is_tensor(x) else x for key, x in given.items() if key != name}
            if getattr(given[name], "dtype", None) != torch.bfloat16:
                arrays[name] = given[name].numpy() if torch.is_tensor(given[name]) else given[name]
                assert np.array_equal(heedful.attention(**arrays), expected.numpy())


def test_a_converted_input_gets_its_gradient(make):
    call = make.tensors(sinks=make.normal(4, dtype=torch.float64), bias=make.normal(37, 53, dtype=torch.float64))
    leaves = leaves_of(call)
    assert_gradients(heedful.attention(**call, return_lse=True), formula(**call), leaves, make.dtype)


BAD = {
    "float lengths": (lambda m: {"kv_lengths": m.floats(2)}, TypeError, "kv_lengths is torch.float32; give integers"),
    "one length": (lambda m: {"kv_lengths": 5}, TypeError, "kv_lengths has the type int"),
    "ragged table": (lambda m: {"page_table": [[0], [0, 1]]}, TypeError, "page_table cannot be made into an array"),
    "NumPy lengths": (lambda m: {"kv_lengths": np.ones(2, np.int32)}, TypeError, "Tensor but kv_lengths "),
    "too few lengths": (lambda m: {"kv_lengths": [1]}, ValueError, "kv_lengths has shape [1] where [2] is expected"),
    "listed parameters": (
        lambda m: {"sinks": list(m.floats(4).requires_grad_())},
        NotImplementedError,
        "sinks[0] requires a gradient",
    ),
    "boolean bias": (lambda m: {"bias": m.floats(53) > 0}, TypeError, "booleans as mask"),
    "float mask": (lambda m: {"mask": m.floats(53)}, TypeError, "numbers to add as bias"),
    "bias of rank 5": (lambda m: {"bias": m.floats(1, 1, 1, 1, 53)}, ValueError, "bias has 5 axes"),
    "mask's shape": (lambda m: {"mask": m.floats(2, 53) > 0}, ValueError, "mask has shape [1, 1, 2, 53] where"),
    "sinks' shape": (lambda m: {"sinks": m.floats(2)}, ValueError, "sinks has shape [2] where [4] is expected"),
    "softcap": (lambda m: {"softcap": 0}, ValueError, "the soft cap is 0.0"),
    "learnt softcap": (lambda m: {"softcap": m.floats()}, TypeError, "softcap is a torch.Tensor"),
    "dropout": (lambda m: {"dropout": 1.5}, ValueError, "dropout is 1.5"),
    "dropout in words": (lambda m: {"dropout": "a"}, TypeError, "dropout is 'a'"),
    "huge seed": (lambda m: {"seed": 2**64}, ValueError, "fits in 64 bits"),
    "fractional seed": (lambda m: {"seed": 0.5}, TypeError, "seed is 0.5"),
    "seed's shape": (lambda m: {"seed": m.integers([1])}, ValueError, "seed has shape [1]"),
    "deterministic": (lambda m: {"deterministic": "yes"}, TypeError, "deterministic is 'yes'"),
    "packed batch": (lambda m: {"cu_seqlens_q": [0, 9, 37]}, ValueError, "packed sequences are one batch entry"),
    "unpacked rank 3": (lambda m: {"q": m.normal(37, 4, 64)}, ValueError, "or 3 if cu_seqlens pack it"),
    "integer v": (lambda m: {"v": m.normal(2, 53, 2, 64).int()}, TypeError, "v is torch.int32; convert it to float32"),
}


@pytest.mark.parametrize(("change", "error", "message"), BAD.values(), ids=BAD)
@pytest.mark.parametrize("needs_gradient", [False, True], ids=["direct", "operator"])
def test_bad_arguments(make, change, error, message, needs_gradient):
    call = make.tensors() | change(make)
    call["k"].requires_grad_(needs_gradient)
    with pytest.raises(error) as raised:
        heedful.attention(**call)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_lengths": [40, 0, 49]}, r"kv_lengths\[2\] is 49 but must be from 0 to 48"),
        ({"kv_lengths": [40, 0, 2**32 + 1]}, r"kv_lengths\[2\] is 2147483647"),
        ({"kv_lengths": torch.tensor([40, 0, 2**32 + 1], dtype=torch.uint64)}, r"kv_lengths\[2\] is 2147483647"),
        ({"kv_lengths": [40, 1, 21]}, r"page_table\[1, 0\] is in use and is -1"),
        ({"left_padding": [41, 0, 0]}, r"left_padding\[0\] is 41"),
    ],
    ids=str,
)
def test_the_host_checks_lengths_and_pages(change, message):
    with pytest.raises(ValueError, match=message):
        heedful.attention(**Maker("cpu", torch.float32).paged(16) | change)


def test_the_backward_function_checks_its_arrays():
    call = Maker("cpu", torch.float32).tensors()
    out, lse = heedful.attention(**call, return_lse=True)
    with pytest.raises(ValueError, match=r"^lse has shape \[2, 37, 4\] but the result has shape \[2, 4, 37\]"):
        heedful.backward(**call, out=out, lse=lse.mT, dout=out)
    with pytest.raises(TypeError, match=r"^dout is f16 but must be f32"):
        heedful.backward(**call, out=out, lse=lse, dout=out.half())
    with pytest.raises(ValueError, match=r"^dropout needs the seed"):
        heedful.backward(**call, out=out, lse=lse, dout=out, dropout=0.1)
