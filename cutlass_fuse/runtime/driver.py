"""The only module that calls the CUDA driver.

Calls go through `cuda.bindings`, except those of every launch, which are quicker through ctypes,
and the tensor map calls, whose destination `cuda.bindings` does not always align.
"""

import ctypes
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_int, c_size_t, c_ubyte, c_uint32, c_uint64, c_void_p
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda
from numpy.typing import NDArray

from cutlass_fuse.compiler import Binary
from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.target import Target, target_for
from cutlass_fuse.launch import Launch, TensorMap
from cutlass_fuse.runtime.device import DeviceFault, DriverError, address_of, current, map_encoding
from cutlass_fuse.runtime.upload import SMALL, upload_binary

OLDEST_DRIVER = 13000  # cubins load on any driver of the toolkit's major version
_CLUSTER_SIZES = (2, 4)

HANG_SECONDS = 20.0  # after which the tuner's own work is taken never to end

_Attribute = cuda.CUdevice_attribute
# After one of these, every call in the context fails alike.
_STICKY = (
    "ASSERT", "CONTAINED", "ECC_UNCORRECTABLE", "HARDWARE_STACK_ERROR", "ILLEGAL_ADDRESS",
    "ILLEGAL_INSTRUCTION", "INVALID_ADDRESS_SPACE", "INVALID_PC", "LAUNCH_FAILED", "LAUNCH_TIMEOUT",
    "MISALIGNED_ADDRESS", "TENSOR_MEMORY_LEAK",
)  # fmt: skip


def _error(name: str, status: int) -> DriverError:
    result = cuda.CUresult(status)
    _, description = cuda.cuGetErrorString(result)
    kind = DeviceFault if result.name.removeprefix("CUDA_ERROR_") in _STICKY else DriverError
    return kind(f"{name} failed with {result.name}: {(description or b'').decode()}")


def _call(function: Any, *arguments: object) -> Any:
    """Call through `cuda.bindings`, and give the result that follows the status, if any."""
    status, *results = function(*arguments)
    if status:
        raise _error(function.__name__, status)
    return results[0] if results else None


def _is_finished(query: Any, handle: int) -> bool:
    (status,) = query(handle)
    if status and status != cuda.CUresult.CUDA_ERROR_NOT_READY:
        raise _error(query.__name__, status)
    return not status


def _entry_point(name: str, *argument_types: Any, blocks: bool = False) -> Any:
    """A driver function for ctypes. One that may block lets other threads run meanwhile."""
    flags = cuda.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    address = _call(cuda.cuGetProcAddress, name.encode(), OLDEST_DRIVER, int(flags))
    prototype = ctypes.CFUNCTYPE if blocks else ctypes.PYFUNCTYPE
    return prototype(c_int, *argument_types)(int(address))


def _launch_config(
    grid: Sequence[int], threads: int, shared_bytes: int, cluster: Sequence[int], dependent: bool
) -> Any:
    identifiers = cuda.CUlaunchAttributeID
    attributes = []
    if tuple(cluster) != (1, 1, 1):
        attribute = cuda.CUlaunchAttribute()
        attribute.id = identifiers.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = cluster
        attributes.append(attribute)
    if dependent:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = identifiers.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    if attributes:
        config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


class _CurrentContext(threading.local):
    """Where `cuCtxGetCurrent` answers this thread."""

    def __init__(self) -> None:
        self.handle = c_void_p()
        self.address = ctypes.addressof(self.handle)


