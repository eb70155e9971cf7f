"""FlexAttention's `mask_mod` and `score_mod` on a CPU, in f32. FlexAttention has no backward pass there."""

from functools import partial

import torch
from torch.nn.attention.flex_attention import create_block_mask, create_mask

import timing
from heedful.compat import flex_attention
from rows.peers import compiled_flex, heads_first
from rows.prefill import written_mods
from rows.row import Forward, Row, Rows, flops, passes


def written(h: int, n: int, d: int, kind: str) -> Row:
    """Block masks are built outside the timed step."""
    q, k, v = (torch.randn(1, n, h, d) for _ in range(3))
    mask_mod, score_mod = written_mods(kind, h, n, "cpu")
    theirs = create_block_mask(mask_mod, None, None, n, n, device="cpu") if mask_mod else None
    ours = flex_attention.create_block_mask(mask_mod, None, None, n, n, device="cpu") if mask_mod else None
    calls: dict[str, Forward] = {
        "flex": partial(heads_first, compiled_flex(), q, k, v, score_mod=score_mod, block_mask=theirs),
        "ours": partial(heads_first, flex_attention.flex_attention, q, k, v, score_mod=score_mod, block_mask=ours),
    }
    pairs = int(create_mask(mask_mod, 1, 1, n, n, device="cpu").count_nonzero()) if mask_mod else n * n
    return Row(passes(calls), flops(h * pairs, d), unit="GFLOP/s", method=timing.CPU)


ROWS: Rows = {
    "cpu-written/documents": partial(written, 8, 4096, 128, "documents"),
    "cpu-written/prefix": partial(written, 8, 2048, 128, "prefix"),
    "cpu-written/neighbours": partial(written, 8, 4096, 64, "neighbours"),
    "cpu-written/blocks": partial(written, 8, 4096, 128, "blocks"),
    "cpu-written/alibi": partial(written, 8, 2048, 128, "alibi"),
    "cpu-written/relative": partial(written, 8, 2048, 64, "relative"),
}
