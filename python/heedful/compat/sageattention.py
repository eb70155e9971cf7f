"""SageAttention's interface: `from heedful.compat.sageattention import sageattn`.

Each function is `heedful.attention` with `precision="8bit"`, so a device with no 8-bit kernel computes exactly.
"""

from typing import Any

from heedful._arrays import dtype_name
from heedful._dispatch import attend

__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]

_LAYOUTS = {"HND": "bhld", "NHD": "blhd"}


def sageattn(
    q: Any,
    k: Any,
    v: Any,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """Attention on float16 or bfloat16 tensors, which are quantised inside the call. A backward pass raises.

    Args:
        q: Queries, `[batch, heads, q_len, head_dim]`.
        k: Keys, `[batch, kv_heads, kv_len, head_dim]`.
        v: Values, likewise.
        tensor_layout: `"NHD"` if q, k, v and the output have length before heads.
        is_causal: Query `i` sees the keys up to `i`.
        sm_scale: The factor on the scores; by default `1 / sqrt(head_dim)`.
        return_lse: Returns `(out, lse)`, with the natural log-sum-exp as `[batch, heads, q_len]`.
        kwargs: PyTorch's `attn_mask`, `dropout_p` and `scale` are applied. Others, such as the original's choices of
            kernel, are ignored.
    """
    if tensor_layout not in _LAYOUTS:
        raise ValueError(f"tensor_layout is {tensor_layout!r}; give 'HND' or 'NHD'")
    options = {"layout": _LAYOUTS[tensor_layout], "causal": is_causal, "scale": sm_scale}
    return _attend(q, k, v, options, kwargs, return_lse)


def sageattn_varlen(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Any:
    """`sageattn` for varlen (packed) sequences.

    Args:
        q: Queries, `[tokens, heads, head_dim]`.
        k: Keys, `[kv_tokens, kv_heads, head_dim]`.
        v: Values, likewise.
        cu_seqlens_q: `[sequences + 1]`: where each sequence's queries start, and the last one's end.
        cu_seqlens_k: Likewise, for k and v.
        max_seqlen_q: Not needed.
        max_seqlen_k: Not needed.
        smooth_k: Ignored, since smoothing is the kernel's choice.
    """
    options = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "causal": is_causal, "scale": sm_scale}
    return _attend(q, k, v, options, kwargs, False)


def _by_one_kernel(q: Any, k: Any, v: Any, tensor_layout: str = "HND", **kwargs: Any) -> Any:
    """`sageattn`. The original's kernels order their further arguments differently, so those must be named."""
    return sageattn(q, k, v, tensor_layout, **kwargs)


# diffusers and others import them all.
sageattn_qk_int8_pv_fp16_cuda = sageattn_qk_int8_pv_fp16_triton = _by_one_kernel
sageattn_qk_int8_pv_fp8_cuda = sageattn_qk_int8_pv_fp8_cuda_sm90 = _by_one_kernel


def _attend(q: Any, k: Any, v: Any, options: dict[str, Any], others: dict[str, Any], return_lse: bool) -> Any:
    options |= {"anchor": "top-left", "precision": "8bit"}
    # These come where `sageattn` is put in the place of PyTorch's attention. The original drops them in silence.
    mask = others.get("attn_mask")
    if mask is not None:
        options["mask" if dtype_name(mask) == "bool" else "bias"] = mask
    if others.get("dropout_p"):
        options["dropout"] = others["dropout_p"]
    if options["scale"] is None:
        options["scale"] = others.get("scale")
    return attend(q, k, v, options, return_lse, refuses_late=True)
