"""A process group as a ring: passing tensors on, and failing together."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from heedful.distributed import _gloo

Facts: TypeAlias = dict[str, Any]

# Every rank must send as many bytes, whatever it has to say.
_FACTS_BYTES = 1024


class Ring:
    """The ranks of a group in their order, with the first after the last."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group, self.rank = group, dist.get_rank(group)
        if self.rank < 0:
            raise ValueError("this process is not in the group; call only on the group's members")
        self.size = dist.get_world_size(group)
        self._previous, self._next = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        self._backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))

    def source(self, hops: int) -> int:
        """The rank whose tensors are here after so many hops."""
        return (self.rank - hops) % self.size

    @contextmanager
    def passing_on(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Sends `tensors` to the next rank while the body runs. Afterwards the list holds the previous rank's.

        The body may read `tensors`, but not write them. Under NCCL the host waits for nothing: the transfer is queued
        behind the current stream's work so far, and that stream's work after the body is queued behind the transfer.
        """
        arrived: list[Tensor] = []
        if not tensors:
            yield arrived
            return
        home = tensors[0].device
        carrier = self._carrier(home)
        sent = [tensor.contiguous().to(carrier) for tensor in tensors]
        received = [torch.empty_like(tensor) for tensor in sent]
        # One batch, since NCCL would deadlock if every rank queued its receives before its sends.
        transfers = dist.batch_isend_irecv(
            [
                dist.P2POp(operation, tensor, group=self.group, group_peer=peer, tag=tag)
                for operation, peer, buffers in ((dist.irecv, self._previous, received), (dist.isend, self._next, sent))
                for tag, tensor in enumerate(buffers)
            ]
        )
        yield arrived
        if self._backends[carrier.type] == "gloo":
            _gloo.await_delivery(self.group, self._previous, self._next)
        for transfer in transfers:
            transfer.wait()
        arrived += [tensor.to(home) for tensor in received]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Around transfers: an error inside ends the waits of the other ranks, and leaves the group unusable."""
        try:
            yield
        except BaseException:
            if self._backends.get("cpu") == "gloo":
                _gloo.hang_up(self.group, {self._previous, self._next} - {self.rank})
            raise

    def agree(self, describe: Callable[[], Facts]) -> Facts:
        """Returns what `describe` does if that is the same on all ranks. Otherwise all raise, and stay in step."""
        if self.size == 1:
            return describe()
        try:
            facts = describe()
        except Exception as error:
            # Escaping can double it.
            self._exchange({"error": ascii(error)[: _FACTS_BYTES // 3]})
            raise
        everyone = self._exchange(facts)
        for rank, theirs in enumerate(everyone):
            if "error" in theirs:
                raise ValueError(f"rank {rank} of the group refused its arguments: {theirs['error']}")
        for rank, theirs in enumerate(everyone):
            for name, first in everyone[0].items():
                if theirs.get(name) != first:
                    raise ValueError(
                        f"the ranks disagree: {name} is {first} on rank 0 of the group but {theirs.get(name)} on rank "
                        f"{rank}; all must make the same call, on shards of one shape"
                    )
        return facts

    def _exchange(self, facts: Facts) -> list[Facts]:
        """Every rank's facts. `all_gather_object` would take two rounds, and unpickle what other machines send."""
        text = bytearray(json.dumps(facts).encode().ljust(_FACTS_BYTES))
        with self.failing_together():
            ours = torch.frombuffer(text, dtype=torch.uint8).to(self._carrier(torch.device("cpu")))
            everyone = ours.new_empty(self.size * _FACTS_BYTES)
            dist.all_gather_into_tensor(everyone, ours, self.group)
        return [json.loads(bytes(row)) for row in everyone.view(self.size, -1).tolist()]

    def _carrier(self, device: torch.device) -> torch.device:
        """Where the group can send a tensor of `device` from. Gloo sends only host memory, and NCCL only a GPU's."""
        if self._backends.get(device.type, "gloo") != "gloo":
            return device
        return torch.device("cpu" if "cpu" in self._backends else next(iter(self._backends)))
