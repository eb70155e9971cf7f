"""Shapes that nobody tuned for, on a CPU in f32, beside PyTorch's SDPA. Most are small, so a call's own cost counts."""

import math
import random
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import timing
from heedful.compat import sdpa
from rows.row import Forward, Row, Rows, Step, flops, forward_step

MASKS = ("causal", "padding", "mask", "bias")


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    q_len: int
    kv_len: int
    head_dim: int
    mask: str | None
    has_gradients: bool

    def __str__(self) -> str:
        sizes = f"b{self.batch}-h{self.heads}-q{self.q_len}-k{self.kv_len}-d{self.head_dim}"
        return "-".join(filter(None, [sizes, self.mask, "bwd" * self.has_gradients]))


def drawn(seed: int) -> Shape:
    """Each doubling of a size is as likely as the next."""
    draw = random.Random(seed)
    ranges = [(1, 24), (1, 12), (1, 260), (3, 900)]
    batch, heads, q_len, kv_len = (int(math.exp(draw.uniform(math.log(a), math.log(b + 1)))) for a, b in ranges)
    mask = draw.choice(MASKS) if draw.random() < 1 / 3 else None
    return Shape(batch, heads, q_len, kv_len, draw.randint(8, 128), mask, draw.random() < 1 / 3)


def mask_of(shape: Shape) -> Tensor | None:
    match shape.mask:
        case "padding":
            return torch.arange(shape.kv_len) < torch.randint(1, shape.kv_len + 1, (shape.batch, 1, 1, 1))
        case "mask":
            return (torch.rand(shape.batch, 1, shape.q_len, shape.kv_len) < 0.7) | (torch.arange(shape.kv_len) == 0)
        case "bias":
            return torch.randn(1, shape.heads, shape.q_len, shape.kv_len, requires_grad=shape.has_gradients)
        case _:
            return None


def distance(got: Tensor, expected: Tensor) -> float:
    """Where each query sees one key, dQ and dK are zero but for rounding."""
    return float((got - expected).norm() / max(float(expected.norm()), 1e-3 * math.sqrt(expected.numel())))


def row(shape: Shape) -> Row:
    """With gradients, a step is both passes."""
    q, k, v, dout = (
        torch.randn(shape.batch, shape.heads, length, shape.head_dim, requires_grad=shape.has_gradients)
        for length in (shape.q_len, shape.kv_len, shape.kv_len, shape.q_len)
    )
    mask = mask_of(shape)
    leaves = [q, k, v, *([mask] if mask is not None and mask.requires_grad else [])]

    def step(call: Forward) -> Step:
        return (lambda: torch.autograd.grad(call(), leaves, dout)) if shape.has_gradients else forward_step(call)

    functions = {"torch": scaled_dot_product_attention, "ours": sdpa.scaled_dot_product_attention}
    calls = {name: partial(it, q, k, v, mask, is_causal=shape.mask == "causal") for name, it in functions.items()}
    work = flops(shape.batch * shape.heads * shape.q_len * shape.kv_len, shape.head_dim)
    makers = {name: partial(step, call) for name, call in calls.items()}
    return Row(makers, work * (3.5 if shape.has_gradients else 1), unit="GFLOP/s", distance=distance, method=timing.CPU)


ROWS: Rows = {f"cpu-random/{shape}": partial(row, shape) for shape in map(drawn, range(60))}
