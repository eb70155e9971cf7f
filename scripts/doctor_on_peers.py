"""Runs the doctor on other libraries' attention, wherever they run here, and prints each report.

    python scripts/doctor_on_peers.py [NAME...]

`confirm_peers.py` and `confirm_specialists.py` show each finding again without the doctor.
`bench/install-peers` installs FlashAttention-3, FlashAttention-4 and FlashMLA.
"""

import functools
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def backend(name: str) -> Callable[..., Any]:
    """`scaled_dot_product_attention`, kept to one back end."""

    def attention(query: Any, key: Any, value: Any, **options: Any) -> Any:
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.nn.functional import scaled_dot_product_attention

        with sdpa_kernel(getattr(SDPBackend, name)):
            return scaled_dot_product_attention(query, key, value, **options)

    return attention


math, flash, efficient, cudnn = map(backend, ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])


def __getattr__(name: str) -> Callable[..., Any]:
    """`fa4` is FlashAttention-4 at a few shapes, since it takes seconds to compile each."""
    if name != "fa4":
        raise AttributeError(name)
    function = importlib.import_module("flash_attn.cute").flash_attn_func

    @functools.wraps(function)
    def fa4(q: Any, k: Any, v: Any, **options: Any) -> Any:
        if q.shape[-1] != 128 or v.shape[-1] != 128 or q.shape[2] // k.shape[2] not in (1, 4):
            raise NotImplementedError("head_dim must be 128, and groups must be 1 or 4")
        return function(q, k, v, **options)

    return fa4


def unset(names: str) -> list[str]:
    return [f"--set={name}=None" for name in names.split()]


FA4_FIXED = [
    *unset("score_mod score_mod_bwd mask_mod aux_tensors aux_scalars block_sparse_tensors block_sparse_tensors_bwd"),
    *unset("qv gather_kv_indices gather_bwd_token_chunk pack_gqa"),
    *("--set=gather_bwd_recompute_p=False", "--set=num_splits=1", "--set=deterministic=False", "--timeout=60"),
]
FA3_FIXED = unset("cu_seqlens_k_new rotary_seqlens scheduler_metadata")
MLA_FIXED = unset("extra_k_cache extra_indices_in_kvcache extra_topk_length")
ON_CUDA = "torch:cuda", "bf16"

# The function, its contract, its arrays, their dtype and any more flags.
PEERS: dict[str, tuple[str, ...]] = {
    "cpu-math": ("doctor_on_peers:math", "sdpa", "torch", "f32"),
    "cpu-flash": ("doctor_on_peers:flash", "sdpa", "torch", "f32"),
    "cpu-flash-bf16": ("doctor_on_peers:flash", "sdpa", "torch", "bf16"),
    "cuda-math": ("doctor_on_peers:math", "sdpa", "torch:cuda", "bf16"),
    "cuda-flash": ("doctor_on_peers:flash", "sdpa", "torch:cuda", "bf16"),
    "cuda-efficient": ("doctor_on_peers:efficient", "sdpa", "torch:cuda", "bf16"),
    "cuda-cudnn": ("doctor_on_peers:cudnn", "sdpa", "torch:cuda", "bf16"),
    "mlx": ("mlx.core:fast.scaled_dot_product_attention", "mlx", "mlx", "f32"),
    "fa3": ("fa3_fwd_interface:flash_attn_func", "flash_attn_3", *ON_CUDA),
    "fa3-cache": ("fa3_fwd_interface:flash_attn_with_kvcache", "flash_attn_3", *ON_CUDA, *FA3_FIXED),
    "fa4-window": (
        "doctor_on_peers:fa4",
        "flash_attn_4",
        *ON_CUDA,
        *FA4_FIXED,
        *unset("learnable_sink"),
        "--set=softcap=0.0",
    ),
    "fa4-cap-sinks": ("doctor_on_peers:fa4", "flash_attn_4", *ON_CUDA, *FA4_FIXED, "--set=window_size=(None,None)"),
    "flashmla": ("sgl_kernel.flash_mla:flash_mla_with_kvcache", "flash_mla", *ON_CUDA, *MLA_FIXED),
    "flashmla-sparse": ("sgl_kernel.flash_mla:flash_mla_sparse_fwd", "flash_mla", *ON_CUDA),
}
# The package of each contract that is not PyTorch's.
PACKAGES = {"mlx": "mlx", "flash_attn_3": "fa3_fwd", "flash_attn_4": "flash_attn", "flash_mla": "sgl_kernel"}
INSTALLED = Path(__file__).resolve().parents[1] / ".tools/peers"
FOLDERS = [str(folder) for folder in (Path(__file__).parent, INSTALLED, INSTALLED / "nvidia_cutlass_dsl/dsl_packages")]


def main() -> None:
    sys.path += FOLDERS
    for name in sys.argv[1:] or PEERS:
        target, contract, arrays, dtype, *more = PEERS[name]
        print(f"== {name}", flush=True)
        if importlib.util.find_spec(PACKAGES.get(contract, "torch")) is None:
            print("skipped: it is not installed")
            continue
        flags = ["--python", target, "--contract", contract, "--arrays", arrays, "--dtype", dtype, *more]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(FOLDERS), "HEEDFUL_PYTHON": sys.executable}
        subprocess.run(["heedful", "doctor", *flags], env=environment, check=False)


if __name__ == "__main__":
    main()
