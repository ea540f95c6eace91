"""Random inputs for a problem."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir.nodes import GatherOp, LoopOp, MatmulOp, Val, exprs_for
from cutlass_fuse.ir.sampling import Grid, Positions, positions_of
from cutlass_fuse.runtime.problem import Problem
from cutlass_fuse.specs import TensorSpec

Array = NDArray[Any]

PATTERN_ELEMENTS = 1_048_573  # a prime, so that repeats of it never line up with rows or tiles


def span(spec: TensorSpec) -> int:
    """How many elements lie from a tensor's first to its last."""
    if 0 in spec.shape:
        return 0
    return 1 + sum((n - 1) * stride for n, stride in zip(spec.shape, spec.strides, strict=True))


def offsets_of(spec: TensorSpec, grid: Grid, period: int | None = None) -> Positions:
    """How far each element of the grid lies from the tensor's first. With a `period`, the result
    may still be up to one period too large for each axis."""
    steps = map(np.multiply, positions_of(grid, spec.shape), spec.strides)
    return np.asarray(sum(np.ix_(*(step % period if period else step for step in steps))), np.int64)


def elements_of(pattern: Array, spec: TensorSpec, grid: Grid) -> Array:
    """Those on `grid`, of a tensor whose memory repeats `pattern`."""
    if any(along is not None for along in grid):
        return np.take(pattern, offsets_of(spec, grid, pattern.size), mode="wrap")
    strides = [stride * pattern.itemsize for stride in spec.strides]
    memory = np.resize(pattern, span(spec)).view(np.uint8)
    return np.ndarray(spec.shape, pattern.dtype, memory, strides=strides)


def products(problem: Problem) -> list[MatmulOp]:
    exprs = [expr for fusion in problem.fusions for expr in fusion.live_exprs()]
    return [expr for expr in exprs if isinstance(expr, MatmulOp)]


def has_loop(problem: Problem) -> bool:
    return any(isinstance(e, LoopOp) for fusion in problem.fusions for e in fusion.live_exprs())


def _feeds(value: Val, consumer: Val) -> bool:
    return value is consumer or any(value in expr.inputs for expr in exprs_for([consumer]))


def _integers(value: Val, count: int, generator: np.random.Generator) -> Array:
    """Valid group offsets or indices, where the function uses them so."""
    limit = 2 if value.dtype is DType.bool else 100
    for expr in value.fusion.live_exprs():
        if isinstance(expr, MatmulOp) and len(expr.inputs) == 3 and _feeds(value, expr.inputs[2]):
            return np.arange(1, count + 1) * expr.output.shape[0] // max(count, 1)
        if isinstance(expr, GatherOp) and _feeds(value, expr.inputs[1]):
            limit = max(1, expr.inputs[0].shape[expr.axis])
    return generator.integers(-limit if value.dtype is DType.i8 else 0, limit, count)


def random_patterns(problem: Problem) -> dict[int, Array]:
    """For each tensor input, elements to repeat over its span. The same every time."""
    generator = np.random.default_rng(0)
    depth = max((product.inputs[0].shape[-1] for product in products(problem)), default=1)
    scale = max(depth, 1) ** -0.25  # Products then have unit variance, as in a trained model.
    # A loop that ends on the user's data may never end on negative numbers or zeros.
    positive = has_loop(problem)
    values = [value for fusion in problem.fusions for value in fusion.inputs]
    patterns = {}
    for slot, (value, spec) in enumerate(zip(values, problem.inputs, strict=True)):
        if spec is None:
            continue
        count = min(span(spec), PATTERN_ELEMENTS)
        if spec.dtype.kind != "float":
            pattern = _integers(value, count, generator)
        elif positive:
            pattern = generator.uniform(0.5, 1.5, count) * scale**2
        else:
            pattern = generator.standard_normal(count, np.float32) * scale
        patterns[slot] = pattern.astype(spec.dtype.numpy)
    return patterns
