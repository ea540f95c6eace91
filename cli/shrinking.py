"""A workload at a small, ragged size, which the emulator and the NumPy evaluator can afford."""

import math
from collections.abc import Iterator, Mapping, Sequence

from cutlass_fuse.cli.operands import Argument
from cutlass_fuse.cli.workloads import Workload
from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.runtime.problem import Problem
from cutlass_fuse.specs import TensorSpec

# Each is a few tiles and part of one more. Extents keep their remainder by 16, and with it the
# alignment of rows, so that the small problem runs the same kernel.
_SMALL = {"m": 272, "n": 400, "k": 208}
_LARGE = 256
_MOST_FLOPS = 2**31
_MOST_BYTES = 2**25


def _mapped(arguments: Sequence[Argument], extents: Mapping[int, int]) -> list[Argument]:
    return [
        TensorSpec([min(n, extents.get(n, n)) for n in each.shape], each.dtype)
        if isinstance(each, TensorSpec)
        else each
        for each in arguments
    ]


def _attempts(workload: Workload) -> Iterator[list[Argument]]:
    """Only tracing can tell which relations between extents a function needs, so try several."""
    sizes = {"b": min(workload.sizes.get("b", 1), 2)}
    for axis in workload.sizes.keys() & _SMALL.keys():
        small = _SMALL[axis] + workload.sizes[axis] % 16
        multiple = workload.n_multiple if axis == "n" else 1
        sizes[axis] = min(workload.sizes[axis], math.ceil(small / multiple) * multiple)
    if workload.sizes:
        yield workload.resized(sizes).arguments

    arguments = workload.arguments
    shapes = [each.shape for each in arguments if isinstance(each, TensorSpec)]
    large = list(dict.fromkeys(n for shape in shapes for n in shape if n > _LARGE))
    apart = {n: 272 + 64 * (place % 4) + n % 16 for place, n in enumerate(large)}
    yield _mapped(arguments, apart)
    for unit in (48, 128, 256):  # in proportion, for halves and heads
        yield _mapped(arguments, {n: n // math.gcd(*large) * unit for n in large})
    yield _mapped(arguments, {n: apart[n] for n in large[:1]})


def shrink(workload: Workload, target: Target, gemms: int) -> tuple[Problem, list[Argument]] | None:
    """The first small form that traces and has as many GEMMs, and its arguments."""
    for arguments in _attempts(workload):
        try:
            problem = workload.problem(arguments)
            plan = problem.plan(target, config=None)
        except FusionError:
            continue
        affordable = plan.flops <= _MOST_FLOPS and plan.bytes_moved <= _MOST_BYTES
        if affordable and len(plan.gemms) == gemms:
            return problem, arguments
    return None
