"""Runs a fusion with NumPy. This is the meaning of the IR, and the library's CPU path."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import nodes
from cutlass_fuse.ir.nodes import Expr, Fusion, Val

# A value's array has its compute type, or its own dtype if that loses nothing. So inputs stay
# narrow through views, and a rounded value is not rounded again.
Array = NDArray[Any]
# Given an expression, its operands and its result, gives the result to go on with.
Disturb = Callable[[Expr, list[Array], Array], Array]


def evaluate(fusion: Fusion, inputs: Sequence[Any], disturb: Disturb | None = None) -> list[Array]:
    """Takes an array or a number for each input. Each result is a fresh row-major array."""
    with np.errstate(all="ignore"):
        arrays = []
        for value, given in zip(fusion.inputs, inputs, strict=True):
            if np.shape(given) != value.shape:
                raise ValueError(f"{value} has shape {value.shape}, not {np.shape(given)}")
            arrays.append(round_to(np.asarray(given), value.dtype))
        results: list[Array] = []
        for value, array in zip(fusion.outputs, _run(fusion, arrays, disturb), strict=True):
            array = round_to(array, value.dtype)
            is_fresh = (
                array.flags.c_contiguous
                and array.flags.writeable
                and (array.base is None or np.size(array.base) == array.size)
                and not any(np.may_share_memory(array, other) for other in (*arrays, *results))
            )
            results.append(array if is_fresh else array.copy())
        return results


def round_to(array: Array, dtype: DType) -> Array:
    """A `CastOp`. Floats saturate to fp8, and truncate to integers."""
    if array.dtype == dtype.numpy:
        return array
    if array.dtype.kind not in "biu" and array.dtype.itemsize < 4:
        array = array.astype(np.float32)
    if dtype.kind == "float" and dtype.itemsize == 1:
        limit = np.float32(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]
        array = np.asarray(np.clip(array, -limit, limit))
    return array.astype(dtype.numpy)


def _held(array: Array, value: Val) -> Array:
    return array.astype(value.dtype.compute.numpy, copy=False)


def _run(fusion: Fusion, inputs: Sequence[Array], disturb: Disturb | None = None) -> list[Array]:
    exprs = fusion.live_exprs()
    last_use: dict[Val, Expr | None] = {value: expr for expr in exprs for value in expr.inputs}
    last_use.update(dict.fromkeys(fusion.outputs))
    arrays = dict(zip(fusion.inputs, inputs, strict=True))
    for expr in exprs:
        operands = [arrays[value] for value in expr.inputs]
        if isinstance(expr, nodes.LoopOp):
            arrays.update(zip(expr.outputs, _loop(expr, operands), strict=True))
        else:
            arrays[expr.output] = np.asarray(_apply(expr, operands))
            if disturb is not None:
                arrays[expr.output] = disturb(expr, operands, arrays[expr.output])
        for value in expr.inputs:
            if last_use[value] is expr:
                arrays.pop(value, None)
    return [arrays[value] for value in fusion.outputs]


def _apply(expr: Expr, operands: list[Array]) -> Any:
    output = expr.output
    compute = output.dtype.compute.numpy
    match expr:
        case nodes.Pointwise(op):
            return np.asarray(op.reference(*map(_held, operands, expr.inputs)), compute)
        case nodes.Constant(value):
            return np.asarray(value).astype(compute)
        case nodes.IotaOp():
            return np.arange(output.numel).astype(compute, copy=False)
        case nodes.CastOp():
            return round_to(operands[0], output.dtype)
        case nodes.BroadcastOp() | nodes.SqueezeOp() | nodes.ReshapeOp():
            return operands[0].reshape(output.shape)
        case nodes.PermuteOp(order):
            return operands[0].transpose(order)
        case nodes.ExpandOp():
            return np.broadcast_to(operands[0], output.shape)
        case nodes.SliceOp(axis, start, step):
            along = slice(start, start + output.shape[axis] * step, step)
            return operands[0][(*[slice(None)] * axis, along)]
        case nodes.CatOp(axis):
            return np.concatenate([_held(part, output) for part in operands], axis)
        case nodes.GatherOp(axis):
            source, index = operands
            valid = (index >= 0) & (index < source.shape[axis])
            found = np.take_along_axis(source, np.where(valid, index, 0), axis)
            missing = compute.type(math.nan if output.dtype.kind == "float" else 0)
            return np.where(valid, _held(found, output), missing)
        case nodes.ReductionOp(kind, axes):
            return np.asarray(_reduce(kind, _held(operands[0], expr.inputs[0]), axes), compute)
        case nodes.MatmulOp():
            return _multiply(expr, operands)
    raise ValueError(f"cannot evaluate {type(expr).__name__}")


def _reduce(kind: nodes.Reduction, x: Array, axes: tuple[int, ...]) -> Any:
    # NumPy sums pairwise only along the innermost axis; elsewhere f32 errors would add up.
    wide = np.float64 if x.dtype.kind == "f" else x.dtype
    match kind:
        case "sum":
            return x.sum(axes, dtype=wide)
        case "amax":
            return x.max(axes)
        case "amin":
            return x.min(axes)
        case "argmax" | "argmin":
            kept = x.ndim - len(axes)
            x = np.moveaxis(x, axes, range(kept, x.ndim))
            x = x.reshape(*x.shape[:kept], math.prod(x.shape[kept:]))
            return x.argmax(-1) if kind == "argmax" else x.argmin(-1)
        case "logsumexp" | "sumexp":
            peak = x.max(axes, keepdims=True)
            peak = np.where(np.isfinite(peak), peak, 0)
            total = np.exp(x - peak).sum(axes, dtype=wide)
            return total if kind == "sumexp" else np.log(total) + peak.squeeze(axes)
        case "deviation":
            return np.square(x - x.mean(axes, dtype=wide, keepdims=True)).sum(axes)


def _multiply(expr: nodes.MatmulOp, operands: list[Array]) -> Array:
    output = expr.output
    # BLAS has no integer product. Sums of 8-bit products are exact in f64 up to K = 2**37.
    through_floats = output.dtype.kind == "int" and expr.inputs[0].dtype.itemsize == 1
    carrier = np.float64 if through_floats else output.dtype.compute.numpy
    a, b = (round_to(operands[i], expr.inputs[i].dtype).astype(carrier, copy=False) for i in (0, 1))
    if len(operands) == 2:
        product: Array = a @ b
    else:
        product = np.zeros(output.shape, carrier)
        ends = np.maximum.accumulate(np.clip(operands[2], 0, len(a)))
        for start, end, weight in zip([0, *ends[:-1]], ends, b, strict=True):
            np.matmul(a[start:end], weight, out=product[start:end])
    return _held(product.astype(np.int64), output) if through_floats else product


def _loop(expr: nodes.LoopOp, operands: list[Array]) -> list[Array]:
    """Runs the body on just the elements whose condition still holds."""
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    held = map(_held, operands, expr.inputs)
    state = [np.broadcast_to(operand, shape).flatten() for operand in held]
    carried = state[: len(expr.outputs)]
    lanes = np.flatnonzero(carried[0])
    while lanes.size:
        updates = _run(expr.body, [array[lanes] for array in state])
        for array, update in zip(carried, updates, strict=True):
            array[lanes] = update
        lanes = lanes[carried[0][lanes]]
    return [array.reshape(shape) for array in carried]
