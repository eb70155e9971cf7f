"""What each rank runs for `test_ring.py`. Importing PyTorch is slow, so one launch makes every check.

A check communicates first and asserts afterwards, so that one which fails on one rank leaves the ranks in step.
"""

import json
import os
import sys
import traceback
from datetime import timedelta
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from calls import Maker, leaves_of
from conftest import FULL
from formula import assert_near, formula
from torch.utils.checkpoint import checkpoint

import heedful
from heedful.distributed import ring_attention, shard, unshard

# Two, three and four ranks can share it, in chunks that are no multiple of a tile.
LENGTH = 312


def tensors(make, q=(2, LENGTH), kv=(2, LENGTH), **options):
    return make.tensors(q, kv, **options)


def shards_of(call, group=None):
    """This rank's call, with leaves of its own."""
    ours = {name: shard(call[name].detach(), group=group) for name in "qkv"}
    return call | ours | ({"sinks": call["sinks"].detach()} if "sinks" in call else {})


def equals_one_process(build, make, attend=ring_attention, group=None, used=("out", "lse")):
    """The results and the gradients are this rank's part of those of the whole sequence, in float64."""
    whole = build(make)
    ours, cut = shards_of(whole, group), partial(shard, group=group)
    whole_leaves, leaves = leaves_of(whole), leaves_of(ours)
    exact = dict(zip(("out", "lse"), formula(**whole), strict=True))
    given = dict(zip(("out", "lse"), attend(**ours, group=group, return_lse=True), strict=True))

    axes = {"out": 1, "lse": 2}
    seeds = {name: make.normal(*exact[name].shape, dtype=given[name].dtype) for name in used}
    torch.autograd.backward([exact[name] for name in used], [seeds[name].double() for name in used])
    torch.autograd.backward([given[name] for name in used], [cut(seeds[name], dim=axes[name]) for name in used])
    if "sinks" in leaves:
        dist.all_reduce(leaves["sinks"].grad, group=group)

    assert (given["out"].dtype, given["lse"].dtype) == (make.dtype, torch.float32)
    for name, axis in axes.items():
        assert_near(given[name], cut(exact[name], dim=axis), make.dtype, name)
    for name, leaf in whole_leaves.items():
        expected = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        assert_near(leaves[name].grad, expected if name == "sinks" else cut(expected), make.dtype, f"d{name}")


def heads_first(q, k, v, **options):
    out, lse = ring_attention(*(x.transpose(1, 2).contiguous() for x in (q, k, v)), layout="bhld", **options)
    return out.transpose(1, 2), lse


def heads_first_inputs(q, k, v, **options):
    return ring_attention(*(x.transpose(1, 2) for x in (q, k, v)), layout="bhld->blhd", **options)


def from_a_fused_projection(q, k, v, **options):
    return ring_attention(*torch.cat([q, k, v], 2).split([4, 2, 2], 2), **options)


def under_autocast(q, k, v, **options):
    with torch.autocast(q.device.type, v.dtype):
        return ring_attention(q.float(), k.float(), v, **options)


def compiled(q, k, v, **options):
    return torch.compile(lambda q: ring_attention(q.clone(), k, v, **options), backend="aot_eager")(q)


def in_groups(make):
    """The first rank alone, and the others in a ring whose ranks are not the world's."""
    groups = [dist.new_group([0]), dist.new_group(range(1, dist.get_world_size()))]
    ours, other = groups if dist.get_rank() == 0 else reversed(groups)
    equals_one_process(causal, make, group=ours)
    with pytest.raises(ValueError, match="not in the group"):
        ring_attention(**tensors(make), group=other)


def without_a_gradient(make):
    whole = causal(make)
    out = unshard(ring_attention(**shards_of(whole)))
    assert_near(out, formula(**whole)[0], make.dtype)


def with_no_tokens(make):
    call = tensors(make, (2, 0), (2, 0), causal=True)
    leaves = leaves_of(call)
    out = ring_attention(**call)
    out.sum().backward()
    assert out.shape == call["q"].shape
    assert all(leaf.grad.shape == leaf.shape for leaf in leaves.values())


