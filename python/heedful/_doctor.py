"""`heedful.doctor`: its signature and its report. The work is in `crates/doctor`."""

import ast
import ctypes
import json
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from heedful import _native
from heedful._options import Anchor, Window

if TYPE_CHECKING:
    from heedful._worker.worker import Worker

Contract: TypeAlias = Literal[
    "flash_attn",
    "flash_attn_kvcache",
    "flash_attn_3",
    "flash_attn_4",
    "flash_mla",
    "sdpa",
    "mlx",
    "mps_flash_attn",
    "auto",
]
Arch: TypeAlias = Literal["sm_80", "sm_90a", "sm_100a"]
DType: TypeAlias = Literal["f32", "f16", "bf16"]
Grain: TypeAlias = Literal["sequence", "head", "token", "tensor"]
Kernel: TypeAlias = Callable[..., Any] | str

_SECONDS_IN_THIS_PROCESS = 60.0


class Settings(TypedDict, total=False):
    """The keywords of `doctor`, for functions that pass them on."""

    contract: Contract
    dtype: DType | None
    arrays: str | None
    reproducers: str | os.PathLike[str] | None
    timeout: float | None
    emulate: Arch | None
    budget: float | None
    shapes: Sequence[Mapping[str, int]]
    causal: bool | None
    window: Window | None
    scale: float | None
    softcap: float | None
    dropout: float | None
    anchor: Anchor | None
    fp8: bool
    fp8_scales: Grain | None
    fixed: Mapping[str, Any] | None


@dataclass(frozen=True)
class Finding:
    """One fault."""

    kind: str
    """The likeliest cause, as in `"no-rescale"`."""
    also_fits: list[str]
    """Other causes that the evidence does not tell from it."""
    convention: bool
    """Whether some libraries do this on purpose."""
    evidence: str
    """What was seen and measured."""
    may_follow: list[str]
    """Other failures, which may be no more than its consequences."""
    reproducer: Path | None
    """A file with the smallest input found that shows it."""
    lines: list[str] = field(default_factory=list)
    """With `emulate`, each `FILE:LINE` at which the emulator saw its cause."""
    emulator: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """What the emulator saw there, as in the JSON of `heedful emulate`."""


@dataclass(frozen=True)
class Check:
    """One of the doctor's experiments."""

    name: str
    status: Literal["passed", "failed", "not testable"]
    detail: str | None
    """What it found, or why it could not be made."""


@dataclass(frozen=True)
class Report:
    """The result of an examination. `str` gives it as the command prints it."""

    verdict: Literal["correct", "faulty", "inconclusive"]
    findings: list[Finding]
    checks: list[Check] = field(repr=False)
    limits: list[str] = field(repr=False)
    """What the kernel refuses."""
    notes: list[str] = field(repr=False)
    coverage: dict[str, Any] = field(repr=False)
    """What was tried: the parameters that were `exercised` and `unexercised`, the `widths`, the `pairs` and more."""
    json: str = field(repr=False)
    """All of this, as `--json` writes it."""
    html: str = field(repr=False)
    """A page with heat maps, as `--html` writes it."""
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


