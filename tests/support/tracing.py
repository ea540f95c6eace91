"""Compares traced functions, as the evaluator runs them, with torch and with plain Python."""

import numpy as np
import torch

import cutlass_fuse as cf


def randn(*shape, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def assert_same(got, expected):
    """Equal in structure, shapes and dtypes, and in value to the precision of the dtype."""
    __tracebackhide__ = True
    torch.testing.assert_close(got, expected, equal_nan=True)


def agrees_with_torch(function, *args, **kwargs):
    __tracebackhide__ = True
    assert_same(cf.fuse(function)(*args, **kwargs), function(*args, **kwargs))
    return True


def per_element(function, *args):
    """What `function` gives when Python calls it on each element in turn."""
    return np.vectorize(function, otypes=[np.float64])(*args)
