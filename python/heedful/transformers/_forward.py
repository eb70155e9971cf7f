"""From the arguments of transformers' attention interface to a call of Heedful."""

from typing import Any

import torch
from torch import Tensor

from heedful._attention import attention
from heedful._autocast import autocast_inputs
from heedful.compat._fallback import run
from heedful.transformers import _fallback
from heedful.transformers._mask import Hiding, Mask, moved, visible
from heedful.transformers._notice import warn_once


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The function registered with `AttentionInterface`.

    Args:
        query: `[batch, heads, q_len, head_dim]`, and `key` and `value` likewise.
        attention_mask: From `make_mask`, or a tensor of booleans or of numbers to add. As in eager attention, it
            alone says which keys are seen: `is_causal` and `sliding_window` count only where there is none.
        s_aux: The sinks, one for each head.

    Returns:
        The output, `[batch, q_len, heads, v_head_dim]`, and `None` for the weights, which are never stored.
    """
    _refuse_the_unknown(attention_mask, others)
    q, k, v = _inputs(query, key, value)

    bias = position_bias
    hiding: Hiding
    if attention_mask is None:
        hiding = _without_mask(getattr(module, "is_causal", False) if is_causal is None else is_causal, sliding_window)
    elif isinstance(attention_mask, Mask) and _fits(attention_mask, q, k):
        hiding = attention_mask.hiding if attention_mask.device == q.device else moved(attention_mask.hiding, q.device)
    else:
        dense = attention_mask.tensor() if isinstance(attention_mask, Mask) else attention_mask
        hiding = {"mask": dense} if dense.dtype == torch.bool else {}
        if not hiding:
            bias = dense if bias is None else bias + dense
    hiding = _with_stated_documents(hiding, others.get("cu_seq_lens_q"), q, k)

    deterministic = bool(others.get("deterministic"))
    options = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout": dropout, "deterministic": deterministic}
    return run(_attend, _fallback.attend, (q, k, v, bias), (hiding, options)), None


def _refuse_the_unknown(mask: Mask | Tensor | None, others: dict[str, Any]) -> None:
    """A layer is handed every keyword of the model's call. These are the ones that would change its result."""
    if others.get("output_attentions"):
        warn_once('attention weights are never stored; for output_attentions=True use attn_implementation="eager"')
    # A selection of keys is also written into the mask, if there is one.
    for name in ("head_mask", "sinks", *(("indices", "block_indices") if mask is None else ())):
        if others.get(name) is not None:
            raise NotImplementedError(f'Heedful cannot apply the {name} of this model; use attn_implementation="eager"')


def _inputs(*tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views with length before heads, which gives the output the order that models want."""
    # Rotary embeddings leave q and k in float32 under autocast, which would pass for a call with no kernel.
    q, k, v = autocast_inputs(*(tensor.transpose(1, 2) for tensor in tensors))
    if q.shape[0] == 1 and k.shape[0] != 1:
        # Learned queries, which the whole batch shares.
        q = q.expand(k.shape[0], -1, -1, -1)
    return q, k, v


def _without_mask(causal: bool, window: int | tuple[int, int] | None) -> Hiding:
    hiding: Hiding = {"causal": True} if causal else {}
    if isinstance(window, tuple):
        hiding["window"] = tuple(None if side < 0 else side for side in window)
    elif window is not None:
        hiding["window"] = (window - 1, window - 1)
    return hiding


def _fits(mask: Mask, q: Tensor, k: Tensor) -> bool:
    """Whether the description holds for these tensors. If not, the dense mask broadcasts or fails as in eager."""
    return mask.stored is None and mask.shape == (q.shape[0], 1, q.shape[1], k.shape[1])


def _with_stated_documents(hiding: Hiding, bounds: Tensor | None, q: Tensor, k: Tensor) -> Hiding:
    """Adds the boundaries that a collator passes for its one row. The mask has none if the model keeps a cache."""
    if bounds is None or not hiding.get("causal") or "cu_seqlens_q" in hiding:
        return hiding
    if q.shape[0] != 1 or q.shape[1] != k.shape[1]:
        raise ValueError(
            f"cu_seq_lens_q describes one row of tokens with no earlier keys, but there are {q.shape[0]} rows of "
            f"{q.shape[1]} queries and {k.shape[1]} keys; mark the documents by position_ids, with use_cache=False"
        )
    bounds = bounds.flatten().to(q.device)
    return {**hiding, "cu_seqlens_q": bounds, "cu_seqlens_k": bounds}


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, hiding: Hiding, options: dict[str, Any]) -> Tensor:
    batch, length = q.shape[:2]
    is_packed = "cu_seqlens_q" in hiding
    if is_packed and (bias is not None or "mask" in hiding or "kv_lengths" in hiding or "left_padding" in hiding):
        # These are laid out by the batch's rows, which packing does away with.
        hiding, is_packed = {"mask": visible(hiding, batch, length, length, q.device)}, False
    if is_packed:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    out: Tensor = attention(q, k, v, bias=bias, **hiding, **options)
    return out.view(batch, length, *out.shape[1:]) if is_packed else out
