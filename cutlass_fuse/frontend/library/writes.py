"""Changes in place."""

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.library.narrow import check_range, rounded_number
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.parameters import Operand, Scalar
from cutlass_fuse.frontend.promotion import KINDS, common_shape, relabelled
from cutlass_fuse.frontend.tracer import current, is_under_no_grad
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir import ops
from cutlass_fuse.ir.nodes import Val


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


def stored(input: Traced, result: Traced, inplace: bool) -> Traced:
    """For an op that takes `inplace=`."""
    return update(input, result) if inplace else result


@operation("copy_", function=False)
def copy_into(input: Traced, src: Operand, non_blocking: bool = False) -> Traced:
    value = relabelled(rounded_number(src, input.element), input.element).value
    if common_shape([input.value, value]) != input.extents:
        raise FusionError(f"cannot store shape {value.shape} in shape {input.extents}")
    if value is not input.value:
        _overwrite(input, current().builder.expand(value, input.extents))
    return input


@operation(function=False)
def fill_(input: Traced, value: Scalar) -> Traced:
    check_range(value, input.element)
    return copy_into(input, value)


@operation(function=False)
def zero_(input: Traced) -> Traced:
    return copy_into(input, 0)
