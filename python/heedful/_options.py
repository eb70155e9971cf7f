"""The options of `heedful.attention` and `heedful.backward`, which travel by name to the operators and to Rust.

A new one is a row of `OPTIONS`, a keyword of `Keywords`, an entry in the docstring of `heedful.attention`, and a line
of `crates/python/src/options.rs`.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

Anchor: TypeAlias = Literal["bottom-right", "top-left"]
Layout: TypeAlias = Literal["blhd", "bhld", "bhld->blhd"]
Precision: TypeAlias = Literal["exact", "8bit"]
Window: TypeAlias = tuple[int | None, int | None]
# What an optional tensor is converted to. "like q" is the output's dtype if it has that, and otherwise float32.
Elements: TypeAlias = Literal["int32", "bool", "float32", "like q", "any"]

# For the drop-ins: "bhld", with the output and the gradients in memory as under "bhld->blhd". A transposed view of that
# layout's output would cost a fifth of a tiny call, and a node of autograd.
TRANSPOSED = "bhld in blhd"
# The layouts whose output has heads before length.
HEADS_FIRST = ("bhld", TRANSPOSED)

# The optional tensors that a call was given, by name.
Extras: TypeAlias = dict[str, Any]
# Its other options, likewise. One that is left out has its default, and costs the call nothing. Rust checks them.
Settings: TypeAlias = dict[str, Any]


class TorchDevice(Protocol):
    """A `torch.device`, described so that PyTorch need not be installed."""

    @property
    def type(self) -> str: ...


Device: TypeAlias = str | TorchDevice | None


class Keywords(TypedDict, total=False):
    """The public signature, for type checkers and for `help`."""

    causal: bool
    window: Window | None
    scale: float | None
    anchor: Anchor
    softcap: float | None
    alibi_slopes: Any
    bias: Any
    mask: Any
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    block_mask: Any
    indices: Any
    index_block: int | None
    sinks: Any
    dropout: float
    seed: Any
    deterministic: bool
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    kv_lengths: Any
    left_padding: Any
    page_table: Any
    q_scale: Any
    k_scale: Any
    v_scale: Any
    precision: Precision
    layout: Layout
    device: Device
    threads: int | None
    sm_margin: int


@dataclass(frozen=True, slots=True)
class Extra:
    """An optional tensor.

    Attributes:
        has_gradient: The backward pass returns one. Any other tensor that requires a gradient is refused.
        is_per_score: It broadcasts to `[batch, heads, q_len, slots]`.
        sequence_rank: With this many axes, its first has an entry for each sequence.
    """

    name: str
    elements: Elements
    has_gradient: bool = False
    is_per_score: bool = False
    sequence_rank: int | None = None


@dataclass(frozen=True, slots=True)
class Setting:
    """An option that is no tensor.

    Attributes:
        schema_type: Its type in an operator's schema.
        schema_names: The arguments that hold it there, if that is not one of its own name.
    """

    name: str
    schema_type: str
    default: bool | int | float | str | None = None
    schema_names: tuple[str, ...] = ()


# As in crates/core/src/expr/mods.rs.
MAX_TENSORS = 8
# The names of the tensors that each function loads from.
LOADED = {role: tuple(f"{role}_tensor_{nth}" for nth in range(MAX_TENSORS)) for role in ("score", "mask")}
# What FP8 tensors are multiplied by. Each may also be given as a number.
SCALES = ("q_scale", "k_scale", "v_scale")

# In the order of the operators' arguments. Exported graphs pass those by position, so a new one goes last.
OPTIONS: tuple[Extra | Setting, ...] = (
    Extra("bias", "like q", has_gradient=True, is_per_score=True),
    Extra("sinks", "float32", has_gradient=True),
    Extra("mask", "bool", is_per_score=True),
    Extra("alibi_slopes", "float32", sequence_rank=2),
    Extra("seed", "int32"),
    Extra("cu_seqlens_q", "int32"),
    Extra("cu_seqlens_k", "int32"),
    Extra("kv_lengths", "int32", sequence_rank=1),
    Extra("left_padding", "int32", sequence_rank=1),
    Extra("page_table", "int32", sequence_rank=2),
    Setting("causal", "bool", False),
    Setting("window", "SymInt?", schema_names=("left", "right")),
    Setting("scale", "float?"),
    Setting("anchor", "str", "bottom-right"),
    Setting("softcap", "float?"),
    Setting("dropout", "float", 0.0),
    Setting("seed", "SymInt", 0, schema_names=("fixed_seed",)),
    Setting("deterministic", "bool", False),
    Setting("layout", "str", "blhd"),
    Setting("device", "str", "auto"),
    Setting("threads", "int?"),
    # `_functions` and `_blocks` make all these from the three keywords in `FUNCTIONS`.
    Setting("score_mod", "str?"),
    Setting("score_scalars", "SymInt[]?"),
    # A bit for each score tensor whose gradient a backward pass returns.
    Setting("score_gradients", "int", 0),
    Setting("mask_mod", "str?"),
    Setting("mask_scalars", "SymInt[]?"),
    Setting("block_size", "int[]?"),
    Extra("block_mask", "int32", sequence_rank=4),
    *(Extra(name, "any", has_gradient=role == "score") for role, names in LOADED.items() for name in names),
    *(Extra(name, "float32", sequence_rank=2) for name in SCALES),
    Setting("precision", "str", "exact"),
    Extra("indices", "int32"),
    Setting("index_block", "int?"),
    # For our own callers, who have made v as a view of k that nobody else sees: dk may then include dv.
    Setting("joins_gradients", "bool", False),
    Setting("sm_margin", "int", 0),
    # For our own callers, who will merge the output and round it then: it is float32.
    Setting("unrounded", "bool", False),
)
EXTRAS = {option.name: option for option in OPTIONS if isinstance(option, Extra)}
SETTINGS = {option.name: option for option in OPTIONS if isinstance(option, Setting)}
FUNCTIONS = frozenset({"score_mod", "mask_mod", "block_mask"})
# The settings that a caller's keywords are, as they come.
GIVEN_SETTINGS = frozenset(SETTINGS.keys() & Keywords.__annotations__.keys() - FUNCTIONS)


def setting(settings: Settings, name: str) -> Any:
    """Its value, or else its default."""
    return settings.get(name, SETTINGS[name].default)


def flag(name: str, value: Any) -> bool:
    """Checks a flag that does not reach the native half as it was given."""
    if value not in (False, True):
        raise TypeError(f"{name} is {value!r}; give True or False")
    return bool(value)


def show_keywords(function: Any) -> None:
    """Spells out `**options` for `help` and `inspect`. Real parameters would have each call look up every default."""
    signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
    *own, _ = signature.parameters.values()
    options = [
        inspect.Parameter(name, keyword, default=None if name in EXTRAS else SETTINGS[name].default, annotation=hint)
        for name, hint in Keywords.__annotations__.items()
    ]
    function.__signature__ = signature.replace(parameters=sorted(options + own, key=lambda each: each.kind))
