"""Runs the doctor on PyTorch's and MLX's attention, wherever they run here, and prints each report.

    python scripts/doctor_on_peers.py [NAME...]

`scripts/confirm_peers.py` shows each finding again without the doctor.
"""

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

# The function, its contract, its arrays and their dtype.
PEERS = {
    "cpu-math": ("doctor_on_peers:math", "sdpa", "torch", "f32"),
    "cpu-flash": ("doctor_on_peers:flash", "sdpa", "torch", "f32"),
    "cpu-flash-bf16": ("doctor_on_peers:flash", "sdpa", "torch", "bf16"),
    "cuda-math": ("doctor_on_peers:math", "sdpa", "torch:cuda", "bf16"),
    "cuda-flash": ("doctor_on_peers:flash", "sdpa", "torch:cuda", "bf16"),
    "cuda-efficient": ("doctor_on_peers:efficient", "sdpa", "torch:cuda", "bf16"),
    "cuda-cudnn": ("doctor_on_peers:cudnn", "sdpa", "torch:cuda", "bf16"),
    "mlx": ("mlx.core:fast.scaled_dot_product_attention", "mlx", "mlx", "f32"),
}


def main() -> None:
    for name in sys.argv[1:] or PEERS:
        target, contract, arrays, dtype = PEERS[name]
        print(f"== {name}", flush=True)
        if importlib.util.find_spec(arrays.partition(":")[0]) is None:
            print("skipped: it is not installed")
            continue
        flags = ["--python", target, "--contract", contract, "--arrays", arrays, "--dtype", dtype]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "HEEDFUL_PYTHON": sys.executable}
        subprocess.run(["heedful", "doctor", *flags], env=environment, check=False)


if __name__ == "__main__":
    main()
