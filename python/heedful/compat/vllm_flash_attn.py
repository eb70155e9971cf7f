"""The interface of vLLM's fork: `from heedful.compat.vllm_flash_attn import flash_attn_varlen_func`.

Importing this imports PyTorch.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from heedful.compat.flash_attn._conventions import check_scalars, score_options, their_lse
from heedful.compat.flash_attn._later import attend_used, given, inputs_of, refuse_context_parallelism, shared_options
from heedful.compat.flash_attn_interface import get_scheduler_metadata

__all__ = ["flash_attn_varlen_func", "get_scheduler_metadata"]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    *,
    sm_margin: int = 0,
) -> Any:
    """`heedful.attention` with the arguments and results of `vllm_flash_attn.flash_attn_varlen_func`.

    Most are described in `heedful.compat.flash_attn_interface`, where `q_v` is `qv`.

    Args:
        softmax_scale: By default `1 / sqrt(head_dim)`, with `q_v` too.
        return_attn_probs: As in the original, it has no effect.
        block_table: `[batch, pages]`: k and v are `[pool, page_size, kv_heads, head_dim]`. It needs `seqused_k`.
        return_softmax_lse: Returns `(out, lse)`.
        num_splits: With 1, the call is `deterministic`. Otherwise Heedful chooses the split-K.
        fa_version: With 2, `lse` is `+inf` for a query that sees no key, and otherwise `-inf`.
        cp_world_size: It must be 1.
    """
    inputs = inputs_of(q, k, v, q_v)
    check_scalars(dropout_p=dropout_p, deterministic=deterministic, num_splits=num_splits)
    refuse_context_parallelism(cp_world_size)
    if fa_version not in (2, 3, 4):
        raise ValueError(f"fa_version is {fa_version!r}; give 2, 3 or 4")
    if (cu_seqlens_k is None) == (seqused_k is None):
        raise ValueError("give either cu_seqlens_k or seqused_k, and with a block_table seqused_k")
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    options = score_options(scale, causal, (-1, -1) if window_size is None else window_size, softcap, alibi_slopes)
    descales = q_descale, k_descale, v_descale
    options |= shared_options((q, k, v), descales, s_aux, deterministic or num_splits == 1, sm_margin)
    options |= given(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, kv_lengths=seqused_k, page_table=block_table)
    results = attend_used(inputs, options | given(dropout=dropout_p), return_softmax_lse, out=out)
    return (results[0], their_lse(results[1])) if return_softmax_lse and fa_version == 2 else results
