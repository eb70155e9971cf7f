"""Llama, Mistral (a window), Gemma 2 (a soft cap) and gpt-oss (sinks) against their eager attention."""

import copy

import pytest
import torch

from . import scenes, small
from .scenes import PADDINGS, assert_nothing_dense, assert_same, both, padding, run

pytestmark = [pytest.mark.filterwarnings("error:Heedful"), pytest.mark.parametrize("family", small.FAMILIES)]
# The CPU's bfloat16 keeps the GPU's way of comparing tested where there is no GPU.
KINDS = pytest.mark.parametrize("place", ["cpu-f32", "cpu-bf16", pytest.param("cuda-bf16", marks=pytest.mark.cuda)])


def compare(place, model, scene, *arguments):
    if place == "cpu-f32":
        assert_same(*both(model, scene, *arguments))
        return
    # Against float32 on the same weights, we may be twice as far off as eager attention in bfloat16 is.
    exact = run(model.bfloat16().float(), "eager", scene, *arguments)
    model = model.to(place.split("-")[0], torch.bfloat16)
    ours, eager = ((result.float().cpu() - exact).norm() for result in both(model, scene, *arguments))
    assert ours <= 2 * eager
    assert eager <= 0.1 * exact.norm(), "so wide a bound would show nothing"


@KINDS
@pytest.mark.parametrize("kind", PADDINGS)
def test_padded_batch(family, place, kind, calls):
    compare(place, small.build(family), scenes.whole, small.tokens(150), padding(kind, 150))
    assert len(calls) == small.LAYERS
    assert_nothing_dense(calls)
    assert any(call.get("window") == (5, 0) for call in calls) == (family != "llama")
    assert all(("softcap" in call, "sinks" in call) == (family == "gemma2", family == "gpt_oss") for call in calls)


@KINDS
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("kind", ["left", "right"])
def test_caches(family, place, static, kind, calls):
    compare(place, small.build(family), scenes.in_steps, small.tokens(), padding(kind, 14), static)
    assert len(calls) == 5 * small.LAYERS
    assert_nothing_dense(calls)
    assert not static or any("kv_lengths" in call for call in calls)


@KINDS
def test_packed_documents(family, place, calls):
    compare(place, small.build(family), scenes.packed, small.tokens())
    assert [call["cu_seqlens_q"].tolist() for call in calls] == [[0, 3, 13, 14, 23, 28]] * small.LAYERS
    assert not any("mask" in call for call in calls)


def gradients(model, ids, mask):
    ids, mask = ids.to(model.device), None if mask is None else mask.to(model.device)
    with torch.enable_grad():
        logits = scenes.packed(model, ids) if mask is None else scenes.whole(model, ids, mask)
        loss = logits.float().logsumexp(-1).sum()
        wanted = [parameter for name, parameter in model.named_parameters() if "self_attn" in name]
        return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, wanted)])


@KINDS
@pytest.mark.parametrize("kind", ["left", "right", "holes", "packed"])
def test_gradients(family, place, kind, calls):
    compare(place, small.build(family), gradients, small.tokens(), None if kind == "packed" else padding(kind, 14))
    assert len(calls) == small.LAYERS


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_greedy_tokens(family, cache, calls):
    ours, eager = both(small.build(family), scenes.greedy, small.tokens(4), padding("left", 4), cache)
    assert ours.tolist() == eager.tolist()
    assert len(calls) == 6 * small.LAYERS
    assert_nothing_dense(calls)


def test_twenty_training_steps_follow_the_eager_loss(family, calls):
    start, ids, mask = small.build(family).train(), small.tokens(), padding("right", 14)
    labels = ids.masked_fill(mask == 0, -100)

    def losses(implementation):
        model = copy.deepcopy(start)
        model.set_attn_implementation(implementation)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.02)
        for _ in range(20):
            optimiser.zero_grad()
            loss = model(ids, attention_mask=mask, labels=labels).loss
            loss.backward()
            optimiser.step()
            yield loss.item()

    ours, eager = list(losses("heedful")), list(losses("eager"))
    assert len(calls) == 20 * small.LAYERS
    assert eager[-1] < 0.7 * eager[0]
    assert ours == pytest.approx(eager, rel=1e-4)
