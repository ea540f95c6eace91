"""What the runtime needs of a device. A GPU and the emulator both provide it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cutlass_fuse.compiler import Binary
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.launch import Launch, TensorMap

ALLOCATION_ALIGNMENT = 256  # bytes; what CUDA's allocators give, and a plan's workspace needs

# Values of CUtensorMapDataType. TMA only moves bits, so all that matters is the element's size.
_UNSIGNED_BY_SIZE = {1: 0, 2: 1, 4: 2, 8: 4}
_TFLOAT32 = 11
_SWIZZLE_BY_WIDTH = {0: 0, 32: 1, 64: 2, 128: 3}  # values of CUtensorMapSwizzle


class DriverError(Exception):
    """The CUDA driver refused a call. Carries the driver's own message."""


class DeviceFault(DriverError):
    """A kernel faulted or hangs. The GPU is of no more use to this process."""


class DeviceInfo(Protocol):
    """All that planning needs of a device. Tuned configs are stored under its name."""

    name: str
    target: Target


class Device(DeviceInfo, Protocol):
    """Addresses and streams are plain integers. Only `write`, `read` and `synchronize` wait."""

    emulated: bool

    def enter(self) -> bool:
        """Make this the thread's device. If that changed anything, says so: `leave` undoes it."""

    def leave(self) -> None: ...

    def launcher(
        self, binary: Binary, launch: Launch, parameters: Sequence[int]
    ) -> Callable[[int], None]:
        """A function of a stream that launches with what the host addresses `parameters` then hold.

        Call it between `enter` and `leave`, from one thread at a time.
        """

    def encode(self, destination: int, tensor_map: TensorMap, address: int) -> None:
        """Write a tensor map of `address` to host memory that is aligned to 64 bytes."""

    def readdress(self, destination: int, address: int) -> None:
        """Point an encoded tensor map elsewhere. Call this and `encode` after `enter`."""

    def allocate(self, nbytes: int) -> int: ...

    def free(self, address: int) -> None: ...

    def fill(self, address: int, byte: int, nbytes: int, stream: int = 0) -> None: ...

    def copy(self, destination: int, source: int, nbytes: int, stream: int = 0) -> None: ...

    def write(self, address: int, data: NDArray[Any], stream: int = 0) -> None: ...

    def read(self, address: int, nbytes: int, stream: int = 0) -> NDArray[np.uint8]: ...

    def synchronize(self, stream: int = 0) -> None: ...


@contextmanager
def current(device: Device) -> Iterator[None]:
    """`enter` and `leave`, where a microsecond does not matter."""
    switched = device.enter()
    try:
        yield
    finally:
        if switched:
            device.leave()


def map_encoding(tensor_map: TensorMap) -> tuple[int, int]:
    """The driver's numbers for the data type and the swizzle."""
    unsigned = _UNSIGNED_BY_SIZE[tensor_map.dtype.itemsize]
    swizzle = _SWIZZLE_BY_WIDTH[tensor_map.swizzle]
    return _TFLOAT32 if tensor_map.round_to_tf32 else unsigned, swizzle


def address_of(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


def aligned_bytes(nbytes: int) -> NDArray[np.uint8]:
    """Host memory, aligned as a device's allocations are."""
    storage = np.empty(nbytes + ALLOCATION_ALIGNMENT, np.uint8)
    start = -address_of(storage) % ALLOCATION_ALIGNMENT
    return storage[start : start + nbytes]
