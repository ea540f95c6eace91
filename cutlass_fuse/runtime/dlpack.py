"""Reads the address and layout that a DLPack capsule holds."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p

from cutlass_fuse.dtypes import as_dtype
from cutlass_fuse.errors import FusionError
from cutlass_fuse.runtime.library import Array, strided_spec
from cutlass_fuse.specs import TensorSpec, contiguous_strides

# The protocol's number for CUDA's default stream, which is the driver's CU_STREAM_LEGACY as well.
LEGACY_STREAM = 1
_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13  # values of DLDeviceType


class DLTensor(ctypes.Structure):
    """With its device and data type flattened. A `DLManagedTensor` starts with one."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(POINTER(DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def place_of(array: Array) -> str:
    device_type, ordinal = array.__dlpack_device__()
    if device_type in (_CUDA, _CUDA_MANAGED):
        return f"cuda:{ordinal}"
    if device_type in (_CPU, _CUDA_HOST):
        return "cpu"
    raise FusionError(f"cannot run on {array.device}", hint="use a CUDA or CPU array")


def export(array: Array, stream: int) -> tuple[TensorSpec | None, int, object]:
    """The layout, the address, and a capsule that keeps the memory allocated while it lives.

    The array's library makes `stream` wait until the data is ready. The capsule is read and not
    consumed, so its own destructor calls the deleter.
    """
    capsule = array.__dlpack__(stream=stream or LEGACY_STREAM)
    tensor = _open_capsule(capsule, b"dltensor").contents
    shape = tensor.shape[: tensor.ndim] if tensor.ndim else []
    strides = tensor.strides[: tensor.ndim] if tensor.strides else contiguous_strides(shape)
    address = (tensor.data or 0) + tensor.byte_offset
    size = as_dtype(array.dtype).itemsize
    spec = strided_spec(shape, array.dtype, [stride * size for stride in strides], address)
    return spec, address, capsule
