#!/usr/bin/env python3
"""Times a Llama-shaped model's prefill and training step, with SDPA and with Heedful.

    python bench/model.py [--tokens 8192] [--layers 4] [--heads 32] [--device cuda] [--json FILE]

The layers are those of Llama 3 8B in transformers, with random weights, in bf16. Nothing is downloaded. The vocabulary
is cut down as the layers are, so that the head keeps its share of the work. Prefill fills a cache and gives the last
token's logits; a training step is forward, loss and backward, with no optimiser. Both are timed by the clock, until
the device is idle. The two take turns on one model, each round starting with the other, and the medians are compared.
"""

import argparse
import json
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import heedful.transformers  # noqa: F401

ROUNDS = 20
CANDIDATES = ("sdpa", "heedful")
# Relative L2. Rounding to bf16 in every layer gives a few per cent, and a wrong mask about 1.
AGREEMENT = 0.1


def build(layers: int, heads: int, tokens: int, device: str) -> Any:
    config = LlamaConfig(
        hidden_size=128 * heads,
        intermediate_size=448 * heads,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        num_hidden_layers=layers,
        vocab_size=4096 * layers,
        max_position_embeddings=tokens,
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def prefill(model: Any, ids: torch.Tensor) -> Any:
    with torch.no_grad():
        return model.eval()(ids, use_cache=True, logits_to_keep=1).logits


def training_step(model: Any, ids: torch.Tensor) -> Any:
    model.zero_grad()
    model.train()(ids, labels=ids, use_cache=False).loss.backward()
    return model.model.layers[0].self_attn.k_proj.weight.grad


def measure(step: Callable[[Any, torch.Tensor], Any], model: Any, ids: torch.Tensor) -> dict[str, float]:
    def run(name: str) -> tuple[Any, float]:
        model.set_attn_implementation(name)
        device = torch.get_device_module(ids.device)
        device.synchronize()
        start = time.perf_counter()
        result = step(model, ids)
        device.synchronize()
        return result, 1e3 * (time.perf_counter() - start)

    expected, got = (run(name)[0].float() for name in CANDIDATES)
    difference = float((got - expected).norm() / expected.norm())
    if not difference <= AGREEMENT:
        raise SystemExit(f"{step.__name__}: the results differ by {difference:.3f}, so nothing was timed")

    times: dict[str, list[float]] = {name: [] for name in CANDIDATES}
    for turn in range(ROUNDS):
        for name in CANDIDATES[:: -1 if turn % 2 else 1]:
            times[name].append(run(name)[1])
    return {name: statistics.median(values) for name, values in times.items()} | {"difference": difference}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--heads", type=int, default=32, choices=(4, 8, 16, 32, 64), help="the widths follow it")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    on_gpu = torch.device(args.device).type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("there is no GPU; try --device cpu --heads 4 --layers 1 --tokens 8")
    # Falling back would time PyTorch against itself.
    warnings.filterwarnings("error", "Heedful")

    torch.manual_seed(0)
    model = build(args.layers, args.heads, args.tokens, args.device)
    ids = torch.randint(model.config.vocab_size, (1, args.tokens), device=args.device)
    where = torch.cuda.get_device_name(args.device) if on_gpu else args.device
    print(f"torch {torch.__version__}, {where}, {args.layers} layers, {args.heads} heads, {args.tokens} tokens")
    rows = {}
    for step in (prefill, training_step):
        row = rows[step.__name__] = measure(step, model, ids)
        print(
            f"{step.__name__:14} sdpa {row['sdpa']:7.2f} ms  heedful {row['heedful']:7.2f} ms  "
            f"sdpa/heedful {row['sdpa'] / row['heedful']:.3f}  results differ by {row['difference']:.3f}",
            flush=True,
        )
    if args.json:
        args.json.write_text(json.dumps({"device": where, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
