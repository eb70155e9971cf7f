"""Python imports this at its start, since `heedful emulate` puts its folder first on the path."""

import importlib.machinery
import importlib.util
import os
import sys

import _heedful_emulate


def _run_hidden_namesake() -> None:
    """Runs the `sitecustomize` that would have been imported in place of this one."""
    here = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec(__name__, [folder for folder in sys.path if folder != here])
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_heedful_emulate.install()
_run_hidden_namesake()
