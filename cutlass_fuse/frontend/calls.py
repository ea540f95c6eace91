"""Calls made by traced code: helpers and layers are inlined, and builtins work per element."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import trees
from cutlass_fuse.frontend.builtin_calls import BUILTINS
from cutlass_fuse.frontend.locations import is_library
from cutlass_fuse.frontend.numbers import concrete, derive, is_number
from cutlass_fuse.frontend.outside import is_torch_module, is_users_instance
from cutlass_fuse.frontend.registry import FUNCTIONS, unsupported
from cutlass_fuse.frontend.torch_calls import torch_replacement
from cutlass_fuse.frontend.tracer import TraceOptions, current, tracing
from cutlass_fuse.frontend.values import Traced

_CHANGES = {
    "add", "append", "clear", "discard", "extend", "insert", "pop", "popitem", "remove", "reverse",
    "setdefault", "sort", "update",
}  # fmt: skip
_UNREPEATABLE = ("random", "_random", "numpy.random", "secrets", "time", "uuid")
# These pass numbers on, or use their operators, and so need none of them specialised.
_PLUMBING = ("builtins", "itertools", "functools", "_functools", "_operator")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_CACHED = type(functools.cache(len))


def inline(
    function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], options: TraceOptions
) -> Any:
    """Traces a fused function as a part of the one that calls it."""
    if kwargs.get("out") is not None:
        raise FusionError("`out=` cannot be used inside a fused function", "return the value")
    tracer = current()
    outer = tracer.options
    tracer.options = dataclasses.replace(
        outer,
        allow_tf32=outer.allow_tf32 or options.allow_tf32,
        fast_accumulation=outer.fast_accumulation or options.fast_accumulation,
    )
    try:
        return call(tracer.outside.adopt(function), *args, **kwargs)
    finally:
        tracer.options = outer


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    tracer = current()
    if isinstance(function, functools.partial):
        bound = function.args, function.keywords
        if tracer.outside.owns(function):
            bound = tuple(tracer.outside.attribute(function, name) for name in ("args", "keywords"))
        return call(function.func, *bound[0], *args, **{**bound[1], **kwargs})
    if replacement := BUILTINS.get(id(function)) or torch_replacement(function):
        return replacement(*args, **kwargs)
    if isinstance(function, FunctionType):
        module = function.__globals__.get("__name__") or ""
        if not is_library(module):
            return tracer.functions.prepared(function)(*args, **kwargs)
        if module.startswith("cutlass_fuse."):
            return function(*args, **kwargs)
    if hasattr(function, "__fused__") and not isinstance(function, FunctionType | MethodType):
        return inline(function.__fused__[0], args, kwargs, function.__fused__[1])
    if isinstance(function, MethodType):
        return _call_method(function, args, kwargs)
    if isinstance(function, type):
        return _construct(function, args, kwargs)
    if callable(function) and is_users_instance(function):
        return call(function.__call__, *args, **kwargs)
    return _call_opaque(function, args, kwargs)


def _call_method(method: Any, args: Any, kwargs: Any) -> Any:
    owner, function = method.__self__, method.__func__
    if is_torch_module(owner) and function is sys.modules["torch"].nn.Module.__call__:
        return _call_layer(owner, args, kwargs)
    if is_library(getattr(function, "__module__", None)) and not hasattr(function, "__fused__"):
        return _call_opaque(method, args, kwargs)
    return call(function, owner, *args, **kwargs)


def _call_layer(layer: Any, args: Any, kwargs: Any) -> Any:
    tracer = current()
    if any(getattr(layer, table) for table in _HOOKS):
        raise FusionError(
            f"this `{type(layer).__name__}` has hooks, which a fused kernel cannot run",
            hint="remove them, or call the layer outside the fused function",
        )
    tables = " or ".join(tracer.binder.refer(getattr(layer, table)) for table in _HOOKS)
    tracer.binder.require(f"not ({tables})")
    return call(tracer.outside.attribute(layer, "forward"), *args, **kwargs)


def _construct(kind: type, args: Any, kwargs: Any) -> Any:
    tracer = current()
    if is_library(kind.__module__):
        instance = _call_opaque(kind, args, kwargs)
    else:
        tracer.outside.blind(kind)
        instance = kind(*args, **kwargs)
    tracer.outside.note_made(instance)
    if tracer.scopes:
        tracer.scopes[-1].containers[id(instance)] = instance
    return instance


def _call_opaque(function: Any, args: Any, kwargs: Any) -> Any:
    """Calls library code, which tracing cannot see into."""
    outside = current().outside
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    module = getattr(function, "__module__", None) or type(owner).__module__
    if module.startswith(_UNREPEATABLE):
        raise FusionError(
            f"`{name}` would be called once, while tracing, and not on each call",
            hint="call it outside the fused function, and pass the result as an argument",
        )
    if name == "apply" and module.startswith("torch.autograd"):
        raise unsupported("torch.autograd.Function")
    if (owner is math or isinstance(function, np.ufunc)) and not kwargs:
        if all(map(is_number, args)):
            return derive(function, *args)
        if owner is math and any(isinstance(x, Traced) for x in args) and name in FUNCTIONS:
            return FUNCTIONS[name](*args)
    if isinstance(owner, list | dict | set):
        if name in _CHANGES:
            check_changeable(owner)
        if trees.is_container(owner):
            return function(*args, **kwargs)
    if name == "getenv" or (name == "get" and isinstance(owner, Mapping) and outside.owns(owner)):
        return outside.repeat(function, *map(concrete, args))
    values = [*trees.leaves((args, kwargs))]
    for value in (function, *values):
        if callable(value):  # as for `map(helper, parts)`
            outside.blind(value)
        elif outside.owns(value) and hasattr(value, "__dict__"):  # as for `asdict(settings)`
            outside.blind(vars(value))
    if module not in _PLUMBING and not any(isinstance(value, Traced) for value in values):
        args, kwargs = trees.map_leaves(concrete, (args, kwargs))
        if isinstance(function, _CACHED):  # What it keeps must be real.
            with tracing(None):
                return function(*args, **kwargs)
    return function(*args, **kwargs)


def check_changeable(owner: Any) -> None:
    """Refuses a change to a Python object that would not happen as it does in eager code."""
    tracer = current()
    kind = type(owner).__name__
    if isinstance(owner, Traced):
        raise FusionError("cannot set an attribute of a traced tensor")
    if tracer.outside.owns(owner):
        raise FusionError(
            f"a fused function cannot change this `{kind}`, which lives outside it",
            hint="its Python runs only while it is traced; return the value, and store it then",
        )
    if tracer.scopes and id(owner) not in tracer.scopes[-1].containers:
        raise FusionError(
            f"cannot change this `{kind}` for only the elements that get here",
            hint="assign a variable under the traced condition, and store it afterwards",
        )
