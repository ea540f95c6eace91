"""Arithmetic, selection and casts, and the entries of the op table."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from cutlass_fuse.dtypes import DType, as_dtype
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library.arguments import check_choice, check_kind, integer
from cutlass_fuse.frontend.library.narrow import (
    check_range,
    is_rounded,
    needs_rounding,
    rounded_number,
)
from cutlass_fuse.frontend.numbers import derive
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.parameters import (
    Device,
    Dtype,
    Int,
    MemoryFormat,
    Operand,
    Scalar,
)
from cutlass_fuse.frontend.promotion import (
    apply,
    as_float,
    as_traced,
    held,
    in_common_type,
    is_weak,
    kind_of,
    relabelled,
    result_type,
    tensor_type,
    truth,
)
from cutlass_fuse.frontend.registry import FUNCTIONS, METHODS
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir import ops

ALIASES: dict[str, str] = {}  # other names of table ops, to their own


def register_table() -> None:
    """Gives each public entry its names. One with more arguments is already written out."""
    for op in ops.OPS.values():
        if op.public:
            if op.name not in FUNCTIONS:
                operation(op.name)(_table_function(op))
            for alias in op.aliases:
                ALIASES[alias] = op.name
                if alias != "equal":  # torch's compares whole tensors
                    FUNCTIONS[alias] = METHODS[alias] = FUNCTIONS[op.name]


def _table_function(op: ops.Op) -> Callable[..., Traced]:
    def unary(input: Operand) -> Traced:
        return apply(op, input)

    def binary(input: Operand, other: Operand) -> Traced:
        return _limited([op], input, other) if op in _CHOICES else apply(op, input, other)

    function = unary if op.arity == 1 else binary
    function.__doc__ = op.doc
    return function


_CHOICES = (ops.MAXIMUM, ops.MINIMUM, ops.FMAX, ops.FMIN)


def _limited(steps: Sequence[ops.Op], input: Any, *bounds: Any) -> Traced:
    """`input`, held to each bound by the op that goes with it.

    A number keeps its value, so that a bound of `1 - 1e-6` still guards a logarithm in bf16. But a
    weight that was once clamped to it holds its rounded value, and has torch's gradient there.
    """
    operands = input, *bounds
    dtype = result_type(operands)

    def formula(result: Any, *limits: Any) -> Any:
        if not is_weak(result) and result.element.compute is not dtype.compute:
            result = relabelled(result, dtype)
        for op, limit in zip(steps, limits, strict=True):
            result = apply(op, result, limit)
        return result

    rounded = [rounded_number(x, dtype) for x in operands]
    numbers = [x for x in operands if needs_rounding(x, dtype)]
    is_stored = any(isinstance(x, Traced) and x.ndim and is_rounded(x) for x in operands)
    result: Traced = formula(*operands)
    return with_gradient_of(formula(*rounded), result) if numbers and is_stored else result


def is_literal(number: Any, value: float) -> bool:
    """Whether `number` is `value` in every call."""
    return type(number) in (int, float) and number == value


def scaled(operand: Any, factor: Any) -> Any:
    return operand if is_literal(factor, 1) else operand * factor


def with_gradient_of(formula: Traced, value: Traced) -> Traced:
    """`value`, differentiated as `formula` is. A kernel that needs no gradient computes only it."""
    return apply(ops.OVERWRITE, formula, apply(ops.DETACH, value))


def _with_alpha(op: ops.Op, input: Any, other: Any, alpha: Any) -> Traced:
    if is_literal(alpha, 1):
        return apply(op, input, other)
    dtype = result_type([input, other])
    if kind_of(alpha) == "float" != dtype.kind:
        raise FusionError(
            f"{dtype} operands cannot be scaled by a float", "convert with `.float()`"
        )
    alpha = alpha != 0 if dtype is DType.bool else alpha
    return in_common_type(lambda a, b: apply(op, a, b * alpha), input, other)


@operation()
def add(input: Operand, other: Operand, *, alpha: Scalar = 1) -> Traced:
    return _with_alpha(ops.ADD, input, other, alpha)


@operation()
def sub(input: Operand, other: Operand, *, alpha: Scalar = 1) -> Traced:
    return _with_alpha(ops.SUB, input, other, alpha)


@operation(method=False)
def rsub(input: Operand, other: Operand, *, alpha: Scalar = 1) -> Traced:
    return sub(other, input, alpha=alpha)


@operation()
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Traced:
    modes = {None: ops.DIV, "floor": ops.FLOOR_DIVIDE, "trunc": ops.TRUNC_DIVIDE}
    check_choice("rounding_mode", rounding_mode, modes)
    if rounding_mode is None and _is_power_of_two(other):  # The reciprocal is exact.
        return apply(ops.MUL, input, 1 / other)
    return apply(modes[rounding_mode], input, other)


def _is_power_of_two(number: Any) -> bool:
    return type(number) in (int, float) and 2**-64 < number < 2**64 and math.frexp(number)[0] == 0.5


_POWERS: dict[float, Callable[[Any], Any]] = {
    1: lambda x: x.clone(),
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x).square(),
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: x.rsqrt(),
    -1: lambda x: x.reciprocal(),
    # The derivative of the short form is NaN at an infinity.
    -2: lambda x: with_gradient_of(x.reciprocal().square(), (x * x).reciprocal()),
}


@operation("pow")
def power(input: Operand, exponent: Operand) -> Traced:
    dtype = result_type([input, exponent])
    if dtype.kind != "float" and not isinstance(exponent, Traced) and exponent < 0:
        raise FusionError("integers have no negative integer powers", "convert with `.float()`")
    if isinstance(input, Traced) and type(exponent) in (int, float) and exponent in _POWERS:
        return in_common_type(lambda base, _: _POWERS[exponent](base), input, exponent)
    if is_literal(input, 2) and dtype.kind == "float":
        return apply(ops.EXP2, exponent)
    return apply(ops.POW, input, exponent)


@operation()
def square(input: Operand) -> Traced:
    return apply(ops.MUL, input, input) if kind_of(input) != "bool" else power(input, 2)


@operation("round")
def round_to(input: Operand, decimals: Int = 0) -> Traced:
    if is_literal(decimals, 0):
        return apply(ops.ROUND, input)
    check_kind("the input of `round` with decimals", as_traced(input), "float")
    scale = 10.0 ** integer(decimals)
    return apply(ops.ROUND, input * scale) / scale


@operation()
def frac(input: Operand) -> Traced:
    return sub(input, apply(ops.TRUNC, input))


@operation()
def positive(input: Operand) -> Traced:
    return as_traced(input)


@operation("clamp", "clip")
def clamp(input: Operand, min: Operand | None = None, max: Operand | None = None) -> Traced:
    if min is None and max is None:
        raise FusionError("`clamp` has neither `min` nor `max`", "give at least one")
    if min is None or max is None:
        return clamp_max(input, max) if min is None else clamp_min(input, min)
    if not (is_weak(min) or is_weak(max)) and kind_of(min) == "float":
        # In torch, neither of two equal bounds gets a gradient.
        min = apply(ops.DETACH_AT, min, max)
    return _limited([ops.CLAMP_MIN, ops.CLAMP_MAX], input, min, max)


@operation()
def clamp_min(input: Operand, min: Operand) -> Traced:
    return _limited([ops.CLAMP_MIN], input, min)


@operation()
def clamp_max(input: Operand, max: Operand) -> Traced:
    return _limited([ops.CLAMP_MAX], input, max)


@operation(method=False)
def where(condition: Operand, input: Operand, other: Operand) -> Traced:
    if kind_of(condition) != "bool":
        check_kind("the condition of `where`", condition, "bool")
    dtype = tensor_type([input, other])
    result = apply(ops.WHERE, condition, rounded_number(input, dtype), rounded_number(other, dtype))
    # Unlike `a if condition else b`, this makes a tensor of two numbers.
    return relabelled(result, dtype) if result.weak else result


@operation("where", function=False)
def where_method(input: Traced, condition: Operand, other: Operand) -> Traced:
    return where(condition, input, other)


def fill_value(number: Any, dtype: DType) -> Traced:
    """A number for an op to store in a tensor of `dtype`, without changing that dtype."""
    return Traced(held(rounded_number(number, dtype), dtype), weak=True)


@operation()
def masked_fill(input: Operand, mask: Traced, value: Scalar) -> Traced:
    check_kind("the mask of `masked_fill`", mask, "bool")
    x = as_traced(input)
    check_range(value, x.element)
    return apply(ops.WHERE, mask, fill_value(value, x.element), x)


@operation()
def lerp(input: Operand, end: Operand, weight: Operand) -> Traced:
    def formula(start: Traced, end: Traced, *_: Traced) -> Traced:
        # torch's two forms, so that weights of 0 and 1 give the two ends exactly.
        step = end - start
        near, far = start + weight * step, end - step * (1 - weight)
        if type(weight) in (int, float):
            return near if abs(weight) < 0.5 else far  # type: ignore[no-any-return]
        return where(apply(ops.ABS, weight) < 0.5, near, far)

    return in_common_type(formula, input, end, weight, floats=True)


@operation()
def addcmul(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Scalar = 1) -> Traced:
    factor = value if result_type([input, tensor1, tensor2]).kind == "float" else truncated(value)
    return in_common_type(lambda x, a, b: add(x, a * b, alpha=factor), input, tensor1, tensor2)


@operation()
def addcdiv(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Scalar = 1) -> Traced:
    def formula(x: Traced, a: Traced, b: Traced) -> Traced:
        return add(x, a / b, alpha=value)

    return in_common_type(formula, input, tensor1, tensor2, floats=True)


def truncated(number: Any) -> Any:
    """What torch makes of a float that it applies to integers."""
    return cast(number, DType.i64) if isinstance(number, Traced) else derive(int, number)


@operation()
def logaddexp(input: Operand, other: Operand) -> Traced:
    def formula(a: Traced, b: Traced) -> Traced:
        # Equal infinities have no difference.
        distance = where(apply(ops.EQ, a, b) & apply(ops.ISINF, a), 0, a - b)
        larger = where(distance > 0, a, b)
        return larger + apply(ops.SOFTPLUS, where(distance > 0, -distance, distance))

    return in_common_type(formula, input, other, floats=True)


@operation()
def logit(input: Operand, eps: Scalar | None = None) -> Traced:
    x = as_float(input)
    if eps is not None:
        if (eps > 0.5) is True:  # One that is a tensor cannot be checked.
            raise FusionError("`eps` is above 0.5, where the bounds of `logit` cross")
        # Rounded to a narrow float, `1 - eps` could be 1.
        x = apply(ops.CLAMP_MAX, apply(ops.CLAMP_MIN, x, eps), 1 - eps)
    return apply(ops.LOG, x / (1 - x))


@operation()
def xlogy(input: Operand, other: Operand) -> Traced:
    def formula(x: Traced, y: Traced) -> Traced:
        is_zero, product = (x == 0) & ~y.isnan(), x * y.log()
        # Where x is 0, its gradient is still log(y) if that is finite.
        return with_gradient_of(where(is_zero & (y <= 0), 0, product), where(is_zero, 0, product))

    return in_common_type(formula, input, other, floats=True)


@operation()
def clone(input: Traced, *, memory_format: MemoryFormat | None = None) -> Traced:
    return Traced(input.value, weak=input.weak)


@operation()
def detach(input: Operand) -> Traced:
    return _sharing(as_traced(input), apply(ops.DETACH, input))


def _sharing(source: Traced, result: Traced) -> Traced:
    """`result`, for which torch would use the memory of `source`."""
    return source.viewed_as(result.value, exact=False)


@operation("to", "astype", function=False)
def to(
    input: Traced,
    *args: Traced | Dtype | Device | bool | None,
    dtype: Dtype | None = None,
    device: Device | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Traced:
    """By position it takes a tensor, or a device and a dtype; then `non_blocking` and `copy`."""
    flags = [argument for argument in args if isinstance(argument, bool)]
    for argument in args:
        if isinstance(argument, Traced):
            dtype = argument.element
        elif _is_device(argument):
            device = argument
        elif not isinstance(argument, bool | None):
            dtype = argument
    check_device(input, device)
    result = input if dtype is None else cast(input, as_dtype(dtype))
    return clone(result) if copy or any(flags[1:]) else result


@operation("type", function=False)
def to_type(input: Traced, dtype: Dtype, non_blocking: bool = False) -> Traced:
    return cast(input, as_dtype(dtype))


def _is_device(argument: Any) -> bool:
    if isinstance(argument, str):
        return argument.partition(":")[0] in ("cpu", "cuda", "meta")
    return type(argument).__name__.lower() == "device"


def check_device(tensor: Traced, device: Any) -> None:
    if device is not None and not str(tensor.device).startswith(str(device)):
        raise FusionError(
            f"a fused function cannot move a tensor from {tensor.device} to {device}",
            hint="move it before or after the call",
        )


def cast(input: Any, dtype: DType) -> Traced:
    """Rounds to `dtype`."""
    if dtype is DType.bool:
        return Traced(truth(input))
    value = input.value if isinstance(input, Traced) else held(input, dtype)
    result = Traced(current().builder.cast(value, dtype))
    if isinstance(input, Traced) and input.element is dtype and not input.weak:
        return input if result.value is value else _sharing(input, result)
    return result


@operation(function=False)
def type_as(input: Traced, other: Traced) -> Traced:
    return cast(input, other.element)


def _register_cast(name: str, dtype: DType) -> None:
    def convert(input: Traced, *, memory_format: MemoryFormat | None = None) -> Traced:
        return cast(input, dtype)

    operation(name, function=False)(convert)


for _name, _dtype in {
    "bool": DType.bool, "byte": DType.u8, "char": DType.i8, "short": DType.i16, "int": DType.i32,
    "long": DType.i64, "half": DType.f16, "bfloat16": DType.bf16, "float": DType.f32,
    "double": DType.f64,
}.items():  # fmt: skip
    _register_cast(_name, _dtype)
