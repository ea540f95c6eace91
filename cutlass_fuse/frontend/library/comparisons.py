"""Comparisons, and tests for infinities. They give for a narrow float what eager torch does."""

import math
from typing import Any

from cutlass_fuse.dtypes import DType
from cutlass_fuse.frontend.library.narrow import (
    is_rounded,
    known_value,
    largest,
    needs_rounding,
    overflowed,
    rounded_number,
)
from cutlass_fuse.frontend.library.pointwise import cast, clone, where
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.parameters import Operand, Scalar
from cutlass_fuse.frontend.promotion import apply, as_traced, held, is_weak, result_type
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir import ops


def _comparable(tensor: Any, number: Any, dtype: DType, edge: ops.Op | None) -> tuple[Any, Any]:
    """The operands for comparing a tensor of `dtype` with a number.

    A computed tensor is not rounded: `ones * 0.1` holds 0.1, where an argument holds the bf16
    nearest to it. Both must equal the number 0.1. For `==`, both sides are therefore rounded. An
    inequality needs no work for each element: `edge` picks from the number and its rounded value
    the one that puts both on the same side.
    """
    if needs_rounding(number, dtype):
        rounded = rounded_number(number, dtype)
        if edge is None:
            return tensor if is_rounded(tensor) else cast(tensor, dtype), rounded
        bound = Traced(apply(edge, Traced(held(number, dtype)), rounded).value, weak=True)
    else:
        bound = number
    value = known_value(number)
    may_be_infinite = value is None or abs(value) > largest(DType.f16)
    return overflowed(tensor) if may_be_infinite else tensor, bound


def _register(op: ops.Op, left_edge: ops.Op | None, right_edge: ops.Op | None) -> None:
    def compare(input: Operand, other: Operand) -> Traced:
        dtype = result_type([input, other])
        if dtype.compute is not dtype:
            if is_weak(other) or needs_rounding(other, dtype):
                input, other = _comparable(input, other, dtype, right_edge)
            elif is_weak(input) or needs_rounding(input, dtype):
                other, input = _comparable(other, input, dtype, left_edge)
        return apply(op, input, other)

    compare.__doc__ = op.doc
    operation(op.name)(compare)


_register(ops.EQ, None, None)
_register(ops.NE, None, None)
_register(ops.LT, ops.MAXIMUM, ops.MINIMUM)
_register(ops.GE, ops.MAXIMUM, ops.MINIMUM)
_register(ops.GT, ops.MINIMUM, ops.MAXIMUM)
_register(ops.LE, ops.MINIMUM, ops.MAXIMUM)


@operation()
def isinf(input: Operand) -> Traced:
    return apply(ops.ISINF, overflowed(input))


@operation()
def isfinite(input: Operand) -> Traced:
    return apply(ops.ISFINITE, overflowed(input))


@operation()
def nan_to_num(
    input: Operand,
    nan: Scalar | None = None,
    posinf: Scalar | None = None,
    neginf: Scalar | None = None,
) -> Traced:
    x = as_traced(input)
    if x.element.kind != "float":
        return clone(x)
    result = where(x.isnan(), 0.0 if nan is None else nan, x)
    result = where(x == math.inf, largest(x.element) if posinf is None else posinf, result)
    return where(x == -math.inf, -largest(x.element) if neginf is None else neginf, result)
