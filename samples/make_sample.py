"""Saves what one attention layer of SmolLM2 receives and returns: `python samples/make_sample.py`.

Needs torch, transformers and safetensors, and downloads the model.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 15
# A token takes 3,072 bytes in q, k, v and out together, so this many and the header stay under 3,000,000.
TOKENS = 976
OUTPUT = Path(__file__).with_name("smollm2.safetensors")

TEXT = """\
A river does not choose its course all at once. Rain falls on a hillside, and the first drops soak into the soil. When
the soil can hold no more, the water gathers in threads too thin to see from a path, and each thread follows whatever
slope it finds. Two threads meet and become a rill. The rill carries a little sand, the sand scours a groove, and the
groove catches more water in the next storm. In this way a small accident of the ground becomes a valley.

Near its source the river is steep and narrow. It spends its energy on cutting downward, and its bed is full of stones
too large for it to move on an ordinary day. Those stones travel only in floods, a few metres at a time, and lose their
corners as they go. A geologist who picks one up can guess how far it has come from how round it is. Granite lasts for
hundreds of kilometres, limestone for tens, and shale falls to pieces almost as soon as it leaves the cliff.

Lower down, the slope eases and the river begins to wander. Water on the outside of a bend runs faster than water on the
inside, so the outer bank is worn away while the inner bank gains a beach of gravel. The bend grows, and slides slowly
down the valley. Sooner or later its two ends come so close together that one flood cuts through the neck between them.
The river takes the shorter way, silt seals the ends of the old loop, and a curved lake is left behind in the meadow.
From the air, a wide valley shows dozens of these scars, each one marking where the channel used to be.

People have always wanted to know how much water a river carries, and the method is simple. Measure the width of the
channel, sound its depth at regular steps, and time the current at each step. A stream that is 12 metres wide and 2
metres deep, moving at half a metre a second, carries 12 cubic metres every second, or a little over a million in a day.
Repeat the measurement in dry weather and in wet, and note the height of the water on a painted post each time. After a
year the post alone is enough: a table turns the height into the flow, and anyone who walks past can read it.

The table matters most when the water rises. A flood that begins in the hills at midnight may not reach the town until
the following afternoon, and those hours are enough to move cattle, close a bridge, and carry the furniture upstairs.
Before the telegraph, the warning travelled no faster than a horse. Today a gauge reports every fifteen minutes, and a
computer adds the rain that has fallen, the rain that is expected, and the snow that is likely to melt. Even so, the
forecast depends on the old table, and the table goes out of date whenever a flood changes the shape of the bed.

Towns answer floods with walls, and walls have a cost that is easy to overlook. Water that once spread over the meadows
now stays in the channel, where it runs deeper and faster, and it arrives at the next town sooner than it did before.
That town raises its own walls in turn. Meanwhile the silt that used to feed the fields settles on the bed, which climbs
a little every year, until the river flows above the level of the streets. Some countries have begun to move their walls
back, giving the river room in the places where a flood does least harm, so that it is calmer where it would do most.

At last the river reaches the sea, and the current that carried the silt so far comes to a stop. Sand drops first, then
mud, and the finest clay clumps together as soon as it meets salt water. The mouth chokes on its own load and splits in
two, and each branch splits again. If the tides and the waves are weak, the new land grows outward like the foot of a
bird. If they are strong, they sweep the sand along the coast, and build beaches far from the hills where it was made.

None of this is ever finished. The delta sinks under its own weight and needs fresh silt merely to stay where it is. A
dam far upstream, built to light a city, traps that silt in its reservoir, and years later a farmer on the coast finds
salt in the well. The stone that was rounded in the mountains, the lake that was left in the meadow, the painted post by
the bridge and the salt in the well all belong to one system, and a change to any part of it is felt in all the others.

What, then, is a river? It is not the water, which is different every minute, and it is not the channel, which moves
every year. It is closer to a habit: the way that a piece of country has learned to get rid of its rain. The sun lifts
the water from the sea, the wind carries it inland, and one evening it falls on the same hillside as before. The first
drops soak into the soil. When the soil can hold no more, the water gathers in threads too thin to see from a path.
"""


def main() -> None:
    tensors: dict[str, torch.Tensor] = {}

    def attend(
        module: torch.nn.Module, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, None]:
        """Receives bhld tensors after the rotary embedding, with KV heads not yet repeated."""
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        if module.layer_idx == LAYER:
            tensors.update(q=q.contiguous(), k=k.contiguous(), v=v.contiguous(), out=out.contiguous())
        return out.transpose(1, 2), None

    AttentionInterface.register("recorded", attend)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, attn_implementation="recorded")
    paragraphs = (" ".join(paragraph.split()) for paragraph in TEXT.split("\n\n"))
    tokens = AutoTokenizer.from_pretrained(MODEL)("\n\n".join(paragraphs), return_tensors="pt").input_ids
    assert tokens.shape[1] >= TOKENS, f"the text has only {tokens.shape[1]} tokens"
    with torch.inference_mode():
        model(tokens[:, :TOKENS])

    metadata = {
        "heedful_format": "1",
        "layout": "bhld",
        "causal": "true",
        "source": f"layer {LAYER} of {MODEL}; out by PyTorch {torch.__version__} scaled_dot_product_attention",
    }
    save_file(tensors, OUTPUT, metadata)
    print(f"wrote {OUTPUT.name}, {OUTPUT.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
