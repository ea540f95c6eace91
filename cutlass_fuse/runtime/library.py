"""What the runtime needs of an array library, and which library an object belongs to."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutlass_fuse.dtypes import DType, as_dtype
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.constants import holds_its_instance
from cutlass_fuse.runtime.device import Device
from cutlass_fuse.specs import TensorSpec, contiguous_strides

Array = Any  # of any library
SEED_LIMIT = 2**63 - 1


class Site(ABC):
    """Where one call runs: a device, the caller's stream on it, and the caller's allocator."""

    device: Device

    @abstractmethod
    def stream(self) -> int: ...

    @abstractmethod
    def borrow(self, array: Array, written: bool) -> tuple[TensorSpec, int] | None:
        """The layout and address of an array, which is ready once `stream` gets this far.

        None if kernels cannot address it.
        """

    @abstractmethod
    def allocate(self, spec: TensorSpec) -> tuple[Array, int]:
        """A new array and its address."""

    def workspace(self, nbytes: int) -> tuple[Array, int]:
        return self.allocate(TensorSpec((nbytes,), DType.u8))

    def deliver(self, outputs: list[Array]) -> list[Array]:
        """Hand over arrays from `allocate`, once the work on them is enqueued."""
        return outputs

    def close(self) -> None:  # noqa: B027
        """Let go of what was borrowed."""


class Library(ABC):
    """Where arrays of several libraries meet on the CPU, the results are of the highest `rank`."""

    name: str
    rank: int

    @abstractmethod
    def place(self, array: Array) -> str:
        """`"cpu"`, `"cuda:0"` or `"meta"`. Refuses an array that is not dense and on one device."""

    @abstractmethod
    def spec(self, array: Array) -> TensorSpec:
        """The layout in which kernels would get it."""

    def to_numpy(self, array: Array) -> NDArray[Any]:
        """A view of a CPU array."""
        return np.asarray(array)

    def from_numpy(self, array: NDArray[Any]) -> Array:
        return array

    def dtype(self, array: Array) -> DType:
        return as_dtype(array.dtype.name)

    def check_data(self, array: Array, name: str) -> None:  # noqa: B027
        """Refuse an array that has a layout but nothing to run on."""

    def check_writable(self, array: Array) -> None:  # noqa: B027
        """Refuse an array that cannot be an `out`."""

    def assign(self, out: Array, value: Array) -> None:
        out[...] = value

    def mark_written(self, arrays: Sequence[Array]) -> None:  # noqa: B027
        """Tell the library that kernels write these behind its back."""

    def draw_seeds(self, count: int, like: Array) -> Sequence[Array | int]:
        """Dropout seeds, from torch's CPU generator, or NumPy's in a process without torch."""
        if sys.modules.get("torch") is None:
            return [int(seed) for seed in np.random.randint(SEED_LIMIT, size=count, dtype=np.int64)]
        from cutlass_fuse.runtime.torch_adapter import random_seeds

        return [int(seed) for seed in random_seeds(count, "cpu")]


class GpuLibrary(Library):
    @abstractmethod
    def site(self, ordinal: int) -> Site:
        """For a call on that GPU."""

    @abstractmethod
    def full(self, scalar: NDArray[Any], like: Array) -> Array:
        """A rank-0 CPU array's value, on the GPU of `like`."""


def strided_spec(
    shape: Sequence[int], dtype: object, byte_strides: Sequence[int], address: int
) -> TensorSpec | None:
    """None if kernels cannot address it: a stride is negative, or elements are misaligned."""
    size = as_dtype(dtype).itemsize
    # The stride of an axis that is never stepped along may be anything.
    steps = [
        stride if extent > 1 else 0 for extent, stride in zip(shape, byte_strides, strict=True)
    ]
    if address % size or any(step < 0 or step % size for step in steps):
        return None
    return element_spec(shape, dtype, [step // size for step in steps], address)


def element_spec(
    shape: Sequence[int], dtype: object, strides: Sequence[int], address: int
) -> TensorSpec:
    """Strides that nothing depends on become the row-major ones, so like layouts plan alike."""
    if 0 in shape:
        return TensorSpec(shape, dtype)
    usual = contiguous_strides(shape)
    strides = [
        given if n > 1 else other for n, given, other in zip(shape, strides, usual, strict=True)
    ]
    return TensorSpec(shape, dtype, strides, address)


_LIBRARIES: dict[type, Library | None] = {}


def library_of(value: object) -> Library | None:
    """The library of an array, or None for anything else."""
    kind = type(value)
    if kind not in _LIBRARIES:
        if holds_its_instance(kind):
            return None
        _LIBRARIES[kind] = _find_library(value)
    return _LIBRARIES[kind]


def _find_library(value: object) -> Library | None:
    def is_a(module: str, name: str) -> bool:
        # A library that is not imported has made no array.
        return isinstance(value, getattr(sys.modules.get(module), name, ()))

    if isinstance(value, np.ndarray):
        from cutlass_fuse.runtime.numpy_adapter import NUMPY

        if is_a("numpy.ma", "MaskedArray"):
            raise FusionError("masked arrays are not supported", hint="pass `array.filled(0)`")
        return NUMPY
    if is_a("torch", "Tensor"):
        from cutlass_fuse.runtime.torch_adapter import TORCH

        return TORCH
    if is_a("cupy", "ndarray"):
        from cutlass_fuse.runtime.dlpack_adapters import CuPy

        return CuPy()
    if is_a("jax.core", "Tracer"):
        raise FusionError(
            "a fused function cannot run inside `jax.jit`, `jax.grad` or `jax.vmap`",
            hint="call it outside the transformed function, on concrete arrays",
        )
    if is_a("jax", "Array"):
        from cutlass_fuse.runtime.dlpack_adapters import Jax

        return Jax()
    if hasattr(type(value), "__dlpack__") or is_a("scipy.sparse", "sparray"):
        raise FusionError(
            f"arrays of type {type(value).__name__} are not supported",
            hint="pass a dense array of torch, NumPy, CuPy or JAX; their `from_dlpack` is no copy",
        )
    return None


def describe(value: object) -> TensorSpec | None:
    """The spec of an array or a spec, and None for anything else."""
    if isinstance(value, TensorSpec):
        return value
    library = library_of(value)
    if library is None:
        return None
    library.place(value)
    return library.spec(value)
