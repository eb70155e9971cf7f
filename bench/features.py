#!/usr/bin/env python3
"""Times what Heedful's options cost, each beside the call without it.

    python features.py [--group pages,options,serving,cpu,cpu-bf16] [--json FILE]

pages    the `decode` rows of workloads.csv through shuffled pages, beside a contiguous cache with kv_lengths
options  each option and `deterministic`, forward and backward, beside a plain causal call
serving  prefills and decodes in one call beside one call for each; decoding at head_dim 192/128 and 576/512
cpu      the backward pass of the `cpu` rows, beside PyTorch's
cpu-bf16 their forward pass in bf16, beside PyTorch's

The first three run in bf16 on a CUDA GPU, and are left out where there is none. The method is that of versus.py: the
candidates take turns, and the median is reported. Those that should equal the first are compared with it before they
are timed; the tests check the others.
"""

import argparse
import csv
import itertools
import json
import statistics
import warnings
from functools import partial
from pathlib import Path

import torch
import versus

import heedful
from heedful.compat.flash_attn import flash_attn_func

PAGE_SIZES = (16, 1, 256)
# Batch, length, heads, KV heads and head_dim.
TRAINING_SHAPES = {"d128-4k": (4, 4096, 16, 16, 128), "d64-4k-gqa": (4, 4096, 32, 8, 64)}


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def integers(numbers):
    return torch.tensor(list(numbers), device="cuda", dtype=torch.int32)


def workloads(group):
    with Path(__file__).with_name("workloads.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["group"] == group]
    return [{key: int(value) if value.isdigit() else value for key, value in row.items()} for row in rows]


def race(steps, are_equal=False, timer=versus.gpu_times):
    """Median milliseconds for each step, or the reason why it has none."""
    result, expected = {}, None
    for name, step in steps.items():
        try:
            got = step()
        except NotImplementedError as error:
            result[name] = f"unsupported: {error}"
            continue
        if are_equal:
            got = torch.cat([part.flatten() for part in got]) if isinstance(got, list) else got.flatten()
            expected = got.float() if expected is None else expected
            if not (got - expected).norm() <= 0.02 * expected.norm():
                result[name] = "wrong"
    names = [name for name in steps if name not in result]
    times = {name: [] for name in names}
    for turn in range(versus.ROUNDS if names else 0):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name] += timer(steps[name])
    return {name: result.get(name) or statistics.median(times[name]) for name in steps}


