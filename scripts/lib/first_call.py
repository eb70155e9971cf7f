"""Calls an installed heedful once, where there is NumPy but neither pytest nor PyTorch."""

import platform

import numpy as np

import heedful

zeros = np.zeros((1, 4, 1, 1), np.float32)
values = np.arange(4, dtype=np.float32).reshape(zeros.shape)
running_means = heedful.attention(zeros, zeros, values, causal=True)
np.testing.assert_allclose(running_means.ravel(), [0, 0.5, 1, 1.5], rtol=1e-6)
print(f"heedful {heedful.__version__} works in Python {platform.python_version()}")
