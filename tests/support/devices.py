"""Runs fused functions on NumPy arrays as compiled kernels: in the emulator, or on a GPU."""

import ctypes
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

LOSSES_TO_A_SKIP = 3


@dataclass
class Session:
    """What pytest's options ask for, and what has become of this process's GPU."""

    gpu: type | None = None  # `Gpu`, with --gpu
    tensor_core_rounding: bool = False
    culprits: Path | None = None  # a line for each time that a config lost a process its GPU
    has_lost_gpu: bool = False


SESSION = Session()


@contextmanager
def open_device(arch="sm_90a", sm_count=4, **settings):
    """Settings are `cf.emulate`'s. A GPU takes only `sm_count`, and skips tests of another
    mainloop. Plans for few SMs take each block through several tiles, even on small problems."""
    import cutlass_fuse as cf

    if SESSION.gpu is None:
        settings.setdefault("tensor_core_rounding", SESSION.tensor_core_rounding)
        with cf.emulate(arch, sm_count=sm_count, **settings) as emulated:
            yield Emulated(emulated)
        return
    gpu = cf.runtime.current_device()
    if gpu is None:
        pytest.fail("--gpu was given, and there is no GPU")
    if gpu.target.is_hopper != cf.runtime.target_of(arch).is_hopper:
        pytest.skip(f"needs {arch}")
    with SESSION.gpu(gpu).opened(sm_count) as opened:
        yield opened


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
        self.launches = []
        self._running = []

    @property
    def target(self):
        return self.raw.target

    @contextmanager
    def opened(self, sm_count):
        from cutlass_fuse.runtime import Executable, forget_plans

        def recording(executable, values, stream, run=Executable.run):
            if not executable.device.emulated:
                assert executable.device.target is target, "it was planned for other SMs"
                self._note(executable.plan.kernels)
            run(executable, values, stream)

        target = self.target if sm_count is None else self.target.with_sms(sm_count)
        forget_plans()
        try:
            with (
                mock.patch.object(self.raw, "target", target),
                mock.patch.object(Executable, "run", recording),
            ):
                yield self
        finally:
            forget_plans()
            self._wait()

    def _note(self, kernels):
        """A config that keeps losing the GPU would use up the time of all other tests."""
        configs = [str(kernel.config) for kernel in kernels if hasattr(kernel, "config")]
        if SESSION.culprits is not None and SESSION.culprits.exists():
            culprits = SESSION.culprits.read_text().split()
            for config in configs:
                if culprits.count(config) >= LOSSES_TO_A_SKIP:
                    pytest.skip(f"{config} has lost the GPU {LOSSES_TO_A_SKIP} times")
        self.launches += kernels
        self._running += configs

    def _wait(self):
        """Unlike torch's waits, this one ends if a kernel hangs. It says which configs ran."""
        from cutlass_fuse.runtime.device import DeviceFault
        from cutlass_fuse.tuning.trials import blaming

        if SESSION.has_lost_gpu:
            return
        running, self._running = list(dict.fromkeys(self._running)), []
        try:
            with blaming(", ".join(running) or "this test"):
                self.raw.synchronize()
        except DeviceFault:
            SESSION.has_lost_gpu = True
            if SESSION.culprits is not None:
                with SESSION.culprits.open("a") as file:
                    file.write("".join(f"{config}\n" for config in running))
            raise

    def run(self, function, *args, **kwargs):
        from cutlass_fuse.frontend.trees import leaves, map_leaves
        from cutlass_fuse.runtime.torch_adapter import to_numpy

        arrays = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, np.ndarray)]
        mirror = Mirror(arrays, self._upload)
        moved_args, moved_kwargs = map_leaves(mirror.view, (args, kwargs))
        results = function(*moved_args, **moved_kwargs)
        self._wait()
        if kwargs.get("out") is not None:
            mirror.write_back()
            return kwargs["out"]
        return map_leaves(lambda x: to_numpy(x.cpu()) if hasattr(x, "cpu") else x, results)

    def tensor(self, array):
        return self._upload(array)

    def _upload(self, array):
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
