"""From the arguments of transformers' mask interface to Heedful's options. This runs before the layers, not in each."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from heedful.transformers._mask import Hiding, Mask
from heedful.transformers._pattern import MaskFunction, Pattern, promised_window, recognise


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Mask | None:
    """The function registered with `AttentionMaskInterface`.

    Args:
        q_offset: The first query's index among all tokens so far. A static cache keeps it on the device.
        kv_offset: Likewise for the first key; a sliding cache has forgotten those before it.
        mask_function: Whether a query sees a key, from their indices.
        attention_mask: `[batch, tokens so far]`, false at padding.

    Returns:
        The mask, or `None` if it would hide nothing and the model can do without.
    """
    if isinstance(attention_mask, Mask):
        # With a static cache, `generate` makes the mask and the model asks for it again.
        return attention_mask

    shape, device = (batch_size, 1, q_length, kv_length), torch.device(device)
    pattern = recognise(mask_function)
    if pattern is None and torch.compiler.is_compiling():
        pattern = promised_window(hints)

    hiding = None
    if pattern is not None:
        # The slot after the last query's own. Only a static cache has slots beyond it.
        end = q_offset - kv_offset + q_length
        keys = _real_keys(attention_mask, batch_size, kv_length, kv_offset)
        hiding = _describe(pattern, keys, end, shape, device, hints.get("config"))
    if hiding is None:
        dense = masking_utils.sdpa_mask(
            *(batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask),
            allow_is_causal_skip=False,
            use_vmap=hints.get("use_vmap", False),
            device=device,
        )
        hiding = {"mask": dense}
    if not hiding and hints.get("allow_is_bidirectional_skip"):
        return None
    return Mask(hiding, shape, dtype, device)


def _real_keys(padding: Tensor | None, batch: int, kv_length: int, kv_offset: int) -> Tensor | None:
    """`[batch, kv_length]`. The tokens so far are more than a sliding cache's slots, and fewer than a static one's."""
    if padding is None:
        return None
    padded: Tensor = masking_utils.prepare_padding_mask(padding, kv_length, kv_offset)
    return padded[:batch, kv_offset : kv_offset + kv_length].bool().expand(batch, -1)


def _describe(
    pattern: Pattern, keys: Tensor | None, end: int | Tensor, shape: tuple[int, ...], device: torch.device, config: Any
) -> Hiding | None:
    """The options that amount to this mask, if there are any."""
    batch, _, q_length, kv_length = shape
    hiding = _band(pattern)
    if not hiding:
        end = kv_length
    elif isinstance(end, Tensor) or end != kv_length:
        # The bottom-right anchor follows `kv_lengths`, which also hides the later slots. Only causality allows that.
        if pattern.right != 0 or not (isinstance(end, Tensor) or q_length <= end < kv_length):
            return None
        # A tensor even where the host knows it, so that one graph serves every step.
        hiding["kv_lengths"] = torch.zeros(batch, dtype=torch.int32, device=device).add_(end)

    if pattern.documents is not None:
        if keys is not None or "kv_lengths" in hiding or q_length != kv_length or is_tracing(pattern.documents):
            return None
        bounds = _document_bounds(pattern.documents) if pattern.documents.shape == (batch, q_length) else None
        return None if bounds is None else {**hiding, "cu_seqlens_q": bounds, "cu_seqlens_k": bounds}

    if keys is None:
        return hiding
    padding = (
        _as_lengths(keys, end, q_length, bool(hiding)) if _is_worth_reading(pattern, keys, shape, config) else None
    )
    return {**hiding, **({"mask": keys[:, None, None, :]} if padding is None else padding)}


def _band(pattern: Pattern) -> Hiding:
    if pattern.right == 0:
        return {"causal": True} if pattern.left is None else {"causal": True, "window": (pattern.left, 0)}
    return {} if pattern.left is None and pattern.right is None else {"window": (pattern.left, pattern.right)}


def _document_bounds(documents: Tensor) -> Tensor | None:
    """Cumulative lengths over the rows laid end to end, if no document comes in pieces. This waits for the device."""
    steps = documents.long().diff(prepend=documents[:, :1].long() - 1)
    if (steps < 0).any():
        return None
    starts = steps.flatten() != 0
    return torch.cat((starts, starts.new_ones(1))).nonzero().flatten().int()


def _is_worth_reading(pattern: Pattern, keys: Tensor, shape: tuple[int, ...], config: Any) -> bool:
    """Whether to wait for the device to learn where the padding is. A mask over the keys is always right, but slower.

    One mask in a stack of layers may wait, and none while decoding, where the host must run ahead.
    """
    batch, _, q_length, kv_length = shape
    if is_tracing(keys) or q_length <= 1 or batch == 0 or kv_length == 0:
        return False
    if pattern.left is not None:
        return "full_attention" not in (getattr(config, "layer_types", None) or ())
    is_cross_attention = pattern.right is None and q_length != kv_length
    return not is_cross_attention


def _as_lengths(keys: Tensor, end: int | Tensor, q_length: int, has_band: bool) -> Hiding | None:
    """The padding as lengths, if each row's keys before `end` are one run and the band can stay where it is."""
    slots = torch.arange(keys.shape[1], device=keys.device)
    keys = keys & (slots < end)
    first = keys.byte().argmax(dim=1, keepdim=True)
    stop = first + keys.sum(dim=1, keepdim=True)
    facts = ((keys != ((slots >= first) & (slots < stop))).any(), (first > 0).any(), (stop < end).any())
    has_holes, on_left, on_right = torch.stack(facts).tolist()
    if has_holes:
        return None

    lengths: Hiding = {"left_padding": first.flatten().int()} if on_left else {}
    if on_right:
        lengths["kv_lengths"] = stop.flatten().int()
        if has_band:
            # The queries cannot be anchored at the last key, which has moved. The first may serve.
            if on_left or isinstance(end, Tensor) or end != q_length:
                return None
            lengths["anchor"] = "top-left"
    return lengths
