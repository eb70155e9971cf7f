"""What a block mask's function read when its blocks were found, so that a call can tell whether they still hold."""

import operator
from collections.abc import Sequence
from typing import Any

from heedful._arrays import torch_of
from heedful._tracing import Program


class Snapshot:
    """It sees every change but a write that PyTorch does not count, as to an inference tensor or a NumPy array."""

    __slots__ = ("_shared_axes", "_tensors", "_values", "function")

    def __init__(self, function: Any, program: Program, sizes: Sequence[int]) -> None:
        """`sizes` begins with the sequences and the heads that the function was asked about."""
        self.function = function
        self._values, self._tensors = _state(program)
        self._shared_axes = [
            nth for nth, name in enumerate(("batch", "head")) if program.reads(name) and sizes[nth] == 1
        ]

    def holds(self, program: Program, sizes: Sequence[int]) -> bool:
        """Whether the blocks are those of the function as it is now, in a call of these sizes."""
        values, tensors = _state(program)
        if values != self._values or not all(map(operator.is_, tensors, self._tensors)):
            return False
        return not self._shared_axes or all(sizes[nth] <= 1 for nth in self._shared_axes)


def _state(program: Program) -> tuple[Any, Sequence[Any]]:
    # A tensor that the function computes is new in each call, so what counts is what it was computed from.
    values, tensors = program.computed_from or (program.scalars, program.tensors)
    versions = [each._version if torch_of(each) and not each.is_inference() else None for each in tensors]
    return (program.text, values, versions), tensors
