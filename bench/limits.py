#!/usr/bin/env python3
"""Measures this machine's limits, and says what share of them a run of versus.py reached.

    python versus.py --ours heedful.compat.flash_attn:flash_attn_func --json run.json
    python limits.py run.json

The limits are the rates of a large matrix product and of a sum over a large tensor, timed as versus.py times. A
workload's least time is that of its arithmetic or of its bytes, whichever is longer.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import versus


class Limits(NamedTuple):
    flops_per_ms: float
    bytes_per_ms: float


def least_ms(timer: Callable[[Callable[[], object]], list[float]], *steps: Callable[[], object]) -> float:
    """The median time of the fastest step."""
    return min(statistics.median(ms for _ in range(versus.ROUNDS) for ms in timer(step)) for step in steps)


def of_gpu() -> Limits:
    side = 8192
    matrix = torch.randn(side, side, device="cuda", dtype=torch.bfloat16)
    data = torch.randn(1 << 30, device="cuda")
    product = least_ms(versus.gpu_times, lambda: matrix @ matrix, lambda: matrix @ matrix.T)
    return Limits(2 * side**3 / product, data.nbytes / least_ms(versus.gpu_times, data.sum))


def of_cpu() -> Limits:
    side = 2048
    # As large as the keys and values of decode-4k, of which a large cache holds some.
    matrix, data = torch.randn(side, side), torch.randn(32 << 20)
    # Which of the two libraries is faster depends on the processor's maker.
    product = least_ms(versus.host_times, lambda: matrix @ matrix, lambda: np.matmul(matrix.numpy(), matrix.numpy()))
    return Limits(2 * side**3 / product, data.nbytes / least_ms(versus.host_times, data.sum))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="what versus.py wrote with --json, on this machine")
    rows = [row for row in json.loads(parser.parse_args().run.read_text())["rows"] if "ours" in row["ms"]]

    limits: dict[str, Limits] = {}
    shares = defaultdict(list)
    for row in rows:
        device = "cpu" if row["group"] == "cpu" else "gpu"
        if device not in limits:
            limit = limits[device] = of_cpu() if device == "cpu" else of_gpu()
            print(f"{device}: {limit.flops_per_ms / 1e6:,.0f} GFLOP/s, {limit.bytes_per_ms / 1e6:,.0f} GB/s")
        if isinstance(row["ms"]["ours"], float):
            least = max(amount / rate for amount, rate in zip(versus.work(row), limits[device], strict=True))
            shares[row["group"]].append(least / row["ms"]["ours"])
        else:
            print(f"{row['group']:9}{row['name']} is left out: {row['ms']['ours']}")
    for group, values in shares.items():
        print(f"{group:9}{statistics.geometric_mean(values):5.0%}  rows:", *(f"{value:.0%}" for value in values))


if __name__ == "__main__":
    main()
