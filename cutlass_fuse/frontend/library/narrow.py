"""Where a number meets a tensor whose dtype cannot hold it.

A bf16 tensor of -1e4 holds -9984. Such tensors are held in f32, where -1e4 itself would fit, so a
number is rounded before it is stored in one or compared with one.
"""

import math
from typing import Any

import ml_dtypes
import numpy as np

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.numbers import HostNumber, Ratio, Size, derive, example_of
from cutlass_fuse.frontend.promotion import apply, held, relabelled
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir import nodes, ops


def largest(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]


def check_range(number: Any, dtype: DType) -> None:
    """Refuses a number that would wrap, or become infinite. As in torch, u8 takes -1 for 255."""
    if isinstance(number, Traced) or dtype in (DType.bool, DType.f64, DType.i64):
        return
    if dtype.kind == "float":
        fits = derive(_is_infinite_or_within, number, largest(dtype))
    else:
        limits = np.iinfo(dtype.numpy)
        fits = (limits.min or -limits.max) <= number <= limits.max
    if not fits:
        raise FusionError(
            f"{example_of(number)} is out of the range of {dtype}",
            hint="`torch.finfo` and `torch.iinfo` give a dtype's limits",
        )


def _is_infinite_or_within(number: float, limit: float) -> bool:
    return not limit < abs(number) < math.inf


def known_value(operand: Any) -> float | None:
    """What a number is, if it is the same in every call."""
    varies = isinstance(operand, Traced | HostNumber | Size | Ratio)
    return None if varies else float(operand)


def needs_rounding(operand: Any, dtype: DType) -> bool:
    """Whether `operand` is a number, or a tensor that stands for one, that `dtype` may not hold."""
    if dtype.compute is dtype:
        return False
    if isinstance(operand, Traced):
        return operand.ndim == 0 and operand.element is not dtype
    value = known_value(operand)
    with np.errstate(over="ignore"):
        return value is None or float(dtype.numpy.type(value)) != value


def rounded_number(operand: Any, dtype: DType) -> Any:
    """A number as a tensor of `dtype` would hold it. A tensor with axes stays as it is."""
    if dtype.kind == "int":
        check_range(operand, dtype)
    if not needs_rounding(operand, dtype):
        return operand
    number = Traced(held(operand, dtype))
    result = Traced(current().builder.cast(number.value, dtype))
    if dtype.itemsize == 1:  # A cast to fp8 saturates, which would make a mask's -inf finite.
        is_inside = apply(ops.LE, apply(ops.ABS, number), largest(dtype))
        return relabelled(apply(ops.WHERE, is_inside, result, number), dtype)
    return result


def is_rounded(tensor: Traced) -> bool:
    """Whether the tensor holds only values of its dtype, as an argument and a cast do."""
    value = nodes.under_views(tensor.value)
    return value in current().operands or isinstance(value.definition, nodes.CastOp)


def overflowed(operand: Any) -> Any:
    """An f16 tensor with infinities where eager torch has them, past 65504.

    Other dtypes need none: bf16 has the range of f32, and fp8 saturates.
    """
    if isinstance(operand, Traced) and operand.element is DType.f16 and not is_rounded(operand):
        return apply(ops.OVERFLOW, operand)
    return operand
