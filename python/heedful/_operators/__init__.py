"""Heedful as `torch.library` operators, for the compiler and for dispatch modes. Importing this registers them."""

from heedful._operators import counting, maximising  # noqa: F401
from heedful._operators.appending import append
from heedful._operators.arguments import plain
from heedful._operators.attending import attention
from heedful._operators.differentiating import backward, differentiate
from heedful._operators.indexing import true_indices
from heedful._operators.masking import block_mask, digest
from heedful._operators.merging import merge
from heedful._operators.searching import search
from heedful._operators.seeding import draw_seed, host_seed
from heedful._operators.selecting import indexer

__all__ = [
    "append",
    "attention",
    "backward",
    "block_mask",
    "differentiate",
    "digest",
    "draw_seed",
    "host_seed",
    "indexer",
    "merge",
    "plain",
    "search",
    "true_indices",
]
