"""CuPy and JAX arrays. Each is imported only once the user has."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from cutlass_fuse.dtypes import DType, as_dtype
from cutlass_fuse.errors import FusionError
from cutlass_fuse.runtime import dlpack
from cutlass_fuse.runtime.library import Array, GpuLibrary, Site, strided_spec
from cutlass_fuse.runtime.numpy_adapter import NUMPY
from cutlass_fuse.specs import TensorSpec

if TYPE_CHECKING:
    from cutlass_fuse.runtime.driver import CudaDevice


class _StreamSite(Site):
    def __init__(self, ordinal: int, stream: int) -> None:
        from cutlass_fuse.runtime.driver import gpu

        self.device = self._gpu = gpu(ordinal)
        self._stream = stream

    def stream(self) -> int:
        return self._stream

    def _adopt(self, array: Array, spec: TensorSpec) -> tuple[Array, int]:
        borrowed = self.borrow(array, written=True)
        if borrowed is None or borrowed[0] != spec:
            raise FusionError(f"asked for an array like {spec}, and was given another layout")
        return array, borrowed[1]


def _cupy_spec(array: Array) -> TensorSpec | None:
    return strided_spec(array.shape, array.dtype, array.strides, array.data.ptr)


def _copyable(array: Array) -> Array:
    """CuPy holds fp8 but has no kernels for it, so it copies those as bytes."""
    return array.view("uint8") if as_dtype(array.dtype) in (DType.e4m3, DType.e5m2) else array


class _CuPySite(_StreamSite):
    """CuPy's pool orders reuse by stream, but knows nothing of graphs."""

    # A graph may be replayed at any later time, and nothing says when it is gone.
    _captured_workspaces: list[Array] = []  # noqa: RUF012

    def __init__(self, ordinal: int) -> None:
        self._cupy = sys.modules["cupy"]
        self._scope = ExitStack()
        # CuPy allocates on its current device, whose current stream is the caller's.
        self._scope.enter_context(self._cupy.cuda.Device(ordinal))
        super().__init__(ordinal, self._cupy.cuda.get_current_stream().ptr)

    def borrow(self, array: Array, written: bool) -> tuple[TensorSpec, int] | None:
        # Not through DLPack: CuPy does not export fp8, and on its own stream has nothing to order.
        spec = _cupy_spec(array)
        return None if spec is None else (spec, array.data.ptr)

    def allocate(self, spec: TensorSpec) -> tuple[Array, int]:
        return self._adopt(self._cupy.empty(spec.shape, spec.dtype.numpy), spec)

    def workspace(self, nbytes: int) -> tuple[Array, int]:
        array, address = super().workspace(nbytes)
        if self.is_capturing():
            self._captured_workspaces.append(array)
        return array, address

    def is_capturing(self) -> bool:
        return self._gpu.is_capturing(self._stream)

    def close(self) -> None:
        self._scope.close()


class CuPy(GpuLibrary):
    name = "CuPy"
    rank = 1

    def place(self, array: Array) -> str:
        return dlpack.place_of(array)

    def spec(self, array: Array) -> TensorSpec:
        return _cupy_spec(array) or TensorSpec(array.shape, array.dtype)

    def site(self, ordinal: int) -> Site:
        return _CuPySite(ordinal)

    def draw_seeds(self, count: int, like: Array) -> Sequence[Array | int]:
        with closing(_CuPySite(like.__dlpack_device__()[1])) as site:
            if site.is_capturing():
                raise FusionError(
                    "a captured graph would repeat the mask of this `dropout` on every replay",
                    hint="give it `seed=` as an array on the GPU, and change that between replays",
                )
        return super().draw_seeds(count, like)

    def full(self, scalar: NDArray[Any], like: Array) -> Array:
        value = _copyable(scalar)
        with like.device:
            array = sys.modules["cupy"].full((), value.item(), value.dtype)
        return array if value is scalar else array.view(scalar.dtype)

    def assign(self, out: Array, value: Array) -> None:
        with out.device:
            _copyable(out)[...] = _copyable(value)


class _Pending:
    """A JAX array that kernels are still writing. Whoever imports it is made to wait for them."""

    def __init__(self, array: Array, gpu: CudaDevice, event: int) -> None:
        self._array, self._gpu, self._event = array, gpu, event

    def __dlpack_device__(self) -> tuple[int, int]:
        device_type, ordinal = self._array.__dlpack_device__()
        return device_type, ordinal

    def __dlpack__(self, *, stream: int | None = None) -> object:
        if stream is None:
            self._gpu.wait(self._event)
        else:
            self._gpu.order(stream, after=self._event)
        return self._array.__dlpack__(stream=stream)


class _JaxSite(_StreamSite):
    """JAX shows no stream of its own, and reuses memory in the order of that one alone.

    So kernels run on the default stream, and a thread holds their arrays until they have ended.
    """

    _keeper = ThreadPoolExecutor(1, "cutlass-fuse")

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal, dlpack.LEGACY_STREAM)
        self._jax = sys.modules["jax"]
        devices = self._jax.local_devices(backend="cuda")
        (self._place,) = (each for each in devices if each.local_hardware_id == ordinal)
        self._scope = ExitStack()
        self._event = self._scope.enter_context(self._gpu.event())
        self._capsules: list[object] = []

    def borrow(self, array: Array, written: bool) -> tuple[TensorSpec, int] | None:
        spec, address, capsule = dlpack.export(array, self._stream)
        self._capsules.append(capsule)
        return None if spec is None else (spec, address)

    def allocate(self, spec: TensorSpec) -> tuple[Array, int]:
        # JAX would otherwise allocate 32 bits for each of an argmax's 64.
        with self._jax.enable_x64(True):
            array = self._jax.numpy.empty(spec.shape, spec.dtype.numpy, device=self._place)
        return self._adopt(array, spec)

    def deliver(self, outputs: list[Array]) -> list[Array]:
        self._gpu.record(self._event, self._stream)
        consumer = importlib.import_module("jax.dlpack")
        return [consumer.from_dlpack(_Pending(array, self._gpu, self._event)) for array in outputs]

    def close(self) -> None:
        self._gpu.record(self._event, self._stream)
        self._keeper.submit(self._release)

    def _release(self) -> None:
        with self._scope:
            self._gpu.wait(self._event)
        self._capsules.clear()


class Jax(GpuLibrary):
    name = "JAX"
    rank = 2

    def place(self, array: Array) -> str:
        if len(array.devices()) > 1:
            raise FusionError(
                "an array is spread over several devices",
                hint="call the function on each of its `addressable_shards`",
            )
        return dlpack.place_of(array)

    def spec(self, array: Array) -> TensorSpec:
        on_host = self.place(array) == "cpu"
        return NUMPY.spec(self.to_numpy(array)) if on_host else TensorSpec(array.shape, array.dtype)

    def from_numpy(self, array: NDArray[Any]) -> Array:
        jax = sys.modules["jax"]
        return jax.device_put(array, jax.local_devices(backend="cpu")[0])

    def site(self, ordinal: int) -> Site:
        return _JaxSite(ordinal)

    def full(self, scalar: NDArray[Any], like: Array) -> Array:
        dtype = as_dtype(scalar.dtype).numpy
        return sys.modules["jax"].numpy.full((), scalar.item(), dtype, device=like.device)

    def check_writable(self, array: Array) -> None:
        raise FusionError("`out` is a JAX array, which is immutable", hint="use the result instead")
