"""The arguments that FlashAttention-3, -4 and vLLM's fork add, in terms of `heedful.attention`'s.

Each function changes `options`, which are that function's keywords. None reads a tensor on the host.
"""

from typing import Any

import torch
from torch import Tensor

from heedful._arrays import is_fp8
from heedful._dispatch import attend
from heedful._extras import convert
from heedful._tracking import GRADIENT, OPERATOR, demands
from heedful.compat.flash_attn._conventions import check_scalars, constant

_SCALES = ("q_scale", "k_scale", "v_scale")


def given(**options: Any) -> dict[str, Any]:
    """Those that are not `None`. An option that is left out costs a call nothing."""
    return {name: value for name, value in options.items() if value is not None}


def refuse(reason: str, **arguments: Any) -> None:
    for name in given(**arguments):
        raise NotImplementedError(f"Heedful does not take {name}: {reason}")


def refuse_context_parallelism(cp_world_size: int) -> None:
    if cp_world_size != 1:
        raise NotImplementedError(f"cp_world_size is {cp_world_size}, but Heedful does not take keys dealt among ranks")


def check_tensors(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} has the type {type(tensor).__qualname__}; give a torch.Tensor")
        if tensor.ndim not in (3, 4):
            raise ValueError(
                f"{name} has {tensor.ndim} axes; give it 4 (batch, length, heads, head_dim), or 3 if packed"
            )


def shared_options(
    tensors: tuple[Any, Any, Any], descales: tuple[Any, Any, Any], sinks: Any, deterministic: bool, sm_margin: int
) -> dict[str, Any]:
    """Those of every function of FlashAttention-3 and its fork, beside `score_options`."""
    check_scalars(deterministic=deterministic, sm_margin=sm_margin)
    options = given(sinks=sinks, deterministic=bool(deterministic), sm_margin=sm_margin or None)
    # The original reads a descale only for FP8, and vLLM passes them whatever the dtype.
    for name, tensor, descale in zip(_SCALES, tensors, descales, strict=True):
        if descale is not None and is_fp8(tensor):
            options[name] = constant(descale)
    return options


def inputs_of(q: Tensor, k: Tensor, v: Tensor, qv: Any) -> tuple[Tensor, Tensor, Tensor]:
    """With a `qv`, `q·k + qv·v` is one product of wider heads, whose keys begin with their values, as in MLA."""
    check_tensors(q=q, k=k, v=v)
    if qv is None:
        return q, k, v
    check_tensors(qv=qv)
    if is_fp8(q) or is_fp8(k):
        raise NotImplementedError("qv cannot go with FP8 tensors; give 16-bit ones")
    if qv.shape != (*q.shape[:-1], v.shape[-1]) or qv.dtype != q.dtype:
        due = (*q.shape[:-1], v.shape[-1])
        raise ValueError(f"qv is {qv.dtype} of shape {tuple(qv.shape)}; give {q.dtype} of shape {due}")
    if k.shape[:-1] != v.shape[:-1] or k.dtype != v.dtype:
        raise ValueError(f"k has shape {tuple(k.shape)} and v {tuple(v.shape)}; only their last axes may differ")
    keys = _side_by_side(v, k)
    return torch.cat((qv, q), -1), keys, keys[..., : v.shape[-1]]


def _side_by_side(first: Tensor, second: Tensor) -> Tensor:
    """A view where they lie so already, as the two parts of an MLA cache do. That spares a copy of the cache."""
    is_view = (
        not demands(first, second, second) & (GRADIENT | OPERATOR)
        and first.stride() == second.stride()
        and first.stride(-1) == 1
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and first.storage_offset() + first.shape[-1] == second.storage_offset()
    )
    if is_view:
        return first.as_strided((*first.shape[:-1], first.shape[-1] + second.shape[-1]), first.stride())
    return torch.cat((first, second), -1)


