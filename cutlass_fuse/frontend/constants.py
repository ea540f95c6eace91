"""Which values a trace may keep and compare, because they hold no state and no tensor."""

import datetime
import enum
import fractions
import functools
import operator
import pathlib
import re
import sys
from types import (
    BuiltinFunctionType,
    CodeType,
    EllipsisType,
    FunctionType,
    GenericAlias,
    MethodDescriptorType,
    ModuleType,
    NoneType,
    NotImplementedType,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from cutlass_fuse.frontend.locations import is_library
from cutlass_fuse.frontend.tracer import TraceOptions
from cutlass_fuse.frontend.values import Sizes

_VALUES = (
    int, float, complex, str, bytes, range, np.number, np.bool_, np.dtype, np.finfo, np.iinfo,
    datetime.date, datetime.timedelta, fractions.Fraction, pathlib.PurePath, re.Pattern,
    operator.attrgetter, operator.itemgetter, operator.methodcaller, GenericAlias, UnionType,
    TraceOptions,
)  # fmt: skip
_TORCH_VALUES = ("device", "dtype", "finfo", "iinfo", "layout", "memory_format", "Size")
_UNIQUE = (
    NoneType, bool, EllipsisType, NotImplementedType, enum.Enum, type, ModuleType, CodeType,
    MethodDescriptorType, WrapperDescriptorType, np.ufunc, type(np.sum),
)  # fmt: skip
_IMMUTABLE_TYPE = 1 << 8  # of `type.__flags__`


def is_python_class(kind: type) -> bool:
    """As opposed to one written in C, whose attributes cannot be set."""
    return not kind.__flags__ & _IMMUTABLE_TYPE


def is_library_code(function: FunctionType) -> bool:
    """Whether its code, defaults and imports are taken never to change."""
    module = function.__globals__.get("__name__") or ""
    return is_library(module) or module.startswith(("torch.", "cutlass_fuse."))


def is_torch_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), torch.nn.Module)


def holds_its_instance(kind: type) -> bool:
    """`parametrize` makes a class for each layer. To keep that class is to keep the weights."""
    return kind.__module__ == "torch.nn.utils.parametrize"


def is_value(value: Any) -> bool:
    """Whether an equal one would do as well: a number, a string, a dtype, a tuple of those."""
    if type(value) in (tuple, frozenset):
        return all(is_value(x) or x is None or type(x) is bool for x in value)
    if type(value) is slice:
        return is_value((value.start, value.stop, value.step))
    return not holds_its_instance(type(value)) and _is_value_type(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _is_value_type(kind: type) -> bool:
    if kind is Sizes or (kind.__module__ == "torch" and kind.__name__ in _TORCH_VALUES):
        return True
    return issubclass(kind, _VALUES) and not issubclass(kind, _UNIQUE)


def is_unique(value: Any) -> bool:
    """Whether it is known by identity: None, an enum's member, a class, a library's function."""
    kind = type(value)
    if kind is FunctionType:  # A decorator's wrapper has a closure, which may hold anything.
        is_op = value.__globals__.get("__name__") == "cutlass_fuse.frontend.operation"
        return is_op or (value.__closure__ is None and is_library_code(value))
    if kind is BuiltinFunctionType:  # or a method, such as `table.get`
        owner = value.__self__
        return isinstance(owner, ModuleType | type | None) or not hasattr(
            type(owner), value.__name__
        )
    return issubclass(kind, _UNIQUE) or kind.__module__ in (
        "typing",
        "numpy.lib._index_tricks_impl",
    )


def is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_constant, value))
    return is_value(value) or is_unique(value)


def is_keyed_by_value(value: object) -> bool:
    """Whether a call's signature holds this argument itself, so that it needs no guard."""
    kind = type(value)
    is_torchs = kind.__module__ == "torch" and kind.__name__ in ("device", "dtype")
    plain = kind in (bool, np.bool_, str, bytes, range, type(None))
    return plain or is_torchs or issubclass(kind, np.dtype)
