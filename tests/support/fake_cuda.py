"""GPU arrays of torch, CuPy and JAX that hold host memory, for tests through the stand-in driver.

Each stands in for just what the adapters use. Memory that is dropped is unmapped at once, so a
kernel that still needs it faults.
"""

import sys
import threading
import weakref
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np

from cutlass_fuse.dtypes import as_dtype
from cutlass_fuse.runtime import driver, forget_plans, library
from cutlass_fuse.runtime.emulation import poisoned_bytes
from support import stand_in_library
from support.stand_in import StandIn
from support.stand_in_streams import Stream


class _ThreadState(threading.local):
    def __init__(self):
        self.streams = {}


class FakeGpus:
    def __init__(self, cuda):
        self.cuda = cuda
        self.graph_pool = []
        self.ordinal = 0  # CuPy's current device
        self._thread = _ThreadState()

    @property
    def streams(self):
        """This thread's current stream for each device."""
        return self._thread.streams

    def empty(self, shape, dtype, ordinal):
        dtype = as_dtype(dtype).numpy
        memory = poisoned_bytes(int(np.prod(shape)) * dtype.itemsize)
        device, span = self.cuda.devices[ordinal], (memory.ctypes.data, memory.nbytes)
        device.map(*span)
        weakref.finalize(memory.base, device.unmap, *span)
        return memory.view(dtype).reshape(shape)

    def copy_of(self, array, ordinal):
        copy = self.empty(array.shape, array.dtype, ordinal)
        copy[...] = array
        return copy

    @contextmanager
    def on_stream(self, stream, ordinal=0):
        with mock.patch.dict(self.streams, {ordinal: stream}):
            yield


@contextmanager
def fake_gpus(archs=("sm_90a",), **options):
    def forget():
        driver.gpu.cache_clear()
        forget_plans()

    stand_in_library.load()  # It skips the test beside a real GPU, which must not be forgotten.
    forget()
    try:
        with StandIn(archs, **options) as cuda, mock.patch.dict(library._LIBRARIES):
            yield FakeGpus(cuda)
    finally:
        forget()


@contextmanager
def fake_torch(gpus):
    """Gives a function that puts a NumPy array on a GPU, as a torch tensor."""
    import torch

    from cutlass_fuse.runtime import torch_adapter

    kinds = [
        type(
            "CudaTensor",
            (torch.Tensor,),
            {
                "__torch_function__": torch._C._disabled_torch_function_impl,
                "device": torch.device("cuda", ordinal),
                "is_cuda": True,
            },
        )
        for ordinal in range(len(gpus.cuda.devices))
    ]

    def tensor(array, ordinal=0):
        if isinstance(array, np.ndarray):
            array = torch_adapter.from_numpy(gpus.copy_of(array, ordinal))
        return array.as_subclass(kinds[ordinal])

    class Torch:
        def __getattr__(self, name):
            return getattr(torch, name)

        def empty(self, shape, *, dtype, device):
            if str(device) in ("cpu", "meta"):
                return torch.empty(shape, dtype=dtype, device=device)
            array = gpus.empty(shape, dtype, device.index)
            if any(stream.capture for stream in gpus.cuda.all(Stream)):
                gpus.graph_pool.append(array)
            return tensor(torch_adapter.from_numpy(array), device.index)

        def empty_strided(self, shape, strides, *, dtype, device):
            result = self.empty(shape, dtype=dtype, device=device)
            assert result.stride() == strides or not result.numel()
            return result

        def full(self, shape, value, *, dtype, device):
            return self.empty(shape, dtype=dtype, device=device).fill_(value)

    def stream(ordinal):
        return gpus.streams.get(ordinal, 0)

    torch_adapter.Torch.site.cache_clear()
    with (
        mock.patch.object(torch_adapter, "torch", Torch()),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", stream, create=True),
    ):
        yield tensor
    torch_adapter.Torch.site.cache_clear()


class DLPackArray:
    """Exports NumPy's own capsules. `exports` has the stream that each consumer named."""

    shape = property(lambda self: self.host.shape)

    def __init__(self, host, ordinal=0):
        self.host, self.ordinal = host, ordinal
        self.dtype, self.ndim = host.dtype, host.ndim
        self.exports = []

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, *, stream=None):
        assert stream != 0, "the protocol forbids 0, which could mean either default stream"
        self.exports.append(stream)
        return self.host.view(f"u{self.dtype.itemsize}").__dlpack__()


def _module(name, **members):
    module = ModuleType(name)
    vars(module).update(members)
    return module


@contextmanager
def _installed(*modules):
    before = {module.__name__: sys.modules.get(module.__name__) for module in modules}
    sys.modules.update({module.__name__: module for module in modules})
    try:
        yield
    finally:
        for name, module in before.items():
            del sys.modules[name]
            if module is not None:
                sys.modules[name] = module


@contextmanager
def fake_cupy(gpus):
    """Gives a function that puts a NumPy array on a GPU, as a CuPy array."""

    @contextmanager
    def device(ordinal):
        before, gpus.ordinal = gpus.ordinal, ordinal
        yield
        gpus.ordinal = before

    class Array(DLPackArray):
        device = property(lambda self: device(self.ordinal))
        strides = property(lambda self: self.host.strides)
        data = property(lambda self: SimpleNamespace(ptr=self.host.ctypes.data))

        def __dlpack__(self, *, stream=None):
            assert gpus.ordinal == self.ordinal, "CuPy orders streams of the current device only"
            return super().__dlpack__(stream=stream)

        def __getitem__(self, index):
            return Array(self.host[index], self.ordinal)

        def __setitem__(self, index, value):
            self.host[index] = value.host

    def array(host, ordinal=0):
        return Array(gpus.copy_of(host, ordinal), ordinal)

    cupy = _module(
        "cupy",
        ndarray=Array,
        empty=lambda shape, dtype: Array(gpus.empty(shape, dtype, gpus.ordinal), gpus.ordinal),
        full=lambda shape, value, dtype: array(np.full(shape, value, dtype), gpus.ordinal),
        cuda=SimpleNamespace(
            Device=device,
            get_current_stream=lambda: SimpleNamespace(ptr=gpus.streams.get(gpus.ordinal, 0)),
        ),
    )
    with _installed(cupy):
        yield array


@contextmanager
def fake_jax(gpus, own_stream):
    """Gives a function that puts a NumPy array on GPU 0, as a JAX array."""
    place = SimpleNamespace(local_hardware_id=0)
    settings = {"x64": False}

    class Array(DLPackArray):
        device = place

        def devices(self):
            return [place]

    def empty(shape, dtype, device):
        narrow = dtype == np.int64 and not settings["x64"]
        return Array(gpus.empty(shape, np.int32 if narrow else dtype, device.local_hardware_id))

    def from_dlpack(exporter):
        assert exporter.__dlpack_device__() == (2, 0)
        exporter.__dlpack__(stream=own_stream)
        return exporter._array

    jax = _module(
        "jax",
        Array=Array,
        local_devices=lambda backend: [place],
        enable_x64=lambda on: mock.patch.dict(settings, x64=on),
        numpy=SimpleNamespace(empty=empty),
    )
    with _installed(jax, _module("jax.dlpack", from_dlpack=from_dlpack)):
        yield lambda host: Array(gpus.copy_of(host, 0))
