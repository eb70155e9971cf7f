"""Which of a function's parameters takes each option."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from .errors import Refusal
from .names import ALIASES, CONTRACTS, KNOBS, OFF, SETTLED

# The words of the greeting, for the options that are not called the same there.
_WORDS = {
    "left": "window",
    "q_offsets": "varlen",
    "k_offsets": "packed-keys",
    "offsets": "varlen packed-keys one-offsets",
    "k_new": "append",
    "cos": "rotary",
    "append": "append rotary",
    "kv_scale": "k_scale",
}
_SCALES = ("q_scale", "k_scale", "v_scale", "kv_scale")
_NEEDS = {option: option for option in ("scale", "pages", "lengths", "sinks", "indices")}
_NEEDS |= {"q_offsets": "varlen", "offsets": "varlen"} | dict.fromkeys(_SCALES, "scales")


class Binding:
    """The keywords of one function. Those in `fixed` are passed as they are, in every call."""

    def __init__(self, function: Callable[..., Any], contract: str, fixed: Mapping[str, Any]) -> None:
        self._module, self._fixed = getattr(function, "__module__", None) or "", fixed
        self.inputs, parameters = _parameters(function)
        self._takes_any = parameters is None or any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = {each.name: each for each in parameters or [] if each.kind is not each.VAR_KEYWORD}
        if not self._takes_any and (strangers := fixed.keys() - named.keys()):
            raise TypeError(f"it has no parameter {', '.join(sorted(strangers))} to set")
        self.contract = _likeliest_contract(self._module, named) if contract == "auto" else contract
        self._named = named = {name: each for name, each in named.items() if name not in fixed}

        self.names: dict[str, str] = {}
        for option, aliases in ALIASES.items():
            own = CONTRACTS[self.contract].get(option)
            found = [name for name in (own, *aliases) if name in named] + [own] * self._takes_any
            if found and found[0] is not None and found[0] not in fixed and self._can_pass(option, found[0]):
                self.names[option] = found[0]

        others = [name for name in named if name not in self.names.values()]
        # FlashMLA's `num_splits` is a part of its schedule.
        self._settled = [
            name for name in others if name in SETTLED or (name == "num_splits" and "schedule" in self.names)
        ]
        self._knobs = {
            name: KNOBS[name.lower()] for name in others if name.lower() in KNOBS and name not in self._settled
        }
        self._unused = [name for name in others if name not in (*self._settled, *self._knobs)]
        self._required = {name for name, each in named.items() if each.default is each.empty}
        if unknown := self._required & {*self._unused, *SETTLED}:
            raise TypeError(f"nothing is known to pass for {', '.join(sorted(unknown))}; give --set NAME=VALUE")

    def _can_pass(self, option: str, name: str) -> bool:
        """Whether a parameter of a known name also has the known meaning."""
        if option == "window":
            return not isinstance(self._default(name), int) and self.contract not in ("mlx", "mps_flash_attn")
        if option == "append":
            return hasattr(self._package(), "Append")
        return self.inputs == 2 or option != "kv_scale"

    def features(self) -> list[str]:
        """The words of the greeting."""
        words = [_WORDS.get(option, option) for option in self.names]
        words += [f"needs-{_NEEDS[it]}" for it, name in self.names.items() if it in _NEEDS and name in self._required]
        flags = {
            "needs-scale": self.contract == "mlx" and "scale" in self.names,
            "latent": self.inputs == 2,
            "lse": True,
            "lse-without-sinks": self.contract == "flash_mla" or self.names.get("sinks") == "attn_sink",
            "descales": any(name.endswith("_descale") for name in self.names.values()),
            "scalar-scales": self._has_scalar_scales(),
            "held-seed": self._may_hold_seed(),
            "batch-slopes": "alibi" in self.names,
        }
        words += [word for word, holds in flags.items() if holds]
        # A function may return the LSE unasked, and one that takes any keyword may know the contract's.
        assumed = [option for option in sorted({"lse", *self.names}) if self.names.get(option) not in self._named]
        words.append(f"assumed={','.join(assumed)}")
        words += [f"knob={name}:{','.join(map(str, values))}" for name, values in self._knobs.items()]
        return [*words, f"unused={','.join(self._unused)}", f"settled={','.join([*self._fixed, *self._settled])}"]

    def keywords(self, options: Mapping[str, Any], knobs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that ask for `options`."""
        given = {option: value for option, value in self._spelt(options).items() if option in self.names}
        keywords = {self.names[option]: value for option, value in given.items()}
        if len(keywords) < len(given):
            raise Refusal("it takes one mask at a time")
        off = {name: OFF.get(option) for option, name in self.names.items()}
        off |= {name: values[0] for name, values in self._knobs.items()}
        keywords = {name: off.get(name) for name in self._required} | keywords | dict(knobs) | dict(self._fixed)
        return keywords | (self._schedule(options) if "schedule" in self.names else {})

    def _spelt(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """`options`, with each also in the other forms that a function may take it in."""
        spelt = dict(options)
        if self.names.get("causal") == "mask" and "causal" in spelt:
            spelt["causal"] = "causal"
        if "window" in spelt:
            spelt["left"], spelt["right"] = left, right = spelt["window"]
            name = self.names.get("window")
            if (
                name is None
                and "right" not in self.names
                and right >= 0
                and "causal" not in spelt
                and "left" in self.names
            ):
                raise Refusal("its window has no right side")
            default = self._default(name)
            if default == (None, None) or (
                default != (-1, -1) and (name == "window" or self.contract == "flash_attn_4")
            ):
                spelt["window"] = tuple(None if side < 0 else side for side in (left, right))
        if self._has_scalar_scales():
            spelt |= {scale: spelt[scale].item() for scale in _SCALES if scale in spelt}
        spelt |= {alias: spelt[it] for alias, it in (("offsets", "q_offsets"), ("kv_scale", "k_scale")) if it in spelt}
        if "k_new" in spelt and "append" in self.names:
            rotary = (
                self._package().Rotary(spelt["cos"], spelt["sin"], spelt["interleaved"]) if "cos" in spelt else None
            )
            spelt["append"] = self._package().Append(spelt["k_new"], spelt["v_new"], rotary)
        return spelt

    def _schedule(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """FlashMLA's, which serves one shape only."""
        (_, q_len, heads, _), kv_heads = options["q"].shape, options["k"].shape[2]
        made = sys.modules[self._module].get_mla_metadata(options["lengths"], q_len * heads // kv_heads, kv_heads)
        return {
            name: it
            for name, it in zip((self.names["schedule"], "num_splits"), made, strict=True)
            if name in self._named
        }

    def _may_hold_seed(self) -> bool:
        """Whether an argument that never varies may be dropout's seed, or its generator's state."""
        known = {name for option, names in ALIASES.items() if option != "seed" for name in names} | {*KNOBS, *SETTLED}
        fixed = [name for name, value in self._fixed.items() if value is not None and not isinstance(value, bool)]
        return any(name not in known for name in (*fixed, *self._unused))

    def _has_scalar_scales(self) -> bool:
        scales = [self._named[name] for option, name in self.names.items() if option in _SCALES]
        return any(isinstance(each.default, float) or each.annotation in (float, "float") for each in scales)

    def _default(self, name: str | None) -> object:
        return self._named[name].default if name in self._named else None

    def _package(self) -> Any:
        return sys.modules.get(self._module.partition(".")[0])


def _parameters(function: Callable[..., Any]) -> tuple[int, list[inspect.Parameter] | None]:
    """How many of the first are q, k and v, or q and one tensor for both; and the others, if it has a signature."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return 3, None
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    second, third, *_ = [each.name for each in positional[1:]] + ["", ""]
    is_option = third not in ("k", "v") and any(third in aliases for aliases in ALIASES.values())
    is_both = ("kv" in second or "latent" in second) and third not in ("v", "value", "values", "v_cache")
    inputs = 2 if is_option or is_both else 3
    if len(positional) < inputs and all(each.kind is not each.VAR_POSITIONAL for each in parameters):
        raise TypeError("its first three parameters must be q, k and v, or its first two q and kv")
    return inputs, [
        each for each in parameters if each not in positional[:inputs] and each.kind is not each.VAR_POSITIONAL
    ]


def _likeliest_contract(module: str, named: Mapping[str, inspect.Parameter]) -> str:
    package = module.partition(".")[0]
    if package == "mlx" or named.keys() == {"scale", "mask"}:
        return "mlx"
    if "is_causal" in named and "window_size" in named:
        return "mps_flash_attn"
    if "is_causal" in named or (package == "torch" and not named):
        return "sdpa"
    return "flash_attn_kvcache" if "cache_seqlens" in named else "flash_attn"