def doctor(
    kernel: Kernel,
    *,
    contract: Contract = "flash_attn",
    dtype: DType | None = None,
    arrays: str | None = None,
    reproducers: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    emulate: Arch | None = None,
    budget: float | None = None,
    shapes: Sequence[Mapping[str, int]] = (),
    causal: bool | None = None,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float | None = None,
    anchor: Anchor | None = None,
    fp8: bool = False,
    fp8_scales: Grain | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> Report:
    """Probes an attention kernel from outside, and says what is wrong with it.

    Args:
        kernel: A function of q, k and v, which is called in this process. Or `"MODULE:FUNCTION"`, which is run in a
            process of its own, so that a crash is a finding too.
        contract: Whose signature and conventions it should have. With `"auto"` they are found out.
        dtype: What to pass; by default the first of f32, bf16 and f16 that it takes.
        arrays: `"numpy"`, `"torch"`, `"torch:cuda"`, `"torch:mps"` or `"mlx"`; by default the first that it takes.
        reproducers: The folder for the findings' reproducers; by default a new temporary one.
        timeout: The seconds after which a call counts as hung. In this process it is 60 by default, and only
            Python code can be stopped.
        emulate: The chip to emulate for its CUDA, Triton or CuTe DSL kernels. The kernel must be given by its name.
        budget: With `emulate`, the seconds to keep within, by leaving out the costliest probes; by default 90. The
            verdict is then at best inconclusive. With `math.inf` none is left out.
        shapes: Shapes to try beside the doctor's own, each with any of `batch`, `q_len`, `kv_len`, `heads`,
            `kv_heads`, `head_dim` and `v_head_dim`.
        causal: Whether those have a causal mask. For a kernel with no such parameter, whether it always applies one;
            by default that is found out.
        window: Their sliding window, or the one that is built into the kernel.
        scale: Likewise, the factor on the scores.
        softcap: Likewise, the soft cap.
        dropout: The rate at which to try dropout.
        anchor: Where queries stand among the keys, if not as in the contract.
        fp8: Passes FP8 (e4m3) tensors in every call.
        fp8_scales: What has an FP8 scale of its own; by default that is found out.
        fixed: Keywords to pass in every call. For a kernel in another process they must be literals.

    Raises:
        ValueError: An option is unknown, or the kernel cannot be found or called.
        RuntimeError: The examination could not be finished.
    """
    flags = {"contract": contract, "dtype": dtype, "arrays": arrays, "reproducers": reproducers, "timeout": timeout}
    flags |= {"scale": scale, "softcap": softcap, "dropout": dropout, "anchor": anchor, "fp8-scales": fp8_scales}
    flags |= {"emulate": emulate, "budget": budget}
    flags["window"] = window and ",".join(map(str, window))
    arguments = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    arguments += ["--shape=" + ",".join(f"{name}={size}" for name, size in shape.items()) for shape in shapes]
    arguments += ["--fp8"] * fp8 + ["--causal" if causal else "--no-causal"] * (causal is not None)
    if isinstance(kernel, str):
        arguments += [f"--set={name}={_spelt(name, value)}" for name, value in (fixed or {}).items()]
        text, report, html = _native.doctor([*arguments, f"--python={kernel}", f"--interpreter={sys.executable}"], None)
    elif emulate is not None:
        raise ValueError('the emulator needs a process of its own; give the kernel as "MODULE:FUNCTION"')
    elif callable(kernel):
        name = f"{getattr(kernel, '__module__', '')}:{getattr(kernel, '__qualname__', type(kernel).__name__)}"
        channel = _Channel(kernel, contract, arrays, fixed or {}, timeout or _SECONDS_IN_THIS_PROCESS)
        text, report, html = _native.doctor([*arguments, f"--python={name}"], channel)
    else:
        raise TypeError(f'the kernel has the type {type(kernel).__name__}; give a function, or "MODULE:FUNCTION"')

    parsed = json.loads(report)
    findings = [
        Finding(**each | {"reproducer": each["reproducer"] and Path(each["reproducer"])}) for each in parsed["findings"]
    ]
    checks = [Check(**each) for each in parsed["checks"]]
    remarks = parsed["limits"], parsed["notes"], parsed["coverage"]
    return Report(parsed["verdict"], findings, checks, *remarks, report, html, text)


def _spelt(name: str, value: object) -> str:
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        raise ValueError(f"fixed[{name!r}] is no literal; give the kernel as a function, not by its name") from None
    return repr(value)


class _Hung(BaseException):
    """Not an `Exception`, so that the kernel does not catch it."""


class _Channel:
    """Carries the doctor's calls to a function in this process."""

    def __init__(
        self, kernel: Callable[..., Any], contract: str, arrays: str | None, fixed: Mapping[str, Any], timeout: float
    ) -> None:
        self._arguments, self.timeout = (kernel, contract, arrays, fixed), timeout
        self._worker: Worker

    def greet(self, folder: str) -> str:
        from heedful._worker.errors import summary
        from heedful._worker.worker import Worker

        try:
            self._worker = Worker(*self._arguments)
        except Exception as error:
            return f"failed {summary(error)}"
        return self._worker.greet(folder)

    def answer(self, line: str) -> str | None:
        """The reply, or `None` if the call hung."""
        interrupt = (ctypes.c_ulong(threading.get_ident()), ctypes.py_object(_Hung))
        watchdog = threading.Timer(self.timeout, ctypes.pythonapi.PyThreadState_SetAsyncExc, interrupt)
        watchdog.start()
        try:
            return self._worker.answer(line)
        except _Hung:
            return None
        finally:
            watchdog.cancel()
