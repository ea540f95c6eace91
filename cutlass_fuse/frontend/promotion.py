"""torch's rules for dtypes, and how tensors and numbers become operands of the IR."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cutlass_fuse.dtypes import DType, as_dtype
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.binding import Computed
from cutlass_fuse.frontend.numbers import HostNumber, Ratio, Size, derive, example_of, is_number
from cutlass_fuse.frontend.tracer import Operand, current
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir import nodes, ops
from cutlass_fuse.ir.builder import broadcast_shape
from cutlass_fuse.ir.nodes import Shape, Val

KINDS = ("bool", "int", "float")  # from lowest to highest
_DEFAULTS = {"bool": DType.bool, "int": DType.i64, "float": DType.f32}
# The pairs of which neither holds all values of the other.
_JOINS = {
    frozenset({DType.u8, DType.i8}): DType.i16,
    frozenset({DType.e4m3, DType.e5m2}): DType.f32,
    frozenset({DType.f16, DType.bf16}): DType.f32,
}


def promote(a: DType, b: DType) -> DType:
    if a is b:
        return a
    higher = max(a, b, key=lambda dtype: (KINDS.index(dtype.kind), dtype.itemsize))
    return _JOINS.get(frozenset({a, b}), higher)


def result_type(operands: Sequence[Any]) -> DType:
    """Tensors with axes outrank those without, and those Python numbers, within one kind."""
    tiers: list[list[DType]] = [[], [], []]
    for operand in operands:
        if is_weak(operand):
            tiers[2].append(_DEFAULTS[kind_of(operand)])
        else:
            tiers[operand.ndim == 0].append(operand.element)
    first, *rest = (functools.reduce(promote, tier) for tier in tiers if tier)
    for dtype in rest:
        if KINDS.index(dtype.kind) > KINDS.index(first.kind):
            first = dtype
    tensors = tiers[0] + tiers[1]
    if first.kind == "float" and tensors and all(dtype.kind != "float" for dtype in tensors):
        return default_float()  # as for `counts * 0.5`
    return first


def tensor_type(operands: Sequence[Any]) -> DType:
    """`result_type`, for an op that makes a tensor even of numbers alone."""
    dtype = result_type(operands)
    return default_float() if dtype.kind == "float" and all(map(is_weak, operands)) else dtype


def is_weak(operand: Any) -> bool:
    return not isinstance(operand, Traced) or operand.weak


def kind_of(operand: Any) -> str:
    if isinstance(operand, Traced):
        return operand.element.kind
    if not is_number(operand):
        raise FusionError(f"expected a tensor or a number, but got {describe_type(operand)}")
    example = example_of(operand)
    return "bool" if isinstance(example, bool) else "int" if isinstance(example, int) else "float"


def describe_type(value: object) -> str:
    return "None" if value is None else f"a `{type(value).__name__}`"


def dtype_named(dtype: object, default: DType | None = None) -> DType:
    """The dtype that a caller gave, or else `default`, or else torch's default."""
    return as_dtype(dtype) if dtype is not None else default or default_float()


def lifted(value: Any) -> Any:
    """A real tensor as an input of the program. Anything else stays as it is."""
    if isinstance(value, Traced | int | float | None):
        return value
    return current().outside.lift(value)


def as_traced(operand: Any) -> Traced:
    operand = lifted(operand)
    if isinstance(operand, Traced):
        return operand
    return Traced(held(operand, weak_dtype(kind_of(operand))), weak=True)


def as_float(operand: Any) -> Traced:
    """The operand of an op that takes only floats."""
    x = as_traced(operand)
    if x.element.kind == "float":
        return x
    if x.weak:
        return Traced(held(x, weak_dtype("float")), weak=True)
    return relabelled(x, default_float())


def weak_dtype(kind: str) -> DType:
    """What holds a Python number that differs between elements."""
    tracer = current()
    tracer.holds_python_floats |= kind == "float"
    return tracer.python_float if kind == "float" else _DEFAULTS[kind]


def default_float() -> DType:
    """torch's default dtype, on which the trace then depends. For other libraries, f32."""
    tracer = current()
    if not tracer.speaks_torch:
        return DType.f32
    read = sys.modules["torch"].get_default_dtype
    tracer.binder.require(f"{tracer.binder.refer(read)}() is {tracer.binder.refer(read())}")
    return as_dtype(read())


def held(operand: Any, dtype: DType) -> Val:
    """The operand in the type that `dtype` is computed in. This never rounds to a narrow float."""
    builder, compute = current().builder, dtype.compute
    if isinstance(operand, Traced):
        value = operand.value
        return value if value.dtype.compute is compute else builder.cast(value, compute)
    kind_of(operand)
    if isinstance(operand, HostNumber):
        return _host_input(operand, compute)
    number = example_of(operand)
    if compute.kind == "int":
        _check_fits(number)
        number = np.int64(number).astype(compute.numpy).item()  # wraps, as torch does
    return builder.constant(number, compute, varies=isinstance(operand, Size | Ratio))


