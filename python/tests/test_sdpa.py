"""The drop-in for PyTorch's attention, against the original in float64."""

import contextlib
import inspect
import math

import numpy as np
import pytest
import torch
from conftest import slow
from formula import assert_gradients, assert_near
from recorder import Recorder
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as original

import heedful
from heedful.compat.sdpa import scaled_dot_product_attention as drop_in

pytestmark = pytest.mark.usefixtures("strict")


def exact(*tensors, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return original(*(x.double() if x.is_floating_point() else x for x in tensors), **options)


def tensors_of(make, q, k, v=None, v_head_dim=64):
    """With these axes before their lengths, which are 19 and 23."""
    return [make.normal(*q, 19, 64), make.normal(*k, 23, 64), make.normal(*(k if v is None else v), 23, v_head_dim)]


def assert_like_the_original(make, tensors, **options):
    """Without gradients, which is another path, and with."""
    assert_near(drop_in(*tensors, **options), exact(*tensors, **options), make.dtype)
    leaves = {index: x.requires_grad_() for index, x in enumerate(tensors) if x.is_floating_point()}
    out, expected = drop_in(*tensors, **options), exact(*tensors, **options)
    assert out.dtype == make.dtype
    assert_near(out, expected, make.dtype)
    assert_gradients([out], [expected], leaves, make.dtype)


def test_the_signature_is_the_originals():
    ours = inspect.signature(drop_in).parameters.values()
    theirs = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    assert [(each.name, each.kind is each.KEYWORD_ONLY, each.default) for each in ours] == [
        (each.name, each.kwarg_only, each.default_value if each.has_default_value() else inspect.Parameter.empty)
        for each in theirs
    ]


AXES = {
    "plain": ((2, 4), (2, 4)),
    "no heads": ((), ()),
    "no batch": ((3,), (3,)),
    "three batch axes": ((2, 1, 3, 2), (2, 1, 3, 2)),
    "one kv head": ((2, 4), (2, 1)),
    "one query head": ((2, 1), (2, 4)),
    "shared keys": ((2, 4), (1, 4)),
    "shared queries": ((4,), (2, 4)),
    "each broadcasts the others": ((2, 1, 4), (3, 1), (1, 1, 4)),
    "only v has a batch": ((), (), (2, 3)),
}
GROUPED_AXES = {
    "groups": ((2, 6), (2, 2)),
    "groups, no batch": ((6,), (3,)),
    "groups, two batch axes": ((2, 3, 4), (3, 2)),
    "k and v grouped apart": ((2, 6), (2, 2), (2, 3)),
}


@pytest.mark.parametrize("name", AXES | GROUPED_AXES)
def test_broadcasting(make, name):
    tensors = tensors_of(make, *(AXES | GROUPED_AXES)[name])
    assert_like_the_original(make, tensors, is_causal=True, enable_gqa=name in GROUPED_AXES)


@pytest.mark.parametrize("scale", [0.3, 1, 0.0, torch.tensor(0.25), np.float32(0.25)], ids=repr)
def test_scale_and_narrow_values(make, scale):
    q, k, v = tensors_of(make, (2, 2), (2, 2), v_head_dim=32)
    assert_near(drop_in(q / 4, k, v, scale=scale), exact(q / 4, k, v, scale=float(scale)), make.dtype)


MASKS = [
    ((2, 4), (19, 23)),
    ((2, 4), (4, 19, 23)),
    ((2, 4), (2, 1, 1, 23)),
    ((3,), (3, 19, 23)),
    ((), (1, 23)),
    ((2, 3, 2), (2, 19, 23)),
    ((2, 3, 2), (2, 1, 1, 19, 23)),
    ((2, 3, 2), (3, 2, 1, 23)),
]


@pytest.mark.parametrize(("axes", "shape"), MASKS, ids=str)
@pytest.mark.parametrize("kind", ["bool", "like q", "float32"])
def test_masks_and_biases(make, axes, shape, kind):
    mask = {"bool": make.floats(*shape) > -0.5, "like q": make.normal(*shape), "float32": make.floats(*shape)}[kind]
    assert_like_the_original(make, [*tensors_of(make, axes, axes), mask])


@pytest.mark.parametrize("hidden", [False, -math.inf])
def test_a_query_that_sees_no_key_gives_zeros(make, hidden):
    mask = make.normal(19, 23) if hidden else make.floats(19, 23) > 0
    mask[3] = hidden
    tensors = [*tensors_of(make, (2, 2), (2, 2)), mask]
    assert not drop_in(*tensors)[:, :, 3].any()
    assert_like_the_original(make, tensors)


def test_a_mask_beside_is_causal_hides_what_either_does(make):
    tensors, mask = tensors_of(make, (2, 2), (2, 2)), make.floats(19, 23) > -1
    assert_near(drop_in(*tensors, mask, 0.0, True), exact(*tensors, mask.tril()), make.dtype)


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 4)])
def test_causal_bias_objects(make, bias, diagonal):
    tensors, mask = tensors_of(make, (2, 4), (2, 2)), make.floats(19, 23).isfinite().tril(diagonal)
    assert_near(drop_in(*tensors, bias(19, 23), enable_gqa=True), exact(*tensors, mask, enable_gqa=True), make.dtype)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("v_head_dim", [64, 32])
