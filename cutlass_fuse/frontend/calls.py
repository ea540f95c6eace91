"""Calls in traced code: what `purity` lists runs, other Python is traced, the rest is refused."""

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Mapping
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import attributes, builtin_calls, native_calls, operators, proxies, trees
from cutlass_fuse.frontend.constants import is_constant, is_python_class
from cutlass_fuse.frontend.numbers import HostNumber
from cutlass_fuse.frontend.outside import unbound
from cutlass_fuse.frontend.promotion import as_traced
from cutlass_fuse.frontend.purity import Role, name_of, role_of
from cutlass_fuse.frontend.registry import unsupported
from cutlass_fuse.frontend.torch_calls import check_autocast, torch_replacement
from cutlass_fuse.frontend.tracer import TraceOptions, current, tracing
from cutlass_fuse.frontend.values import Traced

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LAYER_LOOKUPS = {
    f"torch.nn.modules.container.{kind}.__getitem__" for kind in ("Sequential", "ModuleList")
}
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
        return call(function, *args, **kwargs)
    finally:
        tracer.options = outer


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function is call:
        return call(*args, **kwargs)
    if not proxies.SIMPLE.issuperset(map(type, args)):
        args = tuple(map(proxies.unwrapped, args))
    return native_calls.made(_call(proxies.unwrapped(function), args, kwargs))


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    tracer, kind, attribute = current(), type(function), attributes.attribute
    if kind is MethodType:
        return _call(function.__func__, (function.__self__, *args), kwargs)
    if kind is functools.partial:
        first, keywords = attribute(function, "args"), attribute(function, "keywords")
        return _call(
            attribute(function, "func"), (*first, *args), proxies.as_dict(keywords) | kwargs
        )
    if replacement := builtin_calls.BUILTINS.get(id(function)):
        return replacement(*args, **kwargs)
    if replacement := torch_replacement(function):
        tracer.outside.pin(function)
        return native_calls.call_native(replacement, Role.OP, args, kwargs)
    if kind is FunctionType:
        return _call_function(function, args, kwargs)
    if method := unbound(function):
        return _call(method, (function.__self__, *args), kwargs)
    if kind in (MethodDescriptorType, WrapperDescriptorType):
        if function is vars(type)["__call__"]:
            return _construct(args[0], args[1:], kwargs)
        return operators.call_method(function, *args, **kwargs)
    if kind.__module__ == "cutlass_fuse.function":
        return _call_fused(function, args, kwargs)
    if kind is _CACHED:
        return _call_cached(function, args, kwargs)
    if kind in (operator.attrgetter, operator.itemgetter, operator.methodcaller):
        return trees.map_leaves(proxies.unwrapped, function(*map(proxies.proxy, args)))
    if not callable(function):
        raise TypeError(f"{attributes.type_of(function).__name__!r} object is not callable")
    if kind is BuiltinFunctionType and function.__name__ == "__new__":  # as pure as its class
        allocate = functools.partial(function, args[0])
        return native_calls.call_native(allocate, role_of(function.__self__), args[1:], kwargs)
    # An object such as `np.vectorize(f)` is not as pure as its class.
    role = None if isinstance(kind.__call__, FunctionType) else role_of(function)
    is_python = is_python_class(function if isinstance(function, type) else kind)
    if role is None and (is_python or tracer.outside.origin(function)):
        return _call(attributes.special_method(function, "__call__"), args, kwargs)
    return native_calls.call_native(function, role, args, kwargs)


