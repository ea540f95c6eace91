"""Arithmetic, selection and casts, and the entries of the op table."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes

from cutlass_fuse.dtypes import DType, as_dtype
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library.arguments import check_choice, check_kind, integer
from cutlass_fuse.frontend.operation import is_under_no_grad, operation
from cutlass_fuse.frontend.promotion import (
    KINDS,
    apply,
    common_shape,
    held,
    kind_of,
    relabelled,
    result_type,
    truth,
)
from cutlass_fuse.frontend.registry import FUNCTIONS, METHODS
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir import ops
from cutlass_fuse.ir.nodes import Val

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
    def unary(input: Any) -> Traced:
        return apply(op, input)

    def binary(input: Any, other: Any) -> Traced:
        return apply(op, input, other)

    def general(*inputs: Any) -> Traced:
        return apply(op, *inputs)

    function: Any = {1: unary, 2: binary}.get(op.arity, general)
    function.__doc__ = op.doc
    return function  # type: ignore[no-any-return]


def is_literal(number: Any, value: float) -> bool:
    """Whether `number` is `value` in every call."""
    return type(number) in (int, float) and number == value


def scaled(operand: Any, factor: Any) -> Any:
    return operand if is_literal(factor, 1) else operand * factor


@operation()
def add(input: Any, other: Any, *, alpha: Any = 1) -> Traced:
    return apply(ops.ADD, input, scaled(other, alpha))


@operation()
def sub(input: Any, other: Any, *, alpha: Any = 1) -> Traced:
    return apply(ops.SUB, input, scaled(other, alpha))


@operation(method=False)
def rsub(input: Any, other: Any, *, alpha: Any = 1) -> Traced:
    return sub(other, input, alpha=alpha)


@operation()
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Traced:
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
    -2: lambda x: (x * x).reciprocal(),
}


@operation("pow")
def power(input: Any, exponent: Any) -> Traced:
    dtype = result_type([input, exponent])
    if dtype.kind != "float" and not isinstance(exponent, Traced) and exponent < 0:
        raise FusionError("integers have no negative integer powers", "convert with `.float()`")
    if isinstance(input, Traced) and type(exponent) in (int, float) and exponent in _POWERS:
        base = input if input.element is dtype else Traced(held(input, dtype), weak=input.weak)
        result: Traced = _POWERS[exponent](base)
        return result
    if is_literal(input, 2) and dtype.kind == "float":
        return apply(ops.EXP2, exponent)
    return apply(ops.POW, input, exponent)


@operation()
def square(input: Any) -> Traced:
    return apply(ops.MUL, input, input) if kind_of(input) != "bool" else power(input, 2)


@operation("round")
def round_to(input: Any, decimals: Any = 0) -> Traced:
    if is_literal(decimals, 0):
        return apply(ops.ROUND, input)
    check_kind("the input of `round` with decimals", input, "float")
    scale = 10.0 ** integer(decimals)
    return apply(ops.ROUND, input * scale) / scale


@operation()
def frac(input: Traced) -> Traced:
    return input - input.trunc()


@operation()
def positive(input: Traced) -> Traced:
    return input


@operation("clamp", "clip")
def clamp(input: Any, min: Any = None, max: Any = None) -> Traced:
    if min is None and max is None:
        raise FusionError("`clamp` has neither `min` nor `max`", "give at least one")
    result: Traced = input if min is None else clamp_min(input, min)
    return result if max is None else clamp_max(result, max)


@operation()
def clamp_min(input: Any, min: Any) -> Traced:
    return apply(ops.CLAMP_MIN, input, min)


@operation()
def clamp_max(input: Any, max: Any) -> Traced:
    return apply(ops.CLAMP_MAX, input, max)


@operation(method=False)
def where(condition: Any, input: Any, other: Any) -> Traced:
    if kind_of(condition) != "bool":
        check_kind("the condition of `where`", condition, "bool")
    result = apply(ops.WHERE, condition, input, other)
    # Unlike `a if condition else b`, this makes a tensor of two numbers.
    return relabelled(result, result_type([input, other])) if result.weak else result


@operation("where", function=False)
def where_method(input: Traced, condition: Any, other: Any) -> Traced:
    return where(condition, input, other)


@operation()
def masked_fill(input: Traced, mask: Traced, value: Any) -> Traced:
    check_kind("the mask of `masked_fill`", mask, "bool")
    return apply(ops.WHERE, mask, Traced(held(value, input.element), weak=True), input)


@operation()
def lerp(input: Any, end: Any, weight: Any) -> Traced:
    # torch's two forms, so that weights of 0 and 1 give the two ends exactly.
    step = sub(end, input)
    near, far = input + weight * step, end - step * (1 - weight)
    if type(weight) in (int, float):
        return near if abs(weight) < 0.5 else far  # type: ignore[no-any-return]
    return where(apply(ops.ABS, weight) < 0.5, near, far)


@operation()
def addcmul(input: Any, tensor1: Traced, tensor2: Traced, *, value: Any = 1) -> Traced:
    return add(input, tensor1 * tensor2, alpha=value)


@operation()
def addcdiv(input: Any, tensor1: Traced, tensor2: Traced, *, value: Any = 1) -> Traced:
    return add(input, tensor1 / tensor2, alpha=value)


@operation()
def logaddexp(input: Traced, other: Any) -> Traced:
    # Equal infinities have no difference.
    distance = where((input == other) & input.isinf(), 0, input - other)
    larger = where(distance > 0, input, other)
    return larger + apply(ops.SOFTPLUS, where(distance > 0, -distance, distance))


@operation()
def logit(input: Traced, eps: Any = None) -> Traced:
    x = input if eps is None else clamp(input, eps, 1 - eps)
    return apply(ops.LOG, x / (1 - x))


@operation()
def xlogy(input: Any, other: Any) -> Traced:
    product = input * apply(ops.LOG, other)
    return where(apply(ops.EQ, input, 0) & ~apply(ops.ISNAN, other), 0, product)


@operation()
def nan_to_num(input: Traced, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Traced:
    if input.element.kind != "float":
        return clone(input)
    largest = float(ml_dtypes.finfo(input.element.numpy).max)  # type: ignore[no-untyped-call]
    result = where(input.isnan(), 0.0 if nan is None else nan, input)
    result = where(input == math.inf, largest if posinf is None else posinf, result)
    return where(input == -math.inf, -largest if neginf is None else neginf, result)


@operation()
def clone(input: Traced, *, memory_format: Any = None) -> Traced:
    return Traced(input.value, weak=input.weak)


@operation()
def detach(input: Traced) -> Traced:
    return _sharing(input, apply(ops.DETACH, input))


def _sharing(source: Traced, result: Traced) -> Traced:
    """`result`, for which torch would use the memory of `source`."""
    return source.viewed_as(result.value, exact=False)


@operation("to", "type", "astype", function=False)
def to(input: Traced, *args: Any, dtype: Any = None, device: Any = None, **flags: Any) -> Traced:
    for name in flags:
        check_choice("keyword", name, ("non_blocking", "copy", "memory_format"))
    for argument in args:
        if isinstance(argument, Traced):
            dtype = argument.element
        elif _is_device(argument):
            device = argument
        elif not isinstance(argument, bool):
            dtype = argument
    check_device(input, device)
    result = input if dtype is None else cast(input, as_dtype(dtype))
    return clone(result) if flags.get("copy") else result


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
    def convert(input: Traced) -> Traced:
        return cast(input, dtype)

    operation(name, function=False)(convert)


for _name, _dtype in {
    "bool": DType.bool, "byte": DType.u8, "char": DType.i8, "short": DType.i16, "int": DType.i32,
    "long": DType.i64, "half": DType.f16, "bfloat16": DType.bf16, "float": DType.f32,
    "double": DType.f64,
}.items():  # fmt: skip
    _register_cast(_name, _dtype)


def _overwrite(input: Traced, value: Val) -> None:
    """Autograd does not see a change under `no_grad`: the gradient goes to the earlier value."""
    if is_under_no_grad() and input.element.kind == "float":
        builder = current().builder
        value = builder.pointwise(ops.OVERWRITE, input.value, builder.pointwise(ops.DETACH, value))
    input.assign(value)


@operation("__update__", function=False)
def update(input: Traced, result: Traced) -> Traced:
    """Stores the result of an in-place op, which keeps the tensor's shape and dtype."""
    if result is not input and result.root is input.root:  # as in `y.t_()`
        raise FusionError("a view cannot be taken in place", hint="assign it, as in `y = y.t()`")
    if KINDS.index(result.element.kind) > KINDS.index(input.element.kind):
        raise FusionError(
            f"a result of {result.element} cannot be stored in place in one of {input.element}",
            hint="write it out of place, as in `y = y / 2`",
        )
    if result.extents != input.extents:
        raise FusionError(
            f"a result of shape {result.extents} cannot be stored in place in {input.extents}",
            hint="write it out of place, as in `y = y + z`",
        )
    if result is not input:
        _overwrite(input, relabelled(result, input.element).value)
    return input


@operation("copy_", "fill_", function=False)
def copy_into(input: Traced, src: Any, non_blocking: bool = False) -> Traced:
    value = relabelled(src, input.element).value
    if common_shape([input.value, value]) != input.extents:
        raise FusionError(f"cannot store shape {value.shape} in shape {input.extents}")
    if value is not input.value:
        _overwrite(input, current().builder.expand(value, input.extents))
    return input


@operation(function=False)
def zero_(input: Traced) -> Traced:
    return copy_into(input, 0)