def test_heads_that_were_split_by_a_view_are_joined_by_one(make, needs_gradient, v_head_dim):
    q, k, v = make.normal(2, 19, 3, 4, 64).requires_grad_(needs_gradient).permute(2, 0, 3, 1, 4)
    out = drop_in(q, k, v[..., :v_head_dim])
    assert out.transpose(1, 2).is_contiguous()
    assert_near(out, exact(q, k, v[..., :v_head_dim]), make.dtype)
    assert drop_in(q.contiguous(), k, v).is_contiguous()


@pytest.mark.parametrize("shapes", [((0, 2, 3), (0, 2, 5)), ((2, 2, 0), (2, 2, 5)), ((2, 3), (2, 0))], ids=str)
def test_empty_axes(make, shapes):
    q, k = (make.normal(*shape, 64) for shape in shapes)
    assert torch.equal(drop_in(q, k, k), torch.zeros_like(q))


def test_dropout_drops_that_share_and_scales_the_rest(make):
    zeros, identity = make.normal(2, 4, 64, 64) * 0, torch.eye(64, device=make.device, dtype=make.dtype)
    weights = drop_in(zeros, zeros, identity, dropout_p=0.75)
    assert weights.unique().tolist() == pytest.approx([0, 4 / 64])
    assert abs((weights == 0).float().mean() - 0.75) < 0.02


def test_numpy_arrays():
    q, k, v, bias = torch.randn(2, 1, 4, 5, 8), torch.randn(3, 2, 7, 8), torch.randn(1, 7, 8), torch.randn(3, 1, 5, 7)
    out = drop_in(q.numpy(), k.numpy(), v.numpy(), bias.numpy(), enable_gqa=True)
    assert_near(torch.from_numpy(out), exact(q, k, v, bias, enable_gqa=True))


WRONG = {
    "groups unasked": (lambda q: drop_in(q, q[:, :2], q[:, :2]), ValueError, "with enable_gqa divide"),
    "uneven groups": (lambda q: drop_in(q, q[:, :3], q[:, :3], enable_gqa=True), ValueError, "heads"),
    "batches": (lambda q: drop_in(q, q[:2], q[:2]), ValueError, "batch axes must be equal"),
    "a vector": (lambda q: drop_in(q[0, 0, 0], q, q), ValueError, "at least 2 axes"),
    "a scalar": (lambda q: drop_in(q, q.sum(), q.sum()), ValueError, "at least 2 axes"),
    "no key": (lambda q: drop_in(q, None, q), TypeError, "key has the type NoneType"),
    "dtypes": (lambda q: drop_in(q, q.half(), q), TypeError, "f16"),
    "integer mask": (lambda q: drop_in(q, q, q, q[..., :5].int()), TypeError, "attn_mask is torch.int32"),
    "wider mask": (lambda q: drop_in(q[0], q[0], q[0], q[..., :5]), ValueError, "attn_mask has the batch axes"),
    "short mask": (lambda q: drop_in(q, q, q, q[..., :4] > 0), ValueError, "mask"),
    "bias and causal": (lambda q: drop_in(q, q, q, causal_upper_left(5, 5), 0, True), ValueError, "only one"),
    "bias of other lengths": (lambda q: drop_in(q, q, q, causal_lower_right(4, 5)), ValueError, r"one for \(5, 5\)"),
    "dropout": (lambda q: drop_in(q, q, q, dropout_p=2), ValueError, "probability"),
    "learnt scale": (lambda q: drop_in(q, q, q, scale=q.sum().requires_grad_()), TypeError, "scale"),
}


@pytest.mark.parametrize(("call", "error", "message"), WRONG.values(), ids=WRONG)
def test_what_is_wrong_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.randn(3, 4, 5, 8))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, slow])])
@pytest.mark.hardware
def test_the_doctor_finds_nothing(device):
    report = heedful.doctor(drop_in, contract="sdpa", arrays="torch" if device == "cpu" else "torch:cuda", dtype="bf16")
    assert report.verdict == "correct", str(report)


@pytest.mark.parametrize("is_watched", [False, True])
def test_a_models_transposed_inputs_get_their_layout_back_and_two_derivatives(is_watched):
    def derivatives(attend):
        torch.manual_seed(0)
        inputs = [torch.randn(2, length, 3, 16).transpose(1, 2).requires_grad_() for length in (5, 7, 7)]
        dout = torch.randn(2, 3, 5, 16)
        out = attend(*inputs, is_causal=True)
        first = torch.autograd.grad(out, inputs, dout, retain_graph=True)
        dq = torch.autograd.grad(out, inputs[0], dout, create_graph=True)[0]
        return out, *first, *torch.autograd.grad(dq.square().sum(), inputs)

    with Recorder() if is_watched else contextlib.nullcontext():
        ours = derivatives(drop_in)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(ours, derivatives(original), atol=1e-4, rtol=1e-4)
    assert all(each.transpose(1, 2).is_contiguous() for each in ours[:4])
