"""Random inputs for a problem, and whether two sets of results agree."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir.nodes import GatherOp, LoopOp, MatmulOp, Val, exprs_for
from cutlass_fuse.runtime.problem import Problem
from cutlass_fuse.specs import TensorSpec

Array = NDArray[Any]

PATTERN_ELEMENTS = 1_048_573  # a prime, so that repeats of it never line up with rows or tiles
_CHUNK_ELEMENTS = 2**22
# Two steps of each type. Finer types get one step of bf16, which may have been an intermediate.
_TOLERANCES = {DType.e5m2: 2**-1, DType.e4m3: 2**-2, DType.bf16: 2**-6}
_MOST_FLIPS = 64


def span(spec: TensorSpec) -> int:
    """How many elements lie from a tensor's first to its last."""
    if 0 in spec.shape:
        return 0
    return 1 + sum((n - 1) * stride for n, stride in zip(spec.shape, spec.strides, strict=True))


def as_array(data: NDArray[np.uint8], spec: TensorSpec) -> Array:
    strides = [stride * spec.dtype.itemsize for stride in spec.strides]
    return np.ndarray(spec.shape, spec.dtype.numpy, data, strides=strides)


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


def _mismatches(actual: Array, expected: Array, dtype: DType) -> int:
    if dtype.kind != "float":
        return int(np.count_nonzero(actual != expected))
    bits = f"u{dtype.itemsize}"
    differing = actual.view(bits) != expected.view(bits)
    if not differing.any():
        return 0
    with np.errstate(all="ignore"):
        sizes = np.abs(expected.astype(np.float32))
        typical = np.nan_to_num(sizes, posinf=0).mean(dtype=np.float64)
        tolerance = _TOLERANCES.get(dtype, 2**-7)
        got, wanted = (array[differing].astype(np.float64) for array in (actual, expected))
        close = np.isclose(got, wanted, tolerance, tolerance * typical, equal_nan=True)
    return int(np.count_nonzero(~close))


def disagreement(
    actual: Sequence[Array], expected: Sequence[Array], specs: Sequence[TensorSpec]
) -> str | None:
    """How results differ by more than rounding, if they do."""
    for number, (got, wanted, spec) in enumerate(zip(actual, expected, specs, strict=True)):
        got, wanted, size = got.reshape(-1), wanted.reshape(-1), math.prod(spec.shape)
        chunks = (slice(at, at + _CHUNK_ELEMENTS) for at in range(0, size, _CHUNK_ELEMENTS))
        count = sum(_mismatches(got[chunk], wanted[chunk], spec.dtype) for chunk in chunks)
        # Summing in another order rightly flips the odd comparison or argmin.
        if count > min(size // 200, _MOST_FLIPS):
            return f"{count} of the {size} elements of output {number} are wrong"
    return None