class CudaDevice:
    """One GPU, through its primary context, which torch, CuPy and JAX share. See `Device`."""

    emulated = False
    _hang: str | None = None

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.driver_version: int = _call(cuda.cuDriverGetVersion)
        self._device = _call(cuda.cuDeviceGet, ordinal)
        self.name: str = _call(cuda.cuDeviceGetName, 256, self._device).split(b"\0")[0].decode()
        major = self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        minor = self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        usual = target_for(f"sm_{major}{minor}")

        self._context = int(_call(cuda.cuDevicePrimaryCtxRetain, self._device))
        self._current = _CurrentContext()
        self._get_context = _entry_point("cuCtxGetCurrent", c_void_p)
        self._launch = _entry_point("cuLaunchKernelEx", *[c_void_p] * 4, blocks=True)
        self._memset = _entry_point(
            "cuMemsetD8Async", c_uint64, c_ubyte, c_size_t, c_void_p, blocks=True
        )
        self._encode = _entry_point(
            "cuTensorMapEncodeTiled", c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4
        )
        self._readdress = _entry_point("cuTensorMapReplaceAddress", c_void_p, c_void_p)

        # Modules are never unloaded: a graph that the user captured may still launch them.
        self._functions: dict[bytes, tuple[Any, int]] = {}
        self._loading = threading.Lock()
        self.target = self._measure(usual)

    def _attribute(self, attribute: object) -> int:
        return int(_call(cuda.cuDeviceGetAttribute, attribute, self._device))

    def _measure(self, usual: Target) -> Target:
        """The target with this GPU's own sizes: MIG slices and PCIe cards have fewer SMs."""
        sm_count = self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        shared = self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        clusters = []
        if usual.is_hopper:
            # Any kernel that takes all the shared memory is placed as the GEMMs are: one to an SM.
            probe = self._function(upload_binary(SMALL, usual.arch), shared)
            for size in _CLUSTER_SIZES:
                config = _launch_config((size, 1, 1), 384, shared, (size, 1, 1), dependent=False)
                clusters.append((size, self._in(cuda.cuOccupancyMaxActiveClusters, probe, config)))
        return replace(
            usual,
            sm_count=sm_count,
            shared_bytes=shared,
            l2_bytes=self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
            flops=usual.flops * sm_count / usual.sm_count,
            max_clusters=tuple(clusters),
        )

    def enter(self) -> bool:
        context = self._current
        if status := self._get_context(context.address):
            raise _error("cuCtxGetCurrent", status)
        if context.handle.value == self._context:
            return False
        _call(cuda.cuCtxPushCurrent, self._context)
        return True

    def leave(self) -> None:
        _call(cuda.cuCtxPopCurrent)

    def _in(self, function: Any, *arguments: object) -> Any:
        """Call the driver in this device's context."""
        with self._entered():
            return _call(function, *arguments)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        if self._hang:  # Many calls would wait for the kernel that hangs.
            raise DeviceFault(self._hang)
        with current(self):
            yield

    def _poll(self, query: Any, handle: int, patience: float | None = None) -> None:
        """Waits for a stream or an event. The driver's own waits ignore Ctrl-C, and never end."""
        start, patience = time.monotonic(), patience or HANG_SECONDS
        with self._entered():
            while not _is_finished(query, handle):
                waited = time.monotonic() - start
                if waited > patience:
                    self._hang = f"a kernel has not finished in {patience:g} s"
                    raise DeviceFault(self._hang)
                time.sleep(min(waited / 32, 0.01))

    def _destroy(self, function: Any, handle: object) -> None:
        with suppress(DeviceFault):  # This would hide the first report of it.
            self._in(function, handle)

    def _function(self, binary: Binary, shared_bytes: int) -> Any:
        """The loaded kernel, allowed at least that much dynamic shared memory."""
        with self._loading:
            function, allowed = self._functions.get(binary.cubin, (None, 0))
            if function is None:
                module = self._in(cuda.cuModuleLoadData, binary.cubin)
                function = self._in(cuda.cuModuleGetFunction, module, binary.entry.encode())
            if shared_bytes > allowed:
                limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                self._in(cuda.cuFuncSetAttribute, function, limit, shared_bytes)
            self._functions[binary.cubin] = function, max(allowed, shared_bytes)
        return function

    def launcher(
        self, binary: Binary, launch: Launch, parameters: Sequence[int]
    ) -> Callable[[int], None]:
        function = c_void_p(int(self._function(binary, launch.shared_bytes)))
        dependent = launch.dependent and self.target.capability >= 90
        config = _launch_config(
            launch.grid, launch.threads, launch.shared_bytes, launch.cluster, dependent
        )
        config_address = c_void_p(config.getPtr())
        pointers = (c_void_p * len(parameters))(*parameters)
        launch_kernel = self._launch
        last_stream = 0

        def enqueue(stream: int) -> None:
            nonlocal last_stream
            if stream != last_stream:
                config.hStream = last_stream = stream
            if status := launch_kernel(config_address, function, pointers, None):
                raise _error("cuLaunchKernelEx", status)

        return enqueue

    def encode(self, destination: int, tensor_map: TensorMap, address: int) -> None:
        rank = len(tensor_map.extents)
        data_type, swizzle = map_encoding(tensor_map)
        status = self._encode(
            destination,
            data_type,
            rank,
            address,
            (c_uint64 * rank)(*tensor_map.extents),
            (c_uint64 * rank)(*tensor_map.strides),
            (c_uint32 * rank)(*tensor_map.box),
            (c_uint32 * rank)(*[1] * rank),
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        if status:
            raise _error(f"cuTensorMapEncodeTiled of {tensor_map}", status)

    def readdress(self, destination: int, address: int) -> None:
        if status := self._readdress(destination, address):
            raise _error("cuTensorMapReplaceAddress", status)

    def allocate(self, nbytes: int) -> int:
        return int(self._in(cuda.cuMemAlloc, max(nbytes, 1)))  # The driver refuses 0 bytes.

    def free(self, address: int) -> None:
        self._in(cuda.cuMemFree, address)

    def fill(self, address: int, byte: int, nbytes: int, stream: int = 0) -> None:
        switched = self.enter()
        status = self._memset(address, byte, nbytes, stream)
        if switched:
            self.leave()
        if status:
            raise _error("cuMemsetD8Async", status)

    def copy(self, destination: int, source: int, nbytes: int, stream: int = 0) -> None:
        self._in(cuda.cuMemcpyDtoDAsync, destination, source, nbytes, stream)

    def write(self, address: int, data: NDArray[Any], stream: int = 0) -> None:
        data = np.ascontiguousarray(data)
        self.synchronize(stream)  # A copy from or to pageable memory would wait in the driver.
        self._in(cuda.cuMemcpyHtoDAsync, address, address_of(data), data.nbytes, stream)
        self.synchronize(stream)

    def read(self, address: int, nbytes: int, stream: int = 0) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)
        self.synchronize(stream)
        self._in(cuda.cuMemcpyDtoHAsync, address_of(data), address, nbytes, stream)
        self.synchronize(stream)
        return data

    def synchronize(self, stream: int = 0, patience: float | None = None) -> None:
        """After `patience` seconds, by default `HANG_SECONDS`, raises `DeviceFault`."""
        self._poll(cuda.cuStreamQuery, stream, patience)

    @contextmanager
    def stream(self) -> Iterator[int]:
        """A new stream, which does not wait for the default one."""
        flags = cuda.CUstream_flags.CU_STREAM_NON_BLOCKING
        stream = int(self._in(cuda.cuStreamCreate, int(flags)))
        try:
            yield stream
        finally:
            self._destroy(cuda.cuStreamDestroy, stream)

    @contextmanager
    def event(self) -> Iterator[int]:
        event = int(self._in(cuda.cuEventCreate, 0))
        try:
            yield event
        finally:
            self._destroy(cuda.cuEventDestroy, event)

    def record(self, event: int, stream: int) -> None:
        self._in(cuda.cuEventRecord, event, stream)

    def wait(self, event: int) -> None:
        """Make this thread wait for an event."""
        self._in(cuda.cuEventSynchronize, event)

    def order(self, stream: int, after: int) -> None:
        """Make a stream wait for an event."""
        self._in(cuda.cuStreamWaitEvent, stream, after, 0)

    def elapsed(self, start: int, end: int) -> float:
        """Seconds from one recorded event to another, for which it waits."""
        self._poll(cuda.cuEventQuery, end)
        return float(self._in(cuda.cuEventElapsedTime, start, end)) / 1000

    @contextmanager
    def capture(self, stream: int, enqueue: Callable[[], object]) -> Iterator[int]:
        """A graph of what `enqueue` puts on `stream`, ready for `replay`."""
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._in(cuda.cuStreamBeginCapture, stream, mode)
        try:
            enqueue()
        finally:
            template = self._in(cuda.cuStreamEndCapture, stream)
        try:
            graph = int(self._in(cuda.cuGraphInstantiate, template, 0))
        finally:
            self._in(cuda.cuGraphDestroy, template)
        try:
            yield graph
        finally:
            self._destroy(cuda.cuGraphExecDestroy, graph)

    def replay(self, graph: int, stream: int) -> None:
        self._in(cuda.cuGraphLaunch, graph, stream)

    def is_capturing(self, stream: int) -> bool:
        status = self._in(cuda.cuStreamIsCapturing, stream)
        return bool(status != cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)


