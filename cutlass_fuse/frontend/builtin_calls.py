"""Python's builtins: their own meaning on Python values, and per element on traced ones."""

import builtins
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.branches import both, choose, either
from cutlass_fuse.frontend.merging import mask_of
from cutlass_fuse.frontend.numbers import HostNumber, derive, example_of, is_number
from cutlass_fuse.frontend.promotion import held, weak_dtype
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Traced


def _check_not_tensor(name: str, items: Any, method: str) -> None:
    if isinstance(items, Traced):
        raise FusionError(
            f"the builtin `{name}` would iterate over a tensor",
            hint=f"use the method: `.{method}()`, or `.{method}(dim)`",
        )


def _extreme(builtin: Any, beats: Any, method: str) -> Callable[..., Any]:
    def better(best: Any, item: Any) -> Any:
        # Python's rule: the earlier one stays, unless it is beaten.
        return choose(beats(item, best), lambda: item, lambda: best)

    def extreme(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1:
            _check_not_tensor(builtin.__name__, args[0], method)
        items = list(args[0] if len(args) == 1 else args)
        if not kwargs and any(isinstance(item, Traced) for item in items):
            return functools.reduce(better, items)
        if not kwargs and len(items) > 1 and all(map(is_number, items)):
            return derive(builtin, *items)
        return builtin(items, **kwargs)

    return extreme


def _quantifier(name: str, combine: Any, start: bool) -> Callable[..., Any]:
    def quantifier(items: Any) -> Any:
        _check_not_tensor(name, items, name)
        result: Any = start
        for item in items:
            result = combine(result, functools.partial(_bool, item))
            if result is (not start):
                break
        return result

    return quantifier


def _sum(items: Any, start: Any = 0) -> Any:
    _check_not_tensor("sum", items, "sum")
    return sum(items, start)


def _bool(value: Any = False) -> Any:
    return mask_of(value) if isinstance(value, Traced) else bool(value)


def _conversion(kind: type) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Traced):
            return Traced(held(args[0], weak_dtype(kind.__name__)), weak=True)
        return (
            derive(kind, *args) if len(args) == 1 and is_number(args[0]) else kind(*args, **kwargs)
        )

    return convert


def _type(*args: Any) -> Any:
    if len(args) != 1:
        return type(*args)
    if isinstance(args[0], Traced):
        return sys.modules["torch"].Tensor if current().speaks_torch else np.ndarray
    return type(example_of(args[0]))


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, Traced | HostNumber):
        return issubclass(_type(value), kinds)
    return isinstance(value, kinds)


def _getattr(owner: Any, name: str, *default: Any) -> Any:
    try:
        return current().outside.attribute(owner, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


def _hasattr(owner: Any, name: str) -> bool:
    return _getattr(owner, name, _hasattr) is not _hasattr


def _len(value: Any) -> Any:
    if isinstance(value, Traced):
        return value.__len__()  # The builtin would make a plain int of the size.
    watched = isinstance(value, tuple | list | dict) or not current().outside.owns(value)
    return len(value) if watched else current().outside.repeat(len, value)


def _range(*bounds: Any) -> range:
    if any(isinstance(bound, Traced) for bound in bounds):
        raise FusionError("`range` unrolls, so it needs Python ints", hint="use `cf.range`")
    return range(*bounds)


def _setattr(owner: Any, name: str, value: Any) -> None:
    from cutlass_fuse.frontend.calls import check_changeable

    check_changeable(owner)
    setattr(owner, name, value)


def _print(*values: Any, **kwargs: Any) -> None:
    print(*map(example_of, values), **kwargs)


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "max": _extreme(max, operator.gt, "amax"),
    "min": _extreme(min, operator.lt, "amin"),
    "any": _quantifier("any", either, False),
    "all": _quantifier("all", both, True),
    "sum": _sum,
    "bool": _bool,
    "int": _conversion(int),
    "float": _conversion(float),
    "type": _type,
    "isinstance": _isinstance,
    "getattr": _getattr,
    "hasattr": _hasattr,
    "setattr": _setattr,
    "len": _len,
    "range": _range,
    "print": _print,
}
BUILTINS = {id(getattr(builtins, name)): function for name, function in _REPLACEMENTS.items()}
