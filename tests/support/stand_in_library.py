"""Builds and loads the stand-in `libcuda.so.1`, and routes its calls to the `StandIn` in use.

A library cannot be unloaded. With no `StandIn` in use, it answers as a driver with no GPU does.
"""

import ctypes
import functools
import subprocess
import tempfile
from ctypes import POINTER, c_char_p, c_int, c_uint64, c_void_p
from pathlib import Path

import pytest
from cuda.bindings.driver import CUresult

_RESOLVER = ctypes.CFUNCTYPE(c_int, c_char_p, POINTER(c_void_p), c_int, c_uint64, POINTER(c_int))
_entry_points = {}
in_use = []


class Refusal(Exception):
    """An error that the driver returns. `name` is that of a `CUresult`, without its prefix."""

    def __init__(self, name, reason):
        super().__init__(reason)
        self.status = getattr(CUresult, f"CUDA_ERROR_{name}")


def require(condition, name, reason):
    if not condition:
        raise Refusal(name, reason)


def entry_point(*argument_types, context=True):
    """Offers the method as the driver function of its name. Most need a current `context`."""

    def offer(method):
        @ctypes.CFUNCTYPE(c_int, *argument_types)
        def function(*arguments):
            if not in_use:
                return CUresult.CUDA_ERROR_NO_DEVICE
            return in_use[-1].serve(method.__name__, arguments, context)

        _entry_points[method.__name__] = function
        return method

    return offer


@functools.cache
def _result_name(status):
    return ctypes.create_string_buffer(CUresult(status).name.encode())


@ctypes.CFUNCTYPE(c_int, c_int, POINTER(c_void_p))
def _name_result(status, text):
    text[0] = ctypes.addressof(_result_name(status))
    return 0


@_RESOLVER
def _resolve(name, function, version, flags, status):
    """An unknown name is no error here; `cuda.bindings` raises when that function is called."""
    found = _entry_points.get(name.decode())
    function[0] = ctypes.cast(found, c_void_p).value if found else None
    if status:
        status[0] = 0 if found else 1
    return 0


_entry_points.update(
    cuGetProcAddress=_resolve, cuGetErrorName=_name_result, cuGetErrorString=_name_result
)


@functools.cache
def load():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        pass
    else:
        pytest.skip("a real driver is installed, and the stand-in cannot share its process")
    with tempfile.TemporaryDirectory() as folder:
        path, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("stand_in.c")
        command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", path]
        subprocess.run(command, check=True)
        library = ctypes.CDLL(str(path))
    c_void_p.in_dll(library, "resolver").value = ctypes.cast(_resolve, c_void_p).value
    return library
