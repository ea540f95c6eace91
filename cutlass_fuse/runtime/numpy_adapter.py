"""NumPy arrays, and the site on which the emulator runs them."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutlass_fuse.errors import FusionError
from cutlass_fuse.runtime.device import address_of
from cutlass_fuse.runtime.emulation import EmulatedDevice, poisoned_bytes
from cutlass_fuse.runtime.library import Array, Library, Site, strided_spec
from cutlass_fuse.specs import TensorSpec


def _direct_spec(array: NDArray[Any]) -> TensorSpec | None:
    if not array.dtype.isnative:
        return None
    return strided_spec(array.shape, array.dtype, array.strides, address_of(array))


class NumPy(Library):
    name = "NumPy"
    rank = 0

    def place(self, array: Array) -> str:
        return "cpu"

    def spec(self, array: Array) -> TensorSpec:
        return _direct_spec(array) or TensorSpec(array.shape, array.dtype.name)

    def check_writable(self, array: Array) -> None:
        if not array.flags.writeable:
            raise FusionError("`out` is read-only")

    def draw_seeds(self, count: int, like: Array) -> Sequence[Array | int]:
        # As arrays, they need the same kernels as torch's, and as `f.precompile` builds.
        return [np.array(seed, np.int64) for seed in super().draw_seeds(count, like)]


NUMPY = NumPy()


class EmulatedSite(Site):
    """Kernels may touch only the bytes that this call's arrays span, and may not write inputs."""

    device: EmulatedDevice

    def __init__(self, device: EmulatedDevice) -> None:
        self.device = device
        self._mappings = ExitStack()

    def stream(self) -> int:
        return 0

    def borrow(self, array: Array, written: bool) -> tuple[TensorSpec, int] | None:
        spec = _direct_spec(array)
        if spec is None:
            return None
        view = array.view()
        view.flags.writeable = written
        return spec, self._map(view)

    def allocate(self, spec: TensorSpec) -> tuple[Array, int]:
        array = poisoned_bytes(spec.nbytes).view(spec.dtype.numpy).reshape(spec.shape)
        return array, self._map(array)

    def close(self) -> None:
        self._mappings.close()

    def _map(self, array: NDArray[Any]) -> int:
        self._mappings.enter_context(self.device.machine.mapped(array))
        return address_of(array)
