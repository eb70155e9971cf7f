"""`heedful.argmax` and `heedful.argmin`, against NumPy's."""

import numpy as np
import pytest
import torch
from test_dlpack import Foreign

import heedful


@pytest.fixture(params=["argmax", "argmin"])
def name(request):
    return request.param


def tied(*shape):
    """Whole numbers with many ties, and a few NaNs."""
    values = torch.randint(-3, 4, shape).float()
    return values.masked_fill(torch.rand(shape) < 0.02, torch.nan)


def assert_as_numpy(name, values):
    plain = values.detach().float().cpu().numpy()
    for axis in [None, *range(-values.ndim, values.ndim)]:
        found = getattr(heedful, name)(values, axis)
        assert (found.dtype, found.device) == (torch.int64, values.device)
        np.testing.assert_array_equal(found.cpu().numpy(), getattr(np, name)(plain, axis), strict=True)


@pytest.mark.parametrize("shape", [(), (1,), (70,), (3, 40), (2, 1, 5), (2, 3, 2, 3, 2, 3)])
def test_every_axis_of_any_rank(name, kind, shape):
    assert_as_numpy(name, tied(*shape).to(**kind))


def test_any_strides(name, device):
    values = tied(3, 4, 3, 4, 3, 4).to(device)
    assert_as_numpy(name, values.permute(5, 4, 3, 2, 1, 0))
    assert_as_numpy(name, values[1:, ::2, :2, 1:, ::2, 1:])
    assert_as_numpy(name, values[0, 0, 0, :, 0, :1].expand(2, 4, 5))


def test_numpy_arrays_also_backwards(name):
    values = tied(3, 4, 3, 4, 3).numpy()[::-1, :, ::-1, :, ::-2]
    for axis in [None, 0, 2, -1]:
        found = getattr(heedful, name)(values, axis=axis)
        assert type(found) is np.ndarray
        np.testing.assert_array_equal(found, getattr(np, name)(values, axis), strict=True)


def test_dlpack_arrays(name):
    for values, axis in [(tied(3, 9), 1), (tied(3, 9), None), (tied(), None), (tied(0, 2), 1)]:
        found = getattr(heedful, name)(Foreign(values), axis)
        assert found.hidden.dtype == torch.int64
        assert found.hidden.tolist() == getattr(np, name)(values.numpy(), axis).tolist()


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_a_scalar_gives_zero(name, axis):
    found = getattr(heedful, name)(np.array(np.nan, np.float16), axis)
    assert (found.shape, found.item()) == ((), 0)


def test_only_the_searched_axis_must_not_be_empty(name, device):
    search, empty = getattr(heedful, name), torch.empty(2, 0, 3, device=device)
    assert (search(empty, 0).shape, search(empty, 2).shape) == ((0, 3), (2, 0))
    with pytest.raises(ValueError, match="axis 1 is empty"):
        search(empty, -2)
    with pytest.raises(ValueError, match="values is empty"):
        search(empty)


def test_indices_need_no_gradient(name):
    assert_as_numpy(name, tied(4, 5).requires_grad_())


def test_bad_arguments(name):
    search = getattr(heedful, name)
    for axis in (2, -3):
        with pytest.raises(ValueError, match=f"no axis {axis} in a tensor of rank 2"):
            search(torch.ones(2, 2), axis)
    with pytest.raises(ValueError, match="outside the supported range"):
        search(torch.ones(1).expand(2**31))
    with pytest.raises(TypeError, match="values is int64"):
        search(np.arange(3, dtype=np.int64))
    with pytest.raises(TypeError, match="values has the type list"):
        search([1.0])
