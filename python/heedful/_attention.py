"""`heedful.attention`: its signature and documentation. The work is in `crates/python`."""

from typing import Literal, Protocol, TypeAlias, overload

from heedful import _native
from heedful._arrays import Array

Anchor: TypeAlias = Literal["bottom-right", "top-left"]
Layout: TypeAlias = Literal["blhd", "bhld"]
Window: TypeAlias = tuple[int | None, int | None]


class TorchDevice(Protocol):
    """A `torch.device`, described so that PyTorch need not be installed."""

    @property
    def type(self) -> str: ...


@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    anchor: Anchor = "bottom-right",
    layout: Layout = "blhd",
    return_lse: Literal[False] = False,
    out: Array | None = None,
    device: str | TorchDevice | None = "auto",
    threads: int | None = None,
) -> Array: ...
@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    anchor: Anchor = "bottom-right",
    layout: Layout = "blhd",
    return_lse: Literal[True],
    out: Array | None = None,
    device: str | TorchDevice | None = "auto",
    threads: int | None = None,
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    anchor: Anchor = "bottom-right",
    layout: Layout = "blhd",
    return_lse: bool,
    out: Array | None = None,
    device: str | TorchDevice | None = "auto",
    threads: int | None = None,
) -> Array | tuple[Array, Array]: ...
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    anchor: Anchor = "bottom-right",
    layout: Layout = "blhd",
    return_lse: bool = False,
    out: Array | None = None,
    device: str | TorchDevice | None = "auto",
    threads: int | None = None,
) -> Array | tuple[Array, Array]:
    """Computes `softmax(scale * q @ k.T) @ v` for every head, without storing the scores.

    The arrays are all NumPy's, all PyTorch's or all of one other kind with DLPack, on one device, with one dtype:
    float32, float16 or bfloat16. They may have any strides, and are read in place. On a GPU they must be PyTorch's;
    the work is queued on its current stream, and the call does not wait for it.

    Args:
        q: Queries, `[batch, q_len, heads, head_dim]`.
        k: Keys, `[batch, kv_len, kv_heads, head_dim]`. Query head `h` uses KV head `h // (heads // kv_heads)`.
        v: Values, `[batch, kv_len, kv_heads, v_head_dim]`.
        causal: Hides the keys after each query's position.
        window: `(left, right)`: each query sees the key at its position and this many on either side. `None` on a
            side is no limit.
        scale: The factor on the scores, a number and not a tensor; by default `1 / sqrt(head_dim)`.
        anchor: Where queries stand among the keys. With `"bottom-right"` the last query stands at the last key, as in
            FlashAttention; with `"top-left"` the first stands at the first, as in PyTorch.
        layout: `"bhld"` if q, k, v and the output have heads before length.
        return_lse: Also returns the natural log-sum-exp of each query's scores: float32, `[batch, heads, q_len]`.
        out: An array to write the output into, which shares no memory with the inputs.
        device: `"auto"` or `None` computes where the arrays live. For arrays in host memory, `"reference"` computes
            slowly in float64, and `"cuda"` or `"cuda:N"` copies them to that GPU and back. It may be a `torch.device`.
        threads: The most CPU threads to use; by default `torch.get_num_threads()` for tensors, else all cores.

    Returns:
        The output, `[batch, q_len, heads, v_head_dim]`, or `(output, lse)`, as arrays of q's kind. A query that sees
        no key gives zeros, and a log-sum-exp of `-inf`.

    Raises:
        TypeError: An argument is of the wrong kind or dtype.
        ValueError: Shapes, devices or options do not fit, or `out` overlaps an input.
        NotImplementedError: A tensor needs a gradient, or the device has no kernel for these arguments.
        MemoryError: The host's memory ran out. A GPU's raises `torch.OutOfMemoryError`.
        RuntimeError: The device is missing, or failed.
    """
    result: Array | tuple[Array, Array] = _native.attention(
        q, k, v, causal, window, scale, anchor, layout, return_lse, out, device, threads
    )
    return result
