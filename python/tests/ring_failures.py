"""Rings in which the last rank fails, for `test_ring.py`. Prints what each of the others saw.

torchrun would kill those itself, so the ranks are forked from this process, which also imports PyTorch only once.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import heedful
from heedful.distributed import ring_attention

# The group's own timeout is far longer, so it cannot be what ends a wait.
PATIENCE_SECONDS = 60


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_soon():
    """Once a transfer of many megabytes has begun, and before it can end."""
    time.sleep(0.02)
    die()


def run_out_of_memory():
    raise MemoryError


# How the rank fails, in which of Heedful's functions, and the length of its keys.
FAILURES = {
    "dies before the call": (die, None, 8),
    "dies in the forward pass": (die, "attention", 8),
    "dies in the backward pass": (die, "backward", 8),
    "dies half way through a transfer": (die_soon, "attention", 2**18),
    "raises in the forward pass": (run_out_of_memory, "attention", 8),
    "raises in the backward pass": (run_out_of_memory, "backward", 8),
}


def plant(fail, name):
    working = getattr(heedful, name)
    # The check of the arguments is a call on no tokens.
    setattr(heedful, name, lambda q, *others, **options: fail() if q.numel() else working(q, *others, **options))


def run_rank(rank, ranks, store, failure, report):
    fail, function, kv_len = FAILURES[failure]
    dist.init_process_group("gloo", store.as_uri(), timedelta(hours=1), ranks, rank)
    q, kv = torch.zeros(1, 2, 1, 64, requires_grad=True), torch.zeros(1, kv_len, 1, 64)
    dist.barrier()
    try:
        if rank == ranks - 1:
            plant(fail, function) if function else fail()
        ring_attention(q, kv, kv).sum().backward()
        report.send("no error")
    except Exception as error:
        report.send("RuntimeError" if isinstance(error, RuntimeError) else repr(error))
    # A rank that left would end its neighbours' waits, and hide a hang.
    time.sleep(2 * PATIENCE_SECONDS)


def outcomes(ranks, store, failure):
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in range(ranks)]
    processes = [
        context.Process(target=run_rank, args=(rank, ranks, store, failure, pipes[rank][1])) for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + PATIENCE_SECONDS
    seen = [pipe.recv() if pipe.poll(max(0, deadline - time.monotonic())) else "a hang" for pipe, _ in pipes[:-1]]
    for process in processes:
        process.kill()
        process.join()
    return seen


if __name__ == "__main__":
    folder, ranks = Path(sys.argv[1]), int(sys.argv[2])
    print(json.dumps({name: outcomes(ranks, folder / str(index), name) for index, name in enumerate(FAILURES)}))
