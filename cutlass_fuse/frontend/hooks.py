"""What traced code calls: `instrument` adds the calls of the first half, and `rewrite` the rest."""

import importlib
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import attributes
from cutlass_fuse.frontend.branches import Branch, both, choose, either, negate
from cutlass_fuse.frontend.calls import call
from cutlass_fuse.frontend.identity import identical
from cutlass_fuse.frontend.locations import traced_frame
from cutlass_fuse.frontend.loops import Loop
from cutlass_fuse.frontend.merging import RESULT, RETURNED, UNSET, read_variables
from cutlass_fuse.frontend.native_calls import made
from cutlass_fuse.frontend.numbers import HostNumber, concrete
from cutlass_fuse.frontend.operators import operate
from cutlass_fuse.frontend.proxies import Proxy, proxied, proxied_within, proxy, truth
from cutlass_fuse.frontend.tracer import active, current, tracing
from cutlass_fuse.frontend.values import Traced

__all__ = [
    "UNSET", "Branch", "Loop", "both", "call", "choose", "either", "identical", "made", "negate",
    "operate", "proxied", "proxied_within", "truth",
]  # fmt: skip


def call_unpacked(_: object, function: Any, args: Any, kwargs: Any = None) -> Any:
    return call(function, *proxied(args), **(kwargs or {}))


def load_attribute(name: str, owner: Any) -> Any:
    return attributes.attribute(owner, name)


def store_attribute(name: str, value: Any, owner: Any) -> None:
    attributes.set_attribute(owner, name, value)


def delete_attribute(name: str, owner: Any) -> None:
    attributes.delete_attribute(owner, name)


def store_item(value: Any, owner: Any, key: Any) -> None:
    operate(operator.setitem, owner, key, value)


def is_in(item: Any, container: Any) -> bool:
    return bool(operate(operator.contains, container, item))


def as_key(value: Any) -> Any:
    return current().keys.add(value)


def import_module(name: str, level: int, names: tuple[str, ...] | None) -> Any:
    tracer = current()
    modules = tracer.binder.refer(sys.modules)
    try:
        with tracing(None):  # The module's code runs once in Python too.
            module = importlib.__import__(name, traced_frame().f_globals, None, names or (), level)
    except ImportError:
        tracer.binder.require(f"{name!r} not in {modules}", name)
        raise
    key = module.__name__ if level else name if names else name.partition(".")[0]
    return tracer.outside.watch(module, f"{modules}[{key!r}]", name)


def import_from(name: str, module: Any) -> Any:
    try:
        return attributes.attribute(module, name)
    except AttributeError:
        raise ImportError(f"cannot import name {name!r} from {module.__name__!r}") from None


def match_instance(subject: Any) -> Any:
    """`case torch.Tensor():` asks a proxy for its class."""
    return proxy(subject) if isinstance(subject, Traced) else proxied(concrete(subject))


def match_container(subject: Any) -> Any:
    """`case [...]` and `case {...}` go by flags of the type, which a proxy lacks."""
    seen = proxied(subject)
    if isinstance(seen, Proxy) and isinstance(seen, Mapping | Sequence):
        return dict(seen) if isinstance(seen, Mapping) else list(seen)
    return subject


def raised(error: Any) -> Any:
    """`raise Error` calls the class."""
    return call(error) if isinstance(error, type) else error


def caught(error: BaseException) -> BaseException:
    """Eager code would not have raised a refusal, so no `except` or `with` may swallow one."""
    tracer = active()
    if tracer is not None and tracer.refusal is None:
        is_unset = isinstance(error, NameError) and any(repr(x) in str(error) for x in tracer.unset)
        if is_unset or isinstance(error, FusionError):
            tracer.refusal = error
    return error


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
