"""Keeping packed documents apart in the models for which a mask is not enough, by changing the model's call."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache

from heedful.transformers import _bounds
from heedful.transformers._mask import Mask
from heedful.transformers._mixing import heeds_marks
from heedful.transformers._notice import warn_once
from heedful.transformers._rows import Rows

Inputs: TypeAlias = dict[str, Any]
# Runs the model. The flag says that its positions are known to mark no more documents.
Run: TypeAlias = Callable[[Inputs, bool], Any]


def with_bounds(inputs: Inputs, run: Run) -> Any:
    """For a model that makes its own mask, which its layers cannot tell from one that the caller made."""
    tokens = _tokens(inputs)
    if tokens is not None and inputs.get("cu_seq_lens_q") is None:
        bounds = _from_positions(inputs, tokens)
        if bounds is not None:
            inputs = {**inputs, "cu_seq_lens_q": bounds.to(tokens.device)}
    return run(inputs, False)


def in_rows(model: Any, inputs: Inputs, run: Run) -> Any:
    """For a model that mixes tokens outside attention."""
    tokens, stated, mask = _tokens(inputs), inputs.get("cu_seq_lens_q"), inputs.get("attention_mask")
    if tokens is None or (stated is None and inputs.get("position_ids") is None):
        return run(inputs, False)
    batch, length = tokens.shape[:2]
    has_cache = any(isinstance(value, Cache) for value in inputs.values())
    is_heeded = batch == 1 and not has_cache and heeds_marks(model, tokens.is_cuda)
    is_given = stated is not None and (inputs.get("seq_idx") is not None or heeds_marks(model, is_cuda=False))
    if is_heeded and is_given and mask is None:
        return run(inputs, False)

    fault = f"{type(model).__name__} mixes tokens outside Heedful's attention"
    if stated is not None and torch.compiler.is_compiling():
        bounds = torch.compiler.disable(_read)(inputs, tokens)  # type: ignore[no-untyped-call]
    elif _bounds.is_readable(tokens):
        bounds = _read(inputs, tokens)
    else:
        _forbid_documents(inputs, tokens, f"{fault}, so a graph cannot keep its packed documents apart")
        return run(inputs, False)
    if bounds is None:
        return run(inputs, True)

    is_padding = mask is None or (isinstance(mask, Tensor) and mask.shape == (batch, length))
    if has_cache or not is_padding:
        raise ValueError(
            f"{fault}, so it cannot keep packed documents apart with a cache or a mask that is not [batch, length]; "
            "give neither, and use_cache=False, or give each document a row of its own"
        )
    if is_heeded and (mask is None or mask.all()):
        return run({**inputs, **_collated(bounds, tokens.device), "attention_mask": None}, False)
    warn_once(f"{fault}, so its packed documents run as a batch that is padded to the longest, and leave no cache")
    pad_token = getattr(model.config, "pad_token_id", None)
    if pad_token is not None and tokens.ndim == 2:
        bounds = _join_padding(bounds, (tokens == pad_token).cpu())
    rows = Rows(bounds, batch, length, tokens.device)
    return rows.pack(run(rows.unpack(inputs, max(pad_token or 0, 0)), True))


def _join_padding(bounds: Tensor, is_pad: Tensor) -> Tensor:
    """Where no mask says so, each token of padding passes for a document. A run of them is worth only one row."""
    is_lone = (bounds.diff() == 1) & is_pad.flatten()[bounds[:-1]]
    is_joined = is_lone[:-1] & is_lone[1:] & (bounds[1:-1] % is_pad.shape[1] != 0)
    return bounds[functional.pad(~is_joined, (1, 1), value=True)]


def _tokens(inputs: Inputs) -> Tensor | None:
    """The ids or the embeddings, if there is room in them for two documents."""
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    return tokens if tokens is not None and tokens.ndim >= 2 and tokens.shape[0] > 0 and tokens.shape[1] > 1 else None


def _positions(inputs: Inputs, tokens: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """The text's positions and which tokens are not padding, unless a mask of the caller's overrides them."""
    (batch, length), positions, mask = tokens.shape[:2], inputs.get("position_ids"), inputs.get("attention_mask")
    # M-RoPE has three axes along which positions repeat, and may have the text's in front.
    if positions is not None and positions.ndim == 3 and positions.shape[0] == 4:
        positions = positions[0]
    if positions is None or not _bounds.are_text_positions(positions, batch, length):
        return None
    # With a static cache, `generate` has made the masks.
    for made in mask.values() if isinstance(mask, dict) else (mask,):
        if isinstance(made, Mask):
            return positions, made.packing.real_queries()
    # An indexer's mask is a running count of the tokens that are not padding.
    if isinstance(mask, dict) and isinstance(counts := mask.get("indexed_attention"), Tensor) and counts.ndim == 2:
        mask = counts.diff() > 0
    if mask is None:
        return positions, None
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.shape[1] < length:
        return None
    return positions, mask[:, -length:].to(positions.device).bool()


def _from_positions(inputs: Inputs, tokens: Tensor) -> Tensor | None:
    found = _positions(inputs, tokens)
    return None if found is None else _bounds.from_positions(*found, tokens.shape[0])


def _read(inputs: Inputs, tokens: Tensor) -> Tensor | None:
    """The bounds, on the host, or `None` if no row has two documents. This waits for the device."""
    (batch, length), stated = tokens.shape[:2], inputs.get("cu_seq_lens_q")
    if stated is None:
        return _from_positions(inputs, tokens)
    stated = stated.cpu()
    _bounds.check_stated(stated, batch, length)
    bounds: Tensor = torch.unique_consecutive(_bounds.from_stated(stated, batch, length))
    return bounds if bounds.shape[0] > batch + 1 else None


def _forbid_documents(inputs: Inputs, tokens: Tensor, fault: str) -> None:
    """Makes the graph fail when it meets documents, since its shapes cannot follow them."""
    if (stated := inputs.get("cu_seq_lens_q")) is not None:
        is_start = stated % tokens.shape[1] != 0
    elif (found := _positions(inputs, tokens)) is not None:
        is_start = _bounds.starts_in(*found)
    else:
        return
    torch._assert_async(~is_start.any(), f"{fault}; call it outside one, or give torch.compile cu_seq_lens_q")


def _collated(bounds: Tensor, device: torch.device) -> Inputs:
    """The marks that `DataCollatorWithFlattening` can make."""
    lengths, on_device = bounds.diff(), bounds.to(device)
    return {
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), on_device),
        **dict.fromkeys(("max_length_q", "max_length_k"), int(lengths.max())),
        "seq_idx": torch.repeat_interleave(lengths).int()[None].to(device),
        "use_cache": False,
    }