def paged(k, v, page_size):
    """Keywords for the same caches as pools of shuffled pages."""
    batch, slots, *row = k.shape
    table = torch.randperm(batch * slots // page_size, device="cuda")
    k, v = (cache.reshape(-1, page_size, *row)[table.argsort()] for cache in (k, v))
    return {"k": k, "v": v, "page_table": table.view(batch, -1).int()}


def pages():
    for w in workloads("decode"):
        q = normal(w["batch"], 1, w["heads"], w["head_dim"])
        k, v = (normal(w["batch"], w["kv_len"], w["kv_heads"], w["head_dim"]) for _ in "kv")
        decode = partial(heedful.attention, q, kv_lengths=integers([w["kv_len"]] * w["batch"]))
        steps = {"contiguous": partial(decode, k, v)}
        steps |= {f"pages-{size}": partial(decode, **paged(k, v, size)) for size in PAGE_SIZES}
        yield w["name"], race(steps, are_equal=True), (versus.work(w)[1] / 1e6, "GB/s")


def options():
    for name, (batch, length, heads, kv_heads, head_dim) in TRAINING_SHAPES.items():
        q, k, v = (normal(batch, length, count, head_dim).requires_grad_() for count in (heads, kv_heads, kv_heads))
        starts, bias = integers(range(0, batch * length + 1, length)), normal(heads, length, length)
        plain = {"q": q, "k": k, "v": v, "causal": True}
        changes = {
            "plain": {},
            "softcap": {"softcap": 30.0},
            "alibi": {"alibi_slopes": 2 ** -torch.linspace(0.5, 8, heads, device="cuda")},
            "sinks": {"sinks": normal(heads, dtype=torch.float32).requires_grad_()},
            "dropout": {"dropout": 0.1, "seed": 1},
            "bias": {"bias": bias},
            "learnt-bias": {"bias": bias.detach().requires_grad_()},
            "causal-by-mask": {"mask": torch.ones_like(bias[0], dtype=torch.bool).tril(), "causal": False},
            "packed": {key: plain[key].flatten(0, 1) for key in "qkv"}
            | {"cu_seqlens_q": starts, "cu_seqlens_k": starts},
            "deterministic": {"deterministic": True},
        }
        calls = {option: plain | change for option, change in changes.items()}
        flops = 2 * batch * heads * length * (length + 1) * head_dim / 1e9
        with torch.no_grad():
            times = race({option: partial(heedful.attention, **call) for option, call in calls.items()})
        yield f"{name} forward", times, (flops, "TFLOP/s")
        times = race({option: backward_step(call) for option, call in calls.items()})
        yield f"{name} backward", times, (2.5 * flops, "TFLOP/s")


def backward_step(call):
    """The backward pass alone. The first step also makes the forward call."""
    leaves, made = [value for value in call.values() if getattr(value, "requires_grad", False)], []

    def step():
        if not made:
            out = heedful.attention(**call)
            made.extend([out, torch.randn_like(out)])
        return torch.autograd.grad(made[0], leaves, made[1], retain_graph=True)

    return step


def serving():
    # Two chunks of prefill and 62 decodes, in Llama 3 8B's shape.
    chunks, counts = 2, [512] * 2 + [1] * 62
    lengths, q = integers([2048, 4096, *range(192, 4096, 63)]), normal(sum(counts), 32, 128)
    cache = paged(normal(len(counts), 4096, 8, 128), normal(len(counts), 4096, 8, 128), 16)
    attend, table = partial(heedful.attention, k=cache["k"], v=cache["v"], causal=True), cache["page_table"]
    starts, first_decode = integers(itertools.accumulate(counts, initial=0)), sum(counts[:chunks])

    def apart():
        parts = [
            (q[:first_decode].unflatten(0, (chunks, -1)), slice(chunks)),
            (q[first_decode:, None], slice(chunks, None)),
        ]
        return [attend(queries, kv_lengths=lengths[own], page_table=table[own]) for queries, own in parts]

    together = partial(attend, q, cu_seqlens_q=starts, kv_lengths=lengths, page_table=table)
    yield "prefill+decode", race({"two-calls": apart, "one-call": together}, are_equal=True), None

    for name, batch, heads, kv_heads, head_dim, v_head_dim in [
        ("192/128 decode", 16, 16, 16, 192, 128),
        ("576/512 decode, 16 heads", 64, 16, 1, 576, 512),
        ("576/512 decode, 128 heads", 64, 128, 1, 576, 512),
    ]:
        q, k = normal(batch, 1, heads, head_dim), normal(batch, 4096, kv_heads, head_dim)
        v = k[..., :v_head_dim] if kv_heads == 1 else normal(batch, 4096, kv_heads, v_head_dim)
        step = partial(heedful.attention, q, k, v, kv_lengths=integers([4096] * batch))
        yield name, race({"contiguous": step}), ((k.nbytes + (kv_heads > 1) * v.nbytes) / 1e6, "GB/s")


def cpu():
    for w in workloads("cpu"):
        w["pass"] = "backward"
        yield (
            f"{w['name']} backward",
            versus.measure(w, {"ours": flash_attn_func}),
            (versus.work(w)[0] / 1e6, "GFLOP/s"),
        )


def cpu_bf16():
    for w in workloads("cpu"):
        sizes = [(w["q_len"], w["heads"]), (w["kv_len"], w["kv_heads"]), (w["kv_len"], w["kv_heads"])]
        inputs = [torch.randn(w["batch"], *size, w["head_dim"], dtype=torch.bfloat16) for size in sizes]
        peers = versus.candidates(w, {"ours": flash_attn_func})
        steps = {name: partial(call, *inputs) for name, call in peers.items()}
        yield w["name"], race(steps, are_equal=True, timer=versus.host_times), (versus.work(w)[0] / 1e6, "GFLOP/s")


GROUPS = {"pages": pages, "options": options, "serving": serving, "cpu": cpu, "cpu-bf16": cpu_bf16}


def describe(times, rate):
    """The first candidate's time, and each other's as a multiple of it."""
    first = next(iter(times))
    base, cells = times[first], []
    for name, ms in times.items():
        if isinstance(ms, str):
            cells.append(f"{name} {ms.split(':')[0]}")
        elif name == first or isinstance(base, str):
            cells.append(f"{name} {ms:.3f} ms" + (f" ({rate[0] / ms:.0f} {rate[1]})" if rate else ""))
        else:
            cells.append(f"{name} ×{ms / base:.2f}")
    return "  ".join(cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--group", default=",".join(GROUPS))
    parser.add_argument("--json")
    args = parser.parse_args()
    if unknown := set(args.group.split(",")) - set(GROUPS):
        parser.error(f"there is no group {', '.join(sorted(unknown))}; choose from {', '.join(GROUPS)}")
    warnings.simplefilter("ignore")
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    print("torch", torch.__version__, "threads", torch.get_num_threads(), gpu or "no GPU")
    print("× is a candidate's time over the first one's: above 1 is slower")

    rows = []
    for group in args.group.split(","):
        if not group.startswith("cpu") and not gpu:
            print(f"{group:9}skipped: there is no GPU")
            continue
        for name, times, rate in GROUPS[group]():
            print(f"{group:9}{name:27}{describe(times, rate)}", flush=True)
            rows.append({"group": group, "name": name, "ms": times})
    if args.json:
        Path(args.json).write_text(json.dumps({"gpu": gpu, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
