"""Checks of the arguments that many ops share."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.numbers import example_of
from cutlass_fuse.frontend.promotion import describe_type
from cutlass_fuse.frontend.values import Traced


def integer(value: Any) -> int:
    """A plain int. A number among the arguments is specialised."""
    try:
        return int(operator.index(value))
    except TypeError:
        raise FusionError(f"expected an int, but got {describe_type(example_of(value))}") from None


def integers(values: Any) -> tuple[int, ...]:
    """Takes `2`, `(2, 3)`, or the `((2, 3),)` that `*values` makes of that."""
    if not isinstance(values, Sequence):
        return (integer(values),)
    if len(values) == 1 and isinstance(values[0], Sequence):
        values = values[0]
    return tuple(map(integer, values))


def one_form(name: str, spread: tuple[Any, ...], keyword: Any) -> tuple[int, ...]:
    """The ints of a parameter that takes `(2, 3)` spread out, as in `x.view(2, 3)`, or by name."""
    if spread and keyword is not None:
        raise FusionError(f"`{name}` is given twice")
    return integers(spread if keyword is None else keyword)


def axis_of(dim: Any, ndim: int) -> int:
    """`dim` counted from the left. As in torch, a tensor without axes takes 0 and -1."""
    axis, count = integer(dim), max(ndim, 1)
    if not -count <= axis < count:
        raise FusionError(
            f"dim {axis} is out of range for a tensor with {ndim} axes",
            hint=f"use a dim from {-count} to {count - 1}",
        )
    return axis % count


def axis_and_extent(input: Traced, dim: Any) -> tuple[int, int]:
    """For an op that needs the axis to exist."""
    if input.ndim == 0:
        raise FusionError(f"a tensor without axes has no dim {integer(dim)}")
    axis = axis_of(dim, input.ndim)
    return axis, input.extents[axis]


def axes_of(dims: Any, ndim: int) -> tuple[int, ...]:
    axes = tuple(axis_of(dim, ndim) for dim in integers(dims))
    if len(set(axes)) != len(axes):
        raise FusionError(f"dims {integers(dims)} name an axis twice")
    return axes if ndim else ()


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise FusionError(f"`{name}={value!r}` is not supported", hint=f"use one of {listed}")


def check_kind(what: str, tensor: Any, kind: str) -> None:
    if not isinstance(tensor, Traced):
        raise FusionError(f"{what} must be a tensor, but is {describe_type(tensor)}")
    if tensor.element.kind != kind:
        cast = {"bool": "bool", "int": "long", "float": "float"}[kind]
        raise FusionError(
            f"{what} must be a tensor of {kind}s, but is {tensor.element}",
            hint=f"convert it with `.{cast}()`",
        )
