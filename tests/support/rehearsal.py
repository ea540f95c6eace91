"""The stand-in driver as a whole process's GPU, on which `scripts/gpu` is rehearsed.

`python -m support.rehearsal [DEFECT=CONFIG ...] -- ARGUMENTS` is `cutfuse ARGUMENTS` on it.
"""

import copy
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import pytest
import torch

from cutlass_fuse.cli.main import main
from cutlass_fuse.runtime import driver, torch_adapter, using_emulation
from cutlass_fuse.tuning import race
from support import devices, stand_in_library
from support.fake_cuda import fake_gpus, fake_torch
from support.fake_graphs import fake_graphs
from support.planting import planted
from support.racing import run_graphs_on_the_clock

_PROCESS = ExitStack()  # It is never closed, so a planted fault is not raised again.


class StandInGpu(devices.Gpu):
    """torch has no CUDA here. `run` passes tensors that claim to be on the GPU, which will do for a
    fused call. `tensor` must serve all of torch, so it gives CPU tensors, and from then on calls on
    the CPU go to the stand-in, as they do to the emulator in `cf.emulate`."""

    cuda = on_gpu = None  # `rehearsing` sets them

    @contextmanager
    def opened(self, sm_count):
        with super().opened(sm_count), ExitStack() as self._stack:
            yield self

    def tensor(self, array):
        shared = copy.copy(self.raw)
        shared.machine, shared.launches = self.cuda.devices[0], []
        self._stack.enter_context(using_emulation(shared))
        return devices.Emulated.tensor(self, array)

    def _upload(self, array):
        if isinstance(array, torch.Tensor) and array.dtype == torch.uint8 and array._base is None:
            array = torch_adapter.to_numpy(array)
        return type(self).on_gpu(array)


@contextmanager
def rehearsing(plants=()):
    """Gives the `StandIn`. Each of `plants` is `DEFECT=CONFIG`."""
    loaded = {}

    def load(device, binary, shared_bytes, real=driver.CudaDevice._function):
        loaded[binary.cubin] = binary.ptx
        return real(device, binary, shared_bytes)

    with (
        fake_gpus(sm_count=132, tensor_core_rounding=True) as gpus,
        fake_torch(gpus) as on_gpu,
        planted(dict(plant.split("=") for plant in plants)),
        mock.patch.object(driver.CudaDevice, "_function", load),
        mock.patch.multiple(StandInGpu, cuda=gpus.cuda, on_gpu=on_gpu),
    ):
        gpus.cuda.find_ptx = loaded.get
        yield gpus.cuda


def _wait_for_ever(name):
    while True:
        with suppress(KeyboardInterrupt):  # The real driver does not return for it either.
            time.sleep(60)


def begin(plants):
    """For the rest of the process, there is a GPU, and no test can bring a stand-in of its own."""
    cuda = _PROCESS.enter_context(rehearsing(plants))
    driver.gpu(0)  # Until then, plans would ask another process, which has no stand-in.
    cuda.wait_for_ever = _wait_for_ever
    driver.HANG_SECONDS = 1.0  # Emulated work is finished before anyone waits for it.
    stand_in_library.load = lambda: pytest.skip("a driver is installed")
    return cuda


if __name__ == "__main__":
    split = sys.argv.index("--")
    stand_in = begin(sys.argv[1:split])
    run_graphs_on_the_clock(stand_in)
    _PROCESS.enter_context(fake_graphs(stand_in))
    race.MOST_ROUNDS, race._MOST_CALLS = 4, 2
    compile_with = torch.compile  # Inductor would tune CPU kernels for minutes.
    torch.compile = lambda graph, mode, dynamic: compile_with(graph, backend="eager")
    sys.argv[1:] = sys.argv[split + 1 :]
    sys.exit(main())
