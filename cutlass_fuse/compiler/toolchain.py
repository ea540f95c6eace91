"""NVRTC and ptxas, as pip installs them. Nothing here loads either until it compiles."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cutlass_fuse.errors import CompileError

_PACKAGES = {
    "nvrtc": "nvidia-cuda-nvrtc",
    "ptxas": "nvidia-cuda-nvcc",
    "cudart": "nvidia-cuda-runtime",
    "cccl": "nvidia-cuda-cccl",
    "cutlass": "nvidia-cutlass",
}

# Without --no-cache, NVRTC starts the driver in order to keep a cache of its own.
NVRTC_FLAGS = ("-std=c++17", "-default-device", "-DNDEBUG", "-w", "--no-cache")

# CuTe includes these whatever the kernel. Ours use nothing of them, so NVRTC is given empty ones.
_STAND_IN_HEADERS = dict.fromkeys(
    (
        "cute/arch/mma_sm90_gmma_sparse.hpp",
        "cute/atom/mma_traits_sm100.hpp",
        "cute/atom/mma_traits_sm120.hpp",
        "cute/atom/mma_traits_sm120_sparse.hpp",
        "cute/atom/copy_traits_sm100_tma.hpp",
        "cute/algorithm/cooperative_copy.hpp",
        "cute/algorithm/cooperative_gemm.hpp",
        "cute/util/print_latex.hpp",
    ),
    "",
) | {"cute/atom/copy_traits_sm100.hpp": "namespace cute { struct SM100_TMEM_LOAD_32dp32b32x; }"}


@functools.cache
def versions() -> dict[str, str]:
    """The version of each tool and set of headers."""
    from importlib import metadata

    return {name: metadata.version(package) for name, package in _PACKAGES.items()}


@functools.cache
def include_directories() -> tuple[str, ...]:
    from cuda import pathfinder

    found = {
        name: pathfinder.find_nvidia_header_directory(name)
        for name in ("cutlass", "cudart", "cccl")
    }
    for name, directory in found.items():
        if directory is None:
            raise CompileError(f"cannot find the {name} headers; install {_PACKAGES[name]}")
    return tuple(map(str, found.values()))


@functools.cache
def executable(name: str) -> str:
    """The path of a CUDA program, such as `ptxas` or `nvcc`."""
    from cuda import pathfinder

    path = pathfinder.find_nvidia_binary_utility(name)
    if path is None:
        raise CompileError(f"cannot find {name}; install {_PACKAGES['ptxas']}")
    return str(path)


def _virtual(arch: str) -> str:
    return arch.replace("sm_", "compute_")


def nvcc_flags(arch: str) -> list[str]:
    """What nvcc needs to build a kernel's source."""
    return [
        f"-gencode=arch={_virtual(arch)},code={arch}",
        "-std=c++17",
        "--expt-relaxed-constexpr",
        "-DNDEBUG",
        *(f"-I{directory}" for directory in include_directories()),
    ]


def compile_to_ptx(source: str, arch: str, *, has_cutlass: bool = False) -> str:
    """NVRTC's PTX for a self-contained source.

    NVRTC parses in one thread of a process at a time, and cannot be interrupted, so the long
    compiles of CUTLASS each get a process.
    """
    options = [
        f"-arch={_virtual(arch)}",
        *NVRTC_FLAGS,
        *(f"-I{directory}" for directory in include_directories()),
    ]
    if has_cutlass:
        child = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("nvrtc_program.py")],
            input=json.dumps([source, options, _STAND_IN_HEADERS]),
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            capture_output=True,
            text=True,
        )
        if child.returncode:
            raise CompileError(f"NVRTC stopped with status {child.returncode}:\n{child.stderr}")
        compiled, text = json.loads(child.stdout)
    else:
        from cutlass_fuse.compiler.nvrtc_program import compile_program

        compiled, text = compile_program(source, [*options, "--minimal"], {})
    if not compiled:
        raise CompileError(f"NVRTC refused the kernel:\n{text}")
    return str(text)


def assemble(ptx: str, arch: str, *flags: str) -> tuple[bytes, str]:
    """The cubin, and ptxas's report on it."""
    with tempfile.TemporaryDirectory(prefix="cutfuse-") as folder:
        Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
        command = [executable("ptxas"), f"-arch={arch}", "-v", "kernel.ptx", "-o", "kernel.cubin"]
        child = subprocess.run([*command, *flags], cwd=folder, capture_output=True, text=True)
        if child.returncode:
            raise CompileError(f"ptxas stopped with status {child.returncode}:\n{child.stderr}")
        return Path(folder, "kernel.cubin").read_bytes(), child.stderr
