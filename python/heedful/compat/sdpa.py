"""PyTorch's interface: `from heedful.compat.sdpa import scaled_dot_product_attention`."""

import sys
from typing import Any

from heedful._arrays import dtype_name, torch_of
from heedful._autocast import autocast_dtype, lower
from heedful._options import HEADS_FIRST, Settings
from heedful._tracking import GRADIENT, demands
from heedful.compat import _heads_first
from heedful.compat._direct import REFUSALS, attempt

__all__ = ["scaled_dot_product_attention"]

# The usual calls' settings for each layout, made once.
_FULL: dict[str, Settings] = {layout: {"layout": layout} for layout in HEADS_FIRST}
_CAUSAL = {layout: {"causal": True, "anchor": "top-left", **settings} for layout, settings in _FULL.items()}


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`heedful.attention` with the arguments and result of `torch.nn.functional.scaled_dot_product_attention`.

    Tensors that Heedful has no kernel for go to that function, with one warning for each reason. Where the environment
    has `HEEDFUL_STRICT=1` they raise `NotImplementedError` instead.

    Args:
        query: `[..., heads, q_len, head_dim]`. All axes but the last two are optional, and broadcast.
        key: `[..., kv_heads, kv_len, head_dim]`.
        value: `[..., kv_heads, kv_len, v_head_dim]`.
        attn_mask: Booleans, true to attend, or floats to add to the scores, which broadcast to
            `[..., heads, q_len, kv_len]`. Or a `torch.nn.attention.bias.CausalBias`.
        dropout_p: The probability that a weight is dropped.
        is_causal: Hides later keys. The first query stands at the first key.
        scale: The factor on the scores; by default `1 / sqrt(head_dim)`.
        enable_gqa: Allows GQA: `kv_heads` may be any divisor of `heads`.

    Returns:
        `[..., heads, q_len, v_head_dim]`. A query that sees no key gives zeros.
    """
    if (out := attend_plainly(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)) is not None:
        return out

    arrays, options = (query, key, value, attn_mask), (dropout_p, is_causal, scale, enable_gqa)
    if proxies := _fx_proxies(*arrays, *options):
        # The graph gets one node, which calls this function with the real arguments.
        call = (*arrays, dropout_p, is_causal), {"scale": scale, "enable_gqa": enable_gqa}
        return proxies[0].tracer.create_proxy("call_function", scaled_dot_product_attention, *call)
    if not torch_of(query):
        return attend(*arrays, *options)

    from heedful.compat import _fallback

    return _fallback.run(attend, _original, _autocast(arrays), options)


def _for_torchscript() -> Any:
    from heedful.compat import _fallback

    return _fallback.for_torchscript()


# `torch.jit.script` compiles what this returns in the function's place.
scaled_dot_product_attention.__prepare_scriptable__ = _for_torchscript  # type: ignore[attr-defined]


def attend_plainly(
    query: Any, key: Any, value: Any, attn_mask: Any, dropout_p: Any, is_causal: Any, scale: Any, enable_gqa: Any
) -> Any:
    """The output of a usual call, by the shortest way, or `None`."""
    torch: Any = sys.modules.get("torch")
    tensor = getattr(torch, "Tensor", None)
    is_plain = type(query) is type(key) is type(value) is tensor and type(dropout_p) in (float, int) and not dropout_p
    if not is_plain or (found := demands(query, key, value)) > GRADIENT:
        return None
    try:
        if enable_gqa is not True and query.shape[1] != key.shape[1]:
            return None
        extras = {}
        if attn_mask is not None:
            if type(attn_mask) is not tensor:
                return None
            extras["mask" if attn_mask.dtype is torch.bool else "bias"] = attn_mask
            if attn_mask.requires_grad and torch.is_grad_enabled():
                found = GRADIENT
        settings = (_FULL if is_causal is False else _CAUSAL)[_heads_first.layout_of(query)]
    except REFUSALS:
        return None
    if scale is not None or type(is_causal) is not bool:
        settings = {**settings, "causal": is_causal, "scale": scale}
    return attempt(found, query, key, value, extras, settings)


def attend(q: Any, k: Any, v: Any, attn_mask: Any, dropout: Any, causal: bool, scale: Any, enable_gqa: bool) -> Any:
    """Any call, with no fallback."""
    _heads_first.check_arrays(query=q, key=k, value=v)
    options = {"causal": causal, "anchor": "top-left", "dropout": _number(dropout), "scale": _number(scale)}
    if _is_causal_bias(attn_mask):
        if causal:
            raise ValueError("attn_mask is a CausalBias and is_causal is set; give only one of them")
        options |= {"causal": True, "anchor": _anchor(attn_mask, q, k)}
    elif attn_mask is not None:
        _heads_first.check_arrays(attn_mask=attn_mask)
        dtype = dtype_name(attn_mask)
        if not dtype.startswith(("bool", "float", "bfloat")):
            raise TypeError(f"attn_mask is {attn_mask.dtype}; give booleans, true to attend, or floats to add")
        options["mask" if dtype == "bool" else "bias"] = attn_mask
    return _heads_first.attend_broadcast(q, k, v, enable_gqa, options)


def _original(q: Any, k: Any, v: Any, attn_mask: Any, dropout: Any, causal: bool, scale: Any, enable_gqa: bool) -> Any:
    from heedful.compat._fallback import pytorch_attention

    return pytorch_attention(q, k, v, attn_mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)


def _fx_proxies(*arguments: Any) -> list[Any]:
    """Those that stand for values while `torch.fx` traces."""
    proxy: Any = getattr(sys.modules.get("torch.fx"), "Proxy", ())
    return [argument for argument in arguments if isinstance(argument, proxy)]


def _autocast(arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    """The original has them all converted, its mask too."""
    dtype = autocast_dtype(arrays[0])
    return arrays if dtype is None else tuple(each if _is_causal_bias(each) else lower(each, dtype) for each in arrays)


def _number(value: Any) -> Any:
    """The original reads a number out of a tensor with no axes and no gradient."""
    return value.item() if torch_of(value) and value.ndim == 0 and not value.requires_grad else value


def _is_causal_bias(mask: Any) -> bool:
    return isinstance(mask, getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", ()))


def _anchor(bias: Any, q: Any, k: Any) -> str:
    # As in the original, a square bias is `is_causal`, whatever the lengths.
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return "top-left"
    lengths = (*q.shape[-2:-1], *k.shape[-2:-1])
    if (bias.seq_len_q, bias.seq_len_kv) != lengths:
        raise ValueError(f"attn_mask is for the lengths {bias.seq_len_q, bias.seq_len_kv}; give one for {lengths}")
    return "bottom-right"
