"""What a trace depends on in a call's arguments, as a key that is quick to make."""

import enum
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from operator import attrgetter
from types import MethodType
from typing import Any

import numpy as np

from cutlass_fuse.frontend.constants import holds_its_instance, is_keyed_by_value
from cutlass_fuse.frontend.trees import map_leaves
from cutlass_fuse.runtime.library import library_of
from cutlass_fuse.specs import GraphSpec, TensorSpec

_Reader = Callable[[Any], object]


class NotPlainError(Exception):
    """An argument stands for a tensor, as a FakeTensor does, and has no key."""


def key_of(values: Iterable[Any]) -> tuple[object, ...]:
    try:
        return tuple([_READERS[type(value)](value) for value in values])
    except KeyError:
        return tuple([_reader(value)(value) for value in values])


def key_by_type(values: Iterable[Any]) -> tuple[object, ...]:
    """As `key_of`, but the same for all objects of a class."""
    return key_of(map_leaves(_type_of_object, tuple(values)))


def _type_of_object(value: object) -> object:
    return type(value) if _reader(value) in _HINTS else value


def _reader(value: object) -> _Reader:
    if holds_its_instance(type(value)):
        return id
    if type(value) not in _READERS:
        _READERS[type(value)] = _reader_for(value)
    return _READERS[type(value)]


def _reader_for(value: object) -> _Reader:
    if library := library_of(value):
        if library.name != "torch":
            return lambda array: (library, array.shape, array.dtype, library.place(array))
        if sys.modules["cutlass_fuse.runtime.torch_adapter"].is_wrapper(type(value)):
            return _refuse
        return attrgetter("shape", "dtype", "device")
    if isinstance(value, GraphSpec):
        return attrgetter("shape", "dtype", "device", "requires_grad")
    if isinstance(value, TensorSpec):
        return attrgetter("shape", "dtype")
    if is_keyed_by_value(value):
        return lambda constant: (type(constant), constant)
    if isinstance(value, int | float | np.number) and not isinstance(value, enum.Enum):
        return type
    if issubclass(type(value), tuple) or type(value) is list:
        return lambda members: (type(members), key_of(members))
    if type(value) in (dict, OrderedDict):
        return lambda members: (type(members), tuple(members), key_of(members.values()))
    return _method_id if type(value) is MethodType else repr if type(value) is slice else id


def _method_id(method: Any) -> object:
    """Each read of `self.method` makes a new object."""
    return id(method.__self__), id(method.__func__)


def _refuse(value: object) -> object:
    raise NotPlainError


# Guards check these arguments. Their part of the key only tells which traces to try first.
_HINTS = (id, _method_id, repr)
_READERS: dict[type, _Reader] = {}
