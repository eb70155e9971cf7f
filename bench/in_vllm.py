"""Tokens a second in a whole vLLM engine on a Hopper GPU, with Heedful and with FlashAttention-3, under CUDA graphs.

    python bench/in_vllm.py [FOLDER] [--options '{"kv_cache_dtype": "fp8"}']

FOLDER holds a model that is already downloaded, since the engines have no network. With none, a few layers of
Llama-3-8B's shape get weights from a seed. The status is 1 if Heedful's engine chooses a token that is neither
transformers' greedy one nor nearly tied with it.
"""

import argparse
import fcntl
import json
import multiprocessing
import os
import random
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import transformers

from timing import Method

T = TypeVar("T")


class Workload(NamedTuple):
    """Prompts have from half of `longest` tokens, and each gets `new` more."""

    sequences: int
    longest: int
    new: int

    def prompts(self, vocabulary: int) -> list[list[int]]:
        draw = random.Random(0)
        lengths = [draw.randint(self.longest // 2, self.longest) for _ in range(self.sequences)]
        return [draw.choices(range(vocabulary // 2), k=length) for length in lengths]


BACKENDS: dict[str, dict[str, Any]] = {
    "FlashAttention-3": {"backend": "FLASH_ATTN", "flash_attn_version": 3},
    "Heedful": {"backend": "CUSTOM"},
}
WORKLOADS = {
    "one sequence": Workload(1, 1024, 64),
    "a few": Workload(8, 2048, 64),
    "chat": Workload(128, 512, 48),
    "long prompts": Workload(8, 7680, 48),
}
# The sequences do not fill a graph, and their prompts take more than one step.
CHECKED = Workload(13, 1200, 32)
# How much less likely, in nats, transformers may find a token than its own. bf16 logits near 16 are an eighth apart.
NEAR_TIE = 0.25
LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 8192,
}
# Each matrix keeps the size of its input, times this. Attention is then sharp, and makes most of the residual stream.
GAINS = {"q_proj": 2.0, "down_proj": 0.25}
OPTIONS = {
    "dtype": "bfloat16",
    "max_model_len": 8192,
    "max_num_seqs": 128,
    "max_num_batched_tokens": 8192,
    # The two engines share the card.
    "kv_cache_memory_bytes": 2 << 30,
    "gpu_memory_utilization": 0.1,
    "enable_prefix_caching": False,
    "skip_tokenizer_init": True,
    "compilation_config": {"cudagraph_mode": "FULL_AND_PIECEWISE", "cudagraph_capture_sizes": [1, 8, 16, 128]},
}
ISOLATED = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
SIOCSIFFLAGS, IFF_UP = 0x8914, 1

# The engine of this process.
llm: Any = None


def isolate() -> None:
    """An engine listens on every address, so this program starts again in a network that has only loopback."""
    if "IN_OWN_NETWORK" not in os.environ:
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], os.environ | ISOLATED | {"IN_OWN_NETWORK": "1"})
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


@torch.no_grad()
def save_seeded(config: Any, folder: Path) -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.normal_(std=GAINS.get(name.split(".")[-2], 1.0) / weight.shape[1] ** 0.5)
    model.get_input_embeddings().weight.normal_(std=0.25)
    model.save_pretrained(folder)


def start(folder: Path, options: dict[str, Any]) -> None:
    from vllm import LLM

    global llm
    llm = LLM(str(folder), **options)
    if not llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs():
        raise RuntimeError("vLLM has turned full CUDA graphs off")


def generate(prompts: list[list[int]], new: int) -> tuple[list[list[int]], float]:
    """The greedy tokens, and the seconds that they took."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
    began = time.perf_counter()
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    seconds = time.perf_counter() - began
    return [list(result.outputs[0].token_ids) for result in results], seconds


class Engine:
    """vLLM, in a process of its own. It starts at once, and a call waits until it has."""

    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.started = self.process.submit(start, folder, options)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        self.started.result()
        return self.process.submit(function, *arguments).result()


def seconds_of(step: Callable[[], Any]) -> list[float]:
    return [step()[1]]


def speeds(engines: dict[str, Engine], workload: Workload, vocabulary: int, method: Method) -> dict[str, float]:
    steps = {
        name: partial(engine.call, generate, workload.prompts(vocabulary), workload.new)
        for name, engine in engines.items()
    }
    # The first run compiles kernels.
    for step in steps.values():
        step()
    return {name: workload.sequences * workload.new / seconds for name, seconds in method.race(steps).items()}


def reference(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", device_map="cuda"
    )


@torch.no_grad()
def gaps(model: Any, prompts: list[list[int]], answers: list[list[int]]) -> torch.Tensor:
    """For each new token, how much less likely it is than the one that `model` chooses after the same tokens."""
    found = []
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = torch.tensor([prompt + answer], device=model.device)
        logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=len(answer)).logits[0]
        found.append(logits.amax(1) - logits.gather(1, tokens[0, len(prompt) :, None])[:, 0])
    return torch.cat(found).cpu()


def summary(gaps: torch.Tensor) -> str:
    return f"{int((gaps == 0).sum())} of {len(gaps)} tokens are transformers', and the widest gap is {gaps.max():.3f}"


def compare(folder: Path, options: dict[str, Any], rounds: int) -> int:
    vocabulary = transformers.AutoConfig.from_pretrained(folder).get_text_config().vocab_size
    engines = {name: Engine(folder, options | {"attention_config": config}) for name, config in BACKENDS.items()}
    prompts = CHECKED.prompts(vocabulary)
    answers = {name: engine.call(generate, prompts, CHECKED.new)[0] for name, engine in engines.items()}

    print(f"{'new tokens a second':20} {'FlashAttention-3':>16} {'Heedful':>10} {'ratio':>6}")
    for name, workload in WORKLOADS.items():
        peer, own = speeds(engines, workload, vocabulary, Method(seconds_of, rounds)).values()
        print(f"{name:20} {peer:16.0f} {own:10.0f} {own / peer:6.3f}")
    for engine in engines.values():
        engine.process.shutdown()

    model = reference(folder)
    found = {name: gaps(model, prompts, answer) for name, answer in answers.items()}
    for name, each in found.items():
        print(f"{name}: {summary(each)} nats, where {NEAR_TIE} is allowed")
    # This shows that the check can fail: the start of a prompt reaches the new tokens only through attention.
    altered = [prompt[:16][::-1] + prompt[16:] for prompt in prompts]
    print(f"If each prompt's first 16 tokens are reversed: {summary(gaps(model, altered, answers['Heedful']))}")
    return int(not found["Heedful"].max() <= NEAR_TIE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments for vllm.LLM, as JSON")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    isolate()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.folder is None:
            save_seeded(transformers.LlamaConfig(**LLAMA), Path(scratch))
        return compare(arguments.folder or Path(scratch), OPTIONS | arguments.options, arguments.rounds)


if __name__ == "__main__":
    sys.exit(main())
