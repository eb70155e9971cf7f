"""`heedful.attention`: its signature and documentation. The work starts in `_dispatch`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

from heedful._append import Append
from heedful._arrays import Array
from heedful._dispatch import attend
from heedful._options import Keywords, show_keywords

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    append: Append | None = None,
    return_lse: Literal[False] = False,
    out: Array | None = None,
    **options: Unpack[Keywords],
) -> Array: ...
@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    append: Append | None = None,
    return_lse: Literal[True],
    out: Array | None = None,
    **options: Unpack[Keywords],
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    append: Append | None = None,
    return_lse: bool,
    out: Array | None = None,
    **options: Unpack[Keywords],
) -> Array | tuple[Array, Array]: ...
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    append: Append | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    **options: Unpack[Keywords],
) -> Any:
    """Computes `softmax(scale * q @ k.T) @ v` for every head, without storing the scores.

    The arrays are all NumPy's, all PyTorch's or all of one other kind with DLPack, on one device, with one dtype:
    float32, float16 or bfloat16. They may have any strides, and are read in place. On a GPU they must be PyTorch's;
    the work is queued on its current stream, and the call neither waits for it nor reads any array on the host.

    Under a 16-bit q, k and v may be an FP8 KV cache: float8_e4m3fn or float8_e5m2. Or all three may be float8_e4m3fn,
    and the output is then bfloat16. There is no gradient through FP8.

    Under a bfloat16 q, k and v may both be one cache of DeepSeek's records, `[pool, page_size, 1, bytes]` in uint8 or
    float8_e4m3fn. V3.2's have 656 bytes for keys of 576 channels, and V4's 584 for 512. The values are the first 512.

    Tensors get gradients for q, k, v, `bias`, `sinks` and what `score_mod` captures, through the output and the LSE.
    Autocast converts q, k and v, unless they share a 16-bit dtype or the call has `out` or `append`. FP8 stays.

    Lengths, tables and the other small arrays may also be lists, or of another width of integer or float. A *slot* is
    a position along the length of k and v, or along a sequence's pages.

    Args:
        q: Queries, `[batch, q_len, heads, head_dim]`.
        k: Keys, `[batch, kv_len, kv_heads, head_dim]`. Fewer KV heads give GQA, and one gives MQA: query head `h` uses
            KV head `h // (heads // kv_heads)`.
        v: Values, `[batch, kv_len, kv_heads, v_head_dim]`. For MLA they may be a slice of k's channels.
        causal: Hides the keys after each query's position.
        window: A sliding window, `(left, right)`: each query sees the key at its position and this many on either side.
            `None` on a side is no limit.
        scale: The factor on the scores, a number and not a tensor; by default `1 / sqrt(head_dim)`.
        anchor: Where queries stand among the keys. With `"bottom-right"` the last query stands at the last key, as in
            FlashAttention; with `"top-left"` the first stands at the first, as in PyTorch.
        softcap: The soft cap: the `c` that turns each scaled score `s` into `c * tanh(s / c)`.
        alibi_slopes: ALiBi's, `[heads]` or `[sequences, heads]`: times the distance from query to key, taken off the
            score.
        bias: Added to the scores. It broadcasts to `[batch, heads, q_len, slots]`.
        mask: Booleans that broadcast likewise. False hides the key.
        score_mod: A function of `(score, batch, head, query, key)` that returns the new score, as in FlexAttention. It
            is traced, and may index arrays of q's kind, which get gradients. The last two count from each sequence's
            first query and key. It comes after the soft cap, and before ALiBi and the bias.
        mask_mod: A function of `(batch, head, query, key)`, likewise. False hides the key.
        block_mask: From `heedful.block_mask`, or PyTorch's `BlockMask`. It brings its own function, and spares the
            kernels the blocks that this hides or shows whole.
        indices: For top-k sparse attention, `[batch, q_len, kv_heads, top]` under any `layout`, of which the first
            three may be 1: the slots that each query sees, in any order. One that is negative or names no key is none,
            and one that is repeated counts each time. The causal mask and the window still apply. Packed queries need
            no batch axis, and a single list serves all.
        index_block: Each entry `e` of `indices` stands for this many slots, from `e * index_block`. By default, one.
        sinks: Attention sinks, `[heads]`: one more logit in each softmax, with no value.
        dropout: The probability that a weight is dropped. The others grow by `1 / (1 - dropout)`.
        seed: Decides which are dropped: an int, or an array of its low and high half as int32. By default it is drawn
            from PyTorch's generator for tensors, and otherwise from Python's `random`.
        deterministic: The backward pass repeats its bits, and a token's result has the same bits in any batch, in a
            whole prefill, in any chunk and in a step of decoding. It is slower.
        cu_seqlens_q: For varlen (packed) sequences, `[sequences + 1]`, rising from 0: q is `[tokens, heads, head_dim]`,
            and sequence `s` has the rows from entry `s` to entry `s + 1`. The results have no batch axis either.
        cu_seqlens_k: Likewise, for k and v.
        kv_lengths: `[sequences]`: how many of its slots each sequence has filled. The others are never used.
        left_padding: `[sequences]`: how many of each sequence's first slots hold no key. They count in `kv_lengths`.
        page_table: For a paged KV cache, `[sequences, pages]`: k and v are `[pool, page_size, kv_heads, head_dim]`, and
            slot `i` of sequence `s` is in the page `page_table[s, i // page_size]`. Entries that hold no visible key
            may be anything.
        q_scale: What the elements of an FP8 q are multiplied by, which others call its descale: a number, or an array
            with no axes, `[kv_heads]` or `[sequences, kv_heads]`. On a GPU, a number costs a launch that a tensor
            spares.
        k_scale: Likewise, for an FP8 k. `append` divides new keys by it, and saturates.
        v_scale: Likewise, for an FP8 v.
        precision: With `"8bit"`, the call may quantise 16-bit inputs to multiply faster, and has no gradient. A device
            with no such kernel computes exactly.
        layout: `"bhld"` if q, k, v and the output have heads before length, and `"bhld->blhd"` if all but the output
            do, as in most models' layers.
        device: `"auto"` or `None` computes where the arrays live. For arrays in host memory, `"reference"` computes
            slowly in float64, and `"cuda"`, `"cuda:N"`, `"wgpu"` or `"wgpu:N"` copies them to that GPU and back.
            `"emu:sm_90a"` and the like run a GPU's kernels on the emulator. It may be a `torch.device`.
        threads: The most CPU threads to use; by default `torch.get_num_threads()` for tensors, else all cores.
        sm_margin: How many of a GPU's SMs the persistent kernels leave to other streams, such as NCCL's.
        append: New keys and values, which are written into the KV cache k and v after `kv_lengths`, with RoPE if that
            is asked for, and attended to as well. `kv_lengths` is left as it is. With a slot mapping they go where
            that says.
        return_lse: Also returns the LSE, the natural log-sum-exp of each query's scores: float32,
            `[batch, heads, q_len]`.
        out: An array to write the output into, which shares no memory with the inputs.

    Returns:
        The output, `[batch, q_len, heads, v_head_dim]`, or `(output, lse)`, as arrays of q's kind. A query that sees
        no key gives zeros, and an LSE of `-inf`.

    Raises:
        TypeError: An argument is of the wrong kind or dtype, or a function cannot be traced.
        ValueError: Shapes, devices or options do not fit, or `out` overlaps an input.
        NotImplementedError: The device has no kernel for these arguments, or a gradient is needed with `out`, with
            `append`, through FP8 or `"8bit"`, or for `alibi_slopes`.
        MemoryError: The host's memory ran out. A GPU's raises `torch.OutOfMemoryError`.
        RuntimeError: The device is missing, or failed.
    """
    return attend(q, k, v, options, return_lse, out, append)  # type: ignore[arg-type]


show_keywords(attention)
