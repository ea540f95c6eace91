"""The driver API's C types, written from `cuda.h`, for code that plays the driver."""

import ctypes
from ctypes import POINTER, c_int, c_uint, c_uint64, c_void_p

from cutlass_fuse.emulator import Device, InvalidArgumentError

TENSOR_MAP_BYTES = 128
ENCODE_TILED = ctypes.CFUNCTYPE(
    c_int, c_void_p, c_int, c_uint, c_void_p, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint)] * 2,
    *[c_int] * 4,
)  # fmt: skip


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


def write_tensor_map(destination, data):
    if not destination or destination % 64:
        raise InvalidArgumentError("a tensor map must be aligned to 64 bytes")
    ctypes.memmove(destination, data, TENSOR_MAP_BYTES)


def encode_tiled(destination, data_type, rank, address, extents, strides, box, steps, *modes):
    """`cuTensorMapEncodeTiled`, raising where the driver gives an error."""
    if not (1 <= rank <= 5 and extents and strides and box and steps):
        raise InvalidArgumentError(f"a tensor map needs a rank of 1 to 5, not {rank}, and 4 arrays")
    arrays = extents[:rank], strides[: rank - 1], box[:rank], steps[:rank]
    write_tensor_map(
        destination, Device.encode_tensor_map(data_type, address or 0, *arrays, *modes)
    )
