"""Real vLLM engines on the CPU, against transformers. scripts/test-vllm runs this, since no other test needs vLLM."""

import contextlib
import os
import socket

import pytest
import torch
import transformers

assert [name for _, name in socket.if_nameindex()] == ["lo"], (
    "an engine listens on all addresses; use scripts/test-vllm"
)

from vllm import LLM, SamplingParams  # noqa: E402
from vllm.distributed import cleanup_dist_env_and_memory  # noqa: E402
from vllm.v1.attention.backends.mla.prefill.registry import (  # noqa: E402
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)

from heedful.vllm._latent import LatentStep  # noqa: E402
from heedful.vllm._step import Step  # noqa: E402

SMALL = {"vocab_size": 200, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.3}
LLAMA = SMALL | {"intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}


@contextlib.contextmanager
def engine(model, **options):
    defaults = {"dtype": "float32", "max_model_len": 512, "max_num_batched_tokens": 48, "max_num_seqs": 8}
    llm = LLM(
        str(model),
        attention_backend="CUSTOM",
        enforce_eager=True,
        skip_tokenizer_init=True,
        block_size=16,
        kv_cache_memory_bytes=64 << 20,
        compilation_config={"custom_ops": ["none"]},
        **defaults | options,
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


@pytest.fixture
def steps(monkeypatch):
    """For each batch that reaches Heedful: each sequence's cached and new tokens, and the prefix of a cascade."""
    seen, of = [], Step.of

    def record(*arguments):
        step = of(*arguments)
        new = step.query_start_loc.diff()
        seen.append((list(zip((step.seq_lens - new).tolist(), new.tolist(), strict=True)), step.common_prefix_len))
        return step

    monkeypatch.setattr(Step, "of", record)
    return seen


@pytest.fixture(autouse=True)
def sampler_without_triton(monkeypatch):
    """An engine warms up with a top-k kernel on which Triton's interpreter fails."""
    monkeypatch.setattr("vllm.v1.sample.ops.topk_topp_sampler.HAS_TRITON", False)


@pytest.fixture
def first_runner(monkeypatch):
    """vLLM has two model runners, and only the older has cascades and drafters of one's own."""
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")


def generate(llm, prompts, count):
    greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)


@torch.no_grad()
def assert_greedy(model, results, margin=0.0):
    """Each token is the one that transformers chooses after those before it, or within `margin` of its logit."""
    for result in results:
        prompt, new = result.prompt_token_ids, torch.tensor(result.outputs[0].token_ids)
        logits = model(torch.tensor([prompt + new.tolist()]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        assert len(set(new.tolist())) > 1
        assert (logits.amax(1) - logits[range(len(new)), new]).max() <= margin, (new, logits.argmax(1))


def random_model(folder, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    # Or a model whose embeddings are tied would repeat its last token, whatever attention gave.
    final_norm = [weight for name, weight in model.named_parameters() if weight.ndim == 1 and "weight" in name][-1]
    final_norm.data[::2] -= 2
    model.save_pretrained(folder)
    return model


def random_prompts(*lengths):
    return [torch.randint(3, SMALL["vocab_size"], (length,)).tolist() for length in lengths]


def test_smollm2_through_mixed_batches_chunked_prefill_and_a_prefix_cache_hit(steps):
    folder = os.environ["SMOLLM2"]
    story = "A lighthouse keeper lived alone on a rock, and each night she wrote down the ships that passed. " * 4
    texts = ["The capital of France is", story + "One night", "def fibonacci(n):", story + "Her favourite ship was"]
    *first, later = transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids
    with engine(folder) as llm:
        results = generate(llm, first, 12) + generate(llm, [later], 12)

    batches = [sequences for sequences, _ in steps]
    assert any({new == 1 for _, new in batch} == {True, False} for batch in batches), "no batch was mixed"
    assert any(cached and new > 1 for batch in batches[:3] for cached, new in batch), "no prefill was chunked"
    assert results[-1].num_cached_tokens >= 64
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    assert_greedy(model, results)


@pytest.mark.parametrize(
    "config",
    [
        transformers.Gemma2Config(
            **LLAMA, sliding_window=20, attn_logit_softcapping=2.0, query_pre_attn_scalar=32, tie_word_embeddings=True
        ),
        transformers.BloomConfig(vocab_size=200, hidden_size=64, n_layer=2, n_head=4, initializer_range=0.3),
    ],
    ids=["windows and soft cap", "ALiBi"],
)
def test_score_options(config, tmp_path):
    model = random_model(tmp_path, config)
    with engine(tmp_path) as llm:
        assert_greedy(model, generate(llm, random_prompts(5, 90, 30), 10))


def test_cascade(tmp_path, steps, first_runner):
    model = random_model(tmp_path, transformers.LlamaConfig(**LLAMA))
    shared, *endings = random_prompts(270, *range(1, 9))
    with engine(tmp_path, max_num_batched_tokens=300) as llm:
        # The CPU's runner turns it off.
        runner = llm.llm_engine.model_executor.driver_worker.model_runner
        runner.cascade_attn_enabled, runner.num_sms = True, 1
        assert_greedy(model, generate(llm, [shared + ending for ending in endings], 6))
    assert any(prefix == 256 for _, prefix in steps)


class Repeater:
    """Drafts the last token three more times."""

    def __init__(self, config):
        pass

    def load_model(self, model):
        pass

    def propose(self, sampled, *others, **named):
        return [tokens[-1:] * 3 for tokens in sampled]


def test_draft_tokens(tmp_path, steps, first_runner):
    model = random_model(tmp_path, transformers.LlamaConfig(**LLAMA))
    drafts = {"method": "custom_class", "model": "check_engine.Repeater", "num_speculative_tokens": 3}
    with engine(tmp_path, speculative_config=drafts) as llm:
        assert_greedy(model, generate(llm, random_prompts(5, 60), 8))
    assert any([new for _, new in sequences] == [4, 4] for sequences, _ in steps)


def test_fp8_cache(tmp_path):
    model = random_model(tmp_path, transformers.LlamaConfig(**LLAMA | {"initializer_range": 0.1}))
    with engine(tmp_path, dtype="bfloat16", kv_cache_dtype="fp8") as llm:
        # The logits spread over about 4, and e4m3 rounds by up to a sixteenth.
        assert_greedy(model, generate(llm, random_prompts(5, 90, 30), 10), margin=0.25)


def test_mla(tmp_path, monkeypatch):
    register_mla_prefill_backend(MLAPrefillBackendEnum.FLASH_ATTN, "cpu_platform.UnusedPrefill")
    seen, of = [], LatentStep.of
    monkeypatch.setattr(LatentStep, "of", lambda *arguments: seen.append(of(*arguments)) or seen[-1])
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 32}
    config = transformers.DeepseekV3Config(**SMALL, **heads, intermediate_size=64, first_k_dense_replace=2)
    model = random_model(tmp_path, config)
    with engine(tmp_path, max_num_batched_tokens=160) as llm:
        assert_greedy(model, generate(llm, random_prompts(5, 400, 30), 6))
    assert any(step.decode and step.prefill and step.prefill.chunked_context for step in seen)


def test_a_cache_that_heedful_cannot_read_is_refused(tmp_path):
    random_model(tmp_path, transformers.LlamaConfig(**LLAMA))
    with (
        pytest.raises(ValueError, match="Heedful takes a KV cache in FP8 or"),
        engine(tmp_path, kv_cache_dtype="float16"),
    ):
        pass
