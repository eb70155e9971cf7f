"""Attention over a sequence that is shared among the ranks of a `torch.distributed` process group."""

from heedful.distributed._attention import ring_attention
from heedful.distributed._shards import shard, unshard

__all__ = ["ring_attention", "shard", "unshard"]
