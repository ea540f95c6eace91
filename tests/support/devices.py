"""Runs fused functions on NumPy arrays as compiled kernels: in the emulator, or on a GPU."""

import ctypes
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

ON_GPU = False  # `pytest --gpu` sets it


@contextmanager
def open_device(arch="sm_90a", sm_count=4, **settings):
    """Settings are `cf.emulate`'s. A GPU ignores them, but skips tests of another mainloop."""
    import cutlass_fuse as cf

    if not ON_GPU:
        with cf.emulate(arch, sm_count=sm_count, **settings) as emulated:
            yield Emulated(emulated)
        return
    gpu = cf.runtime.current_device()
    if gpu is None:
        pytest.fail("--gpu was given, and there is no GPU")
    if gpu.target.is_hopper != cf.runtime.target_of(arch).is_hopper:
        pytest.skip(f"needs {arch}")
    yield Gpu(gpu)


class Emulated:
    """`launches` lists the kernels that ran. `raw` is the runtime's own `Device`."""

    def __init__(self, raw):
        self.raw = raw
        self.target = raw.target
        self.launches = raw.launches

    def run(self, function, *args, **kwargs):
        """Call with NumPy arrays, in any layout and with `out=` if wanted; gives NumPy arrays."""
        return function(*args, **kwargs)

    def plan(self, function, *args, **kwargs):
        return function.plan(*args, **kwargs)

    def tensor(self, array):
        """A torch tensor, from a torch tensor or a NumPy array, whose calls run on this device."""
        from cutlass_fuse.runtime.torch_adapter import from_numpy

        return from_numpy(array) if isinstance(array, np.ndarray) else array


class Gpu(Emulated):
    def __init__(self, raw):
        self.raw = raw
        self.target = raw.target
        self.launches = []

    def run(self, function, *args, **kwargs):
        from cutlass_fuse.frontend.trees import leaves, map_leaves
        from cutlass_fuse.runtime import Executable
        from cutlass_fuse.runtime.torch_adapter import to_numpy

        arrays = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, np.ndarray)]
        mirror = Mirror(arrays, self.tensor)
        moved_args, moved_kwargs = map_leaves(mirror.view, (args, kwargs))
        launch = Executable.run

        def recording(executable, values, stream):
            self.launches += executable.plan.kernels
            launch(executable, values, stream)

        with mock.patch.object(Executable, "run", recording):
            results = function(*moved_args, **moved_kwargs)
        if kwargs.get("out") is not None:
            mirror.write_back()
            return kwargs["out"]
        return map_leaves(lambda x: to_numpy(x.cpu()) if hasattr(x, "cpu") else x, results)

    def tensor(self, array):
        return super().tensor(array).to(f"cuda:{self.raw.ordinal}")


class Mirror:
    """Copies of the memory behind some arrays, which keep their strides, alignment and overlaps."""

    def __init__(self, arrays, upload):
        import torch

        spans = []
        for low, high in sorted(byte_bounds(array) for array in arrays if array.size):
            if spans and low < spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], high)
            else:
                spans.append([low, high])
        self.upload = upload
        self.copies = []
        for low, high in spans:
            host = np.frombuffer((ctypes.c_char * (high - low)).from_address(low), np.uint8)
            padded = torch.zeros(-(-(low % 256 + host.size) // 8) * 8, dtype=torch.uint8)
            padded[low % 256 :][: host.size] = torch.from_numpy(host)
            self.copies.append((low, host, upload(padded)))

    def view(self, array):
        from cutlass_fuse.dtypes import as_dtype
        from cutlass_fuse.runtime.torch_adapter import TORCH_DTYPES

        if not isinstance(array, np.ndarray):
            return array
        address, size = array.ctypes.data, array.itemsize
        is_odd = any(step < 0 or step % size for step in (address, *array.strides))
        if is_odd or not array.size or not array.dtype.isnative:  # torch has no such tensors.
            return self.upload(np.array(array, array.dtype.newbyteorder("="), order="C"))
        low, _, copy = next(c for c in self.copies if c[0] <= address < c[0] + c[1].size)
        elements = copy.view(TORCH_DTYPES[as_dtype(array.dtype)])
        strides = [step // size for step in array.strides]
        offset = (address - low + low % 256) // size
        return self.upload(elements.as_strided(array.shape, strides, offset))

    def write_back(self):
        for low, host, copy in self.copies:
            host[:] = copy.cpu().numpy()[low % 256 :][: host.size]
