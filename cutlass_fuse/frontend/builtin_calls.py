"""Python's builtins: their own meaning on Python values, and per element on traced ones."""

import abc
import builtins
import collections
import copy
import functools
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import attributes, native_calls, proxies, questions
from cutlass_fuse.frontend.branches import both, choose, either
from cutlass_fuse.frontend.constants import is_constant, is_library_code
from cutlass_fuse.frontend.identity import identical, identity_of
from cutlass_fuse.frontend.locations import traced_frame
from cutlass_fuse.frontend.merging import mask_of
from cutlass_fuse.frontend.numbers import HostNumber, derive, is_number
from cutlass_fuse.frontend.promotion import held, weak_dtype
from cutlass_fuse.frontend.purity import Role
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Traced

_CHECKS_OF_TYPE = {type.__instancecheck__, abc.ABCMeta.__instancecheck__}


def _pure(builtin: Any, *args: Any, **kwargs: Any) -> Any:
    return native_calls.call_native(builtin, Role.PURE, args, kwargs)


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
        items = list(proxies.proxied(args[0]) if len(args) == 1 else args)
        if not kwargs and any(isinstance(item, Traced) for item in items):
            return functools.reduce(better, items)
        if not kwargs and len(items) > 1 and all(map(is_number, items)):
            return derive(builtin, *items)
        return _pure(builtin, items, **kwargs)

    return extreme


def _quantifier(name: str, combine: Any, start: bool) -> Callable[..., Any]:
    def quantifier(items: Any) -> Any:
        _check_not_tensor(name, items, name)
        result: Any = start
        for item in proxies.proxied(items):
            result = combine(result, functools.partial(_bool, item))
            if result is (not start):
                break
        return result

    return quantifier


def _sum(items: Any, start: Any = 0) -> Any:
    _check_not_tensor("sum", items, "sum")
    return _pure(sum, list(proxies.proxied(items)), start)


def _bool(value: Any = False) -> Any:
    return mask_of(value) if isinstance(value, Traced) else proxies.truth(value)


def _conversion(kind: type) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Traced):
            return Traced(held(args[0], weak_dtype(kind.__name__)), weak=True)
        if len(args) == 1 and is_number(args[0]):
            return derive(kind, *args)
        return _pure(kind, *args, **kwargs)

    return convert


def _type(*args: Any) -> Any:
    return attributes.type_of(*args) if len(args) == 1 else _new_class(type, *args)


def _new_class(builder: Any, *args: Any, **kwargs: Any) -> Any:
    kind = builder(*args, **kwargs)
    current().changes.note_made(kind)
    return kind


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, Traced):
        return questions.is_instance(value, kinds)
    outside, classes = current().outside, kinds if isinstance(kinds, tuple) else (kinds,)
    real, checks = (
        outside.real(value),
        {attributes.find(type(kind), "__instancecheck__") for kind in classes},
    )
    if outside.is_opaque(value):  # Its type has a guard, which is enough for the usual checks.
        is_usual = real.__class__ is type(real) and checks <= _CHECKS_OF_TYPE
    else:
        is_usual = not any(isinstance(x, FunctionType) and not is_library_code(x) for x in checks)
    if not is_usual:
        return bool(outside.repeat(isinstance, value, kinds))
    if type(value) in proxies.SIMPLE:
        return issubclass(attributes.type_of(value), kinds)
    return isinstance(real, kinds)


def _getattr(owner: Any, name: str, *default: Any) -> Any:
    if default and isinstance(owner, Traced) and not questions.has_attribute(owner, name):
        return default[0]
    try:
        return attributes.attribute(owner, name)
    except AttributeError as error:
        if not default or isinstance(error, FusionError):
            raise
        return default[0]


def _hasattr(owner: Any, name: str) -> bool:
    if isinstance(owner, Traced):
        return questions.has_attribute(owner, name)
    if isinstance(owner, HostNumber):
        return hasattr(owner.kind, name)
    return _getattr(owner, name, _hasattr) is not _hasattr


def _callable(value: Any) -> bool:
    outside = current().outside
    return bool(outside.repeat(callable, value)) if outside.is_opaque(value) else callable(value)


def _len(value: Any) -> Any:
    # The builtin would make a plain int of a tensor's size.
    return value.__len__() if isinstance(value, Traced) else len(proxies.proxied(value))


def _range(*bounds: Any) -> range:
    if any(isinstance(bound, Traced) for bound in bounds):
        raise FusionError("`range` unrolls, so it needs Python ints", hint="use `cf.range`")
    return range(*map(proxies.proxied, bounds))


def _super(*args: Any) -> Any:
    if args:
        return super(*args)
    frame = traced_frame()
    return super(frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])


def _vars(*args: Any) -> Any:
    if args:
        return attributes.attribute(args[0], "__dict__")
    return {name: x for name, x in traced_frame().f_locals.items() if not name.startswith("__cf")}


def _count_elements(counts: Any, items: Any) -> None:
    """The loop of `collections.Counter`."""
    table = proxies.proxy(counts)
    for item in proxies.proxied(items):
        table[item] = table.get(item, 0) + 1


def _copying(function: Any) -> Callable[..., Any]:
    def copied(value: Any, *rest: Any) -> Any:
        """`dataclasses.asdict` copies each number, and tracing that would take many guards."""
        if is_constant(value) or isinstance(value, HostNumber):
            return value
        return current().functions.prepared(function)(value, *rest)

    return copied


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    max: _extreme(max, operator.gt, "amax"),
    min: _extreme(min, operator.lt, "amin"),
    any: _quantifier("any", either, False),
    all: _quantifier("all", both, True),
    sum: _sum,
    bool: _bool,
    int: _conversion(int),
    float: _conversion(float),
    type: _type,
    builtins.__build_class__: functools.partial(_new_class, builtins.__build_class__),
    isinstance: _isinstance,
    getattr: _getattr,
    hasattr: _hasattr,
    setattr: lambda *args: attributes.set_attribute(*args),
    delattr: lambda *args: attributes.delete_attribute(*args),
    id: identity_of,
    callable: _callable,
    len: _len,
    range: _range,
    super: _super,
    vars: _vars,
    locals: _vars,
    operator.is_: identical,
    operator.is_not: lambda *args: not identical(*args),
    vars(collections)["_count_elements"]: _count_elements,
    copy.copy: _copying(copy.copy),
    copy.deepcopy: _copying(copy.deepcopy),
}
BUILTINS = {id(builtin): function for builtin, function in _REPLACEMENTS.items()}
