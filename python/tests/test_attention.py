"""What `heedful.attention` computes, on PyTorch tensors."""

import math

import pytest
import torch
from textbook import assert_attention, exact, inputs

import heedful

OPTIONS = [
    {},
    {"causal": True},
    {"causal": True, "anchor": "top-left"},
    {"causal": True, "window": (9, 4)},
    {"window": (5, 3)},
    {"window": (0, 0)},
    {"window": (7, None), "anchor": "top-left"},
    {"window": (None, 2)},
    {"scale": 0.0},
    {"scale": -0.2},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(device, options):
    for q_len, kv_len in [(37, 150), (150, 37)]:
        q, k, v = inputs(q_len=q_len, kv_len=kv_len, device=device)
        assert_attention(heedful.attention(q, k, v, return_lse=True, **options), q, k, v, **options)


def test_dtypes(kind):
    q, k, v = inputs(**kind)
    assert_attention(heedful.attention(q, k, v), q, k, v)


def test_a_window_beyond_any_length_is_no_limit():
    q, k, v = inputs()
    assert_attention(heedful.attention(q, k, v, window=[2**63, 10**30]), q, k, v)


def test_values_of_another_width():
    q, k, v = inputs()
    assert_attention(heedful.attention(q, k, v[..., :24]), q, k, v[..., :24])


def test_heads_may_come_before_length(device):
    q, k, v = inputs(device=device)
    bhld = [tensor.transpose(1, 2).contiguous() for tensor in (q, k, v)]
    out, lse = heedful.attention(*bhld, layout="bhld", causal=True, return_lse=True)
    assert out.is_contiguous()
    assert_attention((out.transpose(1, 2), lse), q, k, v, causal=True)


VIEWS = {
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "channels outermost": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "offset by one element": lambda x: torch.cat([x.new_full((1,), math.nan), x.flatten()])[1:].view(x.shape),
    "odd row pitch": lambda x: torch.nn.functional.pad(x, (1, 2), value=math.nan)[..., 1:-2],
    "part of a longer cache": lambda x: torch.cat([x, torch.full_like(x, math.nan)], 1)[:, : x.shape[1]],
    "every other channel": lambda x: torch.stack([x, torch.full_like(x, math.nan)], -1)[..., 0],
    "broadcast batch": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strides_and_offsets(device, view):
    q, k, v = (view(tensor) for tensor in inputs(device=device))
    assert_attention(heedful.attention(q, k, v), q, k, v)


@pytest.mark.parametrize("name", [name for name in VIEWS if "broadcast" not in name])
def test_out_is_written_in_place_and_nothing_round_it(device, name):
    q, k, v = inputs(device=device)
    out = VIEWS[name](torch.full_like(q, math.nan))
    assert heedful.attention(q, k, v, out=out) is out
    assert_attention(out, q, k, v)
    storage = q.new_empty(0).set_(out.untyped_storage())
    assert storage.isnan().sum() == storage.numel() - out.numel()


def test_inputs_and_output_may_be_slices_of_one_buffer(device):
    q, k, v, out = torch.randn(2, 40, 4, 3, 64, device=device).half().unbind(2)
    assert_attention(heedful.attention(q, k, v, out=out), q, k, v)


@pytest.mark.parametrize("empty", ["batch", "q_len", "heads"])
def test_no_rows(device, empty):
    q, k, v = inputs(**{empty: 0}, device=device)
    out, lse = heedful.attention(q, k, v, return_lse=True)
    assert (out.shape, lse.shape) == (q.shape, (q.shape[0], q.shape[2], q.shape[1]))


def test_no_keys(device):
    q, k, v = inputs(kv_len=0, device=device)
    out, lse = heedful.attention(q, k, v, out=torch.full_like(q, math.nan), return_lse=True)
    assert (out == 0).all()
    assert (lse == -math.inf).all()


def test_a_device_may_be_named(device):
    q, k, v = inputs(device=device)
    for name in (device, q.device, str(q.device)):
        assert torch.equal(heedful.attention(q, k, v, device=name), heedful.attention(q, k, v))


def test_the_reference_is_the_exact_result_rounded():
    q, k, v = inputs(dtype=torch.float32)
    out = heedful.attention(q, k, v, causal=True, device="reference")
    torch.testing.assert_close(out.double(), exact(q, k, v, causal=True)[0], rtol=2**-24, atol=1e-14)


def test_results_ignore_the_default_device_and_dtype():
    q, k, v = inputs()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            result = heedful.attention(q, k, v, return_lse=True)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_attention(result, q, k, v)
