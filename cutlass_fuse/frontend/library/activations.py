"""The activations of `torch.nn.functional`."""

from collections.abc import Callable
from typing import Any

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.autocast import lowered
from cutlass_fuse.frontend.library.arguments import axis_and_extent, check_choice
from cutlass_fuse.frontend.library.narrow import check_range
from cutlass_fuse.frontend.library.pointwise import fill_value, is_literal, scaled, truncated, where
from cutlass_fuse.frontend.library.views import chunk
from cutlass_fuse.frontend.library.writes import stored
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.parameters import Int, Operand, Scalar
from cutlass_fuse.frontend.promotion import apply, as_float, as_traced, relabelled
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir import ops

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


@operation()
def gelu(input: Operand, approximate: str = "none") -> Traced:
    forms = {"none": ops.GELU, "tanh": ops.GELU_TANH}
    check_choice("approximate", approximate, forms)
    return apply(forms[approximate], input)


@operation()
def softplus(input: Operand, beta: Scalar = 1.0, threshold: Scalar = 20.0) -> Traced:
    x = as_float(input)
    sharpened = scaled(x, beta)
    if sharpened is not x and x.element is DType.f16:  # Saved in f16, it could overflow.
        sharpened = relabelled(sharpened, DType.f32)
    result = apply(ops.SOFTPLUS, sharpened)
    if sharpened is not x:
        result = relabelled(result * (1 / beta), x.element)
    if is_literal(threshold, 20) and x.element.itemsize < 8:
        return result  # Beyond 20 the two sides agree to the last bit of an f32.
    return where(apply(ops.GT, sharpened, threshold), x, result)


@operation()
def leaky_relu(input: Operand, negative_slope: Scalar = 0.01, inplace: bool = False) -> Traced:
    x = as_float(input)
    return stored(input, where(x > 0, x, x * negative_slope), inplace)


@operation()
def prelu(input: Traced, weight: Traced) -> Traced:
    channels = input.extents[1] if input.ndim > 1 else 1
    if weight.extents not in ((), (1,), (channels,)):
        raise FusionError(
            f"the `weight` of `prelu` has shape {weight.extents}",
            hint=f"give one slope, or one for each of the {channels} channels along axis 1",
        )
    shape = (-1,) + (1,) * (input.ndim - 2) if input.ndim > 1 else ()
    return leaky_relu(lowered(input), lowered(weight).reshape(shape))


@operation()
def elu(input: Operand, alpha: Scalar = 1.0, inplace: bool = False) -> Traced:
    x = as_float(input)
    return stored(input, where(x > 0, x, scaled(x.expm1(), alpha)), inplace)


@operation()
def celu(input: Operand, alpha: Scalar = 1.0, inplace: bool = False) -> Traced:
    x = as_float(input)
    negative = scaled(scaled(x, 1 / alpha).expm1(), alpha)
    return stored(input, where(x > 0, x, negative), inplace)


def _replaced(x: Traced, op: ops.Op, bound: Any, value: Any, otherwise: Traced) -> Traced:
    """`value` where `op(x, bound)` holds. As in torch, an integer tensor stays one.

    Only `value` is rounded to a narrow float: torch compares with the bound as it was given.
    """
    if x.element.kind != "float" and not x.weak:
        bound = truncated(bound)
    value = value if x.weak else fill_value(value, x.element)
    return where(apply(op, x, bound), value, otherwise)


@operation()
def hardtanh(
    input: Operand, min_val: Scalar = -1.0, max_val: Scalar = 1.0, inplace: bool = False
) -> Traced:
    x = as_traced(input)
    if (min_val > max_val) is True:  # Bounds that are tensors cannot be checked.
        raise FusionError("`min_val` is above `max_val`")
    # Unlike `clamp`, it has no gradient at either bound.
    capped = _replaced(x, ops.GE, max_val, max_val, x)
    return stored(input, _replaced(x, ops.LE, min_val, min_val, capped), inplace)


@operation()
def threshold(input: Operand, threshold: Scalar, value: Scalar, inplace: bool = False) -> Traced:
    x = as_traced(input)
    check_range(value, x.element)
    return stored(input, _replaced(x, ops.LE, threshold, value, x), inplace)


@operation()
def softsign(input: Operand) -> Traced:
    x = as_traced(input)
    return x / (1 + x.abs())


@operation()
def tanhshrink(input: Operand) -> Traced:
    x = as_traced(input)
    return x - x.tanh()


@operation()
def hardshrink(input: Operand, lambd: Scalar = 0.5) -> Traced:
    x = as_float(input)
    return where(x.abs() <= lambd, 0, x)


@operation()
def softshrink(input: Operand, lambd: Scalar = 0.5) -> Traced:
    if (lambd < 0) is True:  # A tensor cannot be checked.
        raise FusionError("`lambd` is negative")
    x = as_float(input)
    return x - apply(ops.CLAMP_MAX, apply(ops.CLAMP_MIN, x, -lambd), lambd)


@operation()
def glu(input: Traced, dim: Int = -1) -> Traced:
    axis, extent = axis_and_extent(input, dim)
    if extent % 2:
        raise FusionError(f"`glu` cannot halve axis {axis} of {input.extents}", "make it even")
    value, gate = chunk(input, 2, axis)
    return apply(ops.MUL, value, gate.sigmoid())


def _register(name: str, formula: Callable[[Any], Traced]) -> None:
    def activation(input: Operand, inplace: bool = False) -> Traced:
        return stored(input, formula(input), inplace)

    operation(name)(activation)


_register("relu", lambda x: apply(ops.RELU, x))
_register("silu", lambda x: apply(ops.SILU, x))
_register("mish", lambda x: apply(ops.MISH, x))
_register("relu6", lambda x: hardtanh(x, 0, 6))
_register("selu", lambda x: elu(x, _SELU_ALPHA) * _SELU_SCALE)
_register("hardsigmoid", lambda x: hardtanh(as_float(x) + 3, 0, 6) * (1 / 6))
_register("hardswish", lambda x: x * hardtanh(as_float(x) + 3, 0, 6) * (1 / 6))
