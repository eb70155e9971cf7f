"""`heedful.compat.flash_attn` keeps FlashAttention 2's conventions."""

import inspect
import math

import numpy as np
import pytest
import torch
from textbook import assert_attention, inputs

from heedful.compat.flash_attn import flash_attn_func


def test_the_signature():
    parameters = inspect.signature(flash_attn_func).parameters.values()
    assert ", ".join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters) == (
        "q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "alibi_slopes=None, deterministic=False, return_attn_probs=False"
    )


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"causal": True, "deterministic": True}, {"causal": True}),
        ({"causal": 1, "softmax_scale": np.float32(0.5)}, {"causal": True, "scale": 0.5}),
        ({"softmax_scale": 0.05}, {"scale": 0.05}),
        ({"window_size": (3, -1)}, {"window": (3, None)}),
        ({"window_size": [-1, 0]}, {"causal": True}),
        ({"window_size": torch.tensor([4, 2])}, {"window": (4, 2)}),
        ({"window_size": (3, 5), "causal": True}, {"window": (3, 0)}),
    ],
    ids=str,
)
def test_options(device, theirs, ours):
    q, k, v = inputs(device=device)
    assert_attention(flash_attn_func(q, k, v, **theirs), q, k, v, **ours)


def test_a_row_with_no_key_has_zeros_and_an_lse_of_plus_infinity(device):
    q, k, v = inputs(q_len=5, kv_len=2, device=device)
    out, lse, probs = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert (out[:, :3] == 0).all()
    assert (lse[..., :3] == math.inf).all()
    assert_attention((out[:, 3:], lse[..., 3:]), q[:, 3:], k, v, causal=True)
    assert (probs.shape, probs.dtype, probs.device) == ((0,), q.dtype, q.device)


def test_numpy_arrays_give_the_same():
    tensors = inputs(q_len=5, kv_len=2)
    expected = flash_attn_func(*tensors, causal=True, return_attn_probs=True)
    results = flash_attn_func(*(tensor.numpy() for tensor in tensors), causal=True, return_attn_probs=True)
    for array, tensor in zip(results, expected, strict=True):
        assert type(array) is np.ndarray
        torch.testing.assert_close(torch.from_numpy(array), tensor)


@pytest.mark.parametrize("window_size", [None, 3, (1, 2, 3), (None, 0)], ids=str)
def test_a_malformed_window_raises_by_name(window_size):
    with pytest.raises(TypeError, match=r"^window_size"):
        flash_attn_func(*inputs(), window_size=window_size)


@pytest.mark.parametrize("name", ["dropout_p", "softmax_scale", "causal", "softcap", "return_attn_probs"])
@pytest.mark.parametrize("value", [torch.zeros((), requires_grad=True), "a"], ids=["tensor", "text"])
def test_what_is_not_a_number_raises_by_name(name, value):
    with pytest.raises(TypeError, match=f"^{name} is a "):
        flash_attn_func(*inputs(), **{name: value})