def _check_fits(number: Any) -> None:
    if not derive(_fits_i64, number):
        raise FusionError(f"{example_of(number)} does not fit a 64-bit integer", "use a float")


def _fits_i64(number: float) -> bool:
    return -(2**63) <= number < 2**63


def _host_input(number: HostNumber, dtype: DType) -> Val:
    tracer = current()
    if dtype.kind == "bool":
        return tracer.builder.constant(bool(number), dtype)
    passed, convert = (dtype, float) if dtype.kind == "float" else (DType.i64, int)
    if passed is DType.i64:
        _check_fits(number)
    if type(number.example) is not convert:
        number = derive(convert, number)
    key = number.code, passed
    if key not in tracer.numbers:
        operand = Operand(Computed(), number.code, number.example)
        tracer.numbers[key] = tracer.input(passed, (), number.label, operand)
    return tracer.builder.cast(tracer.numbers[key], dtype)


def relabelled(operand: Any, dtype: DType) -> Traced:
    """The operand as a tensor of `dtype`, to be rounded only where any such tensor would be."""
    builder = current().builder
    value = held(operand, dtype)
    if value.dtype is dtype:
        return Traced(value)
    if dtype.compute is dtype or isinstance(value.definition, nodes.Constant):
        return Traced(builder.cast(value, dtype))
    if isinstance(value.definition, nodes.Pointwise) and value.definition.op.result is None:
        return Traced(builder.pointwise(value.definition.op, *value.operands, dtype=dtype))
    one = builder.constant(1, dtype.compute)
    return Traced(builder.pointwise(ops.MUL, value, one, dtype=dtype))


def common_shape(values: Sequence[Val]) -> Shape:
    try:
        return broadcast_shape(values)
    except ValueError:
        shapes = " and ".join(str(value.shape) for value in values if value.shape)
        raise FusionError(
            f"shapes {shapes} do not broadcast",
            hint="axes line up from the right; a vector with one entry a row needs `[:, None]`",
        ) from None


def truth(operand: Any) -> Val:
    """Whether each element is not zero."""
    if kind_of(operand) == "bool" or not isinstance(operand, Traced):
        return held(operand, DType.bool)
    return current().builder.pointwise(ops.NE, operand.value, held(0, operand.element))


def apply(op: ops.Op, *operands: Any) -> Traced:
    """An entry of the op table, with torch's broadcasting and promotion."""
    conditions = []
    if op in (ops.WHERE, ops.BRANCH):
        conditions, operands = [truth(operands[0])], operands[1:]
    dtype, weak = result_type(operands), all(map(is_weak, operands))
    is_pythons = weak and any(isinstance(operand, Traced) for operand in operands)
    if is_pythons and dtype is DType.bool and op in (ops.ADD, ops.SUB, ops.NEG):
        dtype = DType.i64  # In Python, unlike in torch, True + True is 2.
    if dtype.kind not in op.kinds:
        if op.promotes:
            dtype = DType.f32 if weak else default_float()
        else:
            raise FusionError(
                f"`{op.name}` does not take {dtype} operands",
                hint=f"it takes {' or '.join(op.kinds)} tensors; convert with `.to`",
            )
    if weak:
        dtype = weak_dtype(dtype.kind)
    elif op.is_predicate and dtype.kind == "int" and not all(_within(x, dtype) for x in operands):
        dtype = DType.i64
    inputs = conditions + [held(operand, dtype) for operand in operands]
    common_shape(inputs)
    return Traced(current().builder.pointwise(op, *inputs, dtype=op.result or dtype), weak=weak)


def in_common_type(formula: Callable[..., Any], *operands: Any, floats: bool = False) -> Traced:
    """`formula` with its operands promoted first, so that no step of it wraps or loses digits.

    With `floats`, integers are converted as for an op that takes only floats.
    """
    dtype, weak = result_type(operands), all(map(is_weak, operands))
    if weak:
        dtype = weak_dtype("float" if floats else dtype.kind)
    elif floats and dtype.kind != "float":
        dtype = default_float()
    result = formula(*(Traced(held(operand, dtype)) for operand in operands))
    return Traced(relabelled(result, dtype).value, weak=weak)


def _within(operand: Any, dtype: DType) -> bool:
    if isinstance(operand, Traced):
        return promote(operand.element, dtype) is dtype
    limits = np.iinfo(dtype.numpy)
    return not isinstance(operand, HostNumber) and bool(limits.min <= operand <= limits.max)