def repeats_its_bits(make):
    call = shards_of(causal(make))
    leaves = leaves_of(call).values()
    outs = [ring_attention(**call, deterministic=True) for _ in range(2)]
    first, second = ([out, *torch.autograd.grad(out, leaves, out.detach())] for out in outs)
    assert all(map(torch.equal, first, second))


def with_large_scores(make):
    """All scores share a term, and are exact in float32. The larger swallows the LSE of any number of keys."""
    for common in (2.0**9, 2.0**20):
        whole = causal(Maker(make.device, torch.float32))
        for name in "qk":
            whole[name] = whole[name].round().index_fill(3, torch.tensor(0, device=make.device), common)
        call, dout = shards_of(whole), torch.randn_like(whole["q"]) + 1
        whole_leaves, leaves = leaves_of(whole), leaves_of(call)
        ring_attention(**call).backward(shard(dout))
        given = {name: unshard(leaf.grad) for name, leaf in leaves.items()}
        assert given["v"].sum().item() == pytest.approx(dout.sum().item(), rel=1e-4), "the weights do not add up to 1"
        if common == 2.0**9:
            formula(**whole)[0].backward(dout.double())
            assert all((given[name] - x.grad).norm() < 0.005 * x.grad.norm() for name, x in whole_leaves.items())


def shards_and_joins(make):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    positions = torch.arange(4 * ranks, device=make.device)[None, None]
    ours = shard(positions, dim=-1)
    assert torch.equal(unshard(ours, dim=-1), positions)
    assert ours.flatten().tolist() == [2 * rank, 2 * rank + 1, 4 * ranks - 2 * rank - 2, 4 * ranks - 2 * rank - 1]
    with pytest.raises(ValueError, match=f"pad it to a multiple of {2 * ranks}"):
        shard(positions[..., 1:], dim=-1)


def computes_during_every_transfer(make):
    events = []

    def noting(event, function):
        return lambda *arguments, **options: events.append(event) or function(*arguments, **options)

    def start(operations, start=dist.batch_isend_irecv):
        events.append("start")
        return [mock.Mock(wait=noting("wait", transfer.wait)) for transfer in start(operations)]

    call = shards_of(causal(make))
    leaves_of(call)
    kernels = {name: noting("kernel", getattr(heedful, name)) for name in ("attention", "backward")}
    with (
        mock.patch.multiple(heedful, **kernels),
        mock.patch.multiple(dist, batch_isend_irecv=start, recv=noting("wait", dist.recv)),
    ):
        ring_attention(**call).sum().backward()
    assert {after for event, after in pairwise(events) if event == "start"} == {"kernel"}, events


def refuses(change, message, make, error=ValueError):
    """The last rank changes its call. All raise, and the group still works."""
    call, is_odd = shards_of(causal(make)), dist.get_rank() == dist.get_world_size() - 1
    with pytest.raises(Exception) as caught:
        ring_attention(**call | (change(call) if is_odd else {}))
    without_a_gradient(make)
    assert caught.type is (error if is_odd else ValueError)
    caught.match(message)


def refuses_another_call(make):
    call = shards_of(causal(make))
    leaves_of(call)
    out = ring_attention(**call)
    with pytest.raises(ValueError, match="the call is the backward pass of ring_attention on rank 0"):
        out.sum().backward() if dist.get_rank() == 0 else unshard(out.detach())


def refuses_to_drop_a_gradient(make):
    call = shards_of(causal(make))
    leaves_of(call)
    out = ring_attention(**call)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(out.sum(), call["q"], create_graph=True)
    with pytest.raises(NotImplementedError, match="unshard has none"):
        unshard(out)


def each(change, names="qkv"):
    return lambda call: {name: change(call[name]) for name in names}


causal = partial(tensors, causal=True)

CALLS = {
    "no mask": tensors,
    "causal": causal,
    "narrow window": partial(causal, window=(5, None)),
    "window over chunks": partial(causal, window=(100, 7)),
    "window on both sides": partial(tensors, window=(30, 90)),
    "window with no left limit": partial(tensors, window=(2**40, 3)),
    "scale and softcap": partial(causal, scale=0.3, softcap=4.0),
    "narrow v": partial(causal, head_dim=192, v_head_dim=128),
    "fewer queries": partial(tensors, q=(2, 24)),
    "sinks": lambda make: causal(make, sinks=make.floats(4) + 2),
    "sinks and no mask": lambda make: tensors(make, sinks=make.floats(4) + 4),
}

