"""CPU time that a call costs the host: `PYTHONPATH=tests python benchmarks/call_time.py`.

No GPU is used. The tensors are torch's on the CPU, taken for CUDA ones, so allocation is the CPU
allocator's; the driver is the tests' stand-in, whose per-launch calls become a no-op C function.
"""

import ctypes
import itertools
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

import cutlass_fuse as cf
from cutlass_fuse.runtime import driver, torch_adapter
from support.fake_cuda import fake_gpus

NEW_PROCESS = """
import cutlass_fuse as cf
import cutlass_fuse.runtime.driver
f = cf.fuse(lambda x, w, b: cf.gelu(x @ w.T + b, approximate="tanh"))
shapes = (16384, 768), (3072, 768), (3072,)
f.plan(*(cf.TensorSpec(shape, "bf16") for shape in shapes)).kernels[0].launch
"""


@contextmanager
def no_op_gpu() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(fake_gpus(sm_count=132))
        device = driver.gpu(0)
        device.enter()
        device.enter()  # Now it has seen its own context, which the no-op leaves in place.
        returns_zero = ctypes.cast(ctypes.CDLL("libm.so.6").fegetround, ctypes.c_void_p).value
        for name in ("_launch", "_readdress", "_get_context", "_memset"):
            setattr(device, name, type(getattr(device, name))(returns_zero))
        site = torch_adapter._TorchSite(device, torch.device("cpu", 0))
        for owner, name, value in (
            (torch_adapter.TORCH, "place", lambda tensor: "cuda:0"),
            (torch_adapter.TORCH, "site", lambda ordinal: site),
            (torch_adapter.TORCH, "can_read", lambda operands: True),
            (torch._C, "_cuda_getCurrentRawStream", abs),
        ):
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        yield


def microseconds(call: Callable[[], object], count: int, rounds: int = 15) -> float:
    """The quickest round's mean, since other processes can only add to it."""
    best = float("inf")
    for _ in range(rounds):
        start = time.thread_time()
        for _ in range(count):
            call()
        best = min(best, time.thread_time() - start)
    return 1e6 * best / count


def new_process_seconds() -> float:
    """With Python's bytecode cached, as it is in an installed package."""
    times = []
    with tempfile.TemporaryDirectory() as folder:
        settings = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        environment = {**os.environ, **settings, "OPENBLAS_NUM_THREADS": "1"}
        for _ in range(5):
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            subprocess.run([sys.executable, "-c", NEW_PROCESS], check=True, env=environment)
            times.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return min(times)


def tensor(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.bfloat16)


def measure() -> dict[str, float]:
    """Microseconds for each kind of call."""
    bias_gelu = cf.fuse(lambda x, w, b: cf.gelu(x @ w.T + b, approximate="tanh"))
    residual = cf.fuse(lambda x, w, r: x @ w.T + r)
    x, w, b, r = tensor(128, 64), tensor(128, 64), tensor(128), tensor(128, 128)
    others = itertools.cycle([tensor(128, 64) for _ in range(8)])
    rows = itertools.cycle([tensor(m, 64) for m in range(65, 129)])
    unseen = iter([tensor(m, 64) for m in range(129, 256)])
    items = [tensor(8, 64) for _ in range(256)]
    times = {"torch.relu of a small tensor, for scale": microseconds(lambda: b.relu(), 2000)}
    times["NumPy path, 128×128×64"] = microseconds(lambda: bias_gelu(x, w, b), 20)
    with no_op_gpu():
        for name, call, count in (
            ("bias + GELU, same tensors", lambda: bias_gelu(x, w, b), 2000),
            ("bias + GELU, new addresses", lambda: bias_gelu(next(others), w, b), 2000),
            ("bias + GELU, M changing among 64 seen", lambda: bias_gelu(next(rows), w, b), 2000),
            ("bias + GELU, an M not seen before", lambda: bias_gelu(next(unseen), w, b), 8),
            ("residual, out=residual", lambda: residual(x, w, r, out=r), 2000),
            ("bias + GELU, lists of 256", lambda: bias_gelu(items, w, b), 10),
        ):
            times[name] = microseconds(call, count)
    times["new process to a cached kernel"] = 1e6 * new_process_seconds()
    return times


if __name__ == "__main__":
    for name, value in measure().items():
        print(f"{name:42} {value:10.1f} µs")
