"""The `position_ids` and `cu_seq_lens_q` that a model was called with, which mark packed documents.

The mask interface is never told them. Some layers are not either, and the others cannot tell a caller's positions from
the range that the model makes when there are none, which is not worth waiting for.
"""

import functools
import inspect
import threading
from typing import Any

from torch import Tensor

from heedful.transformers._mixing import Need
from heedful.transformers._separating import in_rows, with_bounds


class Given(threading.local):
    """Those of the innermost model that is running in this thread, if it is watched."""

    def __init__(self) -> None:
        self.is_known = False
        self.positions: Tensor | None = None
        self.stated: Tensor | None = None


given = Given()
# Each class that is wrapped, and the `forward` that it had.
_watched: dict[type, Any] = {}


def watch(model: Any, need: Need) -> None:
    """Wraps the `forward` of one of transformers' own models. What any other does with its arguments is unknown."""
    owner: Any = next(base for base in type(model).__mro__ if "forward" in vars(base))
    if not owner.__module__.startswith("transformers.models."):
        return
    model._heedful_need = need
    parameters = inspect.signature(owner.forward).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
    if owner not in _watched and ("position_ids" in names or (need != "nothing" and "input_ids" in names)):
        _watched[owner] = owner.forward
        _wrap(owner, names)
    # In a model that accelerate has spread over devices, its hook calls the method that it found then.
    if owner in _watched and getattr(vars(model).get("_old_forward"), "__func__", None) is _watched[owner]:
        model._old_forward = owner.forward.__get__(model)


def _wrap(owner: Any, names: list[str]) -> None:
    forward = owner.forward
    index = names.index("position_ids") if "position_ids" in names else len(names)

    def noting(self: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], is_searched: bool) -> Any:
        outer = given.is_known, given.positions, given.stated
        positions = arguments[index] if index < len(arguments) else keywords.get("position_ids")
        given.is_known, given.stated = True, keywords.get("cu_seq_lens_q")
        given.positions = None if is_searched else positions
        try:
            return forward(self, *arguments, **keywords)
        finally:
            given.is_known, given.positions, given.stated = outer

    @functools.wraps(forward)
    def separating(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.config._attn_implementation != "heedful":
            return forward(self, *arguments, **keywords)
        need = getattr(self, "_heedful_need", "nothing")
        # Too many arguments are for the model to refuse.
        if need == "nothing" or len(arguments) > len(names):
            return noting(self, arguments, keywords, False)

        def run(inputs: dict[str, Any], is_searched: bool) -> Any:
            return noting(self, (), inputs, is_searched)

        inputs = dict(**dict(zip(names, arguments, strict=False)), **keywords)
        return with_bounds(inputs, run) if need == "bounds" else in_rows(self, inputs, run)

    owner.forward = separating