def attend_used(
    inputs: tuple[Tensor, Tensor, Tensor],
    options: dict[str, Any],
    return_lse: bool,
    *,
    seqused_q: Any = None,
    chunk: int = 0,
    out: Any = None,
) -> Any:
    """`attend`, with `seqused_q`, `attention_chunk`, and a window one of whose sides may be negative."""
    q, k, v = inputs
    check_scalars(attention_chunk=chunk)
    is_batched = seqused_q is not None and "cu_seqlens_q" not in options
    if is_batched:
        batch, q_len = q.shape[:2]
        options["cu_seqlens_q"] = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * q_len
        q = q.flatten(0, 1)
        if "indices" in options:
            options["indices"] = options["indices"].flatten(0, 1)
    if seqused_q is not None:
        _set_unused_queries_apart(q, k, convert(q, "seqused_q", seqused_q, "int32"), options)
    left, right = options["window"]
    if chunk > 0 or (left or 0) < 0 or (right or 0) < 0:
        _mask_by_position(q, k, chunk, options)
    if not is_batched:
        return attend(q, k, v, options, return_lse, out, refuses_late=True)

    packed, lse = attend(q, k, v, options, True, refuses_late=True)
    result = packed.unflatten(0, (batch, q_len))
    result = result if out is None else out.copy_(result)
    return (result, lse.unflatten(1, (batch, q_len)).transpose(0, 1).contiguous()) if return_lse else result


def _set_unused_queries_apart(q: Tensor, k: Tensor, used: Tensor, options: dict[str, Any]) -> None:
    """Each sequence becomes two: its used queries with its keys, and the others with none."""
    starts = convert(q, "cu_seqlens_q", options["cu_seqlens_q"])
    if used.shape != starts[1:].shape:
        raise ValueError(f"seqused_q has shape {tuple(used.shape)}; give one length for each of the sequences")
    lengths = _kv_lengths(q, k, options).expand(used.shape)
    options["kv_lengths"] = _alternate(lengths, torch.zeros_like(lengths))
    ends = torch.minimum(starts[:-1] + used.clamp(min=0), starts[1:])
    options["cu_seqlens_q"] = torch.cat((_alternate(starts[:-1], ends), starts[-1:]))
    if "cu_seqlens_k" in options:
        starts = convert(q, "cu_seqlens_k", options["cu_seqlens_k"])
        options["cu_seqlens_k"] = _alternate(starts, starts)[1:]
    elif "page_table" not in options:
        options["page_table"] = torch.arange(k.shape[0], dtype=torch.int32, device=q.device)[:, None]
    for name in ("page_table", *_SCALES):
        if getattr(options.get(name), "ndim", None) == 2:
            options[name] = _alternate(options[name], options[name])


def _alternate(even: Tensor, odd: Tensor) -> Tensor:
    return torch.stack((even, odd), 1).flatten(0, 1)


def _kv_lengths(q: Tensor, k: Tensor, options: dict[str, Any]) -> Any:
    """For each sequence, or one for all."""
    if "kv_lengths" in options:
        return convert(q, "kv_lengths", options["kv_lengths"])
    if "cu_seqlens_k" in options:
        return convert(q, "cu_seqlens_k", options["cu_seqlens_k"]).diff()
    pages = options["page_table"].shape[-1] if "page_table" in options else 1
    return q.new_full((1,), pages * k.shape[1], dtype=torch.int32)


def _mask_by_position(q: Tensor, k: Tensor, chunk: int, options: dict[str, Any]) -> None:
    """A function decides, inside a window that lets the kernels skip the rest."""
    is_packed = "cu_seqlens_q" in options
    q_lengths = convert(q, "cu_seqlens_q", options["cu_seqlens_q"]).diff() if is_packed else q.shape[1]
    first_positions = _kv_lengths(q, k, options) - options.get("left_padding", 0) - q_lengths
    first_positions = first_positions if is_packed else first_positions.expand(q.shape[0])
    left, right = options["window"]

    def same_chunk(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return key // chunk == (query + first_positions[batch]) // chunk

    def beside_the_query(batch: Any, head: Any, query: Any, key: Any) -> Any:
        ahead = key - query - first_positions[batch]
        return ahead >= -left if left is not None and left < 0 else ahead <= right

    if chunk > 0:
        options["mask_mod"] = same_chunk
        options["window"] = tuple(chunk - 1 if side is None else min(side, chunk - 1) for side in (left, right))
    else:
        options["mask_mod"] = beside_the_query
        options["window"] = tuple(side if side is None else max(side, 0) for side in (left, right))
