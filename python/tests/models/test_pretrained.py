"""Published models against their eager attention, in float32 on the CPU. They are downloaded: about 1.8 GB."""

import functools

import pytest
import torch
import transformers
from conftest import FULL

from . import scenes
from .scenes import assert_nothing_dense, assert_same, both, padding

pytestmark = [
    pytest.mark.skipif(not FULL, reason="real models are downloaded only by HEEDFUL_FULL=1"),
    pytest.mark.filterwarnings("error:Heedful"),
]

TEXTS = [
    "The river rose in the night, and by morning the lower fields were under a foot of brown water.",
    "To make bread you need flour, water, salt and yeast, and above all a good deal of patience.",
]
LENGTH = 14
SIDES = pytest.mark.parametrize("side", ["left", "right"])


@functools.lru_cache(maxsize=1)
def load(kind, name):
    return getattr(transformers, kind).from_pretrained(name, attn_implementation="heedful", dtype=torch.float32)


def encode(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return torch.tensor([row[:LENGTH] for row in tokenizer(TEXTS).input_ids])


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def decoder(request):
    return load("AutoModelForCausalLM", request.param), encode(request.param)


@SIDES
def test_decoder_padded(decoder, side, calls):
    model, ids = decoder
    assert_same(*both(model, scenes.whole, ids, padding(side, LENGTH)))
    assert len(calls) == model.config.num_hidden_layers
    assert not any("mask" in call for call in calls)


@SIDES
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_decoder_caches(decoder, side, static, calls):
    model, ids = decoder
    assert_same(*both(model, scenes.in_steps, ids, padding(side, LENGTH), static))
    assert len(calls) == 5 * model.config.num_hidden_layers
    assert_nothing_dense(calls)


def test_decoder_packed(decoder, calls):
    model, ids = decoder
    assert_same(*both(model, scenes.packed, ids))
    assert ["cu_seqlens_q" in call for call in calls] == [True] * model.config.num_hidden_layers


@SIDES
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_decoder_greedy(decoder, side, cache, calls):
    model, ids = decoder
    ours, eager = both(model, scenes.greedy, ids, padding(side, LENGTH), cache)
    assert ours.tolist() == eager.tolist()
    assert len(calls) == 6 * model.config.num_hidden_layers


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_sliding_cache(cache, calls):
    """None of these models has a window, but Mistral is Llama with one, and takes SmolLM2's weights."""
    name = "HuggingFaceTB/SmolLM2-135M"
    settings = transformers.AutoConfig.from_pretrained(name).to_dict()
    config = transformers.MistralConfig.from_dict({**settings, "model_type": "mistral", "sliding_window": 6})
    model = transformers.MistralForCausalLM.from_pretrained(name, config=config, dtype=torch.float32)
    ids, mask = encode(name), padding("left", LENGTH)
    assert_same(*both(model, scenes.in_steps, ids, mask, cache == "static"))
    ours, eager = both(model, scenes.greedy, ids, mask, cache)
    assert ours.tolist() == eager.tolist()
    assert [call["window"] for call in calls] == [(5, 0)] * 11 * config.num_hidden_layers


@SIDES
def test_bert(side, calls):
    name = "google-bert/bert-base-uncased"
    assert_same(*both(load("AutoModelForMaskedLM", name), scenes.whole, encode(name), padding(side, LENGTH)))
    assert [{"left": "left_padding", "right": "kv_lengths"}[side] in call for call in calls] == [True] * 12


def test_vit(calls):
    model, image = load("AutoModelForImageClassification", "google/vit-base-patch16-224"), torch.randn(1, 3, 224, 224)
    assert_same(*both(model, lambda model: model(image).logits))
    assert len(calls) == 12


@SIDES
def test_t5(side, calls):
    name = "google-t5/t5-small"
    ids, mask = encode(name), padding(side, LENGTH)

    def logits(model):
        output = model(ids, attention_mask=mask, decoder_input_ids=ids.flip(0), decoder_attention_mask=mask)
        return output.logits[mask.bool()]

    assert_same(*both(load("AutoModelForSeq2SeqLM", name), logits))
    assert ["bias" in call for call in calls] == [True] * 18
    assert_nothing_dense(calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_t5_greedy(cache, calls):
    name = "google-t5/t5-small"
    ours, eager = both(
        load("AutoModelForSeq2SeqLM", name), scenes.greedy, encode(name), padding("right", LENGTH), cache
    )
    assert ours.tolist() == eager.tolist()
    assert len(calls) == 6 + 6 * 12
