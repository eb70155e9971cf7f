"""NumPy's arrays."""

import tracemalloc

import numpy as np
import pytest
import torch
from textbook import assert_attention, inputs

import heedful


def arrays(**options):
    return [tensor.numpy() for tensor in inputs(**options)]


def tensors(*arrays):
    return tuple(torch.from_numpy(np.array(array)) for array in arrays)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_arrays_give_arrays(dtype):
    q, k, v = arrays(dtype=dtype)
    out, lse = heedful.attention(q, k, v, causal=np.True_, window=np.array([9, 0]), return_lse=True)
    assert type(out) is type(lse) is np.ndarray
    assert_attention(tensors(out, lse), *tensors(q, k, v), causal=True, window=(9, 0))


def test_bfloat16():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    q, k, v = inputs(dtype=torch.bfloat16)
    out = heedful.attention(*(tensor.view(torch.int16).numpy().view(bfloat16) for tensor in (q, k, v)))
    assert out.dtype == bfloat16
    assert_attention(torch.from_numpy(out.view(np.int16)).view(torch.bfloat16), q, k, v)


VIEWS = {
    "reversed": lambda x: x[::-1, ::-1, ::-1, ::-1],
    "fortran": np.asfortranarray,
    "broadcast": lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "any stride on an axis of one": lambda x: np.lib.stride_tricks.as_strided(x[:1], strides=(3, *x.strides[1:])),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strides(view):
    q, k, v = (view(array) for array in arrays())
    assert_attention(*tensors(heedful.attention(q, k, v), q, k, v))


def test_out_may_be_reversed_and_a_mapped_file(tmp_path):
    q, k, v = arrays()
    out = np.memmap(tmp_path / "out", q.dtype, "w+", shape=q.shape)[:, ::-1]
    assert heedful.attention(q, k, v, out=out) is out
    assert_attention(*tensors(out, q, k, v))


def test_nothing_is_copied():
    q, k, v = (array[:, ::-1] for array in arrays(q_len=512, kv_len=512, batch=1))
    out = np.empty_like(q)
    tracemalloc.start()
    heedful.attention(q, k, v, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < k.nbytes / 4


def test_empty_arrays():
    q, k, v = arrays(q_len=0)
    out, lse = heedful.attention(q, k, v, return_lse=True)
    assert (out.shape, lse.shape) == ((2, 0, 4, 64), (2, 4, 0))


def in_records(x):
    records = np.zeros(x.shape, [("value", x.dtype), ("tag", np.uint8)])
    return records["value"]


UNREADABLE = {
    "float64": (lambda x: x.astype(np.float64), TypeError, "is float64; convert it"),
    "integers": (lambda x: x.view(np.int16), TypeError, "is int16; convert it"),
    "raw bytes": (lambda x: x.view("V2"), TypeError, "V2; convert it"),
    "byte-swapped": (lambda x: x.astype(x.dtype.newbyteorder()), TypeError, "byte order"),
    "unaligned": (lambda x: np.ndarray(x.shape, x.dtype, bytes(x.nbytes + 1), 1), ValueError, "not aligned"),
    "unaligned strides": (in_records, ValueError, "not aligned"),
    "masked": (np.ma.masked_array, TypeError, "masked array"),
    "rank 3": (lambda x: x[0], ValueError, "has 3 axes"),
}


@pytest.mark.parametrize(("make", "error", "message"), UNREADABLE.values(), ids=UNREADABLE)
def test_what_cannot_be_read_in_place_is_refused(make, error, message):
    q, k, v = arrays()
    with pytest.raises(error, match=f"^v.*{message}"):
        heedful.attention(q, k, make(v))


def test_a_read_only_out_is_refused():
    q, k, v = arrays()
    with pytest.raises(ValueError, match=r"^out is read-only"):
        heedful.attention(q, k, v, out=VIEWS["read-only"](q))


def test_a_result_beyond_memory():
    q, k, v = arrays(batch=1, q_len=1, heads=1, kv_heads=1)
    with pytest.raises(MemoryError):
        heedful.attention(np.broadcast_to(q, (1, 2**30, 2**20, 64)), k, v)
