"""Where packed documents start, as `cu_seqlens` over the rows laid end to end. Every row starts one."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional
from transformers.utils.import_utils import is_tracing

from heedful._operators.indexing import find_true, true_indices
from heedful._tracking import is_recorded

_PADDING = torch.iinfo(torch.int64).max


def is_readable(tensor: Tensor) -> bool:
    """Whether the host may act on the values. A trace or a CUDA graph would keep the choice for other values."""
    return not (
        is_tracing(tensor) or tensor.is_meta or is_recorded(torch) or torch._C._are_functorch_transforms_active()
    )


def from_stated(stated: Tensor, batch: int, length: int) -> Tensor:
    """A collator's bounds. Tokens past the last are a document too. This does not wait for the device."""
    rows = torch.arange(batch + 1, dtype=torch.int32, device=stated.device) * length
    return torch.cat((stated.flatten().clamp(0, batch * length).int(), rows)).sort().values[1:]


def check_stated(stated: Tensor, batch: int, length: int) -> None:
    """Refuses bounds that are about other tokens. This waits for the device."""
    bounds = stated.flatten().tolist() or [0]
    # One row may end in padding that the collator did not count.
    fits = bounds[-1] == batch * length or (batch == 1 and bounds[-1] < length)
    if not fits or any(start > stop for start, stop in itertools.pairwise(bounds)):
        raise ValueError(
            f"cu_seq_lens_q goes from {bounds[0]} to {bounds[-1]}, but the layer has {batch} rows of {length} "
            f"queries; give bounds that rise from 0 to {batch * length}, or mark the documents by position_ids"
        )


def are_text_positions(positions: Tensor, batch: int, length: int) -> bool:
    """Any more axes are those of an image, along which positions repeat within a document."""
    return positions.ndim == 2 and positions.shape[1] == length and positions.shape[0] in (1, batch)


def from_positions(positions: Tensor, real: Tensor | None, batch: int) -> Tensor | None:
    return from_starts(starts_in(positions, real), batch)


def starts_in(positions: Tensor, real: Tensor | None) -> Tensor:
    """A document starts wherever a row returns to its least position. Padding has positions that mean nothing."""
    positions = positions.long() if real is None else torch.where(real, positions.long(), _PADDING)
    if is_readable(positions):
        # One copy costs the host less than the kernels would.
        positions = positions.cpu()
    starts = positions == positions.amin(dim=1, keepdim=True)
    if real is not None:
        real = positions != _PADDING
        starts = starts & real & (real.cumsum(dim=1) > 1)
    return starts[:, 1:]


def from_starts(starts: Tensor, batch: int) -> Tensor | None:
    """From whether each token but a row's first starts a document. `None` if it is known that none does.

    Where they cannot be counted, there is an entry for every token, and the spare ones are empty documents.
    """
    if is_readable(starts) and not starts.any():
        return None
    flags = functional.pad(functional.pad(starts.expand(batch, -1), (1, 0), value=True).flatten(), (0, 1), value=True)
    if torch.compiler.is_compiling():
        bounds: Tensor = true_indices(flags)
        return bounds
    if is_readable(flags):
        return find_true(flags)
    indices = torch.arange(flags.shape[0], dtype=torch.int32, device=flags.device)
    return torch.where(flags, indices, flags.shape[0] - 1).sort().values


def is_counted(tensor: Tensor) -> bool:
    """Whether a tensor that is made from this one may have a size that depends on its values."""
    return torch.compiler.is_compiling() or is_readable(tensor)
