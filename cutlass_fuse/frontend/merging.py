"""The variables of a function under traced control flow, and how two versions of one merge."""

from collections.abc import Sequence
from typing import Any

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import trees
from cutlass_fuse.frontend.locations import calling_location, traced_frame
from cutlass_fuse.frontend.numbers import HostNumber, is_number
from cutlass_fuse.frontend.operation import operation
from cutlass_fuse.frontend.promotion import apply, describe_type, kind_of, lifted, truth
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir import ops

# Variables that the rewrite adds. A flag is true for the elements that have left a block early.
FLAG = "__cf_flag"
RETURNED = FLAG + "Return"
RESULT = "__cf_result"

UNSET: Any = object()


def read_variables(names: Sequence[str]) -> dict[str, Any]:
    """Variables of the function that is being traced."""
    frame = traced_frame()
    code, found = frame.f_code, frame.f_locals
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    return {name: (found if name in own else frame.f_globals).get(name, UNSET) for name in names}


def leave_unset(name: str, reason: str, hint: str | None) -> Any:
    """Leaves a variable without a value. That is an error only if it is read."""
    error = FusionError(f"`{name}` {reason} at line {_line()}", hint)
    current().unset[name] = error
    return UNSET


def _line() -> int | None:
    location = calling_location()
    return location.line if location else None


def is_same(a: Any, b: Any) -> bool:
    plain = type(a) is type(b) and isinstance(a, int | float | str)
    return a is b or (plain and repr(a) == repr(b))


def is_numeric(value: Any) -> bool:
    return isinstance(value, Traced | HostNumber) or is_number(value)


@operation("__truth__", function=False)
def mask_of(input: Any) -> Traced:
    return Traced(truth(input), weak=True)


@operation("__select__", function=False)
def select(mask: Traced, first: Any, second: Any) -> Traced:
    if kind_of(first) == kind_of(second) == "bool":  # Plain logic, as flags and `and` mostly are.
        if first is True or first is mask:
            return mask.clone() if second is False else mask | second
        if second is False or second is mask:
            return apply(ops.BITWISE_AND, mask, first)
        if first is False:
            return ~mask if second is True else ~mask & second
    return apply(ops.BRANCH, mask, first, second)


def merge(mask: Traced, first: Any, second: Any) -> Any:
    """`first` where the mask holds, and `second` elsewhere."""
    if is_same(first, second):
        return first
    first, second = lifted(first), lifted(second)
    if is_numeric(first) and is_numeric(second):
        return select(mask, first, second)
    left, right = trees.children(first), trees.children(second)
    if left is None or right is None or dict(left).keys() != dict(right).keys():
        raise FusionError(
            f"cannot choose between {_sketch(first)} and {_sketch(second)} element by element",
            hint="both sides must give tensors or numbers, or containers of them that are alike",
        )
    return trees.rebuild(first, [merge(mask, item, second[key]) for key, item in left])


def _sketch(value: Any) -> str:
    if isinstance(value, Traced):
        return "a tensor"
    return describe_type(value) + (f" of {len(value)}" if trees.is_container(value) else "")
