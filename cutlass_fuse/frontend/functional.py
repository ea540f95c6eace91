"""The language, as `cf.<name>`. `library` defines the ops, and `ir.ops` the pointwise ones."""

import builtins
import operator
from collections.abc import Iterable
from typing import Any

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import library as library
from cutlass_fuse.frontend import trees
from cutlass_fuse.frontend.loops import Range
from cutlass_fuse.frontend.numbers import concrete, example_of
from cutlass_fuse.frontend.promotion import lifted
from cutlass_fuse.frontend.registry import FUNCTIONS
from cutlass_fuse.frontend.tracer import is_tracing
from cutlass_fuse.frontend.values import Traced

_NAMES = {dtype.long_name: dtype for dtype in DType} | FUNCTIONS

__all__ = ["const_expr", "range", "range_constexpr"]
__all__ += sorted(name for name in _NAMES if not name.startswith("_"))


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _NAMES[name]


def const_expr(value: Any) -> Any:
    """`value` as a compile-time constant. A number among the arguments is specialised."""
    if any(isinstance(leaf, Traced) for leaf in trees.leaves(value)):
        raise FusionError(
            "a compile-time value is needed here, but this depends on a tensor's data",
            hint="use shapes, dtypes and Python values; plain `if` and `cf.range` take tensors",
        )
    return trees.map_leaves(lambda leaf: example_of(concrete(leaf)), value)


def range_constexpr(*bounds: Any) -> builtins.range:
    """A range that is unrolled while tracing."""
    return builtins.range(*const_expr(bounds))


def range(
    start: Any, stop: Any = None, step: Any = 1, *, unroll: int = 1, unroll_full: bool = False
) -> Iterable[Any]:
    """A loop in the kernel. Its bounds are ints, or integer tensors with one for each element."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if unroll_full or not is_tracing():
        return range_constexpr(*bounds)
    first, last, stride = map(lifted, bounds)
    return Range(first, last, stride, builtins.max(1, operator.index(unroll)))
