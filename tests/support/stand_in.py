"""A stand-in CUDA driver: real `cuda.bindings` and ctypes calls reach emulated devices.

    with StandIn(["sm_90a", "sm_80"]) as cuda:
        cuda.adopt(array)    # host memory that counts as device 0's
        ...
        cuda.calls, cuda.launches, cuda.refusals

It refuses what the driver API's documentation says the driver refuses. As on a GPU, the launch of a
kernel that faults succeeds, and every later call fails. One that never ends leaves its streams
busy. Either is raised again when the `with` block ends, so that no test can overlook it. A test
that expects it empties `faults`.
"""

import ctypes
import gc
import itertools
import math
import struct
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from dataclasses import dataclass

import numpy as np
from cuda.bindings.driver import CUdevice_attribute, CUfunction_attribute, CUlaunchAttributeID
from cuda.bindings.driver import CUresult as Result
from numpy.lib.array_utils import byte_bounds

from cutlass_fuse.compiler import Binary
from cutlass_fuse.emulator import (
    DeadlockError,
    Device,
    EmulatorError,
    InvalidArgumentError,
    LaunchRecord,
    MemoryAccessError,
)
from cutlass_fuse.emulator.memory import Region, find_region
from support import driver_types, stand_in_library
from support.driver_types import LaunchConfig
from support.stand_in_library import Refusal, entry_point, require
from support.stand_in_streams import Out, Stream, Streams

SHARED_BYTES_WITHOUT_OPT_IN = 48 * 1024
L2_BYTES = 1 << 20
OutInt = POINTER(c_int)
SURVIVE_A_FAULT = {
    "cuInit", "cuDriverGetVersion", "cuDeviceGetCount", "cuCtxGetCurrent", "cuCtxGetDevice",
    "cuCtxPushCurrent", "cuCtxPopCurrent",
}  # fmt: skip
WAIT_FOR_KERNELS = {
    "cuStreamSynchronize", "cuEventSynchronize", "cuCtxSynchronize", "cuMemFree",
    "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuModuleLoadData",
}  # fmt: skip


@dataclass(frozen=True)
class Call:
    """Pointers to results and arrays are logged as None, since they do not outlive the call."""

    name: str
    arguments: tuple
    status: Result


@dataclass(frozen=True)
class KernelRun:
    record: LaunchRecord
    device: int
    stream: int
    dependent: bool
    parameters: list


class Context:
    def __init__(self, ordinal, device):
        self.ordinal, self.device = ordinal, device
        self.default_stream = Stream(self)


@dataclass(eq=False)
class Module:
    context: Context
    loaded: object
    functions: dict


@dataclass(eq=False)
class Function:
    module: Module
    kernel: object
    shared_limit: int


class ContextStack(threading.local):
    def __init__(self):
        self.handles = []


def ptx_of_live_binary(cubin):
    return next((b.ptx for b in gc.get_objects() if type(b) is Binary and b.cubin == cubin), None)


