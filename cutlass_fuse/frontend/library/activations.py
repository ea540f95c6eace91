"""The activations of `torch.nn.functional`."""

from collections.abc import Callable
from typing import Any

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library.arguments import axis_of, check_choice
from cutlass_fuse.frontend.library.pointwise import clamp, is_literal, scaled, update, where
from cutlass_fuse.frontend.library.views import chunk
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.promotion import apply
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir import ops

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def stored(input: Traced, result: Traced, inplace: bool) -> Traced:
    return update(input, result) if inplace else result


def _register(name: str, formula: Callable[[Traced], Traced]) -> None:
    def activation(input: Traced, inplace: bool = False) -> Traced:
        return stored(input, formula(input), inplace)

    operation(name)(activation)


_register("relu", lambda x: apply(ops.RELU, x))
_register("silu", lambda x: apply(ops.SILU, x))
_register("mish", lambda x: apply(ops.MISH, x))
_register("relu6", lambda x: x.hardtanh(0, 6))
_register("selu", lambda x: x.elu(_SELU_ALPHA) * _SELU_SCALE)
_register("hardsigmoid", lambda x: (x + 3).hardtanh(0, 6) * (1 / 6))
_register("hardswish", lambda x: x * (x + 3).hardtanh(0, 6) * (1 / 6))


@operation()
def gelu(input: Traced, approximate: str = "none") -> Traced:
    forms = {"none": ops.GELU, "tanh": ops.GELU_TANH}
    check_choice("approximate", approximate, forms)
    return apply(forms[approximate], input)


@operation()
def softplus(input: Traced, beta: Any = 1.0, threshold: Any = 20.0) -> Traced:
    x = scaled(input, beta)
    result = apply(ops.SOFTPLUS, x)
    if not is_literal(beta, 1):
        result = result * (1 / beta)
    if is_literal(threshold, 20) and input.element.itemsize < 8:
        return result  # Beyond 20 the two sides agree to the last bit of an f32.
    return where(x > threshold, input, result)


@operation()
def leaky_relu(input: Traced, negative_slope: Any = 0.01, inplace: bool = False) -> Traced:
    return stored(input, where(input > 0, input, input * negative_slope), inplace)


@operation()
def prelu(input: Traced, weight: Traced) -> Traced:
    channels = (-1,) + (1,) * (input.ndim - 2) if input.ndim > 1 else ()
    return leaky_relu(input, weight.reshape(channels))


@operation()
def elu(input: Traced, alpha: Any = 1.0, inplace: bool = False) -> Traced:
    return stored(input, where(input > 0, input, scaled(input.expm1(), alpha)), inplace)


@operation()
def celu(input: Traced, alpha: Any = 1.0, inplace: bool = False) -> Traced:
    negative = scaled(scaled(input, 1 / alpha).expm1(), alpha)
    return stored(input, where(input > 0, input, negative), inplace)


@operation()
def hardtanh(
    input: Traced, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False
) -> Traced:
    # Unlike `clamp`, it has no gradient at either bound.
    result = where(input <= min_val, min_val, where(input >= max_val, max_val, input))
    return stored(input, result, inplace)


@operation()
def threshold(input: Traced, threshold: Any, value: Any, inplace: bool = False) -> Traced:
    return stored(input, where(input <= threshold, value, input), inplace)


@operation()
def softsign(input: Traced) -> Traced:
    return input / (1 + input.abs())


@operation()
def tanhshrink(input: Traced) -> Traced:
    return input - input.tanh()


@operation()
def hardshrink(input: Traced, lambd: Any = 0.5) -> Traced:
    return where(input.abs() <= lambd, 0, input)


@operation()
def softshrink(input: Traced, lambd: Any = 0.5) -> Traced:
    return input - clamp(input, -lambd, lambd)


@operation()
def glu(input: Traced, dim: Any = -1) -> Traced:
    axis = axis_of(dim, input.ndim)
    if input.extents[axis] % 2:
        raise FusionError(f"`glu` cannot halve axis {axis} of {input.extents}", "make it even")
    value, gate = chunk(input, 2, axis)
    return apply(ops.MUL, value, gate.sigmoid())
