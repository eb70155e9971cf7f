"""Importing this makes `attn_implementation="heedful"` work in Hugging Face transformers. It patches nothing."""

try:
    from transformers import AttentionInterface, AttentionMaskInterface
except ImportError as error:
    raise ImportError("heedful.transformers needs transformers 5: pip install 'heedful[transformers]'") from error

# The operators must exist before the compiler meets a call.
import heedful._operators  # noqa: F401
from heedful.transformers._forward import attention_forward
from heedful.transformers._translate import make_mask

__all__ = ["attention_forward", "make_mask"]

AttentionInterface.register("heedful", attention_forward)
AttentionMaskInterface.register("heedful", make_mask)
