"""Cutting a sequence into the ranks' shards, and joining them."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from heedful._tracking import refuse_gradients
from heedful.distributed._blocks import chunks_of
from heedful.distributed._ring import Facts, Ring


def shard(whole: Tensor, *, dim: int = 1, group: ProcessGroup | None = None) -> Tensor:
    """Copies this rank's tokens out of a whole sequence, with no communication. Gradients flow through it.

    Of `2 * ranks` equal chunks, rank `r` gets chunk `r` and then chunk `2 * ranks - 1 - r`.

    Args:
        whole: Anything with an entry for each token: ids, positions, labels, or q, k or v.
        dim: The axis of the tokens.
        group: By default, all processes.
    """
    ring = Ring(group)
    require_tensors(whole=whole)
    chunk, rest = divmod(whole.size(dim), 2 * ring.size)
    if rest:
        raise ValueError(
            f"the length is {whole.size(dim)}, but each of {ring.size} ranks takes two equal chunks; "
            f"pad it to a multiple of {2 * ring.size}"
        )
    return torch.cat([whole.narrow(dim, index * chunk, chunk) for index in chunks_of(ring.rank, ring.size)], dim)


def unshard(part: Tensor, *, dim: int = 1, group: ProcessGroup | None = None) -> Tensor:
    """Undoes `shard`: every rank calls it, and gets the whole sequence. It has no gradient."""

    def describe() -> Facts:
        require_tensors(part=part)
        refuse_gradients("unshard has none", {"part": part})
        require_two_chunks(part.size(dim))
        return {"the call": "unshard", **facts_of(part=part), "dim": int(dim) % part.dim()}

    ring = Ring(group)
    ring.agree(describe)
    held, chunks = [part.detach()], dict[int, Tensor]()
    with ring.failing_together():
        for hops in range(ring.size):
            with ring.passing_on(held if hops < ring.size - 1 else []) as arrived:
                chunks.update(zip(chunks_of(ring.source(hops), ring.size), held[0].tensor_split(2, dim), strict=True))
            held = arrived
    return torch.cat([chunks[index] for index in sorted(chunks)], dim)


def require_tensors(**named: object) -> None:
    for name, given in named.items():
        if not isinstance(given, Tensor):
            raise TypeError(f"{name} has the type {type(given).__qualname__}; give a torch.Tensor")


def require_two_chunks(length: int) -> None:
    if length % 2:
        raise ValueError(f"the shard's length is {length}, but it must be two equal chunks; cut it with shard")


def facts_of(**named: Tensor) -> Facts:
    return {name: f"{list(x.shape)} of {x.dtype} ({x.device.type})" for name, x in named.items()}
