"""Merging results over parts of the keys."""

import math

import numpy as np
import pytest
import torch
from calls import Maker, leaves_of
from formula import assert_gradients, assert_near, assert_results, formula

import heedful


def parts_of(q, k, v, edges, mask=None):
    keys = [slice(*pair) for pair in zip((0, *edges), (*edges, None), strict=True)]
    masks = [None if mask is None else mask[..., part] for part in keys]
    return [
        heedful.attention(q, k[:, at], v[:, at], mask=own, return_lse=True) for at, own in zip(keys, masks, strict=True)
    ]


@pytest.mark.parametrize("layout", ["blhd", "bhld"])
def test_parts_give_the_whole_and_its_gradients(make, layout):
    call = make.tensors()
    leaves, mask = leaves_of(call), make.floats(37, 53) > 0
    mask[3], mask[4, :20] = False, False
    axes = (1, 2) if layout == "bhld" else (1, 1)
    parts = [(out.transpose(*axes), lse) for out, lse in parts_of(**call, edges=(20, 20, 21), mask=mask)]
    out, lse = heedful.merge(parts, layout=layout, return_lse=True)
    results, expected = (out.transpose(*axes), lse), formula(**call, mask=mask)
    assert_results(results, expected, make.dtype)
    assert_gradients(results, expected, leaves, make.dtype)


def test_each_parts_backward_is_its_share_of_the_whole(make):
    call = make.tensors()
    (q, k, v), dout = call.values(), torch.randn_like(call["q"])
    out, lse = heedful.merge(parts_of(q, k, v, (20,)), return_lse=True)
    first, last = (heedful.backward(q, k[:, at], v[:, at], out, lse, dout) for at in (slice(20), slice(20, None)))
    leaves = leaves_of(call).values()
    dq, dk, _ = torch.autograd.grad(formula(**call)[0], leaves, dout.double())
    assert_near(first.q + last.q, dq, make.dtype)
    assert_near(torch.cat([first.k, last.k], 1), dk, make.dtype)


def test_a_part_that_saw_no_key_may_hold_anything(make):
    out, lse = make.normal(5, 4, 64), make.floats(4, 5)
    parts = [(out * math.nan, torch.full_like(lse, -math.inf)), (out, lse)]
    leaves = [tensor.requires_grad_() for part in parts for tensor in part]
    merged = heedful.merge(parts)
    assert torch.equal(merged, out)
    gradients = torch.autograd.grad(merged.sum(), leaves)
    assert [gradient.unique().tolist() for gradient in gradients] == [[0], [0], [1], [0]]


def test_the_output_may_be_wider_than_the_parts(make):
    half = Maker(make.device, torch.float16)
    parts = [(half.normal(1, 5, 4, 64), torch.zeros(1, 4, 5, device=make.device)) for _ in range(2)]
    out = make.floats(1, 5, 4, 64)
    assert heedful.merge(iter(parts), out=out) is out
    assert_near(out, (parts[0][0].double() + parts[1][0]) / 2)


def test_chunks_of_unequal_size_in_numpy():
    q, k, v = np.zeros((1, 1, 1, 8), np.float32), *np.ones((2, 1, 128, 1, 8), np.float32)
    v[:, 96:] = 0
    out, lse = heedful.merge(parts_of(q, k, v, (96,)), return_lse=True)
    np.testing.assert_allclose([out[0, 0, 0, 0], lse.item()], [0.75, math.log(128)], rtol=1e-6)


BAD = {
    "no parts": (lambda out, lse: [], ValueError, "at least one part"),
    "outputs alone": (lambda out, lse: [out, out], TypeError, "each part must be a pair"),
    "two shapes": (lambda out, lse: [(out, lse), (out[:1], lse)], ValueError, "a part's out has shape [1, 5, 4, 64]"),
    "two dtypes": (lambda out, lse: [(out, lse), (out.half(), lse)], TypeError, "a part's out is f16"),
    "lse's axes": (lambda out, lse: [(out, lse.mT)], ValueError, "a part's lse has shape [2, 5, 4]"),
}


@pytest.mark.parametrize(("parts", "error", "message"), BAD.values(), ids=BAD)
def test_bad_parts(make, parts, error, message):
    with pytest.raises(error) as raised:
        heedful.merge(parts(make.normal(2, 5, 4, 64), make.floats(2, 4, 5)))
    assert message in str(raised.value)
