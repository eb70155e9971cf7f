"""Which of a function's parameters takes each option."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from .errors import Refusal

_FLASH = {"causal": "causal", "scale": "softmax_scale", "window": "window_size", "softcap": "softcap"}
_TORCH = {"causal": "is_causal", "scale": "scale", "mask": "attn_mask"}
# What each contract calls its options. The original `mps_flash_attn` does not define the ends of its window.
_CONTRACTS: dict[str, dict[str, str]] = {
    "flash_attn": _FLASH | {"alibi": "alibi_slopes", "lse": "return_attn_probs"},
    "flash_attn_kvcache": _FLASH
    | {"alibi": "alibi_slopes", "lse": "return_softmax_lse", "lengths": "cache_seqlens", "pages": "block_table"},
    "sdpa": _TORCH | {"bias": "attn_mask", "groups": "enable_gqa"},
    "mlx": {"causal": "mask", "scale": "scale", "mask": "mask", "bias": "mask"},
    "mps_flash_attn": _TORCH,
}
# A parameter with one of these names is used under any contract.
_ALIASES = {
    "causal": ("causal", "is_causal"),
    "scale": ("softmax_scale", "scale", "sm_scale"),
    "window": ("window_size", "window"),
    "softcap": ("softcap",),
    "alibi": ("alibi_slopes",),
    "mask": ("attn_mask", "mask"),
    "bias": ("attn_bias", "bias"),
    "lse": ("return_attn_probs", "return_softmax_lse", "return_lse"),
    "lengths": ("cache_seqlens", "kv_lengths"),
    "pages": ("block_table", "page_table"),
    "groups": ("enable_gqa",),
    "dropout": ("dropout_p",),
    "out": ("out",),
}
# What a parameter with no default gets when its option is not in use.
_OFF = {"causal": False, "window": (-1, -1), "softcap": 0.0, "lse": False, "groups": False, "dropout": 0.0}


class Binding:
    """The keywords of one function."""

    def __init__(self, function: Callable[..., Any], contract: str) -> None:
        parameters = _parameters(function)
        self._takes_any = parameters is None or any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = {each.name: each for each in parameters or [] if each.kind is not each.VAR_KEYWORD}
        self._contract = _likeliest_contract(function, named) if contract == "auto" else contract

        self.names: dict[str, str] = {}
        for option, aliases in _ALIASES.items():
            own = _CONTRACTS[self._contract].get(option)
            found = [name for name in (own, *aliases) if name in named] + [own] * self._takes_any
            if found and found[0] is not None:
                self.names[option] = found[0]
        window = named.get(self.names.get("window", ""))
        if window is not None and (isinstance(window.default, int) or self._contract in ("mlx", "mps_flash_attn")):
            del self.names["window"]

        self._unused = [name for name in named if name not in (*self.names.values(), "deterministic")]
        required = {name for name, each in named.items() if each.default is each.empty}
        self._required = {option for option, name in self.names.items() if name in required}
        if unknown := required - set(self.names.values()):
            raise TypeError(f"nothing is known to pass for {', '.join(sorted(unknown))}; wrap the function")

    def features(self) -> list[str]:
        """The words of the greeting."""
        needs = self._required & {"scale", "pages"} | ({"scale"} if self._contract == "mlx" else set())
        words = [*self.names, *(f"needs-{option}" for option in needs), f"unused={','.join(self._unused)}"]
        return words + ["any-keyword"] * self._takes_any

    def keywords(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that ask for `options`."""
        given = {option: value for option, value in options.items() if option in self.names}
        if self.names.get("causal") == "mask" and "causal" in given:
            given["causal"] = "causal"
        if self.names.get("window") == "window" and "window" in given:
            given["window"] = tuple(None if side < 0 else side for side in given["window"])
        keywords = {self.names[option]: value for option, value in given.items()}
        if len(keywords) < len(given):
            raise Refusal("it takes one mask at a time")
        return {self.names[option]: _OFF.get(option) for option in self._required} | keywords


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """Those after q, k and v, if the function has a signature."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    if len(positional) < 3 and all(each.kind is not each.VAR_POSITIONAL for each in parameters):
        raise TypeError("its first three parameters must be q, k and v")
    return [each for each in parameters if each not in positional[:3] and each.kind is not each.VAR_POSITIONAL]


def _likeliest_contract(function: Callable[..., Any], named: Mapping[str, inspect.Parameter]) -> str:
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    if package == "mlx" or named.keys() == {"scale", "mask"}:
        return "mlx"
    if "is_causal" in named and "window_size" in named:
        return "mps_flash_attn"
    if "is_causal" in named or (package == "torch" and not named):
        return "sdpa"
    return "flash_attn_kvcache" if "cache_seqlens" in named else "flash_attn"
