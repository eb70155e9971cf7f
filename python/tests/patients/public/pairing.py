"""Making a faulty kernel and its twin from one function, and checking their arguments, in either framework."""

import inspect

import numpy as np


def _pair(kernel):
    """The faulty kernel and its twin: `kernel` with its first argument, `bug`, fixed and hidden."""
    signature = inspect.signature(kernel)

    def bind(bug):
        @np.errstate(all="ignore")
        def call(*args, **kwargs):
            return kernel(bug, *args, **kwargs)

        call.__name__ = call.__qualname__ = kernel.__name__[1:] + ("" if bug else "_twin")
        call.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return call

    return bind(True), bind(False)


def _check(q, k, v):
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError("the number of query heads must be a multiple of the number of KV heads")
    if q.shape[-1] != k.shape[-1] or q.shape[-1] == 0 or k.shape[:-1] != v.shape[:-1]:
        raise ValueError("q and k must have one positive head dimension, and k and v the same keys and heads")
