"""Runs the functions that `purity` lists. They have no hooks, so they are given proxies."""

import collections
import itertools
from collections.abc import Callable, Iterator, MappingView, Set
from typing import Any

import numpy as np

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import operators, proxies, trees
from cutlass_fuse.frontend.constants import is_constant
from cutlass_fuse.frontend.numbers import (
    concrete,
    derive,
    example_of,
    is_number,
)
from cutlass_fuse.frontend.purity import Role, name_of, role_of
from cutlass_fuse.frontend.registry import FUNCTIONS
from cutlass_fuse.frontend.torch_calls import call_factory, call_torch, read_torch_state
from cutlass_fuse.frontend.tracer import current, tracing
from cutlass_fuse.frontend.values import Traced

# These pass numbers on, or use their operators, and so need none of them specialised.
_PLUMBING = ("builtins.", "itertools.", "_functools.", "_operator.")


def call_native(function: Any, role: Role | None, args: Any, kwargs: Any) -> Any:
    if role is not Role.READS:
        current().outside.pin(function)
    match role:
        case Role.HOLDS:
            return function(*args, **kwargs)
        case Role.OP:
            return run(function, proxies.proxied_within, args, kwargs)
        case Role.ITERATES if function == itertools.chain.from_iterable:
            return function(map(proxies.proxied, proxies.proxied(*args)))
        case Role.ITERATES:
            if name_of(function).startswith("itertools."):  # Other keywords are only stored.
                kwargs = {key: _as_callback(value) for key, value in kwargs.items()}
            return proxies.unwrapped(function(*map(_as_callback, args), **kwargs))
        case Role.PURE:
            return call_pure(function, args, kwargs)
        case Role.READS if name_of(function).startswith("torch."):
            return read_torch_state(function, args, kwargs)
        case Role.READS:
            return current().outside.repeat(function, *args, **kwargs)
        case Role.REPORTS:
            args, kwargs = trees.map_leaves(_shown, (args, kwargs))
            with tracing(None):
                return function(*args, **kwargs)
        case Role.FACTORY:
            return call_factory(function, *proxies.proxied_within((args, kwargs)))
        case Role.TORCH:
            return call_torch(function, args, kwargs)
    raise refusal(function)


def refusal(function: Any) -> FusionError:
    return FusionError(
        f"`{name_of(function).removeprefix('builtins.')}` is not known to be pure, and would be "
        "called once, while tracing, and not on each call",
        hint="call it outside the fused function, and pass the result as an argument",
    )


def _shown(value: Any) -> Any:
    return value if isinstance(value, Traced) else example_of(current().outside.real(value))


def _as_callback(value: Any) -> Any:
    """As `proxied`, but any function gets a proxy, since `map(next, ...)` would call it unseen."""
    is_callback = callable(value) and not isinstance(value, proxies.Proxy)
    return proxies.proxy(value) if is_callback else proxies.proxied(value)


def as_data(value: Any) -> Any:
    """For a pure function, which may look at anything that it can reach."""
    if callable(value) and not (isinstance(value, type) and role_of(value)):  # `dtype=float`
        return _as_callback(value)
    value = proxies.proxied_within(proxies.as_dict(value))
    if isinstance(value, proxies.Proxy):
        return value
    if isinstance(value, Iterator):
        return map(proxies.proxied_within, value)
    if isinstance(value, MappingView | Set | collections.deque):
        items = list(value)  # type: ignore[arg-type]
        return value if (seen := proxies.proxied_within(items)) is items else seen
    return value


def run(function: Any, prepare: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
    result = function(*map(prepare, args), **{key: prepare(x) for key, x in kwargs.items()})
    return trees.map_leaves(proxies.unwrapped, result)


def call_pure(function: Any, args: Any, kwargs: Any) -> Any:
    module, _, name = name_of(function).rpartition(".")
    if module == "_operator" and f"__{name.strip('_')}__" in proxies.SPECIAL_METHODS and not kwargs:
        return operators.operate(function, *args)
    if (module == "math" or isinstance(function, np.ufunc)) and not kwargs:
        if all(map(is_number, args)):
            return derive(function, *args)
        if module == "math" and any(isinstance(x, Traced) for x in args) and name in FUNCTIONS:
            return FUNCTIONS[name](*args)
    values = list(trees.leaves((args, kwargs)))
    if not f"{module}.".startswith(_PLUMBING) and not any(isinstance(x, Traced) for x in values):
        args, kwargs = trees.map_leaves(concrete, (args, kwargs))
    # NumPy has many ways to write to an array, such as `out=` and `np.copyto`.
    arrays = [(x, x.tobytes()) for x in values if isinstance(x, np.ndarray) and current().scopes]
    result = run(function, as_data, args, kwargs)
    for each, before in arrays:
        if each.tobytes() != before:
            current().changes.check(each)
    return result


def made(value: Any) -> Any:
    """Notes the age of an object that may be new, and the keys that it holds."""
    if type(value) not in proxies.SIMPLE and not is_constant(value):
        tracer = current()
        if tracer.changes.age(value) is None and tracer.outside.origin(value) is None:
            tracer.changes.note_made(value)
            if type(value) in (dict, set, frozenset, collections.OrderedDict):
                tracer.keys.add_all(value)
    return value
