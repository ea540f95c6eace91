"""What code without hooks is given in place of an object: C code, pure functions and the ops.

Such code calls special methods by itself, as `zip` calls `__iter__`. A proxy has the special
methods of its object, and sends each call back through the tracer.
"""

import enum
import functools
from collections.abc import Callable, Iterator, MappingView
from types import FunctionType, ModuleType
from typing import Any

from cutlass_fuse.frontend import attributes, calls, trees
from cutlass_fuse.frontend.constants import is_constant, is_python_class
from cutlass_fuse.frontend.locations import is_library
from cutlass_fuse.frontend.numbers import HostNumber, Ratio, Size, concrete, example_of
from cutlass_fuse.frontend.outside import LazyDict
from cutlass_fuse.frontend.purity import Role, role_of
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Sizes, Traced

# Values of these types need no proxy, no guard and no note of their age.
SIMPLE = frozenset({Traced, HostNumber, Size, Ratio, Sizes, int, float, bool, str, type(None)})

BINARY = (
    "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "divmod", "pow", "and", "or",
    "xor", "lshift", "rshift",
)  # fmt: skip
_CONVERSIONS = ("__bool__", "__int__", "__float__", "__index__", "__len__", "__hash__")
_OTHERS = (
    "call", "getitem", "setitem", "delitem", "contains", "iter", "reversed", "next", "enter",
    "exit", "eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "round", "floor",
    "ceil", "trunc", "repr", "str", "format", "fspath",
)  # fmt: skip
SPECIAL_METHODS = frozenset(
    [f"__{prefix}{name}__" for name in BINARY for prefix in ("", "r", "i")]
    + [f"__{name}__" for name in _OTHERS]
    + [*_CONVERSIONS]
)
_PRINTING = {"__repr__", "__str__", "__format__"}


class Proxy:
    __slots__ = ("__target__",)

    def __init__(self, target: Any) -> None:
        object.__setattr__(self, "__target__", target)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # NumPy would read its memory, which no guard covers.
            raise AttributeError(name)
        value = attributes.attribute(self.__target__, name)
        return proxy(value) if isinstance(value, type) else proxied_within(value)

    def __setattr__(self, name: str, value: Any) -> None:
        attributes.set_attribute(self.__target__, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` and `match` believe this."""
        return attributes.type_of(self.__target__)


def _forwarding(name: str) -> Callable[..., Any]:
    def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = trees.map_leaves(unwrapped, (args, kwargs))
        target = unwrapped(self)
        callee = target if name == "__call__" else attributes.special_method(target, name)
        result = calls.call(callee, *args, **kwargs)
        # Its caller goes on to iterate these. `{**table}` does so with `table.keys()`.
        if name in ("__iter__", "__reversed__") or issubclass(type(result), MappingView):
            return proxied(result)
        return example_of(concrete(result)) if name in _CONVERSIONS else result

    return method


@functools.cache
def _proxy_class(name: str, methods: frozenset[str]) -> type[Proxy]:
    """It has the name of the object's class, which error messages show."""
    return type(name, (Proxy,), {"__slots__": ()} | {each: _forwarding(each) for each in methods})


def proxy(value: Any) -> Proxy:
    kind = type(value if isinstance(value, Traced) else current().outside.real(value))
    # The rest of `object`'s methods are defined by these, and the proxy inherits them.
    methods = {"__eq__", "__hash__", "__repr__"}
    for base in kind.__mro__[:-1]:
        methods |= vars(base).keys() & SPECIAL_METHODS
    return _proxy_class(kind.__name__, frozenset(methods))(value)


def _has_users_operators(kind: type) -> bool:
    """Of a subclass of a number, a tuple or an enum, which is otherwise its plain value."""
    return is_python_class(kind) and any(
        isinstance(method, FunctionType) and not is_library(method.__globals__.get("__name__"))
        for base in kind.__mro__
        for name, method in vars(base).items()
        if name in SPECIAL_METHODS and name not in _PRINTING
    )


def _is_traced_class(kind: type) -> bool:
    is_array = is_library(kind.__module__) and hasattr(kind, "shape")
    return is_python_class(kind) and not is_array and role_of(kind) in (None, Role.REPORTS)


def proxied(value: Any) -> Any:
    """The value, or its proxy if it is outside the function or has methods in Python."""
    kind = type(value)
    if kind in SIMPLE or isinstance(value, Proxy):
        return value
    if kind in (tuple, list, dict):
        return value
    if trees.is_container(value) or is_constant(value):
        needs_proxy = _has_users_operators(kind) or isinstance(value, enum.EnumType | ModuleType)
    else:
        needs_proxy = current().outside.is_opaque(value) or _is_traced_class(kind)
    if needs_proxy:
        return proxy(value)
    if isinstance(value, Iterator):  # It is about to be advanced.
        current().changes.check(value)
    return value


def proxied_within(tree: Any) -> Any:
    """For code that also compares, formats or converts the items of containers."""
    return tree if type(tree) in SIMPLE else trees.map_leaves(proxied, proxied(tree))


def as_dict(value: Any) -> Any:
    """For code that needs a true dict. One that is guarded lazily is read whole."""
    return attributes.type_of(value)(proxy(value)) if type(value) is LazyDict else value


def unwrapped(value: Any) -> Any:
    return value.__target__ if isinstance(value, Proxy) else value


def truth(value: Any) -> bool:
    seen = proxied(value)
    for name in ("__bool__", "__len__") if isinstance(seen, Proxy) else ():
        attributes.guarded_member(attributes.type_of(unwrapped(seen)), name)  # It may gain one.
    return bool(seen)