class StandIn(Streams):
    """`options` go to each emulated `Device`.

    `find_ptx(cubin)` gives the PTX to run for a cubin, and `duration(kernel_run)` the seconds by
    which a launch advances the clock that events read. Tests may replace both.
    """

    def __init__(self, devices=("sm_90a",), version=13000, **options):
        self.devices = [Device(arch, **options) for arch in devices]
        self.version = version
        self.find_ptx = ptx_of_live_binary
        self.duration = lambda run: 1e-5
        self.seconds = 0.0
        self.calls, self.launches, self.refusals, self.faults = [], [], [], []
        self.allocations = {}
        self._adopted = []
        self._objects, self._handles = {}, itertools.count(0x1000, 0x10)
        self._contexts = [self.add(Context(*pair)) for pair in enumerate(self.devices)]
        self._stack, self._lock = ContextStack(), threading.RLock()
        self._initialized = False
        self.sticky, self.hangs = None, False

    def __enter__(self):
        stand_in_library.load()
        stand_in_library.in_use.append(self)
        return self

    def __exit__(self, *_):
        stand_in_library.in_use.remove(self)
        if self.faults:
            raise self.faults[0]

    def adopt(self, array, device=0):
        """Makes a NumPy array's memory that of a device, and gives its address."""
        low, high = byte_bounds(array)
        self.devices[device].map(low, high - low if array.size else 0)
        self._adopted.append(array)
        return array.ctypes.data

    def names(self):
        return [call.name for call in self.calls]

    def serve(self, name, arguments, needs_context):
        with self._lock:
            status = Result.CUDA_SUCCESS
            try:
                early = name in ("cuInit", "cuDriverGetVersion")
                require(self._initialized or early, "NOT_INITIALIZED", "cuInit was not called")
                require(self._stack.handles or not needs_context, "INVALID_CONTEXT", "no context")
                if self.sticky and name not in SURVIVE_A_FAULT:
                    raise Refusal(self.sticky, "a kernel has faulted")
                if self.hangs and name in WAIT_FOR_KERNELS:
                    self.wait_for_ever(name)
                if self.hangs and name in ("cuStreamQuery", "cuEventQuery"):
                    return Result.CUDA_ERROR_NOT_READY
                getattr(self, name)(*arguments)
            except (Refusal, InvalidArgumentError) as refusal:
                status = getattr(refusal, "status", Result.CUDA_ERROR_INVALID_VALUE)
                self.refusals.append(f"{name}: {refusal}")
            except BaseException as fault:  # Nothing can be raised through the C frames.
                status = Result.CUDA_ERROR_LAUNCH_FAILED
                self.faults.append(fault)
            plain = tuple(a if isinstance(a, int | bytes) else None for a in arguments)
            self.calls.append(Call(name, plain, status))
            return status

    def wait_for_ever(self, name):
        raise AssertionError(f"{name} would wait for ever, for a kernel that hangs")

    def add(self, thing):
        handle = next(self._handles)
        self._objects[handle] = thing
        return handle

    def find(self, handle, kind):
        thing = self._objects.get(handle)
        name = "INVALID_CONTEXT" if kind is Context else "INVALID_HANDLE"
        require(isinstance(thing, kind), name, f"{handle} is not a {kind.__name__}")
        return thing

    def remove(self, handle, kind):
        self.find(handle, kind)
        del self._objects[handle]

    def all(self, kind):
        return [thing for thing in list(self._objects.values()) if isinstance(thing, kind)]

    @property
    def context(self):
        return self._objects[self._stack.handles[-1]]

    def _device(self, ordinal):
        require(0 <= ordinal < len(self.devices), "INVALID_DEVICE", f"no device {ordinal}")
        return self.devices[ordinal]

    @entry_point(c_uint, context=False)
    def cuInit(self, flags):
        require(not flags, "INVALID_VALUE", "the flags must be 0")
        require(self.devices, "NO_DEVICE", "there is no device")
        self._initialized = True

    @entry_point(OutInt, context=False)
    def cuDriverGetVersion(self, out):
        out[0] = self.version

    @entry_point(OutInt, context=False)
    def cuDeviceGetCount(self, out):
        out[0] = len(self.devices)

    @entry_point(OutInt, c_int, context=False)
    def cuDeviceGet(self, out, ordinal):
        self._device(ordinal)
        out[0] = ordinal

    @entry_point(c_void_p, c_int, c_int, context=False)
    def cuDeviceGetName(self, out, length, ordinal):
        name = f"Stand-in {self._device(ordinal).arch}".encode()[: length - 1] + b"\0"
        ctypes.memmove(out, name, len(name))

    @entry_point(OutInt, c_int, c_int, context=False)
    def cuDeviceGetAttribute(self, out, attribute, ordinal):
        device = self._device(ordinal)
        out[0] = {
            "COMPUTE_CAPABILITY_MAJOR": device.capability[0],
            "COMPUTE_CAPABILITY_MINOR": device.capability[1],
            "MULTIPROCESSOR_COUNT": device.sm_count,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": device.max_shared_bytes,
            "L2_CACHE_SIZE": L2_BYTES,
        }[CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @entry_point(Out, c_int, context=False)
    def cuDevicePrimaryCtxRetain(self, out, ordinal):
        self._device(ordinal)
        out[0] = self._contexts[ordinal]

    @entry_point(Out, context=False)
    def cuCtxGetCurrent(self, out):
        out[0] = self._stack.handles[-1] if self._stack.handles else None

    @entry_point(c_void_p, context=False)
    def cuCtxSetCurrent(self, handle):
        self._stack.handles[-1:] = [handle] if handle and self.find(handle, Context) else []

    @entry_point(c_void_p, context=False)
    def cuCtxPushCurrent(self, handle):
        self.find(handle, Context)
        self._stack.handles.append(handle)

    @entry_point(Out)
    def cuCtxPopCurrent(self, out):
        handle = self._stack.handles.pop()
        if out:
            out[0] = handle

    @entry_point(OutInt)
    def cuCtxGetDevice(self, out):
        out[0] = self.context.ordinal

    @entry_point(POINTER(c_uint64), c_size_t)
    def cuMemAlloc(self, out, nbytes):
        require(nbytes, "INVALID_VALUE", "an allocation of 0 bytes")
        self.forbid_during_capture("allocating")
        region = Region.holding(b"\xff" * nbytes, writable=True)
        self.context.device.map(region.start, nbytes)
        self.allocations[region.start] = (self.context.device, region)
        out[0] = region.start

    @entry_point(c_uint64)
    def cuMemFree(self, address):
        require(address in self.allocations, "INVALID_VALUE", f"{address:#x} is not allocated")
        self.forbid_during_capture("freeing")
        device, region = self.allocations.pop(address)
        device.unmap(address, region.end - address)

    def _device_bytes(self, address, nbytes):
        """Checks the range now, and gives a function that finds it again when the work runs."""

        def find():
            regions = [region for device in self.devices for region in device.memory.regions]
            if not nbytes:
                return np.empty(0, np.uint8)
            return find_region(regions, address, nbytes, False).span(address, nbytes)

        try:
            find()
        except MemoryAccessError as error:
            raise Refusal("INVALID_VALUE", str(error)) from None
        return find

    @entry_point(c_uint64, c_ubyte, c_size_t, c_void_p)
    def cuMemsetD8Async(self, address, byte, nbytes, stream):
        target = self._device_bytes(address, nbytes)
        self.enqueue(stream, lambda _: target().fill(byte))

    @entry_point(c_uint64, c_void_p, c_size_t, c_void_p)
    def cuMemcpyHtoDAsync(self, address, host, nbytes, stream):
        target = self._device_bytes(address, nbytes)
        self.enqueue(stream, lambda _: ctypes.memmove(target().ctypes.data, host, nbytes))

    @entry_point(c_void_p, c_uint64, c_size_t, c_void_p)
    def cuMemcpyDtoHAsync(self, host, address, nbytes, stream):
        source = self._device_bytes(address, nbytes)
        self.enqueue(stream, lambda _: ctypes.memmove(host, source().ctypes.data, nbytes))

    @entry_point(c_uint64, c_uint64, c_size_t, c_void_p)
    def cuMemcpyDtoDAsync(self, to, start, nbytes, stream):
        target, source = self._device_bytes(to, nbytes), self._device_bytes(start, nbytes)
        self.enqueue(stream, lambda _: np.copyto(target(), source()))

    @entry_point(*driver_types.ENCODE_TILED._argtypes_)
    def cuTensorMapEncodeTiled(self, *arguments):
        require(self.context.device.capability >= (9, 0), "NOT_SUPPORTED", "the device has no TMA")
        driver_types.encode_tiled(*arguments)

    @entry_point(c_void_p, c_void_p)
    def cuTensorMapReplaceAddress(self, tensor_map, address):
        data = ctypes.string_at(tensor_map, driver_types.TENSOR_MAP_BYTES)
        driver_types.write_tensor_map(tensor_map, Device.replace_address(data, address or 0))

    @entry_point(Out, c_void_p)
    def cuModuleLoadData(self, out, image):
        # A driver older than the toolkit refuses its PTX, so only cubins will do.
        require(ctypes.string_at(image, 4) == b"\x7fELF", "UNSUPPORTED_PTX_VERSION", "not a cubin")
        programs, sections, *sizes = struct.unpack("<32x2Q6x4H", ctypes.string_at(image, 62))
        nbytes = max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
        ptx = self.find_ptx(ctypes.string_at(image, nbytes))
        require(ptx, "INVALID_IMAGE", "`find_ptx` does not know this cubin")
        device = self.context.device
        try:
            loaded = device.load(ptx)
        except InvalidArgumentError as error:
            raise Refusal("NO_BINARY_FOR_GPU", str(error)) from None
        same_major = int(loaded.target.strip("sm_af")) // 10 == device.capability[0]
        require(same_major, "NO_BINARY_FOR_GPU", f"a cubin for {loaded.target} on {device.arch}")
        out[0] = self.add(Module(self.context, loaded, {}))

    @entry_point(Out, c_void_p, c_char_p)
    def cuModuleGetFunction(self, out, handle, name):
        module, name = self.find(handle, Module), name.decode()
        require(name in module.loaded.entries, "NOT_FOUND", f"no kernel {name}")
        if name not in module.functions:
            kernel = module.loaded.kernel(name)
            limit = SHARED_BYTES_WITHOUT_OPT_IN - kernel.static_shared_bytes
            module.functions[name] = self.add(Function(module, kernel, limit))
        out[0] = module.functions[name]

    @entry_point(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, handle, attribute, nbytes):
        function = self.find(handle, Function)
        assert attribute == CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        most = function.module.context.device.max_shared_bytes - function.kernel.static_shared_bytes
        require(0 <= nbytes <= most, "INVALID_VALUE", f"{nbytes} bytes of shared memory, of {most}")
        function.shared_limit = nbytes

    def _configured(self, handle, config):
        """The function, its checked launch, and whether that may start early."""
        function = self.find(handle, Function)
        require(function.module.context is self.context, "INVALID_HANDLE", "of another context")
        values = {
            CUlaunchAttributeID(item.id).name.removeprefix("CU_LAUNCH_ATTRIBUTE_"): item.value[:3]
            for item in config.attributes[: config.attribute_count]
        }
        cluster = tuple(values.pop("CLUSTER_DIMENSION", (1, 1, 1)))
        dependent = bool(values.pop("PROGRAMMATIC_STREAM_SERIALIZATION", [0])[0])
        assert not values and config.block[1:] == [1, 1], "the stand-in does not model this launch"
        device, nbytes, limit = self.context.device, config.shared_bytes, function.shared_limit
        require(nbytes <= limit, "INVALID_VALUE", f"{nbytes} shared bytes, opted in to {limit}")
        require(not dependent or device.capability >= (9, 0), "NOT_SUPPORTED", "dependent launch")
        name = function.kernel.entry.name
        record = LaunchRecord(name, tuple(config.grid), config.block[0], cluster, nbytes)
        device.check_launch(function.kernel, record)
        return function, record, dependent

    @entry_point(OutInt, c_void_p, POINTER(LaunchConfig))
    def cuOccupancyMaxActiveClusters(self, out, handle, config):
        function, record, _ = self._configured(handle, config[0])
        nbytes = record.shared_bytes + function.kernel.static_shared_bytes
        size = math.prod(record.cluster)
        out[0] = self.context.device.max_active_clusters(record.threads, nbytes, size)

    @entry_point(POINTER(LaunchConfig), c_void_p, Out, c_void_p)
    def cuLaunchKernelEx(self, config, handle, pointers, extra):
        function, record, dependent = self._configured(handle, config[0])
        context, stream = self.context, config[0].stream
        require(self.stream(stream).context is context, "INVALID_HANDLE", "another's stream")
        sizes = [variable.size for variable in function.kernel.entry.parameters]
        require(not extra and (pointers or not sizes), "INVALID_VALUE", "pass kernelParams")
        # Copied now, so a graph replays the values of this moment.
        parameters = [ctypes.string_at(pointers[i], size) for i, size in enumerate(sizes)]

        def work(stream):
            run = KernelRun(record, context.ordinal, stream, dependent, parameters)
            self.launches.append(run)
            self.seconds += self.duration(run)
            if self.sticky or self.hangs:
                return
            try:
                context.device.launch(
                    function.module.loaded, record.entry, record.grid, record.threads,
                    record.cluster, record.shared_bytes, parameters, dependent,
                )  # fmt: skip
            except EmulatorError as fault:
                self.faults.append(fault)
                if isinstance(fault, DeadlockError):
                    self.hangs = True
                else:
                    is_access = isinstance(fault, MemoryAccessError)
                    self.sticky = "ILLEGAL_ADDRESS" if is_access else "LAUNCH_FAILED"

        self.enqueue(stream, work)
