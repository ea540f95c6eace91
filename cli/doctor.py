"""What is installed, and whether a kernel can be built and run."""

import os
import platform
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib import metadata

import numpy as np

import cutlass_fuse as cf
from cutlass_fuse.cli.operands import parse_operands
from cutlass_fuse.cli.workloads import Workload
from cutlass_fuse.compiler import cache, toolchain
from cutlass_fuse.runtime.emulation import EmulatedDevice
from cutlass_fuse.runtime.placement import DEFAULT_ARCH, current_device, target_of
from cutlass_fuse.tuning import store
from cutlass_fuse.tuning.checker import Checker
from cutlass_fuse.tuning.scratch import Scratch


def cache_lines() -> list[tuple[str, str]]:
    found = cache.info()
    size = f"{found.nbytes / 1e6:.1f} MB of at most {cache.limit() / 1e6:g}"
    contents = f"{found.gemms} GEMMs, {found.kernels} kernels, {size}"
    winners = sum(1 for _ in store.directory().glob("*/*.json"))
    return [
        ("cache", f"{found.directory}: {contents}"),
        ("profiles", f"{store.directory()}: {winners} tuned configs"),
    ]


def _toolchain() -> str:
    toolchain.executable("ptxas")
    return ", ".join(f"{name} {version}" for name, version in toolchain.versions().items())


def _gpu() -> str:
    from cutlass_fuse.runtime import driver

    if reason := driver.unavailable_reason():
        return f"none ({reason}); planning, compiling and the emulator work without one"
    device = driver.gpu(driver.current_ordinal())
    cuda = f"{device.driver_version // 1000}.{device.driver_version % 1000 // 10}"
    return f"{device.name}, {device.target.arch}, {device.target.sm_count} SMs, CUDA {cuda} driver"


def _optional() -> str:
    names = ("torch", "jax", "cupy-cuda13x", "quack-kernels")
    found = (each for name in names for each in metadata.distributions(name=name))
    return ", ".join(dict.fromkeys(f"{each.name} {each.version}" for each in found)) or "none"


def _writable() -> str:
    folder = cache.directory().resolve()
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise OSError(f"cannot write to {folder}, so nothing is kept; set CUTFUSE_CACHE_DIR")
    return "yes"


def _nvcc() -> str:
    return shlex.join([toolchain.executable("nvcc"), *toolchain.nvcc_flags(target_of().arch)])


def _self_test() -> str:
    """A kernel without a product, which takes every step but the long compile of CUTLASS."""
    device = current_device() or EmulatedDevice(DEFAULT_ARCH, "late", 0, None, False)
    problem = Workload("gelu", lambda x: cf.gelu(x), parse_operands(["x=bf16:33x72"])).problem()
    plan = problem.plan(device.target)
    with ExitStack() as stack:
        scratch = Scratch(stack, problem, plan.outputs, device)
        if fault := Checker(scratch).fault(scratch.load(plan)):
            raise ArithmeticError(fault)
    return f"a small kernel compiled, and matched NumPy on {device.name}"


def examine() -> Iterator[tuple[str, str, bool]]:
    """Each subject, what was found, and whether that is fine."""
    checks: dict[str, Callable[[], str]] = {
        "python": lambda: f"{platform.python_version()}, NumPy {np.__version__}",
        "toolchain": _toolchain,
        "GPU": _gpu,
        "optional": _optional,
        "nvcc": _nvcc,
        "writable": _writable,
        "self-test": _self_test,
    }
    for subject, check in checks.items():
        try:
            yield subject, check(), True
        except Exception as error:  # A broken installation can fail in any way.
            yield subject, f"PROBLEM: {error}", False
    yield from ((subject, text, True) for subject, text in cache_lines())
