"""FlashAttention 2's interface: `from heedful.compat.flash_attn import flash_attn_func`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from heedful._arrays import namespace
from heedful._attention import attention

__all__ = ["flash_attn_func"]


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`heedful.attention` with the arguments and results of `flash_attn.flash_attn_func`.

    Args:
        q: Queries, `[batch, q_len, heads, head_dim]`.
        k: Keys, `[batch, kv_len, kv_heads, head_dim]`.
        v: Values, `[batch, kv_len, kv_heads, head_dim]`.
        dropout_p: Must be 0.
        softmax_scale: The factor on the scores; by default `1 / sqrt(head_dim)`.
        causal: Hides later keys. The last query stands at the last key.
        window_size: `(left, right)`: the keys seen on either side of a query's position; -1 is no limit.
        softcap: Must be 0.
        alibi_slopes: Must be `None`.
        deterministic: Concerns only a backward pass. The forward pass always repeats its bits.
        return_attn_probs: Returns `(out, lse, probs)`. `lse` is `+inf` for a query that sees no key, and `probs` is
            empty, as the original's is without dropout.

    Raises:
        NotImplementedError: For dropout, a soft cap or ALiBi, and for a tensor that needs a gradient.
    """
    _check_scalars(
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        softcap=softcap,
        return_attn_probs=return_attn_probs,
    )
    if dropout_p:
        raise NotImplementedError(f"dropout_p is {dropout_p}, but Heedful has no dropout yet; pass 0")
    if softcap:
        raise NotImplementedError(f"softcap is {softcap}, but Heedful has no soft cap yet; pass 0")
    if alibi_slopes is not None:
        raise NotImplementedError("alibi_slopes was given, but Heedful has no ALiBi yet; pass None")
    window = _window(window_size)

    if not return_attn_probs:
        return attention(q, k, v, causal=bool(causal), window=window, scale=softmax_scale)
    out, lse = attention(q, k, v, causal=bool(causal), window=window, scale=softmax_scale, return_lse=True)
    library = namespace(out)
    return out, library.where(lse == -math.inf, -lse, lse), library.reshape(out[:0, ...], (0,))


def _check_scalars(**arguments: object) -> None:
    """Reading a number out of a tensor would drop its gradient, and wait for its GPU."""
    for name, value in arguments.items():
        if value is None or isinstance(value, (int, float)):
            continue
        if hasattr(value, "__dlpack__") or not hasattr(value, "__float__"):
            raise TypeError(f"{name} is a {type(value).__qualname__}; give a Python number or bool")


def _window(window_size: Sequence[int]) -> tuple[int | None, int | None]:
    # Integer tensors have no gradient, and the original takes them.
    try:
        left, right = window_size
        if not (getattr(left, "is_cuda", False) or getattr(right, "is_cuda", False)):
            left, right = operator.index(left), operator.index(right)
            return None if left < 0 else left, None if right < 0 else right
    except (TypeError, ValueError):
        raise TypeError(f"window_size is {window_size!r}; give (left, right), with -1 for no limit") from None
    raise TypeError("window_size is on a GPU, which reading it would wait for; give two ints")
