"""Python's rules for attributes, followed step by step so that each step is guarded or traced."""

from types import (
    ClassMethodDescriptorType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import calls, proxies, questions
from cutlass_fuse.frontend.constants import is_library_code, is_python_class, is_torch_module
from cutlass_fuse.frontend.locations import is_library
from cutlass_fuse.frontend.numbers import HostNumber, Ratio, Size
from cutlass_fuse.frontend.outside import LazyDict
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Sizes, Traced

MISSING: Any = object()
_C_DESCRIPTORS = (GetSetDescriptorType, MemberDescriptorType, WrapperDescriptorType)


def type_of(value: Any) -> type:
    """`type(value)` in eager code."""
    if isinstance(value, Traced | Sizes):
        return questions.type_of(value)
    if isinstance(value, HostNumber):
        return value.kind
    return type(value.real if isinstance(value, Size | Ratio) else current().outside.real(value))


def attribute(owner: Any, name: str) -> Any:
    owner = proxies.unwrapped(owner)
    if name == "__class__":
        return type_of(owner)
    if isinstance(owner, Traced):
        return questions.attribute(owner, name)
    if isinstance(owner, HostNumber):  # A name that its number lacks specialises nothing.
        getattr(owner.kind(owner.example), name)
        return getattr(owner.kind(owner.specialise()), name)
    if _is_the_tracers(owner):
        return getattr(owner, name)
    if type(owner) is super:
        return _super_attribute(owner, name)
    outside = current().outside
    if outside.is_opaque(owner) or (isinstance(owner, type) and name not in vars(owner)):
        if _may_read_changes(find(type(owner), name)):
            return special_method(owner, name)
        if is_torch_module(owner) and name not in vars(owner):
            return _layer_attribute(owner, name)
        return outside.attribute(owner, name)
    if name == "__globals__":  # Those of a copy start empty.
        raise FusionError("a fused function cannot read `__globals__`", "use the variable's name")
    if not is_python_class(type(owner)) or isinstance(owner, type):
        return getattr(owner, name)
    try:
        override = find(type(owner), "__getattribute__")
        if isinstance(override, FunctionType):
            return calls.call(special_method(owner, "__getattribute__"), name)
        return default_attribute(owner, name)
    except AttributeError as error:
        if isinstance(error, FusionError) or guarded_member(type(owner), "__getattr__") is MISSING:
            raise
    return calls.call(special_method(owner, "__getattr__"), name)


def _is_the_tracers(owner: Any) -> bool:
    """Such as `cf`, a shape, or the state of a rewritten `if`."""
    module = owner.__name__ if isinstance(owner, ModuleType) else type(owner).__module__
    is_own = module == "cutlass_fuse" or module.startswith("cutlass_fuse.frontend")
    return is_own and type(owner) is not LazyDict


def _may_read_changes(member: Any) -> bool:
    """Whether it is a property that must be traced: run as it is, it would miss what the function
    has put in a `global`, `nonlocal` or context variable."""
    if not isinstance(member, property) or not isinstance(member.fget, FunctionType):
        return False
    has_changes = bool(current().changes.context) or current().functions.has_assigned
    return has_changes and not is_library_code(member.fget)


def _layer_attribute(layer: Any, name: str) -> Any:
    """A layer's method is quicker to guard in its class, than to bind on each call."""
    outside = current().outside
    if not isinstance(find(type(layer), name), FunctionType):
        return outside.attribute(layer, name)
    current().binder.require(f"{name!r} not in {outside.fields(layer)}", name)
    return special_method(layer, name)


def default_attribute(owner: Any, name: str) -> Any:
    """`object.__getattribute__`, for an object that the function has made, or a tuple."""
    outside, kind = current().outside, type(owner)
    is_data_descriptor = hasattr(type(find(kind, name)), "__set__")
    if not is_data_descriptor and kind.__dictoffset__:
        real = outside.real(owner)
        if name in object.__getattribute__(real, "__dict__"):
            return outside.attribute(owner, name) if outside.origin(owner) else vars(owner)[name]
    return special_method(owner, name)


def special_method(owner: Any, name: str) -> Any:
    """An attribute that is looked up in the object's class alone."""
    kind = type(current().outside.real(owner))
    member = guarded_member(kind, name)
    if member is MISSING:
        raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
    return _bound(member, owner, kind)


def _super_attribute(parent: Any, name: str) -> Any:
    owner, kind = parent.__self__, parent.__self_class__
    member = guarded_member(kind, name, parent.__thisclass__)
    if member is MISSING:
        raise AttributeError(f"'super' object has no attribute {name!r}")
    return _bound(member, None if owner is kind else owner, kind)


def find(kind: type, name: str, after: type | None = None) -> Any:
    """What the class or one of its bases defines. `after` is the first argument of `super`."""
    bases = kind.__mro__
    for base in bases if after is None else bases[bases.index(after) + 1 :]:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def guarded_member(kind: type, name: str, after: type | None = None) -> Any:
    """As `find`, with a guard."""
    tracer, member = current(), find(kind, name, after)
    if not is_python_class(kind) or (name in vars(kind) and not tracer.outside.is_opaque(kind)):
        return member
    refer = tracer.binder.refer
    code = f"{refer(find)}({refer(kind)}, {name!r}, {refer(after)})"
    if member is MISSING or isinstance(member, _C_DESCRIPTORS):
        if not kind.__module__.startswith("torch.") and not is_library(kind.__module__):
            absent = f"not hasattr({refer(kind)}, {name!r})"
            is_defined = hasattr(kind, name)
            tracer.binder.require(f"{code} is {refer(member)}" if is_defined else absent, name)
        return member
    if name.isidentifier() and getattr(super(after, kind) if after else kind, name, None) is member:
        code = f"super({refer(after)}, {refer(kind)}).{name}" if after else f"{refer(kind)}.{name}"
    return tracer.outside.watch(member, code, name)


def _bound(member: Any, owner: Any, kind: type) -> Any:
    """The descriptor protocol. `owner` is None for an attribute of the class itself."""
    outside, getter = current().outside, find(type(member), "__get__")
    if getter is MISSING:
        return member
    if isinstance(member, staticmethod | classmethod):
        function = attribute(member, "__func__")
        return function if isinstance(member, staticmethod) else MethodType(function, kind)
    if isinstance(getter, FunctionType):
        return calls.call(special_method(member, "__get__"), owner, kind)
    if owner is None:
        return member
    if isinstance(member, property):
        return calls.call(attribute(member, "fget"), owner)
    if callable(member) and not isinstance(member, ClassMethodDescriptorType):
        return MethodType(member, owner)
    if outside.is_opaque(owner):  # a slot
        return outside.repeat(getattr, owner, member.__name__)
    return getter(member, owner, kind)


def set_attribute(owner: Any, name: str, value: Any) -> None:
    owner = proxies.unwrapped(owner)
    current().changes.check(owner)
    if isinstance(find(type(owner), "__setattr__"), WrapperDescriptorType):
        default_set_attribute(owner, name, value)
    else:
        calls.call(special_method(owner, "__setattr__"), name, value)


def default_set_attribute(owner: Any, name: str, value: Any) -> None:
    """`object.__setattr__`."""
    current().changes.check(owner)
    member = find(type(owner), name)
    if isinstance(member, property) and member.fset is not None:
        calls.call(attribute(guarded_member(type(owner), name), "fset"), owner, value)
    elif isinstance(find(type(member), "__set__"), FunctionType):
        calls.call(special_method(guarded_member(type(owner), name), "__set__"), owner, value)
    else:
        (type if isinstance(owner, type) else object).__setattr__(owner, name, value)


def delete_attribute(owner: Any, name: str) -> None:
    current().changes.check(owner)
    calls.call(special_method(owner, "__delattr__"), name)
