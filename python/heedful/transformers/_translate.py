"""From the arguments of transformers' mask interface to Heedful's options. This runs before the layers, not in each."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import masking_utils

from heedful.transformers._bounds import from_starts, is_counted, is_readable
from heedful.transformers._evaluate import MaskFunction, densely, evaluate, over_slots
from heedful.transformers._marks import given
from heedful.transformers._mask import Mask
from heedful.transformers._masking import Masking
from heedful.transformers._packing import Packing, current_search
from heedful.transformers._pattern import Pattern, chunk_size, may_be_traced, recognise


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
    pattern = recognise(mask_function, hints, device)
    keys = _real_keys(attention_mask, batch_size, kv_length, kv_offset)
    # The slot after the last query's own. Only a static cache has slots beyond it.
    end = q_offset - kv_offset + q_length
    packing = Packing(shape, device, current_search(is_new_pass=True), _band(pattern or Pattern()), keys, end)
    if q_length > 1 and given.is_known:
        packing.positions, packing.is_searched = given.positions, given.positions is None
        packing.stated = given.stated

    masking = None if pattern is None else _describe(pattern, packing, hints)
    if masking is None:
        function = over_slots(mask_function, q_offset, kv_offset, keys)
        if may_be_traced(mask_function, hints, device):
            masking = packing.band = evaluate(function, shape, device, hints.get("use_vmap", False))
        else:
            masking = packing.band = {"mask": densely(function, shape, device)}
        packing.chunk = chunk_size(hints) if pattern is None else None
    if not masking and packing.positions is None and hints.get("allow_is_bidirectional_skip"):
        return None
    return Mask(masking, packing, dtype, device)


def _real_keys(padding: Tensor | None, batch: int, kv_length: int, kv_offset: int) -> Tensor | None:
    """`[batch, kv_length]`. The tokens so far are more than a sliding cache's slots, and fewer than a static one's."""
    if padding is None:
        return None
    if padding.shape != (batch, kv_length) or kv_offset != 0:
        padded: Tensor = masking_utils.prepare_padding_mask(padding, kv_length, kv_offset)
        padding = padded[:batch, kv_offset : kv_offset + kv_length].expand(batch, -1)
    return padding.bool()


def _describe(pattern: Pattern, packing: Packing, hints: dict[str, Any]) -> Masking | None:
    """The options that amount to this mask, if there are any."""
    batch, _, q_length, kv_length = packing.shape
    masking, keys, end = dict(packing.band), packing.keys, packing.end
    if not masking:
        end = kv_length
    elif isinstance(end, Tensor) or end != kv_length:
        # The bottom-right anchor follows `kv_lengths`, which also hides the later slots. Only causality allows that.
        if pattern.right != 0 or not (isinstance(end, Tensor) or q_length <= end < kv_length):
            return None
        # A tensor even where the host knows it, so that one graph serves every step.
        masking["kv_lengths"] = torch.zeros(batch, dtype=torch.int32, device=packing.device).add_(end)

    if pattern.documents is not None:
        is_whole = keys is None and "kv_lengths" not in masking and q_length == kv_length
        if not (is_whole and pattern.documents.shape == (batch, q_length) and is_counted(pattern.documents)):
            return None
        packing.is_searched = True
        return _with_documents(masking, pattern.documents)

    if keys is None:
        return masking
    is_read = _is_worth_reading(pattern, keys, packing.shape, hints)
    padding = _as_lengths(keys, end, q_length, bool(masking)) if is_read else None
    if padding is not None and not padding:
        packing.keys = None
    return {**masking, **({"mask": keys[:, None, None, :]} if padding is None else padding)}


def _band(pattern: Pattern) -> Masking:
    if pattern.right == 0:
        return {"causal": True} if pattern.left is None else {"causal": True, "window": (pattern.left, 0)}
    return {} if pattern.left is None and pattern.right is None else {"window": (pattern.left, pattern.right)}


def _with_documents(masking: Masking, documents: Tensor) -> Masking | None:
    """From the number of each token's document, if none comes in pieces. This waits for the device."""
    steps = documents.long().diff()
    # The compiler is shown only transformers' own numbers, which rise.
    if is_readable(steps):
        steps = steps.cpu()
        if (steps < 0).any():
            return None
    bounds = from_starts(steps != 0, documents.shape[0])
    if bounds is None:
        return masking
    bounds = bounds.to(documents.device)
    return {**masking, "cu_seqlens_q": bounds, "cu_seqlens_k": bounds}


def _is_worth_reading(pattern: Pattern, keys: Tensor, shape: tuple[int, ...], hints: dict[str, Any]) -> bool:
    """Whether to wait for the device to learn where the padding is. A mask over the keys is always right, but slower.

    One of a prompt's masks may wait, and any that would wait with SDPA, to see whether it can be skipped.
    """
    batch, _, q_length, kv_length = shape
    if not is_readable(keys) or batch == 0 or kv_length == 0:
        return False
    may_skip = hints.get("allow_is_causal_skip") or hints.get("allow_is_bidirectional_skip")
    if may_skip and (hints.get("local_size") is None or kv_length < hints["local_size"]):
        return True
    layer_types = getattr(hints.get("config"), "layer_types", None) or ()
    return q_length > 1 and (pattern.left is None or "full_attention" not in layer_types)


def _as_lengths(keys: Tensor, end: int | Tensor, q_length: int, has_band: bool) -> Masking | None:
    """The padding as lengths, if each row's keys before `end` are one run and the band can stay where it is."""
    # One copy and NumPy cost the host a fraction of what the kernels would.
    if isinstance(end, Tensor):
        codes = torch.where(torch.arange(keys.shape[1], device=keys.device) < end, keys.char(), -1).cpu().numpy()
        real = codes[:, codes[0] >= 0] > 0
    else:
        real = keys.cpu().numpy()[:, :end]
    if real.all():
        return {}
    count, first = real.sum(axis=1), real.argmax(axis=1)
    stop = np.where(count > 0, real.shape[1] - real[:, ::-1].argmax(axis=1), 0)
    if (stop - first != count).any():
        return None

    def on_device(lengths: Any) -> Tensor:
        return torch.from_numpy(lengths.astype(np.int32)).to(keys.device, non_blocking=keys.is_cuda)

    on_left, on_right = first.any(), stop.min() < real.shape[1]
    # The queries cannot be anchored at the last key if that has moved. The first may serve.
    if on_right and has_band and (on_left or real.shape[1] != q_length):
        return None
    lengths: Masking = {"left_padding": on_device(first)} if on_left else {}
    if on_right:
        lengths["kv_lengths"] = on_device(stop)
        if has_band:
            lengths["anchor"] = "top-left"
    return lengths
