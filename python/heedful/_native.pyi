from collections.abc import Sequence
from typing import Any

from heedful._options import Extras, Settings

__all__ = [
    "VERSION",
    "append",
    "attention",
    "backward",
    "block_mask",
    "coarse_limit",
    "command",
    "doctor",
    "host_seed",
    "indexer",
    "merge",
    "plain_settings",
    "plans_reused",
    "search",
    "usual_place",
]

VERSION: str

def append(
    q: object,
    caches: tuple[object, ...],
    new: tuple[object, ...],
    extras: Extras,
    rotary: Sequence[object] | None,
    settings: Settings,
    /,
) -> tuple[Any, Any]: ...
def attention(
    q: object, k: object, v: object, extras: Extras, settings: Settings, return_lse: bool, out: object | None, /
) -> Any: ...
def backward(
    inputs: Sequence[object],
    extras: Extras,
    settings: Settings,
    results: Sequence[object],
    dlse: object | None,
    wanted: Sequence[bool],
    /,
) -> list[Any]: ...
def block_mask(like: object, extras: Extras, settings: Settings, sizes: Sequence[int], /) -> Any: ...
def indexer(inputs: Sequence[object], extras: Extras, settings: Settings, top: int, compress_ratio: int, /) -> Any: ...
def merge(
    outs: Sequence[object], lses: Sequence[object], settings: Settings, return_lse: bool, out: object | None, /
) -> Any: ...
def plain_settings(settings: Settings, /) -> Settings: ...
def plans_reused() -> int: ...
def coarse_limit(dtype: str) -> float: ...
def host_seed(ordinal: int, /) -> int | None: ...
def usual_place(arrays: Sequence[object], widest: int, /) -> int | None: ...
def command(args: list[str]) -> int: ...
def doctor(args: list[str], channel: object | None) -> list[str]: ...
def search(values: object, axis: int | None, largest: bool, /) -> Any: ...