def _call_function(function: FunctionType, args: Any, kwargs: Any) -> Any:
    name = name_of(function)
    if name == "torch.nn.modules.module.Module._wrapped_call_impl":
        return _call_layer(args[0], args[1:], kwargs)
    if name in _LAYER_LOOKUPS and isinstance(args[1], slice) and _is_torchs(type(args[0])):
        # Tracing the construction of a new container would take many guards. This gives each
        # child an origin, however many there are, and the slice holds those same objects.
        proxies.as_dict(attributes.attribute(args[0], "_modules"))
        return args[0][args[1]]
    if special := _BY_NAME.get(name):
        return special(function, *args, **kwargs)
    role = None if "__cf__" in function.__globals__ else role_of(function)
    if role is Role.WRAPS:
        attributes.attribute(function, "__code__")
        return _call(attributes.attribute(function, "__wrapped__"), args, kwargs)
    asks_of_tensor = role is Role.READS and any(isinstance(x, Traced) for x in args)
    if role is not None and not (asks_of_tensor and name.startswith("torch.")):
        return native_calls.call_native(function, role, args, kwargs)
    return current().functions.prepared(function)(*args, **kwargs)


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.")


def _custom_function(*_: Any, **__: Any) -> Any:
    raise unsupported("torch.autograd.Function")


def _checkpoint(checkpoint: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """It only chooses what the backward pass recomputes."""
    own = (checkpoint.__kwdefaults__ or {}).keys() | {"preserve_rng_state"}
    return call(*args, **{key: kwargs[key] for key in kwargs if key not in own})


def _enter_autocast(_: FunctionType, context: Any) -> Any:
    check_autocast(attributes.attribute(context, "_enabled"))
    return context


def _einops_backend(get_backend: FunctionType, tensor: Any) -> Any:
    """einops finds it by the tensor's class, which a graph hides, and fills a cache as it does."""
    tracer, library = current(), sys.modules["torch"] if as_traced(tensor).is_torchs else np
    with tracing(None):
        backend = get_backend(library.empty(0))
    return tracer.outside.watch(backend, tracer.binder.refer(backend), "backend")


# Each is given the function, and then its arguments.
_BY_NAME: dict[str, Callable[..., Any]] = {
    "torch.autograd.function.Function.apply": _custom_function,
    "torch.utils.checkpoint.checkpoint": _checkpoint,
    "torch.amp.autocast_mode.autocast.__enter__": _enter_autocast,
    "torch.amp.autocast_mode.autocast.__exit__": lambda *_, **__: False,
    "einops._backends.get_backend": _einops_backend,
}


def _call_fused(fused: Any, args: Any, kwargs: Any) -> Any:
    """A `FusedFunction`, or a `FusedMethod`."""
    read = functools.partial(attributes.attribute, fused)
    if "__func__" in vars(fused):
        return _call(read("__func__"), (read("__self__"), *args), kwargs)
    return inline(read("function"), args, kwargs, read("trace_options"))


def _call_layer(layer: Any, args: Any, kwargs: Any) -> Any:
    tracer, shared = current(), vars(sys.modules["torch.nn.modules.module"])
    if any(vars(layer)[table] or shared[f"_global{table}"] for table in _HOOKS):
        raise FusionError(
            f"this `{type(layer).__name__}` has hooks, which a fused kernel cannot run",
            hint="remove them, global ones too, or call the layer outside the fused function",
        )
    tables = [[tracer.binder.refer(shared[f"_global{table}"]) for table in _HOOKS]]
    if tracer.outside.is_opaque(layer):
        tables.append([f"{tracer.outside.fields(layer)}[{table!r}]" for table in _HOOKS])
    for codes in tables:
        tracer.binder.require(f"not ({' or '.join(codes)})")
    return call(attributes.attribute(layer, "forward"), *args, **kwargs)


def _call_cached(function: Any, args: Any, kwargs: Any) -> Any:
    """What `functools.cache` keeps must be real, so stand-ins go past it."""
    outside = current().outside
    if outside.is_opaque(function) and all(
        is_constant(x) or isinstance(x, HostNumber) or outside.is_opaque(x)
        for x in trees.leaves((args, kwargs))
    ):
        return outside.repeat(function, *args, **kwargs)
    return _call(attributes.attribute(function, "__wrapped__"), args, kwargs)


def _construct(kind: type, args: Any, kwargs: Any) -> Any:
    """`type.__call__`."""
    instance = call(attributes.attribute(kind, "__new__"), kind, *args, **kwargs)
    if isinstance(instance, kind):
        call(attributes.special_method(instance, "__init__"), *args, **kwargs)
    return instance
