"""What it takes for a failure to end the other ranks' waits under gloo. Under NCCL, PyTorch's watchdog does that."""

from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

_SENT_TAG, _RECEIVED_TAG, _UNUSED_TAG = range(2**31 - 3, 2**31)


def await_delivery(group: dist.ProcessGroup | None, previous: int, following: int) -> None:
    """Returns once the transfers from `previous` and to `following` are over, or raises as soon as either is lost.

    When a connection breaks, gloo wakes the waits for transfers that have not begun, but leaves one that is half done
    to the group's timeout. So this waits for empty messages instead: one that follows the data, and then its receipt.
    """
    sends = []
    for tag, source, destination in ((_SENT_TAG, previous, following), (_RECEIVED_TAG, following, previous)):
        sends.append(dist.isend(_nothing(), group=group, group_dst=destination, tag=tag))
        dist.recv(_nothing(), group=group, group_src=source, tag=tag)
    for send in filter(None, sends):
        send.wait()


def hang_up(group: dist.ProcessGroup | None, peers: set[int]) -> None:
    """Closes this rank's connections. Gloo has no call for that, but does it when a wait on a live one times out."""
    for peer in peers:
        with suppress(RuntimeError):
            if never := dist.irecv(_nothing(), group=group, group_src=peer, tag=_UNUSED_TAG):
                never.wait(timedelta(milliseconds=1))


def _nothing() -> Tensor:
    return torch.empty(0, device="cpu")
