"""Packed documents as the rows of a padded batch, which every layer of every model keeps apart.

It is one batch, not a call for each document, because the ranks of a sharded model must make the same calls.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_MARKS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class Rows:
    """Where the tokens of a `[batch, length]` call go, given `bounds` on the host with no empty document."""

    def __init__(self, bounds: Tensor, batch: int, length: int, device: torch.device) -> None:
        lengths = bounds.long().diff()
        # With one column, a result for each token could not be told from one for each row.
        is_token = torch.arange(max(int(lengths.max()), 2)) < lengths[:, None]
        self.packed, self.padded = (batch, length), tuple(is_token.shape)
        self.places = is_token.flatten().nonzero()[:, 0].to(device)
        self.first_documents = (bounds[:-1] % length == 0).nonzero()[:, 0]

    def unpack(self, inputs: dict[str, Any], pad_token: int) -> dict[str, Any]:
        """The model's arguments, with each document in its own row."""
        inputs = {name: value for name, value in inputs.items() if name not in _MARKS} | {"use_cache": False}
        if inputs.get("attention_mask") is None:
            inputs["attention_mask"] = self.places.new_ones(self.packed)
        for name, value in inputs.items():
            if name == "position_ids" and value is not None:
                axes = value.expand(*value.shape[:-2], *self.packed).movedim((-2, -1), (0, 1))
                inputs[name] = self._spread(axes, 0).movedim((0, 1), (-2, -1))
            elif isinstance(value, Tensor) and value.shape[:2] == self.packed:
                inputs[name] = self._spread(value, pad_token if name == "input_ids" else 0)
        return inputs

    def pack(self, outputs: Any) -> Any:
        """Its results, in the caller's shape."""
        return tree_map_only(Tensor, self._gather, outputs)

    def _spread(self, tokens: Tensor, filler: int) -> Tensor:
        padded = tokens.new_full((self.padded[0] * self.padded[1], *tokens.shape[2:]), filler)
        padded = padded.index_copy(0, self.places.to(tokens.device), tokens.flatten(0, 1))
        return padded.view(*self.padded, *tokens.shape[2:])

    def _gather(self, result: Tensor) -> Tensor:
        rows, columns = self.padded
        places = self.places.to(result.device)
        if result.ndim > 2 and result.shape[:2] == self.padded:
            return result.flatten(0, 1)[places].view(*self.packed, *result.shape[2:])
        # A router's logits have the tokens along one axis.
        if result.ndim == 2 and result.shape[0] == rows * columns:
            return result[places]
        # A pooler reads a row's first token.
        return result[self.first_documents] if result.ndim == 2 and result.shape[0] == rows else result
