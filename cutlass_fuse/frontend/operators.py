"""Operators, and the methods of types that are written in C, such as `list` and `dict`."""

import array
import collections
import weakref
from collections.abc import Iterator, Mapping, Sequence, Set
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from cutlass_fuse.frontend import attributes, calls, native_calls, proxies, trees
from cutlass_fuse.frontend.constants import is_constant, is_python_class
from cutlass_fuse.frontend.identity import identical
from cutlass_fuse.frontend.numbers import (
    HostNumber,
    Ratio,
    Size,
    derive,
    is_number,
)
from cutlass_fuse.frontend.purity import Role, role_of
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Traced

_MUTABLE = (list, dict, set, collections.deque, bytearray, array.array, np.ndarray)
_CHANGING_OPERATORS = {"__setitem__", "__delitem__", *(f"__i{x}__" for x in proxies.BINARY)}
# Methods that leave their object as it is. Any other is taken to change it.
_SPECIAL_READERS = {"__copy__", "__reduce_ex__"} | (
    proxies.SPECIAL_METHODS
    - _CHANGING_OPERATORS
    - {"__call__", "__enter__", "__exit__", "__next__"}
)
_CONTAINER_READERS = {
    "copy", "count", "difference", "get", "index", "intersection", "isdisjoint", "issubset",
    "issuperset", "items", "keys", "symmetric_difference", "tolist", "union", "values",
}  # fmt: skip
_OTHER_READERS = (ContextVar.get, weakref.ref.__call__)
# These compare, add or format the items of containers.
_LOOK_AT_ITEMS = {
    "__contains__", "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__mod__",
    "__repr__", "count", "index",
}  # fmt: skip
_STORE_AN_ITEM = {"add", "append", "appendleft", "get", "insert", "pop", "send", "setdefault"}


def operate(function: Any, owner: Any, *others: Any) -> Any:
    """Python's operators, as the functions of the module `operator`."""
    if others and isinstance(others[0], Size | Ratio | HostNumber) and is_number(owner):
        return derive(function, owner, *others)  # In `1.0 / size`, Python would not ask `size`.
    if type(owner) in proxies.SIMPLE and proxies.SIMPLE.issuperset(map(type, others)):
        return function(owner, *others)
    name, owner = f"__{function.__name__.strip('_')}__", proxies.unwrapped(owner)
    seen = proxies.proxied(owner)
    if (
        name == "__getitem__"
        and isinstance(seen, type)
        and seen is owner
        and is_python_class(owner)
    ):
        return calls.call(attributes.attribute(owner, "__class_getitem__"), *others)
    if name in _CHANGING_OPERATORS and isinstance(seen, _MUTABLE) and seen is owner:
        current().changes.check(owner)
    if isinstance(seen, proxies.Proxy):
        result = function(
            seen, *(others if name.endswith("item__") else map(proxies.proxied, others))
        )
    else:
        result = _apply(function, name, owner, others, {})
    if name != "__getitem__":
        native_calls.made(result)
    return proxies.unwrapped(result)


def _apply(function: Any, name: str, owner: Any, args: Any, kwargs: Any) -> Any:
    """A method or an operator of a constant, or of something that the function has made."""
    keys, is_hashed = current().keys, isinstance(owner, dict | set | frozenset)
    is_storing = name in _STORE_AN_ITEM or name.endswith("item__")
    if isinstance(owner, Traced | np.ndarray | str):
        return native_calls.run(function, native_calls.as_data, (owner, *args), kwargs)
    if is_hashed and args and (is_storing or name in ("__contains__", "discard", "remove")):
        if not is_constant(args[0]):
            keys.add_all(owner)
        return function(owner, keys.add(args[0]), *args[1:], **kwargs)
    if name in _LOOK_AT_ITEMS:
        return native_calls.run(function, proxies.proxied_within, (owner, *args), kwargs)
    if name in ("sort", "remove") and isinstance(owner, list):
        items = proxies.proxied_within(owner)
        native_calls.run(
            lambda *a, **k: function(items, *a, **k), native_calls.as_data, args, kwargs
        )
        owner[:] = trees.map_leaves(proxies.unwrapped, items)
        return None
    if is_storing:  # Only an index is looked at.
        index = 1 if name.endswith("item__") or name in ("insert", "pop") else 0
        return function(owner, *map(proxies.proxied, args[:index]), *args[index:], **kwargs)
    result = function(owner, *map(proxies.proxied, args), **kwargs)
    if is_hashed and name == "update":
        keys.add_all(owner)
    return result


def call_method(method: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
    """A method that is written in C."""
    tracer, name = current(), method.__name__
    if isinstance(owner, Traced):
        return native_calls.run(
            attributes.attribute(owner, name), proxies.proxied_within, args, kwargs
        )
    if role_of(method) is Role.REPORTS:
        return native_calls.call_native(method, Role.REPORTS, (owner, *args), kwargs)
    if method is object.__eq__:
        return identical(owner, *args) or NotImplemented
    if method is FunctionType.__get__:
        return owner if args[0] is None else MethodType(owner, args[0])
    if name == "__setattr__":
        return attributes.default_set_attribute(owner, *args)
    if tracer.outside.is_opaque(owner) and method.__objclass__ not in (int, float, str):
        return _call_outside_method(method, owner, args, kwargs)
    if (
        method is dict.__getitem__
        and isinstance(getattr(type(owner), "__missing__", 0), FunctionType)
        and not _apply(dict.__contains__, "__contains__", owner, args, {})
    ):
        return calls.call(attributes.special_method(owner, "__missing__"), *args)
    if name == "__getattribute__":
        return attributes.default_attribute(owner, *args)
    if isinstance(owner, np.ndarray) and name in ("dump", "tofile"):
        raise native_calls.refusal(method)
    if isinstance(owner, np.ndarray):
        return native_calls.call_pure(method, (owner, *args), kwargs)
    if not _only_reads(method) and not (is_constant(owner) or isinstance(owner, tuple)):
        tracer.changes.check(owner)
    return _apply(method, name, owner, args, kwargs)


def _only_reads(method: Any) -> bool:
    is_container = issubclass(method.__objclass__, Mapping | Sequence | Set | array.array)
    return (
        method.__name__ in _SPECIAL_READERS
        or (is_container and method.__name__ in _CONTAINER_READERS)
        or method in _OTHER_READERS
    )


def _call_outside_method(method: Any, owner: Any, args: Any, kwargs: Any) -> Any:
    tracer, name = current(), method.__name__
    if method is ContextVar.set and not tracer.scopes:
        return tracer.changes.set_in_context(owner, *args)
    if method is ContextVar.reset and not tracer.scopes:
        return tracer.changes.reset_in_context(owner, *args)
    if method is ContextVar.get and (found := [x for v, x in tracer.changes.context if v is owner]):
        return found[-1]
    is_iterator = issubclass(method.__objclass__, Iterator)
    if is_iterator or not (_only_reads(method) or name == "__getattribute__"):
        if is_iterator or issubclass(method.__objclass__, _MUTABLE):
            tracer.changes.check(owner)
        raise native_calls.refusal(method)
    if name in ("__iter__", "__reversed__"):
        return iter(tracer.outside.repeat(_items, method, owner))
    result = tracer.outside.repeat(method, owner, *args, **kwargs)
    return result.copy() if name == "copy" and trees.is_container(result) else result


def _items(method: Any, owner: Any) -> list[Any]:
    return list(method(owner))