REFUSALS = {
    "length": (each(lambda x: x[:, 2:]), r"disagree: q is \[2, \d+, 4, 64\] .* on rank 0 .* on rank \d"),
    "kv heads": (each(lambda x: x[:, :, :1], "kv"), "disagree: k is"),
    "dtype": (each(torch.Tensor.half), "disagree: q is .* but .*torch.float16"),
    "gradient": (each(torch.Tensor.requires_grad_, "v"), "disagree: needing a gradient is False"),
    "causal": (lambda _: {"causal": False}, "disagree: causal is True"),
    "window": (lambda _: {"window": (3, 0)}, "disagree: window"),
    "scale": (lambda _: {"scale": 0.5}, "disagree: scale is None"),
    "softcap": (lambda _: {"softcap": 9.0}, "disagree: softcap"),
    "deterministic": (lambda _: {"deterministic": True}, "disagree: deterministic"),
    "sinks": (lambda call: {"sinks": call["q"].new_zeros(4)}, "disagree: having sinks"),
    "odd length": (each(lambda x: x[:, 1:]), "two equal chunks"),
    "fewer keys": (each(lambda x: x[:, 2:], "kv"), "a causal mask or a window needs as many"),
    "fewer values": (each(lambda x: x[:, 2:], "v"), "but v has"),
    "three axes": (each(lambda x: x[0]), "give 4 each"),
    "negative window": (lambda _: {"window": (-1, 0)}, "0 or more keys"),
    "list": (lambda _: {"k": []}, "give a torch.Tensor", TypeError),
    "long unknown keyword": (lambda _: {"\\é" * 999: 1}, "unexpected keyword", TypeError),
    "dropout": (lambda _: {"dropout": 0.1}, "does not take dropout", NotImplementedError),
    "fp8": (each(lambda x: x.to(torch.float8_e4m3fn)), "does not take FP8", NotImplementedError),
}

CHECKS = {
    **{name: partial(equals_one_process, build) for name, build in CALLS.items()},
    "f16": lambda make: equals_one_process(causal, Maker(make.device, torch.float16)),
    "bf16": lambda make: equals_one_process(causal, Maker(make.device, torch.bfloat16)),
    "autocast": lambda make: equals_one_process(causal, Maker(make.device, torch.bfloat16), under_autocast),
    "loss of out": partial(equals_one_process, causal, used=["out"]),
    "loss of lse": partial(equals_one_process, causal, used=["lse"]),
    "heads first": partial(equals_one_process, causal, attend=heads_first),
    "heads first in the inputs": partial(equals_one_process, causal, attend=heads_first_inputs),
    "strided": partial(equals_one_process, causal, attend=from_a_fused_projection),
    "checkpointed": partial(
        equals_one_process, causal, attend=partial(checkpoint, ring_attention, use_reentrant=False)
    ),
    **({"compiled": partial(equals_one_process, causal, attend=compiled)} if FULL else {}),
    **{
        check.__name__: check
        for check in (
            *(in_groups, without_a_gradient, with_no_tokens, repeats_its_bits, with_large_scores, shards_and_joins),
            *(computes_during_every_transfer, refuses_another_call, refuses_to_drop_a_gradient),
        )
    },
    **{
        f"refuses {name}": partial(refuses, change, message, error=error[0] if error else ValueError)
        for name, (change, message, *error) in REFUSALS.items()
    },
}


def choose_gpu(rank, ranks):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    if ranks > torch.cuda.device_count():
        # NCCL lets two ranks share a GPU only if it takes them for two machines. They then talk over loopback.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")


def main(folder, backend, device):
    rank = int(os.environ["RANK"])
    if device == "cuda":
        choose_gpu(rank, int(os.environ["WORLD_SIZE"]))
    dist.init_process_group(backend, timeout=timedelta(seconds=90))
    make, outcomes = Maker(device, torch.float32 if device == "cpu" else torch.bfloat16), {}
    for name, check in CHECKS.items():
        torch.manual_seed(0)
        try:
            check(make)
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
