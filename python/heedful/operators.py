"""Importing this registers `torch.ops.heedful`, which a program needs before it loads an exported graph."""

import heedful._operators  # noqa: F401

__all__: list[str] = []
