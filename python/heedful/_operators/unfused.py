"""The backward pass by PyTorch's plain operations, which autograd can differentiate. It stores the scores."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._operators.attending import attention
from heedful._options import HEADS_FIRST, LOADED, SETTINGS, Extras, Settings, setting

# The keys that one call asks the kernels about.
_PROBE_WIDTH = 128

# The options that the kernels are asked about, and all that are known here. Any other is refused, not ignored.
_MASK_MOD = ("mask_mod", "mask_scalars", "block_mask", "block_size", *LOADED["mask"])
_MASKING = ("causal", "window", "anchor", "mask", "kv_lengths", "left_padding", "seed", *_MASK_MOD)
_PLACES = ("device", "threads", "sm_margin")
_KNOWN = (*_MASKING, "scale", "softcap", "bias", "sinks", "dropout", "deterministic", "layout", *_PLACES)


def gradients(
    inputs: Sequence[Tensor], extras: Extras, settings: Settings, dout: Tensor, dlse: Tensor | None
) -> tuple[Any, ...]:
    """Those of q, k, v, the bias and the sinks, as the kernels give them. The last two may be `None`."""
    for name in (*settings, *extras):
        if name not in _KNOWN and (name in extras or settings[name] != SETTINGS[name].default):
            raise NotImplementedError(f"Heedful has no second derivative with {name}; give a mask or a bias instead")
    scale, softcap, dropout, layout = (setting(settings, name) for name in ("scale", "softcap", "dropout", "layout"))
    q, k, v = (x.float().transpose(1, 2) if layout == "blhd" else x.float() for x in inputs)
    dout = dout.float() if layout in HEADS_FIRST else dout.float().transpose(1, 2)
    bias, sinks, heads, kv_heads = extras.get("bias"), extras.get("sinks"), q.shape[1], k.shape[1]
    scale = q.shape[3] ** -0.5 if scale is None else scale

    is_seen = _has_weight(q, k, extras, settings, 0.0)
    gain = (
        _has_weight(q, k, extras, settings, dropout) * (1 / (1 - dropout) if dropout < 1 else 0.0) if dropout else 1.0
    )
    # Unused slots of a cache may hold NaN.
    k, v = (x.repeat_interleave(heads // kv_heads, 1).where(is_seen.any(2)[..., None], 0.0) for x in (k, v))

    scores = q @ k.mT * scale
    slope: Tensor | float = scale
    if softcap is not None:
        squashed = torch.tanh(scores / softcap)
        scores, slope = softcap * squashed, scale * (1 - squashed.square())
    scores = (scores if bias is None else scores + bias).where(is_seen, -math.inf)
    sink = q.new_full((), -math.inf) if sinks is None else sinks.reshape(-1, 1, 1)
    logits = torch.cat([scores, sink.expand(*scores.shape[:3], 1)], 3)
    is_empty = (logits == -math.inf).all(3, keepdim=True)
    shares = logits.masked_fill(is_empty, 0.0).softmax(3).masked_fill(is_empty, 0.0)
    p, sink_p = shares[..., :-1], shares[..., -1:]

    dp = dout @ v.mT * gain
    delta = (p * dp).sum(3, keepdim=True) - (0.0 if dlse is None else dlse[..., None])
    ds = p * (dp - delta)
    dproducts = ds * slope
    dk, dv = (torch.unflatten(x, 1, (kv_heads, -1)).sum(2) for x in (dproducts.mT @ q, (p * gain).mT @ dout))
    return (
        *((x.transpose(1, 2) if layout == "blhd" else x).to(inputs[0].dtype) for x in (dproducts @ k, dk, dv)),
        None if bias is None else ds.sum_to_size(bias.shape),
        None if sinks is None else -(sink_p * delta).sum((0, 2, 3)).reshape(sinks.shape),
    )


def _has_weight(q: Tensor, k: Tensor, extras: Extras, settings: Settings, dropout: float) -> Tensor:
    """Asks the kernels: with equal scores and values that mark their own key, an output is 0 where its weight is."""
    masks, probe = ({name: given[name] for name in _MASKING if name in given} for given in (extras, settings))
    probe |= {"dropout": dropout, "layout": "bhld"}
    zeros, keys = q.new_zeros(*q.shape[:3], _PROBE_WIDTH), k.shape[2]
    slots, lanes = (torch.arange(count, device=q.device) for count in (keys, _PROBE_WIDTH))
    blocks = []
    for start in range(0, max(keys, 1), _PROBE_WIDTH):
        marks = (slots[:, None] == start + lanes).float().expand(q.shape[0], 1, -1, -1)
        blocks.append(attention(zeros, marks, marks, masks, probe)[0] != 0)
    return torch.cat(blocks, 3)[..., :keys]
