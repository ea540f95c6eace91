"""What a trace depends on in a call's arguments, as a key that is quick to make."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from operator import attrgetter
from types import MethodType
from typing import Any

import numpy as np

from cutlass_fuse.runtime.library import library_of
from cutlass_fuse.specs import TensorSpec

_Reader = Callable[[Any], object]


class NotPlainError(Exception):
    """An argument stands for a tensor, as a FakeTensor does, and has no key."""


def key_of(values: Iterable[Any]) -> tuple[object, ...]:
    try:
        return tuple([_READERS[type(value)](value) for value in values])
    except KeyError:
        for value in values:
            if type(value) not in _READERS:
                _READERS[type(value)] = _reader_for(value)
        return tuple([_READERS[type(value)](value) for value in values])


def is_keyed_by_identity(value: object) -> bool:
    """If so, the key is good only while the object lives."""
    return _READERS.get(type(value)) is id


def _reader_for(value: object) -> _Reader:
    if library := library_of(value):
        if library.name != "torch":
            return lambda array: (library, array.shape, array.dtype, library.place(array))
        if sys.modules["cutlass_fuse.runtime.torch_adapter"].is_wrapper(type(value)):
            return _refuse
        return attrgetter("shape", "dtype", "device")
    if isinstance(value, TensorSpec):
        return attrgetter("shape", "dtype")
    # Reading `x.device` or `self.method` makes a new object each time.
    is_made_anew = isinstance(value, getattr(sys.modules.get("torch"), "device", ()))
    is_made_anew |= isinstance(value, MethodType)
    if is_made_anew or isinstance(value, bool | np.bool_ | str | bytes | range | np.dtype | None):
        return lambda constant: (type(constant), constant)
    if isinstance(value, set | frozenset):
        return frozenset
    if isinstance(value, slice):
        return repr
    if isinstance(value, int | float | np.number):
        return type
    if isinstance(value, tuple) or type(value) is list:
        return lambda members: (type(members), key_of(members))
    if type(value) in (dict, OrderedDict):
        return lambda members: (type(members), tuple(members), key_of(members.values()))
    return id


def _refuse(value: object) -> object:
    raise NotPlainError


_READERS: dict[type, _Reader] = {}
