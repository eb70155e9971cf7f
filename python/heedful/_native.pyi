from typing import Any

__all__ = ["VERSION", "attention", "command", "doctor", "search"]

VERSION: str

def attention(
    q: object,
    k: object,
    v: object,
    causal: bool,
    window: tuple[int | None, int | None] | None,
    scale: float | None,
    anchor: str,
    layout: str,
    return_lse: bool,
    out: object | None,
    device: object,
    threads: int | None,
    /,
) -> Any: ...
def command(args: list[str]) -> int: ...
def doctor(args: list[str], channel: object | None) -> list[str]: ...
def search(values: object, axis: int | None, largest: bool, /) -> Any: ...
