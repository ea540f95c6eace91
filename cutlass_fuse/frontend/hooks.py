"""What rewritten code calls, under the name `__cf__`."""

import operator
from typing import Any

import numpy as np

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import trees
from cutlass_fuse.frontend.branches import Branch, both, choose, either, negate
from cutlass_fuse.frontend.calls import call, check_changeable
from cutlass_fuse.frontend.loops import Loop
from cutlass_fuse.frontend.merging import RESULT, RETURNED, UNSET, read_variables
from cutlass_fuse.frontend.numbers import HostNumber, Ratio, Size, concrete, derive, is_number
from cutlass_fuse.frontend.outside import is_torch_module
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Traced

__all__ = ["UNSET", "Branch", "Loop", "both", "call", "choose", "either", "negate"]


def attribute(owner: Any, name: str) -> Any:
    return (
        getattr(owner, name)
        if isinstance(owner, Traced)
        else current().outside.attribute(owner, name)
    )


class _Watched:
    """Stands for a container of the user's own class, whose items may change between calls."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, key: Any) -> Any:
        return current().outside.repeat(operator.getitem, self._owner, concrete(key))


def subscripted(owner: Any) -> Any:
    if isinstance(owner, Traced) or trees.is_container(owner):
        return owner
    # The parts of a layer are watched already, and a slice of one is a new layer each time.
    return (
        _Watched(owner) if current().outside.owns(owner) and not is_torch_module(owner) else owner
    )


def item_target(owner: Any) -> Any:
    return owner if isinstance(owner, Traced) else attribute_target(owner)


def attribute_target(owner: Any) -> Any:
    check_changeable(owner)
    return owner


def arithmetic(name: str, left: Any, right: Any) -> Any:
    """A binary operator. In `1.0 / size`, Python would not ask the size."""
    function = getattr(operator, f"__{name}__")
    if is_number(left) and isinstance(right, Size | Ratio | HostNumber):
        return derive(function, left, right)
    if name.startswith("i") and isinstance(left, list | dict | set | np.ndarray):
        check_changeable(left)
    return function(left, right)


def made(container: Any) -> Any:
    scopes = current().scopes
    if scopes:
        scopes[-1].containers[id(container)] = container
    return container


def label(**variables: Any) -> None:
    """Names values after the variables that first hold them."""
    for name, value in variables.items():
        if isinstance(value, Traced):
            value.label_as(name)
        elif isinstance(value, HostNumber):
            value.label = value.label or name


def asserted(condition: Any) -> Any:
    if isinstance(condition, Traced):
        raise FusionError(
            "`assert` needs a compile-time value, and this depends on a tensor's data",
            hint="a kernel cannot raise; check the data outside the fused function",
        )
    return condition


def result() -> Any:
    variables = read_variables([RETURNED, RESULT])
    value = None if variables[RESULT] is UNSET else variables[RESULT]
    if isinstance(variables[RETURNED], Traced) and value is not None:
        raise FusionError(
            "some elements reach the end of the function without a `return`",
            hint="end the function with a `return` for them",
        )
    return value