def unavailable_reason() -> str | None:
    """Why no GPU can be used, or None if one can."""
    try:
        _call(cuda.cuInit, 0)
    except DriverError as error:
        return str(error)
    except RuntimeError:  # `cuda.bindings` found no libcuda to load.
        return "no NVIDIA driver is installed"
    version = _call(cuda.cuDriverGetVersion)
    if version < OLDEST_DRIVER:
        found = f"{version // 1000}.{version % 1000 // 10}"
        return (
            f"the NVIDIA driver supports CUDA {found}; the kernels need 13.0 (driver 580) or newer"
        )
    return None if _call(cuda.cuDeviceGetCount) else "no GPU is visible"


@cache
def gpu(ordinal: int) -> CudaDevice:
    if reason := unavailable_reason():
        raise FusionError(f"cannot run on cuda:{ordinal}: {reason}")
    return CudaDevice(ordinal)


def is_idle() -> bool:
    """Whether a driver is installed, and no GPU is in use here yet. Asking does not start CUDA."""
    if gpu.cache_info().currsize:
        return False
    try:
        status, context = cuda.cuCtxGetCurrent()
    except RuntimeError:  # `cuda.bindings` found no libcuda to load.
        return False
    if status:
        return bool(status == cuda.CUresult.CUDA_ERROR_NOT_INITIALIZED)
    return not int(context)


def current_ordinal() -> int:
    """The device of this thread's context, or 0 if it has none."""
    return int(_call(cuda.cuCtxGetDevice)) if int(_call(cuda.cuCtxGetCurrent)) else 0
