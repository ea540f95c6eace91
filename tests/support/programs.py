"""Runs a function written for torch as compiled kernels, against itself in float64."""

import numpy as np
import torch

import cutlass_fuse as cf
from support.reference import matches, random_array


def arrays(*shapes, dtype="bf16", scale=1.0):
    """Random arrays, the same for the same arguments."""
    return [random_array(shape, dtype, seed=i, scale=scale) for i, shape in enumerate(shapes)]


def operands(m, n, k=64, dtype="bf16"):
    """x and a Linear weight, whose product has a variance of about 1. `m` may be a shape."""
    rows = m if isinstance(m, tuple) else (m,)
    x = random_array((*rows, k), dtype, seed=100)
    return x, random_array((n, k), dtype, seed=101, scale=k**-0.5)


def widened(argument):
    if not isinstance(argument, np.ndarray):
        return argument
    is_exact = argument.dtype.kind in "biu"
    return torch.from_numpy(argument.copy() if is_exact else argument.astype(np.float64))


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def check(device, function, *args, config=None, reference=None, **options):
    """Asserts that every result matches, and returns the plan."""
    fused = cf.fuse(function, **options)
    if config is not None:
        fused = fused.with_config(config)
    results = as_tuple(device.run(fused, *args))
    expected = as_tuple((reference or function)(*map(widened, args)))
    plan = device.plan(fused, *args)
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert matches(result, wanted.numpy()), f"output {number} of\n{plan}"
    return plan


def assert_one_gemm(plan, passes=0):
    """One product, at most so many passes, and no temporary near the size of the product."""
    (gemm,) = plan.gemms
    assert len(plan.kernels) <= 1 + passes, plan
    assert not [note for note in plan.notes if "not fused" in note], plan
    elements = gemm.problem.m * gemm.problem.n * gemm.product.batch
    assert plan.workspace_bytes < elements, plan
