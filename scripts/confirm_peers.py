"""Shows each fault that the doctor reports in PyTorch and MLX, with no part of Heedful.

    python scripts/confirm_peers.py

Each line sets a result beside that of PyTorch's math back end in float64, or beside the value that is due.
"""

import importlib
import importlib.util
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

FLASH, CUDNN, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


def inputs(length: int, device: str = "cuda", dtype: torch.dtype = torch.bfloat16) -> list[torch.Tensor]:
    return [torch.randn(1, 5, length, 64, device=device, dtype=dtype) for _ in range(3)]


def compare(claim: str, backend: SDPBackend, qkv: list[torch.Tensor], of_dq: bool = False, **options: Any) -> None:
    """Prints the largest error of the output, or of dQ."""

    def result(backend: SDPBackend, qkv: list[torch.Tensor]) -> torch.Tensor:
        q, k, v = (tensor.detach().requires_grad_(of_dq) for tensor in qkv)
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(q, k, v, **options)
        return torch.autograd.grad(out.sum(), q)[0][..., 1:] if of_dq else out

    error = (result(backend, qkv) - result(SDPBackend.MATH, [tensor.contiguous().double() for tensor in qkv])).abs()
    print(f"{backend.name} on {qkv[0].device.type}, {qkv[0].dtype}, {claim}: largest error {error.max().item():.3g}")


def scales(backend: SDPBackend, qkv: list[torch.Tensor]) -> None:
    for scale in (0.125, -0.125, 0.0):
        compare(f"causal with scale {scale}", backend, qkv, is_causal=True, scale=scale)


def cudnn_masks() -> None:
    q, k, v = inputs(64)
    mask = torch.ones(64, 64, dtype=torch.bool, device="cuda")
    mask[:, 32:] = False
    for score in (32768, 131072):
        q[..., 0], k[:, :, :32, 0], k[:, :, 32:, 0] = 8, 0, score
        compare(f"hidden keys that score {score}", CUDNN, [q, k, v], attn_mask=mask)
    mask[0] = False
    compare("a row with no visible key", CUDNN, inputs(64), attn_mask=mask)


def cudnn_backward() -> None:
    for length in (64, 128, 192, 200):
        q, k, v = inputs(length)
        q[..., 0], k[..., 0] = 32, -30
        compare(f"dQ at length {length} with scores near -120", CUDNN, [q, k, v], of_dq=True)


def efficient_offsets() -> None:
    q, k, v = inputs(64)
    memory = q.new_zeros(7 << 30)
    for stride in (1 << 28, (1 << 30) + 4096):
        spread = memory.as_strided(q.shape, (0, stride, 64, 1), 1 << 31).copy_(q)
        compare(f"5 heads of q that lie {stride} elements apart", EFFICIENT, [spread, k, v])
        spread.zero_()


def mlx_empty_row() -> None:
    mx = importlib.import_module("mlx.core")
    q, v = mx.zeros((1, 1, 1, 64)), mx.ones((1, 1, 4, 64))
    out = mx.fast.scaled_dot_product_attention(q, v, v, scale=1.0, mask=mx.zeros((1, 4), dtype=mx.bool_))
    print(f"MLX {mx.__version__}, a row with no visible key and V all ones: {out.max().item()}, where 0 is due")


def main() -> None:
    torch.manual_seed(0)
    print(f"PyTorch {torch.__version__}")
    for dtype in (torch.float32, torch.bfloat16):
        scales(FLASH, inputs(128, "cpu", dtype))
    if importlib.util.find_spec("mlx"):
        mlx_empty_row()
    else:
        print("skipped: MLX is not installed")
    if not torch.cuda.is_available():
        print("skipped: there is no CUDA device")
        return
    for backend in (FLASH, CUDNN):
        scales(backend, inputs(128))
    cudnn_masks()
    cudnn_backward()
    efficient_offsets()


if __name__ == "__main__":
    main()
